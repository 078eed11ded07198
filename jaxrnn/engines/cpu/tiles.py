"""The matrix product, `out = start + left @ right`, in tiles that fit the registers.

This one routine does every product of every kernel. Sizes and strides are arguments, so it is
compiled once per process. Each sum runs in order of depth whatever the tiling, so a row's result
does not depend on the rows beside it.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from llvmlite import ir

from jaxrnn.engines.cpu import compiler
from jaxrnn.engines.cpu.code import ENTRY, INT64, POINTER, VOID, Function, Index, Int, Pointer
from jaxrnn.engines.cpu.targets import PANEL, Target

# A block of `left` this deep and this tall is 384 KiB. It stays in the second-level cache while
# the panels of `right` pass by. Smaller blocks measured up to 3% slower at 512 units.
BLOCK_DEPTH = 512
BLOCK_ROWS = 192


class Matrix(NamedTuple):
    """A strided view. A column of `left` is one float; a column of the others is a panel."""

    address: Pointer
    row_stride: Index
    column_stride: Index

    def at(self, row: Index, column: Index) -> Pointer:
        return self.address + row * self.row_stride + column * self.column_stride

    def from_(self, row: Index, column: Index) -> "Matrix":
        return self._replace(address=self.at(row, column))

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.column_stride, self.row_stride)


def count_panels(columns: int) -> int:
    return -(-columns // PANEL)


def pack(matrix: Array) -> Array:
    """Rearranges `[depth, columns]` as `[panels, depth, PANEL]`, the order that tiles read."""
    depth, columns = matrix.shape
    padded = jnp.pad(matrix, [(0, 0), (0, -columns % PANEL)])
    return padded.reshape(depth, -1, PANEL).swapaxes(0, 1)


def unpack(panels: Array, columns: int) -> Array:
    """The inverse of `pack`."""
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1)[:, :columns]


def packed(address: Pointer, depth: int) -> Matrix:
    """A view of a packed matrix."""
    return Matrix(address, PANEL, depth * PANEL)


def multiply(
    target: Target,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    right: Matrix,
    rows: Index,
    depth: Index,
    panels: Index,
) -> None:
    """Emits a call of the routine. `start` may be `out`; with no depth it must be."""
    out.address.code.call(_name(target), VOID, rows, depth, panels, *out, *start, *left, *right)


@functools.cache
def _name(target: Target) -> str:
    return compiler.load(routine(target), target)[0]


def routine(target: Target) -> Any:
    """The LLVM module of the routine."""
    parameters = [INT64] * 3 + [POINTER, INT64, INT64] * 4
    code = Function(ir.Module("product"), ENTRY, VOID, parameters)
    rows, depth, panels, *views = code.parameters
    out, start, left, right = (Matrix(*views[i : i + 3]) for i in range(0, len(views), 3))

    so_far = [code.variable(part) for part in start]
    with code.range(0, depth, BLOCK_DEPTH) as k:
        with code.range(0, rows, BLOCK_ROWS) as row:
            _block(
                code,
                target,
                out.from_(row, 0),
                Matrix(*(part.value for part in so_far)).from_(row, 0),
                left.from_(row, k),
                right.from_(k, 0),
                (rows - row).at_most(BLOCK_ROWS),
                (depth - k).at_most(BLOCK_DEPTH),
                panels,
            )
        for part, value in zip(so_far, out, strict=True):
            part.value = value
    code.finish()
    return code.module


def _block(
    code: Function,
    target: Target,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    right: Matrix,
    rows: Int,
    depth: Int,
    panels: Int,
) -> None:
    """Covers a block with tiles of nearly equal height: 8 rows are 4 + 4, as 6 + 2 is slower."""
    heights = range(1, len(target.tile_panels) + 1)
    tiles = rows.ceil_div(heights[-1])
    short, taller_tiles = rows // tiles, rows % tiles
    tallest = code.choose(taller_tiles > 0, short + 1, short)
    widest = code.integer(1)
    for height, limit in zip(heights, target.tile_panels, strict=True):
        widest = code.choose(tallest.equals(height), limit, widest)

    panel, span = code.variable(0), code.variable(widest)
    with code.while_(lambda: panel.value < panels):
        with code.while_(lambda: panel.value + span.value > panels):
            span.value //= 2
        row = code.variable(0)
        with code.range(0, tiles) as tile:
            height = code.choose(tile < taller_tiles, short + 1, short)
            corner = row.value, panel.value
            views = (
                out.from_(*corner),
                start.from_(*corner),
                left.from_(row.value, 0),
                right.from_(0, panel.value),
            )
            for tile_rows in code.switch(height, heights):
                spans = [2**n for n in range(target.tile_panels[tile_rows - 1].bit_length())]
                for tile_panels in code.switch(span.value, spans):
                    _tile(code, *views, tile_rows, depth, tile_panels)
            row.value += height
        panel.value += span.value


def _tile(
    code: Function,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    right: Matrix,
    rows: int,
    depth: Int,
    panels: int,
) -> None:
    """One tile, whose sums stay in registers for the whole depth."""
    sums = {
        (row, panel): code.variable(start.at(row, panel).load_vector(PANEL))
        for row in range(rows)
        for panel in range(panels)
    }
    with code.range(0, depth) as k:
        weights = [right.at(k, panel).load_vector(PANEL) for panel in range(panels)]
        for row in range(rows):
            value = left.at(row, k).broadcast(PANEL)
            for panel in range(panels):
                sums[row, panel].value += value * weights[panel]
    for (row, panel), total in sums.items():
        out.at(row, panel).store(total.value)
