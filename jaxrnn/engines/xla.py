"""The time loop as a `lax.scan`. This is the definition, which a kernel only makes faster.

A row that is not live still goes through the cell's math, from zeros. That may give NaN, which
would survive a zero cotangent, so every path from such a row to a gradient has a `where` on it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.cells import Carry, Cell, Gates, Product, step
from jaxrnn.engines.common import Flags, Settings, carry_dtype, cell_gradient, is_small
from jaxrnn.engines.products import Products, where


class Arrangement(NamedTuple):
    """How a platform likes its scan. No result depends on it, but for rounding.

    Attributes:
        hoists: Whether the input product covers all steps, before the loop.
        loop: Stands in for `lax.scan`.
    """

    hoists: bool = False
    loop: Callable[..., tuple[Carry, Any]] = lax.scan


_PLAIN = Arrangement()


def forward(
    settings: Settings,
    cell: Cell,
    carry: Carry,
    inputs: Array,
    flags: Flags,
    *,
    save: bool,
    arrangement: Arrangement = _PLAIN,
) -> tuple[Carry, Array, Any]:
    """Returns the final carry, the outputs and, with `save`, the residuals."""
    time_axis = settings.time_axis(inputs)
    inputs, flags = _time_first((inputs, flags), time_axis)
    products = Products(cell, inputs, settings.precision)
    frames = inputs
    if arrangement.hoists:
        frames = products.multiply(cell.input_product, where(flags.live, inputs))

    def advance(carry: Carry, frame: Array, flags: Flags) -> tuple[Carry, Any]:
        weights = _RowWeights(products, flags.live)
        read = jax.tree.map(lambda w: _guard(flags.live, w) if is_small(w, cell) else w, cell)
        if arrangement.hoists:
            from_x = tuple(jnp.split(frame, len(cell.input_product.blocks)))
        else:
            from_x = weights.dot(cell.input_product, frame)
        carry, output, residuals = step.forward(read, weights, flags.noise, carry, from_x)
        return carry, (output.astype(inputs.dtype), residuals if save else None)

    carry, (outputs, residuals) = _walk(
        advance, carry, frames, flags, arrangement, down=settings.reverse
    )
    return carry, jnp.moveaxis(where(flags.live, outputs), 0, time_axis), residuals


def backward(
    settings: Settings,
    cell: Cell,
    inputs: Array,
    flags: Flags,
    residuals: Any,
    d_carry: Carry,
    d_outputs: Array | None,
    *,
    input_gradient: bool,
    arrangement: Arrangement = _PLAIN,
) -> tuple[Cell, Carry, Array | None]:
    """Returns the gradients of the cell, the initial carry and, if asked, the inputs.

    Only the carry's gradient is sequential. The others are large products after the loop.
    """
    time_axis = settings.time_axis(inputs)
    inputs, flags, d_outputs = _time_first((inputs, flags, d_outputs), time_axis)
    products = Products(cell, inputs, settings.precision)
    used: list[Product] = []
    names: list[str] = []  # Both are filled when `retreat` is traced.

    def retreat(d_carry: Carry, saved: tuple[Any, Any], flags: Flags) -> tuple[Carry, Any]:
        residuals, d_output = saved
        if d_output is None:
            d_output = jnp.zeros_like(jax.tree.leaves(d_carry)[0], shape=cell.out_features)
        weights = _RowWeights(products, flags.live)
        d_carry, d_from_x = step.backward(cell, weights, flags.noise, residuals, d_carry, d_output)
        used[:] = [product for product, _, _ in weights.pulled_back]
        names[:] = [name for name, _ in weights.gradients]
        # Often the recurrent product has the input product's cotangents: stack those once.
        terms = [
            (value, None if _same(d_result, d_from_x) else jnp.concatenate(d_result))
            for _, value, d_result in weights.pulled_back
        ]
        stacked = jnp.concatenate(d_from_x), terms, [d_weight for _, d_weight in weights.gradients]
        return d_carry, where(flags.live, stacked)

    d_outputs = jax.tree.map(lambda d: where(flags.live, d).astype(carry_dtype(inputs)), d_outputs)
    d_carry, (d_from_x, terms, d_attributes) = _walk(
        retreat, d_carry, (residuals, d_outputs), flags, arrangement, down=not settings.reverse
    )

    gradients = [products.gradient(cell.input_product, where(flags.live, inputs), d_from_x)]
    for product, (values, d_results) in zip(used, terms, strict=True):
        gradients.append(
            products.gradient(product, values, d_from_x if d_results is None else d_results)
        )
    totals = [d_weight.sum(range(inputs.ndim - 1)) for d_weight in d_attributes]
    d_inputs = None
    if input_gradient:
        d_inputs = where(flags.live, products.pull_back(cell.input_product, d_from_x))
        d_inputs = jnp.moveaxis(d_inputs.astype(inputs.dtype), 0, time_axis)
    return cell_gradient(cell, gradients, zip(names, totals, strict=True)), d_carry, d_inputs


def _walk(
    step_row: Callable[[Carry, Any, Flags], tuple[Carry, Any]],
    carry: Carry,
    sequences: Any,
    flags: Flags,
    arrangement: Arrangement,
    *,
    down: bool,
) -> tuple[Carry, Any]:
    """Scans every row up or down the time axis. Both passes obey the flags by this one rule."""
    step_rows = step_row
    for _ in jax.tree.leaves(carry)[0].shape[:-1]:
        step_rows = jax.vmap(step_rows)

    def masked_step(carry: Carry, at_t: tuple[Any, Flags]) -> tuple[Carry, Any]:
        frame, flags = at_t
        keep = None if flags.reset is None else ~flags.reset
        if not down:
            carry = where(keep, carry)
        stepped, results = step_rows(where(flags.live, carry), frame, flags)
        carry = where(flags.live, stepped, carry)
        return where(keep, carry) if down else carry, results

    return arrangement.loop(masked_step, carry, (sequences, flags), reverse=down)


def _guard(live: Array | None, value: Array) -> Array:
    """`value` itself, but no derivative passes in a row that is not live."""
    return where(live, value, lax.stop_gradient(value))


def _time_first(sequences: Any, time_axis: int) -> Any:
    return jax.tree.map(lambda sequence: jnp.moveaxis(sequence, time_axis, 0), sequences)


def _same(some: Gates, others: Gates) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


class _RowWeights:
    """The `Weights` of one row at one step."""

    def __init__(self, products: Products, live: Array | None) -> None:
        self._products, self._live = products, live
        self.pulled_back: list[tuple[Product, Array, Gates]] = []
        self.gradients: list[tuple[str, Array]] = []

    def dot(self, product: Product, value: Array) -> Gates:
        result = self._products.multiply(product, where(self._live, value))
        return tuple(jnp.split(_guard(self._live, result), len(product.blocks)))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        self.pulled_back.append((product, value, d_result))
        return self._products.pull_back(product, jnp.concatenate(d_result))

    def add_gradient(self, name: str, d_weight: Array) -> None:
        self.gradients.append((name, d_weight))
