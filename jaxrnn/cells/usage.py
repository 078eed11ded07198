"""Traces a cell's `forward` once, to check it and to learn how it uses its weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import derived
from jaxrnn.cells.base import Cell
from jaxrnn.cells.protocol import Gates, Product, Weights
from jaxrnn.checks import describe


class Usage(NamedTuple):
    """What a `forward` does.

    Attributes:
        products: Those that it asks of `weights.dot`.
        attributes: The names of the weights that it reads for itself.
        output: Which array of the new carry is also its output, if one is.
    """

    products: list[Product]
    attributes: list[str]
    output: int | None


def inspect(cell: Cell) -> Usage:
    """Raises if `forward` breaks the protocol. The cell's weights need only have shapes."""
    products: list[Product] = []
    outputs: list[int] = []  # Both are filled when `step` is traced.

    def step(cell: Cell) -> Any:
        carry = jax.tree.map(lambda width: jnp.zeros(width, cell.w_x.dtype), cell.carry_features)
        weights = _CheckingWeights(cell, products)
        results = cell.forward(weights, carry, weights.zeros(cell.input_product))
        _check_results(cell, results)
        outputs.extend(
            i for i, part in enumerate(jax.tree.leaves(results[0])) if part is results[1]
        )
        return results[:2]

    types = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), cell)
    jaxpr = jax.make_jaxpr(step)(types).jaxpr
    read = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    read.update(map(id, jaxpr.outvars))
    names = [path[0].name for path, _ in jax.tree.leaves_with_path(cell)]
    attributes = [name for name, var in zip(names, jaxpr.invars, strict=True) if id(var) in read]

    if cell.recurrent_dropout and all(product.weight != "w_h" for product in products):
        raise ValueError(
            f"`recurrent_dropout` acts where `weights.dot` multiplies by `w_h`, and "
            f"{type(cell).__name__}.forward has no such product."
        )
    return Usage(products, attributes, outputs[0] if outputs else None)


class _CheckingWeights(Weights):
    def __init__(self, cell: Cell, products: list[Product]) -> None:
        self._cell, self._products = cell, products

    def zeros(self, product: Product) -> Gates:
        cell = self._cell
        return tuple(jnp.zeros(width, cell.w_x.dtype) for width in product.block_widths(cell))

    def dot(self, product: Product, value: Array) -> Gates:
        where = f"In {type(self._cell).__name__}.forward, `weights.dot`"
        if not isinstance(product, Product):
            raise TypeError(
                f"{where} takes a `Product`, such as `self.recurrent_product`, and then a value; "
                f"got {describe(product)} first."
            )
        shape = getattr(getattr(self._cell, product.weight, None), "shape", ())
        if len(shape) != 2 or shape[1] % product.of or not _lies_in(product.blocks, product.of):
            raise ValueError(
                f"{where} cannot take the blocks {product.blocks} of {product.of} from "
                f"`{product.weight}`, whose shape is {shape}."
            )
        if jnp.shape(value) != shape[:1]:
            raise ValueError(
                f"{where} needs a value of shape {shape[:1]} for `{product.weight}`, got "
                f"{describe(value)}. `forward` sees one row at a time."
            )
        self._products.append(product)
        return self.zeros(product)

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        raise TypeError("`weights.dot_t` is for `backward`.")


def _lies_in(blocks: range, count: int) -> bool:
    return blocks.step == 1 and 0 <= blocks.start < blocks.stop <= count


def _check_results(cell: Cell, results: Any) -> None:
    forward = f"{type(cell).__name__}.forward"
    lengths, expected = (3,), "(carry, output, residuals), as it has a `backward`"
    if derived.applies_to(cell):
        lengths, expected = (2, 3), "(carry, output)"
    if not isinstance(results, tuple) or len(results) not in lengths:
        raise TypeError(f"{forward} must return {expected}, got {describe(results)}.")

    shapes = [jnp.shape(part) for part in jax.tree.leaves(results[0])]
    if shapes != [(width,) for width in jax.tree.leaves(cell.carry_features)]:
        raise ValueError(
            f"{forward} must return a carry with the widths of `carry_features`, "
            f"{cell.carry_features}, got the shapes {shapes}."
        )
    if getattr(results[1], "shape", None) != (cell.out_features,):
        raise ValueError(
            f"{forward} must return an output of shape (out_features,) = ({cell.out_features},), "
            f"got {describe(results[1])}."
        )
