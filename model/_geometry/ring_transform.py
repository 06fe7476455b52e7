"""The sum over multipoles from a_lm to Fourier coefficients along rings, as a linear JAX primitive.

Modes have the axes (component, m, l), and are zero where l < m. Coefficients have the axes (component, ring,
m). Spin 0 maps a scalar to its values, spin 1 a scalar to the south and east components of its gradient, and
spin 2 E and B to Q and U. A CPU calls ducc0, and an accelerator uses the Legendre sums of Almanac's.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ducc0 import sht
from jax import Array, lax
from jax.extend.core import Primitive

from skymuse.model._core.primitives import Shape, call_cpu_kernel, define_primitive
from skymuse.model._core.threads import POOL_AWARE, resolve_thread_count
from skymuse.model._geometry import legendre

Colatitudes = tuple[float, ...]


def synthesize_rings(modes: Array, colatitudes: Colatitudes, spin: int) -> Array:
    """Return the coefficient of exp(i m phi) on each ring, for m from 0 to lmax."""
    side = modes.shape[-1]
    if modes.shape[-3:] != (1 + (spin == 2), side, side):  # the kernel checks no bounds
        raise ValueError(f"modes of spin {spin} cannot have shape {modes.shape}")
    return _transform_p.bind(modes, colatitudes=colatitudes, spin=spin, transpose=False)


def project_rings(coefficients: Array, colatitudes: Colatitudes, spin: int) -> Array:
    """Apply the Hermitian adjoint of `synthesize_rings`."""
    return _transform_p.bind(coefficients.conj(), colatitudes=colatitudes, spin=spin, transpose=True).conj()


def _get_output_shape(shape: Shape, *, colatitudes: Colatitudes, spin: int, transpose: bool) -> Shape:
    side = shape[-1]
    if transpose:
        return *shape[:-3], 1 + (spin == 2), side, side
    return *shape[:-3], 1 + (spin > 0), len(colatitudes), side


def _run_ducc(
    output: np.ndarray, values: np.ndarray, *, theta: np.ndarray, spin: int, transpose: bool
) -> None:
    """Overwrite `output` with the synthesis of `values`, or with its Hermitian adjoint."""
    side = values.shape[-1]
    orders = np.arange(side, dtype=np.uintp)
    options = {
        "lmax": side - 1,
        "theta": theta,
        "spin": spin,
        "mval": orders,
        "mstart": orders * side,
        "mode": "DERIV1" if spin == 1 else "STANDARD",
        "nthreads": resolve_thread_count(POOL_AWARE),
    }
    if transpose:
        output.fill(0)
    for index in np.ndindex(*values.shape[:-3]):
        if transpose:
            sht.leg2alm(leg=values[index], alm=output[index].reshape(-1, side**2), **options)
        else:
            sht.alm2leg(alm=values[index].reshape(-1, side**2), leg=output[index], **options)


def _transform_on_cpu(values: Array, *, colatitudes: Colatitudes, spin: int, transpose: bool) -> Array:
    kernel = partial(_run_ducc, theta=np.array(colatitudes), spin=spin, transpose=transpose)
    shape = _get_output_shape(values.shape, colatitudes=colatitudes, spin=spin, transpose=transpose)
    # The matrix of spin 0 is real.
    if transpose and spin:
        return call_cpu_kernel(kernel, shape, values.conj()).conj()
    return call_cpu_kernel(kernel, shape, values)


def transform_with_xla(values: Array, *, colatitudes: Colatitudes, spin: int, transpose: bool) -> Array:
    """Apply the transform or its transpose by matrix products in float64, for accelerators."""
    side = values.shape[-1]
    tables = legendre.LegendreTables(side, 2 * (spin == 2))
    size, component_count = legendre.get_padded_side(side), 1 + (spin == 2)
    fields = values.reshape(-1, *values.shape[-3:])
    evaluate_series = partial(_evaluate_series, side=side, colatitudes=colatitudes, spin=spin)
    with jax.enable_x64(True):
        fields = fields.astype(jnp.complex128)
        if transpose:
            series_shape = (2, size, 2 * len(fields) * component_count, component_count, size // 2)
            modes_type = jax.ShapeDtypeStruct((len(fields), component_count, side, side), fields.dtype)
            series_type = jax.ShapeDtypeStruct(series_shape, jnp.float64)
            columns = legendre.project_degrees(
                tables, *jax.linear_transpose(evaluate_series, series_type)(fields)
            )
            (result,) = jax.linear_transpose(_convert_to_columns, modes_type)(columns)
        else:
            result = evaluate_series(legendre.sum_degrees(tables, _convert_to_columns(fields)))
        return result.astype(values.dtype).reshape(*values.shape[:-3], *result.shape[1:])


def _convert_to_columns(modes: Array) -> Array:
    return legendre.convert_to_columns(jnp.stack([modes.real, modes.imag], axis=2))


def _evaluate_series(series: Array, *, side: int, colatitudes: Colatitudes, spin: int) -> Array:
    """Return coefficients (field, component, ring, m) from the `series` of `legendre.sum_degrees`."""
    series = legendre.combine_series(series, 2 * (spin == 2))
    _, size, map_count, _, half_size = series.shape
    theta = jnp.asarray(np.array(colatitudes))
    wavenumber = (jnp.arange(2)[:, None] + 2 * jnp.arange(half_size)[None, :])[:, :, None]
    cosine, sine = jnp.cos(wavenumber * theta[None, None]), jnp.sin(wavenumber * theta[None, None])

    def evaluate_basis(even_orders: Array, odd_orders: Array) -> Array:
        by_parity = series.reshape(2, size // 2, 2, map_count, 2, half_size)
        parts = jnp.einsum("qjrczk,rqkn->zcnjr", by_parity, jnp.stack([even_orders, odd_orders]))
        return lax.complex(parts[0], parts[1]).reshape(map_count, len(colatitudes), size)[..., :side]

    values = evaluate_basis(cosine, sine)
    if spin == 1:
        east = values * (1j * jnp.arange(side)[None, None, :] / jnp.sin(theta)[None, :, None])
        return jnp.stack([evaluate_basis(-wavenumber * sine, wavenumber * cosine), east], axis=1)
    return values.reshape(-1, 1 + (spin == 2), *values.shape[1:])


def _apply_transpose(cotangent: Array, _: Any, *, transpose: bool, **parameters: Any) -> Array:
    return _transform_p.bind(cotangent, transpose=not transpose, **parameters)


def _apply_batched(operands: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
    return _transform_p.bind(jnp.moveaxis(operands[0], axes[0], 0), **parameters), 0


_transform_p: Primitive = define_primitive(
    "ring_transform",
    get_output_shape=_get_output_shape,
    compute_with_xla=transform_with_xla,
    compute_on_cpu=_transform_on_cpu,
    batch_rule=_apply_batched,
    transpose_rules={0: _apply_transpose},
    parameter_names=("colatitudes", "spin", "transpose"),
)
