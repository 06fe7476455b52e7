"""Flat images in FITS files, `.npy` files and arrays, whose pixels are read on demand."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from astropy.io.fits import HDUList, Header
from astropy.wcs import WCS
from jax.typing import ArrayLike

from skymuse.analysis._io.fits_files import convert_metadata, open_fits
from skymuse.analysis._io.image_headers import (
    get_celestial_axes,
    get_plane_labels,
    get_polcconv,
    get_quantity,
    get_stokes_frame,
    get_stokes_parameter,
    get_unit,
)
from skymuse.analysis._io.labels import STOKES_I, WEIGHTING_KEYWORDS, MapQuantity, is_flag_set
from skymuse.analysis._io.paths import STOKES_PLACEHOLDER, split_extension, substitute_stokes
from skymuse.model._defaults import StokesFrame
from skymuse.model._geometry.sky_coordinates import get_celestial_wcs, recentre_wcs

# The limit on the pixels in the full-width rows that are read from one plane.
MAX_READ_PIXELS = 2**29
STOKES_COUNT = 3
# Relative to TT^3. The weight matrix of a well-measured pixel has a determinant of a quarter of that.
_MIN_RELATIVE_DETERMINANT = 1e-6
_FULL_WINDOW = slice(None), slice(None)

ImageSource = str | PathLike[str] | ArrayLike


class Image(NamedTuple):
    """An image or a cube of images.

    Attributes
    ----------
    name
        The path, or a description of the array, for error messages.
    load
        Returns the pixels at a tuple of a plane's indices and then a slice of rows.
    extensions
        The names of all HDUs in its file.
    stokes
        The Stokes parameter of each plane, if the header gives them.
    quantity
        The quantity that the header names, unless it may be a CMB map.
    weighting
        The keyword, such as APODIZED, that marks pixels as multiplied by weights that cannot be undone.
    metadata
        The header's cards, by lower-case keyword.
    polcconv
        The sign convention that the header states, such as "COSMO" or "IAU", or "".
    stokes_frame
        The reference direction of Q and U that the header states.
    """

    name: str
    shape: tuple[int, ...]
    load: Callable[[tuple[Any, ...]], np.ndarray]
    unit: str = ""
    wcs: WCS | None = None
    extensions: Sequence[str] = ()
    stokes: tuple[str, ...] = ()
    quantity: MapQuantity | None = None
    weighting: str = ""
    metadata: Mapping[str, str] = MappingProxyType({})
    polcconv: str = ""
    stokes_frame: StokesFrame | None = None

    @classmethod
    def from_source(cls, source: ImageSource, role: str = "map") -> "Image":
        """Open a path, which may end in `[NAME]` or `[NUMBER]`, or an array, which may have a `wcs`.

        `role`, such as "mask", names an array in error messages.
        """
        if not isinstance(source, str | PathLike):
            image = _wrap_array(f"the {role} array", np.asanyarray(source))
        elif Path(source).suffix.lower() == ".npy":
            image = _wrap_array(str(source), _open_memory_map(Path(source)))
        else:
            image = _open_fits_image(Path(source))
        if len(image.shape) < 2 or 0 in image.shape:
            raise ValueError(f"{image.name} holds an array of shape {image.shape}, not a flat map")
        return image._replace(wcs=image.wcs and recentre_wcs(image.wcs, image.shape[-1]))

    @property
    def plane_shape(self) -> tuple[int, ...]:
        """The shape without the two pixel axes and without axes of length 1."""
        return tuple(length for length in self.shape[:-2] if length > 1)

    def read_plane(
        self, plane: int = 0, window: tuple[slice, slice | np.ndarray] = _FULL_WINDOW
    ) -> np.ndarray:
        """Return the rows and columns `window` of the plane with the flattened index `plane`, as floats."""
        rows = range(self.shape[-2])[window[0]]
        if len(rows) * self.shape[-1] > MAX_READ_PIXELS:
            raise ValueError(
                f"{self.name} has shape {self.shape}, over the limit of {MAX_READ_PIXELS}: give a --box"
            )
        index = map(int, np.unravel_index(plane, self.shape[:-2])) if self.shape[:-2] else ()
        first_row, last_row = sorted((rows[0], rows[-1]))
        return np.array(self.load((*index, slice(first_row, last_row + 1)))[:: rows.step, window[1]], float)

    def find_planes(self, letter: str) -> list[int]:
        """Return the planes that the header labels as T, Q or U, and raise a `ValueError` if none is."""
        planes = [plane for plane, label in enumerate(self.stokes) if label == letter.replace("T", STOKES_I)]
        if not planes:
            advice = (
                "temperature: select that image, as FILE[NAME], or give --stokes QU"
                if letter == "T"
                else f"{letter}: give a file with both Q and U, or put {STOKES_PLACEHOLDER} for the letter "
                "in the name of the file or extension"
            )
            raise ValueError(
                f"{self.name} holds Stokes {', '.join(dict.fromkeys(self.stokes))}, by its header, and no "
                + advice
            )
        return planes

    def select_auxiliary_plane(self, role: str) -> int:
        """Return the temperature's plane of weights or noise, given by Stokes parameter or by pair."""
        if self.stokes:
            return self.find_planes("T")[0]
        if set(self.plane_shape) - {STOKES_COUNT}:
            raise ValueError(f"the {role} {self.name} has shape {self.shape}, and is not one image")
        return 0


