"""A kernel's products with the weights. A team splits each by panels of columns."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxrnn.engines.cpu import packing, tiles
from jaxrnn.engines.cpu.handler import Buffer, Worker
from jaxrnn.engines.cpu.layout import Layout
from jaxrnn.engines.cpu.matrices import Matrix, count_panels, zeros
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import InMemory, is_small
from jaxrnn.engines.cpu.tables import Per, Place, Table
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Tiling
from jaxrnn.engines.cpu.tokens import Span
from jaxrnn.engines.cpu.values import Index, Int
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.graphs.program import Rate

NARROW_PANELS = 5
LARGE_MATRIX = 2**20  # So many weights outgrow the second-level cache by far.


class View(NamedTuple):
    """How a matrix, or its transpose, lies in an array of `size` floats."""

    size: int
    offset: int
    row_stride: int
    transposed: bool


class Factor(NamedTuple):
    """A matrix as products use it. Several may use one."""

    table: Table
    view: View
    form: Format
    depth: int
    width: int
    small: bool
    in_step: bool

    @property
    def narrow(self) -> bool:
        """Whether one row would wait for each of its few sums, as in most backward passes."""
        fits = self.in_step and count_panels(self.width) <= NARROW_PANELS
        return fits and self.view.transposed and not self.form.rounds

    @property
    def size(self) -> int:
        return self.depth * self.width

    @property
    def can_stay_in_place(self) -> bool:
        return not (self.small or self.view.transposed or self.form.rounds or self.width < PANEL)

    def prefetches(self, target: Target) -> bool:
        """That gains up to a third, but only where tiles would wait. Wider registers do sooner."""
        return self.size >= LARGE_MATRIX * (1 if target.lanes == PANEL else 2)


class Products:
    """Multiplies by the matrices and adds the biases.

    It gives the layout's buffer for each matrix the size of the array that the matrix lies in, and
    that for each bias whole panels.

    Attributes:
        scratch: The buffers that it needs among the results.
    """

    def __init__(self, layout: Layout, views: Mapping[Table, View], target: Target) -> None:
        self._layout, self._target = layout, target
        self._weights: dict[Table, Factor] = {}  # By the table of each product's result.
        self._packed: dict[Factor, Buffer] = {}
        planned = [(s.rate, product) for s in layout.plan.stages for product in s.products]
        for rate, (product, (_, matrix, *bias), result) in planned:
            form, view = Format.of(product.params["rounding"], target), views[matrix.table]
            depth, width = product.operands[1].shape
            weight = Factor(
                matrix.table, view, form, depth, width, is_small(product, rate), rate is Rate.STEP
            )
            self._weights[result], panels = weight, count_panels(weight.width)
            layout.buffers[matrix.table] = Buffer((view.size,))
            layout.buffers.update({b.table: Buffer((panels * PANEL,), b.table.dtype) for b in bias})
            # An odd depth spreads the panels over the cache.
            shape = panels, form.room(weight.depth) + 1, PANEL
            self._packed[weight] = Buffer(("packs" if weight.can_stay_in_place else 1, *shape))

        rounded = [w.form.room(w.depth) + PANEL for w in self._packed if w.form.rounds]
        self._stride = max(rounded, default=0)
        self._rounded = Buffer(("tasks", "members", layout.chunk_tokens * self._stride))
        self.scratch = [*self._packed.values(), self._rounded]

    def pack(self, worker: Worker) -> None:
        """Has the whole crew pack the matrices, before any task begins."""
        for weight, packed in self._packed.items():
            with worker.code.when(worker.code.integer(packed.dimensions(worker.sizes)[0]) > 0):
                self._pack(worker, weight)

    def multiply(self, walk: Walk, product: InMemory, tokens: Span) -> None:
        """Runs a product for some consecutive tokens."""
        code, weight = walk.worker.code, self._weights[product.result]
        if weight.small:
            self._row_by_row(walk, product, tokens)
        elif weight.narrow:
            one_row = code.integer(walk.worker.sizes.batch).equals(1)
            with code.when(one_row):
                self._row_by_row(walk, product, tokens)
            with code.when(~one_row):
                self._in_tiles(walk, product, tokens)
        else:
            self._in_tiles(walk, product, tokens)

    def _row_by_row(self, walk: Walk, product: InMemory, tokens: Span) -> None:
        worker, weight = walk.worker, self._weights[product.result]
        with walk.each(tokens) as address:
            out, left = address(Place(product.result)), address(product.operands[0])
            views = out, start_of(walk, product), left, self._as_packed(worker, weight)
            tiles.multiply_row(worker.target, *views, weight.depth, weight.width)

    def _in_tiles(self, walk: Walk, product: InMemory, tokens: Span) -> None:
        worker, weight = walk.worker, self._weights[product.result]
        code, target, width = worker.code, worker.target, weight.width
        out, start = walk.matrix(product.result, PANEL, tokens.first), start_of(walk, product)
        in_place = worker.sizes.packs < int(weight.can_stay_in_place)
        panels = code.choose(in_place, width // PANEL, count_panels(width))
        # Every other call goes from right to left, and so begins with what is still in cache.
        mirror = code.count_passes() % 2 > 0
        with worker.team.phase(panels) as part:
            (left, shifts), (first, stop) = self._left(walk, product, tokens), part.of(panels)

            def run(
                tiling: Tiling, right: Matrix, column: Index, panels: Index, **options: Int | None
            ) -> None:
                own_out, own_start, right = (m.from_column(column) for m in (out, start, right))
                sizes = tokens.size, weight.form.words(weight.depth), panels, shifts
                tiles.multiply(target, tiling, own_out, own_start, left, right, *sizes, **options)

            own = first * PANEL, stop - first
            with code.when(~in_place):
                tiling = Tiling(weight.form.per_word, weight.prefetches(target))
                half = tiles.ends_in_half(target, width, stop)
                run(tiling, self._as_packed(worker, weight), *own, mirror=mirror, half=half)
            if not weight.can_stay_in_place:
                return
            right, in_tiles = self._in_place(worker, weight, PANEL), in_place
            if weight.size >= LARGE_MATRIX:
                # Bands are up to twice as fast as tiles here, and elsewhere up to a third slower.
                in_bands = in_place & (tokens.size * weight.size > 2 * LARGE_MATRIX)
                with code.when(in_bands):
                    run(Tiling(1, in_bands=True), right, *own)
                in_tiles &= ~in_bands
            with code.when(in_tiles):
                run(Tiling(1), right, *own, mirror=mirror)
            if width % PANEL:
                # The last panel is moved left to fit the matrix, and repeats some columns.
                with code.when(in_place & stop.equals(panels)):
                    run(Tiling(1), right, width - PANEL, 1)

    def _pack(self, worker: Worker, weight: Factor) -> None:
        with worker.crew.phase(count_panels(weight.width)) as part:
            first, stop = part.of(count_panels(weight.width))
            out = self._as_packed(worker, weight).from_(0, first)
            self._pack_panels(worker, weight, out, first, stop)

    def _pack_panels(
        self, worker: Worker, weight: Factor, out: Matrix, first: Int, stop: Int
    ) -> None:
        transposed, source = weight.view.transposed, self._in_place(worker, weight, 1)
        source = source.from_(*(first * PANEL, 0)[:: 1 if transposed else -1])
        sizes = weight.depth, (stop * PANEL).at_most(weight.width) - first * PANEL
        packing.pack(worker.target, weight.form, out, source, *sizes, transposed=transposed)

    def _left(self, walk: Walk, product: InMemory, tokens: Span) -> tuple[Matrix, Matrix]:
        """The tokens' values as tiles take them, and the shift of each row."""
        weight, table = self._weights[product.result], product.operands[0].table
        left, unshifted = walk.matrix(table, 1, tokens.first), zeros(walk.worker.code)
        if table.per in (Per.FRAME, Per.ROW):
            return left._replace(row_stride=0), Matrix(walk.offsets(table, tokens), 1, 0)
        if not weight.form.rounds:
            return left, unshifted
        rounded = Matrix(walk.worker.own_part(self._rounded), self._stride, 1)
        packing.encode_rows(weight.form, rounded, left, tokens.size, weight.depth)
        return rounded, unshifted

    def _in_place(self, worker: Worker, weight: Factor, column_stride: int) -> Matrix:
        address = worker.addresses[self._layout.buffers[weight.table]] + weight.view.offset
        return Matrix(address, weight.view.row_stride, column_stride)

    def _as_packed(self, worker: Worker, weight: Factor) -> Matrix:
        packed = self._packed[weight]
        return Matrix(worker.addresses[packed], PANEL, int(packed.shape[2]) * PANEL)


def start_of(walk: Walk, product: InMemory) -> Matrix:
    """What its sums are added to: its bias, or zeros."""
    if len(product.operands) < 3:
        return zeros(walk.worker.code)
    return Matrix(walk.start_of(product.operands[2].table), 0, PANEL)
