"""The product with a large matrix that has not been packed, a *band* of its rows at a time.

A tile goes down such a matrix, and so meets a new page of memory at every step, which the processor
cannot foresee. A band is read from left to right, as it lies, while the sums wait in memory. Each
sum takes its terms in the same order as in a tile, so the two give the same bits.
"""

from llvmlite import ir

from jaxrnn.engines.cpu.matrices import Matrix
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.values import FLOAT, Index, Int, Pointer

BAND = 6  # A panel of so many rows stays in the registers of every target.
SUMS = 384  # So many panels of sums stay in the first-level cache.


def multiply_block(
    out: Matrix,
    start: Matrix,
    left: Matrix,
    shifts: Matrix,
    right: Matrix,
    rows: Int,
    depth: Int,
    panels: Int,
) -> None:
    """Emits `out = start + left @ right`, for at least one row and at most `SUMS`."""
    code = rows.code
    memory = code.allocate(ir.ArrayType(FLOAT, SUMS * PANEL), align=4 * PANEL).to(FLOAT)
    sums = Matrix(memory, PANEL, rows * PANEL)
    # The values that meet a band, side by side.
    values = Matrix(code.allocate(ir.ArrayType(FLOAT, SUMS * BAND)).to(FLOAT), BAND, 1)

    spans, whole = panels.ceil_div(code.integer(SUMS) // rows), depth - depth % BAND
    with code.range(0, spans) as span:
        first = panels * span // spans
        count = panels * (span + 1) // spans - first
        with code.range(0, count * rows) as index:
            (memory + index * PANEL).store(code.splat(0, PANEL))
        for top, bottom, band in (0, whole, BAND), (whole, depth, 1):
            with code.range(top, bottom, band) as k:
                with code.range(0, rows) as row:
                    line = left.at(row, k) + shifts.at(row, 0).load()
                    values.at(row, 0).store(line.load_vector(band))
                _add_band(memory, values, right.from_(k, first), rows, band, count)
        with code.range(0, count) as panel, code.range(0, rows) as row:
            terms = start.at(row, first + panel), sums.at(row, panel)
            begun, summed = (term.load_vector(PANEL) for term in terms)
            out.at(row, first + panel).store(begun + summed)


def _add_band(
    sums: Pointer, values: Matrix, right: Matrix, rows: Index, band: int, panels: Index
) -> None:
    code, place = sums.code, sums.code.variable(sums)
    with code.range(0, panels) as panel:
        weights = [right.at(k, panel).load_vector(PANEL) for k in range(band)]
        with code.range(0, rows) as row:
            total = place.value.load_vector(PANEL)
            for k, weight in enumerate(weights):
                total += values.at(row, k).broadcast(PANEL) * weight
            place.value.store(total)
            place.value += PANEL
