"""The check, before a fit starts, that a map's power and outliers do not contradict its model."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import chdtrc

from skymuse.inference._lensing.gaussian.curved_filling import CurvedGapFiller
from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.gap_filling import GapFiller
from skymuse.inference._lensing.misfit.cells import PowerCells
from skymuse.inference._lensing.misfit.curved_outliers import CurvedOutlierFinder
from skymuse.inference._lensing.misfit.field_forecast import split_forecast
from skymuse.inference._lensing.misfit.map_power import BY_DIRECTION, BY_MULTIPOLE, BY_POSITION, MapPower
from skymuse.inference._lensing.misfit.mixing import fit_mixing
from skymuse.inference._lensing.misfit.noise_level import estimate_noise_ratio
from skymuse.inference._lensing.misfit.outliers import Outlier, OutlierFinder
from skymuse.inference._runtime.workers import Workers
from skymuse.model import LensingModel
from skymuse.model._observation.noise_estimation import compute_coadd_residual

# The relative misfit that a real sky may have in each cell, as from another cosmology or its foregrounds.
_TOLERANCES = {BY_MULTIPOLE: 0.12, BY_DIRECTION: 0.02, BY_POSITION: 0.04}
_ADVICE = {
    BY_MULTIPOLE: "check the noise level, the beam, the transfer function and whether it is deconvolved",
    BY_DIRECTION: "describe its stripes by splits, noise realisations or a 2-D spectrum, give its transfer "
    "function, or cut those modes with lx_min or ly_min",
    BY_POSITION: "describe its depth by an inverse-variance map, splits or noise realisations, or mask more",
}
_CURVED_ADVICE = _ADVICE | {
    BY_DIRECTION: "fit a map with stripes or a 2-D filter in flat patches, from `skymuse patches`",
    BY_POSITION: "describe its depth by an inverse-variance map, or mask more",
}
_POLARISATION_ADVICE = (
    "for E and B, check also the polarised noise, any polarised foreground, and leakage from T, which only a "
    "fit of TQU can remove"
)
# Noise is measured best above lmax, so the multipoles up to this multiple of it are tested too.
_OUT_OF_BAND_LMAX_FACTOR = 1.4
# A misfit there counts without any in the band if it has this PTE and its worst cell has this excess.
# A deficit does not, since it may come from a low-pass filter that leaves the band unchanged.
_CERTAIN_PTE, _MIN_EXCESS_RATIO = 1e-20, 1.15
_SIMULATION_COUNT = 20
# An outlier is an error above this significance, or if it shifts a PP bandpower by this many sigma ...
_MAX_OUTLIER_SIGMA, _MAX_LENSING_SHIFT = 25.0, 0.2
# ... unless it is within this factor of the strongest in the simulations, which may hold sources too.
_SIMULATED_OUTLIER_FACTOR = 1.5
# A weaker peak may be a fluctuation, and is only logged.
_CERTAIN_OUTLIER_SIGMA = 8.0
# The limit on the variance of the map less the mean of its splits, over that of the noise.
_MAX_COADD_RESIDUAL = 0.5
# The correlation of pixel-to-pixel differences above which the map and its splits hold the same sky.
_SAME_SKY_CORRELATION = 0.5


class MisfitError(ValueError):
    """The map contradicts its model, so a fit would be wrong."""


class _Thresholds(NamedTuple):
    """When a partition fails: below `pte`, or with an out-of-band misfit that the band has at `sigma`."""

    pte: float
    sigma: float


_FORECAST_THRESHOLDS = _Thresholds(1e-3, 1.5)
_SIMULATION_THRESHOLDS = _Thresholds(1e-6, 2.3)


class _Misfit(NamedTuple):
    """The residual in sigma, that sigma, and measured over expected power, in each of `cells`."""

    cells: PowerCells
    residuals: np.ndarray
    errors: np.ndarray
    ratios: np.ndarray

    @classmethod
    def from_power(
        cls, cells: PowerCells, power: np.ndarray, simulated: np.ndarray | None = None
    ) -> "_Misfit":
        """Compare `power` with the forecast, or with `simulated` powers of shape (simulations, cells)."""
        variance = cells.errors**2
        if simulated is not None:
            count = len(simulated)
            power = power / simulated.mean(axis=0)
            inflation = cells.compute_simulated_chi_squared(simulated).mean() / cells.degrees_of_freedom
            variance = variance * max(inflation, 1) * (count + 1) / (count - 1)
        errors = np.sqrt(variance + _TOLERANCES[cells.kind] ** 2)
        return cls(cells, cells.compute_constrained_residuals(power, errors), errors, power)

    @property
    def pte(self) -> float:
        """The probability of a larger chi-squared."""
        return float(chdtrc(self.residuals.size, self.residuals @ self.residuals))

    @property
    def is_certain_excess(self) -> bool:
        """Whether this is an excess of power that needs no confirmation."""
        return bool(self.pte < _CERTAIN_PTE and self.ratios[np.argmax(self.residuals)] > _MIN_EXCESS_RATIO)

    def measure_noise_pattern(self, other: "_Misfit") -> float:
        """Return the significance here of the misfit in `other`, if that is an error in the noise."""
        is_same_group = self.cells.group_indices[:, None] == other.cells.group_indices
        excess = is_same_group @ (other.residuals / other.errors) / (is_same_group @ other.errors**-2 + 1e-30)
        pattern = excess * (1 - self.cells.templates.sum(axis=1)) / self.errors
        return float(pattern @ self.residuals / (np.linalg.norm(pattern) + 1e-30))


# Returns a statistic of the gap-filled modes of each of a few simulations.
_SimulationMapper = Callable[[Callable[[np.ndarray], list]], list[list]]


def check_map_consistency(
    forecast: Forecast, data: Array, simulate_map: Callable[[int], Array], filler: Any
) -> None:
    """Check a map's splits, outliers, polarisation conventions, power and noise level against its model.

    Parameters
    ----------
    forecast
        The variances that the model gives the map.
    data
        The map, in uK.
    simulate_map
        Returns the simulation with a given index. It is called only if the map fails against `forecast`.
    filler
        The model's gap filler, if one has been built.

    Raises
    ------
    MisfitError
        If the map contradicts the model.
    """
    model, observation = forecast.model, forecast.observation
    if model.is_spherical:
        # The forecast is that of a map without weights.
        filler = filler if filler and filler.depth is None else CurvedGapFiller(model)
    filler = filler or (GapFiller(model) if observation.has_gaps else None)
    plan = filler and filler.build_plan(forecast)

    def compute_modes(pixels: ArrayLike) -> np.ndarray:
        if filler and plan:
            return np.asarray(filler.fill_map(plan, jnp.asarray(pixels, float))[0])
        return np.asarray(forecast.box.to_modes(observation.pad_map(pixels)))

    def map_simulations(measure_statistic: Callable[[np.ndarray], list]) -> list[list]:
        indices = range(int(min(_SIMULATION_COUNT, observation.map_noise.stored.count)))
        workers = Workers(progress_bar=False)
        return workers.map(lambda index: measure_statistic(compute_modes(simulate_map(index))), indices)

    _check_splits(model, np.asarray(data))
    mixing = fit_mixing(forecast, np.asarray(data), compute_modes)
    modes = compute_modes(mixing.pixels)
    outliers = _check_outliers(forecast, modes, map_simulations)
    if mixing.faults:
        raise MisfitError(f"the map contradicts its model: {'; and '.join(mixing.faults)}")
    _check_power(forecast, modes, map_simulations)
    # This test uses modes far above lmax, which the sphere does not compute.
    if observation.instrument.splits is None and not model.is_spherical:
        _check_noise_level(forecast, modes)
    if outliers:
        logging.getLogger("skymuse").warning(
            "The map has unmasked sources, clusters or glitches, which are fitted as foreground: %s.",
            outliers,
        )


def _check_noise_level(forecast: Forecast, modes: np.ndarray) -> None:
    """Raise a `MisfitError` if the smallest scales of any field contradict its stated noise."""
    for field in split_forecast(forecast):
        if ratio := estimate_noise_ratio(field, modes):
            biased = "the foreground" if field.field == "T" else "EE and the lensing"
            raise MisfitError(
                f"the map's smallest scales hold {ratio:.2g} times the stated noise power{field.location}, "
                f"which would bias {biased}: {_ADVICE[BY_MULTIPOLE]}"
            )


def _check_power(forecast: Forecast, modes: np.ndarray, map_simulations: _SimulationMapper) -> None:
    """Raise a `MisfitError` if a partition of the power fails against the forecast and the simulations."""
    observation = forecast.observation
    partitions = MapPower(forecast).partitions
    in_band_count = len(partitions)
    highest_ell = min(_OUT_OF_BAND_LMAX_FACTOR * observation.lmax, observation.selection.fill_lmax)
    if highest_ell > observation.lmax and not forecast.model.is_spherical:
        out_of_band = MapPower(forecast, (observation.lmax, highest_ell)).partitions
        partitions += [cells for cells in out_of_band if cells.kind != BY_MULTIPOLE]

    def measure_powers(modes: np.ndarray) -> list[np.ndarray]:
        return [cells.measure_power(modes) for cells in partitions]

    powers = measure_powers(modes)
    misfits = list(map(_Misfit.from_power, partitions, powers))
    if not _find_failures(misfits[:in_band_count], misfits[in_band_count:], _FORECAST_THRESHOLDS):
        return
    simulated = map(np.array, zip(*map_simulations(measure_powers), strict=True))
    misfits = list(map(_Misfit.from_power, partitions, powers, simulated))
    if failures := _find_failures(misfits[:in_band_count], misfits[in_band_count:], _SIMULATION_THRESHOLDS):
        names = [f"{cells.field} {cells.kind}".lstrip() for cells in failures]
        advice_by_kind = _CURVED_ADVICE if forecast.model.is_spherical else _ADVICE
        advice = list(dict.fromkeys(advice_by_kind[cells.kind] for cells in failures))
        if any(cells.field in ("E", "B") for cells in failures):
            advice.append(_POLARISATION_ADVICE)
        raise MisfitError(
            f"the map's {' and '.join(names)} cannot come from this model, so a fit would be wrong: "
            + "; and ".join(advice)
        )


def _find_failures(
    in_band: Sequence[_Misfit], out_of_band: Sequence[_Misfit], thresholds: _Thresholds
) -> list[PowerCells]:
    """Return the partitions that fail in the band, or fail above it in a way that affects it."""
    failed_above = {misfit.cells.name: misfit for misfit in out_of_band if misfit.pte < thresholds.pte}

    def has_failed(misfit: _Misfit) -> bool:
        if misfit.pte < thresholds.pte:
            return True
        above = failed_above.get(misfit.cells.name)
        if above is None:
            return False
        return above.is_certain_excess or misfit.measure_noise_pattern(above) > thresholds.sigma

    return [misfit.cells for misfit in in_band if has_failed(misfit)]


def _check_outliers(forecast: Forecast, modes: np.ndarray, map_simulations: _SimulationMapper) -> str:
    """Raise a `MisfitError` if an outlier would bias the fit. Otherwise describe any, for a warning."""
    finder = (CurvedOutlierFinder if forecast.model.is_spherical else OutlierFinder)(forecast)
    find_simulated = cache(lambda: list(chain.from_iterable(map_simulations(finder.find_outliers))))

    def exceeds_simulations(outlier: Outlier) -> bool:
        is_polarised = outlier.stokes != "T"
        sigmas = [abs(each.sigma) for each in find_simulated() if (each.stokes != "T") == is_polarised]
        return abs(outlier.sigma) > _SIMULATED_OUTLIER_FACTOR * max(sigmas, default=0)

    # The lensed B modes of a deep map are far from Gaussian, and have outliers of their own.
    outliers = [
        each for each in finder.find_outliers(modes) if each.stokes == "T" or exceeds_simulations(each)
    ]
    strongest = {each.stokes: each for each in reversed(outliers)}
    if any(_is_biasing(finder, each) and exceeds_simulations(each) for each in strongest.values()):
        raise MisfitError(
            "the map has bright sources, clusters or glitches that would be read as lensing: mask them. "
            f"Outliers: {finder.describe_outliers(outliers)}"
        )
    return finder.describe_outliers(outliers)


def _is_biasing(finder: OutlierFinder, outlier: Outlier) -> bool:
    """Return whether `outlier` alone would bias the fit."""
    sigma = abs(outlier.sigma)
    if sigma < _CERTAIN_OUTLIER_SIGMA:
        return False
    return sigma >= _MAX_OUTLIER_SIGMA or finder.estimate_lensing_shift(outlier) >= _MAX_LENSING_SHIFT


def _check_splits(model: LensingModel, pixels: np.ndarray) -> None:
    """Raise a `MisfitError` if the splits hold the map's sky but do not average to the map.

    Splits of another sky are accepted, since only their differences are used.
    """
    instrument, keep = model.observation.instrument, model.observation.keep
    if instrument.splits is None:
        return
    planes = pixels.reshape(-1, *keep.shape)
    split_planes = instrument.splits.reshape(-1, *planes.shape).swapaxes(0, 1)
    correlation, residual = np.max(
        [
            compute_coadd_residual(*each, instrument.split_weights, keep)
            for each in zip(planes, split_planes, strict=True)
        ],
        axis=0,
    )
    if correlation > _SAME_SKY_CORRELATION and residual > _MAX_COADD_RESIDUAL:
        raise MisfitError(
            f"the map is no weighted mean of its {len(instrument.splits)} splits: give all of them, in uK, "
            "filtered as the map was, and with their split_weights"
        )
