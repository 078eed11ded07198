"""PaddlePaddle's `sequence_scatter`, and its transpose: each sequence of ids indexes one row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Integer, Shaped

from jaxrnn import checks
from jaxrnn.checks import Numbers
from jaxrnn.engines import sharding
from jaxrnn.ragged import arguments, sums
from jaxrnn.ragged.frames import locate


def sequence_scatter(
    x: Shaped[ArrayLike, "rows ..."],
    ids: Integer[ArrayLike, " frames"],
    updates: Shaped[ArrayLike, " frames"],
    offsets: Integer[ArrayLike, " sequences+1"],
) -> Shaped[Array, "rows ..."]:
    """`out[s, ids[k]] += updates[k]` for each `k` in sequence `s`, as in PaddlePaddle.

    Duplicates accumulate, floats in at least 32 bits. Sequences may be empty, and fewer than the
    rows.

    Args:
        x: What is added to. The result has its shape and dtype.
        ids: Positions in a row, with all its axes flattened; `[K]` or `[K, 1]`. One that is out of
            range is an error if it can be read, and is dropped if it is traced.
        updates: The amounts, `[K]` or `[K, 1]`.
        offsets: Where each sequence of ids begins, and then `K`. They may be traced.

    Examples:
        >>> sequence_scatter(jnp.zeros((2, 3), int), [2, 0, 0], [5, 1, 1], [0, 1, 3]).tolist()
        [[0, 0, 5], [2, 0, 0]]
    """
    x, ids, offsets = _as_operands(x, ids, offsets)
    updates = _as_column("updates", checks.as_array("updates", updates))
    if len(updates) != len(ids):
        raise ValueError(
            f"`updates` must have one entry for each of the {len(ids)} `ids`, got {len(updates)}."
        )
    if updates.size and not _can_add(updates, x.dtype):
        raise TypeError(
            f"`updates` of {updates.dtype} cannot be added to an `x` of {x.dtype} without loss. "
            "Give both one dtype."
        )
    return _sequence_scatter(x, ids, updates, offsets)


def sequence_gather(
    x: Shaped[ArrayLike, "rows ..."],
    ids: Integer[ArrayLike, " frames"],
    offsets: Integer[ArrayLike, " sequences+1"],
) -> Shaped[Array, " frames"]:
    """`out[k] = x[s, ids[k]]` for each `k` in sequence `s`. The result is shaped like `ids`.

    The arguments are those of `sequence_scatter`. A traced id that is out of range gives zero.

    Examples:
        >>> sequence_gather([[1, 2, 3], [4, 5, 6]], [2, 0, 0], [0, 1, 3]).tolist()
        [3, 4, 4]
    """
    ids = checks.as_integers("ids", ids)
    return _sequence_gather(*_as_operands(x, ids, offsets)).reshape(ids.shape)


def _as_operands(x: Any, ids: Any, offsets: Any) -> tuple[Array, Numbers, Numbers]:
    x = arguments.as_values("x", x, ("rows",))
    ids = _as_column("ids", checks.as_integers("ids", ids))
    ids = arguments.as_vector("ids", ids, 0, arguments.row_size(x) - 1, ", the end of a row of `x`")
    offsets = arguments.as_offsets(offsets, len(ids), "ids")
    if len(offsets) - 1 > len(x):
        raise ValueError(
            f"`offsets` must mark at most one sequence for each of the {len(x)} rows of `x`, got "
            f"{len(offsets) - 1}."
        )
    if (known := checks.readable(offsets)) is not None and known[-1] != len(ids):
        raise ValueError(
            f"`offsets` must end with the number of `ids`, {len(ids)}, got {known[-1]}."
        )
    return x, ids, offsets


def _as_column(name: str, array: Numbers) -> Numbers:
    if array.ndim == 1:
        return array
    if array.shape[1:] != (1,):
        raise ValueError(f"`{name}` must be [K] or [K, 1], got shape {array.shape}.")
    known = checks.readable(array)  # Under `jit`, JAX's `reshape` would make it unreadable.
    return (array if known is None else known).reshape(len(array))


def _can_add(updates: Numbers, dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.issubdtype(dtype, jnp.complexfloating) or not jnp.iscomplexobj(updates)
    if not jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(updates.dtype, jnp.inexact):
        return False
    limits = jnp.iinfo(dtype)
    return updates.dtype == dtype or checks.first_outside(updates, limits.min, limits.max) is None


def _places(x: Array, ids: Array, offsets: Array) -> sums.Places:
    """The row and the column of each id. Where there is none, the row is beyond the last."""
    sequence, _, used = locate(offsets, len(ids))
    valid = used & (ids >= 0) & (ids < arguments.row_size(x))
    return jnp.where(valid, sequence, len(x)), ids


def _as_matrix(x: Array) -> Array:
    return x.reshape(len(x), arguments.row_size(x))


def _gather(x: Array, places: sums.Places) -> Array:
    return sums.read_at(_as_matrix(x), places, most=len(places[0]))


@jax.custom_vjp
def _scatter(x: Array, updates: Array, places: sums.Places) -> Array:
    return sums.add_at(_as_matrix(x), places, updates).reshape(x.shape)


def _scatter_forward(x: Array, updates: Array, places: sums.Places) -> tuple[Array, Any]:
    return _scatter(x, updates, places), places


def _scatter_backward(places: sums.Places, d_out: Array) -> tuple[Array, Array, None]:
    return d_out, _gather(d_out, places), None


_scatter.defvjp(_scatter_forward, _scatter_backward)


@jax.jit
def _sequence_scatter(x: Array, ids: Array, updates: Array, offsets: Array) -> Array:
    return _scatter(*sharding.vary_together((x, updates.astype(x.dtype), _places(x, ids, offsets))))


@jax.jit
def _sequence_gather(x: Array, ids: Array, offsets: Array) -> Array:
    return _gather(x, _places(x, ids, offsets))
