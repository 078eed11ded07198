"""The JAX side of the CPU engine: packs the weights, splits the work, and calls a kernel."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Carry, Cell, Product
from jaxrnn.engines.common import Flags, Settings, Unsupported
from jaxrnn.engines.cpu import backward_loop, forward_loop, targets, tiles
from jaxrnn.engines.cpu.backward_loop import BackwardLoop
from jaxrnn.engines.cpu.forward_loop import ForwardLoop
from jaxrnn.engines.cpu.handler import Sizes
from jaxrnn.engines.cpu.layout import Packed, Route

# Waking a thread costs about as much as this many multiply-adds.
TASK_WORK = 1_000_000

# On a CPU these all mean float32. The other values name an algorithm that rounds its operands.
_PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32", "F32_F32_F32")


def forward(
    settings: Settings, cell: Cell, carry: Carry, inputs: Array, flags: Flags, *, save: bool
) -> tuple[Carry, Array, Any]:
    """As `xla.forward`."""
    batch = _Batch(settings, cell, inputs)
    loop: ForwardLoop = _generate(ForwardLoop, settings, cell, flags, save)

    def pack(product: Product) -> Packed:
        weight, bias = product.parameters(cell)
        bias = jnp.zeros_like(weight[0]) if bias is None else bias
        return Packed(tiles.pack(weight), tiles.pack(bias[None]))

    operands = forward_loop.Operands(
        batch.route(flags, down=settings.reverse),
        [pack(planned.product) for planned in loop.products],
        loop.trace.shared_line(cell),
        batch.merge(flags.noise, batch.axis),
        batch.merge(carry, 0),
        batch.merge(inputs, batch.axis),
    )
    results = loop.kernel(operands, batch.sizes)
    return (
        batch.split(results.carry, 0),
        batch.split(results.outputs, batch.axis),
        batch.split(results.residuals, 1),
    )


def backward(
    settings: Settings,
    cell: Cell,
    inputs: Array,
    flags: Flags,
    residuals: Any,
    d_carry: Carry,
    d_outputs: Array,
    *,
    input_gradient: bool,
) -> tuple[Cell, Carry, Array | None]:
    """As `xla.backward`."""
    batch = _Batch(settings, cell, inputs)
    loop: BackwardLoop = _generate(BackwardLoop, settings, cell, flags, input_gradient)
    operands = backward_loop.Operands(
        batch.route(flags, down=not settings.reverse),
        [Packed(tiles.pack(p.product.parameters(cell)[0].T), None) for p in loop.products],
        loop.trace.shared_line(cell),
        batch.merge(flags.noise, batch.axis),
        batch.merge(d_carry, 0),
        batch.merge(inputs, batch.axis),
        batch.merge(residuals, 1),
        batch.merge(d_outputs, batch.axis),
    )
    # Each task has gradients of its own to clear and add up, so it should get a chunk of tokens.
    time, rows, tasks = batch.sizes
    tasks = min(tasks, max(2, time * rows // backward_loop.CHUNK_TOKENS))
    results = loop.kernel(operands, Sizes(time, rows, tasks))
    return (
        loop.gradient(cell, results),
        batch.split(results.d_carry, 0),
        batch.split(results.d_inputs, batch.axis),
    )


def count_tasks(rows: int, multiply_adds: int) -> int:
    """One task per core, if there are rows and work enough."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, rows, multiply_adds // TASK_WORK))


def _generate(
    loop: Callable[..., Any], settings: Settings, cell: Cell, flags: Flags, variant: bool
) -> Any:
    types = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), cell)
    leaves, form = jax.tree.flatten((types, jax.tree.map(lambda m: m.shape[-1], flags.noise)))
    return _cached_loop(loop, form, tuple(leaves), targets.host(), settings.time_major, variant)


@functools.lru_cache(maxsize=256)
def _cached_loop(loop: Callable[..., Any], form: Any, leaves: Any, *options: Any) -> Any:
    return loop(*form.unflatten(leaves), *options)


class _Batch:
    """A call's batch axes, which a kernel sees as one."""

    def __init__(self, settings: Settings, cell: Cell, inputs: Array) -> None:
        if inputs.dtype != jnp.float32:
            raise Unsupported(f"the CPU kernel takes float32 inputs, not {inputs.dtype}")
        if settings.precision not in _PRECISIONS:
            raise Unsupported(f"the CPU kernel has no matmul precision {settings.precision}")
        self._frames = inputs.shape[:-1]
        self._shape = list(self._frames)
        time, rows = self._shape.pop(settings.time_axis(inputs)), math.prod(self._shape)
        if settings.implementation == "auto" and time * rows < 16 + cell.hidden_features // 8:
            raise Unsupported("packing the weights would cost more than these few frames save")
        weights = sum(weight.size for weight in jax.tree.leaves(cell))
        self.sizes = Sizes(time, rows, count_tasks(rows, time * rows * weights))
        self.axis = int(settings.time_major)  # The first batch axis of a sequence.

    def merge(self, tree: Any, axis: int) -> Any:
        """Reshapes the batch axes, which begin at `axis`, into one."""
        rows, after = self.sizes.batch, axis + len(self._shape)
        return jax.tree.map(lambda a: a.reshape(*a.shape[:axis], rows, *a.shape[after:]), tree)

    def split(self, tree: Any, axis: int) -> Any:
        """The inverse of `merge`."""
        shape = self._shape
        return jax.tree.map(
            lambda a: a.reshape(*a.shape[:axis], *shape, *a.shape[axis + 1 :]), tree
        )

    def route(self, flags: Flags, *, down: bool) -> Route:
        live = jnp.ones(self._frames, bool) if flags.live is None else flags.live
        reset = jnp.zeros(self._frames, bool) if flags.reset is None else flags.reset
        return Route(jnp.asarray(down), *self.merge((live, reset), self.axis))
