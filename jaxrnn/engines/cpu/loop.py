"""The kernel, for any program: for each chunk, its stages in order, then the totals."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrnn.engines.common import Operands, Results
from jaxrnn.engines.cpu import splitting
from jaxrnn.engines.cpu.handler import Buffer, Kernel, Worker
from jaxrnn.engines.cpu.layout import GROUP_ROWS, Layout
from jaxrnn.engines.cpu.plan import Stage, plan
from jaxrnn.engines.cpu.products import Products, View
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.tokens import Span
from jaxrnn.engines.cpu.totals import Totals, is_large
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.graphs.program import Program, Rate

CHUNK_TOKENS = 96  # Enough rows for a product to run at full speed.
# Each chunk rewrites the totals. If those outgrow the cache, it pays to have fewer chunks.
LONG_CHUNK_TOKENS = 256


class Form(NamedTuple):
    """All that a kernel's code depends on.

    Attributes:
        program: Of flat vectors.
        dtypes: Those of its arrays, field by field.
        views: For each of its weights that is a matrix, how that lies in its array.
        name: What a profiler calls it.
        row_chunk: If it is only ever to run one row, the steps in a chunk.
    """

    program: Program
    dtypes: tuple[tuple[str, ...], ...]
    views: tuple[View | None, ...]
    time_major: bool
    target: Target
    name: str = "forward"
    row_chunk: int | None = None

    def count_weights(self) -> int:
        """Those of its products."""
        return sum(one.operands[1].size for one in self.program.nodes() if one.op == "product")


class Written(NamedTuple):
    """What a kernel writes. `Totals.gather` turns its sums into the program's."""

    results: Results
    scratch: Any


class Generated:
    """The kernel of a form.

    Attributes:
        kernel: From `Operands`, with a `Route` for the live steps, to `Written`.
    """

    def __init__(self, form: Form, multiplier: type[Products] = Products) -> None:
        planned = plan(form.program, form.dtypes)
        chunk = LONG_CHUNK_TOKENS if any(map(is_large, planned.totals)) else CHUNK_TOKENS
        arrays = planned.arrays
        views = {
            table: view for table, view in zip(arrays.weights, form.views, strict=True) if view
        }
        chunk, rows = (form.row_chunk, 1) if form.row_chunk else (chunk, GROUP_ROWS)
        layout = Layout(planned, time_major=form.time_major, chunk_tokens=chunk, group_rows=rows)
        self.layout = layout
        self.products = products = multiplier(layout, views, form.target)
        self.totals = totals = Totals(planned.totals, form.target, chunk)

        weights, _, frames, residuals, outputs, saves = map(layout.of, arrays)
        operands = Operands(weights, layout.carry_in, frames, residuals, layout.route)
        results = Results(layout.carry_out, outputs, saves, totals.results)
        sizes = Buffer(("threads", "down", 0))  # It only tells the kernel those.
        written = Written(results, (layout.scratch, products.scratch, totals.scratch, sizes))
        self.kernel = Kernel(form.name, form.target, operands, written, self._write)
        self.cost = splitting.Cost.of(form.program, planned, self.kernel, chunk)

    def _write(self, worker: Worker) -> None:
        self.products.pack(worker)
        self.write_loop(Walk(worker, self.layout))

    def write_loop(self, walk: Walk) -> None:
        """All that follows the packing of the weights."""
        self.totals.start(walk)
        with walk.chunks() as chunk:
            for rate, stages in itertools.groupby(self.layout.plan.stages, lambda s: s.rate):
                if rate is Rate.STEP:
                    with walk.steps(chunk, self.cost.step_members) as step:
                        self._run(walk, list(stages), step)
                else:
                    self._run(walk, list(stages), chunk)
            self.totals.add(walk, chunk.size)

    def _run(self, walk: Walk, stages: Sequence[Stage], tokens: Span) -> None:
        for stage in stages:
            walk.work(stage.work, tokens)
            for product in stage.products:
                self.products.multiply(walk, product, tokens)
