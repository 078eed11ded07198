"""Checks of plain arguments that several public functions share."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

Numbers = Array | np.ndarray
"""An array on a device or on the host."""


def positive_int(name: str, value: Any) -> int:
    """Returns a size of any integer type as an `int`."""
    return int_at_least(1, name, value)


def int_at_least(least: int, name: str, value: Any) -> int:
    """Returns a size of any integer type as an `int`."""
    _check_static(name, value)
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")
    return operator.index(value)


def finite_number(name: str, value: Any) -> float:
    """Returns a number of any real type as a `float`."""
    _check_static(name, value)
    if not hasattr(type(value), "__float__") or np.ndim(value):
        raise TypeError(f"`{name}` must be one number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, got {value}.")
    return float(value)


def dropout_rate(name: str, value: Any) -> float:
    """Returns a rate of dropout as a `float`."""
    if not 0 <= (rate := finite_number(name, value)) < 1:
        raise ValueError(f"`{name}` is the share of values to drop, in [0, 1), got {rate}.")
    return rate


def check_key(key: Any) -> None:
    """Catches a seed, or Flax's `Rngs`, in place of a key. JAX checks a key's shape and dtype."""
    if not hasattr(type(key), "dtype"):
        raise TypeError(
            f"`key` must be a JAX random key, got {type(key).__name__}. Make one with "
            "`jax.random.key(seed)`."
        )


def check_floating_dtype(name: str, dtype: Any) -> None:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`{name}` must be floating, got {jnp.dtype(dtype)}.")


def check_function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be a function such as `jnp.tanh`, got {value!r}.")


def as_numbers(name: str, value: Any, fix: str = "") -> Numbers:
    """Returns an array. One on the host stays there: JAX would narrow its 64-bit values."""
    if isinstance(value, Array):
        return value
    try:
        traced = not isinstance(value, np.ndarray) and any(
            isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)
        )
        array = jnp.asarray(value) if traced else np.asarray(value)
        if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number):
            return array
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"`{name}` must be a rectangular array of numbers, got {describe(value)}. {fix}".strip()
    )


def as_array(name: str, value: Any, fix: str = "") -> Array:
    """Returns a JAX array, unless that would wrap a 64-bit integer around to 32 bits."""
    array = as_numbers(name, value, fix)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and jnp.issubdtype(narrow, jnp.integer):
        limits = np.iinfo(narrow)
        if (stray := first_outside(array, limits.min, limits.max)) is not None:
            raise ValueError(
                f"`{name}` holds {stray}, which does not fit {narrow}. Turn on 64-bit types with "
                '`jax.config.update("jax_enable_x64", True)`.'
            )
    return array if isinstance(array, Array) else jnp.asarray(array)


def as_floats(name: str, value: Any) -> Array:
    """Returns a real, floating JAX array. Integers become float32."""
    array = as_numbers(name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"`{name}` must be real, got {array.dtype}.")
    return as_array(
        name, array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype("f4")
    )


def check_shape(name: str, array: Any, layout: str, expected: tuple[int, ...], fix: str) -> None:
    """Raises unless `array` is `None` or has the shape that `layout` describes in words."""
    if array is None or array.shape == expected:
        return
    if array.ndim == len(expected) == 2 and array.shape[0] == expected[1] != array.shape[1]:
        fix = f"This looks transposed: pass `{name}.T`."
    raise ValueError(f"`{name}` must have shape {layout} = {expected}, got {array.shape}. {fix}")


def as_integers(name: str, value: Any, fix_for_booleans: str = "") -> Numbers:
    """As `as_numbers`, for lengths, offsets and ids. Hand the result to `as_int32`."""
    array = as_numbers(name, value)
    if not array.size:
        return array.astype(np.int32)  # An empty list has no dtype of its own.
    if not jnp.issubdtype(array.dtype, jnp.integer):
        fix = (array.dtype == bool and fix_for_booleans) or "Use `.astype(int)`."
        raise TypeError(f"`{name}` must be integers, got {array.dtype}. {fix}")
    return array


def as_int32(integers: Numbers) -> Numbers:
    """Narrows without wrapping around, so a value that was out of range stays so."""
    if integers.dtype == np.int32:
        return integers
    if (known := readable(integers)) is not None:
        integers = known  # Under `jit`, an operation of JAX's would make it unreadable.
    ours, theirs = np.iinfo(np.int32), np.iinfo(integers.dtype)
    limits = np.array([max(ours.min, theirs.min), min(ours.max, theirs.max)], integers.dtype)
    return integers.clip(*limits).astype(np.int32)


def readable(array: Numbers) -> np.ndarray | None:
    """An array's values, unless it is traced or partly on another host."""
    if isinstance(array, Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


def first_outside(integers: Numbers, low: int, high: float) -> int | None:
    """The first value outside `[low, high]`, if there is one and it can be read."""
    values = readable(integers)
    if values is None or not values.size or low <= values.min() <= values.max() <= high:
        return None
    return int(values[(values < low) | (values > high)][0])


def describe(value: Any) -> str:
    """What a value is, for an error."""
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None)
        contents = f"({', '.join(fields)})" if fields else f" of {len(value)}"
        return f"a {type(value).__name__}{contents}"
    return "None" if value is None else f"a {type(value).__name__}"


def _check_static(name: str, value: Any) -> None:
    if isinstance(value, Tracer):
        raise TypeError(
            f"`{name}` must be known when the call is traced, but it is itself traced. Pass a "
            "Python number, or name it in `static_argnames`."
        )
