"""Settles, for each step, whether the carry that it is handed has been replaced.

Resets and drops happen at the *boundaries* between steps: `0` before the first, and `time` after
the last. Engines run only the live steps, so each must learn what happened since the one before.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.cells import Carry
from jaxrnn.engines.common import where


class Flags(NamedTuple):
    """Booleans with the axes of the inputs' steps and rows.

    Attributes:
        live: The steps to run.
        reset: The steps `t` for which the carry is reset between `t - 1` and `t`, or `None`.
    """

    live: Array
    reset: Array | None


class Restart(NamedTuple):
    """Whether the carry is to be the start, and whether zeros. Never both, and `None` for no."""

    reset: Array | None
    dropped: Array | None

    def apply(self, carry: Carry, start: Carry) -> Carry:
        if self.dropped is not None:
            carry = where(self.dropped, jax.tree.map(jnp.zeros_like, carry), carry)
        if self.reset is not None:
            carry = where(self.reset, jax.tree.map(_spread, start, carry), carry)
        return carry


def restarts(
    flags: Flags, axis: int, *, reverse: bool, holes: bool, drop_states: bool
) -> tuple[Restart, Restart]:
    """Those before each step, and that after the last one read.

    Args:
        holes: Whether a reset can fall among steps that are not live.
    """
    steps = flags.live.shape[axis]

    def at_boundaries(flag: Array, after: bool) -> Array:
        margin = (1, 0, 0) if after else (0, 1, 0)
        return lax.pad(flag, False, [margin if a == axis else (0, 0, 0) for a in range(flag.ndim)])

    reset = None if flags.reset is None else at_boundaries(flags.reset, after=False)
    skipped, dropped = at_boundaries(~flags.live, after=not reverse), None
    if drop_states:
        dropped = skipped if reset is None else skipped & ~reset
    elif holes and reset is not None:
        # Events are numbered as they are read, resets with odd numbers and live steps with even.
        number = lax.broadcasted_iota(jnp.int32, reset.shape, axis)
        number = 2 * (steps - number if reverse else number)
        events = jnp.where(reset, number + 1, jnp.where(skipped, 0, number))
        reset = lax.cummax(events, axis, reverse) % 2 == 1

    def part(cut: Any) -> Restart:
        return jax.tree.map(cut, Restart(reset, dropped))

    return (
        part(lambda flag: lax.slice_in_dim(flag, int(reverse), steps + int(reverse), axis=axis)),
        part(lambda flag: lax.index_in_dim(flag, 0 if reverse else -1, axis, keepdims=False)),
    )


def _spread(start: Array, carry: Array) -> Array:
    return lax.broadcast(start, carry.shape[: carry.ndim - start.ndim])
