"""What all engines are given, and the parts of their work that need no time loop.

An engine is a module with two functions, on a cell whose weights have the carry's dtype:

    forward(settings, cell, carry, inputs, flags, *, save) -> (carry, outputs, residuals)
    backward(settings, cell, inputs, flags, residuals, d_carry, d_outputs, *, input_gradient)
        -> (d_cell, d_carry, d_inputs)

`d_outputs` is `None` if the loss depends on the final carry alone.

One engine's forward can meet another's backward, so residuals have one layout: the pytree that
the cell saves, each array `[time, *batch, width]`, and finite at steps that are not live.
"""

import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Cell, Noise, Product

Implementation = Literal["auto", "kernel", "xla", "autodiff"]


class Settings(NamedTuple):
    """The static part of a call."""

    implementation: Implementation
    reverse: bool
    time_major: bool
    precision: str
    checkpoint_every: int | None = None

    def time_axis(self, sequence: Array) -> int:
        """The time axis of inputs or outputs, which is also that of their flags."""
        return 0 if self.time_major else sequence.ndim - 2


class Flags(NamedTuple):
    """Booleans that begin with the axes of the inputs' steps and rows.

    Attributes:
        live: The steps to run. `None` means all.
        reset: The steps `t` for which the carry is zeroed between `t - 1` and `t`. So a walk up
            the time axis zeroes it before step `t`, and a walk down after. `None` means none.
        noise: The cell's masks, which have one more axis.
    """

    live: Array | None
    reset: Array | None
    noise: Noise = Noise()


class Unsupported(Exception):
    """A kernel cannot run this call, for the reason given. The scan can."""

    def for_caller(self) -> NotImplementedError:
        """The error for a caller who insists on the kernel."""
        return NotImplementedError(
            f'`implementation="kernel"` cannot run this call: {self}. '
            'With `implementation="auto"` it runs as a `lax.scan`.'
        )


class ProductGradient(NamedTuple):
    """The gradients of the columns that one product uses, summed over all steps and rows."""

    product: Product
    d_weight: Any
    d_bias: Any  # `None` if it has no bias.


def carry_dtype(inputs: Array) -> jnp.dtype:
    """The dtype of the carry, of gate math and of sums: at least float32."""
    return jnp.dtype(jnp.float64 if inputs.dtype == jnp.float64 else jnp.float32)


def cell_gradient(
    cell: Cell, products: Iterable[ProductGradient], attributes: Iterable[tuple[str, Array]]
) -> Cell:
    """Gathers gradients into a cell of them. A weight that nothing uses gets zeros."""
    terms = list(attributes)
    for product, d_weight, d_bias in products:
        columns = product.columns(cell)
        for name, part in [(product.weight, d_weight), (product.bias, d_bias)]:
            if name is not None and part is not None:
                margins = (columns.start, getattr(cell, name).shape[-1] - columns.stop)
                terms.append((name, jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [margins])))

    def total(path: Any, weight: Array) -> Array:
        parts = [part for name, part in terms if name == path[0].name]
        return functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(weight)

    return jax.tree.map_with_path(total, cell)


def is_small(weight: Array, cell: Cell) -> bool:
    """Whether each step of each row can afford a gradient of this weight of its own."""
    return weight.size <= 16 * cell.hidden_features
