"""What all engines are given, and the parts of their work that need no time loop.

An engine is a module with two functions, on a cell whose weights have the carry's dtype:

    forward(settings, cell, carry, inputs, flags, *, save) -> (carry, outputs, residuals)
    backward(settings, cell, inputs, flags, residuals, d_carry, d_outputs, *, input_gradient)
        -> (d_cell, d_carry, d_inputs)

One engine's forward can meet another's backward, so residuals have one layout: the pytree that
the cell saves, each array `[time, *batch, width]`, and finite at steps that are not live.
"""

import copy
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Cell, Product

Implementation = Literal["auto", "kernel", "xla", "autodiff"]


class Settings(NamedTuple):
    """The static part of a call."""

    implementation: Implementation
    reverse: bool
    time_major: bool
    precision: str

    def time_axis(self, sequence: Array) -> int:
        """The time axis of inputs or outputs, which is also that of their flags."""
        return 0 if self.time_major else sequence.ndim - 2


class Flags(NamedTuple):
    """Booleans shaped like the inputs without their last axis.

    Attributes:
        live: The steps to run. `None` means all.
        reset: The steps `t` for which the carry is zeroed between `t - 1` and `t`. So a walk up
            the time axis zeroes it before step `t`, and a walk down after. `None` means none.
    """

    live: Array | None
    reset: Array | None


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
    d_weight: Array
    d_bias: Array | None


def carry_dtype(inputs: Array) -> jnp.dtype:
    """The dtype of the carry, of gate math and of sums: at least float32."""
    return jnp.dtype(jnp.float64 if inputs.dtype == jnp.float64 else jnp.float32)


def cell_gradient(cell: Cell, gradients: Iterable[ProductGradient]) -> Cell:
    """Gathers the gradients of a cell's products into a cell of gradients."""
    totals: dict[str, Array] = {}
    for product, d_weight, d_bias in gradients:
        columns = product.columns(cell)
        for name, part in [(product.weight, d_weight), (product.bias, d_bias)]:
            if part is not None:
                primal = getattr(cell, name)
                margins = (columns.start, primal.shape[-1] - columns.stop)
                whole = jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [margins])
                totals[name] = totals[name] + whole if name in totals else whole
    if len(totals) != len(jax.tree.leaves(cell)):
        raise NotImplementedError(
            f"{type(cell).__name__} has weights that its `backward` gives no gradient: it reaches "
            f'only {sorted(totals)}. Use `implementation="autodiff"`.'
        )
    d_cell = copy.copy(cell)
    vars(d_cell).update(totals)
    return d_cell
