"""A kernel's products with the cell's matrices. A team splits each by panels of columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxrnn.cells import Cell
from jaxrnn.engines.cpu import packing, tiles
from jaxrnn.engines.cpu.handler import Buffer, Worker
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.plan import TableProduct
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.tiles import Matrix, count_panels
from jaxrnn.engines.cpu.tokens import Span
from jaxrnn.engines.cpu.values import Index
from jaxrnn.engines.cpu.walk import Walk


class Parameters(NamedTuple):
    """A product's whole matrix, and its own columns of the bias, padded to whole panels."""

    matrix: Any
    bias: Any


class Products:
    """Multiplies by the matrices and adds the biases, or multiplies by the transposes.

    Attributes:
        operands: The buffers for what `parameters` returns.
        scratch: The buffers that it needs among the results.
    """

    def __init__(
        self,
        cell: Cell,
        products: Sequence[TableProduct],
        form: Format,
        chunk_tokens: int,
        *,
        transposed: bool,
    ) -> None:
        self._form, self._transposed = form, transposed
        self._first_column = {p: p.product.columns(cell).start for p in products}
        self._given: dict[TableProduct, Parameters] = {}
        self._packed: dict[TableProduct, Buffer] = {}
        for planned in products:
            panels = count_panels(planned.result.width)
            biased = planned.product.has_bias(cell) and not transposed
            matrix = Buffer(getattr(cell, planned.product.weight).shape)
            self._given[planned] = Parameters(matrix, Buffer((panels * PANEL,)) if biased else None)
            copies = "packs" if self._can_stay_in_place(planned) else 1
            # An odd depth spreads the panels over the cache.
            depth = form.room(planned.operand.width) + 1
            self._packed[planned] = Buffer((copies, panels, depth, PANEL))

        self._stride = max(form.room(planned.operand.width) for planned in products) + PANEL
        self._rounded = Buffer(("tasks", "members", chunk_tokens * self._stride * form.rounds))
        self.operands = list(self._given.values())
        self.scratch = [*self._packed.values(), self._rounded]

    def parameters(self, cell: Cell) -> list[Parameters]:
        """The operands, for a cell like the one that the kernel was made for."""
        operands = []
        for planned, given in self._given.items():
            bias: Any = given.bias and planned.product.parameters(cell)[1]
            padded = given.bias and jnp.pad(bias, (0, -len(bias) % PANEL))
            operands.append(Parameters(getattr(cell, planned.product.weight), padded))
        return operands

    def pack(self, worker: Worker) -> None:
        """Has the whole crew pack the matrices, before any task begins."""
        code = worker.code
        for planned, packed in self._packed.items():
            depth, width = planned.operand.width, planned.result.width
            copies = code.integer(packed.dimensions(worker.sizes)[0])
            with code.when(copies > 0), worker.crew.phase(count_panels(width)) as part:
                first, stop = part.of(count_panels(width))
                source = self._in_place(worker, planned, 1)
                source = source.from_(*(first * PANEL, 0)[:: 1 if self._transposed else -1])
                out = self._as_packed(worker, planned).from_(0, first)
                columns = (stop * PANEL).at_most(width) - first * PANEL
                packing.pack(
                    worker.target,
                    self._form,
                    out,
                    source,
                    depth,
                    columns,
                    transposed=self._transposed,
                )

    def multiply(self, walk: Walk, planned: TableProduct, tokens: Span) -> None:
        """Runs a product for some consecutive tokens."""
        worker, form = walk.worker, self._form
        code, depth, width = worker.code, planned.operand.width, planned.result.width
        out = walk.matrix(planned.result, PANEL, tokens.first)
        bias = self._given[planned].bias
        start = tiles.zeros(code) if bias is None else Matrix(worker.addresses[bias], 0, PANEL)
        right, panels = self._as_packed(worker, planned), code.integer(count_panels(width))
        in_place = self._can_stay_in_place(planned) and worker.sizes.packs.equals(0)
        if in_place is not False:
            right = self._in_place(worker, planned, PANEL).if_(in_place, right)
            panels = code.choose(in_place, width // PANEL, panels)

        # Every other call goes from right to left, and so begins with what is still in cache.
        mirror = code.count_passes() % 2 > 0
        with worker.team.phase(panels) as part:
            left = walk.matrix(planned.operand, 1, tokens.first)
            if form.rounds:
                rounded = Matrix(worker.own_part(self._rounded), self._stride, 1)
                packing.encode_rows(form, rounded, left, tokens.size, depth)
                left = rounded

            def run(views: Sequence[Matrix], panels: Index) -> None:
                out, start, right = views
                sizes = tokens.size, form.words(depth), panels
                tiles.multiply(worker.target, form.paired, out, start, left, right, *sizes)

            first, stop = part.of(panels)
            views = [view.from_(0, first) for view in (out, start, right)]
            run([view.mirrored(stop - first).if_(mirror, view) for view in views], stop - first)
            if in_place is not False and width % PANEL:
                # The last panel is moved left to fit the matrix, and repeats some columns.
                with code.when(in_place & stop.equals(panels)):
                    run([view.from_column(width - PANEL) for view in (out, start, right)], 1)

    def _can_stay_in_place(self, planned: TableProduct) -> bool:
        return not (self._transposed or self._form.rounds or planned.result.width < PANEL)

    def _in_place(self, worker: Worker, planned: TableProduct, column_stride: int) -> Matrix:
        matrix = self._given[planned].matrix
        address = worker.addresses[matrix] + self._first_column[planned]
        return Matrix(address, matrix.shape[1], column_stride)

    def _as_packed(self, worker: Worker, planned: TableProduct) -> Matrix:
        packed = self._packed[planned]
        return Matrix(worker.addresses[packed], PANEL, int(packed.shape[2]) * PANEL)
