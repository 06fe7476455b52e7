"""A cached executable runs the kernel of the current function, and an invalid entry is a cache miss."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from skymuse.analysis import compilation_cache
from skymuse.analysis.compilation_cache import _ExecutableStore, enable_compilation_cache
from skymuse.model._almanac.transform import synthesize_maps
from skymuse.model._core.compilation import jit_deterministic
from skymuse.model._core.primitives import call_cpu_kernel
from skymuse.model._lensing import interpolation

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels run only on a CPU")
VALUES = np.arange(4, dtype=np.float32)


@pytest.fixture
def cache_hits(tmp_path):
    """Enable an empty cache in `tmp_path`, and return a list that gains an item for each hit."""
    hits, previous_directory = [], jax.config.jax_compilation_cache_dir

    def record_event(event, **_):
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    enable_compilation_cache(tmp_path)
    jax.monitoring.register_event_listener(record_event)
    yield hits
    jax.monitoring.unregister_event_listener(record_event)
    jax.config.update("jax_compilation_cache_dir", previous_directory)
    reset_cache()


def run_compiled(function, *arguments):
    """Lower `function` again, under a fixed name, as a new process would."""
    return np.asarray(jit_deterministic(lambda *operands: function(*operands))(*arguments))


def run_two_kernels(first_ufunc, second_ufunc, constant):
    def apply_ufunc(ufunc, values):
        return call_cpu_kernel(lambda output, array: ufunc(array, constant, out=output), values.shape, values)

    return run_compiled(lambda values: apply_ufunc(second_ufunc, apply_ufunc(first_ufunc, values)), VALUES)


def test_shared_entry_runs_current_kernels_and_closures(cache_hits):
    cases = [
        (np.add, np.multiply, 2),
        (np.add, np.multiply, 3),
        (np.multiply, np.add, 3),
        (np.add, np.add, 3),
    ]
    for index, (first, second, constant) in enumerate(cases):
        expected = second(first(VALUES, constant), constant)
        np.testing.assert_array_equal(run_two_kernels(first, second, constant), expected)
        assert len(cache_hits) == index


def test_shared_entry_uses_current_closed_over_arrays(cache_hits):
    def run_with_mask(mask):
        return run_compiled(lambda values: jit_deterministic(lambda inner: mask * inner)(values), VALUES)

    for index, mask in enumerate(np.eye(4, dtype=np.float32)):
        np.testing.assert_array_equal(run_with_mask(mask), mask * VALUES)
        assert len(cache_hits) == index


def test_shared_entry_keeps_spline_direction_and_derivative_order(cache_hits):
    # On equal square grids, all four programs have the same operand and output shapes.
    generator = np.random.default_rng(0)
    shift, values = generator.random((2, 6, 6), np.float32), generator.random((6, 6), np.float32)
    functions = [
        lambda shift, values: interpolation.gather_spline(shift, values),
        lambda shift, values: interpolation.gather_spline(shift, values, (0, 1)),
        lambda shift, values: interpolation.scatter_spline(shift, values, (6, 6)),
        lambda shift, values: interpolation.scatter_spline(shift, values, (6, 6), (1, 0)),
    ]
    outputs = [run_compiled(function, shift, values) for function in functions]
    assert len(cache_hits) == 3
    references = [interpolation.gather_with_xla] * 2 + [interpolation.scatter_with_xla] * 2
    for output, reference, order in zip(outputs, references, [(0, 0), (0, 1), (0, 0), (1, 0)], strict=True):
        expected = run_compiled(partial(reference, order=order, shape=(6, 6)), shift, values)
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_cached_transform_is_bitwise_equal_from_several_threads(cache_hits):
    def compute_spectrum(modes):
        return jax.numpy.fft.rfft2(synthesize_maps(modes, 8, thread_count=1).reshape(24, 32))

    inputs = list(np.random.default_rng(1).random((8, 1, 9, 9), np.float32))
    compiled, cached = (jit_deterministic(lambda modes: compute_spectrum(modes)) for _ in range(2))
    expected = [compiled(modes) for modes in inputs]
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(list(executor.map(cached, inputs)), expected)
    assert cache_hits


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda _: b"",
        lambda data: data[:-100],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    ],
    ids=["empty", "truncated", "flipped_bit"],
)
def test_corrupt_entry_is_recompiled_and_replaced(cache_hits, tmp_path, corrupt):
    expected = run_two_kernels(np.add, np.multiply, 2)
    (path,) = tmp_path.glob("*.executable")
    path.write_bytes(corrupt(path.read_bytes()))
    for hit_count in (0, 1):
        np.testing.assert_array_equal(run_two_kernels(np.add, np.multiply, 2), expected)
        assert len(cache_hits) == hit_count


def test_unusable_directory_does_not_stop_compilation(cache_hits, tmp_path):
    tmp_path.rmdir()
    np.testing.assert_array_equal(run_two_kernels(np.add, np.add, 1), VALUES + 2)
    tmp_path.touch()
    enable_compilation_cache(tmp_path)
    assert jax.config.jax_compilation_cache_dir is None
    np.testing.assert_array_equal(run_two_kernels(np.add, np.add, 1), VALUES + 2)


@given(value=st.binary(), index=st.integers(0), mask=st.integers(1, 255))
def test_store_detects_any_changed_byte(tmp_path, value, index, mask):
    store = _ExecutableStore(tmp_path)
    store.put("key", value)
    assert store.get("key") == value
    (path,) = tmp_path.iterdir()
    content = bytearray(path.read_bytes())
    content[index % len(content)] ^= mask
    path.write_bytes(content)
    assert store.get("key") is None


def test_store_rejects_entries_of_other_keys_and_hosts(tmp_path, monkeypatch):
    store = _ExecutableStore(tmp_path)
    store.put("first", b"value")
    (path,) = tmp_path.iterdir()
    path.with_name(path.name.replace("first", "second")).write_bytes(path.read_bytes())
    assert store.get("second") is None
    monkeypatch.setattr(compilation_cache.binding, "get_host_cpu_name", lambda: "other")
    assert _ExecutableStore(tmp_path).get("first") is None


def test_concurrent_writers_never_expose_partial_entries(tmp_path):
    values = [bytes([index]) * 200_000 for index in range(40)]

    def write_and_read(value):
        _ExecutableStore(tmp_path).put("key", value)
        return _ExecutableStore(tmp_path).get("key")

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_and_read, values)) <= set(values)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("max_bytes", "max_entry_count"), [(2500, 10), (10**6, 2)])
def test_eviction_deletes_least_recently_used_entries_only(tmp_path, max_bytes, max_entry_count):
    store = _ExecutableStore(tmp_path)
    (tmp_path / "unrelated").write_bytes(bytes(5000))
    for timestamp, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(next(tmp_path.glob(f"{key}-*")), (timestamp, timestamp))
    store.get("a")
    store.evict_entries(max_bytes, max_entry_count)
    assert [key for key in "abc" if store.get(key)] == ["a", "c"]
    assert (tmp_path / "unrelated").exists()
