"""A thread pool for independent jobs, with a progress bar."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from skymuse.model._core.threads import disable_kernel_threading

# Between XLA calls, the threads contend for the global interpreter lock.
_MAX_THREAD_COUNT = 16
_progress_bar_stack: ContextVar[ExitStack | None] = ContextVar("progress_bar_stack", default=None)


def count_cores() -> int:
    """Return the number of CPU cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def keep_progress_bars_open() -> Iterator[None]:
    """Make successive stages of one `Workers` continue the same progress bar, within a `with` block."""
    with ExitStack() as stack:
        stack.callback(_progress_bar_stack.reset, _progress_bar_stack.set(stack))
        yield


class Workers:
    """A pool with one thread for each core, because XLA runs a sequence of small FFTs on a single core.

    Parameters
    ----------
    progress_bar
        Whether process 0 shows a progress bar on standard error.
    title
        The description of the bar when no stage is running.
    unit
        The plural noun for what the bar counts.
    max_concurrency
        The number of jobs that fit in memory together.
    """

    def __init__(
        self,
        progress_bar: bool,
        title: str = "MUSE",
        unit: str = "solves",
        max_concurrency: int = _MAX_THREAD_COUNT,
    ) -> None:
        self.max_concurrency = max_concurrency
        self.thread_count = min(count_cores(), max_concurrency, _MAX_THREAD_COUNT)
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            unit,
            TimeElapsedColumn(),
            "left:",
            TimeRemainingColumn(),
            console=Console(stderr=True),
            disable=not progress_bar or jax.process_index() > 0,
        )
        self._title = title
        self._task_id = self._progress.add_task(title)
        self._completed_count = 0

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        """Display the progress bar within a `with` block, and mark it as complete afterwards."""
        with ExitStack() as stack:
            if not self._progress.live.is_started:
                (_progress_bar_stack.get() or stack).enter_context(self._progress)
            yield
            self.set_progress_total(self._title, 0)

    def set_progress_total(self, description: str, remaining_count: int) -> None:
        """Label the bar, and set its total to the completed jobs plus `remaining_count`."""
        total = self._completed_count + remaining_count
        self._progress.update(self._task_id, description=description, total=total)

    def advance_progress(self, job_count: int) -> None:
        """Record `job_count` more jobs as completed."""
        self._completed_count += job_count
        self._progress.advance(self._task_id, job_count)

    def log_message(self, message: str) -> None:
        """Print `message` above the progress bar, unless the bar is disabled."""
        if not self._progress.disable:
            self._progress.console.out(message, highlight=False)

    def map[Job, Output](self, function: Callable[[Job], Output], jobs: Sequence[Job]) -> list[Output]:
        """Return the result of `function` for each of `jobs`, like `Executor.map`, as a list."""
        return list(self.iterate_results(function, jobs))

    def iterate_results[Job, Output](
        self,
        function: Callable[[Job], Output],
        jobs: Sequence[Job],
        thread_count: int | None = None,
        advances_progress: bool = True,
    ) -> Generator[Output, None, None]:
        """Yield the result of `function` for each of `jobs`, in their order, with JAX arrays on the host."""
        # JAX's context managers are thread-local.
        is_x64_enabled = jax.enable_x64.value
        device = jax.default_device.value

        def run_job(job: Job) -> Output:
            with jax.enable_x64(is_x64_enabled), jax.default_device(device):
                return jax.device_get(function(job))

        with disable_kernel_threading(), ThreadPoolExecutor(thread_count or self.thread_count) as pool:
            for result in pool.map(run_job, jobs):
                if advances_progress:
                    self.advance_progress(1)
                yield result
