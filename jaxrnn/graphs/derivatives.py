"""The programs of reverse mode, from JAX's derivative of one step."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.graphs import linearity, residuals
from jaxrnn.graphs.evaluation import evaluate
from jaxrnn.graphs.nodes import Node, dependents, inputs, ordered
from jaxrnn.graphs.program import Program, pruned, trimmed
from jaxrnn.graphs.rules import compute_by_hand, inlined
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import is_inexact


class Derivative(NamedTuple):
    """A program, differentiated with respect to some of its inputs.

    Attributes:
        forward: That program, which now also saves residuals.
        cotangents: For each of its carry and outputs, a node for the cotangent, or `None` if it
            does not depend on those inputs.
        gradients: For each of its inputs, what one token adds to the gradient, or `None`.
    """

    forward: Program
    cotangents: tuple[Node | None, ...]
    gradients: tuple[Node | None, ...]


class Backward(NamedTuple):
    """A backward pass. The program shares its nodes with a `Derivative`.

    Attributes:
        program: It reads the forward's weights, frames and saves, and the cotangents.
        gradients: For each input of the forward, `None` for zeros, or a node: one of the program's
            carry or outputs, or else a linear function of its sums.
    """

    program: Program
    gradients: tuple[Node | None, ...]


@functools.lru_cache(maxsize=256)
def differentiated(program: Program, moving: tuple[bool, ...]) -> Derivative:
    """`moving` says, for each input, whether it has a tangent."""
    moved = _reached(program, set(itertools.compress(program.inputs, moving)))
    arguments = [one for one in program.inputs if one in moved]
    active = [one in moved for one in program.carry + program.outputs]
    results = list(itertools.compress(program.results, active))
    d_results = inputs("cotangent", (one.type for one in results))

    def both_passes(given: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        known = dict(zip(program.inputs, given, strict=True))

        def step(arrays: list[Any]) -> Any:
            changed = known | dict(zip(arguments, arrays, strict=True))
            stepped = evaluate(program.results, changed, compute_by_hand)
            return list(itertools.compress(stepped, active)), stepped

        _, pull_back, stepped = jax.vjp(step, [known[one] for one in arguments], has_aux=True)
        return *stepped, *pull_back(list(cotangents))[0]

    both = inlined(apply(both_passes, program.inputs, d_results), ["rule"])
    forward, d_arguments = program.with_results(both), both[len(program.results) :]

    nodes = ordered(d_arguments)
    backward = dependents(nodes, d_results)
    read = [o for one in nodes if one in backward for o in one.operands] + list(d_arguments)
    varying = dependents(nodes, program.carry + program.frames)
    saves = residuals.choose([n for n in read if n not in backward], varying, set(program.frames))

    cotangents, gradients = iter(d_results), dict(zip(arguments, d_arguments, strict=True))
    return Derivative(
        forward._replace(saves=tuple(saves)),
        tuple(next(cotangents) if has_one else None for has_one in active),
        tuple(map(gradients.get, program.inputs)),
    )


@functools.lru_cache(maxsize=256)
def backward(derivative: Derivative, used: tuple[bool, ...], wanted: tuple[bool, ...]) -> Backward:
    """The backward pass, if only the `used` results have cotangents, for the `wanted` inputs."""
    forward, cotangents = derivative.forward, derivative.cotangents
    count = len(forward.carry)
    gradient = {n: d for n, d in zip(forward.inputs, derivative.gradients, strict=True) if d}
    carry = {d: part for part, d in zip(forward.carry, cotangents, strict=False) if d}

    # A part of the carry has a cotangent from the start, or gets one in some step, or never.
    zeros = {d for d, is_used in zip(cotangents, used, strict=True) if d and not is_used}
    while True:
        simpler = linearity.without(list(gradient.values()), zeros)
        nonzero = {n: d for n, d in zip(gradient, simpler, strict=True) if not d.is_constant(0)}
        if not (stirred := {d for d in zeros if carry.get(d) in nonzero}):
            break
        zeros -= stirred
    gradient = dict(zip(gradient, simpler, strict=True))
    carry = {d: part for d, part in carry.items() if d not in zeros}

    asked = set(itertools.compress(forward.inputs, wanted))
    frames, weights = (
        [n for n in g if n in asked and n in nonzero] for g in (forward[2], forward[0])
    )
    program = Program(
        forward.weights,
        tuple(carry),
        forward.frames + tuple(filter(None, cotangents[count:])),
        forward.saves,
        next_carry=tuple(gradient[part] for part in carry.values()),
        outputs=tuple(map(gradient.__getitem__, frames)),
        sums=tuple(map(gradient.__getitem__, weights)),
    )
    kept = [part in asked for part in carry.values()] + [True] * len(frames + weights)
    program = trimmed(linearity.with_early_sums(pruned(program, kept)[0]))
    found = {n: gradient[n] for n in frames + weights}
    found |= {part: d for d, part in carry.items() if part in asked}
    return Backward(program, tuple(map(found.get, forward.inputs)))


def _reached(program: Program, moving: set[Node]) -> set[Node]:
    """The nodes that have tangents in some step."""
    nodes = program.nodes()
    while True:
        moved = dependents(nodes, moving, lambda n: is_inexact(n) and n.op != "stop_gradient")
        pairs = zip(program.carry, program.next_carry, strict=True)
        if not (more := {old for old, new in pairs if new in moved and old not in moved}):
            return moved
        moving = moving | more
