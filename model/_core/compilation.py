"""Deterministic, reusable compilation, and switching between single and double precision."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import jax

# A multithreaded FFT's rounding depends on the thread from which XLA starts it, and conjugate gradients
# amplify the difference to 0.02 sigma in a score.
DETERMINISTIC_OPTIONS = {"xla_cpu_multi_thread_eigen": False}
_program_caches: WeakKeyDictionary[Callable[..., Any], dict[Hashable, "_Program"]] = WeakKeyDictionary()


def jit_deterministic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` like `jax.jit`, with bitwise reproducible CPU results.

    The arrays that it closes over become arguments of the compiled program. So the persistent cache serves
    that program for any mask, spectrum or noise of the same shape.

    Parameters
    ----------
    function
        The function to compile.

    Returns
    -------
    callable
        The compiled function, which takes positional arguments only.
    """
    programs: dict[Hashable, _Program] = {}
    lock = RLock()

    def call_compiled(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, *map(jax.typeof, leaves), jax.enable_x64.value)
        with lock:
            if signature not in programs:
                programs[signature] = _Program(function, args)
            program = programs[signature]
        return program.run(leaves)

    _program_caches[call_compiled] = programs
    return call_compiled


class _Program:
    """The trace of `function` for arguments like `args`, with its constants on the default device."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        trace, outputs = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = trace.jaxpr
        self._output_structure = jax.tree.structure(outputs)
        with jax.ensure_compile_time_eval():
            self._constants = jax.device_put(list(trace.consts))

        def evaluate(constants: list[Any], leaves: list[Any]) -> Any:
            return jax.core.eval_jaxpr(jaxpr, constants, *leaves)

        evaluate.__name__ = getattr(function, "__name__", evaluate.__name__)
        self._outermost = jax.jit(evaluate, compiler_options=DETERMINISTIC_OPTIONS)
        self._nested = jax.jit(evaluate)

    def run(self, leaves: list[Any]) -> Any:
        """Return the function's result for the flattened arguments `leaves`."""
        # Only the outermost `jax.jit` accepts compiler options.
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        outputs = (self._nested if is_nested else self._outermost)(self._constants, leaves)
        return jax.tree.unflatten(self._output_structure, outputs)


@contextmanager
def use_double_precision() -> Iterator[None]:
    """Enable float64 in this thread for the duration of a `with` block.

    JAX reuses its conversion of a NumPy constant for as long as a cached trace refers to it, and
    fails if the precision has changed since. So a change of precision clears JAX's in-memory caches,
    on entry and on exit. The persistent compilation cache is unaffected.
    """
    if jax.enable_x64.value:
        yield
        return
    _clear_traces()
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _clear_traces()


def _clear_traces() -> None:
    """Empty JAX's in-memory caches, and those of `jit_deterministic`."""
    for programs in list(_program_caches.values()):
        programs.clear()
    jax.clear_caches()
