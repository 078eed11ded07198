"""The gradients of the weights, which grow chunk by chunk while the cotangents are in cache.

Each task has its own, and JAX adds them up in order, so the bits never depend on timing.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.engines.cpu import packing, pointwise, tiles
from jaxrnn.engines.cpu.handler import Buffer
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import Table
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.tiles import Matrix, count_panels
from jaxrnn.engines.cpu.values import Int
from jaxrnn.engines.cpu.walk import Walk


class Total(NamedTuple):
    """The sum over tokens of `valuesᵀ @ cotangents`, or of the cotangents themselves."""

    values: Table | None
    cotangents: Table

    @property
    def rows(self) -> int:
        return 1 if self.values is None else self.values.width

    @property
    def panels(self) -> int:
        return count_panels(self.cotangents.width)


class Totals:
    """Keeps some totals.

    Attributes:
        results: The buffers for what `gather` takes.
        scratch: The other buffers that it needs among the results.
    """

    def __init__(self, totals: Sequence[Total], form: Format, chunk_tokens: int) -> None:
        self._form, self._chunk_tokens = form, chunk_tokens
        self._buffers = {t: Buffer(("tasks", t.rows, t.panels * PANEL)) for t in totals}
        self._depth = form.room(chunk_tokens) + 1
        self._stride = (max(count_panels(total.rows) for total in totals) | 1) * PANEL
        widths = self._stride, max(total.panels for total in totals) * PANEL
        self.scratch = [Buffer(("tasks", "members", self._depth * w * form.rounds)) for w in widths]
        self.results = list(self._buffers.values())

    def gather(self, results: Sequence[Array]) -> dict[Total, Array]:
        """Adds up the tasks' totals, once the kernel has run."""
        sums = {}
        for total, per_task in zip(self._buffers, results, strict=True):
            whole = functools.reduce(jnp.add, per_task)[:, : total.cotangents.width]
            sums[total] = whole[0] if total.values is None else whole
        return sums

    def start(self, walk: Walk) -> None:
        """Products read whole panels, but steps write only the width of a line."""
        for table in dict.fromkeys(total.cotangents for total in self._buffers):
            if rest := -table.width % PANEL:
                with walk.worker.team.range(self._chunk_tokens) as token:
                    pointwise.zero(walk.matrix(table, 1).at(token, table.width), rest)

    def add(self, walk: Walk, tokens: Int) -> None:
        """Adds a chunk's tokens to the totals. The first chunk starts them from zero."""
        worker = walk.worker
        afresh = worker.code.count_passes().equals(0)
        for total, buffer in self._buffers.items():
            with worker.team.phase(total.panels) as part:
                first, stop = part.of(total.panels)
                out = Matrix(worker.own_part(buffer), total.panels * PANEL, PANEL).from_(0, first)
                start = tiles.zeros(worker.code).if_(afresh, out)
                right = walk.matrix(total.cotangents, PANEL).from_(0, first)
                paired, depth = False, tokens
                if total.values is None:
                    left = Matrix(worker.code.constant(np.float32(1).tobytes()), 0, 0)
                elif self._form.rounds:
                    values = walk.matrix(total.values, 1)
                    left, right = self._round(walk, values, right, tokens, total.rows, stop - first)
                    paired, depth = self._form.paired, self._form.words(tokens)
                else:
                    left = walk.matrix(total.values, 1).transposed()
                sizes = total.rows, depth, stop - first
                tiles.multiply(worker.target, paired, out, start, left, right, *sizes)

    def _round(
        self, walk: Walk, values: Matrix, cotangents: Matrix, tokens: Int, rows: int, panels: Int
    ) -> tuple[Matrix, Matrix]:
        """Both operands are packed, as it is the tokens that pair up in each."""
        worker, (left, right) = walk.worker, map(walk.worker.own_part, self.scratch)
        packed = Matrix(right, PANEL, self._depth * PANEL)
        lines = Matrix(left, self._stride, PANEL)
        packing.pack(worker.target, self._form, lines, values, tokens, rows)
        packing.pack(worker.target, self._form, packed, cotangents, tokens, panels * PANEL)
        return Matrix(left, 1, self._stride), packed
