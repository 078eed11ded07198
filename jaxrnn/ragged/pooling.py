"""Reduces each sequence to one frame."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Integer, Shaped

from jaxrnn import checks
from jaxrnn.ragged import arguments, sums
from jaxrnn.ragged.frames import flatten_rows, locate, pick, settle, where_rows

Pooling = Literal["sum", "mean", "max", "first", "last"]


def pool(
    values: Shaped[ArrayLike, "frames ..."],
    offsets: Integer[ArrayLike, " sequences+1"],
    how: Pooling,
) -> Shaped[Array, "sequences ..."]:
    """The sum, mean, max, first or last frame of each sequence. An empty sequence gives zeros.

    Sums run in at least 32 bits. Floats keep their dtype, and a mean of integers is floating.
    Frames that tie for the maximum share its gradient equally.

    Examples:
        >>> pool([1.0, 2.0, -3.0], [0, 2, 2, 3], "max").tolist()
        [2.0, 0.0, -3.0]
    """
    values, offsets = arguments.as_ragged(values, offsets)
    return _pool(values, offsets, _as_pooling(how, values))


def pool_padded(
    padded: Shaped[ArrayLike, "sequences time ..."],
    lengths: Integer[ArrayLike, " sequences"],
    how: Pooling,
) -> Shaped[Array, "sequences ..."]:
    """As `pool`, for a padded batch such as the outputs of `scan`."""
    padded, lengths = arguments.as_padded(padded, lengths)
    return _pool_padded(padded, lengths, _as_pooling(how, padded))


def end_frames(values: Array, starts: Array, lengths: Array, how: Pooling) -> Array:
    """The first or the last frame of each run of frames."""
    return pick(values, starts if how == "first" else starts + lengths - 1, lengths > 0)


def _as_pooling(how: Any, values: Array) -> Pooling:
    how = checks.one_of(Pooling, "how", how)
    if how == "max" and jnp.iscomplexobj(values):
        raise TypeError(f'`how="max"` needs real frames, got {values.dtype}.')
    return how


@functools.partial(jax.jit, static_argnames="how")
def _pool(values: Array, offsets: Array, how: Pooling) -> Array:
    offsets = settle(offsets, len(values))
    lengths = jnp.diff(offsets)
    if how in ("first", "last"):
        return end_frames(values, offsets[:-1], lengths, how)
    reduce = _max_sequences if how == "max" else sums.sum_sequences
    return _reduce(lambda wide: reduce(wide, offsets), values, lengths, how)


@jax.custom_jvp
def _max_sequences(values: Array, offsets: Array) -> Array:
    (sequence, _, used), count = locate(offsets, len(values)), len(offsets) - 1
    return jax.ops.segment_max(values, jnp.where(used, sequence, count), count)


@_max_sequences.defjvp
def _max_sequences_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX's own rule would count the ties, and add their tangents, in one running sum."""
    (values, offsets), highest = primals, _max_sequences(*primals)
    sequence, _, used = locate(offsets, len(values))
    tied = values == pick(highest, sequence, used)
    ties = jnp.maximum(sums.sum_sequences(tied.astype(jnp.int32), offsets), 1)
    shared = sums.sum_sequences(jnp.where(tied, tangents[0], 0), offsets)
    return highest, shared / ties.astype(shared.dtype)


@functools.partial(jax.jit, static_argnames="how")
def _pool_padded(padded: Array, lengths: Array, how: Pooling) -> Array:
    values, starts, lengths = flatten_rows(padded, lengths)
    if how in ("first", "last"):
        return end_frames(values, starts, lengths, how)
    inside = jnp.arange(padded.shape[1], dtype=jnp.int32)[None] < lengths[:, None]

    def reduce(wide: Array) -> Array:
        if how != "max":
            return where_rows(inside, wide, 0).sum(1, dtype=wide.dtype)
        floating = jnp.issubdtype(wide.dtype, jnp.floating)
        least = wide.dtype.type(-jnp.inf if floating else jnp.iinfo(wide.dtype).min)
        frames = where_rows(inside, wide, least)
        # On a CPU, `max` can drop a NaN.
        return jnp.where(
            jnp.isnan(frames).any(1), jnp.nan if floating else 0, frames.max(1, initial=least)
        )

    return _reduce(reduce, padded, lengths, how)


def _reduce(reduce: Callable[[Array], Array], values: Array, lengths: Array, how: Pooling) -> Array:
    """Runs a sum or a maximum in a wide dtype, and finishes it."""
    floating = jnp.issubdtype(values.dtype, jnp.inexact)
    narrow = values.dtype.itemsize < 4
    if floating or how == "mean":
        pooled = reduce(values.astype(jnp.promote_types(values.dtype, jnp.float32)))
    else:
        pooled = reduce(values.astype(jnp.int32) if narrow else values)
    if how == "mean":
        counts = jnp.maximum(lengths, 1).astype(pooled.dtype)
        pooled /= jnp.expand_dims(counts, range(1, pooled.ndim))
    pooled = where_rows(lengths > 0, pooled, 0)
    return pooled.astype(values.dtype) if floating or how == "max" else pooled
