"""Computes the nodes of one row's step for many rows at once.

Rows that are not live go through the math too, from zeros. That may give NaN, which would survive a
zero cotangent. So where JAX is to differentiate, every path from such a row to a weight is guarded.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines.common import where
from jaxrnn.graphs.evaluation import compute, evaluate
from jaxrnn.graphs.nodes import Node, dependents, ordered
from jaxrnn.graphs.vocabulary import is_inexact, precisions

# Rows of zeros, with cotangents of zero, add exactly nothing to these ones' weights.
_PRODUCTS = ("conv_general_dilated", "dot_general", "gather")


def for_rows(
    results: Sequence[Node],
    weights: Mapping[Node, Array],
    rows: Mapping[Node, Array],
    live: Array,
    *,
    guarded: bool,
) -> list[Array]:
    """The arrays of `results`. Like those of `rows`, they begin with the axes of `live`."""
    nodes = ordered(results, {*weights, *rows})
    varying = dependents((one for one in nodes if one not in weights), rows)
    if guarded:
        guard = functools.partial(_guarded, varying, live)
        arrays = evaluate(results, {**weights, **rows}, guard)
    else:
        chosen = [one for one in results if one in varying]

        def one_row(*values: Array) -> list[Array]:
            known = {**weights, **dict(zip(rows, values, strict=True))}
            return evaluate(chosen, known, _matrix_first if live.size == 1 else compute)

        found = _mapped(one_row, live.ndim, 0)(*rows.values()) if chosen else []
        arrays = evaluate(results, {**weights, **dict(zip(chosen, found, strict=True))})
    pairs = zip(results, arrays, strict=True)
    return [array if one in varying else _spread(array, live) for one, array in pairs]


def is_large(weight: Node, others: Sequence[Node]) -> bool:
    """Whether a copy of a weight for each row would dwarf these values of the row."""
    return weight.size > max(one.size for one in others)


def _matrix_first(one: Node, operands: list[Any]) -> Any:
    """Takes `v @ M.T` as `M @ v`. For one row, XLA would transpose a large `M` at every step."""
    turned = one.op == "dot_general" and one.params["dimension_numbers"] == (((0,), (1,)), ((), ()))
    if not (turned and operands[0].ndim == 1 and len(set(precisions(one))) <= 1):
        return compute(one, operands)
    numbers = {"dimension_numbers": (((1,), (0,)), ((), ()))}
    return one.primitive.bind(*reversed(operands), **{**one.params, **numbers})


def _guarded(varying: set[Node], live: Array, one: Node, operands: list[Any]) -> Any:
    if one not in varying:
        return compute(one, operands)
    mapped = [operand in varying for operand in one.operands]
    values = [one, *(operand for operand in one.operands if operand in varying)]
    shared = []  # The weights that are not given to each row apart.
    for index, operand in enumerate(one.operands):
        if not mapped[index] and is_inexact(operand) and operand.op != "constant":
            if one.op in _PRODUCTS or is_large(operand, values):
                shared.append(index)
            else:
                operands[index], mapped[index] = _guard(live, _spread(operands[index], live)), True

    if shared:
        for index in (index for index, is_mapped in enumerate(mapped) if is_mapped):
            other = None if one.op in _PRODUCTS else _of_a_live_row(live, operands[index])
            operands[index] = where(live, operands[index], other)
        for index in () if one.op in _PRODUCTS else shared:
            operands[index] = _guard(live.any(), operands[index])
    in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    results = _mapped(lambda *arrays: compute(one, list(arrays)), live.ndim, in_axes)(*operands)
    return _guard(live, results) if shared else results


def _guard(live: Array, values: Any) -> Any:
    """`values` themselves, but no derivative passes in a row that is not live."""
    return where(live, values, lax.stop_gradient(values))


def _of_a_live_row(live: Array, values: Array) -> Array:
    """Values at which the derivative is finite, or else is not in that live row either."""
    if not jnp.issubdtype(values.dtype, jnp.number):
        return values
    numbers = jnp.arange(math.prod(live.shape)).reshape(live.shape)
    last = numbers == jnp.where(live, numbers, 0).max(initial=0)
    return where(last, lax.stop_gradient(values)).sum(range(live.ndim), values.dtype)


def _spread(array: Array, live: Array) -> Array:
    return lax.broadcast(array, live.shape)


def _mapped(function: Any, axes: int, in_axes: Any) -> Any:
    for _ in range(axes):
        function = jax.vmap(function, in_axes)
    return function