def is_image_file(path: Path) -> bool:
    """Return whether `path` names a `.npy` file or a FITS image, and not a table."""
    path, extension = split_extension(substitute_stokes(path, "Q"))
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if not suffixes & {".fits", ".fit", ".fz"}:
        return ".npy" in suffixes
    with open_fits(path) as hdus:
        if extension and extension in hdus:
            return hdus[extension].is_image
        return bool(hdus[0].shape or (hdus[1:2] and hdus[1].is_image))


def list_polarisation_extensions(path: Path) -> dict[str, list[int]]:
    """Return the indices of the images in a FITS file that are labelled as maps of Q, and of U."""
    indices: dict[str, list[int]] = {"Q": [], "U": []}
    with open_fits(path) as hdus:
        for index, hdu in enumerate(hdus):
            headers = hdu.header, _get_inherited_labels(hdus)
            if hdu.is_image and hdu.shape and get_quantity(*headers) is None:
                indices.get(get_stokes_parameter(*headers), []).append(index)
    return indices


def _wrap_array(name: str, array: np.ndarray) -> Image:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    values = np.ma.filled(array.astype(float), np.nan) if np.ma.isMaskedArray(array) else np.asarray(array)
    return Image(
        name, array.shape, values.__getitem__, str(getattr(array, "unit", "")), get_celestial_wcs(array)
    )


def _open_memory_map(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError):
        raise ValueError(f"{path} cannot be read as a whole .npy file of numbers") from None


def _open_fits_image(source: Path) -> Image:
    path, extension = split_extension(source)
    with open_fits(path) as hdus:
        hdu_index = _select_image(path, hdus, extension)
        header, shape = hdus[hdu_index].header, hdus[hdu_index].shape
        primary = _get_inherited_labels(hdus)
        try:
            wcs = WCS(header, hdus)
            stokes = get_plane_labels(header, primary, wcs, shape)
            celestial_wcs = get_celestial_axes(header, wcs)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        quantity = get_quantity(header, primary)
        load = partial(_load_section, path, hdu_index)
        weightings = [
            keyword
            for keyword in WEIGHTING_KEYWORDS
            if not quantity and is_flag_set(header if keyword in header else hdus[0].header, keyword)
        ]
        if "WEIGHTED" in weightings and (indices := _find_weighted_images(hdus, hdu_index)):
            load = partial(_load_unweighted_section, path, *indices)
            weightings.remove("WEIGHTED")
        return Image(
            name=str(source),
            shape=shape,
            load=load,
            unit=get_unit(header, hdus[0].header),
            wcs=celestial_wcs,
            extensions=[hdu.name for hdu in hdus],
            stokes=stokes,
            quantity=quantity,
            weighting=next(iter(weightings), ""),
            metadata=convert_metadata(primary) | convert_metadata(header),
            polcconv=get_polcconv(header, hdus[0].header),
            stokes_frame=get_stokes_frame(header, hdus[0].header),
        )


