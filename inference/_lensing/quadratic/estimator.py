"""Lensing bandpowers from the quadratic estimator."""

from collections.abc import Mapping

from jax import Array
from jax.typing import ArrayLike

from skymuse.inference._lensing.gaussian.hardening import PROFILE_SLOPES, HardeningOption, resolve_hardening
from skymuse.inference._lensing.quadratic.calibration import QuadraticCalibration, QuadraticResult
from skymuse.inference._lensing.quadratic.field_pairs import check_estimator_name
from skymuse.inference._lensing.quadratic.reconstruction import Reconstruction
from skymuse.inference._muse.handler import check_num_sims
from skymuse.inference._runtime.workers import Workers
from skymuse.model import LensingModel, MultiBandModel
from skymuse.model._core.arguments import convert_arguments
from skymuse.model._defaults import HARDENING, QUADRATIC_ESTIMATOR, SIMULATION_COUNT, EstimatorName

# The simulations in each of the small calibrations that match the amplitudes to the map, and their number.
_PILOT_SIMS, _PILOT_ROUNDS = 12, 2


class QuadraticEstimator:
    """A quadratic estimator of the PP bandpowers, calibrated on a model's simulations.

    Parameters
    ----------
    model : LensingModel
        It gives the mask, instrument, multipole range and PP bins.
    num_sims : int
        The number of simulations for the normalisation, mean field, N0, N1 and covariance.
    estimator : {"MV", "TT", "TE", "EE", "EB", "TB"}
        The pair of fields, or "MV" for the minimum-variance sum of all pairs that the map has.
    hardening : {"auto", "none", "source", "profile", "both"} or float
        The objects to whose density the estimator has no response, as for `DataSpaceSolver`. It raises N0,
        and for a polarised map needs the estimator "MV". "auto" takes "profile" in place of a fitted slope.
    progress_bar : bool
        Whether to show progress.
    accept_misfit : bool
        Whether to fit a map even if its power or its outliers contradict the model.

    Raises
    ------
    ValueError
        If `model` has a spectrum or a history that is a function, or fits beam modes or leakage; if the map
        lacks a field of `estimator`; if `hardening` does not apply to the map or to `estimator`; or if
        `num_sims` is out of range or exceeds the number of noise realisations.
    """

    @convert_arguments
    def __init__(
        self,
        model: LensingModel,
        num_sims: int = SIMULATION_COUNT,
        *,
        estimator: EstimatorName = QUADRATIC_ESTIMATOR,
        hardening: HardeningOption = HARDENING,
        progress_bar: bool = True,
        accept_misfit: bool = False,
    ) -> None:
        check_num_sims(num_sims)
        _check_model(model)
        check_estimator_name(estimator, model.stokes)
        is_single_pair = model.stokes != "T" and estimator != QUADRATIC_ESTIMATOR
        obstacle = f"the estimator {QUADRATIC_ESTIMATOR!r} or stokes = 'T', not {estimator!r}"
        slopes = resolve_hardening(hardening, model, obstacle if is_single_pair else "")
        model.observation.map_noise.stored.check_count(num_sims)
        self.model = model
        self.num_sims = num_sims
        self.estimator = estimator
        self.hardening = hardening
        self.progress_bar = progress_bar
        self.accept_misfit = accept_misfit
        self._reconstruction = Reconstruction(
            model, estimator, PROFILE_SLOPES["profile"] if slopes is None else slopes
        )

    @convert_arguments
    def run(self, key: Array, data: ArrayLike) -> QuadraticResult:
        """Match one amplitude of each spectrum to a map, calibrate at those amplitudes, and fit the map.

        Parameters
        ----------
        key : jax.Array
            The random key of the simulations.
        data : array_like, shape (..., rows, columns)
            The observed map, in uK.

        Returns
        -------
        bandpowers : Result
            The amplitudes ``A_PP`` and their covariance.
        terms : dict of str to numpy.ndarray, each of shape (bins,)
            The "raw" power and its biases "rdn0", "n0", "analytic_n0", "n1" and "residual", in units of the
            fiducial, and the Monte Carlo "normalisation".
        kappa, mean_field : numpy.ndarray, shape (rows, columns)
            The estimated convergence, and the mean field that was subtracted from it.
        amplitudes : dict of str to float
            Those of the simulations, by site. If the model fits ``polarisation_angle_deg``, that is the angle
            that was measured from the map's EB and TB, and removed from it.

        Raises
        ------
        ValueError
            If `data` cannot be an observed map on the model's grid.
        MisfitError
            If it contradicts the model, unless `accept_misfit` is set.
        """
        self.model.observation.check_map(data)
        self._reconstruction.calibrate_cut_mode_variance(data)
        amplitudes: dict[str, float] = {}
        sim_count = min(_PILOT_SIMS, self.num_sims)
        for _ in range(_PILOT_ROUNDS):
            workers = Workers(progress_bar=False)
            pilot = QuadraticCalibration(self._reconstruction, key, amplitudes, sim_count, workers)
            amplitudes = pilot.match_amplitudes(data)
        if not self.accept_misfit:
            pilot.check_map_consistency(data)
        return self.calibrate(key, amplitudes).fit(data)

    def calibrate(self, key: Array, amplitudes: Mapping[str, float] | None = None) -> QuadraticCalibration:
        """Run the simulations once, so that many maps can be fitted with them.

        Parameters
        ----------
        key : jax.Array
            The random key of the simulations.
        amplitudes : mapping of str to float, optional
            One number for each spectrum, such as ``A_TT`` and ``A_PP``, and for a TQU map ``TE_scale``, a
            factor on the fiducial TE. Those that are omitted are 1.

        Returns
        -------
        QuadraticCalibration
            Its method ``fit(data)`` returns what `run` does, and its `analytic_n0` is the convergence's N0.
        """
        workers = Workers(self.progress_bar, "Quadratic estimator", "simulations")
        with workers.show_progress():
            return QuadraticCalibration(self._reconstruction, key, amplitudes or {}, self.num_sims, workers)


def _check_model(model: LensingModel) -> None:
    """Raise a `ValueError` if `model` is curved, or has a parameter that simulations cannot match."""
    if model.is_spherical:
        raise ValueError(
            "the quadratic estimator needs a flat map: use MUSE, or a model with spherical=False"
        )
    if isinstance(model, MultiBandModel):
        raise ValueError("the quadratic estimator takes one map, but model has several bands")
    if (
        not isinstance(model, LensingModel)
        or model.has_history_function
        or model.binned_components.keys() != model.components.keys()
    ):
        raise ValueError(
            "the quadratic estimator needs a LensingModel with bandpowers of all spectra, and without "
            "`spectra`, a component's `spectrum` or a sampled `history`"
        )
    # The matched amplitudes absorb a gain and a polarisation efficiency.
    priors = model.instrument_priors
    if priors.leakage or priors.beam_modes is not None:
        name = "leakage" if priors.leakage else "beam_modes"
        raise ValueError(
            f"the quadratic estimator cannot propagate the prior on {name} to its covariance: omit {name}, "
            "or use MUSE (`skymuse fit`)"
        )
