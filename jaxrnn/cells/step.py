"""A `Cell` as a step function of one row: its products, its math and its noise."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import noise
from jaxrnn.cells.base import Cell
from jaxrnn.cells.noise import Noise
from jaxrnn.cells.protocol import Carry, Gates
from jaxrnn.cells.weights import RowWeights
from jaxrnn.checks import describe
from jaxrnn.graphs.nodes import ordered
from jaxrnn.graphs.rules import with_backward
from jaxrnn.graphs.tracing import Traced, trace


def advance(
    cell: Cell, masks: Noise, carry: Carry, x: Array, *, by_hand: bool
) -> tuple[Any, Array]:
    """Returns the next carry and the output. Only `by_hand` is the cell's `backward` used."""
    from_x = RowWeights(cell, x.dtype, None, by_hand=by_hand).dot(cell.input_product, x)
    if cell._reads_input:
        from_x = *from_x, x.astype(from_x[0].dtype)
    calls: collections.Counter[tuple[str, int]] = collections.Counter()

    # The cell comes twice, to tell what `forward` reads for itself from what it has multiplied.
    def forward(carry: Carry, from_x: Gates, multiplied: Cell, read: Cell, keep: Any) -> Any:
        weights = RowWeights(multiplied, x.dtype, keep, by_hand=by_hand)
        stepped, output, *rest = _checked(cell, read.forward(weights, carry, from_x))
        calls.update(weights.calls)
        results = _like(carry, stepped), output.astype(from_x[0].dtype)
        return results, rest[0] if has_backward(cell) else ()

    def backward(args: Any, residuals: Any, d_results: Any) -> Any:
        carry, from_x, _, read, keep = args
        weights = RowWeights(read, x.dtype, keep, by_hand=True)
        d_carry, d_from_x = read.backward(weights, residuals, *d_results)
        missed = {name for name, _ in calls - weights.calls}
        _check_complete(cell, missed | (_attributes(traced, args) - weights.noted_attributes()))
        return _like(carry, d_carry), _like(from_x, tuple(d_from_x)), weights.gradient()

    args = carry, from_x, cell, cell, masks.recurrent
    traced = trace(forward, *args)
    if cell.recurrent_dropout and all(name != "w_h" for name, _ in calls):
        raise ValueError(
            f"`recurrent_dropout` acts where `weights.dot` multiplies by `w_h`, and "
            f"{type(cell).__name__}.forward has no such product."
        )
    if by_hand and has_backward(cell):
        stepped, output = with_backward(traced, backward, *args)
    else:
        stepped, output = traced(*args)[0]

    stepped = noise.zoneout(cell, masks, carry, stepped)
    *parts, made = traced.graph.outputs[: len(jax.tree.leaves(carry)) + 1]
    if made in parts:  # The graph has one node for equal values, however they were written.
        output = jax.tree.leaves(stepped)[parts.index(made)]
    return stepped, output.astype(x.dtype)


def has_backward(cell: Cell) -> bool:
    """A `backward` that is inherited from above `forward` was written for another."""
    nearest = next(c for c in type(cell).__mro__ if {"forward", "backward"} & vars(c).keys())
    return "backward" in vars(nearest)


def _attributes(forward: Traced, args: Any) -> set[str]:
    """The names of the weights that `forward` reads for itself."""
    read = jax.tree.structure(args).unflatten(forward.arguments)[3]
    used = set(ordered(forward.graph.outputs))
    return {path[0].name for path, weight in jax.tree.leaves_with_path(read) if weight in used}


def _like(old: Any, new: Any) -> Any:
    """Gives `new` the containers and the dtypes of `old`, as a loop needs."""
    parts, structure = jax.tree.flatten(old)
    pairs = zip(jax.tree.leaves(new), parts, strict=True)
    return structure.unflatten(jnp.asarray(one, other.dtype) for one, other in pairs)


def _checked(cell: Cell, results: Any) -> tuple[Any, ...]:
    forward = f"{type(cell).__name__}.forward"
    lengths, expected = (2, 3), "(carry, output)"
    if has_backward(cell):
        lengths, expected = (3,), "(carry, output, residuals), as it has a `backward`"
    if not isinstance(results, tuple) or len(results) not in lengths:
        raise TypeError(f"{forward} must return {expected}, got {describe(results)}.")

    shapes = [getattr(part, "shape", ()) for part in jax.tree.leaves(results[0])]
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
    return results


def _check_complete(cell: Cell, missed: set[str]) -> None:
    """A weight that a hand-written backward forgets would silently never learn."""
    if missed:
        raise NotImplementedError(
            f"{type(cell).__name__} has weights that its `backward` gives no gradient: "
            f"{sorted(missed)}. Call `weights.dot_t` for each product, and "
            "`weights.add_gradient` for each weight that `forward` reads for itself."
        )
