"""One worker's way through the tokens of its task. Each piece of work is a phase of its team."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxrnn.engines.cpu import pointwise
from jaxrnn.engines.cpu.handler import Buffer, Worker
from jaxrnn.engines.cpu.layout import Layout
from jaxrnn.engines.cpu.matrices import Matrix
from jaxrnn.engines.cpu.plan import InMemory, Sweep
from jaxrnn.engines.cpu.tables import Per, Place, Table
from jaxrnn.engines.cpu.tokens import Rows, Span, Tokens
from jaxrnn.engines.cpu.values import Index, Int, Pointer
from jaxrnn.graphs.program import Rate


class Position(NamedTuple):
    """A step of a row and, if that is a token, its numbers."""

    t: Index
    row: Int
    in_step: Index = 0
    in_chunk: Index = 0


class Walk:
    """Writes the loops, and finds each token's lines in the tables."""

    earlier_calls: Index = 0  # On the same carry, for a kernel that counts them.

    def __init__(self, worker: Worker, layout: Layout, tokens: Tokens | None = None) -> None:
        self.worker, self._layout, self._code = worker, layout, worker.code
        self._tokens = tokens or Tokens(worker, layout)
        scratch = {buffer: worker.own_part(buffer) for buffer in layout.scratch}
        self._tables = {
            table: scratch[buffer] + layout.offsets[table]
            if table.in_scratch
            else worker.addresses[buffer]
            for table, buffer in layout.buffers.items()
        }
        self._group = Rows(*[worker.code.integer(0)] * 2)

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Span]:
        """Loops over all chunks. Moves the carry, and zeroes the padding of what is written."""
        team, relay, arrays = self.worker.task_crew, self.worker.relay, self._layout.plan.arrays
        with self._tokens.groups() as self._group:
            with team.range(self._group.size) as slot:
                for outside, inside, width in self._carry_lines(self._layout.carry_in, slot):
                    pointwise.copy(outside, inside, width)
            with self._tokens.chunks(self._group) as chunk, relay.turn():
                yield chunk
            if any(stage.rate is Rate.STEP for stage in self._layout.plan.stages):
                relay.wait_for_steps()
            with team.range(self._group.size) as slot:
                for outside, inside, width in self._carry_lines(self._layout.carry_out, slot):
                    pointwise.copy(inside, outside, width)
            self._zero_padding(arrays.outputs + arrays.saves)

    @contextlib.contextmanager
    def steps(self, chunk: Span, members: int) -> Iterator[Span]:
        """Loops over a chunk's steps, whose work is shared among at most some members."""
        worker = self.worker
        with (
            worker.relay.stepping(),
            worker.team.at_most(members),
            self._tokens.steps(chunk) as step,
        ):
            yield step

    def work(self, work: Sequence[Sweep | InMemory], tokens: Span) -> None:
        """Does a stage's work on each of some tokens."""
        if work:
            with self._positions(tokens) as position:
                later = self._tokens.after(position.t)
                upcoming = None if later is None else self._at(position._replace(t=later))
                for each in work:
                    pointwise.run(self._code, each, self._at(position), upcoming)

    @contextlib.contextmanager
    def each(self, tokens: Span) -> Iterator[pointwise.Address]:
        """Loops over some tokens."""
        with self._positions(tokens) as position:
            yield self._at(position)

    def start_of(self, table: Table) -> Pointer:
        return self._tables[table]

    def matrix(self, table: Table, column_stride: int, first_token: Index = 0) -> Matrix:
        """A scratch table as a matrix, from the line of a step's first token on."""
        whole = Matrix(self._tables[table], table.stride, column_stride)
        return whole.from_(first_token, 0) if table.per is Per.CHUNK_TOKEN else whole

    def offsets(self, table: Table, tokens: Span) -> Pointer:
        """Lists where the lines of some tokens begin in a table."""
        listed = self._code.integers(self._layout.chunk_tokens)
        with self._code.range(0, tokens.size) as index:
            line = self._line(Position(*self._tokens[tokens.first + index]), table)
            (listed + index).store(line * table.stride)
        return listed

    @contextlib.contextmanager
    def _positions(self, tokens: Span) -> Iterator[Position]:
        with self.worker.team.range(tokens.size) as index:
            yield Position(*self._tokens[tokens.first + index], index, tokens.first + index)

    def _at(self, position: Position) -> pointwise.Address:
        return functools.partial(self._address, position)

    def _zero_padding(self, tables: Sequence[Table]) -> None:
        code, (first, count) = self._code, self._group
        with (
            code.when(self._tokens.any_padding()),
            self.worker.task_crew.range(self.worker.sizes.time) as t,
            code.range(first, first + count) as row,
            code.when(~self._tokens.is_live(t, row)),
        ):
            for table in tables:
                pointwise.zero(self._address(Position(t, row), Place(table)), table.width)

    def _address(self, position: Position, place: Place) -> Pointer:
        table, column = place
        return self._tables[table] + (self._line(position, table) * table.stride + column)

    def _line(self, position: Position, table: Table) -> Index:
        match table.per:
            case Per.ROW:
                return position.row - self._group.first
            case Per.STEP_TOKEN:
                return position.in_step
            case Per.CHUNK_TOKEN:
                return position.in_chunk
            case Per.FRAME:
                return self._tokens.frame(position.t, position.row)
            case Per.RESIDUAL:
                return position.t * self.worker.sizes.batch + position.row
            case Per.CALL | Per.WORKER:
                return 0

    def _carry_lines(
        self, arrays: Sequence[Buffer], slot: Int
    ) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Yields each part of a row's carry, in `arrays` and in scratch."""
        row = self._group.first + slot
        for array, table in zip(arrays, self._layout.plan.arrays.carry, strict=True):
            outside = self.worker.addresses[array] + row * table.width
            yield outside, self._address(Position(0, row), Place(table)), table.width
