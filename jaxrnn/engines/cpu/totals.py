"""A program's sums, which grow chunk by chunk while their terms are in cache.

Each runner of each task has its own, and JAX adds them up in order, so no bit depends on timing.

No running sum has more than a few hundred terms: a chunk's tokens are summed from zero and then
added to the total, and in a long call the total is *folded* into a second one from time to time.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.engines.cpu import packing, pointwise, tiles
from jaxrnn.engines.cpu.handler import Buffer, Worker
from jaxrnn.engines.cpu.matrices import Matrix, count_panels, zeros
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import Total
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Tiling
from jaxrnn.engines.cpu.values import Int, Pointer
from jaxrnn.engines.cpu.walk import Walk

FOLD_CHUNKS = 64
LARGE_TOTAL = 2**18  # From so many values on, it pays to pack the terms of a total.
PACKED_PANELS = 8  # Of cotangents, at a time. They stay in cache until they are used.


class Totals:
    """Keeps some totals.

    Attributes:
        results: The buffers for what `gather` takes: for each total, itself and its folded part.
        scratch: The other buffers that it needs among the results.
    """

    def __init__(self, totals: Sequence[Total], target: Target, chunk_tokens: int) -> None:
        self._totals, self._chunk_tokens = totals, chunk_tokens
        shapes = [("tasks", "runners", _rows(total), _panels(total) * PANEL) for total in totals]
        self.results = tuple((Buffer(shape), Buffer(("folds", *shape))) for shape in shapes)
        self._forms = [Format.of(total.rounding, target) for total in totals]

        pairs = zip(totals, self._forms, strict=True)
        packed = [(total, form) for total, form in pairs if _is_packed(total, form)]
        self._depth = max((form.room(chunk_tokens) + 1 for _, form in packed), default=0)
        self._stride = (max((count_panels(_rows(t)) for t, _ in packed), default=0) | 1) * PANEL
        floats = (self._depth + PANEL) * self._stride, self._depth * PACKED_PANELS * PANEL
        self.scratch = [Buffer(("tasks", "members", n * bool(packed))) for n in floats]

    def gather(self, results: Sequence[tuple[Array, Array]]) -> list[Array]:
        """Adds up the tasks' totals, once the kernel has run."""

        def add_up(total: Total, rest: Array, folded: Array) -> Array:
            flat = (array.reshape(-1, *rest.shape[-2:]) for array in (*folded, rest))
            parts = itertools.chain.from_iterable(flat)
            return functools.reduce(jnp.add, parts)[:, : total.cotangents.width]

        return [add_up(t, *arrays) for t, arrays in zip(self._totals, results, strict=True)]

    def start(self, walk: Walk) -> None:
        """Products read whole panels, but sweeps write only the width of a line."""
        for table in dict.fromkeys(total.cotangents for total in self._totals):
            if rest := -table.width % PANEL:
                with walk.worker.team.range(self._chunk_tokens) as token:
                    pointwise.zero(walk.matrix(table, 1).at(token, table.width), rest)

    def add(self, walk: Walk, tokens: Int) -> None:
        """Adds a chunk's tokens to the totals. The first chunk starts them from zero."""
        if self._totals:
            worker = walk.worker
            with worker.relay.adding() as (runner, chunks):
                self._add(walk, tokens, worker.task * worker.sizes.runners + runner, chunks)

    def _add(self, walk: Walk, tokens: Int, owner: Int, chunks: Int) -> None:
        worker, code = walk.worker, walk.worker.code
        afresh = chunks.equals(0)
        for total, form, buffers in zip(self._totals, self._forms, self.results, strict=True):
            rows, panels = _rows(total), _panels(total)
            with worker.team.phase(panels) as part:
                first, stop = part.of(panels)
                starts = (worker.addresses[b] + owner * b.floats_per_part for b in buffers)
                out, folded = (Matrix(start, panels * PANEL, PANEL) for start in starts)
                start = zeros(code).if_(afresh, out)
                for left, right, some, count in self._operands(
                    walk, total, form, tokens, first, stop
                ):
                    views = out.from_(0, some), start.from_(0, some), left, right
                    sizes = rows, form.words(tokens), count
                    half = tiles.ends_in_half(worker.target, total.cotangents.width, some + count)
                    tiles.multiply(worker.target, Tiling(form.per_word), *views, *sizes, half=half)
                with (
                    code.when((worker.sizes.folds > 0) & (chunks % FOLD_CHUNKS).equals(0)),
                    code.range(0, rows) as row,
                    code.range(first, stop) as panel,
                ):
                    _fold(out.at(row, panel), folded.at(row, panel), afresh)

    def _operands(
        self, walk: Walk, total: Total, form: Format, tokens: Int, first: Int, stop: Int
    ) -> Iterator[tuple[Matrix, Matrix, Int, Int]]:
        """Yields both, with the tokens as their depth, and which panels the right one holds."""
        worker, code = walk.worker, walk.worker.code
        cotangents = walk.matrix(total.cotangents, PANEL)
        if total.values is None:
            left = Matrix(code.constant(np.float32(1).tobytes()), 0, 0)
        elif _is_packed(total, form):
            left = self._packed(worker, form, walk.matrix(total.values, 1), tokens, _rows(total))
        else:
            left = walk.matrix(total.values, 1).transposed()
        if not _is_packed(total, form):
            yield left, cotangents.from_(0, first), first, stop - first
            return
        right = Matrix(worker.own_part(self.scratch[1]), PANEL, self._depth * PANEL)
        with code.range(first, stop, PACKED_PANELS) as some:
            count = (stop - some).at_most(PACKED_PANELS)
            source = cotangents.from_(0, some)
            packing.pack(worker.target, form, right, source, tokens, count * PANEL)
            yield left, right, some, count

    def _packed(
        self, worker: Worker, form: Format, values: Matrix, tokens: Int, rows: int
    ) -> Matrix:
        """The transpose of some tokens' values."""
        scratch = worker.own_part(self.scratch[0])
        if form.per_word > 1:  # It is the tokens that pair up in a word.
            lines = Matrix(scratch, self._stride, PANEL)
            packing.pack(worker.target, form, lines, values, tokens, rows)
            return Matrix(scratch, 1, self._stride)
        lines = Matrix(scratch, (count_panels(self._chunk_tokens) | 1) * PANEL, PANEL)
        packing.pack(worker.target, form, lines, values, rows, tokens, transposed=True)
        return lines._replace(column_stride=1)


def _is_packed(total: Total, form: Format) -> bool:
    return form.rounds or is_large(total)


def is_large(total: Total) -> bool:
    return total.values is not None and _rows(total) * total.cotangents.width >= LARGE_TOTAL


def _fold(total: Pointer, folded: Pointer, afresh: Int) -> None:
    """Moves a panel into the folded sum, and leaves in its place what that has rounded off."""
    code = total.code
    small = total.load_vector(PANEL)
    large = code.choose(afresh, zeros(code).address, folded).load_vector(PANEL)
    both = large + small
    folded.store(both)
    total.store((both.intrinsic("fabs") < math.inf).select(small - (both - large), 0))


def _rows(total: Total) -> int:
    return 1 if total.values is None else total.values.width


def _panels(total: Total) -> int:
    return count_panels(total.cotangents.width)
