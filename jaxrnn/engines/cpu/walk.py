"""The way through rows and steps that the forward and the backward loop share.

    task    the rows of one thread; tasks share nothing that they write
    group   up to `GROUP_ROWS` of those rows, taken through all their steps together
    chunk   as many consecutive steps of a group as the scratch tables have lines for
    token   one live step of one row

Tokens are numbered without gaps, so products see dense matrices and padding costs no arithmetic.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxrnn.engines.cpu import pointwise, tiles
from jaxrnn.engines.cpu.code import Function, Index, Int, Pointer
from jaxrnn.engines.cpu.handler import Buffer, Sizes
from jaxrnn.engines.cpu.plan import Per, Stage, Table, TableProduct
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Matrix

GROUP_ROWS = 64


class Route(NamedTuple):
    """The operands that say which way to walk, and where to stop. See `common.Flags`."""

    down: Any
    live: Any
    reset: Any


class Packed(NamedTuple):
    """A product's weight as `tiles.pack` leaves it, and its bias padded to whole panels."""

    weight: Any
    bias: Any


class Token(NamedTuple):
    t: Int
    row: Int
    in_step: Index  # Its number among the tokens of its step,
    in_chunk: Index  # and among those of its chunk.


class Chunk(NamedTuple):
    first: Int  # Steps are counted in the order of the walk.
    stop: Int
    tokens: Int


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is fixed when a loop is generated: its stages, and its memory."""

    target: Target
    time_major: bool
    chunk_tokens: int
    tables: Sequence[Table]
    carry: Sequence[Table]
    stages: Sequence[Stage]

    def buffer(self, table: Table) -> Buffer:
        """The type of the array that a table is, or that a table of the carry is copied from."""
        if table.per is Per.ROW:
            return Buffer(("batch", table.width))
        time_first = self.time_major or table.per is Per.RESIDUAL
        return Buffer((*(("time", "batch") if time_first else ("batch", "time")), table.width))

    def route(self) -> Route:
        flags = Buffer(self.buffer(Table(Per.FRAME, 1)).shape[:-1], boolean=True)
        return Route(down=Buffer((), boolean=True), live=flags, reset=flags)

    def scratch(self) -> tuple[dict[Table, int], int]:
        """Where each scratch table begins in a task's scratch memory, and the size of that."""
        tables = [table for table in self.tables if table.in_scratch]
        lines = [self.chunk_tokens if t.per is Per.CHUNK_TOKEN else GROUP_ROWS for t in tables]
        sizes = [count * table.stride for count, table in zip(lines, tables, strict=True)]
        *offsets, total = itertools.accumulate(sizes, initial=0)
        return dict(zip(tables, offsets, strict=True)), total


