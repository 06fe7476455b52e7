"""The Gaussian fields that make up the sky, and the parameters of their spectra."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpyro
from jax import Array

from skymuse.model._core.arguments import convert_real_array, get_array_module
from skymuse.model._core.sites import FlatAmplitude
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.ring_grid import Box
from skymuse.model._geometry.stokes import FIELDS_BY_STOKES, StokesBasis
from skymuse.model._sky.bins import Bins, check_edges, format_bin_labels
from skymuse.model._sky.spectra import (
    B_MODES,
    CMB,
    CROSS,
    E_MODES,
    FOREGROUND,
    POTENTIAL,
    SpectrumTables,
    interpolate_spectrum,
)

_STANDARD_SITES = {CMB: "T", POTENTIAL: "phi", FOREGROUND: "g", E_MODES: "E", B_MODES: "B"}


@dataclass(frozen=True, eq=False)
class SkyComponent:
    """An isotropic Gaussian field in the sky, independent of the others.

    Parameters
    ----------
    name : str
        The name of its spectrum, such as "CIB". Its amplitudes are the site ``A_CIB``.
    fiducial : array_like, shape (multipoles,)
        Its C_l in uK^2 sr, by multipole from 0. The field has only the modes where this is positive.
    edges : sequence of float, optional
        The edges of its bins, each of which has an amplitude with a flat prior. The outer bins extend over
        all lower and higher multipoles. By default it has one bin.
    spectrum : callable, optional
        A NumPyro function from `fiducial` to the component's C_l. Its sites replace the amplitudes.
    is_lensed : bool
        Whether it is lensed by phi, as the CMB is.
    site : str, optional
        The name of the field's latent site and of its map. By default it is `name` in lower case.
    field : {"T", "E", "B"}
        What it contributes to. A polarised foreground is one component in E and another in B.

    Raises
    ------
    ValueError
        If `name` is no identifier, `fiducial` is not finite and non-negative, or `edges` do not increase.

    Examples
    --------
    >>> ell = np.arange(10_001)
    >>> dust = SkyComponent("DUST", 1e-5 * (np.maximum(ell, 80) / 3000) ** -2.4 * (ell > 1))
    >>> dust.amplitude_site, dust.site
    ('A_DUST', 'dust')
    """

    name: str
    fiducial: np.ndarray
    edges: Sequence[float] = ()
    spectrum: Callable[[Array], Array] | None = None
    is_lensed: bool = False
    site: str = ""
    field: str = "T"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f"a component's name must be a word such as 'CIB', got {self.name!r}")
        table = convert_real_array(self.fiducial, f"the fiducial {self.name}")
        if self.field not in ("T", "E", "B"):
            raise ValueError(f"a component's field must be 'T', 'E' or 'B', got {self.field!r}")
        if table.ndim != 1 or not (np.all(np.isfinite(table) & (table >= 0)) and table.any()):
            raise ValueError(
                f"the fiducial {self.name} must be a table of finite C_l >= 0 by multipole from 0"
            )
        object.__setattr__(self, "fiducial", table)
        object.__setattr__(self, "site", self.site or self.name.lower())
        if len(self.edges):
            object.__setattr__(self, "edges", check_edges(self.edges, self.name))

    @property
    def field_pair(self) -> str:
        """The two fields that its spectrum correlates, such as "TT"."""
        return 2 * self.field

    @property
    def template(self) -> np.ndarray:
        """The derivative of its C_l with respect to the amplitude, by multipole from 0."""
        return self.fiducial

    @property
    def amplitude_site(self) -> str:
        """The name of the site of its amplitudes."""
        return f"A_{self.name}"

    @property
    def bin_labels(self) -> list[str]:
        """A label such as "200-400" for each bin."""
        return format_bin_labels(self.edges)

    @property
    def bin_metadata(self) -> dict[str, list[Any]]:
        """The "spectrum", "ell_min" and "ell_max" of each bin, which results carry."""
        lows, highs = zip(*pairwise(self.edges), strict=True)
        return {"spectrum": [self.name] * len(lows), "ell_min": list(lows), "ell_max": list(highs)}

    def find_bins(self, ell: np.ndarray) -> np.ndarray:
        """Find the bin of each multipole.

        Parameters
        ----------
        ell : numpy.ndarray
            Multipoles, of any shape.

        Returns
        -------
        numpy.ndarray
            Bin indices from 0, of the same shape.
        """
        return np.digitize(ell, self.edges[1:-1])

    def sample_spectrum(self) -> Array:
        """Sample the component's parameters, as part of a NumPyro model.

        Returns
        -------
        jax.Array, shape (multipoles,)
            The C_l that they give.
        """
        fiducial = cast_to_default_dtype(self.fiducial)
        if self.spectrum is not None:
            return self.spectrum(fiducial)
        hints = {"labels": self.bin_labels, "metadata": self.bin_metadata, "linear": True}
        amplitudes = numpyro.sample(self.amplitude_site, FlatAmplitude(len(self.edges) - 1), infer=hints)
        spectrum = amplitudes[self.find_bins(np.arange(fiducial.size))] * cast_to_default_dtype(self.template)
        if self.template is self.fiducial:
            return spectrum
        return spectrum + cast_to_default_dtype(self.fiducial - self.template)


class CrossSpectrum(SkyComponent):
    """The cross-spectrum of the CMB's T and E. It has bandpowers, but no field of its own.

    TE changes sign, so its amplitudes A do not multiply it. Instead they shift its correlation coefficient:
    TE = fiducial TE + (A - 1) sqrt(fiducial TT fiducial EE).
    """

    _template: np.ndarray

    def __init__(self, tables: SpectrumTables, edges: Sequence[float]) -> None:
        tt, ee, te = (
            convert_real_array(tables[name], f"the fiducial {name}", 1) for name in (CMB, E_MODES, CROSS)
        )
        size = min(tt.size, ee.size)
        template = np.sqrt(tt[:size] * ee[:size])
        te = np.pad(te, (0, size))[:size]
        if not np.all(np.abs(te) <= template):
            raise ValueError(
                f"the fiducial TE exceeds sqrt(TT EE) at l = {np.argmin(np.abs(te) <= template)}: give all "
                "three as C_l in uK^2 sr, for one cosmology"
            )
        super().__init__(CROSS, template, edges, is_lensed=True)
        object.__setattr__(self, "fiducial", te)
        object.__setattr__(self, "_template", template)

    @property
    def field_pair(self) -> str:
        """The name "TE"."""
        return CROSS

    @property
    def template(self) -> np.ndarray:
        """The root of the product of the fiducial TT and EE."""
        return self._template


# The components of a sky by name. The lensing potential is one of them.
Components = Mapping[str, SkyComponent]


def build_standard_components(tables: SpectrumTables, bins: Bins, stokes: str) -> list[SkyComponent]:
    """Return the lensing potential, and those of the spectra in `tables` that a map of `stokes` has."""
    components: list[SkyComponent] = []
    for name, table in tables.items():
        fields = "T" if name in (POTENTIAL, FOREGROUND) else name
        if name != POTENTIAL and not set(fields) <= set(FIELDS_BY_STOKES[stokes]):
            continue
        edges = bins.edges(name.lower()).tolist()
        if name == CROSS:
            components.append(CrossSpectrum(tables, edges))
        else:
            is_lensed = name not in (POTENTIAL, FOREGROUND)
            components.append(
                SkyComponent(name, table, edges, None, is_lensed, _STANDARD_SITES[name], fields[0])
            )
    return components


def build_stokes_basis(grid: Box, components: Components) -> StokesBasis:
    """Return the basis of the Stokes parameters that `components` have."""
    return StokesBasis(grid, "TQU" if CROSS in components else "QU" if E_MODES in components else "T")


def sum_by_lensing(components: Components, values: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the sums of `values` over the lensed and over the unlensed components.

    An empty sum is an array of zeros.
    """
    terms = [(components[name].is_lensed, value) for name, value in values.items()]
    zeros = get_array_module(terms[0][1]).zeros_like(terms[0][1])
    lensed = sum((value for is_lensed, value in terms if is_lensed), zeros)
    return lensed, sum((value for is_lensed, value in terms if not is_lensed), zeros)


