"""The validation of a directory of patches, as independent measurements of the same parameters."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from astropy.wcs import WCS

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._io.paths import PATCH_PATTERN
from skymuse.analysis._settings.fit import FitSettings
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._storage.formats import compute_digest
from skymuse.model import Bins
from skymuse.model._sky.spectra import POTENTIAL

_POSITION_SAMPLE_COUNT = 2000
# Adjacent patches may both keep pixels along their common edge.
_MAX_OVERLAP_FRACTION = 0.03


class Patch(NamedTuple):
    """What combining needs of one validated patch.

    Attributes
    ----------
    digest
        That of its pixels.
    shared_values
        The properties that all patches must share, by their names in a message.
    information
        Its forecast Fisher information on the lensing power.
    bins
        Those that its settings give.
    keep : numpy.ndarray, shape (rows, columns)
        True for the pixels that are fitted.
    """

    path: Path
    digest: str
    shared_values: dict[str, str]
    area_deg2: float
    information: float
    bins: Bins
    wcs: WCS | None
    keep: np.ndarray

    @classmethod
    def from_path(cls, path: Path, settings: FitSettings) -> Self:
        """Read the map at `path` with `settings`."""
        try:
            resolved, sky, model = FitInputs.from_settings(settings.model_copy(update={"map": path}))
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from None
        observation = model.observation
        mode_information = Forecast(model).compute_amplitude_information(POTENTIAL)
        shared_values = {
            "stokes": sky.stokes,
            "foregrounds": resolved.foregrounds,
            "fiducial spectra": compute_digest([each.fiducial for each in model.components.values()]),
        }
        return cls(
            path,
            compute_digest(sky.pixels),
            shared_values,
            observation.area_deg2,
            observation.sky_fraction * mode_information.sum(),
            model.bins,
            sky.wcs,
            observation.keep,
        )

    def compute_overlap(self, other: Self) -> float:
        """Return the fraction of the kept pixels that `other` keeps too, or 0 without a common frame."""
        if self.wcs is None or other.wcs is None or self.wcs.wcs.lngtyp != other.wcs.wcs.lngtyp:
            return 0.0
        indices = np.random.default_rng(0).choice(np.flatnonzero(self.keep), _POSITION_SAMPLE_COUNT)
        coordinates = self.wcs.array_index_to_world_values(*np.unravel_index(indices, self.keep.shape))
        positions = np.rint(other.wcs.world_to_pixel_values(*coordinates)[::-1]).T
        inside = positions[np.all((positions >= 0) & (positions < other.keep.shape), axis=1)]
        return other.keep[*inside.astype(int).T].sum() / _POSITION_SAMPLE_COUNT


def read_patches(settings: FitSettings) -> list[Patch]:
    """Read all patches in the directory `settings.map`, and check that they can be combined."""
    patches: list[Patch] = []
    for path in sorted(settings.map.glob(PATCH_PATTERN)):
        patch = Patch.from_path(path, settings)
        for other in patches:
            _check_pair(other, patch)
        patches.append(patch)
    if not patches:
        raise FileNotFoundError(
            f"{settings.map} has no patch-NN.fits: give a map, or an output directory of `skymuse patches`"
        )
    return patches


def _check_pair(first: Patch, second: Patch) -> None:
    """Raise `ValueError` if two patches measure the same sky, or different parameters."""
    paths = f"{first.path} and {second.path}"
    smaller, larger = sorted([first, second], key=lambda patch: patch.area_deg2)
    if first.digest == second.digest or smaller.compute_overlap(larger) > _MAX_OVERLAP_FRACTION:
        raise ValueError(f"{paths} cover the same sky, which would count twice")
    for name, value in first.shared_values.items():
        if second.shared_values[name] != value:
            raise ValueError(f"{paths} differ in their {name}: fit them separately")
