"""New simulations for a stored fit, of the same skies as those of another fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np

from skymuse.analysis._checks.stored_fit import StoredFit
from skymuse.analysis._fit.run import build_muse
from skymuse.inference import MUSE, Expansion, Result
from skymuse.inference._lensing.checks import decorrelate_band
from skymuse.inference._muse.checkpoint import Checkpoint
from skymuse.model._sky.spectra import POTENTIAL


def select_stokes(pixels: np.ndarray, stokes: str, selected: str) -> np.ndarray:
    """Return the map of the Stokes parameters `selected`, from a map that has `stokes`."""
    if stokes == selected:
        return pixels
    return pixels[0] if selected == "T" else pixels[1:]


def resimulate_independent_band(fit: StoredFit, foreground_correlation: float) -> Result:
    """Return the result with the scores of simulations that have the same CMB but independent noise."""
    record = fit.result.record
    muse = build_muse(fit.inputs)
    model = fit.inputs.model
    sites = [
        each.site for name, each in model.components.items() if not (each.is_lensed or name == POTENTIAL)
    ]
    muse.simulator = decorrelate_band(muse.simulator or model, foreground_correlation, sites)
    with _open_expansion(fit, muse, len(record.simulated_scores)) as expansion:
        scores = expansion.compute_simulated_scores(range(len(record.simulated_scores)))
        record = record._replace(data_score=expansion.compute_score(), simulated_scores=scores)
    return replace(fit.result, record=record)


def resimulate_stokes_subset(fit: StoredFit, full: StoredFit) -> Result:
    """Return the result of a fit of T or QU, with the scores of the simulations of `full`, a fit of TQU.

    The mean score stays that of the fit's own simulations, so that its estimate does not change.
    """
    record, stokes = fit.result.record, fit.inputs.settings.stokes
    count = min(len(each.result.record.simulated_scores) for each in (fit, full))
    with _open_expansion(fit, build_muse(fit.inputs), count) as expansion:
        key = jax.random.key(full.inputs.settings.seed)
        engine = build_muse(full.inputs).build_engine(key, data=full.inputs.sky.pixels)

        def compute_score(index: int) -> np.ndarray:
            pixels = engine.simulate_data(index, full.result.record.expansion_point)["data"]
            return expansion.compute_score(data=select_stokes(np.asarray(pixels), "TQU", stokes))

        paired = np.array(expansion.workers.map(compute_score, range(count)))
    own = record.simulated_scores[:count]
    # The two fits' mean scores may be from different skies, so the Monte Carlo errors of both are kept.
    mean_errors = np.sqrt(2 / count) * np.roll(own - own.mean(axis=0), 1, axis=0)
    scores = own.mean(axis=0) + paired - paired.mean(axis=0) + mean_errors
    return replace(fit.result, record=record._replace(simulated_scores=scores))


@contextmanager
def _open_expansion(fit: StoredFit, muse: MUSE, simulation_count: int) -> Iterator[Expansion]:
    """Yield an expansion without simulations at the fit's point, in its precision and with a progress bar."""
    settings, sky, _ = fit.inputs
    with jax.enable_x64(settings.precision == "float64"):
        engine = muse.build_engine(jax.random.key(settings.seed), data=sky.pixels)
        with engine.workers.show_progress():
            engine.workers.set_progress_total("MUSE: simulations", simulation_count)
            yield Expansion(engine, fit.result.record.expansion_point, Checkpoint())
