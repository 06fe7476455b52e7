"""The chains of a `SphereModel`, advanced in lockstep on several cores, devices or processes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from skymuse.inference._almanac.coordinates import (
    Coordinates,
    Draw,
    compute_draw,
    compute_log_density,
    count_spectral_coordinates,
)
from skymuse.inference._almanac.methods import Method
from skymuse.inference._hmc.kernels import STAGE_COUNTS, Dynamics, run_trajectory
from skymuse.inference._runtime.memory import MemoryEstimate
from skymuse.inference._runtime.processes import allgather_rows, allgather_trees
from skymuse.inference._runtime.workers import Workers, count_cores
from skymuse.model import SphereModel
from skymuse.model._almanac.dense_transform import build_tables, get_free_bytes
from skymuse.model._almanac.hierarchy import Hierarchy
from skymuse.model._almanac.modes import mix_components, scale_modes
from skymuse.model._almanac.output_maps import MapSynthesizer, list_map_names
from skymuse.model._almanac.wiener import draw_constrained_modes
from skymuse.model._core.compilation import DETERMINISTIC_OPTIONS

# From this nside one transform saturates all cores, so the chains run serially and need less memory.
_MIN_SERIAL_NSIDE = 512
# The float64 copies of the modes and of the maps that one trajectory allocates.
_MODE_COPY_COUNT = 18
_MAP_COPY_COUNT = 2
# A batch's trajectories leave most of the memory to the transforms' tables and workspace.
_BATCH_MEMORY_FACTOR = 4
# The ranges of the uniform random factors of the step size and of the trajectory length.
_STEP_SIZE_JITTER = (0.8, 1.0)
_LENGTH_JITTER = (0.6, 1.4)


class ChainTransition(NamedTuple):
    """The result of one iteration of one chain.

    Attributes
    ----------
    statistics
        The trajectory's statistics, keyed as `STATISTIC_DTYPES`.
    spectral_state
        The amplitudes' coordinates after the trajectory, and the log-density's gradient in them, as two rows.
    """

    draw: Draw
    statistics: dict[str, Array]
    spectral_state: Array


class SphereChains:
    """The data and coordinates of `chain_count` chains, on the devices that run them.

    The caller holds the chains' states, and must call `set_tuning` before `advance_states`. Under
    `jax.distributed`, each process runs an equal share of the chains, and receives the results of all.
    """

    def __init__(
        self, model: SphereModel, method: Method, key: Array, chain_count: int, progress_bar: bool
    ) -> None:
        self.method = method
        self.chain_count = chain_count
        self._key = key
        self._local_chains = np.arange(chain_count)[jax.process_index() :: jax.process_count()]
        local_count = len(self._local_chains)
        self._devices = jax.local_devices()[:local_count]
        memory = _estimate_memory(model, chain_count)
        max_concurrency = memory.compute_max_concurrency()
        batch_size = choose_batch_size(local_count, len(self._devices), max_concurrency)
        self._batches = self._local_chains.reshape(-1, batch_size)
        job_limit = local_count if model.nside < _MIN_SERIAL_NSIDE else 1
        job_count = min(max_concurrency // batch_size, job_limit) * len(self._devices)
        self.workers = Workers(progress_bar, "Almanac", "draws", min(job_count, len(self._batches)))

        observation = model.hierarchy.observation
        thread_count = 1 if observation.thread_count == 1 else count_cores() // self.workers.thread_count
        hierarchy = replace(model.hierarchy, observation=replace(observation, thread_count=thread_count))
        self._hierarchies = self._copy_to_devices(hierarchy)
        self._synthesizer = jax.device_put(MapSynthesizer.from_model(model, thread_count), self._devices[0])
        if jax.default_backend() != "cpu":
            chains_per_device = batch_size * np.ceil(self.workers.thread_count / len(self._devices))
            reserved_bytes = memory.shared_bytes + memory.bytes_per_job * chains_per_device
            self._hierarchies = [
                _attach_tables(copy, batch_size, device, get_free_bytes(device) - reserved_bytes)
                for copy, device in zip(self._hierarchies, self._devices, strict=True)
            ]

    def draw_initial_states(self, initial_amplitudes: np.ndarray) -> list[Draw]:
        """Draw each chain's first state, with amplitudes dispersed around `initial_amplitudes`."""

        def draw_states(chains: list[int], device_index: int) -> list[Draw]:
            hierarchy = self._hierarchies[device_index]
            return [_draw_initial_state(hierarchy, initial_amplitudes, self._key, chain) for chain in chains]

        return self._map_chains(draw_states)

    def set_tuning(self, tuning: np.ndarray) -> None:
        """Set the coordinates and `trajectory_length` from the method's `tuning`."""
        coordinates, self.trajectory_length = self.method.build_coordinates(tuning)
        self._coordinates = self._copy_to_devices(coordinates)

    def advance_states(self, draws: list[Draw], iteration: int, step_size: float) -> list[ChainTransition]:
        """Run one iteration of each chain from its state in `draws`."""
        # All chains take the same number of steps, so that none is idle.
        random = np.random.default_rng([*jax.random.key_data(self._key).tolist(), iteration])
        length = self.trajectory_length * random.uniform(*_LENGTH_JITTER) / STAGE_COUNTS[self.method.dynamics]
        step_size *= random.uniform(*_STEP_SIZE_JITTER)
        step_count = min(int(np.ceil(length / step_size)), self.method.max_step_count)

        def advance_batch(chains: list[int], device_index: int) -> list[ChainTransition]:
            return _advance_batch(
                self.method.dynamics,
                self.method.has_gibbs_step,
                self._hierarchies[device_index],
                self._coordinates[device_index],
                [(draws[chain], iteration * self.chain_count + chain) for chain in chains],
                self._key,
                min(step_size, length / step_count),
                step_count,
            )

        return self._map_chains(advance_batch)

    def compute_maps(self, draw: Draw) -> np.ndarray:
        """Return the output maps of `draw`, of shape (map, 12 nside^2)."""
        return np.asarray(self._synthesize_maps(draw))

    def iterate_maps(self, draws: list[Draw]) -> Iterator[Any]:
        """Yield the output maps of each chain's draw. A single process leaves them on its accelerator."""
        for chain in self._local_chains:
            maps = self._synthesize_maps(draws[chain])
            if jax.process_count() == 1 and jax.default_backend() != "cpu":
                yield maps
            else:
                yield from allgather_rows(np.asarray(maps)[None])

    def _synthesize_maps(self, draw: Draw) -> Array:
        return self._synthesizer.compute_maps(draw.modes, self._hierarchies[0].observation.tables)

    def _map_chains[Output](self, function: Callable[[list[int], int], list[Output]]) -> list[Output]:
        """Call `function(chains, device_index)` for each batch in parallel, and list the outputs by chain."""

        def run_batch(index: int) -> list[Output]:
            return function(self._batches[index].tolist(), index % len(self._devices))

        batches = self.workers.iterate_results(run_batch, range(len(self._batches)), advances_progress=False)
        return [each for outputs in list(batches) for output in outputs for each in allgather_trees(output)]

    def _copy_to_devices(self, pytree: Any) -> list[Any]:
        """Return a copy of `pytree` on each device."""
        return [jax.device_put(pytree, device) for device in self._devices]


