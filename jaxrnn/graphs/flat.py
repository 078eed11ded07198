"""The nodes of a kernel's graph. Each is a flat vector of float32, int32 or truth values.

Besides inputs, constants and elementwise operations on equal widths, there are:

    part     some neighbouring values of its operand
    splat    its operand's one value, in every lane
    join     its operands, side by side
    reduce   for an operand seen as `[outer, count, inner]`, the sum or extreme along `count`
    lookup   from a table, `length` values at each offset; with `stride` 0, one value that often
    update   a table with such pieces set or combined into it, but for those that lie outside
    product  a value times a matrix, plus a bias if it has one, with both rounded to a `dtype`
    outer    the outer product of two vectors, which is only ever summed over tokens
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.core import ShapedArray

from jaxrnn.graphs.nodes import Node, constant, node
from jaxrnn.graphs.simplifying import simplified

NOT_ELEMENTWISE = frozenset(
    ["constant", "input", "join", "lookup", "outer", "part", "product", "reduce", "splat", "update"]
)

FEW = 8
"""Up to this many pieces of an array each get code of their own. More get a loop."""


def make(op: str, operands: Sequence[Node], width: int, dtype: Any, **params: Any) -> Node:
    return simplified(node(op, operands, ShapedArray((int(width),), dtype), params))


def is_elementwise(one: Node) -> bool:
    return one.op not in NOT_ELEMENTWISE


def part(vector: Node, start: int, width: int) -> Node:
    if width == vector.size:
        return vector
    if vector.op in ("constant", "splat"):
        return splat(vector if vector.op == "constant" else vector.operands[0], width)
    if vector.op == "part":
        return part(vector.operands[0], vector.params["start"] + start, width)
    return make("part", [vector], width, vector.dtype, start=int(start))


def splat(scalar: Node, width: int) -> Node:
    if scalar.op == "constant":
        return constant(scalar.value, ShapedArray((int(width),), scalar.dtype))
    return scalar if width == 1 else make("splat", [scalar], width, scalar.dtype)


def join(pieces: Sequence[Node]) -> Node:
    pieces = [each for piece in pieces for each in pieces_of(piece)]
    if len(pieces) == 1:
        return pieces[0]
    return make("join", pieces, sum(piece.size for piece in pieces), pieces[0].dtype)


def pieces_of(vector: Node) -> tuple[Node, ...]:
    return vector.operands if vector.op == "join" else (vector,)


def reduce(how: str, vector: Node, outer: int = 1, inner: int = 1) -> Node:
    """`how` is "add", "max" or "min"."""
    if outer * inner == vector.size:
        return vector
    if outer == inner == 1 and 1 < len(pieces_of(vector)) <= FEW:
        scalars = [reduce(how, piece) for piece in vector.operands]
        return functools.reduce(lambda a, b: make(how, [a, b], 1, a.dtype), scalars)
    return make("reduce", [vector], outer * inner, vector.dtype, how=how, inner=inner)
