"""The images that hold the Stokes parameters of a flat map, and their sign convention and frame."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skymuse.analysis._flat_maps.temperature import (
    check_is_temperature,
    is_stokes_cube,
    list_stack_planes,
    read_temperature,
    select_temperature_plane,
)
from skymuse.analysis._io.cuts import Cut
from skymuse.analysis._io.images import STOKES_COUNT, Image, ImageSource, list_polarisation_extensions
from skymuse.analysis._io.labels import CONVENTIONS_BY_POLCCONV, STOKES_I, parse_polcconv
from skymuse.analysis._io.paths import STOKES_PLACEHOLDER, join_extension, split_extension, substitute_stokes
from skymuse.analysis._reprojection.pixelisation import Pixelisation
from skymuse.analysis._reprojection.reprojection import Reprojection
from skymuse.model._core.blank_values import is_missing
from skymuse.model._core.units import get_microkelvin_factor
from skymuse.model._defaults import StokesConvention, StokesFrame

_SEPARATE_FILES_ADVICE = f"put {STOKES_PLACEHOLDER} for the letter in the name of the file or extension"


class MapSource(NamedTuple):
    """The images of one flat map or of a stack of maps.

    Attributes
    ----------
    images
        The image that holds each parameter of `stokes`. A cube is repeated.
    stokes
        "T", "QU" or "TQU".
    units
        The unit of each image.
    convention
        The sign convention of U in the images, or None for temperature.
    stokes_frame
        The reference direction of Q and U, or None if it is not known.
    """

    images: tuple[Image, ...]
    stokes: str
    units: tuple[str, ...]
    convention: StokesConvention | None = None
    stokes_frame: StokesFrame | None = None

    @classmethod
    def from_source(
        cls, source: ImageSource, stokes: str, unit: str | None, default_unit: str = ""
    ) -> "MapSource":
        """Open `source`. `unit` overrides the headers, and `default_unit` applies if none states a unit."""
        images = _open_stokes_images(source, stokes)
        for image in images:
            check_is_temperature(image)
        if stokes != "T":
            _check_layout(images, stokes)
        default_unit = next((image.unit for image in images if image.unit), default_unit)
        return cls(images, stokes, tuple(unit or image.unit or default_unit for image in images))

    @property
    def image(self) -> Image:
        """The first image, whose pixels are those of the map."""
        return self.images[0]

    def resolve_polarisation(
        self, convention: StokesConvention | None, stokes_frame: StokesFrame | None
    ) -> "MapSource":
        """Return a copy with the convention and frame that the header states, or else with these.

        Raises
        ------
        ValueError
            If an argument contradicts the header, or the convention is unknown.
        """
        if self.stokes == "T":
            if convention or stokes_frame:
                raise ValueError("convention and stokes_frame apply to Q and U: give --stokes QU or TQU")
            return self
        image = self.images[-1]
        stated = parse_polcconv(image.polcconv, convention, image.name)
        # Arrays have pixell's convention, and without sky coordinates the image's axes define the signs.
        is_fits_sky_map = any(each.wcs is not None and each.metadata for each in self.images)
        if not (stated or convention) and (image.polcconv or is_fits_sky_map):
            raise ValueError(
                f"{image.name} has {f'POLCCONV {image.polcconv}' if image.polcconv else 'no POLCCONV card'}, "
                "so the sign of U is unknown: give --convention healpix (COSMO, as pixell writes) or iau"
            )
        return self._replace(
            convention=stated or convention or "healpix",
            stokes_frame=self._resolve_frame(stokes_frame, "stokes_frame"),
        )

    def inherit_polarisation(
        self, convention: StokesConvention | None, stokes_frame: StokesFrame | None
    ) -> "MapSource":
        """Return a copy with the header's convention or else the map's, after checking the map's frame."""
        if self.stokes == "T":
            return self
        return self._replace(
            convention=CONVENTIONS_BY_POLCCONV.get(self.images[-1].polcconv, convention),
            stokes_frame=self._resolve_frame(stokes_frame, "the map's stokes_frame"),
        )

    def select_planes(
        self, cut: Cut | Reprojection, plane: int | None, role: str, has_sky: bool = True
    ) -> tuple[int, ...]:
        """Return the plane of each Stokes parameter of the only map, or of the one that includes `plane`."""
        if self.stokes == "T":
            return (select_temperature_plane(self.image, cut, plane, role, has_sky),)
        stack = self.list_planes(cut, role, has_sky)
        if plane is not None:
            stack = [planes for planes in stack if plane in planes]
            if not stack:
                raise ValueError(
                    f"plane {plane} of {self.image.name} is not Stokes {' or '.join(self.stokes)}"
                )
        if len(stack) > 1:
            advice = f"select one with --plane {stack[0][0]}" if role == "map" else "give one in each file"
            raise ValueError(f"{self.image.name} holds {len(stack)} maps of {self.stokes}: {advice}")
        return stack[0]

    def list_planes(self, cut: Cut | Reprojection, role: str, has_sky: bool) -> list[tuple[int, ...]]:
        """Return the plane of each Stokes parameter, for each map of the stack."""
        if self.stokes == "T":
            return [(plane,) for plane in list_stack_planes(self.image, cut, role, has_sky)]
        planes = [
            image.find_planes(letter)
            for image, letter in zip(self._label_images(cut, role, has_sky), self.stokes, strict=True)
        ]
        if len({len(indices) for indices in planes}) > 1:
            counts = ", ".join(f"{len(each)} of {key}" for each, key in zip(planes, self.stokes, strict=True))
            raise ValueError(f"{self.image.name} has unequal numbers of planes: {counts}")
        return list(zip(*planes, strict=True))

    def read_pixels(self, cut: Cut | Reprojection, planes: tuple[int, ...], role: str) -> np.ndarray:
        """Return one map in uK with COSMO signs. If it is polarised, its first axis is `stokes`."""
        factors = [get_microkelvin_factor(unit) for unit in self.units]
        if self.convention == "iau":
            factors[-1] *= -1
        inputs = list(zip(self.images, planes, factors, strict=True))
        polarisation = []
        if isinstance(cut, Reprojection) and self.stokes != "T":
            blocks = np.array([cut.read_blocks(image, plane, role) for image, plane, _ in inputs[-2:]])
            blocks[is_missing(blocks)] = np.nan
            blocks *= np.reshape(factors[-2:], (2, 1, 1))
            polarisation = list(cut.combine_polarisation(blocks))
            del inputs[-2:]
        maps = [read_temperature(image, cut, plane, role, factor) for image, plane, factor in inputs]
        maps += polarisation
        return maps[0] if self.stokes == "T" else np.stack(maps)

    def _resolve_frame(self, expected: StokesFrame | None, name: str) -> StokesFrame | None:
        """Return the frame that the header states, which must be the `expected` one, named `name`."""
        image = self.images[-1]
        if Pixelisation.from_image(image) is not None:
            # The columns of a cylindrical map are meridians, so both frames are the same.
            return "north"
        if image.stokes_frame and expected not in (None, image.stokes_frame):
            raise ValueError(
                f"{image.name} has FLATPOL = {'T' if image.stokes_frame == 'grid' else 'F'}, so its Q and U "
                f"are in the frame {image.stokes_frame!r}, but {name} is {expected!r}"
            )
        return image.stokes_frame or expected

    def _label_images(self, cut: Cut | Reprojection, role: str, has_sky: bool) -> tuple[Image, ...]:
        """Return `images`. An unlabelled cube is labelled as T, Q and U, or Q and U, along its last axis."""
        image = self.image
        if image.stokes:
            return self.images
        count = image.plane_shape[-1]
        if count == STOKES_COUNT and not is_stokes_cube(image, cut, role, has_sky, is_stack=True):
            raise ValueError(
                f"{image.name} has no Stokes labels, and its planes 1 and 2 are too bright to be the Q and U "
                "of plane 0: give T, Q and U in that order, or label them in the header"
            )
        labels = tuple("IQU"[-count:]) * (int(np.prod(image.plane_shape)) // count)
        return (image._replace(stokes=labels),) * len(self.stokes)


def _check_layout(images: tuple[Image, ...], stokes: str) -> None:
    """Raise a `ValueError` unless each image has its Stokes parameter, by its labels or else by its shape."""
    for image, letter in zip(images, stokes, strict=True):
        if image.stokes:
            image.find_planes(letter)
        elif image.plane_shape[-1:] not in ((len(stokes),), (STOKES_COUNT,)):
            raise ValueError(
                f"{image.name} has shape {image.shape}, with no axis of Stokes {stokes}: give a cube, or "
                f"{_SEPARATE_FILES_ADVICE}"
            )


def _open_stokes_images(source: ImageSource, stokes: str) -> tuple[Image, ...]:
    """Return the image of each Stokes parameter, from a cube, labelled extensions or separate files."""
    if isinstance(source, list | tuple) and any(isinstance(each, str | PathLike) for each in source):
        raise ValueError(f"give one path, not {len(source)}: for separate files, {_SEPARATE_FILES_ADVICE}")
    path = Path(source) if isinstance(source, str | PathLike) else None
    if path is not None and STOKES_PLACEHOLDER in str(path):
        return tuple(_open_separate_image(substitute_stokes(path, letter), letter) for letter in stokes)
    image = Image.from_source(source)
    is_cube = {"Q", "U"} <= set(image.stokes)
    if stokes == "T" or is_cube or path is None or not image.extensions or split_extension(path)[1]:
        return (image,) * len(stokes)
    extensions = list_polarisation_extensions(path)
    if not any(extensions.values()):
        return (image,) * len(stokes)
    images = [_open_separate_image(path, "T")] if "T" in stokes else []
    for letter, indices in extensions.items():
        if len(indices) != 1:
            raise ValueError(f"{path} has {len(indices)} images of Stokes {letter}: {_SEPARATE_FILES_ADVICE}")
        images.append(Image.from_source(join_extension(path, str(indices[0]))))
    return tuple(images)


def _open_separate_image(path: Path, letter: str) -> Image:
    """Open an image that should hold only the Stokes parameter `letter`, and label it if it has no labels."""
    image = Image.from_source(path)
    # A generic name such as MAP gives the label I.
    if letter != "T" and set(image.stokes) <= {STOKES_I}:
        return image._replace(stokes=(letter,) * int(np.prod(image.plane_shape)))
    return image._replace(stokes=image.stokes or (STOKES_I,) * int(np.prod(image.plane_shape)))
