"""The NumPyro model of Almanac (Loureiro et al. 2023; Sellentin et al. 2023)."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._almanac.bins import (
    REIONISATION_EDGES,
    check_multipoles,
    choose_default_edges,
    compute_bin_means,
    compute_buffer_edges,
    resolve_edges,
)
from skymuse.model._almanac.cautions import (
    check_noise_level,
    describe_aliasing,
    list_footprint_cautions,
    list_noise_cautions,
)
from skymuse.model._almanac.hierarchy import Hierarchy, compute_bin_precision
from skymuse.model._almanac.initial_spectra import compute_pseudo_spectra, estimate_initial_spectra
from skymuse.model._almanac.maps import SphereMap
from skymuse.model._almanac.matrices import scale_spectra
from skymuse.model._almanac.observation import SphereObservation
from skymuse.model._almanac.small_scales import ScaleSeparation, separate_scales
from skymuse.model._core.arguments import (
    check_integer,
    convert_real_array,
    convert_real_number,
    get_array_module,
)
from skymuse.model._core.compilation import use_double_precision
from skymuse.model._core.sites import mark_parameters
from skymuse.model._geometry.flat_sky import cast_to_default_dtype

MAX_NSIDE = 4096
MAX_COMPONENTS = 32
# The fixed prior variance of the multipoles below lmin, over the initial spectra at those multipoles.
_LOW_ELL_VARIANCE_FACTOR = 100.0


class SphereModel:
    """A NumPyro model of Gaussian fields on the sphere, with free auto and cross spectra.

    The model holds its data, and is called without arguments. Its latent sites are ``amplitudes``, a matrix
    for each bin, and ``x``, the whitened modes. The deterministic site ``spectra`` holds C_l.

    Parameters
    ----------
    maps : SphereMap or sequence of SphereMap
        The observed fields, with one nside. They have n components: one for spin 0, and E and B for spin 2.
    lmax : int
        The highest multipole of the reported spectra, at most 3 nside - 1.
    lmin : int, optional
        By default the lowest, from 2, for which the posterior is proper. Lower multipoles are marginalised.
    bins : int or sequence of int, optional
        The bins' width, or each bin's first multipole and then `lmax` + 1. By default they follow from the
        mask, the noise and n.
    q : float, optional
        The exponent of a prior ``|C|^q``. Without `q` and `prior_scale` the prior is ``|C + N|^-n``, where N
        is the noise power.
    prior_scale : array_like, shape (lmax + 1, n, n), optional
        Positive definite matrices in the unit of C_l. They multiply ``|C|^q``, with q = 0 by default, by
        ``exp(-tr(prior_scale C^-1) / 2)``.
    shapes : array_like, shape (lmax + 1, n), optional
        Each component's C_l, up to a factor in each bin. The default is a power law.
    band_limit : int, optional
        The multipole above which the maps have no power. By default it is estimated from them.

    Attributes
    ----------
    components : list of str
        The components' names, such as "T" or "E1".
    names : list of str
        The spectra's names, such as "TE" or "E1B2".
    edges : numpy.ndarray, shape (bins + 1,)
        Each bin's first multipole, then `lmax` + 1.
    ell : numpy.ndarray, shape (bins,)
        Each bin's mean multipole, at which its C_l are given.
    pseudo_spectra, aliased : numpy.ndarray, shape (spectra, bins)
        The pseudo-C_l of the masked maps, and the aliased C_l that is subtracted from the spectra.
    aliased_power : numpy.ndarray, shape (lmax - 1, n)
        The aliased C_l of each component, by multipole from 2.
    cautions : list of str
        Warnings about outliers, overstated noise, bins with few modes and aliasing. Each is also logged.

    Raises
    ------
    ValueError
        If an argument is invalid, the posterior is improper, or a map's noise is far above its rms.

    Examples
    --------
    >>> sky = SphereMap("density", np.random.default_rng(0).normal(size=192), noise=0.5)
    >>> model = SphereModel(sky, lmax=8, bins=[2, 5, 9], band_limit=8)
    >>> model.names, model.ell.tolist()
    (['DD'], [3, 7])
    """

    def __init__(
        self,
        maps: SphereMap | Sequence[SphereMap],
        lmax: int,
        *,
        lmin: int | None = None,
        bins: int | Sequence[int] | None = None,
        q: float | None = None,
        prior_scale: ArrayLike | None = None,
        shapes: ArrayLike | None = None,
        band_limit: int | None = None,
    ) -> None:
        self.maps = _check_maps(maps)
        self.nside = self.maps[0].nside
        self.components = number_duplicate_names(
            [name for sky in self.maps for name in sky.traits.components]
        )
        self._pairs = np.triu_indices(len(self.components))
        self.names = [self.components[i] + self.components[j] for i, j in zip(*self._pairs, strict=True)]
        if q is not None or prior_scale is not None:
            q = 0.0 if q is None else convert_real_number(q, "q")
        self.q = q
        self.lmax, lmin, bins = check_multipoles(self.nside, lmax, lmin, bins)
        max_ell = 3 * self.nside - 1 if band_limit is None else check_integer(band_limit, "band_limit")
        if not self.lmax <= max_ell < 3 * self.nside:
            raise ValueError(f"band_limit must be from lmax to {3 * self.nside - 1}, not {max_ell}")

        observation = SphereObservation.from_maps(self.maps)
        if bins is None:
            bins = self._choose_default_edges(observation, lmin)
        self.edges = resolve_edges(len(self.components), q, lmin, self.lmax, bins, prior_scale is not None)
        self.lmin = int(self.edges[0])
        self.ell = np.round(compute_bin_means(np.arange(self.lmax + 1), self.edges)).astype(int)
        self.window = self._stack_by_component([sky.compute_window(self.lmax) for sky in self.maps])
        self._aliased_fraction = self._stack_by_component(
            [sky.compute_aliased_fraction(self.lmax) for sky in self.maps]
        )
        self.shapes = self._resolve_shapes(shapes)
        self.prior_scale = None if prior_scale is None else self._check_prior_scale(prior_scale)
        for sky, data in zip(self.maps, observation.data, strict=True):
            check_noise_level(sky, data)

        with use_double_precision():
            pseudo_spectra = compute_pseudo_spectra(observation, max_ell + 1)
            spectra = estimate_initial_spectra(observation, pseudo_spectra)
            if band_limit is None:
                separation = jax.device_get(separate_scales(observation, pseudo_spectra, spectra, self.lmax))
            else:
                zero_power = np.zeros(spectra.shape[1:])
                separation = ScaleSeparation(observation, spectra, zero_power, zero_power)
            self.band_limit = len(separation.spectra) - 1
            self._initialize_hierarchy(separation, pseudo_spectra)

        self.cautions = self._list_cautions(observation, separation, pseudo_spectra)
        for caution in self.cautions:
            logging.getLogger("skymuse").warning(caution)

    def __call__(self) -> None:
        hierarchy = jax.tree.map(_cast_to_current_precision, self.hierarchy)
        with mark_parameters():
            amplitudes = numpyro.sample("amplitudes", hierarchy.prior)
        x = numpyro.sample("x", dist.Normal().expand(hierarchy.modes_shape).to_event(3))
        numpyro.deterministic("spectra", self.spectra(amplitudes))
        means = hierarchy.predict_data(hierarchy.expand_to_multipoles(jnp.linalg.cholesky(amplitudes)), x)
        for number, (mean, data) in enumerate(zip(means, hierarchy.observation.data, strict=True), 1):
            numpyro.sample(
                f"map_{number}", dist.Normal(mean).to_event(2), obs=data, infer={"is_calibrated": True}
            )

    @property
    def inputs(self) -> dict[str, Any]:
        """The values that define the posterior, keyed by the names in a checkpoint's error messages."""
        return {
            "map": [(sky.kind, np.ma.getdata(sky.values), sky.signs) for sky in self.maps],
            "noise or mask": self.hierarchy.observation.inverse_noise,
            "beam": self.window,
            "range or binning": (self.edges, self.shapes, self.band_limit),
            "prior": "total power" if self.q is None else (float(self.q), self.prior_scale),
        }

    def spectra[Values: (Array, np.ndarray)](self, amplitudes: Values) -> Values:
        """Convert values of the site ``amplitudes`` to C_l.

        Parameters
        ----------
        amplitudes : array_like, shape (..., bins, n, n)
            Dimensionless amplitudes. Any nuisance bins above `lmax` are ignored.

        Returns
        -------
        array, shape (..., spectra, bins)
            C_l in the maps' units squared times steradians, in the order of `names` and `ell`, without the
            aliased power.

        Raises
        ------
        ValueError
            If `amplitudes` has another shape.
        """
        if not isinstance(amplitudes, Array):
            amplitudes = convert_real_array(amplitudes, "amplitudes")
        size = len(self.components)
        shape = amplitudes.shape
        if len(shape) < 3 or shape[-3] < self.ell.size or shape[-2:] != (size, size):
            raise ValueError(f"amplitudes must end in (bin, {size}, {size}), got shape {shape}")
        total = self._convert_to_spectra(amplitudes)
        return total - get_array_module(total).broadcast_to(self.aliased, total.shape)

    def _initialize_hierarchy(self, separation: ScaleSeparation, pseudo_spectra: np.ndarray) -> None:
        """Set `hierarchy`, with fiducial spectra for which every initial amplitude is near 1."""
        buffer_edges = compute_buffer_edges(len(self.components), self.lmax, self.band_limit, self.nside)
        all_edges = np.append(self.edges, buffer_edges)
        bin_indices = np.repeat(np.arange(all_edges.size - 1), np.diff(all_edges))
        power, self._fiducial_spectra = self._fit_fiducial_power(separation)

        exponents = np.append(np.full(self.ell.size, float(self.q or 0)), np.zeros(buffer_edges.size))
        scale = None
        if self.prior_scale is not None:
            scale = scale_spectra(self.prior_scale, 1 / self._fiducial_spectra)
            scale = np.pad(scale, ((0, buffer_edges.size), (0, 0), (0, 0)))
        hierarchy = Hierarchy(
            separation.observation, np.sqrt(power), bin_indices, exponents, scale, self.lmin
        )
        if self.q is None:
            hierarchy = replace(hierarchy, noise=1 / np.asarray(compute_bin_precision(hierarchy)))
        self.hierarchy = hierarchy

        def compute_amplitudes(spectra: np.ndarray, edges: np.ndarray) -> np.ndarray:
            return compute_bin_means(scale_spectra(spectra[: edges[-1]], 1 / power[: edges[-1]]), edges)

        self.initial_amplitudes = compute_amplitudes(separation.spectra, all_edges)
        self.pseudo_spectra = self._convert_to_spectra(compute_amplitudes(pseudo_spectra, self.edges))
        aliased = scale_spectra(separation.aliased_power, self._aliased_fraction)
        self.aliased = self._convert_to_spectra(compute_amplitudes(aliased, self.edges))
        self.aliased_power = np.diagonal(aliased[2:], axis1=1, axis2=2) / self.window[2:] ** 2

    def _fit_fiducial_power(self, separation: ScaleSeparation) -> tuple[np.ndarray, np.ndarray]:
        """Return the fiducial auto spectra: by multipole with the window, and by bin without it."""
        observation = separation.observation
        power = np.diagonal(separation.spectra, axis1=1, axis2=2).copy()
        observed_shapes = self.shapes * self.window**2
        levels = compute_bin_means(power, self.edges) / compute_bin_means(observed_shapes, self.edges)
        for components in observation.component_slices:
            # A small footprint underestimates the power of the lowest multipoles.
            variance = _LOW_ELL_VARIANCE_FACTOR * power[2 : self.lmin + 1, components].max()
            power[2 : self.lmin, components] = variance / observation.sky_fraction[components] ** 2
        levels_by_multipole = np.repeat(levels, np.diff(self.edges), axis=0)
        power[self.lmin : self.lmax + 1] = levels_by_multipole * observed_shapes[self.lmin :]
        return power, levels * self.shapes[self.ell]

    def _choose_default_edges(self, observation: SphereObservation, lmin: int | None) -> list[int]:
        """Return the default bins' edges, which resolve the reionisation bump if a field is polarisation."""
        has_polarisation = any(sky.kind == "polarisation" for sky in self.maps)
        preferred_edges = REIONISATION_EDGES if has_polarisation else ()
        sky_fraction = observation.compute_effective_sky_fraction()
        return choose_default_edges(len(self.components), sky_fraction, lmin, self.lmax, preferred_edges)

    def _list_cautions(
        self, observation: SphereObservation, separation: ScaleSeparation, pseudo_spectra: np.ndarray
    ) -> list[str]:
        """Return the cautions of the maps, followed by those about noise, footprint and aliasing."""
        cautions = [caution for sky in self.maps for caution in sky.cautions]
        cautions += list_noise_cautions(self.maps, observation, pseudo_spectra)
        cautions += list_footprint_cautions(observation, self.edges, self.q)
        if separation.unresolved_power.any():
            cautions.append(describe_aliasing(observation, separation, self._aliased_fraction, self.edges))
        return cautions

    def _convert_to_spectra[Values: (Array, np.ndarray)](self, amplitudes: Values) -> Values:
        """Return C_l (..., spectrum, bin) from `amplitudes` (..., bin, n, n), with the aliased power."""
        rows, columns = self._pairs
        units = np.sqrt(self._fiducial_spectra[:, rows] * self._fiducial_spectra[:, columns])
        elements = amplitudes[..., : self.ell.size, rows, columns]
        return (elements * get_array_module(elements).broadcast_to(units, elements.shape)).mT

    def _stack_by_component(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return an array (multipole, component) from one table by multipole for each field."""
        return np.repeat(tables, [len(sky.traits.components) for sky in self.maps], axis=0).T

    def _resolve_shapes(self, shapes: ArrayLike | None) -> np.ndarray:
        """Return the validated `shapes` up to `lmax`, or the default power laws."""
        if shapes is None:
            ell = np.arange(self.lmax + 1)
            return self._stack_by_component([(ell + 0.5) ** sky.traits.spectral_index for sky in self.maps])
        table = convert_real_array(shapes, "shapes", ndim=2)[: self.lmax + 1]
        expected_shape = (self.lmax + 1, len(self.components))
        if table.shape != expected_shape:
            raise ValueError(f"shapes must have shape {expected_shape}, got {table.shape}")
        if not np.all(table[self.lmin :] > 0):
            raise ValueError(f"shapes must be positive from lmin = {self.lmin}")
        return table

    def _check_prior_scale(self, prior_scale: ArrayLike) -> np.ndarray:
        """Validate `prior_scale`, and return its matrices at `ell`."""
        table = convert_real_array(prior_scale, "prior_scale", ndim=3)[: self.lmax + 1]
        expected_shape = (self.lmax + 1, len(self.components), len(self.components))
        if table.shape != expected_shape:
            raise ValueError(f"prior_scale must have shape {expected_shape}, got {table.shape}")
        if not np.all(np.linalg.eigvalsh(table[self.ell]) > 0):
            raise ValueError("prior_scale must be positive definite at each bin's mean multipole")
        return table[self.ell]


def number_duplicate_names(names: Sequence[str], separator: str = "") -> list[str]:
    """Append `separator` and a number from 1 to each name that occurs more than once."""
    counts = Counter(names)
    return [
        f"{name}{separator}{names[: index + 1].count(name)}" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]


def _cast_to_current_precision(values: np.ndarray) -> Array:
    """Convert indices to int32, and other arrays to JAX's default floating-point type."""
    return jnp.asarray(values, jnp.int32) if values.dtype.kind == "i" else cast_to_default_dtype(values)


def _check_maps(maps: SphereMap | Sequence[SphereMap]) -> tuple[SphereMap, ...]:
    """Return `maps` as a tuple, or raise `ValueError` if they cannot be modelled together."""
    fields = tuple(maps) if isinstance(maps, Iterable) else (maps,)
    if not fields or not all(isinstance(sky, SphereMap) for sky in fields):
        raise ValueError(f"maps must be one or more SphereMap objects, got a {type(maps).__name__}")
    nsides = sorted({sky.nside for sky in fields})
    if len(nsides) != 1:
        raise ValueError(f"the maps must share one nside, but have {nsides}")
    component_count = sum(len(sky.traits.components) for sky in fields)
    if nsides[0] > MAX_NSIDE or component_count > MAX_COMPONENTS:
        raise ValueError(
            f"at most {MAX_COMPONENTS} maps of nside {MAX_NSIDE} can be modelled together, "
            f"got {component_count} of nside {nsides[0]}"
        )
    return fields
