"""A cell's matrix products in plain JAX, for one row or for whole sequences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.cells import Cell, Product
from jaxrnn.engines import sharding
from jaxrnn.engines.common import ProductGradient, carry_dtype


def where(flag: Array | None, values: Any, others: Any = None) -> Any:
    """Takes the rows of `values` where `flag` is true or `None`, and `others` or zero elsewhere."""
    if flag is None:
        return values

    def choose(value: Array, other: Any = 0) -> Array:
        return jnp.where(jnp.expand_dims(flag, range(flag.ndim, value.ndim)), value, other)

    return jax.tree.map(choose, values, *([] if others is None else [others]))


class Products:
    """A cell's products, with operands in the dtype of the inputs and sums in the carry's."""

    def __init__(self, cell: Cell, inputs: Array, precision: str) -> None:
        self._cell, self._precision = cell, precision
        self._operand_dtype, self._sum_dtype = inputs.dtype, carry_dtype(inputs)

    def multiply(self, product: Product, value: Array) -> Array:
        weight, bias = product.parameters(self._cell)
        result = self._contract(value, weight, ([value.ndim - 1], [0]))
        return result if bias is None else result + lax.expand_dims(bias, range(value.ndim - 1))

    def pull_back(self, product: Product, d_result: Array) -> Array:
        weight, _ = product.parameters(self._cell)
        return self._contract(d_result, weight.T, ([d_result.ndim - 1], [0]))

    def gradient(self, product: Product, values: Array, d_results: Array) -> ProductGradient:
        d_weight = self.weight_gradient(values, d_results)
        d_bias = d_results.sum(range(values.ndim - 1)) if product.has_bias(self._cell) else None
        return ProductGradient(product, d_weight, d_bias)

    def weight_gradient(self, values: Array, d_results: Array) -> Array:
        tokens, summed = list(range(values.ndim - 1)), sharding.replicated(d_results)
        return self._contract(values, d_results, (tokens, tokens), out_sharding=summed)

    def _contract(
        self, left: Array, right: Array, axes: tuple[list[int], list[int]], out_sharding: Any = None
    ) -> Array:
        return lax.dot_general(
            left.astype(self._operand_dtype),
            right.astype(self._operand_dtype),
            (axes, ((), ())),
            precision=self._precision,
            preferred_element_type=self._sum_dtype,
            out_sharding=out_sharding,
        )
