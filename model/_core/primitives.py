"""Registration of JAX primitives, and calls from compiled code to CPU kernels."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Shape = tuple[int, ...]


def call_cpu_kernel(kernel: Callable[..., None], output_shape: Shape, *operands: Array) -> Array:
    """Call a NumPy kernel from compiled code, without copying the operands or the output.

    The compiled program holds only an index into a list of callbacks, which JAX rebuilds whenever it
    lowers a function. An executable from the persistent cache therefore calls this `kernel`, with
    the values that it closes over, and not the kernel of the process that wrote the entry.

    Parameters
    ----------
    kernel
        Called as `kernel(output, *operands)` with C-contiguous arrays, possibly from several threads
        at once. It must overwrite all of `output`, and should release the GIL.
    output_shape
        Shape of the output.
    *operands
        Arrays that the kernel reads.

    Returns
    -------
    Array
        The output, with the dtype of the first operand. It supports neither differentiation nor `jax.vmap`:
        see `define_primitive`.
    """

    def run_kernel(_context: Any, *buffers: Any) -> None:
        kernel(*map(np.asarray, buffers))

    return buffer_callback(run_kernel, jax.ShapeDtypeStruct(output_shape, operands[0].dtype))(*operands)


def define_primitive(
    name: str,
    *,
    get_output_shape: Callable[..., Shape],
    compute_with_xla: Callable[..., Array],
    compute_on_cpu: Callable[..., Array],
    batch_rule: Callable[..., tuple[Array, int]],
    transpose_rules: Mapping[int, Callable[..., Array]],
    jvp_rules: Mapping[int, Callable[..., Array]] | None = None,
    parameter_names: Sequence[str] = (),
) -> Primitive:
    """Register a primitive that has one output and is linear in at least one operand.

    Every function below also receives the primitive's static parameters, as keyword arguments. An operand
    with neither a transpose rule nor a JVP rule is treated as a constant.

    Parameters
    ----------
    name
        Name of the primitive in a jaxpr.
    get_output_shape
        Called with the shape of each operand.
    compute_with_xla
        Implementation for accelerators, called with the operands.
    compute_on_cpu
        Implementation for the CPU, called with the operands. It may use `call_cpu_kernel`.
    batch_rule
        Called with the operands and their batch axes. Returns the output and its batch axis.
    transpose_rules
        For the index of each operand in which the primitive is linear, `rule(cotangent, *operands)`
        returns that operand's cotangent. The operand itself is passed as an abstract value, with only
        a shape and a dtype. The output has the dtype of these operands.
    jvp_rules
        For the index of each other differentiable operand, `rule(tangent, *operands)` returns its
        contribution to the output's tangent.
    parameter_names
        Names of the static parameters, whose values must be hashable.

    Returns
    -------
    Primitive
        Call it with `primitive.bind(*operands, **parameters)`.
    """
    primitive = Primitive(name)

    def evaluate_abstract(*operands: Any, **parameters: Any) -> Any:
        shape = get_output_shape(*(operand.shape for operand in operands), **parameters)
        return operands[min(transpose_rules)].update(shape=shape, weak_type=False)

    def apply_jvp(
        operands: Sequence[Array], tangents: Sequence[Any], **parameters: Any
    ) -> tuple[Array, Array]:
        output = primitive.bind(*operands, **parameters)
        terms = []
        for index, tangent in enumerate(tangents):
            if isinstance(tangent, ad.Zero):
                continue
            if index in transpose_rules:
                terms.append(primitive.bind(*operands[:index], tangent, *operands[index + 1 :], **parameters))
            elif jvp_rules and index in jvp_rules:
                terms.append(jvp_rules[index](tangent, *operands, **parameters))
        return output, reduce(operator.add, terms) if terms else jnp.zeros_like(output)

    def apply_transpose(cotangent: Any, *operands: Any, **parameters: Any) -> list[Array | None]:
        indices = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
        if len(indices) != 1 or indices[0] not in transpose_rules:
            raise TypeError(f"cannot transpose {name}: it is not linear in the operands at indices {indices}")
        (index,) = indices
        cotangents: list[Array | None] = [None] * len(operands)
        if not isinstance(cotangent, ad.Zero):
            arguments = (*operands[:index], operands[index].aval, *operands[index + 1 :])
            cotangents[index] = transpose_rules[index](cotangent, *arguments, **parameters)
        return cotangents

    primitive.def_impl(jax.jit(primitive.bind, static_argnames=parameter_names))
    primitive.def_abstract_eval(evaluate_abstract)
    ad.primitive_jvps[primitive] = apply_jvp
    ad.primitive_transposes[primitive] = apply_transpose
    batching.primitive_batchers[primitive] = batch_rule
    mlir.register_lowering(primitive, mlir.lower_fun(compute_with_xla, multiple_results=False))
    mlir.register_lowering(primitive, mlir.lower_fun(compute_on_cpu, multiple_results=False), platform="cpu")
    return primitive
