"""The matrix product, `out = start + left @ right`, in tiles that fit the registers.

This one routine does every product but the smallest. Sizes and strides are arguments, so it is
compiled once per process. Each sum runs in order of depth whatever the tiling, so a row's result
does not depend on the rows beside it.

Each float of `left` and `right` is a *word*, which may hold `per_word` narrower values that are
neighbours in depth. The depth counts words.
"""

import functools
import itertools
from typing import Any, NamedTuple

from llvmlite import ir

from jaxrnn.engines.cpu import compiler
from jaxrnn.engines.cpu.code import ENTRY, Function, Variable
from jaxrnn.engines.cpu.dots import Dot
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.values import INT64, POINTER, VOID, Index, Int, Pointer

# A block of `left` this deep and this tall is 384 KiB. It stays in the second-level cache while
# the panels of `right` pass by. Smaller blocks measured up to 3% slower at 512 units.
BLOCK_DEPTH = 512
BLOCK_ROWS = 192

# A tile this tall has loads to spare, and fetches one of the next panels of `right` meanwhile. That
# gains a tenth at 1,000 units, whose weights outgrow the caches.
PREFETCH_ROWS = 4


class Matrix(NamedTuple):
    """A strided view. A column of `left` is one float; a column of the others is a panel."""

    address: Pointer
    row_stride: Index
    column_stride: Index

    def at(self, row: Index, column: Index) -> Pointer:
        return self.address + row * self.row_stride + column * self.column_stride

    def from_(self, row: Index, column: Index) -> "Matrix":
        return self._replace(address=self.at(row, column))

    def from_column(self, floats: int) -> "Matrix":
        """For a view whose panels lie side by side: it may start inside a panel."""
        return self._replace(address=self.address + self.column_stride * floats // PANEL)

    def mirrored(self, columns: Index) -> "Matrix":
        return Matrix(self.at(0, columns - 1), self.row_stride, 0 - self.column_stride)

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.column_stride, self.row_stride)

    def if_(self, condition: Int, otherwise: "Matrix") -> "Matrix":
        pairs = zip(self, otherwise, strict=True)
        return Matrix(*(condition.code.choose(condition, *pair) for pair in pairs))


