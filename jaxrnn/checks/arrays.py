"""Checks of arrays, which may come as lists, from NumPy or from JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxrnn.checks.words import describe, is_key

Numbers = Array | np.ndarray
"""An array on a device or on the host."""

_FROM_MASK = "Turn a mask into lengths with `.sum(-1)`, or into indices with `np.flatnonzero`."


def as_numbers(name: str, value: Any, fix: str = "") -> Numbers:
    """Returns an array. One on the host stays there: JAX would narrow its 64-bit values."""
    if isinstance(value, Array) and not is_key(value):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(
            f"`{name}` is a masked array, and its mask would be ignored. Pass `{name}.filled(0)`, "
            "and say which steps count with lengths or a `mask`."
        )
    try:
        traced = not isinstance(value, np.ndarray) and any(
            isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)
        )
        array = jnp.asarray(value) if traced else np.asarray(value)
        if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number):
            return array
    except (TypeError, ValueError, RuntimeError) as error:
        if hasattr(value, "shape") and not is_key(value):  # Such as a tensor that needs gradients.
            raise ValueError(f"`{name}` cannot be read as a NumPy array: {error}") from None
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


def as_integers(name: str, value: Any, fix_for_booleans: str = _FROM_MASK) -> Numbers:
    """As `as_numbers`, for lengths, offsets and ids. Hand the result to `as_int32`."""
    array = as_numbers(name, value)
    if not array.size:
        return array.astype(np.int32)  # An empty list has no dtype of its own.
    if not jnp.issubdtype(array.dtype, jnp.integer):
        fix = fix_for_booleans if array.dtype == bool else "Use `.astype(int)`."
        raise TypeError(f"`{name}` must be integers, got {array.dtype}. {fix}")
    return array


def as_int32(integers: Numbers) -> Numbers:
    """Narrows without wrapping around, so a value that was out of range stays so."""
    if integers.dtype == np.int32:
        return integers
    if (known := readable(integers)) is not None:
        integers = known  # Under `jit`, an operation of JAX's would make it unreadable.
    ours, theirs = np.iinfo(np.int32), np.iinfo(integers.dtype)
    low, high = np.array([max(ours.min, theirs.min), min(ours.max, theirs.max)], integers.dtype)
    return integers.clip(low, high).astype(np.int32)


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
