"""The values in the graph of one step of one row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Product
from jaxrnn.engines import sharding


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A vector of `width` values in the kernel. A plain `Node` is an input of the step."""

    width: int
    boolean: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(Node):
    """One of the kernel's operations, applied to nodes and then to Python `options`."""

    name: str
    operands: tuple[Node, ...]
    options: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Shared(Node):
    """A vector that every step reads, such as a peephole. JAX computes it before the kernel."""

    source: "Outside"


@dataclasses.dataclass(frozen=True, eq=False)
class Multiplication:
    """`operands`, side by side, times a product's weight or its transpose, giving `results`.

    `value` is what the forward pass multiplies by the weight. Its gradient needs that again.
    """

    product: Product
    value: Node
    operands: tuple[Node, ...]
    results: tuple[Node, ...]


class Outside:
    """An array that JAX computes once per call. A plain `Outside` is one of the cell's weights.

    Before the kernel, that is whatever depends on the weights alone. After it, it is the gradient
    of such a weight: a linear function of some nodes, which need only their totals over all steps.

    Attributes:
        totals: The nodes that it is a linear function of.
        cause: If there are any, the first operation that the kernel could not do itself.
    """

    totals: tuple[Node, ...] = ()
    cause: str = ""

    def compute(self, known: Mapping[Any, Array]) -> Array:
        """The array, given the weights and the totals."""
        return known[self]


@dataclasses.dataclass(frozen=True, eq=False)
class Literal(Outside):
    value: Any

    def compute(self, known: Mapping[Any, Array]) -> Array:
        return jnp.asarray(self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class Filled(Outside):
    """An array that holds one number."""

    value: Any
    type: Any

    def compute(self, known: Mapping[Any, Array]) -> Array:
        return jnp.full(self.type.shape, self.value, self.type.dtype)


class Total(Outside):
    """The sum of a node over all steps."""

    def __init__(self, node: Node) -> None:
        self.totals = (node,)

    def compute(self, known: Mapping[Any, Array]) -> Array:
        return known[self.totals[0]]


class Result(Outside):
    """One result of a jaxpr's equation."""

    def __init__(self, equation: Any, operands: list[Outside], index: int) -> None:
        self._equation, self._operands, self._index = equation, operands, index
        self.totals = tuple(dict.fromkeys(node for part in operands for node in part.totals))
        causes = [part.cause for part in operands if part.cause] or [equation.primitive.name]
        self.cause = causes[0] if self.totals else ""

    def compute(self, known: Mapping[Any, Array]) -> Array:
        primitive = self._equation.primitive
        operands = sharding.vary_together([part.compute(known) for part in self._operands])
        results = primitive.bind(*operands, **self._equation.params)
        return results[self._index] if primitive.multiple_results else results
