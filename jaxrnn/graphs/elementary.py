"""Writes the vocabulary in its few elementary operations.

They are elementwise math, moves, sums and extremes, `lookup`, products, and the outer products that
are summed over tokens.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxrnn.graphs import lookups
from jaxrnn.graphs.linearity import is_outer
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.products import Axes, value_side
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.rules import inlined
from jaxrnn.graphs.simplifying import rebuilt, rewritten
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import PLACEMENTS, objection


def elementary(program: Program) -> Program:
    """Takes an `bare` program. Raises `Unsupported` if it is outside the vocabulary."""
    rates = program.rates()
    for one in rates:
        if rates[one] is not Rate.CALL and one.operands and (refusal := objection(one)):
            raise refusal

    def rewrite(one: Node, old: Node) -> Node | None:
        if rates[old] is Rate.CALL or one.op != old.op or one.op not in _FORMULAS:
            return None
        if one.op == "dot_general" and _stays(old, value_side(old, rates), program):
            return None
        return apply(functools.partial(_FORMULAS[one.op], one), *one.operands, source=one.source)

    return program.rewritten(rewrite)


@functools.lru_cache(maxsize=256)
def bare(program: Program) -> Program:
    """Forgets what only transforms need: custom derivatives, and devices."""

    def plain(one: Node, _: Node | None = None) -> Node:
        kind = ShapedArray(one.shape, one.dtype)
        return one.operands[0] if one.op in PLACEMENTS else rebuilt(one, one.operands, kind)

    given = [tuple(map(plain, group)) for group in program[:4]]
    return Program(*given, *program[4:]).with_results(rewritten(inlined(program.results), plain))


def _stays(dot: Node, side: int | None, program: Program) -> bool:
    """Whether the product routine suits it. With one row or one column, it would mostly wait."""
    if side is None:
        return dot in program.sums and is_outer(dot)
    matrix = dot.operands[1 - side]
    return np.prod([matrix.shape[axis] for axis in Axes.of(dot, 1 - side).kept]) > 1


def _dot(one: Node, *operands: Array) -> Array:
    """Sums along the axis that keeps the larger operand in the order in which it lies."""
    axes = [Axes.of(one, side) for side in (0, 1)]
    left, right = (a.arrange(o.astype(np.float32)) for a, o in zip(axes, operands, strict=True))
    side = int(right.size >= left.size)
    summed_first = max(axes[side].summed, default=-1) < max(axes[side].kept, default=-1)
    along = 1 + side if summed_first else 3
    factors = (jnp.moveaxis(factor, 3, along) for factor in (left[:, :, None], right[:, None]))
    return jnp.multiply(*factors).sum(along).reshape(one.shape).astype(one.dtype)


def _position(extreme: Callable[..., Array], one: Node, values: Array) -> Array:
    """The first place of the extreme value, or of a NaN."""
    (axis,) = one.params["axes"]
    found = (values == extreme(values, axis, keepdims=True)) | (values != values)
    places = lax.broadcasted_iota(np.float32, values.shape, axis)
    return jnp.where(found, places, np.float32(np.inf)).min(axis).astype(one.dtype)


def _truth(extreme: Callable[..., Array], one: Node, values: Array) -> Array:
    return (
        extreme(values.astype(np.float32), one.params["axes"], initial=one.op == "reduce_and") > 0
    )


_FORMULAS: dict[str, Callable[..., Array]] = {
    "argmax": functools.partial(_position, jnp.max),
    "argmin": functools.partial(_position, jnp.min),
    "dot_general": _dot,
    "gather": lookups.gather,
    "reduce_and": functools.partial(_truth, jnp.min),
    "reduce_or": functools.partial(_truth, jnp.max),
    "scatter": lookups.scatter,
    "scatter-add": lookups.scatter,
}
