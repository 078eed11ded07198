"""Between lists of arrays and the other forms. This is NumPy on the host, so it never compiles."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from jax.core import Tracer
from numpy.typing import ArrayLike

from jaxrnn import checks
from jaxrnn.ragged import arguments


def from_list(sequences: Iterable[ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(values, offsets)`.

    Examples:
        >>> [part.tolist() for part in from_list([[1, 2], [], [3]])]
        [[1, 2, 3], [0, 2, 2, 3]]
    """
    arrays = as_sequences(sequences)
    return np.concatenate(arrays), np.cumsum([0, *lengths_of(arrays)], dtype=np.int32)


def to_list(values: ArrayLike, offsets: ArrayLike) -> list[np.ndarray]:
    """The inverse of `from_list`."""
    values = on_host("values", values)
    arguments.check_axes("values", values, ("frames",))
    offsets = arguments.as_offsets(on_host("offsets", offsets), len(values))
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def pad(
    sequences: Iterable[ArrayLike], time: int | None = None, *, fill: ArrayLike = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a padded batch and its lengths, for `scan(..., seq_lengths=lengths)`.

    Args:
        sequences: Arrays `[length, ...]` whose frames have one shape.
        time: The number of steps; by default the longest length. See `bucket_length`.
        fill: The number to pad with.

    Examples:
        >>> [part.tolist() for part in pad([[1, 2], [], [3]])]
        [[[1, 2], [0, 0], [3, 0]], [2, 0, 1]]
    """
    arrays = as_sequences(sequences)
    lengths = lengths_of(arrays)
    return pad_rows(arrays, arguments.as_size("time", time, int(lengths.max())), fill), lengths


def unpad(padded: ArrayLike, lengths: ArrayLike) -> list[np.ndarray]:
    """The inverse of `pad`."""
    padded = on_host("padded", padded)
    arguments.check_axes("padded", padded, ("sequences", "time"))
    lengths = arguments.as_row_lengths(on_host("lengths", lengths), padded.shape)
    return [row[:length] for row, length in zip(padded, lengths.tolist(), strict=True)]


def pad_rows(arrays: list[np.ndarray], time: int, fill: Any = 0) -> np.ndarray:
    """Pads arrays that `as_sequences` gave."""
    dtype, frame = arrays[0].dtype, arrays[0].shape[1:]
    padded = np.full((len(arrays), time, *frame), arguments.as_fill(fill, dtype), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded


def as_sequences(sequences: Iterable[ArrayLike]) -> list[np.ndarray]:
    """Gives every sequence one dtype and one shape of frame. An empty one has no say in either."""
    if not isinstance(sequences, Iterable):
        raise TypeError(f"`sequences` must be a list of arrays, got {checks.describe(sequences)}.")
    arrays = [
        sequence if type(sequence) is np.ndarray else on_host(f"sequences[{index}]", sequence)
        for index, sequence in enumerate(sequences)
    ]
    if not arrays:
        raise ValueError("`sequences` must hold at least one sequence, got none.")
    deciding = [a for a in arrays if a.ndim == 0 or len(a)] or [max(arrays, key=np.ndim)]
    frame, dtype = deciding[0].shape[1:], np.result_type(*{array.dtype for array in deciding})
    for index, array in enumerate(arrays):
        if not array.ndim:
            raise ValueError(
                f"`sequences[{index}]` must be [length, ...], got one number. Put a single "
                "sequence in a list."
            )
        if len(array) and array.shape[1:] != frame:
            raise ValueError(
                f"`sequences[{index}]` must be [length, ...] with frames of shape {frame} like the "
                f"first, got shape {array.shape}. Time is each sequence's first axis."
            )
    checks.as_numbers("sequences", np.empty(0, dtype))  # Refuses strings and objects.
    empty = np.empty((0, *frame), dtype)
    return [array.astype(dtype, copy=False) if len(array) else empty for array in arrays]


def lengths_of(arrays: list[np.ndarray]) -> np.ndarray:
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    arguments.total(lengths)
    return lengths.astype(np.int32)


def on_host(name: str, value: Any) -> np.ndarray:
    array = checks.as_numbers(name, value)
    if isinstance(array, Tracer):
        raise TypeError(
            f"`{name}` is traced, and this function works on the host. Call it outside `jit` and "
            "`grad`; inside, use `to_padded`, `from_padded` or a `Packing`'s methods."
        )
    return np.asarray(array)
