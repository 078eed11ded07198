"""The JAX side of the CPU engine: splits the work, and calls a kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.cells import Carry, Cell
from jaxrnn.engines.common import Flags, Settings, Unsupported
from jaxrnn.engines.cpu import backward_loop, forward_loop, targets
from jaxrnn.engines.cpu.backward_loop import BackwardLoop
from jaxrnn.engines.cpu.forward_loop import ForwardLoop
from jaxrnn.engines.cpu.layout import Route
from jaxrnn.engines.cpu.splitting import Weights, choose_sizes

_DTYPES = ("float32", "bfloat16", "float16")

# On a CPU these all mean float32. The other values name an algorithm that rounds its operands.
_PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32", "F32_F32_F32")


def forward(
    settings: Settings, cell: Cell, carry: Carry, inputs: Array, flags: Flags, *, save: bool
) -> tuple[Carry, Array, Any]:
    """As `xla.forward`."""
    batch = _Batch(settings, cell, inputs, backward=False)
    loop: ForwardLoop = _generate(ForwardLoop, settings, cell, inputs, flags, save)
    operands = forward_loop.Operands(
        batch.route(flags, down=settings.reverse),
        loop.products.parameters(cell),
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
    d_outputs: Array | None,
    *,
    input_gradient: bool,
) -> tuple[Cell, Carry, Array | None]:
    """As `xla.backward`."""
    batch = _Batch(settings, cell, inputs, backward=True)
    variant = input_gradient, d_outputs is not None
    loop: BackwardLoop = _generate(BackwardLoop, settings, cell, inputs, flags, *variant)
    zeros = jnp.zeros(cell.out_features, inputs.dtype)
    operands = backward_loop.Operands(
        batch.route(flags, down=not settings.reverse),
        loop.products.parameters(cell),
        loop.trace.shared_line(cell),
        batch.merge(flags.noise, batch.axis),
        batch.merge(d_carry, 0),
        batch.merge(inputs, batch.axis),
        batch.merge(residuals, 1),
        zeros if d_outputs is None else batch.merge(d_outputs, batch.axis),
    )
    results = loop.kernel(operands, batch.sizes)
    return (
        loop.gradient(cell, results),
        batch.split(results.d_carry, 0),
        batch.split(results.d_inputs, batch.axis),
    )


def _generate(
    loop: Callable[..., Any],
    settings: Settings,
    cell: Cell,
    inputs: Array,
    flags: Flags,
    *variant: bool,
) -> Any:
    types = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), cell)
    leaves, form = jax.tree.flatten((types, jax.tree.map(lambda m: m.shape[-1], flags.noise)))
    options = targets.host(), inputs.dtype.name, settings.time_major, *variant
    return _cached_loop(loop, form, tuple(leaves), *options)


@functools.lru_cache(maxsize=256)
def _cached_loop(loop: Callable[..., Any], form: Any, leaves: Any, *options: Any) -> Any:
    return loop(*form.unflatten(leaves), *options)


class _Batch:
    """A call's batch axes, which a kernel sees as one."""

    def __init__(self, settings: Settings, cell: Cell, inputs: Array, *, backward: bool) -> None:
        if inputs.dtype.name not in _DTYPES:
            raise Unsupported(f"the CPU kernel takes {', '.join(_DTYPES)}, not {inputs.dtype}")
        if settings.precision not in _PRECISIONS:
            raise Unsupported(f"the CPU kernel has no matmul precision {settings.precision}")
        self._frames = inputs.shape[:-1]
        self._shape = list(self._frames)
        time, rows = self._shape.pop(settings.time_axis(inputs)), math.prod(self._shape)
        # A kernel copies the weights to round or transpose them. In a loop, XLA does that once.
        fewest = 8 if inputs.dtype != jnp.float32 else 2 if backward else 0
        if settings.implementation == "auto" and time * rows < fewest:
            raise Unsupported(f"with fewer than {fewest} frames, copying the weights would not pay")
        self.sizes = choose_sizes(time, rows, Weights.of(cell), backward=backward)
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
        live, reset = self.merge((live, reset), self.axis)
        uneven = flags.live is not None and self.sizes.tasks > 1
        tokens = (
            live.sum(1 - self.axis, jnp.int32) if uneven else jnp.ones(self.sizes.batch, jnp.int32)
        )
        return Route(jnp.asarray(down), live, reset, tokens)
