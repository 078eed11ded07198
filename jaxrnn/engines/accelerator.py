"""The scan as GPUs and TPUs like it: as little work in the loop, and as few turns, as can be."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxrnn.cells import Carry
from jaxrnn.engines.xla import Arrangement

# On a GPU, each turn of a loop launches kernels for its counter and for each array that it stacks.
# Steps that share a turn share those. More than a few would mostly add to the time to compile.
UNROLL = 4


def _unrolled(step: Callable[..., Any], carry: Carry, sequences: Any, *, reverse: bool) -> Any:
    # In an export, the number of steps may be a symbol, and then what is left over is unknown.
    symbolic = jax.export.is_symbolic_dim(jax.tree.leaves(sequences)[0].shape[0])
    return lax.scan(step, carry, sequences, reverse=reverse, unroll=1 if symbolic else UNROLL)


ARRANGEMENT = Arrangement(hoists=True, loop=_unrolled)
