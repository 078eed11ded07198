"""The products of a kernel for one row, which spends most of its time reading the weights.

A matrix is packed in *strips*, as wide as a tile of one row, each in row-major order. That tile
then reads one stream of addresses, which Zen 5's second-level cache delivers up to twice as fast as
a stream for each panel.
"""

from collections.abc import Iterator

from jaxrnn.engines.cpu import tiles
from jaxrnn.engines.cpu.dots import Dot
from jaxrnn.engines.cpu.handler import Worker
from jaxrnn.engines.cpu.matrices import Matrix, count_panels
from jaxrnn.engines.cpu.plan import InMemory
from jaxrnn.engines.cpu.products import Factor, Products, start_of
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.tiles import BLOCK_DEPTH, Tiling
from jaxrnn.engines.cpu.tokens import Span
from jaxrnn.engines.cpu.values import Int
from jaxrnn.engines.cpu.walk import Walk

STRIP_PANELS = 8  # Wider strips leave less in the cache for the pass that comes back over them.


class Strips(Products):
    """For a worker that is alone, and always packs."""

    def _in_tiles(self, walk: Walk, product: InMemory, tokens: Span) -> None:
        worker, code, weight = walk.worker, walk.worker.code, self._weights[product.result]
        dot, depth = Dot(worker.target, weight.form.per_word), weight.form.words(weight.depth)
        out, start = walk.matrix(product.result, PANEL, tokens.first), start_of(walk, product)
        left, shifts = self._left(walk, product, tokens)
        mirror = (code.count_passes() + walk.earlier_calls) % 2 > 0
        for first, panels, right in self._strips(worker, weight, mirror):
            views = out.from_(0, first), start.from_(0, first), left
            # One token needs no call. The routine would sum a greater depth in another order.
            single = tokens.size.equals(1) & (code.integer(depth) <= BLOCK_DEPTH)
            with code.when(single):
                sizes = 1, code.integer(depth), panels * PANEL
                tiles.multiply_tile(code, dot, *views, shifts, right, *sizes)
            with code.when(~single):
                sizes = tokens.size, depth, panels, shifts
                tiles.multiply(worker.target, Tiling(weight.form.per_word), *views, right, *sizes)

    def _pack(self, worker: Worker, weight: Factor) -> None:
        if weight.small or weight.narrow:  # These are not taken in tiles.
            super()._pack(worker, weight)
            return
        for first, panels, out in self._strips(worker, weight, worker.code.integer(0) > 0):
            self._pack_panels(worker, weight, out, first, first + panels)

    def _strips(
        self, worker: Worker, weight: Factor, mirror: Int
    ) -> Iterator[tuple[Int, int, Matrix]]:
        """Yields a strip's first panel, their number, and itself: in a loop, and for the rest."""
        # Not the worker's target: the processor that packs need not be the one that multiplies.
        code, widest = worker.code, min(self._target.tile_panels[0], STRIP_PANELS)
        whole, rest = divmod(count_panels(weight.width), widest)

        def strip(number: Int, panels: int) -> tuple[Int, int, Matrix]:
            corner = self._as_packed(worker, weight).at(0, number * widest)
            return number * widest, panels, Matrix(corner, panels * PANEL, PANEL)

        if whole:
            with code.range(0, whole) as turn:
                yield strip(code.choose(mirror, whole - 1 - turn, turn), widest)
        if rest:
            yield strip(code.integer(whole), rest)