class Walk:
    """Writes the loops of one task."""

    def __init__(
        self,
        code: Function,
        layout: Layout,
        sizes: Sizes,
        task: Int,
        route: Route,
        scratch: Pointer,
        arrays: dict[Table, Pointer],
        weights: dict[TableProduct, Packed],
    ) -> None:
        offsets, size = layout.scratch()
        self._code, self._layout, self._sizes, self._task = code, layout, sizes, task
        self._route, self._weights = route, weights
        self._down = route.down.load_flag()
        self._tables = arrays | {t: scratch + task * size + start for t, start in offsets.items()}
        self._first_row = self._stop_row = code.integer(0)  # Of the current group.

    # Memory

    def line(self, table: Table, token: Token) -> Pointer:
        """The address of a token's line in a table."""
        match table.per:
            case Per.ROW:
                index = token.row - self._first_row
            case Per.STEP_TOKEN:
                index = token.in_step
            case Per.CHUNK_TOKEN:
                index = token.in_chunk
            case Per.FRAME:
                index = self._frame(token.t, token.row)
            case Per.RESIDUAL:
                index = token.t * self._sizes.batch + token.row
        return self._tables[table] + index * table.stride

    def matrix(self, table: Table, column_stride: int, first_token: Index = 0) -> Matrix:
        """A scratch table as a matrix, from the line of a step's first token on."""
        whole = Matrix(self._tables[table], table.stride, column_stride)
        return whole.from_(first_token, 0) if table.per is Per.CHUNK_TOKEN else whole

    def copy(self, source: Table, destination: Table, token: Token) -> None:
        pointwise.copy(self.line(source, token), self.line(destination, token), source.width)

    def zero(self, tables: Sequence[Table], token: Token) -> None:
        for table in tables:
            pointwise.zero(self.line(table, token), table.width)

    def multiply(self, planned: TableProduct, tokens: Int, first_token: Index = 0) -> None:
        """Runs a product for some consecutive tokens."""
        weight, bias = self._weights[planned]
        zeros = Matrix(self._code.constant(bytes(4 * PANEL)), 0, 0)
        tiles.multiply(
            self._layout.target,
            out=self.matrix(planned.result, PANEL, first_token),
            start=zeros if bias is None else Matrix(bias, 0, PANEL),
            left=self.matrix(planned.operand, 1, first_token),
            right=tiles.packed(weight, planned.operand.width),
            rows=tokens,
            depth=planned.operand.width,
            panels=tiles.count_panels(planned.result.width),
        )

    # Loops, outermost first

    @contextlib.contextmanager
    def groups(self, initial: Sequence[Pointer], final: Sequence[Pointer]) -> Iterator[None]:
        """Loops over groups of nearly equal size, moving their carry into scratch and back."""
        first, stop = self._task_rows()
        count = (stop - first).ceil_div(GROUP_ROWS)
        with self._code.range(0, count) as group:
            self._first_row = first + (stop - first) * group // count
            self._stop_row = first + (stop - first) * (group + 1) // count
            for array, line, width in self._carry_lines(initial):
                pointwise.copy(array, line, width)
            yield
            for array, line, width in self._carry_lines(final):
                pointwise.copy(line, array, width)

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Chunk]:
        """Loops over the chunks of a group. A chunk takes steps while one more is sure to fit."""
        code, time = self._code, self._sizes.time
        room = self._layout.chunk_tokens - (self._stop_row - self._first_row)
        position = code.variable(0)
        with code.while_(lambda: position.value < time):
            first, tokens = position.value, code.variable(0)
            with code.while_(lambda: (position.value < time) & (tokens.value <= room)):
                tokens.value += self._count_tokens(self._time_at(position.value))
                position.value += 1
            yield Chunk(first, position.value, tokens.value)

    def for_tokens(
        self, chunk: Chunk, visit: Callable[[Token], None], zeroing: Sequence[Table] = ()
    ) -> None:
        """Visits a chunk's tokens, and zeroes some tables at the steps that are not live."""
        seen = self._code.variable(0)
        with self._code.range(chunk.first, chunk.stop) as position:
            seen.value += self._for_step_tokens(self._time_at(position), seen.value, visit, zeroing)

    def run_steps(self, chunk: Chunk) -> None:
        """Runs the cell's stages for each step of a chunk."""
        code, seen = self._code, self._code.variable(0)
        with code.range(chunk.first, chunk.stop) as position:
            t, first_token, tokens = self._time_at(position), seen.value, 0
            with code.when(~self._down):
                self._apply_resets(t)
            for stage in self._layout.stages:

                def run(token: Token, stage: Stage = stage) -> None:
                    pointwise.run_stage(code, stage, lambda table: self.line(table, token))

                tokens = self._for_step_tokens(t, first_token, run)
                for planned in stage.products:
                    self.multiply(planned, tokens, first_token)
            with code.when(self._down):
                self._apply_resets(t)
            seen.value += tokens

    def _for_step_tokens(
        self,
        t: Int,
        first_token: Int,
        visit: Callable[[Token], None],
        zeroing: Sequence[Table] = (),
    ) -> Int:
        """Visits the tokens of one step, and returns their number."""
        code, seen = self._code, self._code.variable(0)
        with code.range(self._first_row, self._stop_row) as row:
            token = Token(t, row, seen.value, first_token + seen.value)
            live = self._flag(self._route.live, t, row)
            with code.when(live):
                visit(token)
                seen.value += 1
            with code.when(~live):
                self.zero(zeroing, token)
        return seen.value

    def _count_tokens(self, t: Int) -> Int:
        return self._for_step_tokens(t, self._code.integer(0), lambda _: None)

    def _apply_resets(self, t: Int) -> None:
        code = self._code
        with (
            code.range(self._first_row, self._stop_row) as row,
            code.when(self._flag(self._route.reset, t, row)),
        ):
            self.zero(self._layout.carry, Token(t, row, 0, 0))

    def _carry_lines(self, arrays: Sequence[Pointer]) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Yields, inside a loop over the group, a row's carry in `arrays` and in scratch."""
        with self._code.range(self._first_row, self._stop_row) as row:
            token = Token(self._code.integer(0), row, 0, 0)
            for array, table in zip(arrays, self._layout.carry, strict=True):
                yield array + row * table.width, self.line(table, token), table.width

    def _task_rows(self) -> tuple[Int, Int]:
        """This task's range of rows. Ranges hold equal shares of the tokens, not of the rows."""
        code, sizes = self._code, self._sizes

        def cost(row: Int) -> Int:
            tokens = code.variable(1)  # An empty row has a carry to copy.
            with code.range(0, sizes.time) as t:
                tokens.value += self._flag(self._route.live, t, row).as_count()
            return tokens.value

        total, before, first, stop = (code.variable(0) for _ in range(4))
        with code.range(0, sizes.batch) as row:
            total.value += cost(row)
        with code.range(0, sizes.batch) as row:
            tokens = cost(row)
            owner = (before.value + tokens // 2) * sizes.tasks // total.value
            first.value += (owner < self._task).as_count()
            stop.value += (owner <= self._task).as_count()
            before.value += tokens
        return first.value, stop.value

    def _time_at(self, position: Int) -> Int:
        return self._code.choose(self._down, self._sizes.time - 1 - position, position)

    def _frame(self, t: Int, row: Int) -> Int:
        sizes = self._sizes
        return t * sizes.batch + row if self._layout.time_major else row * sizes.time + t

    def _flag(self, flags: Pointer, t: Int, row: Int) -> Int:
        return (flags + self._frame(t, row)).load_flag()
