"""The likelihood of theory spectra given one or more measurements, with calibration and beam errors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._likelihood.bandpowers import Bandpowers
from skymuse.inference._likelihood.from_flow import FlowBandpowers
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._cosmology.components import (
    GALAXY_KINDS,
    Component,
    get_field_name,
    list_components,
)
from skymuse.model._geometry.flat_sky import cast_to_default_dtype
from skymuse.model._observation.instrument_priors import BEAM_SITE, GAIN_SITE

_MAX_CALIBRATION_ERROR = 0.2
_MAX_BEAM_ERROR = 0.3
_CMB_GAIN = "calibration"

type MeasuredSpectra = Bandpowers | FlowBandpowers


class Likelihood:
    """The joint likelihood of theory spectra, with nuisance parameters for the calibration and the beam.

    Call it in a NumPyro model with a dict of C_l from l = 0, by the names in `pairs`. It samples its
    nuisance parameters, and adds the log-likelihood as the factor "bandpowers".

    Parameters
    ----------
    measurements : Bandpowers or FlowBandpowers, or a sequence of them
        Measurements of separate patches of sky, which have the same nuisance parameters.
    calibration : float or "fixed", optional
        The fractional standard deviation of the maps' gain in power. The CMB has one gain, and each shear or
        density has another. CMB lensing has none. Omit it if the fits have marginalised the gain. Galaxies
        need none, since `Theory` has their bias and shear calibration.
    beam_modes : array_like, shape (modes, multipoles), optional
        For each mode, the fractional change of the CMB beam b_l for one sigma, from l = 0. Omit it if the
        fits have marginalised beam modes.

    Attributes
    ----------
    measurements : list
        The measurements, with Monte Carlo errors and marginalised instrument errors that are common to them.
    pairs : dict of str to (Component, Component)
        The spectra that a theory must give, with the components that each correlates.
    lmax : int
        The largest multipole that a theory must give.
    nuisances : dict of str to (float, float)
        The mean and standard deviation of each nuisance parameter's normal prior.

    Raises
    ------
    ValueError
        If `calibration` is not "fixed" or in (0, 0.2], `beam_modes` is too short or too large or has no CMB
        spectrum to apply to, or two measurements use one name for different kinds of field. Also if
        `calibration` is needed and missing, or it or `beam_modes` repeats an error that a fit includes.

    Examples
    --------
    >>> windows = (np.arange(6) // 2 == [[1], [2]]) / 2
    >>> bandpowers = Bandpowers.published("TT", [1, 1], 0.01 * np.eye(2), windows)
    >>> likelihood = Likelihood(bandpowers, calibration=0.02)
    >>> list(likelihood.pairs), likelihood.lmax, likelihood.nuisances
    (['unlensed_TT'], 5, {'calibration': (1.0, 0.02)})
    >>> round(float(likelihood.log_prob({"unlensed_TT": np.full(6, 1.1)})), 3)
    -1.0
    """

    @convert_arguments
    def __init__(
        self,
        measurements: MeasuredSpectra | Sequence[MeasuredSpectra],
        *,
        calibration: float | Literal["fixed"] | None = None,
        beam_modes: ArrayLike | None = None,
    ) -> None:
        if not isinstance(measurements, Sequence):
            measurements = [measurements]
        self.measurements = _inflate_common_errors(measurements)
        self.lmax = max(measurement.windows.lmax for measurement in measurements)
        self.pairs = _merge_required_pairs(measurements)
        gain_priors = _build_gain_priors(measurements, calibration)
        self._beam_modes = np.zeros((0, self.lmax + 1))
        if beam_modes is not None:
            self._beam_modes = self._convert_beam_modes(beam_modes)
        self._beam_names = [f"beam_{index + 1}" for index in range(len(self._beam_modes))]
        self.nuisances = gain_priors | dict.fromkeys(self._beam_names, (0.0, 1.0))

    def __call__(self, spectra: Mapping[str, ArrayLike]) -> None:
        """Sample the nuisance parameters and add the log-likelihood, inside a NumPyro model.

        Parameters
        ----------
        spectra : mapping of str to array_like
            C_l from l = 0 to at least `lmax`, by the names in `pairs`.
        """
        values = {name: numpyro.sample(name, dist.Normal(*prior)) for name, prior in self.nuisances.items()}
        numpyro.factor("bandpowers", self.log_prob(spectra, values))

    @convert_arguments
    def log_prob(
        self, spectra: Mapping[str, ArrayLike], nuisances: Mapping[str, ArrayLike] | None = None
    ) -> Array:
        """Compute the log-likelihood. It works under `jax.jit`, `jax.grad` and `jax.vmap`.

        Parameters
        ----------
        spectra : mapping of str to array_like
            C_l from l = 0 to at least `lmax`, by the names in `pairs`.
        nuisances : mapping of str to float, optional
            Values of the nuisance parameters. Each defaults to its prior's mean.

        Returns
        -------
        jax.Array, shape ()
            The log-likelihood up to a constant, without the priors of the nuisance parameters.
        """
        predictions = self.predict_bandpowers(spectra, nuisances)
        terms = (
            measurement.compute_log_likelihood(predicted)
            for measurement, predicted in zip(self.measurements, predictions, strict=True)
        )
        return sum(terms, start=jnp.zeros(()))

    @convert_arguments
    def predict_bandpowers(
        self, spectra: Mapping[str, ArrayLike], nuisances: Mapping[str, ArrayLike] | None = None
    ) -> list[Array]:
        """Apply the gains, the beam errors and the windows to a theory.

        Parameters
        ----------
        spectra : mapping of str to array_like
            C_l from l = 0 to at least `lmax`, by the names in `pairs`.
        nuisances : mapping of str to float, optional
            Values of the nuisance parameters. Each defaults to its prior's mean.

        Returns
        -------
        list of jax.Array, shape (bandpowers,)
            The expectation of each measurement's `estimate`.

        Raises
        ------
        ValueError
            If a spectrum is missing or too short, or a nuisance parameter is unknown.
        """
        values = {name: mean for name, (mean, _) in self.nuisances.items()} | dict(nuisances or {})
        for name in values:
            if name not in self.nuisances:
                raise ValueError(f"unknown nuisance parameter {name!r}: they are {list(self.nuisances)}")
        beam_amplitudes = jnp.array([values[name] for name in self._beam_names], float)
        beam_ratio = jnp.exp(beam_amplitudes @ cast_to_default_dtype(self._beam_modes))

        def apply_nuisances(table: ArrayLike, pair: tuple[Component, Component]) -> Array:
            power = cast_to_default_dtype(table)[..., : beam_ratio.size]
            for component in pair:
                if (gain_name := _get_gain_name(component)) in values:
                    power *= jnp.sqrt(values[gain_name])
                if component.is_in_cmb_map:
                    power *= beam_ratio[: power.shape[-1]]
            return power

        predictions = []
        for measurement in self.measurements:
            windows = measurement.windows
            observed_spectra = {
                name: apply_nuisances(table, windows.pairs[name])
                for name, table in {**windows.default_spectra, **spectra}.items()
                if name in windows.pairs
            }
            predictions.append(windows.bin_spectra(observed_spectra))
        return predictions

    @convert_arguments
    def compute_chi_squared(
        self, spectra: Mapping[str, ArrayLike], nuisances: Mapping[str, ArrayLike] | None = None
    ) -> float:
        """Compute the goodness of fit of a theory. For a flow, it is that of the Gaussian likelihood.

        Parameters
        ----------
        spectra : mapping of str to array_like
            C_l from l = 0 to at least `lmax`, by the names in `pairs`.
        nuisances : mapping of str to float, optional
            Values of the nuisance parameters. Each defaults to its prior's mean.

        Returns
        -------
        float
            The chi-squared, summed over the measurements.
        """

        @jax.jit
        def compute_terms(predictions: Sequence[Array]) -> list[Array]:
            pairs = zip(self.measurements, predictions, strict=True)
            return [measurement.gaussian.compute_log_likelihood(values) for measurement, values in pairs]

        return -2 * sum(map(float, compute_terms(self.predict_bandpowers(spectra, nuisances))))

    def _convert_beam_modes(self, beam_modes: ArrayLike) -> np.ndarray:
        """Validate `beam_modes`, and extend their last values to the shape (modes, lmax + 1)."""
        if any(BEAM_SITE in each.gaussian.instrument_parameters for each in self.measurements):
            raise ValueError(
                "a fit has marginalised beam modes, so beam_modes would count the beam's error twice: "
                "omit beam_modes"
            )
        modes = np.atleast_2d(np.asarray(beam_modes, float))[:, : self.lmax + 1]
        map_lmax = get_map_lmax(self.measurements)
        if modes.ndim != 2 or modes.shape[1] <= map_lmax:
            raise ValueError(
                f"beam_modes must have shape (modes, multipoles), from l = 0 to at least {map_lmax}, "
                f"got {np.shape(beam_modes)}"
            )
        if not np.all(np.abs(modes) < _MAX_BEAM_ERROR):
            raise ValueError(
                f"beam_modes must be fractions under {_MAX_BEAM_ERROR}, got up to {np.abs(modes).max():g}"
            )
        if not any(component.is_in_cmb_map for component in list_components(self.pairs)):
            raise ValueError(
                "beam_modes apply to the CMB's temperature and polarisation, which these measurements omit"
            )
        return np.pad(modes, ((0, 0), (0, self.lmax + 1 - modes.shape[1])), "edge")


def get_map_lmax(measurements: Sequence[MeasuredSpectra]) -> int:
    """Return the last multipole of any bin other than PP's. The windows can extend beyond it."""
    tables = [measurement.gaussian for measurement in measurements]
    return int(max(table.ell_max[table.spectrum != "PP"].max(initial=0) for table in tables))


def _merge_required_pairs(measurements: Sequence[MeasuredSpectra]) -> dict[str, tuple[Component, Component]]:
    """Return the components of every spectrum that a measurement needs and has no default for."""
    pairs: dict[str, tuple[Component, Component]] = {}
    for measurement in measurements:
        for name, pair in measurement.windows.pairs.items():
            if name not in measurement.windows.default_spectra and pairs.setdefault(name, pair) != pair:
                raise ValueError(f"{name} correlates different kinds of field in these measurements")
    return pairs


def _build_gain_priors(
    measurements: Sequence[MeasuredSpectra], calibration: float | str | None
) -> dict[str, tuple[float, float]]:
    """Return the mean and standard deviation of each gain that no fit has marginalised, by name."""
    if calibration == "fixed":
        return {}
    others = [each for each in measurements if GAIN_SITE not in each.gaussian.instrument_parameters]
    has_fitted_gain = len(others) < len(measurements)
    names = [name for name in map(_get_gain_name, list_components(_merge_required_pairs(others))) if name]
    if has_fitted_gain and _CMB_GAIN in names:
        raise ValueError(
            "only some of the CMB's results have marginalised the gain: fit them all with it or all without "
            "it, or set calibration to 'fixed' if the gain of the others is exact"
        )
    if calibration is None:
        if _CMB_GAIN in names:
            raise ValueError(
                "set calibration (--calibration): the gain's error in power, such as 0.0072, or 'fixed'"
            )
        return {}
    if isinstance(calibration, str) or not 0 < calibration <= _MAX_CALIBRATION_ERROR:
        raise ValueError(
            f"calibration must be 'fixed', or the fractional error in power, up to {_MAX_CALIBRATION_ERROR} "
            f"(0.0072 for 0.72%), got {calibration!r}"
        )
    if has_fitted_gain and not names:
        raise ValueError(
            f"the fit has marginalised the gain, so calibration = {calibration:g} would count its error "
            "twice: omit calibration"
        )
    return dict.fromkeys(names, (1.0, calibration))


def _inflate_common_errors(measurements: Sequence[MeasuredSpectra]) -> list[MeasuredSpectra]:
    """Multiply each error that patches may share by their number, so that it does not average down.

    Patches that were fitted with the same seed have nearly the same Monte Carlo error, and those of one
    instrument have the same gain and beam. The result bounds the true covariance for any such correlation.
    """
    inflated = list(measurements)
    for field in ("mc_covariance", "instrument_covariance"):
        other_patch_count = sum(getattr(each.gaussian, field) is not None for each in measurements) - 1
        inflated = [
            replace(each, covariance=each.covariance + other_patch_count * getattr(each, field))
            if isinstance(each, Bandpowers) and getattr(each, field) is not None
            else each
            for each in inflated
        ]
    return inflated


def _get_gain_name(component: Component) -> str | None:
    """Return the name of a component's gain, or None for lensing, which is relative to the map's power."""
    if component.kind in GALAXY_KINDS:
        return f"calibration_{get_field_name(component)}"
    return _CMB_GAIN if component.is_in_cmb_map else None
