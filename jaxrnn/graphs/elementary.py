"""Writes the vocabulary in its few elementary operations.

They are elementwise math, moves, sums and extremes of floats, gathers and scatters of pieces of a
flat table, products, and the outer products that are summed over tokens.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxrnn.graphs import folds, lookups
from jaxrnn.graphs.linearity import is_outer
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.products import Axes, value_side
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.rules import inlined
from jaxrnn.graphs.simplifying import rebuilt, rewritten
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import FOLDS, PLACEMENTS, SCATTERS, is_floating


def elementary(program: Program) -> Program:
    """Takes a `bare` program that is inside the vocabulary."""
    rates = program.rates()
    read = {o for one in rates for o in one.operands} | set(program._replace(sums=()).results)
    only_summed = set(program.sums) - read

    def rewrite(one: Node, old: Node) -> Node | None:
        if rates[old] is Rate.CALL or one.op != old.op or (formula := _formula(one)) is None:
            return None
        if one.op == "dot_general" and _stays(old, value_side(old, rates), old in only_summed):
            return None
        return apply(functools.partial(formula, one), *one.operands, source=one.source)

    return program.rewritten(rewrite)


def bare(program: Program) -> Program:
    """Forgets what only transforms need: custom derivatives, and devices."""

    def plain(one: Node, _: Node | None = None) -> Node:
        kind = ShapedArray(one.shape, one.dtype)
        return one.operands[0] if one.op in PLACEMENTS else rebuilt(one, one.operands, kind)

    given = [tuple(map(plain, group)) for group in program[:4]]
    return program.with_inputs(given).with_results(rewritten(inlined(program.results), plain))


def _stays(dot: Node, side: int | None, only_summed: bool) -> bool:
    """Whether the product routine suits it. With one row or one column, it would mostly wait."""
    if side is None:
        return only_summed and is_outer(dot)
    matrix = dot.operands[1 - side]
    return math.prod(matrix.shape[axis] for axis in Axes.of(dot, 1 - side).kept) > 1


def _dot(one: Node, *operands: Array) -> Array:
    """Sums along the axis that keeps the larger operand in the order in which it lies."""
    axes = [Axes.of(one, side) for side in (0, 1)]
    left, right = (a.arrange(o.astype(np.float32)) for a, o in zip(axes, operands, strict=True))
    side = int(right.size >= left.size)
    summed_first = max(axes[side].summed, default=-1) < max(axes[side].kept, default=-1)
    along = 1 + side if summed_first else 3
    factors = (jnp.moveaxis(factor, 3, along) for factor in (left[:, :, None], right[:, None]))
    return jnp.multiply(*factors).sum(along).reshape(one.shape).astype(one.dtype)


def _choice(_: Node, which: Array, first: Array, *others: Array) -> Array:
    for number, case in enumerate(others, 1):
        first = lax.select(which >= number, case, first)
    return first


def _whole_power(one: Node, base: Array) -> Array:
    power, result = one.params["y"], jnp.ones_like(base)
    for digit in f"{power:b}":
        result = result * result * base if digit == "1" else result * result
    return result


def _power(_: Node, base: Array, exponent: Array) -> Array:
    return lax.pow(base.astype(np.float32), exponent.astype(np.float32)).astype(base.dtype)


_FORMULAS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(SCATTERS, lookups.scatter),
    "argmax": functools.partial(folds.position, "max"),
    "argmin": functools.partial(folds.position, "min"),
    "dot_general": _dot,
    "gather": lookups.gather,
}


def _formula(one: Node) -> Callable[..., Array] | None:
    """A function of the node and its operands, unless it is elementary as it is."""
    match one.op:
        case "select_n" if one.operands[0].dtype != bool:
            return _choice
        case "integer_pow" if not is_floating(one):
            return _whole_power
        case "pow" if not is_floating(one.operands[1]):
            return _power
        case "max" | "min" if one.dtype == bool:
            return lambda _, *operands: folds.combined(one.op, *operands)
        case op if op in FOLDS:
            return folds.reduction if op.startswith("reduce") else folds.running
    return _FORMULAS.get(one.op)
