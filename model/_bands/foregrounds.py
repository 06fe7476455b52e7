"""Foreground components with frequency scalings, and the spectra that they give between bands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import get_array_module
from skymuse.model._core.sites import sample_nominal_normal
from skymuse.model._foregrounds.emission import (
    DUST_INDEX,
    REFERENCE_GHZ,
    compute_greybody_sed,
    compute_power_law_sed,
    compute_tsz_sed,
)
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._sky.components import SkyComponent
from skymuse.model._sky.spectra import FOREGROUND_LMAX, limit_cross_spectrum

THERMAL_SZ, CLUSTERED_CIB = "TSZ", "CIB_CLUSTERED"
CORRELATION_SITE = "tsz_cib_correlation"
# D_l at l = 3000 and 150 GHz in uK^2, and the correlation of tSZ and CIB, from George et al. (2015).
_D3000 = {THERMAL_SZ: 3.24, "KSZ": 2.96, CLUSTERED_CIB: 3.37, "CIB_POISSON": 9.42, "RADIO": 1.01}
_CORRELATION, _CORRELATION_STD, _CORRELATION_STEP = 0.11, 0.3, 0.1
_RADIO_INDEX = -0.7
# The prior on an index also allows for the difference between a band's nominal and effective frequency.
_INDEX_STD, _INDEX_STEP = 0.4, 0.1
# The shapes of the clustered components are uncertain, so they have a bin above each of these multipoles.
_INNER_EDGES = (1500, 2250, 3000, 4000)
_MIN_BIN_WIDTH = 400
# Below this multipole the fiducial C_l are constant.
_CORE_MULTIPOLE = 100


@dataclass(frozen=True, eq=False)
class ForegroundComponent(SkyComponent):
    """An unlensed Gaussian field in temperature, which each band sees with its own factor.

    Parameters
    ----------
    name : str
        The name of its spectrum, such as "DUST". Its amplitudes are the site ``A_DUST``.
    fiducial : array_like, shape (multipoles,)
        Its C_l in uK^2 sr where `scaling` is 1, by multipole from 0.
    edges : sequence of float, optional
        The edges of its bins. By default it has one bin.
    spectrum : callable, optional
        A NumPyro function from `fiducial` to the component's C_l. Its sites replace the amplitudes.
    is_lensed : bool
        It must be False.
    site : str, optional
        The name of the field's latent site and of its map. By default it is `name` in lower case.
    field : {"T"}
        What it contributes to.
    scaling : array_like of shape (bands,) or (bands, multipoles), or callable
        The factor on its map in each band, in CMB temperature. The second shape suits maps that are
        themselves combinations of bands. A callable is a NumPyro function from the bands' frequencies in GHz
        to such an array, and its sites are parameters.

    Raises
    ------
    ValueError
        If the component is lensed or polarised, or `SkyComponent` rejects it.

    Examples
    --------
    >>> ell = np.maximum(np.arange(10_001), 80)
    >>> dust = ForegroundComponent("DUST", 1e-6 * (ell / 3000) ** -2.4, scaling=[0.4, 1, 3.3])
    >>> dust.amplitude_site
    'A_DUST'
    """

    scaling: Callable[[np.ndarray], ArrayLike] | ArrayLike = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_lensed or self.field != "T":
            raise ValueError(f"the foreground {self.name} must be unlensed and in temperature")


class Emission(NamedTuple):
    """The foregrounds at one value of their parameters. Tables are by multipole, and have one length.

    Attributes
    ----------
    spectra
        The C_l of each component.
    scalings
        The factors of each, of shape (bands, 1 or multipoles).
    cross_spectrum
        That of tSZ and clustered CIB, if they are correlated.
    """

    spectra: dict[str, Any]
    scalings: dict[str, Any]
    cross_spectrum: Any

    def list_terms(self) -> list[tuple[str, str, Any]]:
        """Return the names of two components and their C_l, for each non-zero element of the covariance."""
        terms = [(name, name, table) for name, table in self.spectra.items()]
        if self.cross_spectrum is not None:
            pair = (THERMAL_SZ, CLUSTERED_CIB)
            terms += [(*pair, self.cross_spectrum), (*pair[::-1], self.cross_spectrum)]
        return terms

    def compute_band_spectra(self, band_count: int) -> Any:
        """Return the total C_l between bands, before their beams, of shape (bands, bands, multipoles)."""
        terms = (
            self.scalings[first][:, None] * self.scalings[second][None] * table[None, None]
            for first, second, table in self.list_terms()
        )
        return sum(terms, np.zeros((band_count, band_count, 1)))


def build_default_foregrounds(lmin: float, lmax: float) -> list[ForegroundComponent]:
    """Return tSZ, kSZ, clustered and Poisson CIB, and radio sources, each as it is at 150 GHz."""
    ell = np.arange(FOREGROUND_LMAX + 1)
    x = np.maximum(ell, _CORE_MULTIPOLE) / 3000
    edges = [
        lmin,
        *(edge for edge in _INNER_EDGES if lmin + _MIN_BIN_WIDTH < edge < lmax - _MIN_BIN_WIDTH),
        lmax,
    ]
    radio_sed = partial(compute_power_law_sed, index=_RADIO_INDEX)
    # Each D_l is 1 at x = 1. That of tSZ peaks near l = 4000, and that of kSZ levels off.
    shapes_and_scalings: dict[str, tuple[np.ndarray, Any]] = {
        THERMAL_SZ: (1.6 * x / (1 + 0.6 * x**1.8), partial(_normalise_sed, compute_tsz_sed)),
        "KSZ": (1.25 * x / (0.25 + x), np.ones_like),
        CLUSTERED_CIB: (
            x**0.8,
            partial(_sample_tilted_sed, compute_greybody_sed, "cib_clustered", DUST_INDEX),
        ),
        "CIB_POISSON": (x**2, partial(_sample_tilted_sed, compute_greybody_sed, "cib_poisson", DUST_INDEX)),
        "RADIO": (x**2, partial(_sample_tilted_sed, radio_sed, "radio", _RADIO_INDEX)),
    }
    return [
        ForegroundComponent(
            name,
            _D3000[name] * shape / x**2 * 2 * np.pi / (3000 * 3001) * (ell > 1),
            edges if name in (THERMAL_SZ, CLUSTERED_CIB) else (),
            scaling=scaling,
        )
        for name, (shape, scaling) in shapes_and_scalings.items()
    ]


def sample_emission(components: Mapping[str, ForegroundComponent], frequencies_ghz: np.ndarray) -> Emission:
    """Sample the parameters of `components`, as part of a NumPyro model."""
    size = max((component.fiducial.size for component in components.values()), default=0)
    spectra = {
        name: _resize_table(cast_to_default_dtype(component.sample_spectrum()), size, "constant")
        for name, component in components.items()
    }
    scalings = {name: _sample_scaling(each, frequencies_ghz, size) for name, each in components.items()}
    if not {THERMAL_SZ, CLUSTERED_CIB} <= components.keys():
        return Emission(spectra, scalings, None)
    correlation = sample_nominal_normal(
        CORRELATION_SITE, _CORRELATION, _CORRELATION_STD, linear=True, held=True, step=_CORRELATION_STEP
    )
    # The template is fixed, so that the spectra are linear in the correlation. tSZ is negative at 150 GHz.
    first, second = (
        _resize_table(components[name].fiducial, size, "constant") for name in (THERMAL_SZ, CLUSTERED_CIB)
    )
    cross_spectrum = -correlation * cast_to_default_dtype(np.sqrt(first * second))
    return Emission(
        spectra, scalings, limit_cross_spectrum(cross_spectrum, spectra[THERMAL_SZ], spectra[CLUSTERED_CIB])
    )


def _sample_scaling(component: ForegroundComponent, frequencies_ghz: np.ndarray, size: int) -> Array:
    """Return the factors of `component`, of shape (bands, 1 or `size`)."""
    scaling = component.scaling
    if callable(scaling) and np.isnan(frequencies_ghz).any():
        raise ValueError(f"each instrument needs a frequency_ghz, for the scaling of {component.name}")
    factors = jnp.asarray(scaling(frequencies_ghz) if callable(scaling) else scaling, float)
    if factors.ndim not in (1, 2) or len(factors) != len(frequencies_ghz):
        raise ValueError(
            f"the scaling of {component.name} must have shape (bands,) or (bands, multipoles) for "
            f"{len(frequencies_ghz)} bands, got {factors.shape}"
        )
    return factors[:, None] if factors.ndim == 1 else _resize_table(factors, size, "edge")


def _resize_table(table: Any, size: int, mode: str) -> Any:
    """Crop the last axis to `size`, or pad it as `numpy.pad` does with `mode`."""
    widths = [(0, 0)] * (table.ndim - 1) + [(0, max(size - table.shape[-1], 0))]
    return get_array_module(table).pad(table, widths, mode)[..., :size]


def _normalise_sed(compute_sed: Callable[[ArrayLike], np.ndarray], frequencies_ghz: np.ndarray) -> np.ndarray:
    """Return an SED at `frequencies_ghz`, over its value at 150 GHz."""
    return compute_sed(frequencies_ghz) / compute_sed(REFERENCE_GHZ)


def _sample_tilted_sed(
    compute_sed: Callable[[ArrayLike], np.ndarray],
    name: str,
    nominal_index: float,
    frequencies_ghz: np.ndarray,
) -> Array:
    """Sample the site `<name>_index`, and return the normalised SED with that spectral index."""
    index = sample_nominal_normal(f"{name}_index", nominal_index, _INDEX_STD, difference_step=_INDEX_STEP)
    tilt = cast_to_default_dtype(frequencies_ghz / REFERENCE_GHZ) ** (index - nominal_index)
    return cast_to_default_dtype(_normalise_sed(compute_sed, frequencies_ghz)) * tilt