def _get_inherited_labels(hdus: HDUList) -> Header:
    """Return the primary header, unless it describes an image of its own."""
    return Header() if hdus[0].shape else hdus[0].header


def _select_image(path: Path, hdus: HDUList, extension: str) -> int:
    """Return the index of the named image, or else of the temperature, or of the first unpolarised one."""
    images = {index: hdu for index, hdu in enumerate(hdus) if hdu.is_image and hdu.shape}
    if not images:
        raise ValueError(f"{path} holds no image: a HEALPix map goes to `skymuse fit` alone, or to `ilc`")

    def rank_image(index: int) -> tuple[bool, bool]:
        headers = images[index].header, _get_inherited_labels(hdus)
        parameter = get_stokes_parameter(*headers)
        return parameter not in ("", STOKES_I), not parameter or get_quantity(*headers) is not None

    if not extension:
        return min(images, key=rank_image)
    for index, hdu in images.items():
        if extension.upper() in (hdu.name.upper(), str(index)):
            return index
    raise ValueError(f"{path} has no image {extension!r}, but only {[hdu.name for hdu in images.values()]}")


def _find_weighted_images(hdus: HDUList, hdu_index: int) -> tuple[int, list[int], list[list[int]]] | None:
    """Return the component and HDU indices for `_load_unweighted_section`, or None if an HDU is missing."""
    map_indices: dict[str, int | None] = {}
    weight_indices = {}
    for index, hdu in enumerate(hdus):
        if hdu.is_image and hdu.shape == hdus[hdu_index].shape:
            if is_flag_set(hdu.header, "ISWEIGHT"):
                weight_indices[frozenset(hdu.header.get("WTYPE", "TT"))] = index
            else:
                map_indices[get_stokes_parameter(hdu.header, Header())] = index
    names = "TQU" if len(weight_indices) > 1 else "T"
    parameter = get_stokes_parameter(hdus[hdu_index].header, Header()) or STOKES_I
    map_indices = {STOKES_I: map_indices.get("")} | map_indices | {parameter: hdu_index}
    labels = names.replace("T", STOKES_I)
    indices = [each for each in map(map_indices.get, labels) if each is not None]
    if len(indices) < len(names) or parameter not in list(labels):
        return None
    try:
        matrix = [[weight_indices[frozenset(first + second)] for second in names] for first in names]
        return labels.index(parameter), indices, matrix
    except KeyError:
        return None


def _load_section(path: Path, hdu_index: int, section: tuple[Any, ...]) -> np.ndarray:
    with open_fits(path) as hdus:
        try:
            return np.array(hdus[hdu_index].section[section])
        except ValueError as error:
            raise OSError(error) from None


def _load_unweighted_section(
    path: Path,
    component: int,
    map_indices: list[int],
    weight_indices: list[list[int]],
    section: tuple[Any, ...],
) -> np.ndarray:
    """Return one `component` of T, Q and U from the weighted maps, with NaN where the weights are singular.

    `map_indices` are the HDUs of the weighted maps, and `weight_indices` those of their weight matrix.
    """
    load_hdu = cache(lambda hdu_index: _load_section(path, hdu_index, section).astype(float))
    maps = np.stack([load_hdu(index) for index in map_indices], axis=-1)
    weights = np.nan_to_num([[load_hdu(index) for index in row] for row in weight_indices])
    weights = weights.transpose(2, 3, 0, 1)
    min_determinant = _MIN_RELATIVE_DETERMINANT * np.abs(weights[..., 0, 0]) ** len(map_indices)
    is_solvable = np.linalg.det(weights) > min_determinant
    pixels = np.full(is_solvable.shape, np.nan)
    pixels[is_solvable] = np.linalg.solve(weights[is_solvable], maps[is_solvable, :, None])[:, component, 0]
    return pixels
