"""The bias and the scatter of a fit on a survey's end-to-end simulations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from skymuse.inference._lensing.gaussian.structure import LensingStructure
from skymuse.inference._lensing.misfit.field_forecast import extract_mixing_matrix
from skymuse.inference._muse import Expansion
from skymuse.inference._muse.linear import LinearFit
from skymuse.inference._statistics.scatter import compute_log_variance_noise, run_scatter_test
from skymuse.inference._statistics.significance import NullTest, run_null_test
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._core.random_streams import RandomStream
from skymuse.model._observation.instrument_priors import MIXING_SITES

if TYPE_CHECKING:
    import pandas

# The simulations that are repeated at the mocks' parameters. Common seeds make this many sufficient.
_MAX_SHIFTED_SIMS = 50
# A step covers at most this fraction of the distance to a parameter's bound.
_MAX_BOUND_FRACTION = 0.98
# The error of a measured noise spectrum is taken to cause at most this fraction of a variance.
_MAX_COMMON_VARIANCE_FRACTION = 0.75


class MockBias(NamedTuple):
    """A `table` with a row for each parameter, and the `tests` of each site whose truth is known."""

    table: "pandas.DataFrame"
    tests: list[NullTest]


def mock_bias(expansion: Expansion, mocks: Sequence[ArrayLike], truth: Mapping[str, ArrayLike]) -> MockBias:
    """Measure a fit's bias and scatter on mock maps, which are estimated with its simulations, J and H.

    Parameters
    ----------
    expansion : Expansion
        That of the fit of a `LensingModel`.
    mocks : sequence of array_like, each of shape (..., rows, columns)
        Independent simulations of the observed map, in uK.
    truth : mapping of str to array_like
        The mocks' parameters by site. One number stands for all bins.

    Returns
    -------
    table : pandas.DataFrame
        For each parameter: "truth", "mean", "bias", "bias_error" and "bias_over_error_bar". The truth and the
        bias are NaN for sites that `truth` omits. With several mocks it also has "scatter_over_error_bar",
        "scatter_over_expected" and "scatter_over_expected_error". The expected scatter is the error bar at
        the mocks' parameters, without the errors that they share: those of priors and of a measured noise.
    tests : list of NullTest
        One of the bias for each site in `truth`. With several mocks, one of the scatter follows for each.
        Last, each site of several bins has one of their mean bias, which is more sensitive to a gain.

    Raises
    ------
    ValueError
        If a mock cannot be an observed map on the model's grid.
    """
    import pandas

    linear_fit, theta, space = expansion.linear_fit, expansion.theta, expansion.space
    structure = LensingStructure(expansion.problem)
    observation = structure.model.observation
    for mock in mocks:
        observation.check_map(mock)
    sim_count = len(linear_fit.scores)
    shifted_count = min(sim_count, _MAX_SHIFTED_SIMS)
    workers = expansion.workers
    with workers.show_progress():
        scores, mixing_step = _compute_mock_scores(expansion, structure, mocks)
        # The mocks' parameters may be far from the data's, where one linear step would itself be biased.
        step_bounds = _MAX_BOUND_FRACTION * np.array([space.lower - theta, space.upper - theta])
        step = np.clip(linear_fit.compute_search_step(scores.mean(axis=0)), *step_bounds)
        workers.set_progress_total("Mocks: simulations", shifted_count)
        shifted_scores = expansion.compute_simulated_scores(range(shifted_count), step)
    score_shift = np.mean(shifted_scores - linear_fit.scores[:shifted_count], axis=0)
    estimates = theta + mixing_step + step + linear_fit.compute_step(scores - score_shift)

    true_values = np.where(space.get_site_mask(list(truth)), space.to_vector(truth), np.nan)
    bias = estimates.mean(axis=0) - true_values
    error_bars = np.sqrt(np.diag(linear_fit.covariance))
    simulated_steps = linear_fit.compute_step(shifted_scores)
    common_biases = np.zeros_like(simulated_steps)
    if observation.map_noise.measured_area < np.inf:
        common_biases = _draw_noise_spectrum_biases(expansion, structure, theta + step, shifted_count)
    null_biases = simulated_steps * np.sqrt(1 / len(mocks) + 1 / sim_count) + common_biases
    null_biases = (null_biases - null_biases.mean(axis=0)) / np.sqrt(1 + 1 / shifted_count)
    columns = {
        "truth": true_values,
        "mean": estimates.mean(axis=0),
        "bias": bias,
        "bias_error": null_biases.std(axis=0, ddof=1),
        "bias_over_error_bar": bias / error_bars,
    }
    names = np.array(space.names)
    site_indices = {site: np.flatnonzero(space.get_site_mask([site])) for site in truth}
    tests = [
        run_null_test(f"mocks: {site}", names[indices].tolist(), bias[indices], null_biases[:, indices])
        for site, indices in site_indices.items()
    ]
    if len(mocks) > 1:
        expected = _predict_scatter(linear_fit, simulated_steps, common_biases)
        variances = estimates.var(axis=0, ddof=1)
        ratios = variances / expected.variances
        sample_noise = compute_log_variance_noise(len(mocks), linear_fit.compute_step(linear_fit.scores))
        columns |= {
            "scatter_over_error_bar": np.sqrt(variances) / error_bars,
            "scatter_over_expected": np.sqrt(ratios),
            "scatter_over_expected_error": np.sqrt(sample_noise + expected.log_variance_noise) / 2,
        }
        tests += [
            run_scatter_test(
                f"mock scatter: {site}",
                names[indices].tolist(),
                ratios[indices],
                sample_noise[indices],
                expected.log_variance_noise[indices],
                expected.correlation[np.ix_(indices, indices)],
            )
            for site, indices in site_indices.items()
        ]
    for site, indices in site_indices.items():
        if indices.size > 1:
            weights = error_bars[indices, None] ** -2
            tests.append(
                run_null_test(
                    f"mock amplitude: {site}",
                    [site],
                    bias[indices] @ weights,
                    null_biases[:, indices] @ weights,
                )
            )
    return MockBias(pandas.DataFrame(columns, pandas.Index(space.names, name="parameter")), tests)


class _ExpectedScatter(NamedTuple):
    """The variances of the mocks' estimates, the variance of their logs, and the estimates' correlation."""

    variances: np.ndarray
    log_variance_noise: np.ndarray
    correlation: np.ndarray


def _predict_scatter(
    linear_fit: LinearFit, simulated_steps: np.ndarray, common_biases: np.ndarray
) -> _ExpectedScatter:
    """Return the scatter that the fit's covariance implies for mocks.

    `simulated_steps` are the estimates of the first simulations at the mocks' parameters, and `common_biases`
    are draws of an error that all mocks share. Both have shape (simulations, coordinates).
    """
    # The term of the priors is omitted, since the mocks share one value of each parameter.
    gain = linear_fit.covariance @ linear_fit.weights
    covariance = gain @ linear_fit.J @ gain.T
    errors = np.sqrt(np.diag(covariance))

    # An error bar grows with the power. The same seeds at both points measure by how much.
    count = len(simulated_steps)
    all_steps = linear_fit.compute_step(linear_fit.scores)
    original, shifted = (steps - steps.mean(axis=0) for steps in (all_steps[:count], simulated_steps))
    original_variances, shifted_variances = np.mean(original**2, axis=0), np.mean(shifted**2, axis=0)
    squared_correlations = np.mean(original * shifted, axis=0) ** 2 / (original_variances * shifted_variances)
    variances = errors**2 * shifted_variances / original_variances
    noise = compute_log_variance_noise(len(all_steps), all_steps) + 4 * (1 - squared_correlations) / count

    common_fractions = np.minimum(common_biases.var(axis=0) / variances, _MAX_COMMON_VARIANCE_FRACTION)
    noise = (noise + 2 * common_fractions**2 / count) / (1 - common_fractions) ** 2
    return _ExpectedScatter(variances * (1 - common_fractions), noise, covariance / np.outer(errors, errors))


def _compute_mock_scores(
    expansion: Expansion, structure: LensingStructure, mocks: Sequence[ArrayLike]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mocks' scores, and the step in angle and leakage that was removed from them first.

    The solver would count the B modes from any other angle than its own as lensing.
    """
    theta, workers, observation = expansion.theta, expansion.workers, structure.model.observation

    def compute_scores(convert_map: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        workers.set_progress_total("Mocks", len(mocks))
        return np.array(
            workers.map(
                lambda mock: expansion.compute_score(**{structure.site: convert_map(np.asarray(mock))}), mocks
            )
        )

    scores = compute_scores(np.asarray)
    is_mixing = expansion.space.get_site_mask(MIXING_SITES)
    step = is_mixing * expansion.linear_fit.compute_step(scores.mean(axis=0))
    if not is_mixing.any():
        return scores, step
    fitted, mocked = (extract_mixing_matrix(structure.build_forecast(each)) for each in (theta, theta + step))
    matrix = fitted @ np.linalg.inv(mocked)
    return compute_scores(
        lambda pixels: observation.rotate_from_grid(
            np.tensordot(matrix, observation.rotate_to_grid(pixels), 1)
        )
    ), step


def _draw_noise_spectrum_biases(
    expansion: Expansion, structure: LensingStructure, theta: np.ndarray, count: int
) -> np.ndarray:
    """Return `count` draws of the bias, common to all mocks, from the error of a measured noise spectrum."""
    site, observation = structure.site, structure.model.observation
    noises = observation.map_noise, replace(observation.map_noise, measured_area=np.inf)
    draw_noise_pair = jit_deterministic(
        lambda key: [
            observation.rotate_from_grid(noise.draw_map(key, observation.simulation_box)) for noise in noises
        ]
    )

    def draw_bias(index: int) -> np.ndarray:
        key = expansion.get_simulation_key(index)
        steps = []
        for noise in draw_noise_pair(jax.random.fold_in(key, RandomStream.MOCK_NOISE)):
            pixels = expansion.problem.simulate_data(key, jnp.asarray(theta, float), noise)[site]
            steps.append(expansion.linear_fit.compute_step(expansion.compute_score(**{site: pixels})))
        return steps[0] - steps[1]

    with expansion.workers.show_progress():
        expansion.workers.set_progress_total("Mocks: noise", count)
        return np.array(expansion.workers.map(draw_bias, range(count)))
