"""The backward of a cell that has only a forward.

A step saves its carry and the results of its products. The backward runs the pointwise math again
under `jax.vjp`, and hands each product's cotangents to `dot_t` as a hand-written backward would.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrnn.cells.base import Cell
from jaxrnn.cells.protocol import Carry, ForwardingWeights, Gates, Product, Weights
from jaxrnn.pytree import with_fields


class Residuals(NamedTuple):
    carry: Carry
    from_x: Gates
    products: list[Gates]


def applies_to(cell: Cell) -> bool:
    """Whether `forward` lacks a `backward`. One inherited from above it was written for another."""
    nearest = next(c for c in type(cell).__mro__ if {"forward", "backward"} & vars(c).keys())
    return "backward" not in vars(nearest)


def forward(
    cell: Cell, weights: Weights, carry: Carry, from_x: Gates
) -> tuple[Carry, Array, Residuals]:
    recording = _Recording(weights)
    next_carry, output, *_ = cell.forward(recording, carry, from_x)
    return next_carry, output, Residuals(carry, from_x, recording.results)


def backward(
    cell: Cell,
    attributes: Sequence[str],
    weights: Weights,
    residuals: Residuals,
    d_carry: Carry,
    d_output: Array,
) -> tuple[Carry, Gates]:
    """As `Cell.backward`, given the names of the weights that `forward` reads as attributes."""
    cotangents = jax.tree.leaves((d_carry, d_output))

    def replay(read: dict[str, Any], carry: Carry, from_x: Gates, anchor: Any) -> list[Array]:
        replaying = _Replaying(weights, residuals.products, anchor)
        results = jax.tree.leaves(with_fields(cell, **read).forward(replaying, carry, from_x)[:2])
        return [result.astype(d.dtype) for result, d in zip(results, cotangents, strict=True)]

    read = {name: getattr(cell, name) for name in attributes}
    _, pull_back = jax.vjp(replay, read, residuals.carry, residuals.from_x, d_output)
    d_read, d_carry, d_from_x, _ = pull_back(cotangents)
    for name, d_weight in d_read.items():
        weights.add_gradient(name, d_weight)
    return d_carry, d_from_x


class _Recording(ForwardingWeights):
    def __init__(self, inner: Weights) -> None:
        super().__init__(inner)
        self.results: list[Gates] = []

    def dot(self, product: Product, value: Array) -> Gates:
        self.results.append(super().dot(product, value))
        return self.results[-1]


class _Replaying(ForwardingWeights):
    """Gives each product its recorded result, and `dot_t` as its derivative.

    Every product seems to depend on `anchor`, which is being differentiated. Without that, JAX
    would skip the product of a constant, whose weight has a gradient all the same.
    """

    def __init__(self, inner: Weights, results: list[Gates], anchor: Array) -> None:
        super().__init__(inner)
        self._results, self._anchor = iter(results), anchor

    def dot(self, product: Product, value: Array) -> Gates:
        result = next(self._results)

        def pull_back(value: Array, d_result: Gates) -> tuple[Array, None]:
            return self.dot_t(product, value, d_result).astype(value.dtype), None

        recorded = jax.custom_vjp(lambda value, anchor: result)
        recorded.defvjp(lambda value, anchor: (result, value), pull_back)
        return recorded(value, self._anchor)
