"""A program's sums, which grow chunk by chunk while their terms are in cache.

Each runner of each task has its own, and JAX adds them up in order, so no bit depends on timing.

No running sum has more than a few hundred terms: a chunk's tokens are summed from zero and then
added to the total, and in a long call the total is *folded* into a second one from time to time.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.engines.cpu import packing, pointwise, tiles
from jaxrnn.engines.cpu.handler import Buffer
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import Total
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Matrix, count_panels
from jaxrnn.engines.cpu.values import Int, Pointer
from jaxrnn.engines.cpu.walk import Walk

FOLD_CHUNKS = 64
LARGE_TOTAL = 2**18  # From so many values on, it pays to pack the terms of a total.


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
        packed = [(total, form) for total, form in pairs if form.rounds or is_large(total)]
        self._depth = max((form.room(chunk_tokens) + 1 for _, form in packed), default=0)
        self._stride = (max((count_panels(_rows(t)) for t, _ in packed), default=0) | 1) * PANEL
        widest = max((_panels(total) for total, _ in packed), default=0) * PANEL
        floats = (self._depth + PANEL) * self._stride, self._depth * widest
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
                right = walk.matrix(total.cotangents, PANEL).from_(0, first)
                if total.values is None:
                    left = Matrix(code.constant(np.float32(1).tobytes()), 0, 0)
                elif form.rounds or is_large(total):
                    operands = walk.matrix(total.values, 1), right
                    left, right = self._pack(walk, form, *operands, tokens, rows, stop - first)
                else:
                    left = walk.matrix(total.values, 1).transposed()
                own, sizes = out.from_(0, first), (rows, form.words(tokens), stop - first)
                start = tiles.zeros(code).if_(afresh, own)
                tiles.multiply(worker.target, form.per_word, own, start, left, right, *sizes)
                with (
                    code.when((worker.sizes.folds > 0) & (chunks % FOLD_CHUNKS).equals(0)),
                    code.range(0, rows) as row,
                    code.range(first, stop) as panel,
                ):
                    _fold(out.at(row, panel), folded.at(row, panel), afresh)

    def _pack(
        self,
        walk: Walk,
        form: Format,
        values: Matrix,
        cotangents: Matrix,
        tokens: Int,
        rows: int,
        panels: Int,
    ) -> tuple[Matrix, Matrix]:
        """Both operands, with the tokens as their depth."""
        worker, (left, right) = walk.worker, map(walk.worker.own_part, self.scratch)
        packed = Matrix(right, PANEL, self._depth * PANEL)
        packing.pack(worker.target, form, packed, cotangents, tokens, panels * PANEL)
        if form.per_word > 1:  # It is the tokens that pair up in a word.
            lines = Matrix(left, self._stride, PANEL)
            packing.pack(worker.target, form, lines, values, tokens, rows)
            return Matrix(left, 1, self._stride), packed
        lines = Matrix(left, (count_panels(self._chunk_tokens) | 1) * PANEL, PANEL)
        packing.pack(worker.target, form, lines, values, rows, tokens, transposed=True)
        return lines._replace(column_stride=1), packed


def is_large(total: Total) -> bool:
    return total.values is not None and _rows(total) * total.cotangents.width >= LARGE_TOTAL


def _fold(total: Pointer, folded: Pointer, afresh: Int) -> None:
    """Moves a panel into the folded sum, and leaves in its place what that has rounded off."""
    code = total.code
    small = total.load_vector(PANEL)
    large = code.choose(afresh, tiles.zeros(code).address, folded).load_vector(PANEL)
    both = large + small
    folded.store(both)
    total.store((both.intrinsic("fabs") < math.inf).select(small - (both - large), 0))


def _rows(total: Total) -> int:
    return 1 if total.values is None else total.values.width


def _panels(total: Total) -> int:
    return count_panels(total.cotangents.width)
