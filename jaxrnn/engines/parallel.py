"""Parallel in time: runs an affine cycle as an associative scan, in a logarithm of the steps.

A step of such a cycle is `carry ↦ slopes · carry + offsets`, and so are two steps in a row. Masks
and resets are never a slope of zero, which would let a NaN through. They select.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines import xla
from jaxrnn.engines.common import Loop, Operands, Results, where
from jaxrnn.engines.rows import for_rows
from jaxrnn.graphs import affine
from jaxrnn.graphs.nodes import Node, ordered
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.rules import inlined

FEWEST_STEPS = 8  # With fewer, the unrolled loop has no more kernels to launch.


class _Stretch(NamedTuple):
    """What some steps in a row do to a group of the carry.

    Attributes:
        live: Whether any of them is live. If not, they do nothing, and the rest means nothing.
        linked: For each part, where it depends on the carry before them at all.
        slopes: For each part, its slope in each. Empty if the group does not feed itself.
        offsets: For each part.
    """

    live: Array
    linked: list[Array]
    slopes: list[list[Array]]
    offsets: list[Array]


def walk(loop: Loop, operands: Operands) -> Results:
    """An `xla.Sequential`, which leaves any other cycle to the accelerators' loop."""
    program, live = loop.program.with_results(inlined(loop.program.results)), operands.live
    short = jax.export.is_symbolic_dim(live.shape[0]) or live.shape[0] < FEWEST_STEPS
    if short or (groups := affine.groups(program)) is None:
        return xla.ON_ACCELERATOR.walk(loop, operands)

    weights = dict(zip(program.weights, operands.weights, strict=True))
    tokens = dict(zip(program.frames, operands.frames, strict=True))
    final: dict[int, Array] = {}
    for group in groups:
        steps = _steps(program, group, weights, tokens, live)
        so_far = lax.associative_scan(_compose, steps, reverse=loop.down)
        first = [operands.carry[part][None] for part in group]
        for part, start, states in zip(group, first, _apply(so_far, first), strict=True):
            before = [states[1:], start] if loop.down else [start, states[:-1]]
            tokens[program.carry[part]] = jnp.concatenate(before)
            final[part] = states[0 if loop.down else -1]

    # With every step's carry known, no output waits for another.
    outputs = for_rows(program.outputs, weights, tokens, live, guarded=False)
    carry = tuple(final[part] for part in range(len(final)))
    return Results(carry, tuple(where(live if loop.masked else None, outputs)), (), ())


def _steps(
    program: Program,
    group: list[int],
    weights: dict[Node, Array],
    tokens: dict[Node, Array],
    live: Array,
) -> _Stretch:
    """Each step on its own."""
    olds, news = ([nodes[part] for part in group] for nodes in (program.carry, program.next_carry))
    if not (cycle := affine.cycle(program, group)):
        return _Stretch(live, [], [], for_rows(news, weights, tokens, live, guarded=False))

    def step(carry: Sequence[Array]) -> list[Array]:
        known = tokens | dict(zip(olds, carry, strict=True))
        return for_rows(news, weights, known, live, guarded=False)

    like = [jnp.zeros_like(live, one.dtype, shape=live.shape + one.shape) for one in olds]
    offsets, slope = jax.linearize(step, like)
    units = ([zeros + (i == j) for j, zeros in enumerate(like)] for i in range(len(like)))
    slopes = list(map(list, zip(*map(slope, units), strict=True)))

    linked = dict.fromkeys(olds, jnp.ones_like(like[0], bool))
    for one in (
        one for one in ordered(news, {*program.inputs}) if one in cycle and one not in olds
    ):
        links = [linked.get(operand, ~linked[olds[0]]) for operand in one.operands]
        if one.op == "select_n":
            (which,) = for_rows(one.operands[:1], weights, tokens, live, guarded=False)
            which = jnp.expand_dims(which, range(which.ndim, links[0].ndim))
            linked[one] = lax.select_n(jnp.broadcast_to(which, links[0].shape), *links[1:])
        else:
            linked[one] = functools.reduce(jnp.logical_or, links)
    return _Stretch(live, [linked[one] for one in news], slopes, offsets)


def _compose(first: _Stretch, then: _Stretch) -> _Stretch:
    both = _Stretch(
        then.live,
        [linked & functools.reduce(jnp.logical_or, first.linked) for linked in then.linked],
        [
            [where(linked, _dot(row, column)) for column in zip(*first.slopes, strict=True)]
            for linked, row in zip(then.linked, then.slopes, strict=True)
        ],
        _apply(then, first.offsets),
    )
    return where(then.live, where(first.live, both, then), first)


def _apply(stretch: _Stretch, carry: list[Array]) -> list[Array]:
    stepped = stretch.offsets
    if stretch.slopes:
        parts = zip(stretch.linked, stretch.slopes, stretch.offsets, strict=True)
        stepped = [
            where(linked, _dot(row, carry) + offset, offset) for linked, row, offset in parts
        ]
    return where(stretch.live, stepped, carry)


def _dot(row: Sequence[Any], column: Sequence[Any]) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, row, column))
