"""How a `Cell`'s math reaches its matrices."""

import math
from typing import Any, NamedTuple, Protocol

from jax import Array

Carry = Any
"""A pytree of arrays that begin with the batch axes. A `Cell`'s are `[*batch, width]`."""

Gates = tuple[Array, ...]
"""One array per block of a product's columns."""


class Product(NamedTuple):
    """Names the product `value @ weight + bias`, for some blocks of the weight's columns.

    Attributes:
        weight: The name of the cell's matrix. For `dot`, it may be `[heads, rows, columns]`. Each
            head then multiplies its slice of the value, and each block joins those of all heads.
        bias: The name of the cell's bias, which may hold `None`. Or `None` itself.
        blocks: The blocks that take part.
        of: How many blocks of equal width the matrix has.
    """

    weight: str
    bias: str | None = None
    blocks: range = range(1)
    of: int = 1

    def block_widths(self, cell: Any) -> tuple[int, ...]:
        """The number of columns in each block that takes part."""
        return (getattr(cell, self.weight).shape[-1] // self.of,) * len(self.blocks)

    def columns(self, cell: Any) -> slice:
        """The columns of the weight and of the bias that take part."""
        width = self.block_widths(cell)[0]
        return slice(self.blocks.start * width, self.blocks.stop * width)

    def has_bias(self, cell: Any) -> bool:
        return self.bias is not None and getattr(cell, self.bias) is not None

    def parameters(self, cell: Any) -> tuple[Array, Array | None]:
        """The weight and the bias, cut to those columns."""
        columns = self.columns(cell)
        weight = getattr(cell, self.weight)
        heads = math.prod(weight.shape[:-2])
        of_all_heads = slice(heads * columns.start, heads * columns.stop)
        bias = getattr(cell, str(self.bias))[of_all_heads] if self.has_bias(cell) else None
        return weight[..., columns], bias


class Weights(Protocol):
    """How a cell multiplies by its matrices. It is given one of these."""

    def dot(self, product: Product, value: Array) -> Gates:
        """Returns `value @ weight + bias`."""
        ...

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        """The backward of `dot`: returns `d_value`, and notes the gradients of weight and bias."""
        ...

    def add_gradient(self, name: str, d_weight: Array) -> None:
        """Notes this row's gradient of a weight that `forward` reads as an attribute."""
        raise TypeError(f"These weights take no gradient for `{name}`.")
