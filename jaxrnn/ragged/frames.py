"""Finds and picks frames on the device. No traced value can lead outside an array from here."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Frames(NamedTuple):
    """For each frame: its sequence, its step in that, and whether it is in a sequence at all."""

    sequence: Array
    step: Array
    used: Array


def locate(offsets: Array, size: int) -> Frames:
    """Finds the sequences of `size` frames. Spare room has the sequence after the last."""
    offsets = settle(offsets, size)
    sequence = jnp.zeros(size, jnp.int32).at[offsets[1:]].add(1, mode="drop").cumsum()
    step = jnp.arange(size, dtype=jnp.int32) - offsets[sequence]
    return Frames(sequence, step, (sequence < len(offsets) - 1) & (step >= 0))


def settle(offsets: Array, size: int) -> Array:
    """Makes traced offsets lie inside the frames and never fall, so no frame has two sequences."""
    return lax.cummax(jnp.clip(offsets, 0, size))


@jax.jit
def accumulate(lengths: Array) -> Array:
    return jnp.cumulative_sum(jnp.maximum(lengths, 0), dtype=jnp.int32, include_initial=True)


def pick(values: Array, index: Array, valid: Array) -> Array:
    """`values[index]` where `valid`, and zeros elsewhere. What is not picked gets no gradient."""
    if not len(values):
        return jnp.zeros((*index.shape, *values.shape[1:]), values.dtype)
    return values.at[jnp.where(valid, index, len(values))].get(mode="fill", fill_value=0)


def flatten_rows(padded: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """A padded batch as frames, with the start and the clipped length of each row."""
    rows, time, *frame = padded.shape
    starts = time * jnp.arange(rows, dtype=jnp.int32)
    return padded.reshape(rows * time, *frame), starts, jnp.clip(lengths, 0, time)


def where_rows(flags: Array, values: Array, others: Any) -> Array:
    """`jnp.where`, for flags that lack the last axes of `values`."""
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, values.ndim)), values, others)


@functools.partial(jax.jit, static_argnames="size")
def collect(values: Array, starts: Array, lengths: Array, size: int) -> tuple[Array, Array]:
    """Lays the runs of frames that begin at `starts` end to end. Returns `(values, offsets)`."""
    index, used, offsets = lay_out(starts, lengths, size)
    return pick(values, index, used), offsets


def lay_out(starts: Array, lengths: Array, size: int) -> tuple[Array, Array, Array]:
    """For `collect`: where each frame comes from, whether it is used, and the offsets."""
    offsets = jnp.minimum(accumulate(lengths), size)
    sequence, step, used = locate(offsets, size)
    return pick(starts, sequence, used) + step, used, offsets
