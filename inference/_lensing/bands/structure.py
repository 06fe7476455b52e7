"""The compression of several bands to one map, which loses no information on the CMB or phi.

With a the bands' responses to the CMB and F the covariance of all else, that map is
y = v a' F^-1 d, and its foregrounds and noise have the variance v = 1 / (a' F^-1 a).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._lensing.gaussian.forecast import Forecast
from skymuse.inference._lensing.gaussian.structure import LensingStructure, get_observed_map
from skymuse.inference._problem.problem import Problem
from skymuse.inference._problem.sites import UnsuitableModelError
from skymuse.model import MultiBandModel
from skymuse.model._bands.band_set import FieldValues, scale_bands
from skymuse.model._bands.observed_bands import BandState
from skymuse.model._core.arguments import get_array_module
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._geometry.mode_matrices import factorise_matrices, multiply_modes, solve_factorised
from skymuse.model._sky.fields import gaussian_sky
from skymuse.model._sky.spectra import FOREGROUND, SpectrumTables


class BandCovariance(NamedTuple):
    """The responses a, relative to the reference band's transfer function, and F, for each mode."""

    responses: Any
    covariance: Any


class Compression(NamedTuple):
    """The Cholesky factor of F, the weights v F^-1 a of the bands, and v, for each mode."""

    root: Any
    weights: Any
    variance: Any

    @classmethod
    def from_covariance(cls, bands: BandCovariance) -> "Compression":
        """Compute the compression. A mode without any response has weights and a variance of 0."""
        xp = get_array_module(bands.covariance)
        root = factorise_matrices(bands.covariance)
        filtered = solve_factorised(root, bands.responses)
        precision = xp.sum(bands.responses * filtered, axis=0)
        variance = 1 / xp.where(precision > 0, precision, xp.inf)
        return cls(root, filtered * variance[None], variance)

    def combine_covariance(self, covariance: Any) -> Any:
        """Return the variance that a `covariance` between the bands gives the compressed map."""
        return (self.weights * multiply_modes(covariance, self.weights)).sum(axis=0)


class BandForecast(Forecast):
    """The `Forecast` of the compressed map, in which the foregrounds' residual is the unlensed component.

    Attributes
    ----------
    band_forecasts
        That of each band alone.
    bands
        By field, the bands' responses and covariance, on every mode of the box.
    """

    def __init__(
        self, model: MultiBandModel, spectra: SpectrumTables, band_spectra: np.ndarray, gains: FieldValues
    ) -> None:
        super().__init__(model, spectra)
        self.bands = compute_band_covariances(model, band_spectra, gains)

        def compute_residual(field: str) -> np.ndarray:
            in_band = Compression.from_covariance(_select_modes(model, self.bands[field])).variance
            return np.where(in_band > 0, in_band, Compression.from_covariance(self.bands[field]).variance)

        squared_transfer = np.where(self.transfer != 0, self.transfer**2, np.inf)
        unlensed = (self.basis.stack_fields(compute_residual) - self.observation.noise) / squared_transfer
        self.variances = self.variances._replace(unlensed=self.basis.build_diagonal(unlensed))
        self.band_forecasts = [
            Forecast(
                band, {**spectra, FOREGROUND: band_spectra[index, index]}, gain * band.observation.transfer
            )
            for index, (band, gain) in enumerate(
                zip(model.band_models, gains[self.basis.fields[0]], strict=True)
            )
        ]


class BandStructure(LensingStructure):
    """A problem whose one observed site holds the maps of a `MultiBandModel`."""

    model: MultiBandModel

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._compiled_band_tables = jax.jit(self._compute_band_tables)

    def trace_band_state(self, theta: Array) -> BandState:
        """Run the NumPyro model at `theta`, and return its foregrounds and instrumental errors."""
        return get_observed_map(self.problem.trace_model(jax.random.key(0), theta)[self.site]).band_state

    def trace_band_covariances(self, theta: Array) -> tuple[dict[str, BandCovariance], Array]:
        """Return each field's responses and F at `theta`, without unused modes, and the bands' phases."""
        band_spectra, gains, phases = self._compute_band_tables(theta)
        covariances = compute_band_covariances(self.model, band_spectra, gains)
        return {field: _select_modes(self.model, each) for field, each in covariances.items()}, phases

    def build_forecast(self, theta: np.ndarray) -> BandForecast:
        point = jnp.asarray(theta, float)
        band_spectra, gains, _ = jax.tree.map(
            lambda each: np.asarray(each, float), self._compiled_band_tables(point)
        )
        return BandForecast(self.model, self._compiled_tables(point)[0], band_spectra, gains)

    def compute_data_vector(self, pixels: Array) -> Array:
        return self.model.bands.compute_data_vector(pixels)

    def check_is_gaussian(self) -> None:
        """Raise `UnsuitableModelError` if a wrapper may have changed the model's density."""
        if type(self.problem.unbound_model) is not MultiBandModel:
            raise UnsuitableModelError("the model of several bands is wrapped in another function")
        if self.model.sky is not gaussian_sky:
            raise UnsuitableModelError("a fit of several bands needs the default sky, gaussian_sky")

    def _compute_band_tables(self, theta: Array) -> tuple[Array, FieldValues, Array]:
        """Return the foregrounds' C_l between bands, the gains and the phases."""
        emission, gains, phases = self.trace_band_state(theta)
        return jnp.asarray(emission.compute_band_spectra(self.model.bands.count), float), gains, phases


def compute_band_covariances(
    model: MultiBandModel, band_spectra: Any, gains: FieldValues
) -> dict[str, BandCovariance]:
    """Return each field's responses and F on every mode, in JAX if `band_spectra` is a JAX array."""
    bands = model.bands
    convert: Any = cast_to_default_dtype if isinstance(band_spectra, Array) else np.asarray
    covariances = {field: convert(noise) for field, noise in bands.noise.items()}
    if "T" in covariances:
        transfers = scale_bands(gains["T"], convert(bands.transfers))
        covariances["T"] = covariances["T"] + bands.compute_foreground_covariance(
            bands.box, transfers, band_spectra
        )
    return {
        field: BandCovariance(scale_bands(gains[field], convert(model.relative_transfers)), covariance)
        for field, covariance in covariances.items()
    }


def _select_modes(model: MultiBandModel, bands: BandCovariance) -> BandCovariance:
    """Return `bands` without any response or correlation in a band's unused modes."""
    is_used = model.bands.selections * model.observation.band > 0
    responses = get_array_module(bands.responses).where(is_used, bands.responses, 0)
    return BandCovariance(responses, model.bands.select_modes(bands.covariance))
