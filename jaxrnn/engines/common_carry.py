"""A part of the carry that no input reaches, such as a Kalman filter's covariance.

If all rows start alike and run every step, it is the same in all of them. On the scan, computing it
once saves most of the work.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxrnn.engines.common import Loop
from jaxrnn.graphs.evaluation import evaluate
from jaxrnn.graphs.nodes import dependents
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.vocabulary import Unsupported, objection


def find(program: Program) -> tuple[tuple[bool, ...], Unsupported | None]:
    """Which parts of the carry are common, and an operation on them alone that no kernel has."""
    rates, own = program.rates(), set(program.frames)
    while True:
        reached = dependents(rates, own)
        pairs = zip(program.carry, program.next_carry, strict=True)
        if not (more := {old for old, new in pairs if new in reached and old not in own}):
            break
        own |= more
    shared = [
        one for one in rates if rates[one] is Rate.STEP and one.operands and one not in reached
    ]
    lacking = next(filter(None, map(objection, shared)), None)
    return tuple(part not in own for part in program.carry), lacking


def run(
    loop: Loop,
    common: Sequence[bool],
    weights: Sequence[Array],
    carry: Sequence[Array],
    frames: Sequence[Array],
    live: Array,
) -> tuple[Any, Any]:
    """Maps one row's loop over the rows, and lets `vmap` find what they share."""
    program, rows, axis = loop.program, live.ndim - 1, int(loop.time_major)

    def step(carry: list[Array], frame: list[Array]) -> tuple[list[Array], list[Array]]:
        known = dict(zip(program.inputs, [*weights, *carry, *frame], strict=True))
        results = evaluate(program.results, known)
        return results[: len(carry)], results[len(carry) :]

    def one_row(carry: list[Array], frames: list[Array], live: Array) -> Any:
        return lax.scan(step, carry, frames, length=live.shape[0], reverse=loop.down)

    function = one_row
    for _ in range(rows):
        function = jax.vmap(function, ([None if c else 0 for c in common], axis, axis), (0, axis))
    starts = [part[(0,) * rows] if c else part for part, c in zip(carry, common, strict=True)]
    return function(starts, list(frames), live)