def count_panels(columns: int) -> int:
    return -(-columns // PANEL)


def zeros(code: Function) -> Matrix:
    """Zeros of any shape, to start from."""
    return Matrix(code.constant(bytes(4 * PANEL)), 0, 0)


def multiply(
    target: Target,
    per_word: int,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    right: Matrix,
    rows: Index,
    depth: Index,
    panels: Index,
    shifts: Matrix | None = None,
) -> None:
    """Emits a call of the routine. `start` may be `out`. `shifts` move each row of `left`."""
    code, name = out.address.code, compiler.linked(routine, target, per_word)
    shifts = shifts or zeros(code)
    code.call(name, VOID, rows, depth, panels, *out, *start, *left, *right, *shifts)


def routine(target: Target, per_word: int) -> Any:
    """The LLVM module of the routine."""
    parameters = [INT64] * 3 + [POINTER, INT64, INT64] * 5
    code = Function(ir.Module("product"), ENTRY, VOID, parameters)
    rows, depth, panels, *views = code.parameters
    out, start, left, right, shifts = (Matrix(*views[i : i + 3]) for i in range(0, len(views), 3))
    shifts = shifts._replace(address=shifts.address.to(INT64))

    done = code.variable(0)
    with code.until(lambda: done.value >= depth):
        k = done.value
        with code.range(0, rows, BLOCK_ROWS) as row:
            _block(
                code,
                target,
                Dot(target, per_word),
                out.from_(row, 0),
                start.if_(k.equals(0), out).from_(row, 0),
                left.from_(row, k),
                shifts.from_(row, 0),
                right.from_(k, 0),
                (rows - row).at_most(BLOCK_ROWS),
                (depth - k).at_most(BLOCK_DEPTH),
                panels,
            )
        done.value += BLOCK_DEPTH
    code.finish()
    return code.module


def multiply_row(
    target: Target,
    out: Pointer,
    start: Matrix,
    left: Pointer,
    right: Matrix,
    depth: int,
    panels: int,
) -> None:
    """Emits, in place, the product of one row with a small matrix.

    The step waits for it. So where it has too few panels to keep the processor busy, each is summed
    in several *strands*, which take turns along the depth.
    """
    code, widest = out.code, target.tile_panels[0]
    groups = -(-panels // widest)
    for first, stop in itertools.pairwise(panels * group // groups for group in range(groups + 1)):
        own = range(first, stop)
        strands = min(depth, widest // len(own))
        sums = [
            {panel: code.variable(view.at(0, panel).load_vector(PANEL)) for panel in own}
            for view in (start, *[zeros(code)] * (strands - 1))
        ]

        def add(k: Index, strand: dict[int, Variable]) -> None:
            value = (left + k).broadcast(PANEL)
            for panel, total in strand.items():
                total.value += value * right.at(k, panel).load_vector(PANEL)

        whole = depth - depth % strands
        with code.range(0, whole, strands) as k:
            for offset, strand in enumerate(sums):
                add(k + offset, strand)
        for k, strand in zip(range(whole, depth), sums, strict=False):
            add(k, strand)
        for panel in own:
            terms = [strand[panel].value for strand in sums]
            while len(terms) > 1:
                terms = [*terms[2:], terms[0] + terms[1]]
            (out + panel * PANEL).store(terms[0])


def _block(
    code: Function,
    target: Target,
    dot: Dot,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    shifts: Matrix,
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

    # Nor is a last narrow tile left over, whose few sums would each wait for itself.
    spans = panels.ceil_div(widest)
    narrow = panels // code.choose(spans > 0, spans, 1)
    panel = code.variable(0)
    with code.range(0, spans) as number:
        span = code.choose(number < panels - narrow * spans, narrow + 1, narrow)
        row = code.variable(0)
        with code.range(0, tiles) as tile:
            height = code.choose(tile < taller_tiles, short + 1, short)
            corner = row.value, panel.value
            views = (
                out.from_(*corner),
                start.from_(*corner),
                left.from_(row.value, 0),
                shifts.from_(row.value, 0),
                right.from_(0, panel.value),
                right.from_(0, panel.value + span + tile.at_most(span - 1)),
            )
            for tile_rows in code.switch(height, heights):
                for tile_panels in code.switch(
                    span, range(1, target.tile_panels[tile_rows - 1] + 1)
                ):
                    multiply_tile(code, dot, *views, tile_rows, depth, tile_panels)
            row.value += height
        panel.value += span


def multiply_tile(
    code: Function,
    dot: Dot,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    shifts: Matrix,
    right: Matrix,
    ahead: Matrix,
    rows: int,
    depth: Int,
    panels: int,
) -> None:
    """One tile, whose sums stay in registers for the whole depth.

    `start` is added last. It may be a large total, which would round off each of the small terms.
    """
    lanes = dot.target.lanes
    columns = range(0, panels * PANEL, lanes)
    sums = {(row, c): code.variable(code.splat(0, lanes)) for row in range(rows) for c in columns}
    lines = [left.at(row, 0) + shifts.at(row, 0).to(INT64).load() for row in range(rows)]

    def register(view: Matrix, row: Index, column: int) -> Pointer:
        return view.at(row, column // PANEL) + column % PANEL

    with code.range(0, depth) as k:
        if rows >= PREFETCH_ROWS:
            ahead.at(k, 0).prefetch()
        value = functools.cache(lambda row: (lines[row] + k * left.column_stride).broadcast(lanes))
        weight = functools.cache(lambda column: register(right, k, column).load_vector(lanes))
        # The operands along the shorter side stay in registers, and the others pass through one.
        by_column = sorted(sums, key=lambda place: place[1])
        for row, column in by_column if rows < len(columns) else sums:
            total = sums[row, column]
            total.value = dot.multiply_add(total.value, value(row), weight(column))
    for (row, column), total in sums.items():
        first = register(start, row, column).load_vector(lanes)
        register(out, row, column).store(dot.add(first, total.value))
