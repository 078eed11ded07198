"""The JAX side of the GPU engine. The kernel has what is sequential, and XLA the large products."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxrnn.engines import xla
from jaxrnn.engines.common import Loop, Operands, Results, in_turn, shaped
from jaxrnn.engines.gpu import plan
from jaxrnn.engines.gpu.launch import launch
from jaxrnn.engines.gpu.pointwise import check_operations
from jaxrnn.graphs.program import standalone
from jaxrnn.graphs.vectors import vectorised


def run(loop: Loop, operands: Operands, stacked: int = 0) -> Results:
    """The engine: the scan's, with a kernel in place of its loop."""
    empty = 0 in operands.live.shape  # Then there is nothing to launch.
    arrangement = xla.ON_ACCELERATOR._replace(walk=xla.walk if empty else _walk)
    return in_turn(functools.partial(xla.run, loop, arrangement=arrangement), operands, stacked)


def _walk(loop: Loop, operands: Operands) -> Results:
    loop = loop._replace(program=standalone(loop.program))
    vectors = vectorised(loop.program)
    check_operations(loop.program)
    # Two outputs may differ only in their dtype, which XLA gives them.
    program = vectors.program._replace(outputs=tuple(dict.fromkeys(vectors.program.outputs)))
    time, *batch = operands.live.shape
    rows = math.prod(batch)

    def flat(arrays: Sequence[Array], *axes: int) -> list[Array]:
        return [array.reshape(*axes, -1) for array in arrays]

    carry, outputs = launch(
        program,
        plan.choose(program),
        operands.live.reshape(time, rows) if loop.masked else None,
        (time, rows),
        vectors.compute(vectors.sources, operands.weights),
        [part.astype(jnp.float32) for part in flat(operands.carry, rows)],
        flat(operands.frames, time, rows),
        down=loop.down,
    )
    outputs = [outputs[program.outputs.index(one)] for one in vectors.program.outputs]
    return Results(
        shaped(carry, loop.program.carry, batch),
        shaped(outputs, loop.program.outputs, (time, *batch)),
        (),
        (),
    )
