"""Reading and writing at computed places, in terms of pieces of a flat table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.tracing import apply

_Mode = lax.GatherScatterMode


def as_gathers(program: Program) -> Program:
    """A slice or an update at a computed place becomes a gather or a scatter, to have one form."""

    def rewrite(one: Node, _: Node) -> Node | None:
        if one.op not in ("dynamic_slice", "dynamic_update_slice") or not one.shape:
            return None
        axes, clip = tuple(range(len(one.shape))), _Mode.CLIP

        def gather(table: Array, *start: Array) -> Array:
            numbers = lax.GatherDimensionNumbers(axes, (), axes)
            return lax.gather(table, _as_indices(start), numbers, one.shape, mode=clip)

        def scatter(table: Array, update: Array, *start: Array) -> Array:
            numbers = lax.ScatterDimensionNumbers(axes, (), axes)
            return lax.scatter(
                table, _as_indices(start), update, numbers, mode=clip, unique_indices=True
            )

        function = gather if one.op == "dynamic_slice" else scatter
        return apply(function, *one.operands, source=one.source)

    return program.rewritten(rewrite)


def _as_indices(start: Sequence[Array]) -> Array:
    """As int32, whatever integers they are. They will be clamped, so they may saturate."""
    indices = jnp.stack(start)
    if not np.can_cast(indices.dtype, np.int32):
        indices = jnp.clip(indices, 0, 2**31 - 1)
    return indices.astype(np.int32)


class _Windows(NamedTuple):
    """Where the windows of a gather or a scatter lie in its table.

    Attributes:
        order: Of the table's axes, so that a window is in few pieces.
        sizes: A window's, in that order.
        offsets: `[*windows, pieces]`: where each piece begins, once its window is clamped.
        inside: `[*windows, 1]`: whether the window was inside the table before.
    """

    order: list[int]
    sizes: list[int]
    offsets: Array
    inside: Array


def gather(one: Node, table: Array, indices: Array) -> Array:
    """What a gather node computes, by the one gather that kernels have."""
    numbers, sizes = one.params["dimension_numbers"], one.params["slice_sizes"]
    paired = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    order, ordered, offsets, inside = _windows(
        table, indices, numbers.start_index_map, paired, sizes
    )
    rows = lax.gather(
        table.transpose(order).ravel(),
        offsets.reshape(-1, 1),
        lax.GatherDimensionNumbers((1,), (), (0,)),
        (math.prod(sizes) // offsets.shape[-1],),
        mode=_Mode.CLIP,
    ).reshape(inside.size, -1)
    if one.params["mode"] == _Mode.FILL_OR_DROP:
        fill = np.asarray(one.params["fill_value"]).astype(rows.dtype)
        rows = jnp.where(inside.reshape(-1, 1), rows, fill)
    rows = rows.reshape(-1, *ordered).transpose(0, *(1 + np.argsort(order)))
    rows = rows.reshape(*indices.shape[:-1], *(one.shape[axis] for axis in numbers.offset_dims))
    return jnp.moveaxis(rows, range(indices.ndim - 1, rows.ndim), numbers.offset_dims)


def scatter(one: Node, table: Array, indices: Array, updates: Array) -> Array:
    """The same for any kind of scatter. A piece whose offset is negative is dropped."""
    numbers = one.params["dimension_numbers"]
    paired = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    spans = (updates.shape[axis] for axis in numbers.update_window_dims)
    single = numbers.inserted_window_dims + numbers.operand_batching_dims
    sizes = [1 if axis in single else next(spans) for axis in range(table.ndim)]
    axes = numbers.scatter_dims_to_operand_dims
    order, _, offsets, inside = _windows(table, indices, axes, paired, sizes)
    if one.params["mode"] != _Mode.CLIP:
        offsets = jnp.where(inside, offsets, np.int32(-1))
    rows = jnp.moveaxis(updates, numbers.update_window_dims, range(indices.ndim - 1, updates.ndim))
    rows = rows.reshape(-1, *sizes).transpose(0, *(1 + axis for axis in order))
    arranged = table.transpose(order)
    updated = getattr(lax, one.op.replace("-", "_"))(
        arranged.ravel(),
        offsets.reshape(-1, 1),
        rows.reshape(offsets.size, -1),
        lax.ScatterDimensionNumbers((1,), (), (0,)),
        mode=_Mode.FILL_OR_DROP,
    )
    return updated.reshape(arranged.shape).transpose(np.argsort(order))


def _windows(
    table: Array,
    indices: Array,
    axes: Sequence[int],
    paired: tuple[Sequence[int], Sequence[int]],
    sizes: Sequence[int],
) -> _Windows:
    """The indices choose along `axes`. `paired` are axes that the table and they have in common."""
    shape, windows = table.shape, indices.shape[:-1]
    partial = [axis for axis in range(table.ndim) if sizes[axis] != shape[axis]]
    partial.sort(key=lambda axis: sizes[axis] > 1)
    order = partial + [axis for axis in range(table.ndim) if axis not in partial]
    stride = {a: math.prod(shape[later] for later in order[i + 1 :]) for i, a in enumerate(order)}

    offsets, inside = jnp.zeros(windows, np.int32), jnp.ones(windows, bool)
    for axis, own in zip(*paired, strict=True):
        offsets += lax.broadcasted_iota(np.int32, windows, own) * stride[axis]
    for column, axis in enumerate(axes):
        index = lax.index_in_dim(indices, column, -1, keepdims=False)
        clamped = lax.clamp(np.int32(0), index, np.int32(shape[axis] - sizes[axis]))
        offsets += clamped * stride[axis]
        inside &= clamped == index
    offsets = offsets[..., None]
    for axis in (axis for axis in partial[:-1] if sizes[axis] > 1):
        lines = lax.broadcasted_iota(np.int32, (*offsets.shape, sizes[axis]), offsets.ndim)
        offsets = (offsets[..., None] + lines * stride[axis]).reshape(*windows, -1)
    return _Windows(order, [sizes[axis] for axis in order], offsets, inside[..., None])
