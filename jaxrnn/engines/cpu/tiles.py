"""The matrix product, `out = start + left @ right`, in tiles that fit the registers.

This one routine does every product but the smallest. Sizes and strides are arguments, so a
process compiles it once for each `Tiling`. Each sum runs in order of depth whatever the tiles, so a
row's result does not depend on the rows beside it.

Each float of `left` and `right` is a *word*, which may hold `per_word` narrower values that are
neighbours in depth. The depth counts words.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from llvmlite import ir

from jaxrnn.engines.cpu import bands, compiler
from jaxrnn.engines.cpu.code import ENTRY, Function, Variable
from jaxrnn.engines.cpu.dots import Dot
from jaxrnn.engines.cpu.matrices import Matrix, count_panels, zeros
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.values import INT64, POINTER, VOID, Index, Int, Pointer

# A block of `left` this deep and this tall stays in cache while the panels of `right` pass by. Each
# further block in depth costs a pass over `out`, some 2% of the time.
BLOCK_DEPTH = 1024
BLOCK_ROWS = 192

PREFETCH_ROWS = 4  # A tile this tall has loads to spare.


class Tiling(NamedTuple):
    """All that the routine's code depends on, beside the target.

    Attributes:
        prefetches: Whether tiles fetch one of the next panels of `right` meanwhile. Then `right`
            must be packed, and the values in a row of `left` must lie side by side.
        trim: How many columns at the end it only zeroes. Then it takes exactly two panels.
        in_bands: Whether it takes `bands` instead of tiles.
    """

    per_word: int
    prefetches: bool = False
    trim: int = 0
    in_bands: bool = False

    def widths(self, target: Target) -> tuple[int, ...]:
        """For tiles of 1, 2, ... rows, the most panels that they may span."""
        return (2,) * 4 if self.trim else target.tile_panels


def multiply(
    target: Target,
    tiling: Tiling,
    out: Matrix,
    start: Matrix,
    left: Matrix,
    right: Matrix,
    rows: Index,
    depth: Index,
    panels: Index,
    shifts: Matrix | None = None,
    *,
    mirror: Int | None = None,
    half: Int | None = None,
) -> None:
    """Emits a call of the routine. `start` may be `out`.

    Args:
        shifts: They move each row of `left`.
        mirror: Whether to go from right to left.
        half: Whether the second half of the last panel may be left out.
    """
    code = out.address.code
    shifts, panels = shifts or zeros(code), code.integer(panels)

    def call(tiling: Tiling, views: Iterable[Matrix], panels: Index) -> None:
        out, start, right = views
        name = compiler.linked(routine, target, tiling)
        code.call(name, VOID, rows, depth, panels, *out, *start, *left, *right, *shifts)

    views = out, start, right
    if half is not None:
        # With fewer rows, the few sums of so narrow a tile would each wait for itself.
        with code.when(trims := half & (code.integer(rows) > 2) & (panels > 1)):
            ends = (view.from_(0, panels - 2) for view in views)
            call(Tiling(tiling.per_word, trim=PANEL // 2), ends, 2)
        panels = code.choose(trims, panels - 2, panels)
    if mirror is not None:
        views = (view.mirrored(panels).if_(mirror, view) for view in views)
    call(tiling, views, panels)


def ends_in_half(target: Target, columns: int, stop: Int) -> Int | None:
    """Whether the panels before `stop` have half a one to spare. `None` if that cannot be."""
    spare = target.lanes < PANEL < columns and 0 < columns % PANEL <= PANEL // 2
    return stop.equals(count_panels(columns)) if spare else None


def routine(target: Target, tiling: Tiling) -> Any:
    """The LLVM module of the routine."""
    parameters = [INT64] * 3 + [POINTER, INT64, INT64] * 5
    code = Function(ir.Module("product"), ENTRY, VOID, parameters)
    rows, depth, panels, *views = code.parameters
    out, start, left, right, shifts = (Matrix(*views[i : i + 3]) for i in range(0, len(views), 3))
    shifts = shifts._replace(address=shifts.address.to(INT64))

    if tiling.prefetches:  # Constant strides leave a register for the address to fetch.
        left, right = left._replace(column_stride=1), right._replace(row_stride=PANEL)
    block = bands.multiply_block if tiling.in_bands else functools.partial(_block, target, tiling)
    done = code.variable(0)
    with code.until(lambda: done.value >= depth):
        k = done.value
        with code.range(0, rows, BLOCK_ROWS) as row:
            block(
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
    width: int,
) -> None:
    """Emits, in place, the product of one row with a small matrix.

    The step waits for it. So where it has too few columns to keep the processor busy, each is
    summed in several *strands*, which take turns along the depth.
    """
    code, lanes = out.code, target.lanes
    columns, most = range(0, width, lanes), target.tile_panels[0] * PANEL // lanes
    groups = -(-len(columns) // most)
    for first, stop in itertools.pairwise(len(columns) * n // groups for n in range(groups + 1)):
        own = columns[first:stop]
        strands = min(depth, most // len(own))
        sums = [
            {column: code.variable(view.at_float(0, column).load_vector(lanes)) for column in own}
            for view in (start, *[zeros(code)] * (strands - 1))
        ]

        def add(values: Pointer, weights: Pointer, some: list[dict[int, Variable]]) -> None:
            for k, strand in enumerate(some):
                value = (values + k).broadcast(lanes)
                for column, total in strand.items():
                    weight = right._replace(address=weights).at_float(k, column)
                    total.value += value * weight.load_vector(lanes)

        # A pointer that moves on is cheaper to address from than a counter.
        whole, weights = depth - depth % strands, code.variable(right.address)
        with code.range(0, whole, strands, hot=True) as k:
            add(left + k, weights.value, sums)
            weights.value += strands * right.row_stride
        add(left + whole, right.at(whole, 0), sums[: depth - whole])
        for column in own:
            terms = [strand[column].value for strand in sums]
            while len(terms) > 1:
                terms = [*terms[2:], terms[0] + terms[1]]
            (out + column).store(terms[0])


def _block(
    target: Target,
    tiling: Tiling,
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
    code, dot, widths = rows.code, Dot(target, tiling.per_word), tiling.widths(target)
    heights = range(1, len(widths) + 1)
    tiles = rows.ceil_div(heights[-1])
    short, taller_tiles = rows // tiles, rows % tiles
    tallest = code.choose(taller_tiles > 0, short + 1, short)
    widest = code.integer(1)
    for height, limit in zip(heights, widths, strict=True):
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
            )
            later = panel.value + span + tile.at_most(span - 1)
            ahead = right.from_(0, later) if tiling.prefetches else None
            for tile_rows in code.switch(height, heights):
                most = widths[tile_rows - 1]
                for count in code.switch(span, range(most if tiling.trim else 1, most + 1)):
                    width = count * PANEL - tiling.trim
                    multiply_tile(code, dot, *views, tile_rows, depth, width, ahead)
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
    rows: int,
    depth: Int,
    width: int,
    ahead: Matrix | None = None,
) -> None:
    """One tile, whose sums stay in registers for the whole depth.

    `start` is added last. It may be a large total, which would round off each of the small terms.
    """
    lanes = dot.target.lanes
    columns = range(0, width, lanes)
    sums = {(row, c): code.variable(code.splat(0, lanes)) for row in range(rows) for c in columns}
    lines = [left.at(row, 0) + shifts.at(row, 0).to(INT64).load() for row in range(rows)]

    # The loop counts by its offset into `right`. A counter of its own would cost it 4%.
    across = code.variable(0)
    with code.range(0, depth * right.row_stride, right.row_stride, hot=True) as down:
        if ahead and rows >= PREFETCH_ROWS:
            (ahead.address + down).prefetch()
        value = functools.cache(lambda row: (lines[row] + across.value).broadcast(lanes))
        weight = functools.cache(lambda c: (right.at_float(0, c) + down).load_vector(lanes))
        # The operands along the shorter side stay in registers, and the others pass through one.
        by_column = sorted(sums, key=lambda place: place[1])
        for row, column in by_column if rows < len(columns) else sums:
            total = sums[row, column]
            total.value = dot.multiply_add(total.value, value(row), weight(column))
        across.value += left.column_stride
    for (row, column), total in sums.items():
        first = start.at_float(row, column).load_vector(lanes)
        out.at_float(row, column).store(dot.add(first, total.value))
    for row, column in itertools.product(range(rows), range(width, width + -width % PANEL, lanes)):
        out.at_float(row, column).store(code.splat(0, lanes))
