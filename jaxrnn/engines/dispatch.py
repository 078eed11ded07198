"""Runs one cell over sequences: chooses the engine, and attaches the hand-derived backward.

The backward is attached as the transpose of a linear op under `custom_jvp`. A `custom_vjp` would
refuse forward mode, and would make `grad(vmap(...))` compute a weight gradient for every row.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxrnn.cells import Carry, Cell, usage
from jaxrnn.engines import checkpointing, platforms, sharding, xla
from jaxrnn.engines.choices import ASKED_FOR, EngineChoice
from jaxrnn.engines.common import Flags, Settings, Unsupported, carry_dtype, is_small
from jaxrnn.engines.primitive import BatchAxes, Op

# The first batch axis of each kind of operand.
_WEIGHTS, _CARRY, _RESIDUALS = None, 0, 1


def run(
    settings: Settings, cell: Cell, carry: Carry, inputs: Array, flags: Flags
) -> tuple[Carry, Array]:
    """Returns the final carry and the outputs."""
    cell, carry = jax.tree.map(lambda array: array.astype(carry_dtype(inputs)), (cell, carry))
    operands = sharding.split_by_rows(cell, carry, inputs, flags, settings.time_axis(inputs))
    cell, *rest = sharding.vary_together(operands)
    whole = settings._replace(checkpoint_every=None)
    return checkpointing.in_pieces(functools.partial(_choose, whole, cell), settings, *rest)


def _choose(settings: Settings, cell: Cell, *rest: Any) -> tuple[Carry, Array]:
    """Leaves to autodiff what the primitive cannot carry. The rest is chosen at lowering."""
    attributes = usage.inspect(cell).attributes
    if settings.implementation == "autodiff":
        reason = ASKED_FOR
    elif large := [name for name in attributes if not is_small(getattr(cell, name), cell)]:
        reason = f"`forward` reads the matrix `{large[0]}` without `weights.dot`"
    elif _forward(settings, save=False).hides_operands(cell, *rest):
        reason = "the cell's math closes over a traced value"
    else:
        return _run(settings, cell, *rest)
    if settings.implementation == "kernel":
        raise Unsupported(reason).for_caller()
    choice = EngineChoice(type(cell).__name__, "forward", "autodiff", reason)
    return choice.mark(xla.forward)(settings, cell, *rest, save=False)[:2]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(
    settings: Settings, cell: Cell, carry: Carry, inputs: Array, flags: Flags
) -> tuple[Carry, Array]:
    return _forward(settings, save=False)(cell, carry, inputs, flags)[:2]


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(settings: Settings, primals: Any, tangents: Any) -> Any:
    def filled(tangent: Any, primal: Array) -> Array:
        return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent

    # A first layer's inputs are data, and leaving their gradient out saves a large product.
    input_gradient = not isinstance(tangents[2], SymbolicZero)
    d_cell, d_carry = jax.tree.map(filled, tuple(tangents[:2]), tuple(primals[:2]))
    d_inputs = tangents[2] if input_gradient else None

    carry, outputs, residuals = _forward(settings, save=True)(*primals)
    tangent = _tangent(settings, input_gradient)
    return (carry, outputs), tangent(*primals, residuals, d_cell, d_carry, d_inputs)


@functools.cache
def _forward(settings: Settings, *, save: bool) -> Op:
    sequence = int(settings.time_major)
    in_axes = (_WEIGHTS, _CARRY, sequence, sequence)
    return _op("forward", settings, in_axes, (_CARRY, sequence, _RESIDUALS), save=save)


@functools.cache
def _tangent(settings: Settings, input_gradient: bool) -> Op:
    """The forward's linear part. Forward mode runs it; reverse mode runs its transpose."""
    sequence = int(settings.time_major)
    linear_axes = (_WEIGHTS, _CARRY, sequence)
    backward_axes = (_WEIGHTS, sequence, sequence, _RESIDUALS, _CARRY, sequence)
    backward = _op("backward", settings, backward_axes, linear_axes, input_gradient=input_gradient)

    def tangent(cell: Cell, carry: Carry, inputs: Array, flags: Flags, _: Any, *dots: Any) -> Any:
        def forward(cell: Cell, carry: Carry, moved: Array | None) -> tuple[Carry, Array]:
            sequences = inputs if moved is None else moved
            return xla.forward(settings, cell, carry, sequences, flags, save=False)[:2]

        return jax.jvp(forward, (cell, carry, inputs if input_gradient else None), dots)[1]

    def transpose(args: Any, cotangents: tuple[Carry, Any]) -> Any:
        cell, _, inputs, flags, residuals, *_ = args
        d_carry = jax.tree.map(ad.instantiate_zeros, cotangents[0], is_leaf=_is_zero)
        d_outputs = None if _is_zero(cotangents[1]) else cotangents[1]
        return backward(cell, inputs, flags, residuals, d_carry, d_outputs)

    in_axes = (*_forward(settings, save=True).in_axes, _RESIDUALS, *linear_axes)
    return Op("tangent", tangent, in_axes, (_CARRY, sequence), transpose=transpose)


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, ad.Zero)


def _op(
    name: str, settings: Settings, in_axes: BatchAxes, out_axes: BatchAxes, **options: bool
) -> Op:
    """The op that runs the engines' function called `name`."""

    scan = functools.partial(getattr(xla, name), settings, **options)
    lowerings = functools.partial(platforms.lowering, name, settings, options)
    return Op(name, scan, in_axes, out_axes, lowerings, insist=settings.implementation == "kernel")
