"""The forward kernel. For each chunk: one large input product, then the steps."""

from typing import Any, NamedTuple

import jax

from jaxrnn.cells import Cell, Noise
from jaxrnn.engines.cpu.handler import Kernel, Task
from jaxrnn.engines.cpu.layout import Layout, Packed, Route
from jaxrnn.engines.cpu.plan import Per, Planner, TableProduct
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.vector_math import OPERATIONS
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.engines.symbolic import graph

CHUNK_TOKENS = 96  # Enough rows for the input product to run at full speed.


class Operands(NamedTuple):
    route: Route
    weights: list[Packed]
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
        products: What each of `Operands.weights` is for.
        trace: Says what `Operands.shared` holds.
    """

    def __init__(
        self, cell: Cell, noise_widths: Noise, target: Target, time_major: bool, save: bool
    ) -> None:
        step = graph.forward_step(cell, noise_widths, OPERATIONS)
        self.trace = trace = step.trace
        planner = Planner(step.carry, step.noise, trace.shared)

        # Inputs are gathered into `x`, which is multiplied a chunk at a time.
        self._inputs = planner.table(Per.FRAME, cell.in_features)
        self._x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
        from_x = planner.read(Per.CHUNK_TOKEN, *step.from_x)
        self._input_product = TableProduct(cell.input_product, self._x, from_x)

        recurrent = [planner.multiply(product, Per.STEP_TOKEN) for product in trace.products]
        self._outputs = planner.write(Per.FRAME, step.output)
        saved = step.residuals if save else None
        self._residuals = jax.tree.map(lambda node: planner.write(Per.RESIDUAL, node), saved)

        self.products = [self._input_product, *recurrent]
        self._layout = layout = Layout(
            planner.finish(step.next_carry),
            self.products,
            biases=True,
            time_major=time_major,
            chunk_tokens=CHUNK_TOKENS,
        )
        operands = Operands(
            route=layout.route,
            weights=[layout.weights[planned] for planned in self.products],
            shared=layout.shared,
            noise=layout.noise,
            carry=layout.carry_in,
            inputs=layout.buffers(self._inputs),
        )
        results = Results(
            carry=layout.carry_out,
            outputs=layout.buffers(self._outputs),
            residuals=layout.buffers(self._residuals),
            scratch=layout.scratch,
        )
        self.kernel = Kernel("forward", target, operands, results, self._write_task)

    def _write_task(self, task: Task) -> None:
        walk = Walk(task, self._layout)
        with walk.groups(), walk.chunks() as chunk:
            walk.copy_tokens(chunk, self._inputs, self._x)
            walk.multiply(self._input_product, chunk.tokens)
            walk.run_steps(chunk)
            walk.zero_padding(chunk, jax.tree.leaves((self._outputs, self._residuals)))
