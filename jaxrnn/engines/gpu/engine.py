"""The JAX side of the GPU engine. The kernel has what is sequential, and XLA the large products."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Carry, Cell, Product
from jaxrnn.engines import xla
from jaxrnn.engines.common import Flags, ProductGradient, Settings, Unsupported, cell_gradient
from jaxrnn.engines.gpu import plan
from jaxrnn.engines.gpu.launch import launch
from jaxrnn.engines.gpu.loop import Results
from jaxrnn.engines.gpu.pointwise import OPERATIONS
from jaxrnn.engines.gpu.program import Columns, Program
from jaxrnn.engines.products import Products, where
from jaxrnn.engines.symbolic import graph
from jaxrnn.engines.symbolic.nodes import Node
from jaxrnn.engines.symbolic.tracing import Trace

_ALLOW_TF32 = ("default", "high", "bfloat16", "tensorfloat32")
_PRECISIONS = {
    "bfloat16": (*_ALLOW_TF32, "highest", "float32", "BF16_BF16_F32"),
    "float16": (*_ALLOW_TF32, "highest", "float32", "F16_F16_F32"),
    "float32": (*_ALLOW_TF32, "TF32_TF32_F32"),
}


def forward(
    settings: Settings, cell: Cell, carry: Carry, inputs: Array, flags: Flags, *, save: bool
) -> tuple[Carry, Array, Any]:
    """As `xla.forward`."""
    if 0 in inputs.shape:  # There is nothing to launch.
        return xla.forward(settings, cell, carry, inputs, flags, save=save)
    call = _Call(settings, cell, inputs, flags)
    step = graph.forward_step(cell, call.noise_widths, OPERATIONS)
    saved, form = jax.tree.flatten(step.residuals if save else None)

    results = call.run(
        step.trace,
        carries=(step.carry, step.next_carry, carry),
        reads={step.from_x: call.products.multiply(cell.input_product, call.inputs)}
        | _one_each(step.noise, call.noise),
        writes=[(node,) for node in (step.output, *saved)],
        totals=[],
        transposed=False,
    )
    outputs, *residuals = results.writes
    outputs = call.sequence(outputs.astype(inputs.dtype))
    return call.carry_like(carry, results), outputs, call.split(form.unflatten(residuals), 1)


def backward(
    settings: Settings,
    cell: Cell,
    inputs: Array,
    flags: Flags,
    residuals: Any,
    d_carry: Carry,
    d_outputs: Array | None,
    *,
    input_gradient: bool,
) -> tuple[Cell, Carry, Array | None]:
    """As `xla.backward`."""
    if 0 in inputs.shape:
        operands = inputs, flags, residuals, d_carry, d_outputs
        return xla.backward(settings, cell, *operands, input_gradient=input_gradient)
    call = _Call(settings, cell, inputs, flags)
    if d_outputs is None:
        d_outputs = jnp.zeros((*inputs.shape[:-1], cell.out_features), inputs.dtype)
    step = graph.backward_step(cell, call.noise_widths, OPERATIONS)
    reads = _one_each(
        (step.residuals, step.d_output, step.noise),
        (call.merge(residuals, 1), call.time_first(d_outputs), call.noise),
    )

    # A weight's gradient needs what it multiplied, often a residual, and the result's cotangents.
    products = step.trace.products
    cotangents = [(cell.input_product, step.d_from_x), *((p.product, p.operands) for p in products)]
    values = [(p.value,) for p in products]
    wanted = [columns for _, columns in cotangents] + [v for v in values if v not in reads]
    wanted = list(dict.fromkeys(wanted))
    summed = [node for product, nodes in cotangents if product.has_bias(cell) for node in nodes]
    summed += [node for _, gradient in step.gradients for node in gradient.totals]
    summed = list(dict.fromkeys(summed))

    results = call.run(
        step.trace,
        carries=(step.d_next_carry, step.d_carry, d_carry),
        reads=reads,
        writes=wanted,
        totals=summed,
        transposed=True,
    )
    arrays = reads | dict(zip(wanted, results.writes, strict=True))
    totals = {node: rows.sum(0) for node, rows in zip(summed, results.totals, strict=True)}

    def gradient(value: Array, product: Product, columns: Columns) -> ProductGradient:
        d_weight = call.products.weight_gradient(where(call.flags.live, value), arrays[columns])
        d_bias = jnp.concatenate([totals[n] for n in columns]) if product.has_bias(cell) else None
        return ProductGradient(product, d_weight, d_bias)

    multiplied = [call.inputs, *(arrays[value] for value in values)]
    gradients = [gradient(v, *pair) for v, pair in zip(multiplied, cotangents, strict=True)]
    known = step.trace.known(cell) | totals
    attributes = [(name, d_weight.compute(known)) for name, d_weight in step.gradients]
    d_inputs = None
    if input_gradient:
        d_inputs = call.products.pull_back(cell.input_product, arrays[step.d_from_x])
        d_inputs = call.sequence(where(call.flags.live, d_inputs).astype(inputs.dtype))
    return cell_gradient(cell, gradients, attributes), call.carry_like(d_carry, results), d_inputs


def _one_each(nodes: Any, arrays: Any) -> dict[Columns, Array]:
    pairs = zip(jax.tree.leaves(nodes), jax.tree.leaves(arrays), strict=True)
    return {(node,): array for node, array in pairs}


class _Call:
    """A call as the kernel sees it: time first, and one batch axis."""

    def __init__(self, settings: Settings, cell: Cell, inputs: Array, flags: Flags) -> None:
        if inputs.dtype.name not in _PRECISIONS:
            raise Unsupported(f"the GPU kernel takes {', '.join(_PRECISIONS)}, not {inputs.dtype}")
        if settings.precision not in _PRECISIONS[inputs.dtype.name]:
            raise Unsupported(
                f"the GPU kernel has no matmul precision {settings.precision} for {inputs.dtype}"
            )
        self._settings, self._cell, self._time_axis = settings, cell, settings.time_axis(inputs)
        self._batch = list(inputs.shape[:-1])
        del self._batch[self._time_axis]
        self.inputs, self.flags = self.time_first((inputs, flags))
        self.products = Products(cell, inputs, settings.precision)
        self.noise_widths = jax.tree.map(lambda mask: mask.shape[-1], flags.noise)
        self.noise = jax.tree.map(lambda mask: mask.astype(inputs.dtype), self.flags.noise)

    def run(
        self,
        trace: Trace,
        *,
        carries: tuple[Any, Any, Carry],
        reads: dict[Columns, Array],
        writes: list[Columns],
        totals: list[Node],
        transposed: bool,
    ) -> Results:
        """Runs the kernel. `transposed` is the backward's way, in time and in the products.

        `carries` are the nodes before a step, those after it, and the first step's arrays.
        """
        cell, hidden, known = self._cell, self._cell.hidden_features, trace.known(self._cell)
        before, after, carry = map(jax.tree.leaves, carries)
        program = Program(before, after, list(reads), writes, totals, trace.products, trace.shared)
        chosen = plan.choose(program, hidden, self.inputs.dtype)
        parameters = [product.product.parameters(cell) for product in trace.products]
        return launch(
            program,
            chosen,
            self.flags,
            self.merge(carry, 0),
            list(reads.values()),
            [jnp.broadcast_to(n.source.compute(known), hidden).astype("f") for n in trace.shared],
            [(weight, None) if transposed else (weight.T, bias) for weight, bias in parameters],
            down=self._settings.reverse != transposed,
        )

    def merge(self, tree: Any, axis: int) -> Any:
        """Reshapes the batch axes, which begin at `axis`, into one."""
        rows, after = math.prod(self._batch), axis + len(self._batch)
        return jax.tree.map(lambda a: a.reshape(*a.shape[:axis], rows, *a.shape[after:]), tree)

    def split(self, tree: Any, axis: int) -> Any:
        """The inverse of `merge`."""
        return jax.tree.map(lambda a: a.reshape(*a.shape[:axis], *self._batch, a.shape[-1]), tree)

    def time_first(self, tree: Any) -> Any:
        return self.merge(jax.tree.map(lambda a: jnp.moveaxis(a, self._time_axis, 0), tree), 1)

    def sequence(self, array: Array) -> Array:
        """The inverse of `time_first`."""
        return jnp.moveaxis(self.split(array, 1), 0, self._time_axis)

    def carry_like(self, carry: Carry, results: Results) -> Carry:
        return jax.tree.structure(carry).unflatten(self.split(results.carry, 0))
