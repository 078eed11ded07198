"""One step of a cell, for one row, as a graph of elementwise operations and products."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from jaxrnn.cells import Cell, Noise, step
from jaxrnn.engines.symbolic.nodes import Node, Outside
from jaxrnn.engines.symbolic.tracing import SymbolicWeights, Trace


class ForwardStep(NamedTuple):
    """`step.forward`, in pytrees of nodes."""

    trace: Trace
    noise: Noise
    carry: Any
    from_x: tuple[Node, ...]
    next_carry: Any
    output: Node
    residuals: Any


class BackwardStep(NamedTuple):
    """`step.backward`, in pytrees of nodes, and the gradients that it notes by name."""

    trace: Trace
    noise: Noise
    d_next_carry: Any
    d_output: Node
    residuals: Any
    d_carry: Any
    d_from_x: tuple[Node, ...]
    gradients: list[tuple[str, Outside]]


def forward_step(cell: Cell, noise_widths: Noise, operations: Collection[str]) -> ForwardStep:
    def forward(cell: Cell, *operands: Any) -> Any:
        return step.forward(cell, SymbolicWeights(cell), *operands), ()

    trace = Trace(cell, operations)
    noise = jax.tree.map(lambda width: Node(width, boolean=True), noise_widths)
    carry = jax.tree.map(Node, cell.carry_features)
    from_x = tuple(map(Node, cell.input_product.block_widths(cell)))
    results, _ = trace.apply(forward, noise, carry, from_x)
    return ForwardStep(trace, noise, carry, from_x, *results)


def backward_step(cell: Cell, noise_widths: Noise, operations: Collection[str]) -> BackwardStep:
    names: list[str] = []  # Filled when `backward` is traced.

    def backward(cell: Cell, *operands: Any) -> Any:
        weights = SymbolicWeights(cell)
        results = step.backward(cell, weights, *operands)
        names.extend(name for name, _ in weights.gradients)
        return results, [d_weight for _, d_weight in weights.gradients]

    trace, forward = Trace(cell, operations), forward_step(cell, noise_widths, operations)
    residuals, d_next_carry, d_output = jax.tree.map(
        lambda node: Node(node.width), (forward.residuals, forward.next_carry, forward.output)
    )
    results, gradients = trace.apply(backward, forward.noise, residuals, d_next_carry, d_output)
    d_carry, d_from_x = results
    named = list(zip(names, gradients, strict=True))
    return BackwardStep(
        trace, forward.noise, d_next_carry, d_output, residuals, d_carry, d_from_x, named
    )
