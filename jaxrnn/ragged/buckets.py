"""Length buckets. `jit` compiles for each shape, so batches should come in few shapes."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrnn import checks
from jaxrnn.ragged import arguments, lists

_SHORTEST = 8


class Batch(NamedTuple):
    """A padded batch of sequences from one bucket.

    Attributes:
        inputs: `[batch_size, time, ...]`, padded with zeros.
        seq_lengths: Each row's length.
        indices: Each row's place in the list of sequences, to read its label or to store its
            result: `labels[batch.indices]` and `results[batch.indices] = h` are both right.
        real: False for the rows that only fill the batch up. Each repeats a real row of this batch,
            with its length and its index. Leave them out of any sum over rows, as in
            `jnp.mean(losses, where=batch.real)`.
    """

    inputs: np.ndarray
    seq_lengths: np.ndarray
    indices: np.ndarray
    real: np.ndarray


def bucket_length(length: int, boundaries: Sequence[int] | None = None) -> int:
    """The number of steps to pad to: the smallest boundary that holds `length`.

    The default boundaries are 8, 12, 16, 24, 32, 48 and so on. That is two shapes for each doubling
    of the length, and beyond 8 steps less than a third of a row is padding.

    Examples:
        >>> [bucket_length(length) for length in (1, 9, 100, 1000)]
        [8, 12, 128, 1024]
    """
    length = checks.int_at_least(0, "length", length)
    steps = _as_boundaries(boundaries, length)
    return steps[bisect.bisect_left(steps, length)]


def bucketed_batches(
    sequences: Iterable[ArrayLike],
    batch_size: int,
    *,
    boundaries: Sequence[int] | None = None,
    seed: int | np.random.Generator | None = None,
) -> Iterator[Batch]:
    """One pass over the sequences, in batches of similar lengths with one shape for each bucket.

    Args:
        sequences: Arrays `[length, ...]`. Each is in exactly one batch.
        batch_size: The rows in every batch. A bucket's last batch repeats its rows to fill up.
        boundaries: As for `bucket_length`.
        seed: Shuffles the sequences and the batches. By default short buckets come first, and
            sequences keep their order within a bucket.

    Examples:
        >>> batches = bucketed_batches([[1], [2] * 9, [3, 3]], 2)
        >>> [(batch.indices.tolist(), batch.real.tolist()) for batch in batches]
        [([0, 2], [True, True]), ([1, 1], [True, False])]
    """
    arrays, size = lists.as_sequences(sequences), checks.positive_int("batch_size", batch_size)
    lengths = np.fromiter(map(len, arrays), np.int32, len(arrays))
    steps = _as_boundaries(boundaries, int(lengths.max()))
    buckets = np.searchsorted(steps, lengths)
    rng = None if seed is None else checks.as_generator(seed)

    plans: list[tuple[int, np.ndarray]] = []
    for bucket in np.unique(buckets):
        members = np.flatnonzero(buckets == bucket).astype(np.int32)
        members = members if rng is None else rng.permutation(members)
        plans += [(steps[bucket], members[i : i + size]) for i in range(0, len(members), size)]
    if rng is not None:
        plans = [plans[index] for index in rng.permutation(len(plans))]

    def batch(time: int, members: np.ndarray) -> Batch:
        # NumPy has no index that a write skips, and JAX writes to a repeated one in any order. So a
        # filler row must give the same result as the row whose index it has.
        indices = np.resize(members, size)
        inputs = lists.pad_rows([arrays[i] for i in indices], time)
        return Batch(inputs, lengths[indices], indices, np.arange(size) < len(members))

    return (batch(*plan) for plan in plans)  # Not a generator function, so errors come at the call.


def _as_boundaries(boundaries: Sequence[int] | None, longest: int) -> list[int]:
    if boundaries is None:
        doublings = range((longest // _SHORTEST).bit_length() + 1)
        return [first << n for n in doublings for first in (_SHORTEST, 3 * _SHORTEST // 2)]
    steps = sorted(arguments.as_vector("boundaries", boundaries, 1, arguments.INT32_MAX).tolist())
    if not steps or steps[-1] < longest:
        raise ValueError(f"`boundaries` must reach the longest length, {longest}, got {steps}.")
    return steps
