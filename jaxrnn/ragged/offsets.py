"""Three ways to say where sequences lie: lengths, offsets and segment ids."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Integer

from jaxrnn import checks
from jaxrnn.ragged import arguments
from jaxrnn.ragged.arguments import INT32_MAX
from jaxrnn.ragged.frames import accumulate, locate, settle


def offsets_from_lengths(
    lengths: Integer[ArrayLike, " sequences"],
) -> Integer[Array, " sequences+1"]:
    """Where each sequence begins, and then where the last one ends.

    Examples:
        >>> offsets_from_lengths([2, 0, 3]).tolist()
        [0, 2, 2, 5]
    """
    lengths = arguments.as_vector("lengths", lengths, 0, INT32_MAX)
    arguments.total(checks.readable(lengths))
    return accumulate(lengths)


def lengths_from_offsets(
    offsets: Integer[ArrayLike, " sequences+1"],
) -> Integer[Array, " sequences"]:
    """The inverse of `offsets_from_lengths`."""
    return _lengths(arguments.as_offsets(offsets))


def segment_ids_from_offsets(
    offsets: Integer[ArrayLike, " sequences+1"], size: int | None = None
) -> Integer[Array, " size"]:
    """The number of each frame's sequence.

    Args:
        offsets: Where the sequences lie.
        size: The number of frames; by default the last offset, if that can be read. Frames after
            the last sequence get the id `len(offsets) - 1`, which `jax.ops.segment_sum` drops.

    Examples:
        >>> segment_ids_from_offsets([0, 2, 2, 5]).tolist()
        [0, 0, 2, 2, 2]
    """
    offsets = arguments.as_offsets(offsets)
    known = checks.readable(offsets)
    size = arguments.as_size("size", size, None if known is None else int(known[-1]))
    return _segment_ids(offsets, size)


def offsets_from_segment_ids(
    segment_ids: Integer[ArrayLike, " frames"], num_sequences: int
) -> Integer[Array, " sequences+1"]:
    """The inverse of `segment_ids_from_offsets`. The ids must not fall."""
    count = checks.int_at_least(0, "num_sequences", num_sequences)
    ids = arguments.as_vector("segment_ids", segment_ids, 0, count, ", which marks spare room")
    if (known := checks.readable(ids)) is not None and (known[1:] < known[:-1]).any():
        raise ValueError(
            "`segment_ids` must not fall. Order them and the values by "
            "`jnp.argsort(segment_ids, stable=True)`."
        )
    return _count(ids, count)


@jax.jit
def _lengths(offsets: Array) -> Array:
    return jnp.diff(settle(offsets, INT32_MAX))


@functools.partial(jax.jit, static_argnums=1)
def _segment_ids(offsets: Array, size: int) -> Array:
    frames = locate(offsets, size)
    return jnp.where(frames.used, frames.sequence, len(offsets) - 1)


@functools.partial(jax.jit, static_argnums=1)
def _count(ids: Array, count: int) -> Array:
    return accumulate(jax.ops.segment_sum(jnp.ones_like(ids), ids, count))
