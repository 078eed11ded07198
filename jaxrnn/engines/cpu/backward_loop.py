"""The backward kernel. For each chunk: the steps, then the large products.

The gradients of the weights grow chunk by chunk, while the gates' cotangents are still in cache.
Each task has its own, and JAX adds them up in order, so the bits never depend on timing.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn.cells import Cell, Product
from jaxrnn.engines.cpu import forward_loop, graph, pointwise, tiles
from jaxrnn.engines.cpu.code import Function, Int
from jaxrnn.engines.cpu.graph import Node
from jaxrnn.engines.cpu.handler import Buffer, Kernel, Sizes
from jaxrnn.engines.cpu.plan import Per, Planner, TableProduct
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Matrix, count_panels
from jaxrnn.engines.cpu.walk import Layout, Packed, Route, Walk

CHUNK_TOKENS = 160  # Each chunk rewrites the weight gradients, and a longer one leaves the cache.


class Operands(NamedTuple):
    route: Route
    weights: list[Packed]  # Transposed, and without biases.
    d_carry: Any
    inputs: Any
    residuals: Any
    d_outputs: Any


class Results(NamedTuple):
    gradients: list[Packed]
    d_carry: Any
    d_inputs: Any
    scratch: Any


class Products(NamedTuple):
    transposed: list[Product]  # Those of `Operands.weights`.
    gradients: list[Product]  # Those of `Results.gradients`.


def build(
    cell: Cell, target: Target, time_major: bool, input_gradient: bool
) -> tuple[Kernel, Products]:
    """The kernel for cells of this form, and the products that its weights and gradients are of."""
    _, _, forward_results, _ = forward_loop.trace_step(cell)
    d_next_carry, d_output, saved = jax.tree.map(lambda node: Node(node.width), forward_results)
    weights = graph.SymbolicWeights(cell)

    def step(*args: Any) -> Any:
        return cell.backward(weights, *args), [value for _, value, _ in weights.noted.values()]

    ((d_carry, d_from_x), values), multiplications = graph.trace(
        step, saved, d_next_carry, d_output
    )

    planner = Planner()
    carry = jax.tree.map(lambda node: planner.read(Per.ROW, [node]), d_next_carry)
    residuals = jax.tree.map(lambda node: planner.read(Per.RESIDUAL, [node]), saved)
    d_outputs = planner.read(Per.FRAME, [d_output])
    inputs, d_inputs = (planner.table(Per.FRAME, cell.in_features) for _ in range(2))
    x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
    recurrent = [planner.multiply(m, Per.CHUNK_TOKEN) for m in multiplications]
    # By then `x` has served the weight gradient, so the input gradient can take its place.
    to_inputs = TableProduct(cell.input_product, planner.write(Per.CHUNK_TOKEN, d_from_x), x)
    transposed = [*recurrent, to_inputs] if input_gradient else recurrent
    # The forward's products, each with its result's cotangent in place of the result.
    gradients = [TableProduct(cell.input_product, x, to_inputs.operand)] + [
        TableProduct(planned.product, planner.write(Per.CHUNK_TOKEN, (value,)), planned.operand)
        for planned, value in zip(recurrent, values, strict=True)
    ]
    leaves = jax.tree.leaves
    stages = planner.finish(leaves(carry), leaves(d_carry))
    layout = Layout(target, time_major, CHUNK_TOKENS, planner.tables, leaves(carry), stages)
    read, written = (inputs, residuals, d_outputs), d_inputs if input_gradient else None

    def task(code: Function, sizes: Sizes, index: Int, given: Operands, out: Results) -> None:
        pointers = leaves((given.inputs, given.residuals, given.d_outputs, out.d_inputs))
        arrays = dict(zip(leaves((read, written)), pointers, strict=True))
        packed = dict(zip(transposed, given.weights, strict=True))
        walk = Walk(code, layout, sizes, index, given.route, out.scratch, arrays, packed)
        totals = [
            _Total(walk, target, planned, total, index)
            for planned, total in zip(gradients, out.gradients, strict=True)
        ]

        with walk.groups(leaves(given.d_carry), leaves(out.d_carry)), walk.chunks() as chunk:
            walk.run_steps(chunk)
            walk.for_tokens(chunk, lambda token: walk.copy(inputs, x, token))
            for total in totals:
                total.add(chunk.tokens)
            if input_gradient:
                walk.multiply(to_inputs, chunk.tokens)
                walk.for_tokens(chunk, lambda token: walk.copy(x, d_inputs, token), [d_inputs])

    def panels(planned: TableProduct, depth: int) -> tuple[int, int, int]:
        return count_panels(planned.result.width), depth, PANEL

    def total(planned: TableProduct) -> Packed:
        weight, bias = (Buffer(("tasks", *panels(planned, n))) for n in (planned.operand.width, 1))
        return Packed(weight, None if getattr(cell, planned.product.bias) is None else bias)

    operands = Operands(
        layout.route(),
        [Packed(Buffer(panels(p, p.operand.width)), None) for p in transposed],
        *jax.tree.map(layout.buffer, (carry, *read)),
    )
    scratch = Buffer(("tasks", layout.scratch()[1]))
    results = Results(
        list(map(total, gradients)), *jax.tree.map(layout.buffer, (carry, written)), scratch
    )
    products = Products([p.product for p in transposed], [p.product for p in gradients])
    return Kernel("backward", target, operands, results, task), products


class _Total:
    """One task's running gradient of a product's weight and bias."""

    def __init__(
        self, walk: Walk, target: Target, planned: TableProduct, totals: Packed, task: Int
    ) -> None:
        code, values = task.code, walk.matrix(planned.operand, 1)
        self._target = target
        self._cotangents = walk.matrix(planned.result, PANEL)
        self._panels = count_panels(planned.result.width)

        # d_weight = valuesᵀ @ cotangents, and d_bias = onesᵀ @ cotangents.
        transposed = Matrix(values.address, values.column_stride, values.row_stride)
        ones = Matrix(code.constant(np.float32(1).tobytes()), 0, 0)
        self._terms: list[tuple[Matrix, Matrix, int]] = []
        for total, left, rows in zip(
            totals, (transposed, ones), (planned.operand.width, 1), strict=True
        ):
            if total is not None:
                size = self._panels * rows * PANEL
                pointwise.zero(total + task * size, size)
                self._terms.append((tiles.packed(total + task * size, rows), left, rows))

        # Products read whole panels, but steps write only a line's width.
        if padding := -planned.result.width % PANEL:
            with code.range(0, CHUNK_TOKENS) as token:
                pointwise.zero(self._cotangents.at(token, 0) + planned.result.width, padding)

    def add(self, tokens: Int) -> None:
        """Adds the share of a chunk's tokens."""
        for total, left, rows in self._terms:
            sizes = {"rows": rows, "depth": tokens, "panels": self._panels}
            tiles.multiply(self._target, total, total, left, self._cotangents, **sizes)
