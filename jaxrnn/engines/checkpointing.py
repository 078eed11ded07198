"""Trades time for memory: runs a sequence in pieces, whose residuals are computed again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim

from jaxrnn.cells import Carry
from jaxrnn.engines.common import Flags, Settings


def in_pieces(
    run: Callable[[Carry, Array, Flags], tuple[Carry, Array]],
    settings: Settings,
    carry: Carry,
    inputs: Array,
    flags: Flags,
) -> tuple[Carry, Array]:
    """`run(carry, inputs, flags)`, keeping one carry per `checkpoint_every` steps."""
    axis = settings.time_axis(inputs)
    time = inputs.shape[axis]
    if settings.checkpoint_every is None or time == 0:
        return run(carry, inputs, flags)
    steps = min_dim(settings.checkpoint_every, time)
    pieces = -(-time // steps)

    # The last piece is filled up with steps that are not live, and so do nothing.
    if flags.live is None and pieces * steps != time:
        flags = flags._replace(live=jnp.ones_like(inputs[..., 0], bool))

    def cut(sequence: Array) -> Array:
        margins = [(0, pieces * steps - time if a == axis else 0, 0) for a in range(sequence.ndim)]
        padded = lax.pad(sequence, jnp.zeros((), sequence.dtype), margins)
        shape = (*sequence.shape[:axis], pieces, steps, *sequence.shape[axis + 1 :])
        return jnp.moveaxis(padded.reshape(shape), axis, 0)

    def run_piece(carry: Carry, piece: tuple[Array, Flags]) -> tuple[Carry, Array]:
        return run(carry, *piece)

    carry, outputs = lax.scan(
        jax.checkpoint(run_piece, prevent_cse=False),
        carry,
        jax.tree.map(cut, (inputs, flags)),
        reverse=settings.reverse,
    )
    outputs = lax.collapse(jnp.moveaxis(outputs, 0, axis), axis, axis + 2)
    return carry, lax.slice_in_dim(outputs, 0, time, axis=axis)
