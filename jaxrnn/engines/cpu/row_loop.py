"""The loop of `loop.py` for one row whose steps are all live, over a carry that the caller keeps.

A call of one step reads each weight once. If they outgrow a cache, the next call would find none of
them there. So every other call reads them in the opposite order, which changes no result.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxrnn.engines.cpu.handler import Worker
from jaxrnn.engines.cpu.layout import Layout
from jaxrnn.engines.cpu.loop import Form, Generated
from jaxrnn.engines.cpu.plan import Stage, Sweep
from jaxrnn.engines.cpu.strips import Strips
from jaxrnn.engines.cpu.tables import Table
from jaxrnn.engines.cpu.tokens import Rows, Span, Token, Tokens
from jaxrnn.engines.cpu.values import Index, Int, Pointer
from jaxrnn.engines.cpu.walk import Walk
from jaxrnn.graphs.program import Rate

# Up to this many weights stay in the first-level cache, so one step at a time is as fast as any.
SINGLE_STEP_WEIGHTS = 8192
CHUNK_STEPS = 24


class RowLoop(Generated):
    """Its `write_loop` takes a `RowWalk`."""

    def __init__(self, form: Form) -> None:
        in_cache = form.count_weights() <= SINGLE_STEP_WEIGHTS
        super().__init__(form._replace(row_chunk=1 if in_cache else CHUNK_STEPS), Strips)
        self._movable = None if in_cache else _movable(self.layout.plan.stages)

    def _run(self, walk: Walk, stages: Sequence[Stage], tokens: Span) -> None:
        code, movable = walk.worker.code, self._movable
        moved = walk.worker.sizes.time.equals(1) & (code.integer(walk.earlier_calls) % 2 > 0)
        if movable and stages[0].rate is Rate.BEFORE:
            with code.when(moved):
                super()._run(walk, [movable], Span(0, code.integer(1)))
        elif stages[0] is movable:
            with code.when(~moved):
                super()._run(walk, stages[:1], tokens)
            stages = stages[1:]
        super()._run(walk, stages, tokens)


class RowWalk(Walk):
    """It has no carry to move, and no padding to zero."""

    def __init__(
        self, worker: Worker, layout: Layout, carry: Iterable[Pointer], calls: Int
    ) -> None:
        super().__init__(worker, layout, _AllLive(worker, layout))
        tables: Any = layout.plan.arrays.carry
        self._tables |= zip(tables, carry, strict=True)
        self.earlier_calls = calls

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Span]:
        with self._tokens.chunks(self._group) as chunk:
            yield chunk


class _AllLive(Tokens):
    """One row's steps, in order. They need no list."""

    def __init__(self, worker: Worker, layout: Layout) -> None:
        self._worker, self._layout, self._code = worker, layout, worker.code
        self._zero, self._one = map(worker.code.integer, (0, 1))
        self._first = self._zero

    @contextlib.contextmanager
    def chunks(self, group: Rows) -> Iterator[Span]:
        time, most = self._worker.sizes.time, self._layout.chunk_tokens
        with self._code.range(0, time, most) as self._first:
            yield Span(0, self._one if most == 1 else (time - self._first).at_most(most))

    @contextlib.contextmanager
    def steps(self, chunk: Span) -> Iterator[Span]:
        with self._code.range(0, chunk.size) as step:
            yield Span(step, self._one)

    def __getitem__(self, number: Int) -> Token:
        return Token(self._first + number, self._zero)

    def after(self, t: Index) -> None:
        """The processor foresees one row's lines by itself."""


def _movable(stages: Sequence[Stage]) -> Stage | None:
    """The step's first stage, if it multiplies and needs nothing from those before it."""
    before = [stage for stage in stages if stage.rate is Rate.BEFORE]
    first = next((stage for stage in stages if stage.rate is Rate.STEP), None)
    if not (before and first and first.products):
        return None
    shared = _tables(first) & set().union(*map(_tables, before))
    return None if any(table.in_scratch for table in shared) else first


def _tables(stage: Stage) -> set[Table]:
    """Those that it reads or writes."""
    tables = set()
    for work in stage.work + stage.products:
        if isinstance(work, Sweep):
            places = [*work.loads.values(), *(place for _, place in work.stores + work.reductions)]
            places += [place for operands in work.lookups.values() for place in operands]
        else:
            places = work.operands
            tables.add(work.result)
        tables.update(place.table for place in places)
    return tables
