"""Runs the two directions of a layer as an ensemble of two, so that each can have a core.

One row gives a kernel nothing else to split, unless its cell is large. The backward cell reads a
flipped copy of the sequence.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Cell, FunctionCell
from jaxrnn.layers import Bidirectional
from jaxrnn.resets import Flags
from jaxrnn.running import Call, Ran

# Otherwise stacking the two cells' weights takes longer than it saves. And a team of cores shares
# a large cell's row anyway.
FEWEST_STEPS, MOST_WEIGHTS = 64, 150_000


def can_pair(layer: Bidirectional, carry: Any, flags: Flags, key: Array | None, call: Call) -> bool:
    """Noise and resets would not be the same on a flipped sequence."""
    steps = flags.live.shape[call.settings.time_axis(flags.live.ndim - 1)]
    one_long_row = isinstance(steps, int) and math.prod(flags.live.shape) == steps >= FEWEST_STEPS
    on_kernel = call.settings.implementation in ("auto", "kernel")
    cells = isinstance(layer.forward, Cell | FunctionCell) and _alike(layer.forward, layer.backward)
    plain = key is None and flags.reset is None and (carry is None or _alike(*carry))
    small = sum(weight.size for weight in jax.tree.leaves(layer.forward)) <= MOST_WEIGHTS
    return one_long_row and on_kernel and cells and small and plain


def run_pair(
    run: Callable[[Any, Any, Any, Flags], Ran],
    layer: Bidirectional,
    carry: Any,
    inputs: Any,
    flags: Flags,
    time_axis: int,
) -> tuple[Ran, Ran]:
    """`run(cell, carry, inputs, flags)` in each direction."""

    def flipped(sequences: Any) -> Any:
        return jax.tree.map(lambda sequence: jnp.flip(sequence, time_axis), sequences)

    own = carry or (None, None)
    directions = (
        (layer.forward, own[0], inputs, flags),
        (layer.backward, own[1], *flipped((inputs, flags))),
    )
    both = jax.vmap(run)(*jax.tree.map(lambda *pair: jnp.stack(pair), *directions))
    forward, backward = (jax.tree.map(lambda pair, i=i: pair[i], both) for i in (0, 1))
    return forward, Ran(backward.carry, *flipped(backward[1:]))


def _alike(one: Any, other: Any) -> bool:
    (ours, form), (theirs, other_form) = map(jax.tree.flatten, (one, other))
    return form == other_form and list(map(jax.typeof, ours)) == list(map(jax.typeof, theirs))
