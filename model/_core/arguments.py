"""Conversion of the argument types that users pass to the types that the library works with."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def convert_real_number(value: Any, name: str) -> float:
    """Convert a Python, NumPy or JAX scalar to `float`, or raise a `ValueError` that gives its `name`."""
    array = convert_real_array(value, name)
    if array.shape:
        raise ValueError(f"{name} must be one number, got an array of shape {array.shape}")
    return float(array)


def check_integer(value: Any, name: str, minimum: int | None = None, maximum: int | None = None) -> int:
    """Convert an integral value of any numeric type to `int`.

    Parameters
    ----------
    value
        A Python, NumPy or JAX scalar, such as ``16`` or ``16.0``.
    name
        The parameter's name, for error messages.
    minimum, maximum
        Inclusive bounds.

    Returns
    -------
    int
        The same number.

    Raises
    ------
    ValueError
        If `value` is not integral, or is out of bounds.
    """
    scalar = np.asarray(value)
    if scalar.shape or scalar.dtype.kind not in "iuf" or not float(scalar).is_integer():
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    if minimum is not None and scalar < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {int(scalar)}")
    if maximum is not None and scalar > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {int(scalar)}")
    return int(scalar)


def convert_real_array(values: Any, name: str, ndim: int | None = None, dtype: type = float) -> np.ndarray:
    """Convert an array of real numbers to a plain NumPy array of native floats.

    Parameters
    ----------
    values
        A nested list, or a NumPy, JAX or pixell array of any byte order. Masked entries become NaN.
    name
        The parameter's name, for error messages.
    ndim
        The required number of axes.
    dtype
        The floating-point type of the result.

    Returns
    -------
    numpy.ndarray
        The values, with their shape. It may share memory with `values`.

    Raises
    ------
    ValueError
        If `values` does not hold plain real numbers, or has another number of axes.
    """
    if hasattr(values, "unit"):
        raise ValueError(f"{name} must be a plain array, not one in {values.unit}: pass its .to_value(unit)")
    try:
        array = np.ma.asarray(values)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of real numbers, got a {type(values).__name__}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, got dtype {array.dtype}")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must be a {ndim}-D array, got shape {array.shape}")
    return np.asarray(np.ma.filled(array.astype(dtype, copy=False), np.nan))


def get_array_module(value: Any) -> Any:
    """Return `jax.numpy` for a JAX array or tracer, and otherwise `numpy`, which keeps float64."""
    return jnp if isinstance(value, jax.Array) else np


def convert_byte_order(value: Any) -> Any:
    """Return an array, or a tuple, list or dict of arrays, in native byte order: FITS is big-endian."""
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    if type(value) in (tuple, list):
        return type(value)(map(convert_byte_order, value))
    if type(value) is dict:
        return {key: convert_byte_order(item) for key, item in value.items()}
    return value


def convert_arguments[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a public function so that its arguments are converted to the annotated types.

    A parameter annotated `int` takes any integral value. One annotated `numpy.ndarray` takes lists and
    JAX arrays too. Arrays from FITS files are put in native byte order, wherever they are passed.
    """
    signature = inspect.signature(function)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    integer_names = {name for name, hint in annotations.items() if hint in (int, int | None)}
    array_names = {name for name, hint in annotations.items() if hint in (np.ndarray, np.ndarray | None)}

    @wraps(function)
    def call_with_conversion(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if value is None or isinstance(value, jax.core.Tracer):
                continue
            if name in integer_names:
                value = check_integer(value, name)
            elif name in array_names:
                value = np.asanyarray(value)
            bound.arguments[name] = convert_byte_order(value)
        return function(*bound.args, **bound.kwargs)

    return call_with_conversion


def convert_fields[Class: type](cls: Class) -> Class:
    """Decorate a dataclass by applying `convert_arguments` to its constructor."""
    cls.__init__ = convert_arguments(cls.__init__)  # type: ignore[misc]
    return cls
