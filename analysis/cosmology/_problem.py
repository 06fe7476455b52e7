"""Build the likelihood, the theory and the priors that a settings file describes."""

import logging
from collections import Counter
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import numpyro.distributions as dist

from skymuse.analysis._commands.patch_fits import list_patch_fits
from skymuse.analysis._settings.cosmology import CosmologySettings, Prior
from skymuse.analysis.cosmology._results import (
    StoredSpectra,
    check_independence,
    list_default_spectra,
    open_stored_spectra,
)
from skymuse.analysis.tables import read_modes, read_redshifts
from skymuse.inference import (
    Bandpowers,
    Likelihood,
    chain_bandpowers,
    flow_bandpowers,
    search_flows,
)
from skymuse.inference._likelihood.from_sphere import SphereEstimate
from skymuse.inference._likelihood.joint import MeasuredSpectra, get_map_lmax
from skymuse.inference._likelihood.row_selection import check_spectrum_names
from skymuse.model import Theory
from skymuse.model._cosmology.components import GALAXY_KINDS, LENSED_KINDS, list_components
from skymuse.model._cosmology.parameters import TENSOR_RATIO


class CosmologyProblem(NamedTuple):
    """The inputs of `skymuse cosmology` and `skymuse export`.

    Attributes
    ----------
    measurements
        One for each result, without the inflation of common errors that `likelihood` applies.
    redshifts
        For each galaxy field in the likelihood, z and n(z) with shape (2, rows).
    """

    settings: CosmologySettings
    measurements: list[MeasuredSpectra]
    likelihood: Likelihood
    theory: Theory
    redshifts: dict[str, np.ndarray]

    @classmethod
    def from_settings(cls, settings: CosmologySettings) -> Self:
        """Read and validate all the files that `settings` names."""
        results = [fit for path in settings.results for fit in list_patch_fits(path) or [path]]
        settings = settings.model_copy(update={"results": results})
        redshifts = {name: read_redshifts(path) for name, path in settings.redshifts.items()}
        measurements = _read_measurements(settings)
        beam_modes = (
            read_modes(settings.beam_modes, get_map_lmax(measurements)) if settings.beam_modes else None
        )
        likelihood = Likelihood(measurements, calibration=settings.calibration, beam_modes=beam_modes)
        galaxy_names = [name for name, kind in list_components(likelihood.pairs) if kind in GALAXY_KINDS]
        redshifts = {name: table for name, table in redshifts.items() if name in galaxy_names}
        theory = Theory(
            likelihood.pairs, likelihood.lmax, redshifts, systematics=settings.systematics != "none"
        )
        return cls(settings, measurements, likelihood, theory, redshifts)

    @property
    def priors(self) -> dict[str, Any]:
        """The fixed value or NumPyro distribution of each parameter in the settings."""
        return {name: _convert_prior(prior) for name, prior in self.settings.parameters.items()}

    def format_bandpower_counts(self) -> str:
        """Return the number of bandpowers of each spectrum, and the instrument errors that they include."""
        counts = Counter(name for measurement in self.measurements for name in measurement.gaussian.spectrum)
        text = "Bandpowers: " + ", ".join(f"{count} of {name}" for name, count in counts.items())
        sites = [names for each in self.measurements if (names := each.gaussian.instrument_parameters)]
        if sites:
            text += f". Their errors include the fitted {', '.join(dict.fromkeys(chain(*sites)))}"
        return text + (f", taken to be common to {len(sites)} results" if len(sites) > 1 else "")


def _read_measurements(settings: CosmologySettings) -> list[MeasuredSpectra]:
    """Return the selected spectra of each result, after checking that no map is repeated."""
    with ExitStack() as stack:
        needs_chains = settings.likelihood == "flow"
        results = [stack.enter_context(open_stored_spectra(path, needs_chains)) for path in settings.results]
        check_independence(results, settings.spectra)
        known_names = dict.fromkeys(name for stored in results for name in stored.names)
        check_spectrum_names([*(settings.spectra or ()), *settings.ranges], known_names)
        keys = jax.random.split(jax.random.key(settings.seed), len(results))
        return [
            _build_measurement(key, settings, path, stored)
            for key, path, stored in zip(keys, settings.results, results, strict=True)
        ]


def _build_measurement(
    key: jax.Array, settings: CosmologySettings, path: Path, stored: StoredSpectra
) -> MeasuredSpectra:
    """Apply the settings' selection and kind of likelihood to one result."""
    spectra = None
    if settings.spectra is not None:
        spectra = [name for name in settings.spectra if name in stored.names]
        if not spectra:
            raise ValueError(f"{path} has none of the spectra {settings.spectra}")
    default_range = (settings.lmin or 0, settings.lmax or np.inf)
    ranges = {name: settings.ranges.get(name, default_range) for name in stored.names}
    result = stored.result
    if isinstance(result, Bandpowers):
        if settings.likelihood == "flow":
            raise ValueError(
                f"{path} is a fit, and has no chain on which to train a flow: use the Gaussian likelihood"
            )
        if spectra is None and TENSOR_RATIO not in settings.parameters:
            spectra = list_default_spectra(result)
        return result.select(spectra, ranges)

    for caution in stored.cautions:
        logging.getLogger("skymuse").warning("%s: %s", path, caution)
    for kind, unit in stored.units:
        if kind in LENSED_KINDS and unit != "uK":
            raise ValueError(
                f"the {kind} in {path} has no unit: sample it with --unit, or unit='uK' in Python"
            )
    if isinstance(result, SphereEstimate):
        return result.select_bandpowers(spectra, ranges)
    if settings.likelihood == "gaussian":
        return chain_bandpowers(result, spectra, ranges)
    if spectra:
        raise ValueError("a flow uses all of a result's spectra but those of B modes: omit `spectra`")
    if settings.flow_trials:
        return flow_bandpowers(
            key, result, ranges, fit=search_flows, trials=settings.flow_trials, keep=settings.flow_members
        )
    return flow_bandpowers(key, result, ranges, members=settings.flow_members)


def _convert_prior(prior: Prior) -> Any:
    """Return the fixed value or the NumPyro distribution of a prior in the settings."""
    if prior.value is not None:
        return prior.value
    return dist.Uniform(prior.min, prior.max) if prior.sigma is None else dist.Normal(prior.mean, prior.sigma)
