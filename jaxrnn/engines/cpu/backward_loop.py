"""The backward kernel. For each chunk: the steps, then the large products."""

from typing import Any, NamedTuple

import jax

from jaxrnn.cells import Cell, Noise, Product
from jaxrnn.engines.common import ProductGradient, cell_gradient
from jaxrnn.engines.cpu.handler import Kernel, Worker
from jaxrnn.engines.cpu.layout import Layout, Route
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import Per, Planner, Table, TableProduct
from jaxrnn.engines.cpu.products import Parameters, Products
from jaxrnn.engines.cpu.splitting import Weights
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.totals import Total, Totals
from jaxrnn.engines.cpu.vector_math import OPERATIONS
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.engines.symbolic import graph

# A chunk should stay in cache, but each rewrites the weight gradients, which may themselves not.
CHUNK_TOKENS = 160
LONG_CHUNK_TOKENS, LONG_FROM_WEIGHTS = 384, 2**21


class Operands(NamedTuple):
    route: Route
    weights: list[Parameters]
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
            Without `outputs_used`, `d_outputs` is one line that serves for all steps.
        products: Gives `Operands.weights`.
        trace: Gives `Operands.shared`.
    """

    def __init__(
        self,
        cell: Cell,
        noise_widths: Noise,
        target: Target,
        dtype: str,
        time_major: bool,
        input_gradient: bool,
        outputs_used: bool = True,
    ) -> None:
        step = graph.backward_step(cell, noise_widths, OPERATIONS)
        self.trace = trace = step.trace
        weights = Weights.of(cell)
        self._step_members = weights.step_members
        chunk = CHUNK_TOKENS if weights.total < LONG_FROM_WEIGHTS else LONG_CHUNK_TOKENS
        planner = Planner(step.d_next_carry, step.noise, trace.shared)
        residuals = jax.tree.map(lambda node: planner.read(Per.RESIDUAL, node), step.residuals)
        d_outputs = planner.read(
            Per.FRAME if outputs_used else Per.CALL, step.d_output, dtype=dtype
        )

        def totals(product: Product, values: Table, cotangents: Table) -> ProductGradient:
            bias = Total(None, cotangents) if product.has_bias(cell) else None
            return ProductGradient(product, Total(values, cotangents), bias)

        # Both sides of each product are kept for the whole chunk, for its weight's gradient.
        products: list[TableProduct] = []
        self._of_products: list[ProductGradient] = []
        for product in trace.products:
            products.append(planned := planner.multiply(product, Per.CHUNK_TOKEN))
            values = planner.write(Per.CHUNK_TOKEN, product.value)
            self._of_products.append(totals(planned.product, values, planned.operand))

        self._inputs = planner.table(Per.FRAME, cell.in_features, dtype)
        self._x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
        d_from_x = planner.write(Per.CHUNK_TOKEN, *step.d_from_x)
        self._of_products.append(totals(cell.input_product, self._x, d_from_x))

        self._attributes = step.gradients
        summed = dict.fromkeys(node for _, gradient in step.gradients for node in gradient.totals)
        self._of_nodes = {n: Total(None, planner.write(Per.CHUNK_TOKEN, n)) for n in summed}

        # Once `x` has served the weight's gradient, the inputs' gradient can take its place.
        self._pull_back = TableProduct(cell.input_product, d_from_x, self._x)
        self._d_inputs = None
        if input_gradient:
            self._d_inputs = planner.table(Per.FRAME, cell.in_features, dtype)
            products.append(self._pull_back)

        plan, form = planner.finish(step.d_carry), Format.of(dtype, target)
        self._layout = layout = Layout(plan, time_major=time_major, chunk_tokens=chunk)
        self.products = Products(cell, products, form, chunk, transposed=True)
        wanted = [total for _, *pair in self._of_products for total in pair if total]
        self._totals = Totals([*wanted, *self._of_nodes.values()], form, chunk)
        operands = Operands(
            route=layout.route,
            weights=self.products.operands,
            shared=layout.shared,
            noise=layout.noise,
            d_carry=layout.carry_in,
            inputs=layout.buffers(self._inputs),
            residuals=layout.buffers(residuals),
            d_outputs=layout.buffers(d_outputs),
        )
        results = Results(
            totals=self._totals.results,
            d_carry=layout.carry_out,
            d_inputs=layout.buffers(self._d_inputs),
            scratch=(layout.scratch, self.products.scratch, self._totals.scratch),
        )
        self.kernel = Kernel("backward", target, operands, results, self._write_worker)

    def gradient(self, cell: Cell, results: Results) -> Cell:
        """The cell's gradient, from the kernel's results."""
        sums = self._totals.gather(results.totals)
        products = [ProductGradient(p, sums[w], sums.get(b)) for p, w, b in self._of_products]
        known = self.trace.known(cell) | {node: sums[of] for node, of in self._of_nodes.items()}
        attributes = [(name, gradient.compute(known)) for name, gradient in self._attributes]
        return cell_gradient(cell, products, attributes)

    def _write_worker(self, worker: Worker) -> None:
        walk = Walk(worker, self._layout)
        self.products.pack(worker)
        self._totals.start(walk)
        with walk.chunks(jax.tree.leaves(self._d_inputs)) as chunk:
            walk.run_steps(chunk, self.products.multiply, self._step_members)
            walk.copy_tokens(chunk, self._inputs, self._x)
            self._totals.add(walk, chunk.size)
            if self._d_inputs is not None:
                self.products.multiply(walk, self._pull_back, chunk)
                walk.copy_tokens(chunk, self._x, self._d_inputs)