def choose_batch_size(chain_count: int, device_count: int, max_concurrency: int) -> int:
    """Return the number of chains in one call, which share each pass over an accelerator's tables."""
    if jax.default_backend() == "cpu":
        return 1
    limit = min(max(chain_count // device_count, 1), max(max_concurrency // _BATCH_MEMORY_FACTOR, 1))
    return max(size for size in range(1, limit + 1) if chain_count % size == 0)


def _estimate_memory(model: SphereModel, chain_count: int) -> MemoryEstimate:
    """Estimate the bytes of the chains' states and map moments, and of each concurrent trajectory."""
    pixel_count = 12 * model.nside**2
    mode_count = prod(model.hierarchy.modes_shape)
    element_count = _MODE_COPY_COUNT * mode_count + _MAP_COPY_COUNT * len(model.components) * pixel_count
    return MemoryEstimate(
        shared_bytes=16 * chain_count * mode_count + 16 * len(list_map_names(model)) * pixel_count,
        bytes_per_job=8 * element_count,
    )


def _attach_tables(hierarchy: Hierarchy, batch_size: int, device: Any, available_bytes: float) -> Hierarchy:
    """Return `hierarchy` with as much of its transforms' tables as fits in `available_bytes` on `device`."""
    observation = hierarchy.observation
    spins = [2 * (len(maps) - 1) for maps in observation.data] * batch_size
    with jax.default_device(device):
        tables = build_tables(spins, hierarchy.modes_shape[-1], observation.nside, available_bytes)
    return replace(hierarchy, observation=replace(observation, tables=tables))


def _draw_initial_state(hierarchy: Hierarchy, initial_amplitudes: np.ndarray, key: Array, chain: int) -> Draw:
    """Draw amplitudes around `initial_amplitudes`, and modes from their conditional given the data."""
    amplitudes, prior_root, modes_key = _draw_initial_amplitudes(hierarchy, initial_amplitudes, key, chain)
    observed_modes = draw_constrained_modes(modes_key, hierarchy.observation, prior_root)
    return Draw(amplitudes, jax.jit(scale_modes)(1 / hierarchy.gain, observed_modes))


@jax.jit
def _draw_initial_amplitudes(
    hierarchy: Hierarchy, initial_amplitudes: Array, key: Array, chain: Array
) -> tuple[Array, Array, Array]:
    """Return a simulated sky's amplitudes, their roots times the gain by multipole, and an unused key."""
    sky_key, modes_key = jax.random.split(jax.random.fold_in(jax.random.split(key)[0], chain))
    initial_root = hierarchy.expand_to_multipoles(jnp.linalg.cholesky(initial_amplitudes))
    modes = mix_components(initial_root, jax.random.normal(sky_key, hierarchy.modes_shape))
    scatter = hierarchy.compute_scatter_matrices(modes)
    amplitudes = (scatter + initial_amplitudes) / (hierarchy.mode_counts[:, None, None] + 1)
    root = hierarchy.expand_to_multipoles(jnp.linalg.cholesky(amplitudes))
    return amplitudes, hierarchy.apply_gain(root), modes_key


# Each chain runs on one core, which makes its results bitwise reproducible.
@partial(jax.jit, static_argnums=(0, 1), compiler_options=DETERMINISTIC_OPTIONS)
def _advance_batch(
    dynamics: Dynamics,
    has_gibbs_step: bool,
    hierarchy: Hierarchy,
    coordinates: Coordinates,
    jobs: list[tuple[Draw, Any]],
    key: Array,
    step_size: Array,
    step_count: Array,
) -> list[ChainTransition]:
    """Apply `_advance_chain` to each draw and draw index in `jobs`."""
    advance = partial(
        _advance_chain, dynamics, has_gibbs_step, hierarchy, coordinates, key, step_size, step_count
    )
    if len(jobs) == 1:
        # `jax.vmap` would replace the CPU kernels by slower XLA operations.
        return [advance(*jobs[0])]
    transitions = jax.vmap(advance)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *jobs))
    return [jax.tree.map(itemgetter(index), transitions) for index in range(len(jobs))]


def _advance_chain(
    dynamics: Dynamics,
    has_gibbs_step: bool,
    hierarchy: Hierarchy,
    coordinates: Coordinates,
    key: Array,
    step_size: Array,
    step_count: Array,
    draw: Draw,
    draw_index: Array,
) -> ChainTransition:
    """Run one trajectory from `draw`, and then any Gibbs step. `draw_index` selects the random stream."""
    trajectory_key, gibbs_key = jax.random.split(jax.random.fold_in(jax.random.split(key)[1], draw_index))
    log_density = partial(compute_log_density, hierarchy, coordinates)
    start = coordinates.unconstrain_draw(hierarchy, draw)
    position, gradient, statistics = run_trajectory(
        dynamics, trajectory_key, log_density, start, step_size, step_count
    )
    draw = compute_draw(hierarchy, coordinates, position)
    if has_gibbs_step:
        # The Gibbs step needs no transform, and samples the heavy tails of the low multipoles directly.
        draw = draw._replace(amplitudes=hierarchy.update_amplitudes(gibbs_key, *draw))
    size = count_spectral_coordinates(hierarchy)
    return ChainTransition(draw, statistics, jnp.stack([position[:size], gradient[:size]]))
