"""The forward kernel. For each chunk: one large input product, then the steps."""

from typing import Any, NamedTuple

import jax

from jaxrnn.cells import Cell, Noise
from jaxrnn.engines.cpu.handler import Kernel, Worker
from jaxrnn.engines.cpu.layout import Layout, Route
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import Per, Planner, TableProduct
from jaxrnn.engines.cpu.products import Parameters, Products
from jaxrnn.engines.cpu.splitting import Weights
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.vector_math import OPERATIONS
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.engines.symbolic import graph

CHUNK_TOKENS = 96  # Enough rows for the input product to run at full speed.


class Operands(NamedTuple):
    route: Route
    weights: list[Parameters]
    shared: Any
    noise: Noise
    carry: Any
    inputs: Any


class Results(NamedTuple):
    carry: Any
    outputs: Any
    residuals: Any
    scratch: Any


class ForwardLoop:
    """Generates the forward kernel for cells of one form.

    Attributes:
        kernel: From `Operands` to `Results`, which hold residuals only with `save`.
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
        save: bool,
    ) -> None:
        step = graph.forward_step(cell, noise_widths, OPERATIONS)
        self.trace = trace = step.trace
        self._step_members = Weights.of(cell).step_members
        planner = Planner(step.carry, step.noise, trace.shared)

        # Inputs are gathered into `x`, which is multiplied a chunk at a time.
        self._inputs = planner.table(Per.FRAME, cell.in_features, dtype)
        self._x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
        from_x = planner.read(Per.CHUNK_TOKEN, *step.from_x)
        self._input_product = TableProduct(cell.input_product, self._x, from_x)

        recurrent = [planner.multiply(product, Per.STEP_TOKEN) for product in trace.products]
        self._outputs = planner.write(Per.FRAME, step.output, dtype=dtype)
        saved = step.residuals if save else None
        self._residuals = jax.tree.map(lambda node: planner.write(Per.RESIDUAL, node), saved)

        plan, form = planner.finish(step.next_carry), Format.of(dtype, target)
        self._layout = layout = Layout(plan, time_major=time_major, chunk_tokens=CHUNK_TOKENS)
        products = [self._input_product, *recurrent]
        self.products = Products(cell, products, form, CHUNK_TOKENS, transposed=False)
        operands = Operands(
            route=layout.route,
            weights=self.products.operands,
            shared=layout.shared,
            noise=layout.noise,
            carry=layout.carry_in,
            inputs=layout.buffers(self._inputs),
        )
        results = Results(
            carry=layout.carry_out,
            outputs=layout.buffers(self._outputs),
            residuals=layout.buffers(self._residuals),
            scratch=(layout.scratch, self.products.scratch),
        )
        self.kernel = Kernel("forward", target, operands, results, self._write_worker)

    def _write_worker(self, worker: Worker) -> None:
        walk = Walk(worker, self._layout)
        self.products.pack(worker)
        with walk.chunks(jax.tree.leaves((self._outputs, self._residuals))) as chunk:
            walk.copy_tokens(chunk, self._inputs, self._x)
            self.products.multiply(walk, self._input_product, chunk)
            walk.run_steps(chunk, self.products.multiply, self._step_members)
