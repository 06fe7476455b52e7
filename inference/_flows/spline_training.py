"""Select the columns that need a spline, and train their networks.

The loss is a sum over columns, so each column has separate early stopping on the validation draws.
"""

from functools import partial
from math import ceil
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from skymuse.inference._flows.architecture import Architecture
from skymuse.inference._flows.splines import NETWORK_KEYS, Network, gather_parents, normalise_value

_BATCH_SIZE = 256
# The number of times that the validation loss is evaluated during training.
_EVALUATION_COUNT = 12
_MAX_EPOCH_SIZE = 30_000
_MAX_VALIDATION_DRAWS = 4096
# The significance of non-Gaussianity at which a column gets a spline.
_DETECTION_SIGMAS = 4.5


def fit_splines(
    key: Array, training: np.ndarray, validation: np.ndarray, ess: float, architecture: Architecture
) -> dict[str, np.ndarray] | None:
    """Return the arrays of a `SplineBijection`, or None if no column is improved by a spline.

    `training` and `validation` are whitened draws of shape (draws, columns), and `ess` is the effective
    sample size of `training`.
    """
    targets, parents = _select_targets_and_parents(training.astype(np.float32), ess, architecture.parents)
    if not targets.size:
        return None
    thinned_validation = validation[:: ceil(len(validation) / _MAX_VALIDATION_DRAWS)]
    training_draw_count = int(architecture.epochs * min(ess, _MAX_EPOCH_SIZE))
    with jax.enable_x64(False):
        networks, loss_reductions = jax.device_get(
            _train_networks(
                key,
                training.astype(np.float32),
                thinned_validation.astype(np.float32),
                targets.astype(np.int32),
                parents.astype(np.int32),
                architecture.learning_rate,
                width=architecture.width,
                knot_count=architecture.knots,
                steps_per_evaluation=ceil(training_draw_count / (_BATCH_SIZE * _EVALUATION_COUNT)),
            )
        )
    # Selecting the best of several evaluations lowers the loss by about 1 / ESS by chance.
    validation_ess = min(len(thinned_validation), ess * len(validation) / len(training))
    is_improved = loss_reductions > 1 / validation_ess
    if not is_improved.any():
        return None
    arrays = {"targets": targets, "parents": parents} | dict(zip(NETWORK_KEYS, networks, strict=True))
    return {name: values[is_improved] for name, values in arrays.items()}


def _select_targets_and_parents(
    draws: np.ndarray, ess: float, max_parents: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that are not normal given the earlier ones, and those on which each depends most."""
    magnitudes = np.abs(draws)
    magnitudes = (magnitudes - magnitudes.mean(axis=0)) / magnitudes.std(axis=0)
    # Whitening has removed the correlations between values, but not those that involve their magnitudes.
    mixed_correlations = magnitudes.T @ draws / len(draws)
    magnitude_correlations = magnitudes.T @ magnitudes / len(draws)
    pair_chi_squared = np.tril(
        ess * (mixed_correlations**2 + mixed_correlations.T**2 + magnitude_correlations**2), -1
    )
    candidates = np.argsort(-pair_chi_squared, axis=1)[:, :max_parents]
    candidate_chi_squared = np.take_along_axis(pair_chi_squared, candidates, axis=1)
    parents = np.where(candidate_chi_squared > (_DETECTION_SIGMAS - 1) ** 2, candidates, -1)

    squares = draws * draws
    skewness = np.mean(squares * draws, axis=0)
    excess_kurtosis = np.mean(squares * squares, axis=0) - 3
    jarque_bera = ess * (skewness**2 / 6 + excess_kurtosis**2 / 24)
    # The maximum over n pairs exceeds one pair's chi-squared by about 2 ln n.
    dependence_chi_squared = candidate_chi_squared[:, 0] - 2 * np.log(draws.shape[1])
    targets = np.flatnonzero(np.maximum(dependence_chi_squared, jarque_bera) > _DETECTION_SIGMAS**2)
    return targets, parents[targets]


@partial(jax.jit, static_argnames=("width", "knot_count", "steps_per_evaluation"))
def _train_networks(
    key: Array,
    training: Array,
    validation: Array,
    targets: Array,
    parents: Array,
    learning_rate: float,
    *,
    width: int,
    knot_count: int,
    steps_per_evaluation: int,
) -> tuple[Network, Array]:
    """Return each target's network of lowest validation loss, and the reduction of that loss in nats."""
    schedule = optax.cosine_decay_schedule(learning_rate, _EVALUATION_COUNT * steps_per_evaluation)
    optimiser = optax.chain(optax.zero_nans(), optax.clip(1.0), optax.adamw(schedule, weight_decay=0.05))

    def compute_losses(networks: Network, draws: Array) -> Array:
        normalise_column = jax.vmap(normalise_value, (None, 0, 0))
        normals, log_dets = jax.vmap(normalise_column, (0, 1, 1))(
            networks, gather_parents(draws, parents), draws[:, targets]
        )
        return jnp.mean(normals**2 / 2 - log_dets, axis=1)

    def take_step(state: Any, batch_key: Array) -> tuple[Any, None]:
        networks, optimiser_state = state
        batch = training[jax.random.randint(batch_key, (_BATCH_SIZE,), 0, len(training))]
        gradients = jax.grad(lambda networks: compute_losses(networks, batch).sum())(networks)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, networks)
        return (optax.apply_updates(networks, updates), optimiser_state), None

    def train_and_evaluate(carry: Any, batch_keys: Array) -> tuple[Any, None]:
        state, best_networks, best_losses = carry
        state, _ = jax.lax.scan(take_step, state, batch_keys)
        networks, _ = state
        losses = compute_losses(networks, validation)
        best_networks = jax.tree.map(
            lambda new, old: jax.vmap(jnp.where)(losses < best_losses, new, old), networks, best_networks
        )
        return (state, best_networks, jnp.fmin(losses, best_losses)), None

    first_layer_key, second_layer_key, training_key = jax.random.split(key, 3)
    target_count, input_count = parents.shape
    output_count = 3 * (knot_count + 2)
    # An output layer of zeros makes the initial bijection the identity.
    networks = (
        jax.random.normal(first_layer_key, (target_count, input_count, width)) / 2,
        jnp.zeros((target_count, width)),
        jax.random.normal(second_layer_key, (target_count, width, width)) / width**0.5,
        jnp.zeros((target_count, width)),
        jnp.zeros((target_count, width, output_count)),
        jnp.zeros((target_count, output_count)),
    )
    initial_losses = jnp.mean(validation[:, targets] ** 2 / 2, axis=0)
    (_, best_networks, best_losses), _ = jax.lax.scan(
        train_and_evaluate,
        ((networks, optimiser.init(networks)), networks, initial_losses),
        jax.random.split(training_key, (_EVALUATION_COUNT, steps_per_evaluation)),
    )
    return best_networks, initial_losses - best_losses
