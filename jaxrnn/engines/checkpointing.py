"""Runs a sequence in pieces: to compute their residuals again, or to keep sums over them short."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim

from jaxrnn.engines.common import Settings
from jaxrnn.engines.sums import BLOCK

Run = Callable[[Any, Any, Array, bool], tuple[Any, Any]]
"""From a carry, frames, the live steps and whether any is not, to the carry and the outputs."""


def checkpointed(run: Run, settings: Settings) -> Run:
    """`run`, keeping one carry per `checkpoint_every` steps."""
    if settings.checkpoint_every is None:
        return run
    again = jax.checkpoint(run, prevent_cse=False, static_argnums=3)
    pieces = functools.partial(_in_pieces, again, settings, settings.checkpoint_every)
    return with_short_sums(pieces, settings, settings.checkpoint_every)


def with_short_sums(run: Run, settings: Settings, steps: int = 1) -> Run:
    """For a `run` whose weights' gradients are running sums, with a term for each of some steps.

    JAX starts the sum of each piece from zero, so long runs become loops of loops.
    """

    def nested(carry: Any, frames: Any, live: Array, masked: bool) -> tuple[Any, Any]:
        time, inner, size = live.shape[settings.time_axis(live.ndim - 1)], run, steps * BLOCK
        while not jax.export.is_symbolic_dim(time) and time > 8 * size:
            inner, size = functools.partial(_in_pieces, inner, settings, size), size * BLOCK
        return inner(carry, frames, live, masked)

    return nested


def _in_pieces(
    run: Run, settings: Settings, most: int, carry: Any, frames: Any, live: Array, masked: bool
) -> tuple[Any, Any]:
    axis = settings.time_axis(live.ndim - 1)
    if (time := live.shape[axis]) == 0:
        return run(carry, frames, live, masked)
    steps = min_dim(most, time)
    pieces = -(-time // steps)

    def cut(sequence: Array) -> Array:
        """The last piece is filled up with steps that are not live, and so do nothing."""
        margins = [(0, pieces * steps - time if a == axis else 0, 0) for a in range(sequence.ndim)]
        padded = lax.pad(sequence, jnp.zeros((), sequence.dtype), margins)
        shape = (*sequence.shape[:axis], pieces, steps, *sequence.shape[axis + 1 :])
        return jnp.moveaxis(padded.reshape(shape), axis, 0)

    def join(sequence: Array) -> Array:
        whole = lax.collapse(jnp.moveaxis(sequence, 0, axis), axis, axis + 2)
        return lax.slice_in_dim(whole, 0, time, axis=axis)

    def run_piece(carry: Any, piece: tuple[Any, Array]) -> tuple[Any, Any]:
        return run(carry, *piece, masked or pieces * steps != time)

    cuts = jax.tree.map(cut, (frames, live))
    carry, outputs = lax.scan(run_piece, carry, cuts, reverse=settings.reverse)
    return carry, jax.tree.map(join, outputs)
