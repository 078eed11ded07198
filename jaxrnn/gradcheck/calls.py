"""Turns a call of `scan` into a function of all that has a gradient."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, PyTree

from jaxrnn import arguments, checks
from jaxrnn.cells import Carry, FunctionCell
from jaxrnn.gradcheck.comparing import GradientReport, compare_gradients
from jaxrnn.layers import Layer, has_function
from jaxrnn.pytree import with_fields
from jaxrnn.sequence import initialize_carry, scan


def check_gradients(
    layer: Layer,
    inputs: PyTree[ArrayLike] = None,
    *,
    seed: int = 0,
    tolerance: float | None = None,
    differences: bool = True,
    **scan_options: Any,
) -> GradientReport:
    """Checks the gradients of `scan(layer, inputs, **scan_options)`, with random cotangents.

    They are held against `jax.grad` of `implementation="autodiff"`, and against finite differences.
    The second catches what autodiff gets wrong too, such as an activation with a faulty
    `custom_jvp`. It runs in float64, and so on the scan. Keep the inputs small: among millions of
    values, rounding may put one on the other side of a kink.

    Args:
        layer: Any layer.
        inputs: As for `scan`.
        seed: For the cotangents and the directions of the differences.
        tolerance: The error allowed against autodiff, as a share of a gradient's largest value. By
            default 1e-4 for float32, 1e-9 for float64 and 0.05 for 16 bits.
        differences: Whether to take finite differences. Turn them off for a gradient that is
            meant not to be the slope, as with a surrogate or `stop_gradient`.
        **scan_options: For `scan`. Pass `implementation="kernel"` to be sure of checking that.

    Returns:
        A report that prints a row for each floating or complex array of the weights, the inputs,
        the initial carry and `reset_to`. A learned start counts among the weights.

    Raises:
        AssertionError: With that table, if a gradient does not match.

    Examples:
        >>> import jaxrnn
        >>> cell = jaxrnn.GRUCell.init(jax.random.key(0), 3, 4)
        >>> [row.name for row in check_gradients(cell, jnp.ones((2, 5, 3))).rows]
        ['layer.w_x', 'layer.w_h', 'layer.b_x', 'layer.b_h', 'inputs', 'initial_carry']
    """
    checks.check_known_options(
        "`check_gradients`", scan_options, inspect.signature(scan).parameters
    )
    final, *_ = jax.eval_shape(lambda: scan(layer, inputs, **scan_options))  # It checks them, too.
    axes = arguments.sequence_axes(scan_options.get("time_major", False))
    carry, reset_to = (
        _as_carry(name, scan_options.pop(name, None), final)
        for name in ("initial_carry", "reset_to")
    )
    # A start may be learned, and only a call without a carry takes it.
    from_start = carry is None and has_function(layer)
    if carry is None:
        carry = _start(layer, final)

    def run(layer: Layer, inputs: Any, initial_carry: Carry, **options: Any) -> Any:
        carries = [initial_carry, None] if from_start else [initial_carry]
        return [scan(layer, inputs, initial_carry=c, **scan_options | options) for c in carries]

    def run_wide(layer: Layer, **operands: Any) -> Any:
        wide = {"implementation": "xla"} if scan_options.get("implementation") == "kernel" else {}
        layer = jax.tree.map(_widened, layer, is_leaf=lambda node: isinstance(node, FunctionCell))
        return run(layer, **wide | operands)

    operands = {
        "layer": arguments.as_layer(layer),
        "inputs": arguments.as_inputs("inputs", inputs, layer, axes)[0],
        "initial_carry": carry,
        "reset_to": reset_to,
    }
    return compare_gradients(
        run,
        functools.partial(run, implementation="autodiff"),
        operands,
        in_float64=(run_wide, functools.partial(run_wide, implementation="autodiff")),
        seed=seed,
        tolerance=tolerance,
        differences=differences,
    )


def _as_carry(name: str, given: Any, final: Carry) -> Carry | None:
    """With arrays for its lists, and floats for the integers that stand for them."""

    def convert(name: str, value: Any, like: Any) -> Array:
        array = checks.as_leaf(name, value)
        same = checks.kind_of(array.dtype) == checks.kind_of(like.dtype)
        return array if same else array.astype(like.dtype)

    return None if given is None else checks.map_like(name, given, final, convert, "")


def _start(layer: Layer, final: Carry) -> Carry:
    def for_each_row(row: Array, like: Any) -> Array:
        rows = jnp.broadcast_to(row, like.shape)
        return rows if rows.dtype == like.dtype else rows.astype(like.dtype)

    return jax.tree.map(for_each_row, initialize_carry(layer), final)


def _widened(node: Any) -> Any:
    """A step function whose carry stays in 64 bits, even if it was written for 32."""
    if not isinstance(node, FunctionCell):
        return node

    def widen(part: Array) -> Array:
        inexact = jnp.issubdtype(part.dtype, jnp.inexact)
        return part.astype(jnp.promote_types(part.dtype, jnp.float64)) if inexact else part

    def cast(name: str, new: Any, old: Array) -> Array:
        return new if checks.is_key(old) else jnp.asarray(new, old.dtype)

    def carry_fn(params: Any) -> Carry:
        return jax.tree.map(widen, checks.as_arrays("carry_fn(params)", node.carry_fn(params)))

    def step_fn(params: Any, carry: Carry, x: Any) -> tuple[Carry, Any]:
        stepped, output = node.step_fn(params, carry, x)
        return checks.map_like("carry", stepped, carry, cast, ""), output

    return with_fields(node, step_fn=step_fn, carry_fn=carry_fn)
