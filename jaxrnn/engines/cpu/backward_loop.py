"""The backward kernel. For each chunk: the steps, then the large products.

The gradients of the weights grow chunk by chunk, while the gates' cotangents are still in cache.
Each task has its own, and JAX adds them up in order, so the bits never depend on timing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.cells import Cell, Noise, Product
from jaxrnn.engines.common import ProductGradient, cell_gradient
from jaxrnn.engines.cpu import pointwise, tiles
from jaxrnn.engines.cpu.code import Int
from jaxrnn.engines.cpu.handler import Buffer, Kernel, Task
from jaxrnn.engines.cpu.layout import Layout, Packed, Route
from jaxrnn.engines.cpu.plan import Per, Planner, Table, TableProduct
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Matrix
from jaxrnn.engines.cpu.vector_math import OPERATIONS
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.engines.symbolic import graph

CHUNK_TOKENS = 160  # Each chunk rewrites the weight gradients, and a longer one leaves the cache.


class Operands(NamedTuple):
    route: Route
    weights: list[Packed]
    shared: Any
    noise: Noise
    d_carry: Any
    inputs: Any
    residuals: Any
    d_outputs: Any


class Results(NamedTuple):
    totals: list[Any]
    d_carry: Any
    d_inputs: Any
    scratch: Any


class BackwardLoop:
    """Generates the backward kernel for cells of one form.

    Attributes:
        kernel: From `Operands` to `Results`, which hold `d_inputs` only with `input_gradient`.
        products: What each of `Operands.weights` is for. They are transposed, and have no bias.
        trace: Says what `Operands.shared` holds.
    """

    def __init__(
        self,
        cell: Cell,
        noise_widths: Noise,
        target: Target,
        time_major: bool,
        input_gradient: bool,
    ) -> None:
        step = graph.backward_step(cell, noise_widths, OPERATIONS)
        self.trace = trace = step.trace
        planner = Planner(step.d_next_carry, step.noise, trace.shared)
        residuals = jax.tree.map(lambda node: planner.read(Per.RESIDUAL, node), step.residuals)
        d_outputs = planner.read(Per.FRAME, step.d_output)

        def totals(product: Product, values: Table, cotangents: Table) -> ProductGradient:
            bias = Total(None, cotangents) if product.has_bias(cell) else None
            return ProductGradient(product, Total(values, cotangents), bias)

        # Both sides of each product are kept for the whole chunk, for its weight's gradient.
        self.products: list[TableProduct] = []
        self._of_products: list[ProductGradient] = []
        for product in trace.products:
            planned = planner.multiply(product, Per.CHUNK_TOKEN)
            values = planner.write(Per.CHUNK_TOKEN, product.value)
            self.products.append(planned)
            self._of_products.append(totals(planned.product, values, planned.operand))

        self._inputs = planner.table(Per.FRAME, cell.in_features)
        self._x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
        d_from_x = planner.write(Per.CHUNK_TOKEN, *step.d_from_x)
        self._of_products.append(totals(cell.input_product, self._x, d_from_x))

        self._attributes = step.gradients
        summed = dict.fromkeys(node for _, gradient in step.gradients for node in gradient.totals)
        self._of_nodes = {n: Total(None, planner.write(Per.CHUNK_TOKEN, n)) for n in summed}
        self._totals = [total for _, *pair in self._of_products for total in pair if total]
        self._totals += self._of_nodes.values()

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
            shared=layout.shared,
            noise=layout.noise,
            d_carry=layout.carry_in,
            inputs=layout.buffers(self._inputs),
            residuals=layout.buffers(residuals),
            d_outputs=layout.buffers(d_outputs),
        )
        results = Results(
            totals=[total.buffer for total in self._totals],
            d_carry=layout.carry_out,
            d_inputs=layout.buffers(self._d_inputs),
            scratch=layout.scratch,
        )
        self.kernel = Kernel("backward", target, operands, results, self._write_task)

    def gradient(self, cell: Cell, results: Results) -> Cell:
        """The cell's gradient, from the kernel's results."""
        pairs = zip(self._totals, results.totals, strict=True)
        sums: dict[Any, Array] = {total: total.gather(per_task) for total, per_task in pairs}
        products = [ProductGradient(p, sums[w], sums.get(b)) for p, w, b in self._of_products]
        known = self.trace.known(cell) | {node: sums[of] for node, of in self._of_nodes.items()}
        attributes = [(name, gradient.compute(known)) for name, gradient in self._attributes]
        return cell_gradient(cell, products, attributes)

    def _write_task(self, task: Task) -> None:
        walk = Walk(task, self._layout)
        for total in self._totals:
            total.start(task, walk)
        with walk.groups(), walk.chunks() as chunk:
            walk.run_steps(chunk)
            walk.copy_tokens(chunk, self._inputs, self._x)
            for total in self._totals:
                total.add(task, walk, chunk.tokens)
            if self._d_inputs is not None:
                walk.multiply(self._pull_back, chunk.tokens)
                walk.copy_tokens(chunk, self._x, self._d_inputs)
                walk.zero_padding(chunk, [self._d_inputs])


class Total:
    """A task's running total of `valuesᵀ @ cotangents`, or of the cotangents themselves."""

    def __init__(self, values: Table | None, cotangents: Table) -> None:
        self._values, self._cotangents = values, cotangents
        self._rows = 1 if values is None else values.width
        self.buffer = Buffer(("tasks", tiles.count_panels(cotangents.width), self._rows, PANEL))

    def gather(self, per_task: Array) -> Array:
        """Adds up the tasks' totals, once the kernel has run."""
        total = tiles.unpack(functools.reduce(jnp.add, per_task), self._cotangents.width)
        return total[0] if self._values is None else total

    def start(self, task: Task, walk: Walk) -> None:
        pointwise.zero(task.own_part(self.buffer), self.buffer.floats_per_task)
        # Products read whole panels, but steps write only the width of a line.
        width = self._cotangents.width
        if rest := -width % PANEL:
            with task.code.range(0, CHUNK_TOKENS) as token:
                pointwise.zero(walk.matrix(self._cotangents, 1).at(token, width), rest)

    def add(self, task: Task, walk: Walk, tokens: Int) -> None:
        if self._values is None:
            left = Matrix(task.code.constant(np.float32(1).tobytes()), 0, 0)
        else:
            left = walk.matrix(self._values, 1).transposed()
        out = tiles.packed(task.own_part(self.buffer), self._rows)
        right = walk.matrix(self._cotangents, PANEL)
        panels = tiles.count_panels(self._cotangents.width)
        tiles.multiply(task.target, out, out, left, right, self._rows, tokens, panels)
