"""Turns a program of arrays into one of flat vectors, from which a kernel makes its code."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxrnn.graphs import flat, narrowing
from jaxrnn.graphs.elementary import bare, elementary
from jaxrnn.graphs.evaluation import evaluate
from jaxrnn.graphs.flat import FEW
from jaxrnn.graphs.lanes import LaneNumbers, Lanes, moved
from jaxrnn.graphs.nodes import Node, constant, inputs, node
from jaxrnn.graphs.products import Axes, value_side
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.tracing import Held, apply, line_of
from jaxrnn.graphs.vocabulary import (
    COPIES,
    ELEMENTWISE,
    FOLDS,
    MOVES,
    SCATTERS,
    Unsupported,
    lane_dtype,
    objection,
)

MOST_OPERATIONS = 2000
"""In one pass of a step. LLVM takes a few seconds for this many."""
MOST_VALUES = 2**18
"""In any array of a step that varies. Scratch memory has room for some hundred of each."""

_PRODUCT_COST = 16  # A product takes as long to compile as this many other operations.


class Vectorised(NamedTuple):
    """A program of flat vectors, and its relation to the one that it was made from.

    Attributes:
        program: Its carry, frames, residuals, outputs and saves are the other's, flattened.
        given: The other's weights.
        sources: For each of its own weights, the node that JAX computes from those.
        terms: For each of the other's sums, its shape, its heads, and the terms of each head. That
            many of the program's sums belong to it.
    """

    program: Program
    given: tuple[Node, ...]
    sources: tuple[Node, ...]
    terms: tuple[tuple[tuple[int, ...], int, int], ...]

    def compute(self, nodes: Sequence[Node], weights: Sequence[Array]) -> list[Array]:
        """Nodes such as the sources, given the weights of the call."""
        return evaluate(nodes, dict(zip(self.given, weights, strict=True)))

    def gather(self, sums: Sequence[Array]) -> list[Array]:
        """The other program's sums, from this one's."""
        flattened = iter(sums)

        def head(terms: int) -> Array:
            return functools.reduce(jnp.add, [next(flattened) for _ in range(terms)])

        return [
            jnp.stack([head(terms) for _ in range(heads)]).reshape(shape)
            for shape, heads, terms in self.terms
        ]


@functools.lru_cache(maxsize=256)
def vectorised(program: Program) -> Vectorised:
    """Raises `Unsupported` if the program is outside the vocabulary, or too large."""
    program = bare(program)
    rates = program.rates()
    varying = [one for one in rates if rates[one] is not Rate.CALL]
    _check_size(len(varying) // 2)
    # A `complex` is left only for the sake of a user, which is the one to name.
    blamed = sorted((one for one in varying if one.operands), key=lambda one: one.op == "complex")
    if refusal := next(filter(None, map(objection, blamed)), None):
        raise refusal
    for one in (*varying, *program.results):
        if lane_dtype(one) not in ELEMENTWISE:
            raise Unsupported(f"the kernel takes float32, bfloat16 and float16, not {one.dtype}")
        if not one.size or (one.size > MOST_VALUES and one not in program.sums):
            raise Unsupported(
                f"the step has an array of {one.size} values{line_of(one)}, not 1 to {MOST_VALUES}"
            )
    found = _Vectoriser(elementary(program)).run()
    narrow = narrowing.narrowed(narrowing.with_biases(found.program))
    _check_size(sum(_PRODUCT_COST if n.op in ("outer", "product") else 1 for n in narrow.nodes()))
    return found._replace(program=narrow)


def _check_size(operations: int) -> None:
    if operations > MOST_OPERATIONS:
        raise Unsupported(f"the step is larger than the kernel's {MOST_OPERATIONS} operations")


class _Vectoriser:
    def __init__(self, program: Program) -> None:
        self._program, self._rates = program, program.rates()
        self._weights: dict[Node, Node] = {}  # By their sources.
        self._numbers: dict[Node, LaneNumbers] = {}
        self._lanes = Lanes(self._table)

    def run(self) -> Vectorised:
        program, roles = self._program, ("carry", "frame", "residual")
        given = [inputs(r, map(_flat_type, g)) for r, g in zip(roles, program[1:4], strict=True)]
        for array, vector in zip(sum(program[1:4], ()), sum(given, ()), strict=True):
            self._numbers[array] = self._lanes.numbers(vector).reshape(array.shape)
        outers = {one for one in program.sums if self._is_outer(one)}
        for one, rate in self._rates.items():
            if rate is not Rate.CALL and one not in self._numbers and one not in outers:
                self._numbers[one] = self._operation(one).reshape(one.shape)

        results = [tuple(map(self._vector, program.next_carry))]
        results += [
            tuple(self._unrounded(self._vector(n), n.dtype) for n in g) for g in program[5:7]
        ]
        heads = [self._outer(n) if n in outers else [[self._vector(n)]] for n in program.sums]
        sums = tuple(term for of_sum in heads for terms in of_sum for term in terms)
        terms = tuple(
            (n.shape, len(h), len(h[0])) for n, h in zip(program.sums, heads, strict=True)
        )
        vectors = Program._make([tuple(self._weights.values()), *given, *results, sums])
        return Vectorised(vectors, program.weights, tuple(self._weights), terms)

    def _is_outer(self, one: Node) -> bool:
        return one.op == "dot_general" and all(
            self._rates[o] is not Rate.CALL for o in one.operands
        )

    def _operation(self, one: Node) -> LaneNumbers:
        if one.op in MOVES:
            return moved(one, *map(self._array, one.operands))
        if one.op in ("name", "stop_gradient"):
            return self._array(one.operands[0])
        if one.op == "gather":
            operands = list(map(self._vector, one.operands))
            found = flat.make("lookup", operands, one.size, operands[0].dtype, stride=1)
            return self._lanes.numbers(found)
        if one.op == "dot_general":
            numbers = self._product(one)
        elif one.op in SCATTERS:
            operands, how = list(map(self._vector, one.operands)), SCATTERS[one.op]
            numbers = self._lanes.numbers(
                flat.make("update", operands, one.size, lane_dtype(one), how=how)
            )
        elif one.op in FOLDS:
            numbers = self._reduction(one)
        else:
            numbers = self._elementwise(one)
        if one.dtype.itemsize == 2:
            return self._lanes.elementwise("narrow", [numbers], np.float32, to=one.dtype.name)
        return numbers

    def _elementwise(self, one: Node) -> LaneNumbers:
        op, dtype, params = one.op, lane_dtype(one), {}
        if op == "convert_element_type" and lane_dtype(one.operands[0]) == dtype:
            return self._array(one.operands[0])
        if op in ("convert_element_type", *COPIES):
            op = "convert" if op == "convert_element_type" else "bitcast"
        elif op == "integer_pow":
            params = {"power": one.params["y"]}
        elif op == "round":
            params = {
                "to_even": one.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            }
        return self._lanes.elementwise(op, list(map(self._array, one.operands)), dtype, **params)

    def _reduction(self, one: Node) -> LaneNumbers:
        lanes, how, numbers = self._lanes, FOLDS[one.op], self._array(one.operands[0])
        axes = sorted(axis for axis in one.params["axes"] if numbers.shape[axis] > 1)
        if not axes:
            return numbers
        numbers = np.moveaxis(numbers, axes, range(axes[0], axes[0] + len(axes)))
        outer, count = math.prod(numbers.shape[: axes[0]]), numbers.size // one.size
        numbers = numbers.reshape(outer, count, -1)
        if outer == 1 and count <= FEW < one.size:
            return functools.reduce(lambda a, b: lanes.elementwise(how, [a, b], "f4"), numbers[0])
        if outer == one.size <= FEW:
            return np.stack([lanes.numbers(flat.reduce(how, lanes.vector(row))) for row in numbers])
        return lanes.numbers(flat.reduce(how, lanes.vector(numbers), outer, numbers.shape[-1]))

    def _product(self, dot: Node) -> LaneNumbers:
        side, dtype = value_side(dot, self._rates) or 0, _operand_dtype(dot)
        values = Axes.of(dot, side).arrange(self._array(dot.operands[side]))
        _check_size(len(values) * len(values[0]) * _PRODUCT_COST)
        weight = dot.operands[1 - side]
        if weight.op == "convert_element_type" and weight.dtype == dtype != "float32":
            weight = weight.operands[0]  # The kernel rounds it as it packs it.

        def matrices(weight: Array) -> list[Array]:
            heads = Axes.of(dot, 1 - side).arrange(weight.astype(np.float32))
            return [lax.index_in_dim(heads, head, keepdims=False).T for head in range(len(heads))]

        def multiply(value: LaneNumbers, matrix: Node) -> LaneNumbers:
            operands = self._operand(value, dtype), self._weight(matrix, matrix.type)
            return self._lanes.numbers(
                flat.make("product", operands, matrix.shape[1], np.float32, rounding=dtype)
            )

        pairs = zip(values, apply(matrices, weight), strict=True)
        results = np.array([[multiply(value, matrix) for value in rows] for rows, matrix in pairs])
        return results.swapaxes(1, 2) if side else results

    def _outer(self, dot: Node) -> list[list[Node]]:
        dtype = _operand_dtype(dot)
        left, right = (Axes.of(dot, i).arrange(self._array(o)) for i, o in enumerate(dot.operands))
        _check_size(left.shape[0] * left.shape[2] * _PRODUCT_COST)

        def term(one: LaneNumbers, other: LaneNumbers) -> Node:
            operands = self._operand(one, dtype), self._operand(other, dtype)
            kind = ShapedArray((one.size, other.size), np.float32)
            return node("outer", operands, kind, {"rounding": dtype})

        return [list(map(term, one.T, other.T)) for one, other in zip(left, right, strict=True)]

    def _operand(self, numbers: LaneNumbers, dtype: str) -> Node:
        return self._unrounded(self._lanes.vector(numbers), dtype)

    def _unrounded(self, vector: Node, dtype: Any) -> Node:
        """For a user that rounds to `dtype` anyway."""

        def before(piece: Node) -> Node:
            rounds = piece.op == "narrow" and piece.params["to"] == dtype
            return piece.operands[0] if rounds else piece

        return flat.join(list(map(before, flat.pieces_of(vector))))

    def _vector(self, one: Node) -> Node:
        if one.op == "constant":
            return constant(one.value, _flat_type(one))
        if self._rates[one] is Rate.CALL:
            return self._weight(one, _flat_type(one))
        return self._lanes.vector(self._numbers[one])

    def _array(self, one: Node) -> LaneNumbers:
        if one not in self._numbers:
            numbers = self._lanes.numbers(self._vector(one)) if one.size else np.zeros(0, int)
            self._numbers[one] = numbers.reshape(one.shape)
        return self._numbers[one]

    def _table(self, array: np.ndarray) -> Node:
        kind = ShapedArray(array.shape, array.dtype)
        return self._weight(node("array", (), kind, {"held": Held(array)}), kind)

    def _weight(self, source: Node, kind: Any) -> Node:
        """A source that is both a matrix and a vector of the kernel is passed as each."""
        source = apply(lambda array: array.astype(kind.dtype).reshape(kind.shape), source)
        name = {"name": f"weight{len(self._weights)}"}
        return self._weights.setdefault(source, node("input", (), kind, name))


def _flat_type(one: Node) -> Any:
    return ShapedArray((one.size,), np.dtype(lane_dtype(one)))


def _operand_dtype(dot: Node) -> str:
    left, right = (operand.dtype.name for operand in dot.operands)
    return left if left == right else "float32"
