"""The time loop as a `lax.scan`. This is the definition, which a kernel only makes faster."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.cells import Carry, Cell, Gates, Product
from jaxrnn.engines import sharding
from jaxrnn.engines.common import Flags, ProductGradient, Settings, carry_dtype, cell_gradient


def forward(
    settings: Settings, cell: Cell, carry: Carry, inputs: Array, flags: Flags, *, save: bool
) -> tuple[Carry, Array, Any]:
    """Returns the final carry, the outputs and, with `save`, the residuals."""
    time_axis = settings.time_axis(inputs)
    inputs, flags = _time_first((inputs, flags), time_axis)
    weights = _Weights(cell, inputs, settings.precision)

    def step(carry: Carry, x: Array) -> tuple[Carry, Any]:
        next_carry, output, residuals = cell.forward(
            weights, carry, weights.dot(cell.input_product, x)
        )
        chex.assert_trees_all_equal_shapes(next_carry, carry)
        return next_carry, (output.astype(x.dtype), residuals if save else None)

    inputs = _where(flags.live, inputs)
    carry, (outputs, residuals) = _walk(step, carry, inputs, flags, down=settings.reverse)
    return carry, jnp.moveaxis(_where(flags.live, outputs), 0, time_axis), residuals


def backward(
    settings: Settings,
    cell: Cell,
    inputs: Array,
    flags: Flags,
    residuals: Any,
    d_carry: Carry,
    d_outputs: Array,
    *,
    input_gradient: bool,
) -> tuple[Cell, Carry, Array | None]:
    """Returns the gradients of the cell, the initial carry and, if asked, the inputs.

    Only the carry's gradient is sequential. The others are large products after the loop.
    """
    time_axis = settings.time_axis(inputs)
    inputs, flags, d_outputs = _time_first((inputs, flags, d_outputs), time_axis)
    weights = _Weights(cell, inputs, settings.precision)
    products: list[Product] = []  # Filled when `step` is traced.

    def step(d_carry: Carry, saved: tuple[Any, Array]) -> tuple[Carry, Any]:
        residuals, d_output = saved
        noting = _Weights(cell, inputs, settings.precision)
        d_carry, d_from_x = cell.backward(noting, residuals, d_carry, d_output)
        products[:] = [product for product, _, _ in noting.noted]
        # Often the recurrent product has the input product's cotangent: stack that once.
        terms = [
            (value, None if d_result is d_from_x else jnp.concatenate(d_result, -1))
            for _, value, d_result in noting.noted
        ]
        return d_carry, (jnp.concatenate(d_from_x, -1), terms)

    d_outputs = _where(flags.live, d_outputs).astype(carry_dtype(inputs))
    d_carry, (d_from_x, terms) = _walk(
        step, d_carry, (residuals, d_outputs), flags, down=not settings.reverse
    )

    gradients = [weights.gradient(cell.input_product, _where(flags.live, inputs), d_from_x)]
    for product, (values, d_results) in zip(products, terms, strict=True):
        gradients.append(
            weights.gradient(product, values, d_from_x if d_results is None else d_results)
        )
    d_inputs = None
    if input_gradient:
        d_inputs = _where(flags.live, weights.pull_back(cell.input_product, d_from_x))
        d_inputs = jnp.moveaxis(d_inputs.astype(inputs.dtype), 0, time_axis)
    return cell_gradient(cell, gradients), d_carry, d_inputs


def _walk(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    sequences: Any,
    flags: Flags,
    *,
    down: bool,
) -> tuple[Carry, Any]:
    """Scans `step` up or down the time axis. Both passes obey the flags through this one rule."""

    def masked_step(carry: Carry, at_t: tuple[Any, Flags]) -> tuple[Carry, Any]:
        frame, (live, reset) = at_t
        keep = None if reset is None else ~reset
        if not down:
            carry = _where(keep, carry)
        # Rows that are not live step from zeros. A NaN there would survive a zero cotangent.
        stepped, results = step(_where(live, carry), frame)
        carry = _where(live, stepped, carry)
        return _where(keep, carry) if down else carry, results

    return lax.scan(masked_step, carry, (sequences, flags), reverse=down)


def _where(flag: Array | None, values: Any, others: Any = None) -> Any:
    """Takes the rows of `values` where `flag` is true or `None`, and `others` or zero elsewhere."""
    if flag is None:
        return values
    if others is None:
        return jax.tree.map(lambda value: jnp.where(flag[..., None], value, 0), values)
    return jax.tree.map(lambda *pair: jnp.where(flag[..., None], *pair), values, others)


def _time_first(sequences: Any, time_axis: int) -> Any:
    return jax.tree.map(lambda sequence: jnp.moveaxis(sequence, time_axis, 0), sequences)


class _Weights:
    """A cell's products, with operands in the dtype of the inputs and sums in the carry's."""

    def __init__(self, cell: Cell, inputs: Array, precision: str) -> None:
        self.cell = cell
        self.operand_dtype = inputs.dtype
        self.sum_dtype = carry_dtype(inputs)
        self.precision = precision
        self.noted: list[tuple[Product, Array, Gates]] = []

    def dot(self, product: Product, value: Array) -> Gates:
        weight, bias = product.parameters(self.cell)
        result = self._contract(value, weight, ([value.ndim - 1], [0]))
        if bias is not None:
            result += lax.broadcast_to_rank(bias, result.ndim)
        return tuple(jnp.split(result, len(product.blocks), axis=-1))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        self.noted.append((product, value, d_result))
        return self.pull_back(product, jnp.concatenate(d_result, -1))

    def pull_back(self, product: Product, d_result: Array) -> Array:
        weight, _ = product.parameters(self.cell)
        return self._contract(d_result, weight.T, ([d_result.ndim - 1], [0]))

    def gradient(self, product: Product, values: Array, d_results: Array) -> ProductGradient:
        tokens = list(range(values.ndim - 1))
        summed = sharding.replicated(d_results)
        d_weight = self._contract(values, d_results, (tokens, tokens), out_sharding=summed)
        d_bias = None if getattr(self.cell, product.bias) is None else d_results.sum(tokens)
        return ProductGradient(product, d_weight, d_bias)

    def _contract(
        self, left: Array, right: Array, axes: tuple[list[int], list[int]], out_sharding: Any = None
    ) -> Array:
        return lax.dot_general(
            left.astype(self.operand_dtype),
            right.astype(self.operand_dtype),
            (axes, ((), ())),
            precision=self.precision,
            preferred_element_type=self.sum_dtype,
            out_sharding=out_sharding,
        )
