"""The file names and progress lines of `skymuse patches`."""

from pathlib import Path

from skymuse.analysis._io.paths import PATCH_PATTERN
from skymuse.analysis.maps import FlatMap

SETTINGS_FILE = "patches_settings.toml"


def list_patch_files(output_directory: Path, count: int) -> tuple[list[str], list[str]]:
    """Return the file names of `count` patches, and of all the files that writing them replaces."""
    names = [f"patch-{number:02d}.fits" for number in range(1, count + 1)]
    # Patches from an earlier run with a larger count would overlap the new ones.
    existing_names = (path.name for path in output_directory.glob(PATCH_PATTERN))
    return names, sorted({*names, *existing_names, SETTINGS_FILE})


def describe_patch(patch: FlatMap) -> str:
    """Return a patch's shape, centre and masked fraction, for a progress line."""
    assert patch.wcs is not None and patch.mask is not None
    rows, columns = patch.grid.shape
    longitude, latitude = patch.wcs.wcs.crval
    return (
        f"{rows} x {columns} pixels at ({longitude:.1f}, {latitude:.1f}), {1 - patch.mask.mean():.1%} masked"
    )
