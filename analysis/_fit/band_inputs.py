"""The validated maps and the model that the settings of a fit of several bands describe."""

from dataclasses import replace

import numpy as np

from skymuse.analysis._fit.inputs import FitInputs
from skymuse.analysis._settings.bands import MultiBandSettings
from skymuse.analysis._settings.fit import FitSettings
from skymuse.model import MultiBandModel
from skymuse.model._geometry.sky_coordinates import check_same_pixels

_SINGLE_MAP_KEYS = (
    "polarised_foreground",
    "polarisation_efficiency_std",
    "polarisation_angle_std_deg",
    "leakage_std",
    "foreground_template",
    "foreground_shape",
    "beam_modes",
    "splits",
    "noise_realisations",
    "fill_gaps",
    "weight_by_depth",
    "gain_std",
)
_SHARED_OPTIONS = {"lmin", "lmax", "lx_min", "ly_min", "apodisation_deg", "periodic", "noise_correlation"}


class BandInputs(FitInputs):
    """The inputs of a fit of several bands. `sky` holds their stacked maps."""

    model: MultiBandModel

    def format_summary(self) -> str:
        """Return one line on the maps' pixels, area, frequencies and foregrounds."""
        model = self.model
        return (
            f"{self._describe_pixels()}; {model.observation.keep.mean():.1%} kept in every band, "
            f"{model.observation.area_deg2:.1f} square degrees; "
            f"bands at {', '.join(f'{each:g}' for each in model.frequencies_ghz)} GHz; "
            f"combined noise: {self._describe_noise()}; foregrounds: {', '.join(model.foregrounds) or 'none'}"
        )


def read_fit_inputs(settings: FitSettings) -> FitInputs:
    """Read and validate all files that `settings` names, and build the model of one map or of several."""
    if not isinstance(settings, MultiBandSettings):
        return FitInputs.from_settings(settings)
    settings.require_defaults(_SINGLE_MAP_KEYS, "is not a setting of a fit of several bands")
    if settings.geometry == "curved":
        raise ValueError("several bands are fitted only on the flat sky: combine them with `skymuse ilc`")
    if settings.foregrounds == "non-gaussian" or settings.edges.fg is not None:
        raise ValueError("a fit of several bands has its own Gaussian foregrounds: leave out their settings")
    bands = [_read_band(settings, index) for index in range(len(settings.bands))]
    first = bands[0]
    for band in bands[1:]:
        _check_same_pixels(band, first)
    model = MultiBandModel(
        first.sky.grid,
        [
            replace(band.model.observation.instrument, frequency_ghz=table.frequency_ghz)
            for band, table in zip(bands, settings.bands, strict=True)
        ],
        mask=np.array([band.model.observation.keep for band in bands]),
        foregrounds=settings.foregrounds != "none",
        gain_std=_collect_gain_stds(settings),
        bins=first.model.bins,
        fiducial=first.model.fiducial,
        polarisation=first.model.polarisation,
        stokes=settings.stokes,
        stokes_frame=first.sky.stokes_frame,
        pixel_window=settings.pixel_window != "none",
        lensing=first.model.fields.lensing,
        **settings.model_dump(include=_SHARED_OPTIONS),
    )
    sky = first.sky._replace(pixels=np.array([band.sky.pixels for band in bands]))
    return BandInputs(settings.model_copy(update={"foregrounds": first.settings.foregrounds}), sky, model)


def _read_band(settings: MultiBandSettings, index: int) -> FitInputs:
    """Return the inputs of one band alone, and name its map in any `ValueError`."""
    band_settings = settings.select_band(index).model_copy(update={"geometry": "flat"})
    try:
        inputs = FitInputs.from_settings(band_settings)
    except ValueError as error:
        raise ValueError(f"in band {index + 1}, {band_settings.map.name}: {error}") from None
    if inputs.sky.response is not None:
        raise ValueError(f"{band_settings.map} is already a combination of bands: give the original maps")
    return inputs


def _check_same_pixels(band: FitInputs, first: FitInputs) -> None:
    """Raise a `ValueError` unless two bands have the same pixels."""
    sky, expected = band.sky, first.sky
    name, first_name = band.settings.map.name, first.settings.map.name
    is_same_size = np.allclose(sky.grid.pixel, expected.grid.pixel, rtol=1e-4, atol=0)
    if sky.grid.shape != expected.grid.shape or not is_same_size or sky.binning != expected.binning:
        raise ValueError(f"{name} has other pixels than {first_name}: give every band one geometry")
    if sky.stokes_frame != expected.stokes_frame:
        raise ValueError(f"Q and U of {name} and of {first_name} refer to different directions")
    if sky.wcs is not None and expected.wcs is not None:
        check_same_pixels(sky.wcs, expected.wcs, expected.grid, name)


def _collect_gain_stds(settings: MultiBandSettings) -> np.ndarray | None:
    stds = [table.gain_std for table in settings.bands]
    if 0 < stds.count(None) < len(stds):
        raise ValueError("give gain_std for every band, or for none")
    return None if None in stds else np.array(stds)
