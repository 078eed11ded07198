"""Combining values along axes. Kernels have sums and extremes of floats, and the rest is here."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.vocabulary import FOLDS

_OF_FLOATS = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}


def combined(how: str, left: Array, right: Array) -> Array:
    if left.dtype == bool:
        return left | right if how == "max" else left & right
    return getattr(lax, how)(left, right)


def reduction(one: Node, values: Array) -> Array:
    return _reduced(FOLDS[one.op], values, one.params["axes"])


def running(one: Node, values: Array) -> Array:
    """A cumulative fold. In each round, a value takes in as many more as it has already."""
    axis, reverse = one.params["axis"], one.params["reverse"]
    values = jnp.moveaxis(values, axis, 0)
    values = values.astype(np.float32) if values.dtype.itemsize == 2 else values
    for reach in (2**power for power in range((len(values) - 1).bit_length())):
        both = combined(FOLDS[one.op], values[reach:], values[:-reach])
        values = jnp.concatenate([both, values[-reach:]] if reverse else [values[:reach], both])
    return jnp.moveaxis(values, 0, axis).astype(one.dtype)


def position(how: str, one: Node, values: Array) -> Array:
    """The first place of the extreme value, or of a NaN."""
    (axis,) = one.params["axes"]
    extreme = jnp.expand_dims(_reduced(how, values, (axis,)), axis)
    found = (values == extreme) | (values != values)
    places = lax.broadcasted_iota(np.float32, values.shape, axis)
    return jnp.where(found, places, np.float32(np.inf)).min(axis).astype(one.dtype)


def _reduced(how: str, values: Array, axes: tuple[int, ...]) -> Array:
    if values.dtype == bool:
        return _reduced(how, values.astype(np.float32), axes) > 0
    if jnp.issubdtype(values.dtype, jnp.floating) and how in _OF_FLOATS:
        return _OF_FLOATS[how](values, axes)
    values = jnp.moveaxis(values, axes, range(len(axes)))
    values = values.reshape(-1, *values.shape[len(axes) :])
    while half := len(values) // 2:
        both = combined(how, values[:half], values[half : 2 * half])
        values = jnp.concatenate([both, values[2 * half :]])
    return values[0]
