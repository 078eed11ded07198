"""Several sequences in a row, which `scan(..., reset=...)` keeps apart."""

import bisect
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Shaped

from jaxrnn import checks
from jaxrnn.ragged import arguments, lists
from jaxrnn.ragged.frames import accumulate, collect, locate, pick
from jaxrnn.ragged.pooling import Pooling, end_frames


class Packing(NamedTuple):
    """Where each sequence lies in a `[rows, time, ...]` batch. It is a pytree, so `jit` takes it.

    Attributes:
        reset: `[rows, time]`, true where a sequence begins. Pass it to `scan`.
        seq_lengths: `[rows]`, the steps in use in each row. Pass it to `scan` too.
        starts: For each sequence, `row * time + step` of its first frame.
        lengths: Each sequence's length.
    """

    reset: Any
    seq_lengths: Any
    starts: Any
    lengths: Any

    @classmethod
    def plan(
        cls, lengths: ArrayLike, time: int | None = None, rows: int | None = None
    ) -> "Packing":
        """Plans a packing on the host: longest first, each into the fullest row with room for it.

        Args:
            lengths: Each sequence's length. An empty sequence takes no room.
            time: The steps in a row; by default the longest length.
            rows: The number of rows; by default as many as the plan needs.
        """
        given = lists.on_host("lengths", lengths)
        lengths = np.asarray(arguments.as_vector("lengths", given, 0, arguments.INT32_MAX))
        time = arguments.as_size("time", time, int(lengths.max(initial=0)))
        row_of, step_of, filled = _best_fit(lengths, time)
        rows = arguments.as_size("rows", rows, len(filled))
        arguments.total(np.array([rows * time]))
        reset = np.zeros((rows, time), bool)
        reset[row_of[lengths > 0], step_of[lengths > 0]] = True
        seq_lengths = np.array(filled + [0] * (rows - len(filled)), np.int32)
        return cls(reset, seq_lengths, row_of * time + step_of, lengths)

    def pack(self, values: Shaped[ArrayLike, "frames ..."]) -> Shaped[Array, "rows time ..."]:
        """Moves frames that lie end to end, in the order of `lengths`, to their places."""
        values = arguments.as_values("values", values)
        needed = arguments.total(checks.readable(self.lengths))
        if needed is not None and len(values) < needed:
            raise ValueError(f"`values` must hold the plan's {needed} frames, got {len(values)}.")
        return _pack(self, values)

    def unpack(
        self, packed: Shaped[ArrayLike, "rows time ..."], size: int | None = None
    ) -> tuple[Shaped[Array, "size ..."], Array]:
        """`(values, offsets)`, in the order of `lengths`. `size` is as for `from_padded`."""
        needed = arguments.total(checks.readable(self.lengths))
        size = arguments.as_size("size", size, needed, self.reset.size)
        return _unpack(self, self._as_packed(packed), size)

    def last(self, packed: Shaped[ArrayLike, "rows time ..."]) -> Shaped[Array, "sequences ..."]:
        """Each sequence's last frame, such as its final output. An empty one gives zeros."""
        return _end_frames(self, self._as_packed(packed), "last")

    def first(self, packed: Shaped[ArrayLike, "rows time ..."]) -> Shaped[Array, "sequences ..."]:
        """Each sequence's first frame, which is the final output of a layer that reads backward."""
        return _end_frames(self, self._as_packed(packed), "first")

    def _as_packed(self, value: Any) -> Array:
        packed = arguments.as_values("packed", value, ("rows", "time"))
        if packed.shape[:2] != self.reset.shape:
            raise ValueError(
                f"`packed` must begin with this packing's (rows, time) = {self.reset.shape}, got "
                f"shape {packed.shape}."
            )
        return packed


def pack(
    sequences: Iterable[ArrayLike], time: int | None = None, rows: int | None = None
) -> tuple[np.ndarray, Packing]:
    """Packs a list of arrays on the host. `time` and `rows` are as for `Packing.plan`.

    Examples:
        >>> packed, packing = pack([[1], [2, 3, 4], [5, 6]])
        >>> packed.tolist(), packing.reset.tolist()
        ([[2, 3, 4], [5, 6, 1]], [[True, False, False], [True, False, True]])
        >>> packing.last(packed).tolist()
        [1, 4, 6]
    """
    arrays = lists.as_sequences(sequences)
    packing, frame = Packing.plan(lists.lengths_of(arrays), time, rows), arrays[0].shape[1:]
    frames = np.zeros((packing.reset.size, *frame), arrays[0].dtype)
    for start, array in zip(packing.starts.tolist(), arrays, strict=True):
        frames[start : start + len(array)] = array
    return frames.reshape(*packing.reset.shape, *frame), packing


def _best_fit(lengths: np.ndarray, time: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Returns each sequence's row and first step, and how full each row is."""
    row_of, step_of = np.zeros((2, len(lengths)), np.int32)
    filled: list[int] = []
    rows_with: dict[int, list[int]] = {}  # By the room that they have left.
    rooms: list[int] = []  # Its keys in order. There are at most `time`, however many rows.
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            row = len(filled)
            filled.append(0)
        else:
            row = rows_with[rooms[at]].pop()
            if not rows_with[rooms[at]]:
                del rows_with[rooms.pop(at)]
        row_of[index], step_of[index] = row, filled[row]
        filled[row] += length
        if (room := time - filled[row]) not in rows_with:
            bisect.insort(rooms, room)
        rows_with.setdefault(room, []).append(row)
    return row_of, step_of, filled


@jax.jit
def _pack(packing: Packing, values: Array) -> Array:
    sequence, step, used = locate(accumulate(packing.lengths), len(values))
    slots = packing.reset.size
    slot = jnp.where(used, pick(packing.starts, sequence, used) + step, slots)
    frames = jnp.arange(len(values), dtype=jnp.int32)
    source = jnp.full(slots, -1, jnp.int32).at[slot].set(frames, mode="drop")
    return pick(values, source, source >= 0).reshape(*packing.reset.shape, *values.shape[1:])


@functools.partial(jax.jit, static_argnames="size")
def _unpack(packing: Packing, packed: Array, size: int) -> tuple[Array, Array]:
    return collect(jax.lax.collapse(packed, 0, 2), packing.starts, packing.lengths, size)


@functools.partial(jax.jit, static_argnames="how")
def _end_frames(packing: Packing, packed: Array, how: Pooling) -> Array:
    return end_frames(jax.lax.collapse(packed, 0, 2), packing.starts, packing.lengths, how)
