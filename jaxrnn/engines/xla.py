"""The time loop as a `lax.scan`. This is the definition, which a kernel only makes faster."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines import delays, sums
from jaxrnn.engines.common import Loop, Operands, Results, where
from jaxrnn.engines.rows import for_rows
from jaxrnn.engines.sharding import vary_like
from jaxrnn.graphs.evaluation import evaluate
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program, Rate, hoisted, peeled
from jaxrnn.graphs.rules import inlined

Sequential = Callable[[Loop, Operands], Results]
"""Runs a loop that has only frames and outputs, with time first and zeros in its padding."""


def walk(loop: Loop, operands: Operands, *, guarded: bool = False, unroll: int = 1) -> Results:
    """A `Sequential`. It is `guarded` if JAX is to differentiate it."""
    program = loop.program
    # A weight's gradient is summed in the dtype that it enters the loop with.
    wide = [w.astype(jnp.float32) if guarded and _is_half(w) else w for w in operands.weights]

    def step(carry: tuple[Array, ...], at_t: tuple[Any, Array]) -> tuple[Any, Any]:
        frames, live = at_t
        pairs = zip(program.weights, wide, strict=True)
        weights = {one: w if w.dtype == one.dtype else w.astype(one.dtype) for one, w in pairs}
        flag = live if loop.masked else None
        values = (where(flag, carry) if guarded else carry) + frames
        rows = dict(zip(program.carry + program.frames, values, strict=True))
        results = for_rows(program.results, weights, rows, live, guarded=guarded and loop.masked)
        stepped, outputs = tuple(results[: len(carry)]), tuple(results[len(carry) :])
        stepped, outputs = vary_like(live, (stepped, outputs))
        return where(flag, stepped, carry), where(flag, outputs)

    sequences = operands.frames, operands.live
    if not program.carry:  # No step waits for another.
        return Results(*step((), sequences), (), ())
    # In an export, the number of steps may be a symbol, and then what is left over is unknown.
    unroll = 1 if jax.export.is_symbolic_dim(operands.live.shape[0]) else unroll
    if loop.down and loop.implementation == "autodiff":  # jax2onnx has no reversed scan.
        carry, outputs = lax.scan(step, operands.carry, _flipped(sequences))
        return Results(carry, _flipped(outputs), (), ())
    carry, outputs = lax.scan(step, operands.carry, sequences, reverse=loop.down, unroll=unroll)
    return Results(carry, outputs, (), ())


class Arrangement(NamedTuple):
    """How a platform likes its loop. No result depends on it, but for rounding.

    Attributes:
        hoists: The rates at which products are taken for all steps at once.
        walk: Runs what is left.
    """

    hoists: tuple[Rate, ...]
    walk: Sequential = walk


# On a CPU, a product before the loop would only send its result through memory.
ON_CPU = Arrangement((Rate.AFTER,))
# On a GPU, each turn of a loop launches kernels for its counter and for each array that it stacks.
# Steps that share a turn share those. More than a few would mostly add to the time to compile.
ON_ACCELERATOR = Arrangement((Rate.BEFORE, Rate.AFTER), functools.partial(walk, unroll=4))
FOR_AUTODIFF = Arrangement((), functools.partial(walk, guarded=True))


def run(loop: Loop, operands: Operands, arrangement: Arrangement = ON_CPU) -> Results:
    """The engine. Only the carry's cycle is sequential: sums are large operations after it."""
    program = loop.program.with_results(inlined(loop.program.results, ["rule"]))
    needed = sums.terms(program)
    delayed = delays.find(program, needed)
    needed |= {one: (delay.other, delay.value) for one, delay in delayed.items()}
    terms = tuple(term for of_sum in needed.values() for term in of_sum)
    whole = hoisted(program._replace(saves=program.saves + terms, sums=()))
    given = dict(zip(program.weights, operands.weights, strict=True))
    weights = dict(zip(whole.weights, evaluate(whole.weights, given), strict=True))

    time_axis = 0 if loop.time_major else operands.live.ndim - 1
    frames, live = _moved((operands.frames, operands.live), time_axis, 0)
    frames = where(live if loop.masked else None, frames)
    tokens = dict(zip(program.frames + program.residuals, frames + operands.residuals, strict=True))

    carry = operands.carry
    for part in _parts(whole, arrangement.hoists):
        if part.results:
            run_part = arrangement.walk if part.carry or not arrangement.hoists else walk
            arrays = (
                _pick(weights, part.weights),
                carry[: len(part.carry)],
                _pick(tokens, part.frames),
            )
            results = run_part(loop._replace(program=part), Operands(*arrays, (), live))
            carry = results.carry or carry
            tokens |= zip(part.outputs, results.outputs, strict=True)

    def walk_back(program: Program, operands: Operands) -> Results:
        return walk(loop._replace(program=program, down=not loop.down), operands)

    def total(one: Node) -> Array:
        if delay := delayed.get(one):
            return delays.total(one, delay, tokens, operands.carry[delay.place], live, walk_back)
        return sums.total(one, needed[one], tokens)

    outputs = _moved(_pick(tokens, program.outputs), 0, time_axis)
    return Results(carry, outputs, _pick(tokens, program.saves), tuple(map(total, program.sums)))


def _parts(program: Program, hoists: tuple[Rate, ...]) -> tuple[Program, ...]:
    rates = program.rates()

    def is_product(one: Node) -> bool:
        """Or a product's bias."""
        if rates[one] not in hoists or all(rates[o] is not Rate.CALL for o in one.operands):
            return False
        biased = one.op == "add" and any(operand.op == "dot_general" for operand in one.operands)
        return biased or one.op == "dot_general"

    # What is only written, and needs no carry, need not pass through the loop either.
    written = {
        one for one in program.outputs + program.saves if hoists and rates[one] is Rate.BEFORE
    }
    return peeled(program, lambda one: one in written or is_product(one))


def _is_half(array: Array) -> bool:
    return array.dtype in (jnp.bfloat16, jnp.float16)


def _pick(arrays: Mapping[Node, Array], nodes: tuple[Node, ...]) -> tuple[Array, ...]:
    return tuple(arrays[one] for one in nodes)


def _moved(sequences: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda sequence: jnp.moveaxis(sequence, source, destination), sequences)


def _flipped(sequences: Any) -> Any:
    return jax.tree.map(lambda sequence: lax.rev(sequence, [0]), sequences)
