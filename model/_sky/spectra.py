"""Power spectra, as tables of C_l by integer multipole from 0."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array
from jax.typing import ArrayLike

from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import FlatSky
from skymuse.model._geometry.mode_matrices import scale_values
from skymuse.model._geometry.ring_grid import Box
from skymuse.model._geometry.stokes import StokesBasis
from skymuse.model._geometry.tangent_plane import get_plane

# The names of the spectra that every lensing model has, the last one optionally.
CMB, POTENTIAL, FOREGROUND = "TT", "PP", "FG"
E_MODES, CROSS, B_MODES = "EE", "TE", "BB"
# The names of a polarised foreground's components, by field.
POLARISED_FOREGROUNDS = {"E": "FG_EE", "B": "FG_BB"}
# About what an SPT-3G minimum-variance ILC leaves of the Agora foregrounds, as D_l at l = 3000 in uK^2.
FOREGROUND_D3000 = 12.0
# White power far above the Nyquist multipole still aliases into a pixelised map.
FOREGROUND_LMAX = 40_000

# The true correlation of T and E reaches 0.76.
_MAX_CORRELATION = 0.95

# Tables of C_l by the name of their spectrum.
SpectrumTables = Mapping[str, Any]


class Spectra(NamedTuple):
    """The three spectra of a lensed CMB map with a foreground.

    Each is a table of C_l by multipole from 0. They may differ in length, and have no power past their end.

    Parameters
    ----------
    tt : array_like, shape (multipoles,)
        The unlensed temperature, in uK^2 sr.
    pp : array_like, shape (multipoles,)
        The lensing potential, in rad^4 sr.
    fg : array_like, shape (multipoles,), optional
        The foreground, in uK^2 sr, or None for a sky without one.
    """

    tt: Any
    pp: Any
    fg: Any = None


class PolarisationSpectra(NamedTuple):
    """The unlensed polarisation spectra of the CMB, as tables of C_l in uK^2 sr by multipole from 0.

    Parameters
    ----------
    ee, te : array_like, shape (multipoles,)
        The E modes, and their cross-spectrum with the temperature, with CAMB's sign.
    bb : array_like, shape (multipoles,), optional
        The B modes before lensing, or None for a sky without any.
    """

    ee: Any
    te: Any
    bb: Any = None


def convert_to_tables(spectra: Spectra | PolarisationSpectra) -> dict[str, Any]:
    """Return the tables that `spectra` has, by their names, such as `CMB` and `POTENTIAL`."""
    return {name.upper(): table for name, table in spectra._asdict().items() if table is not None}


def convert_to_spectra(tables: SpectrumTables) -> Spectra:
    """Return the three standard spectra among `tables`."""
    return Spectra(tables.get(CMB), tables[POTENTIAL], tables.get(FOREGROUND))


@cache
def fiducial_spectra() -> Spectra:
    """Load the default spectra.

    Returns
    -------
    Spectra
        The Planck 2018 best fit to l = 10,000, and a foreground of constant C_l with D_3000 = 12 uK^2.
        The arrays are read-only.

    Examples
    --------
    >>> foreground = fiducial_spectra().fg
    >>> round(float(foreground[3000]) * 3000 * 3001 / 6.283185, 3)
    12.0
    """
    tt, pp = _load_tables("planck2018.csv")
    fg = np.full(FOREGROUND_LMAX + 1, FOREGROUND_D3000 * 2 * np.pi / (3000 * 3001))
    fg[:2] = 0
    fg.flags.writeable = False
    return Spectra(tt, pp, fg)


def fiducial_polarisation(tensor_to_scalar_ratio: float = 0.0) -> PolarisationSpectra:
    """Load the default polarisation spectra.

    Parameters
    ----------
    tensor_to_scalar_ratio : float
        The r at 0.05 / Mpc of the B modes. With 0 there are none. The tensors' TT, EE and TE are left to
        the bandpowers.

    Returns
    -------
    PolarisationSpectra
        The Planck 2018 best fit, to l = 10,000.

    Raises
    ------
    ValueError
        If `tensor_to_scalar_ratio` is negative.

    Examples
    --------
    >>> fiducial_polarisation().bb is None
    True
    """
    if not 0 <= tensor_to_scalar_ratio < np.inf:
        raise ValueError(f"tensor_to_scalar_ratio must be zero or positive, not {tensor_to_scalar_ratio}")
    ee, te, bb = _load_tables("planck2018_polarisation.csv")
    return PolarisationSpectra(ee, te, tensor_to_scalar_ratio * bb if tensor_to_scalar_ratio else None)


@cache
def _load_tables(name: str) -> np.ndarray:
    """Return the read-only spectra of a packaged file, of shape (spectra, multipoles)."""
    with files("skymuse.model.data").joinpath(name).open() as table:
        tables = np.ascontiguousarray(np.loadtxt(table, delimiter=",", unpack=True)[1:])
    tables.flags.writeable = False
    return tables


def interpolate_spectrum(table: ArrayLike, ell: ArrayLike) -> Any:
    """Interpolate a table linearly at real multipoles.

    The result is differentiable if `table` is a JAX array, and is otherwise in NumPy's float64.
    """
    if not isinstance(table, Array):
        padded_table = np.append(np.asarray(table, float), 0.0)
        return np.interp(ell, np.arange(padded_table.size), padded_table)  # type: ignore[arg-type]
    padded = jnp.append(table.astype(float), jnp.zeros(2))
    # XLA would compute the indices of a fixed grid while it compiles, which takes seconds.
    ell = jnp.minimum(jax.lax.optimization_barrier(jnp.asarray(ell, float)), padded.size - 2)
    below = jnp.floor(ell)
    index = below.astype(jnp.int32)
    return padded[index] + (ell - below) * (padded[index + 1] - padded[index])


def compute_lensing_change(grid: FlatSky, unlensed: Any, potential: Any) -> Any:
    """Return the variance that lensing adds to each mode, to first order in that of the potential.

    All arrays are on the modes of `grid`, in NumPy or JAX. `unlensed` and the result may be covariances of
    Stokes parameters, each of which is lensed as a scalar.
    """
    fft = jnp.fft if isinstance(unlensed, Array) else scipy.fft
    products = 0
    for first, second, count in list_axis_pairs(grid):
        factor = (first * second).astype(potential.dtype)
        deflection = fft.irfft2(factor * potential, grid.shape)
        gradient = fft.irfft2(scale_values(factor, unlensed), grid.shape)
        products += scale_values(count * (deflection - deflection[0, 0]), gradient)
    return fft.rfft2(products).real


def compute_lensed_variance(box: Box, unlensed: np.ndarray, potential: np.ndarray) -> np.ndarray:
    """Return `unlensed` plus `compute_lensing_change` on the modes of `box`, kept positive definite."""
    plane = get_plane(box)
    change = compute_lensing_change(plane.grid, plane.expand_table(unlensed), plane.expand_table(potential))
    total = unlensed + plane.reduce_to_table(change)
    # The expansion overshoots where lensing is strong.
    basis = StokesBasis.from_covariance(box, unlensed)
    variances = {
        pair: np.maximum(basis.extract_variance(total, pair), basis.extract_variance(unlensed, pair) / 2)
        for pair in (2 * field for field in basis.fields)
    }
    if basis.stokes == "TQU":
        variances[CROSS] = limit_cross_spectrum(
            basis.extract_variance(total, CROSS), variances[CMB], variances[E_MODES]
        )
    return basis.build_covariance(variances)


def list_axis_pairs(box: FlatSky) -> list[tuple[np.ndarray, np.ndarray, int]]:
    """Return each unordered pair of the multipoles (ly, lx), and the number of ordered pairs that it is."""
    return [(box.ly, box.ly, 1), (box.ly, box.lx, 2), (box.lx, box.lx, 1)]


def limit_cross_spectrum(cross: Any, first: Any, second: Any) -> Any:
    """Return `cross`, clipped so that its covariance with these two auto-spectra is positive definite."""
    xp = get_array_module(cross)
    # The product of two C_l can underflow float32, and the root of zero has no derivative.
    roots = [xp.sqrt(xp.where(each > 0, each, 1)) * (each > 0) for each in (first, second)]
    limit = _MAX_CORRELATION * roots[0] * roots[1]
    return xp.clip(cross, -limit, limit)


def shift_to_wavenumbers(table: Array) -> Array:
    """Return C at the flat-sky wavenumbers k = l + 1/2. The shift is 0.15% in TT, and 1% in PP."""
    return (table + jnp.pad(table[:-1], (1, 0))) / 2


def magnify_spectrum(table: Array, convergence: Array) -> Array:
    """Return a spectrum as seen through a uniform convergence, which rescales all angles."""
    scale = 1 - convergence
    size = len(table)
    return interpolate_spectrum(table, jnp.minimum(jnp.arange(size) / scale, size - 1)) / scale**2