class ModeVariances(NamedTuple):
    """The prior variances of a grid's modes, as arrays with the shape of its `ell`.

    Attributes
    ----------
    by_name
        That of each component.
    lensed, unlensed
        Their sums over the components that phi lenses, before lensing, and over the others. For a polarised
        sky they are covariances of the Stokes parameters.
    potential
        That of phi.
    """

    by_name: dict[str, Any]
    lensed: Any
    unlensed: Any
    potential: Any


def compute_mode_variances(
    grid: Box, components: Components, spectra: SpectrumTables, supports: Mapping[str, Any] | None = None
) -> ModeVariances:
    """Return the variances of the modes of `grid` under `spectra`.

    They are JAX arrays if the spectra are. Each is zero outside its entry of `supports`, which by default
    is where the component's fiducial has power.
    """
    by_name = {}
    for name, component in components.items():
        support = (
            interpolate_spectrum(component.template, grid.ell) > 0 if supports is None else supports[name]
        )
        by_name[name] = interpolate_spectrum(spectra[name], grid.ell) * support / grid.pixel_area
    basis = build_stokes_basis(grid, components)
    covariances = {
        name: basis.embed_variance(variance, components[name].field_pair)
        for name, variance in by_name.items()
        if name != POTENTIAL
    }
    return ModeVariances(by_name, *sum_by_lensing(components, covariances), by_name[POTENTIAL])
