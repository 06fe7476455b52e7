"""Shear maps and their noise, from catalogues of galaxy ellipticities."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
from jax.typing import ArrayLike

from skymuse.analysis.sphere._shear_binning import compute_shear_maps
from skymuse.analysis.tables._shear import MAX_ELLIPTICITY, ShearTable, read_shear_table
from skymuse.model import SphereMap
from skymuse.model._almanac.maps import Frame
from skymuse.model._almanac.sphere_model import MAX_NSIDE
from skymuse.model._core.arguments import check_integer, convert_real_array
from skymuse.model._defaults import Convention

__all__ = ["bin_shear", "read_shear_catalogue"]

# Responses are about 0.6 to 0.8 for metacalibration, 1 for calibrated shears and 1.7 for distortions.
_RESPONSE_LIMITS = (0.1, 3.0)
# The shape noise is measured from the galaxies, to a fractional error of 1 / sqrt(count) in power.
_MIN_GALAXY_COUNT = 100


def bin_shear(
    ra: ArrayLike,
    dec: ArrayLike,
    e1: ArrayLike,
    e2: ArrayLike,
    nside: int,
    *,
    convention: Convention,
    weights: ArrayLike = 1.0,
    response: ArrayLike = 1.0,
    subtract_mean: bool = True,
    **options: Any,
) -> SphereMap:
    """Average the ellipticities of one tomographic bin in HEALPix pixels, and measure the noise of each.

    Each ellipticity is rotated to the axes at its pixel's centre. The shape noise is the galaxies' scatter
    within pixels, as a function of their weight.

    Parameters
    ----------
    ra, dec : array_like, shape (galaxies,)
        Longitudes and latitudes, in degrees.
    e1, e2 : array_like, shape (galaxies,)
        The ellipticities.
    nside : int
        The HEALPix resolution.
    convention : {"healpix", "iau", "east-north", "west-north"}
        The axes that the ellipticities refer to, as in `SphereMap`.
    weights : float or array_like, shape (galaxies,)
        Non-negative weights. Galaxies with a weight of 0 are ignored.
    response : float or array_like, shape (galaxies,)
        The ellipticities' response to shear. They are all divided by its weighted mean.
    subtract_mean : bool
        Whether to subtract the weighted mean ellipticity, which is mostly an additive bias.
    **options
        Other arguments of `SphereMap`, such as `mask`.

    Returns
    -------
    SphereMap
        A shear with its noise, in which empty pixels are excluded.

    Raises
    ------
    ValueError
        If an argument is invalid, or fewer than 100 galaxies have a positive weight.

    Examples
    --------
    >>> random = np.random.default_rng(0)
    >>> ra, dec = random.uniform([0, -60], [90, 0], (5000, 2)).T
    >>> sky = bin_shear(ra, dec, *random.normal(0, 0.26, (2, 5000)), nside=8, convention="west-north")
    >>> sky.kind, sky.nside
    ('shear', 8)
    """
    nside = check_nside(nside)
    arguments = {"ra": ra, "dec": dec, "e1": e1, "e2": e2, "weights": weights, "response": response}
    columns = {name: convert_real_array(values, name) for name, values in arguments.items()}
    shape = (columns["ra"].size,)
    for name, values in columns.items():
        if values.shape != shape and (values.ndim or name not in ("weights", "response")):
            raise ValueError(f"{name} must have one value for each galaxy, shape {shape}, got {values.shape}")
    is_used = np.broadcast_to(columns["weights"] != 0, shape)
    columns = {name: np.broadcast_to(values, shape)[is_used] for name, values in columns.items()}
    _check_columns(columns)

    weights = columns["weights"]
    mean_response = np.average(columns["response"], weights=weights)
    if not _RESPONSE_LIMITS[0] <= mean_response <= _RESPONSE_LIMITS[1]:
        raise ValueError(
            f"the mean response is {mean_response:.3g}, outside {_RESPONSE_LIMITS[0]:g} to "
            f"{_RESPONSE_LIMITS[1]:g}: check the response and m, and their columns"
        )
    shear = (columns["e1"] + 1j * columns["e2"]) / mean_response
    if subtract_mean:
        shear -= np.average(shear, weights=weights)
    values, noise = compute_shear_maps(nside, columns["ra"], columns["dec"], shear, weights, convention)
    return SphereMap("shear", values, noise, convention=convention, **options)


def read_shear_catalogue(
    path: str | PathLike[str],
    nside: int,
    *,
    convention: Convention,
    columns: Mapping[str, str] | None = None,
    redshift_edges: Sequence[float] | None = None,
    response: float | Sequence[float] = 1.0,
    **options: Any,
) -> list[SphereMap]:
    """Read a shear catalogue, and apply `bin_shear` to each of its tomographic bins.

    Parameters
    ----------
    path : str or os.PathLike
        A FITS table, an ECSV file or delimited text, with a header.
    nside : int
        The HEALPix resolution.
    convention : {"healpix", "iau", "east-north", "west-north"}
        The axes that the ellipticities refer to, as in `SphereMap`.
    columns : mapping of str to str, optional
        The names of any of the columns "ra", "dec", "e1", "e2", "weight", "response", "r11", "r22", "m",
        "bin" and "redshift". The usual names are found without it. "" leaves an optional column unread.
    redshift_edges : sequence of float, optional
        The edges of the tomographic bins in the column of redshifts. By default a column of bin numbers
        defines them, or else all galaxies are in one bin.
    response : float or sequence of float
        A factor on the response that the columns give, for all bins or for each.
    **options
        Other arguments of `bin_shear`, such as `subtract_mean` and `mask`.

    Returns
    -------
    list of SphereMap
        A shear for each bin, in order of increasing bin number or redshift, in the catalogue's frame.

    Raises
    ------
    ValueError
        If the file is ambiguous or has invalid values, or an argument is invalid.
    """
    nside = check_nside(nside)
    table = read_shear_table(Path(path), columns or {}, redshift_edges)
    return bin_shear_table(Path(path), table, nside, response, convention=convention, **options)


def bin_shear_table(
    path: Path, table: ShearTable, nside: int, response: float | Sequence[float], **options: Any
) -> list[SphereMap]:
    """Apply `bin_shear` to each sample of the `table` that was read from `path`."""
    factors = convert_real_array(response, "response").ravel()
    if factors.size not in (1, len(table.samples)):
        raise ValueError(
            f"response needs one value, or one for each of the {len(table.samples)} bins of {path}, but has "
            f"{factors.size}"
        )
    options = {"frame": cast(Frame, table.frame)} | options
    maps = []
    for sample, factor in zip(table.samples, np.resize(factors, len(table.samples)), strict=True):
        label, longitude, latitude, e1, e2, weights, responses = sample
        try:
            maps.append(
                bin_shear(
                    longitude,
                    latitude,
                    e1,
                    e2,
                    nside,
                    weights=weights,
                    response=factor * responses,
                    **options,
                )
            )
        except ValueError as error:
            raise ValueError(f"{path}{', ' * bool(label)}{label}: {error}") from None
    return maps


def check_nside(nside: int) -> int:
    """Return `nside` as an integer, or raise `ValueError` unless it is a supported power of 2."""
    nside = check_integer(nside, "nside", 2, MAX_NSIDE)
    if nside.bit_count() != 1:
        raise ValueError(f"nside must be a power of 2, not {nside}")
    return nside


def _check_columns(columns: Mapping[str, np.ndarray]) -> None:
    """Raise `ValueError` if there are too few galaxies, or a value is missing or out of range."""
    if columns["ra"].size < _MIN_GALAXY_COUNT:
        raise ValueError(
            f"the shape noise needs at least {_MIN_GALAXY_COUNT} galaxies with a positive weight, got "
            f"{columns['ra'].size}"
        )
    limits = {"ra": (-360, 360), "dec": (-90, 90), "weights": (0, np.inf), "response": (-np.inf, np.inf)}
    for name, values in columns.items():
        lower, upper = limits.get(name, (-MAX_ELLIPTICITY, MAX_ELLIPTICITY))
        is_valid = np.isfinite(values) & (values >= lower) & (values <= upper)
        if not is_valid.all():
            raise ValueError(
                f"{name} must be finite and from {lower:g} to {upper:g}, got {values[~is_valid][0]:g}"
            )
