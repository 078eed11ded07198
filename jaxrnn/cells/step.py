"""One step of one row as the engines run it: the cell's math, with noise, in both directions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import derived, noise, usage
from jaxrnn.cells.base import Cell
from jaxrnn.cells.noise import Noise
from jaxrnn.cells.protocol import Carry, ForwardingWeights, Gates, Product, Weights


def forward(
    cell: Cell, weights: Weights, masks: Noise, carry: Carry, from_x: Gates
) -> tuple[Carry, Array, Any]:
    """As `Cell.forward`, always with residuals."""
    weights = _with_dropout(cell, weights, masks)
    if derived.applies_to(cell):
        stepped, output, residuals = derived.forward(cell, weights, carry, from_x)
    else:
        stepped, output, residuals = cell.forward(weights, carry, from_x)
    stepped = _like(carry, stepped)
    if any(noise.zoneout_rates(cell)):
        stepped = noise.zoneout_forward(cell, masks, carry, stepped)
        if (index := usage.inspect(cell).output) is not None:
            output = jax.tree.leaves(stepped)[index]
    return stepped, output.astype(from_x[0].dtype), residuals


def backward(
    cell: Cell, weights: Weights, masks: Noise, residuals: Any, d_carry: Carry, d_output: Array
) -> tuple[Carry, Gates]:
    """As `Cell.backward`."""
    used = usage.inspect(cell)
    weights = _with_dropout(cell, weights, masks)

    def pull_back(d_carry: Carry, d_output: Array) -> tuple[Carry, Gates]:
        if derived.applies_to(cell):
            return derived.backward(cell, used.attributes, weights, residuals, d_carry, d_output)
        watching = _Watching(weights, used)
        d_old, d_from_x = cell.backward(watching, residuals, d_carry, d_output)
        watching.check_complete(cell)
        return _like(d_carry, d_old), tuple(d_from_x)

    if not any(noise.zoneout_rates(cell)):
        return pull_back(d_carry, d_output)
    if used.output is not None:
        parts, structure = jax.tree.flatten(d_carry)
        parts[used.output] += d_output
        d_carry, d_output = structure.unflatten(parts), jnp.zeros_like(d_output)
    d_kept, d_stepped = noise.zoneout_backward(cell, masks, d_carry)
    d_old, d_from_x = pull_back(d_stepped, d_output)
    return jax.tree.map(jnp.add, d_kept, d_old), d_from_x


def _with_dropout(cell: Cell, weights: Weights, masks: Noise) -> Weights:
    if masks.recurrent is None:
        return weights
    return noise.RecurrentDropout(weights, masks.recurrent, cell.recurrent_dropout)


def _like(carry: Carry, other: Carry) -> Carry:
    """Gives `other` the containers and the dtype of `carry`, as a loop needs."""
    parts, structure = jax.tree.flatten(carry)
    pairs = zip(jax.tree.leaves(other), parts, strict=True)
    return structure.unflatten(jnp.asarray(new, old.dtype) for new, old in pairs)


class _Watching(ForwardingWeights):
    """Notices a weight that a hand-written backward forgets, which would silently never learn."""

    def __init__(self, inner: Weights, used: usage.Usage) -> None:
        super().__init__(inner)
        self._missed = {product.weight for product in used.products} | set(used.attributes)

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        self._missed.discard(product.weight)
        return super().dot_t(product, value, d_result)

    def add_gradient(self, name: str, d_weight: Array) -> None:
        self._missed.discard(name)
        super().add_gradient(name, d_weight)

    def check_complete(self, cell: Cell) -> None:
        if self._missed:
            raise NotImplementedError(
                f"{type(cell).__name__} has weights that its `backward` gives no gradient: "
                f"{sorted(self._missed)}. Call `weights.dot_t` for each product, and "
                "`weights.add_gradient` for each weight that `forward` reads for itself."
            )
