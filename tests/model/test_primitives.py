"""Errors from the CPU kernels' primitives. Their derivatives are tested with the lensing and the sphere."""

import jax
import numpy as np
import pytest

from skymuse.analysis.cli._errors import report_errors
from skymuse.model._almanac.modes import mix_components
from skymuse.model._core.primitives import call_cpu_kernel


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels run only on a CPU")
def test_interrupt_inside_kernel_reaches_command_line_as_interrupt():
    def raise_interrupt(output, values):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), report_errors():
        jax.jit(lambda values: call_cpu_kernel(raise_interrupt, (1,), values))(np.ones(1)).block_until_ready()


@pytest.mark.parametrize(
    ("matrices_shape", "modes_shape"),
    [((63, 2, 2), (2, 64, 64)), ((64, 2, 1), (2, 64, 64)), ((64, 2, 2), (2, 63, 64))],
)
def test_inconsistent_shapes_never_reach_kernel(matrices_shape, modes_shape):
    with pytest.raises(ValueError, match="matrices must have shape"):
        jax.eval_shape(mix_components, np.ones(matrices_shape), np.ones(modes_shape))
