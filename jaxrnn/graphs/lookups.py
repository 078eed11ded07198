"""Reading and writing at computed places, all in terms of one operation: `lookup`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import window

_Mode = lax.GatherScatterMode


def as_gathers(program: Program) -> Program:
    """A slice or an update at a computed place becomes a gather or a scatter, to have one form."""

    def rewrite(one: Node, _: Node) -> Node | None:
        if one.op not in ("dynamic_slice", "dynamic_update_slice") or not one.shape:
            return None
        axes, clip = tuple(range(len(one.shape))), _Mode.CLIP

        def gather(table: Array, *start: Array) -> Array:
            numbers = lax.GatherDimensionNumbers(axes, (), axes)
            return lax.gather(table, jnp.stack(start), numbers, one.shape, mode=clip)

        def scatter(table: Array, update: Array, *start: Array) -> Array:
            numbers = lax.ScatterDimensionNumbers(axes, (), axes)
            return lax.scatter(
                table, jnp.stack(start), update, numbers, mode=clip, unique_indices=True
            )

        function = gather if one.op == "dynamic_slice" else scatter
        return apply(function, *one.operands, source=one.source)

    return program.rewritten(rewrite)


def lookup(table: Array, offsets: Array, length: int) -> Array:
    """The `length` values from each offset on, in a flat table. Kernels have this gather."""
    numbers = lax.GatherDimensionNumbers((1,), (), (0,))
    return lax.gather(table, offsets.reshape(-1, 1), numbers, (length,), mode=_Mode.CLIP)


def gather(one: Node, table: Array, indices: Array) -> Array:
    """What a gather node computes."""
    numbers, mode = one.params["dimension_numbers"], one.params["mode"]
    order, sizes, offsets, inside = _place(one, indices, numbers.start_index_map)
    rows = lookup(table.transpose(order).ravel(), offsets, math.prod(sizes))
    if mode == _Mode.FILL_OR_DROP:
        fill = np.asarray(one.params["fill_value"]).astype(rows.dtype)
        rows = jnp.where(inside.reshape(-1, 1), rows, fill)
    rows = rows.reshape(-1, *(sizes[axis] for axis in order))
    rows = rows.transpose(0, *(1 + np.argsort(order)))
    spans = [size for axis, size in enumerate(sizes) if axis not in numbers.collapsed_slice_dims]
    rows = rows.reshape(*offsets.shape, *spans)
    return jnp.moveaxis(rows, range(offsets.ndim, rows.ndim), numbers.offset_dims)


def scatter(one: Node, table: Array, indices: Array, update: Array) -> Array:
    """What a scatter node of one window computes: a lookup moves the update among zeros."""
    axes = one.params["dimension_numbers"].scatter_dims_to_operand_dims
    order, sizes, offset, inside = _place(one, indices.ravel(), axes)
    arranged, room = table.transpose(order), table.size - update.size
    padded = jnp.pad(update.reshape(sizes).transpose(order).ravel(), room)
    moved, old = lookup(padded, room - offset, table.size).ravel(), arranged.ravel()
    along = jnp.arange(table.size, dtype=np.int32) - offset
    hit = (along >= 0) & (along < update.size)
    hit = hit if one.params["mode"] == _Mode.CLIP else hit & inside
    new = jnp.where(hit, old + moved if one.op == "scatter-add" else moved, old)
    return new.reshape(arranged.shape).transpose(np.argsort(order))


def _place(one: Node, indices: Array, axes: tuple[int, ...]) -> tuple[Any, list[int], Array, Array]:
    """The order of the table's axes that has a window in one piece, and the window's sizes.

    Then, for each index, where the window begins once clamped, and whether it was inside before.
    """
    shape, (partial, sizes) = one.operands[0].shape, window(one) or ([], [])
    order = partial + [axis for axis in range(len(shape)) if axis not in partial]
    offsets = jnp.zeros(indices.shape[:-1], np.int32)
    inside = jnp.ones(indices.shape[:-1], bool)
    for column, axis in enumerate(axes):
        index = lax.index_in_dim(indices, column, -1, keepdims=False)
        clamped = lax.clamp(np.int32(0), index, np.int32(shape[axis] - sizes[axis]))
        offsets += clamped * math.prod(shape[later] for later in order[order.index(axis) + 1 :])
        inside &= clamped == index
    return order, sizes, offsets, inside
