"""A second thread for CPU kernels, which is used only while no pool of workers occupies the cores."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

# The thread count that is chosen when a kernel runs.
POOL_AWARE = -1
# XLA calls kernels from its own threads, so this cannot be a context variable.
_active_pools: set[object] = set()


@contextmanager
def disable_kernel_threading() -> Iterator[None]:
    """Make `run_on_two_threads` serial in every thread, within a `with` block."""
    token = object()
    _active_pools.add(token)
    try:
        yield
    finally:
        _active_pools.remove(token)


def resolve_thread_count(thread_count: int) -> int:
    """Return ducc0's `nthreads`. `POOL_AWARE` gives 1 in a pool of workers, and otherwise 0 for all cores."""
    return int(bool(_active_pools)) if thread_count == POOL_AWARE else thread_count


def run_on_two_threads(process_range: Callable[[int, int], None], count: int) -> None:
    """Call `process_range(start, stop)` on ranges that cover `range(count)`, in two threads if possible."""
    # No thread can be started once the interpreter is shutting down.
    if _active_pools or not threading.main_thread().is_alive():
        process_range(0, count)
        return
    with ThreadPoolExecutor(1) as executor:
        second_half = executor.submit(process_range, count // 2, count)
        process_range(0, count // 2)
        second_half.result()
