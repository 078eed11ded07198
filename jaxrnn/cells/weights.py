"""The `Weights` that a cell is given: its products in plain JAX, and the gradients it notes."""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.cells.base import Cell
from jaxrnn.cells.noise import drop
from jaxrnn.cells.protocol import Gates, Product, Weights
from jaxrnn.checks import describe
from jaxrnn.graphs.rules import with_backward
from jaxrnn.graphs.tracing import trace


class RowWeights(Weights):
    """For one step of one row. Products round their operands to `dtype`, and sum in the cell's.

    Args:
        keep: The mask of recurrent dropout, if there is any.
        by_hand: Whether the derivative of a product, too, rounds its operands but not its sums.

    Attributes:
        calls: How often each column of each matrix has been multiplied by.
    """

    def __init__(self, cell: Cell, dtype: Any, keep: Array | None, *, by_hand: bool) -> None:
        self._cell, self._dtype, self._keep, self._by_hand = cell, dtype, keep, by_hand
        self._of_products: list[tuple[str, Array]] = []
        self._of_attributes: list[tuple[str, Array]] = []
        self.calls: collections.Counter[tuple[str, int]] = collections.Counter()

    def dot(self, product: Product, value: Array) -> Gates:
        self._check("dot", product, value)
        weight, bias = product.parameters(self._cell)
        value = self._dropped(product, value).astype(weight.dtype)
        operands = value.reshape(weight.shape[:-1]), weight
        if self._by_hand and self._dtype != weight.dtype:
            forward = trace(lambda *operands: (self._multiply(*operands, axis=0), ()), *operands)
            result = with_backward(
                forward, lambda args, _, d: self._pull_back(*args, d_result=d), *operands
            )
        else:
            result = self._multiply(*operands, axis=0)
        if weight.ndim == 3:
            blocks = jnp.split(result, len(product.blocks), axis=1)
            result = jnp.concatenate([block.reshape(-1) for block in blocks])
        return tuple(jnp.split(result if bias is None else result + bias, len(product.blocks)))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        self._check("dot_t", product, value)
        (weight, bias), d_joined = product.parameters(self._cell), jnp.concatenate(d_result)
        d_value, d_weight = self._pull_back(self._dropped(product, value), weight, d_joined)
        columns, width = product.columns(self._cell), getattr(self._cell, product.weight).shape[1]
        margins = columns.start, width - columns.stop
        self._of_products.append((product.weight, _padded(d_weight, margins)))
        if bias is not None:
            self._of_products.append((str(product.bias), _padded(d_joined, margins)))
        return self._dropped(product, d_value)

    def add_gradient(self, name: str, d_weight: Array) -> None:
        self._of_attributes.append((name, d_weight))

    def noted_attributes(self) -> set[str]:
        return {name for name, _ in self._of_attributes}

    def gradient(self) -> Cell:
        """All that has been noted, as a cell. A weight that nothing uses gets zeros."""

        def total(path: Any, weight: Array) -> Array:
            terms = [
                d for name, d in self._of_products + self._of_attributes if name == path[0].name
            ]
            return functools.reduce(jnp.add, terms, jnp.zeros_like(weight)).astype(weight.dtype)

        return jax.tree.map_with_path(total, self._cell)

    def _multiply(self, value: Array, matrix: Array, axis: int | None) -> Array:
        """Sums over this axis of each head's matrix. With `None`, it is an outer product."""
        heads = tuple(range(value.ndim - 1))
        summed = ((), ()) if axis is None else ((len(heads),), (len(heads) + axis,))
        value, matrix = value.astype(self._dtype), matrix.astype(self._dtype)
        wide = self._cell.w_x.dtype
        return lax.dot_general(value, matrix, (summed, (heads, heads)), preferred_element_type=wide)

    def _pull_back(self, value: Array, weight: Array, d_result: Array) -> tuple[Array, Array]:
        return self._multiply(d_result, weight, 1), self._multiply(value, d_result, None)

    def _dropped(self, product: Product, value: Array) -> Array:
        if self._keep is None or product.weight != "w_h":
            return value
        return drop(value, self._keep, self._cell.recurrent_dropout)

    def _check(self, method: str, product: Product, value: Array) -> None:
        half = "forward" if method == "dot" else "backward"
        where = f"In {type(self._cell).__name__}.{half}, `weights.{method}`"
        if not isinstance(product, Product):
            raise TypeError(
                f"{where} takes a `Product`, such as `self.recurrent_product`, and then a value; "
                f"got {describe(product)} first."
            )
        shape: Any = getattr(getattr(self._cell, product.weight, None), "shape", ())
        matrix = len(shape) == 2 or (len(shape) == 3 and method == "dot")
        if not matrix or shape[-1] % product.of or not _lies_in(product.blocks, product.of):
            raise ValueError(
                f"{where} cannot take the blocks {product.blocks} of {product.of} from "
                f"`{product.weight}`, whose shape is {shape}."
            )
        if getattr(value, "shape", ()) != (rows := (math.prod(shape[:-1]),)):
            raise ValueError(
                f"{where} needs a value of shape {rows} for `{product.weight}`, got "
                f"{describe(value)}. `{half}` sees one row at a time."
            )
        columns = range(shape[-1])[product.columns(self._cell)]
        self.calls.update((product.weight, column) for column in columns)


def _padded(gradient: Array, margins: tuple[int, int]) -> Array:
    if not any(margins):
        return gradient
    config = [(0, 0, 0)] * (gradient.ndim - 1) + [(*margins, 0)]
    return lax.pad(gradient, jnp.zeros((), gradient.dtype), config)


def _lies_in(blocks: range, count: int) -> bool:
    return blocks.step == 1 and 0 <= blocks.start < blocks.stop <= count
