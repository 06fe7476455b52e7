"""The filling of the gaps of several bands.

Temperatures are filled jointly, since separate fills would leave CMB in the differences that measure the
foregrounds. Q and U have no foregrounds, so each band's are filled alone, which is much cheaper.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._lensing.bands.structure import BandForecast
from skymuse.inference._lensing.gaussian.gap_filling import FillPlan, GapFiller
from skymuse.model import Instrument, LensingModel, MultiBandModel

# The variance of each band is raised by this fraction, so that float32 resolves the inverse covariance.
_REGULARISATION = 1e-5


class BandFillPlan(NamedTuple):
    """The plans for T and for each band's Q and U, their step limit, and a factor on their tolerances."""

    temperature: FillPlan | None
    polarisation: list[FillPlan]
    max_steps: Array
    tolerance: Array


class BandGapFiller:
    """The conditional mean of the bands' maps in their common gaps, with the interface of `GapFiller`."""

    def __init__(self, model: MultiBandModel, maps: Array) -> None:
        is_cut = np.array([each.cut for each in model.bands.observations])
        self._is_polarised = model.bands.basis.is_polarised
        self._band_fillers = []
        factors = np.ones(len(maps))
        if self._is_polarised or is_cut.any():
            self._band_fillers = [GapFiller(band) for band in model.band_models]
            for index, filler in enumerate(self._band_fillers):
                filler.calibrate_cut_mode_variance(maps[index])
                factors[index] = filler.cut_variance_factor
        self._temperature_filler = _TemperatureFiller(model, is_cut, factors) if "T" in model.stokes else None

    def build_plan(self, forecast: BandForecast, tolerance: float = 0.01) -> BandFillPlan:
        """Return a plan that leaves an excess chi-squared of `tolerance` squared for each kept value."""
        joint = self._temperature_filler
        temperature = None if joint is None else joint.build_joint_plan(forecast, tolerance)
        pairs = zip(self._band_fillers, forecast.band_forecasts, strict=True) if self._is_polarised else ()
        polarisation = [filler.build_plan(band, tolerance) for filler, band in pairs]
        return BandFillPlan(
            temperature, polarisation, (temperature or polarisation[0]).max_steps, jnp.ones(())
        )

    def fill_map(self, plan: BandFillPlan, maps: Array) -> tuple[Array, Array]:
        """Return the filled modes of maps of shape (bands, ..., rows, columns), and the most steps taken."""

        def fill_part(filler: GapFiller, part: FillPlan, pixels: Array) -> tuple[Array, Array]:
            stopping_rule = {"max_steps": plan.max_steps, "tolerance": plan.tolerance * part.tolerance}
            return filler.fill_map(part._replace(**stopping_rule), pixels)

        if self._temperature_filler and plan.temperature:
            pixels = maps[:, 0] if self._is_polarised else maps
            temperature, temperature_steps = fill_part(self._temperature_filler, plan.temperature, pixels)
            if not self._is_polarised:
                return temperature, temperature_steps
        bands, steps = map(
            jnp.stack, zip(*map(fill_part, self._band_fillers, plan.polarisation, maps), strict=True)
        )
        if plan.temperature is None:
            return bands, steps.max()
        return bands.at[:, 0].set(temperature), jnp.maximum(steps.max(), temperature_steps)


class _TemperatureFiller(GapFiller):
    """The joint filler of the bands' temperatures. `is_cut` and `cut_factors` have a row for each band."""

    def __init__(self, model: MultiBandModel, is_cut: np.ndarray, cut_factors: np.ndarray) -> None:
        observation = model.observation
        names = ("lmin", "lmax", "fill_lmax", "apodisation_deg")
        # Only the geometry of this unpolarised model is used.
        geometry = LensingModel(
            model.grid,
            Instrument(1.0),
            mask=observation.keep,
            periodic=observation.geometry.periodic,
            curved=False,
            **{name: getattr(observation.selection, name) for name in names},
        )
        super().__init__(geometry, model.bands.count)
        self._is_cut, self._cut_factors = is_cut, cut_factors

    def build_joint_plan(self, forecast: BandForecast, tolerance: float) -> FillPlan:
        """Return the plan for the covariance between the bands under `forecast`."""
        relative_responses, covariance = forecast.bands["T"]
        responses = relative_responses * forecast.transfer[None]
        cmb_variance = forecast.basis.extract_variance(forecast.lensed_variance, "TT")
        covariance = covariance + responses[:, None] * responses[None] * cmb_variance[None, None]
        for index, band in enumerate(forecast.band_forecasts):
            # A band's own forecast has the floors that keep its unused modes from determining the gaps.
            variance = np.maximum(
                covariance[index, index], band.basis.extract_variance(band.map_variance, "TT")
            )
            variance = np.where(self.box.ell > 0, variance, variance.max()) * (1 + _REGULARISATION)
            covariance[index, index] = self._inflate_variance(
                variance, self._is_cut[index], self._cut_factors[index]
            )
        return self._assemble_plan(jnp.zeros(()), covariance, tolerance)
