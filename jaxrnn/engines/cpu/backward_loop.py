"""The backward kernel. For each chunk: the steps, then the large products.

The gradients of the weights grow chunk by chunk, while the gates' cotangents are still in cache.
Each task has its own, and JAX adds them up in order, so the bits never depend on timing.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn.cells import Cell, Product
from jaxrnn.engines.cpu import graph, pointwise, tiles
from jaxrnn.engines.cpu.code import Int
from jaxrnn.engines.cpu.handler import Buffer, Kernel, Task
from jaxrnn.engines.cpu.layout import Layout, Packed, Route, packed_buffers
from jaxrnn.engines.cpu.plan import Per, Planner, Table, TableProduct
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Matrix
from jaxrnn.engines.cpu.walk import Walk

CHUNK_TOKENS = 160  # Each chunk rewrites the weight gradients, and a longer one leaves the cache.


class Operands(NamedTuple):
    route: Route
    weights: list[Packed]
    d_carry: Any
    inputs: Any
    residuals: Any
    d_outputs: Any


class Results(NamedTuple):
    gradients: list[Packed]
    d_carry: Any
    d_inputs: Any
    scratch: Any


class BackwardLoop:
    """Generates the backward kernel for cells of one form.

    Attributes:
        kernel: From `Operands` to `Results`, which hold `d_inputs` only with `input_gradient`.
        products: What each of `Operands.weights` is for. They are transposed, and have no bias.
        gradients: What each of `Results.gradients` is of. They have an axis for tasks.
    """

    def __init__(self, cell: Cell, target: Target, time_major: bool, input_gradient: bool) -> None:
        step = graph.backward_step(cell)
        planner = Planner(step.d_next_carry)
        residuals = jax.tree.map(lambda node: planner.read(Per.RESIDUAL, node), step.residuals)
        d_outputs = planner.read(Per.FRAME, step.d_output)

        # Both sides of each product are kept for the whole chunk, for its weight's gradient.
        self.products: list[TableProduct] = []
        self.gradients: list[WeightGradient] = []
        for product in step.products:
            planned = planner.multiply(product, Per.CHUNK_TOKEN)
            values = planner.write(Per.CHUNK_TOKEN, product.value)
            self.products.append(planned)
            self.gradients.append(WeightGradient(cell, planned.product, values, planned.operand))

        self._inputs = planner.table(Per.FRAME, cell.in_features)
        self._x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
        d_from_x = planner.write(Per.CHUNK_TOKEN, *step.d_from_x)
        self.gradients.append(WeightGradient(cell, cell.input_product, self._x, d_from_x))

        # Once `x` has served the weight's gradient, the inputs' gradient can take its place.
        self._pull_back = TableProduct(cell.input_product, d_from_x, self._x)
        self._d_inputs = None
        if input_gradient:
            self._d_inputs = planner.table(Per.FRAME, cell.in_features)
            self.products.append(self._pull_back)

        self._layout = layout = Layout(
            planner.finish(step.d_carry),
            self.products,
            biases=False,
            time_major=time_major,
            chunk_tokens=CHUNK_TOKENS,
        )
        operands = Operands(
            route=layout.route,
            weights=[layout.weights[planned] for planned in self.products],
            d_carry=layout.carry_in,
            inputs=layout.buffers(self._inputs),
            residuals=layout.buffers(residuals),
            d_outputs=layout.buffers(d_outputs),
        )
        results = Results(
            gradients=[gradient.totals for gradient in self.gradients],
            d_carry=layout.carry_out,
            d_inputs=layout.buffers(self._d_inputs),
            scratch=layout.scratch,
        )
        self.kernel = Kernel("backward", target, operands, results, self._write_task)

    def _write_task(self, task: Task) -> None:
        walk = Walk(task, self._layout)
        for gradient in self.gradients:
            gradient.start(task, walk)
        with walk.groups(), walk.chunks() as chunk:
            walk.run_steps(chunk)
            walk.copy_tokens(chunk, self._inputs, self._x)
            for gradient in self.gradients:
                gradient.add(task, walk, chunk.tokens)
            if self._d_inputs is not None:
                walk.multiply(self._pull_back, chunk.tokens)
                walk.copy_tokens(chunk, self._x, self._d_inputs)
                walk.zero_padding(chunk, [self._d_inputs])


class WeightGradient:
    """A task's running totals of `valuesᵀ @ cotangents` and, for a bias, `onesᵀ @ cotangents`."""

    def __init__(self, cell: Cell, product: Product, values: Table, cotangents: Table) -> None:
        self.product, self._values, self._cotangents = product, values, cotangents
        has_bias = getattr(cell, product.bias) is not None
        forward = TableProduct(product, values, cotangents)
        self.totals = packed_buffers(forward, "tasks", bias=has_bias)

    def start(self, task: Task, walk: Walk) -> None:
        for total in jax.tree.leaves(self.totals):
            pointwise.zero(task.own_part(total), total.floats_per_task)
        # Products read whole panels, but steps write only the width of a line.
        width = self._cotangents.width
        if rest := -width % PANEL:
            with task.code.range(0, CHUNK_TOKENS) as token:
                pointwise.zero(walk.matrix(self._cotangents, 1).at(token, width), rest)

    def add(self, task: Task, walk: Walk, tokens: Int) -> None:
        def add_to(total: Buffer, left: Matrix, rows: int) -> None:
            out = tiles.packed(task.own_part(total), rows)
            right = walk.matrix(self._cotangents, PANEL)
            panels = tiles.count_panels(self._cotangents.width)
            tiles.multiply(task.target, out, out, left, right, rows, tokens, panels)

        add_to(self.totals.weight, walk.matrix(self._values, 1).transposed(), self._values.width)
        if self.totals.bias is not None:
            ones = Matrix(task.code.constant(np.float32(1).tobytes()), 0, 0)
            add_to(self.totals.bias, ones, 1)
