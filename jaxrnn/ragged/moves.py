"""Moves whole frames on the device: into padding and out, into another order, and end for end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Integer, Shaped

from jaxrnn import checks
from jaxrnn.ragged import arguments, sums
from jaxrnn.ragged.frames import collect, flatten_rows, lay_out, locate, pick, settle, where_rows


def to_padded(
    values: Shaped[ArrayLike, "frames ..."],
    offsets: Integer[ArrayLike, " sequences+1"],
    time: int | None = None,
    *,
    fill: ArrayLike = 0,
) -> tuple[Shaped[Array, "sequences time ..."], Integer[Array, " sequences"]]:
    """Returns a padded batch and its lengths, for `scan(..., seq_lengths=lengths)`.

    Args:
        values: The frames.
        offsets: Where the sequences lie.
        time: The number of steps; by default the longest length, if that can be read. A longer
            sequence is an error if it can be read, and is cut short if it is traced.
        fill: The number to pad with.

    Examples:
        >>> padded, lengths = to_padded([1, 2, 3], [0, 1, 1, 3])
        >>> padded.tolist(), lengths.tolist()
        ([[1, 0], [0, 0], [2, 3]], [1, 0, 2])
    """
    values, offsets = arguments.as_ragged(values, offsets)
    known = checks.readable(offsets)
    longest = None if known is None else int(np.diff(known).max(initial=0))
    time = arguments.as_size("time", time, longest)
    return _to_padded(values, offsets, arguments.as_fill(fill, values.dtype), time)


def from_padded(
    padded: Shaped[ArrayLike, "sequences time ..."],
    lengths: Integer[ArrayLike, " sequences"],
    size: int | None = None,
) -> tuple[Shaped[Array, "size ..."], Integer[Array, " sequences+1"]]:
    """Returns `(values, offsets)`: the inverse of `to_padded`.

    Args:
        padded: A padded batch, such as the outputs of `scan`.
        lengths: Each row's length.
        size: The length of `values`. By default it is the sum of the lengths if they can be read,
            and `sequences * time` if they are traced. Traced lengths that need more are cut short.
    """
    padded, lengths = arguments.as_padded(padded, lengths)
    needed, most = arguments.total(checks.readable(lengths)), len(padded) * padded.shape[1]
    return _from_padded(padded, lengths, arguments.as_size("size", size, needed, most))


def take(
    values: Shaped[ArrayLike, "frames ..."],
    offsets: Integer[ArrayLike, " sequences+1"],
    indices: Integer[ArrayLike, " chosen"],
    size: int | None = None,
) -> tuple[Shaped[Array, "size ..."], Integer[Array, " chosen+1"]]:
    """Gathers whole sequences by number, and returns their `(values, offsets)`.

    Args:
        values: The frames.
        offsets: Where the sequences lie.
        indices: The sequences to take, which may repeat. A traced one that is out of range gives an
            empty sequence.
        size: The length of the new `values`; by default what they need, if that can be read.
            Traced sequences that need more are cut short.

    Examples:
        >>> [part.tolist() for part in take([1, 2, 3], [0, 1, 3], [1, 0, 1])]
        [[2, 3, 1, 2, 3], [0, 2, 3, 5]]
    """
    values, offsets = arguments.as_ragged(values, offsets)
    indices = arguments.as_vector("indices", indices, 0, len(offsets) - 2, ", the last sequence")
    known, chosen = checks.readable(offsets), checks.readable(indices)
    lengths = None if known is None or chosen is None else np.diff(known)[chosen]
    size = arguments.as_size("size", size, arguments.total(lengths))
    return _take(values, offsets, indices, size)


def reverse(
    values: Shaped[ArrayLike, "frames ..."], offsets: Integer[ArrayLike, " sequences+1"]
) -> Shaped[Array, "frames ..."]:
    """Turns each sequence end for end.

    Examples:
        >>> reverse([1, 2, 3, 4, 5], [0, 2, 5]).tolist()
        [2, 1, 5, 4, 3]
    """
    return _reverse(*arguments.as_ragged(values, offsets))


def reverse_padded(
    padded: Shaped[ArrayLike, "sequences time ..."], lengths: Integer[ArrayLike, " sequences"]
) -> Shaped[Array, "sequences time ..."]:
    """As `reverse`, for a padded batch. The padding stays at the end, and comes back as zeros."""
    return _reverse_padded(*arguments.as_padded(padded, lengths))


@functools.partial(jax.jit, static_argnames="time")
def _to_padded(values: Array, offsets: Array, fill: Array, time: int) -> tuple[Array, Array]:
    offsets = settle(offsets, len(values))
    lengths, steps = jnp.minimum(jnp.diff(offsets), time), jnp.arange(time, dtype=jnp.int32)[None]
    inside = steps < lengths[:, None]
    if not len(values):
        return jnp.full((*inside.shape, *values.shape[1:]), fill), lengths
    frames = values.at[offsets[:-1, None] + steps].get(mode="clip", wrap_negative_indices=False)
    return where_rows(inside, frames, fill), lengths


@functools.partial(jax.jit, static_argnames="size")
def _from_padded(padded: Array, lengths: Array, size: int) -> tuple[Array, Array]:
    return collect(*flatten_rows(padded, lengths), size)


@functools.partial(jax.jit, static_argnames="size")
def _take(values: Array, offsets: Array, indices: Array, size: int) -> tuple[Array, Array]:
    offsets, valid = settle(offsets, len(values)), indices >= 0
    starts, lengths = (pick(part, indices, valid) for part in (offsets[:-1], jnp.diff(offsets)))
    index, used, offsets = lay_out(starts, lengths, size)
    places = (jnp.where(used, index, len(values)),)
    return sums.read_at(values, places, most=len(indices)), offsets


@jax.jit
def _reverse(values: Array, offsets: Array) -> Array:
    sequence, step, used = locate(offsets, len(values))
    return pick(values, pick(settle(offsets, len(values)), sequence + 1, used) - 1 - step, used)


@jax.jit
def _reverse_padded(padded: Array, lengths: Array) -> Array:
    values, starts, lengths = flatten_rows(padded, lengths)
    mirrored = lengths[:, None] - 1 - jnp.arange(padded.shape[1], dtype=jnp.int32)[None]
    return pick(values, starts[:, None] + mirrored, mirrored >= 0)
