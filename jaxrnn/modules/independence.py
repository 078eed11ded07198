"""Shows that a step which was written for a whole batch treats each row by itself.

The step is traced for two sizes of the batch. The graphs must be alike but for their shapes, and
the axis in which a value's two shapes differ is its *row axis*. Rows are independent if each
operation keeps that axis whole, and does nothing along it.
"""

import math
from collections.abc import Container, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jaxrnn.checks import is_key
from jaxrnn.graphs.nodes import Node, inputs, ordered
from jaxrnn.graphs.rules import inlined
from jaxrnn.graphs.tracing import line_of, splice
from jaxrnn.graphs.vocabulary import COPIES, ELEMENTWISE, MOVES


class NotByRow(Exception):
    """A cell cannot be run on each row by itself, for the reason given."""


# Their shapes show whether they act along the row axis, unless `_acts_along` says more.
_KNOWN = frozenset().union(
    MOVES,
    COPIES,
    *ELEMENTWISE.values(),
    """argmax argmin clz complex conj conv_general_dilated convert_element_type cumlogsumexp cummax
    cummin cumprod cumsum digamma dot_general dynamic_slice dynamic_update_slice erf_inv fft gather
    imag lgamma nextafter optimization_barrier population_count random_bits random_clone
    random_fold_in random_seed random_split random_unwrap random_wrap real reduce_and reduce_max
    reduce_min reduce_or reduce_precision reduce_prod reduce_sum reduce_window_max
    reduce_window_min reduce_window_sum scatter scatter-add select_and_scatter_add select_n
    shift_left shift_right_arithmetic shift_right_logical sort top_k""".split(),  # noqa: SIM905
)
_BODIES = {"cond": ["branches"], "scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}
_SIZES = {"limit_indices", "new_sizes", "shape", "slice_sizes"}


def row_axes(
    results: Sequence[Node], others: Sequence[Node], sizes: tuple[int, int], draws: Container[Node]
) -> dict[Node, int | None]:
    """The row axis of each node that `results` need. Raises `NotByRow` if rows may meet.

    Args:
        results: Those for the first size of the batch.
        others: Those for the second.
        sizes: The two sizes.
        draws: Random bits, which may differ from row to row because they are drawn beforehand.
    """
    ones, others = inlined(results), inlined(others)
    twins: dict[Node, Node] = {}
    pending = list(zip(ones, others, strict=True))
    while pending:
        one, other = pending.pop()
        if twins.get(one) is not other:
            if one in twins or _outline(one) != _outline(other):
                raise _sized(one)
            twins[one] = other
            pending += zip(one.operands, other.operands, strict=True)

    axes: dict[Node, int | None] = {}
    for one in ordered(ones):
        other, given = twins[one], [axes[operand] for operand in one.operands]
        axes[one] = _row_axis(one, other, sizes)
        if one.op in _BODIES:
            for bodies in zip(_bodies(one), _bodies(other), strict=True):
                row_axes(*bodies, sizes, ())
        elif any(axis is not None for axis in given):
            _check_rows_kept(one, axes[one], given)
        elif axes[one] is not None and one not in draws and not _is_uniform(one, axes[one]):
            raise NotByRow(f"it gives each row a value of its own, with `{one.op}`{line_of(one)}")
        elif one.op == "array":
            check_same_constants([one.params["held"].array], [other.params["held"].array])
        if _numbers(one) != _numbers(other):
            raise _sized(one)
    return axes


def check_same_constants(ones: Sequence[Any], others: Sequence[Any]) -> None:
    """Raises unless two traces closed over the same arrays."""

    def same(one: Any, other: Any) -> bool:
        if one is other or isinstance(one, Tracer) or isinstance(other, Tracer):
            return one is other
        if is_key(one):
            with jax.ensure_compile_time_eval():
                return one.shape == other.shape and bool((one == other).all())
        return np.array_equal(one, other)

    if len(ones) != len(others) or not all(map(same, ones, others)):
        raise NotByRow("it holds an array that depends on the size of the batch")


def _outline(one: Node) -> Any:
    name = one.params["name"] if one.op == "input" else None
    return one.op, name, one.index, len(one.operands), len(one.shape)


def _numbers(one: Node) -> Any:
    """A constant's value, or an operation's static arguments other than sizes and functions."""
    return {
        name: value
        for name, value in one.params.items()
        if name not in _SIZES
        and all(isinstance(n, int | float | bytes | np.number) for n in jax.tree.leaves(value))
    }


def _row_axis(one: Node, other: Node, sizes: tuple[int, int]) -> int | None:
    """That axis may hold several values of each row, one row after another."""
    axes = [axis for axis, size in enumerate(one.shape) if size != other.shape[axis]]
    if axes[1:] or any(one.shape[a] * sizes[1] != other.shape[a] * sizes[0] for a in axes):
        raise _mixing(one)
    return axes[0] if axes else None


def _is_uniform(one: Node, axis: int | None) -> bool:
    """Whether a node that gains a row axis is the same for all rows, or is the rows themselves."""
    if one.op == "iota":
        return one.params["dimension"] != axis
    return one.op in ("broadcast_in_dim", "constant", "input")


def _bodies(one: Node) -> list[list[Node]]:
    bodies = jax.tree.leaves([one.params[name] for name in _BODIES[one.op]])
    return [splice(body, inputs("argument", body.in_avals)) for body in bodies]


def _check_rows_kept(one: Node, axis: int | None, given: list[int | None]) -> None:
    if one.op not in _KNOWN:
        raise NotByRow(f"it uses `{one.op}`{line_of(one)}, which may mix rows")
    if axis is None:
        raise _mixing(one)
    pairs = [(n.shape, a) for n, a in zip(one.operands, given, strict=True) if a is not None]
    if one.op == "reshape":
        ((shape, was),) = pairs
        kept = not one.params["dimensions"] and math.prod(shape[:was]) == math.prod(
            one.shape[:axis]
        )
    else:
        kept = all(shape[was] == one.shape[axis] for shape, was in pairs)
    if not kept or _acts_along(one, axis, given):
        raise _mixing(one)


def _acts_along(one: Node, axis: int, given: list[int | None]) -> bool:
    """Whether an operation that keeps the row axis whole moves values along it."""
    params, first = one.params, given[0]
    numbers: Any = params.get("dimension_numbers")
    match one.op:
        case "cumlogsumexp" | "cummax" | "cummin" | "cumprod" | "cumsum":
            return axis == params["axis"]
        case "sort":
            return axis == params["dimension"]
        case "rev":
            return axis in params["dimensions"]
        case "pad":
            return any(params["padding_config"][axis])
        case "fft":
            return axis >= len(one.shape) - len(params["fft_lengths"])
        case "dynamic_update_slice":
            return given[1] is None
        case "conv_general_dilated":
            return given != [numbers.lhs_spec[0], None] or params["batch_group_count"] > 1
        case "gather" if first is not None and first not in numbers.operand_batching_dims:
            return first in numbers.start_index_map or params["slice_sizes"][first] == 1
        case "scatter" | "scatter-add" if axis not in numbers.operand_batching_dims:
            indexed = axis in numbers.scatter_dims_to_operand_dims
            return indexed or given[1] is not None or given[2] is None
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] > 1 or any(params["padding"][axis])
    return False


def _sized(one: Node) -> NotByRow:
    return NotByRow(f"what it does depends on the size of the batch{line_of(one)}")


def _mixing(one: Node) -> NotByRow:
    return NotByRow(f"it mixes the rows of a batch, with `{one.op}`{line_of(one)}")
