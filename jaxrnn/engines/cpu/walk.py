"""The way through rows and steps that the forward and the backward loop share.

    task    the rows of one thread; tasks share nothing that they write
    group   up to `GROUP_ROWS` of those rows, taken through all their steps together
    chunk   as many consecutive steps of a group as the scratch tables have lines for
    token   one live step of one row

Tokens are numbered without gaps, so products see dense matrices and padding costs no arithmetic.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.engines.cpu import pointwise, tiles
from jaxrnn.engines.cpu.code import Index, Int, Pointer
from jaxrnn.engines.cpu.handler import FLOAT_BYTES, Buffer, Task
from jaxrnn.engines.cpu.layout import GROUP_ROWS, Layout
from jaxrnn.engines.cpu.plan import Per, Stage, Table, TableProduct
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.tiles import Matrix


class Position(NamedTuple):
    """A step of a row and, if that is a token, its numbers."""

    t: Index
    row: Int
    in_step: Index = 0
    in_chunk: Index = 0


class Chunk(NamedTuple):
    """Steps are counted here in the order of the walk, whichever way that goes in time."""

    first_step: Int
    stop_step: Int
    tokens: Int


class Walk:
    """Writes the loops of one task."""

    def __init__(self, task: Task, layout: Layout) -> None:
        self._task, self._layout = task, layout
        self._code, self._sizes = task.code, task.sizes
        self._down = task.addresses[layout.route.down].load_flag()
        scratch = task.own_part(layout.scratch)
        self._tables = {table: scratch + offset for table, offset in layout.offsets.items()}
        self._tables |= {table: task.addresses[array] for table, array in layout.arrays.items()}
        self._first_row = self._stop_row = task.code.integer(0)  # Of the current group.

    # Groups and chunks

    @contextlib.contextmanager
    def groups(self) -> Iterator[None]:
        """Loops over groups of nearly equal size, moving their carry into scratch and back."""
        first, stop = self._task_rows()
        count = (stop - first).ceil_div(GROUP_ROWS)
        with self._code.range(0, count) as group:
            self._first_row = first + (stop - first) * group // count
            self._stop_row = first + (stop - first) * (group + 1) // count
            for outside, inside, width in self._carry_lines(self._layout.carry_in):
                pointwise.copy(outside, inside, width)
            yield
            for outside, inside, width in self._carry_lines(self._layout.carry_out):
                pointwise.copy(inside, outside, width)

    @contextlib.contextmanager
    def chunks(self) -> Iterator[Chunk]:
        """Loops over the chunks of a group. A chunk takes steps while one more is sure to fit."""
        code, steps = self._code, self._sizes.time
        room = self._layout.chunk_tokens - (self._stop_row - self._first_row)
        step = code.variable(0)
        with code.while_(lambda: step.value < steps):
            first, tokens = step.value, code.variable(0)
            with code.while_(lambda: (step.value < steps) & (tokens.value <= room)):
                tokens.value += self._for_tokens(self._time_at(step.value), 0, lambda _: None)
                step.value += 1
            yield Chunk(first, step.value, tokens.value)

    def _task_rows(self) -> tuple[Int, Int]:
        """This task's range of rows. Ranges hold equal shares of the tokens, not of the rows."""
        code, sizes = self._code, self._sizes

        def cost(row: Int) -> Int:
            tokens = code.variable(1)  # Even an empty row has a carry to copy.
            with code.range(0, sizes.time) as t:
                tokens.value += self._flag(self._layout.route.live, t, row).as_count()
            return tokens.value

        total, before, first, stop = (code.variable(0) for _ in range(4))
        with code.range(0, sizes.batch) as row:
            total.value += cost(row)
        with code.range(0, sizes.batch) as row:
            tokens = cost(row)
            owner = (before.value + tokens // 2) * sizes.tasks // total.value
            first.value += (owner < self._task.number).as_count()
            stop.value += (owner <= self._task.number).as_count()
            before.value += tokens
        return first.value, stop.value

    # Work on a chunk

    def run_steps(self, chunk: Chunk) -> None:
        """Runs the cell's stages, step after step."""
        code, seen = self._code, self._code.variable(0)
        with self._steps(chunk) as t:
            first_token, tokens = seen.value, 0
            with code.when(~self._down):
                self._apply_resets(t)
            for stage in self._layout.plan.stages:
                tokens = self._for_tokens(t, first_token, functools.partial(self._run_stage, stage))
                for planned in stage.products:
                    self.multiply(planned, tokens, first_token)
            with code.when(self._down):
                self._apply_resets(t)
            seen.value += tokens

    def multiply(self, planned: TableProduct, tokens: Int, first_token: Index = 0) -> None:
        """Runs a product for some consecutive tokens."""
        weight, bias = self._layout.weights[planned]
        if bias is None:
            start = Matrix(self._code.constant(bytes(FLOAT_BYTES * PANEL)), 0, 0)
        else:
            start = Matrix(self._task.addresses[bias], 0, PANEL)
        tiles.multiply(
            self._task.target,
            out=self.matrix(planned.result, PANEL, first_token),
            start=start,
            left=self.matrix(planned.operand, 1, first_token),
            right=tiles.packed(self._task.addresses[weight], planned.operand.width),
            rows=tokens,
            depth=planned.operand.width,
            panels=tiles.count_panels(planned.result.width),
        )

    def copy_tokens(self, chunk: Chunk, source: Table, destination: Table) -> None:
        """Copies each token's line: a gather into scratch, or a scatter out of it."""

        def copy(token: Position) -> None:
            pointwise.copy(self._line(source, token), self._line(destination, token), source.width)

        seen = self._code.variable(0)
        with self._steps(chunk) as t:
            seen.value += self._for_tokens(t, seen.value, copy)

    def zero_padding(self, chunk: Chunk, tables: Sequence[Table]) -> None:
        """Zeroes the lines of the steps that are not live."""
        live = self._layout.route.live
        with (
            self._steps(chunk) as t,
            self._rows() as row,
            self._code.when(~self._flag(live, t, row)),
        ):
            self._zero(tables, Position(t, row))

    @contextlib.contextmanager
    def _steps(self, chunk: Chunk) -> Iterator[Int]:
        with self._code.range(chunk.first_step, chunk.stop_step) as step:
            yield self._time_at(step)

    def _time_at(self, step: Int) -> Int:
        return self._code.choose(self._down, self._sizes.time - 1 - step, step)

    # Work on a step

    def _rows(self) -> contextlib.AbstractContextManager[Int]:
        return self._code.range(self._first_row, self._stop_row)

    def _for_tokens(self, t: Int, first_token: Index, visit: Callable[[Position], None]) -> Int:
        """Visits the tokens of one step, and returns their number."""
        seen = self._code.variable(0)
        with self._rows() as row, self._code.when(self._flag(self._layout.route.live, t, row)):
            visit(Position(t, row, in_step=seen.value, in_chunk=first_token + seen.value))
            seen.value += 1
        return seen.value

    def _run_stage(self, stage: Stage, token: Position) -> None:
        pointwise.run_stage(self._code, stage, lambda table: self._line(table, token))

    def _apply_resets(self, t: Int) -> None:
        with self._rows() as row, self._code.when(self._flag(self._layout.route.reset, t, row)):
            self._zero(jax.tree.leaves(self._layout.plan.carry), Position(t, row))

    def _zero(self, tables: Sequence[Table], position: Position) -> None:
        for table in tables:
            pointwise.zero(self._line(table, position), table.width)

    # Addresses

    def matrix(self, table: Table, column_stride: int, first_token: Index = 0) -> Matrix:
        """A scratch table as a matrix, from the line of a step's first token on."""
        whole = Matrix(self._tables[table], table.stride, column_stride)
        return whole.from_(first_token, 0) if table.per is Per.CHUNK_TOKEN else whole

    def _line(self, table: Table, position: Position) -> Pointer:
        match table.per:
            case Per.ROW:
                index = position.row - self._first_row
            case Per.STEP_TOKEN:
                index = position.in_step
            case Per.CHUNK_TOKEN:
                index = position.in_chunk
            case Per.FRAME:
                index = self._frame(position.t, position.row)
            case Per.RESIDUAL:
                index = position.t * self._sizes.batch + position.row
            case Per.CALL:
                index = 0
        return self._tables[table] + index * table.stride

    def _carry_lines(self, arrays: Any) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Yields, inside a loop over the group, a row's carry in `arrays` and in scratch."""
        tables = jax.tree.leaves(self._layout.plan.carry)
        with self._rows() as row:
            for array, table in zip(jax.tree.leaves(arrays), tables, strict=True):
                outside = self._task.addresses[array] + row * table.width
                yield outside, self._line(table, Position(0, row)), table.width

    def _flag(self, flags: Buffer, t: Int, row: Int) -> Int:
        return (self._task.addresses[flags] + self._frame(t, row)).load_flag()

    def _frame(self, t: Index, row: Int) -> Int:
        sizes = self._sizes
        return t * sizes.batch + row if self._layout.time_major else row * sizes.time + t
