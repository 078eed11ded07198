"""The JAX side of the GPU engine. The kernel has what is sequential, and XLA the large products."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxrnn.engines import xla
from jaxrnn.engines.common import Loop, Operands, Results
from jaxrnn.engines.gpu import plan
from jaxrnn.engines.gpu.launch import launch
from jaxrnn.engines.gpu.pointwise import check_operations
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import standalone
from jaxrnn.graphs.vectors import vectorised


def run(loop: Loop, operands: Operands) -> Results:
    """The engine: the scan's, with a kernel in place of its loop."""
    if 0 in operands.live.shape:  # There is nothing to launch.
        return xla.run(loop, operands)
    return xla.run(loop, operands, xla.ON_ACCELERATOR._replace(walk=_walk))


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

    def shaped(arrays: Sequence[Array], nodes: Sequence[Node], *axes: int) -> tuple[Array, ...]:
        pairs = zip(arrays, nodes, strict=True)
        return tuple(array.reshape(axes + one.shape).astype(one.dtype) for array, one in pairs)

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
        shaped(carry, loop.program.carry, *batch),
        shaped(outputs, loop.program.outputs, time, *batch),
        (),
        (),
    )
