"""The work on tokens that the forward and the backward loop share. Each piece is a team's phase."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.engines.cpu import pointwise
from jaxrnn.engines.cpu.handler import Worker
from jaxrnn.engines.cpu.layout import Layout
from jaxrnn.engines.cpu.plan import Per, Table, TableProduct
from jaxrnn.engines.cpu.tiles import Matrix
from jaxrnn.engines.cpu.tokens import Rows, Span, Tokens
from jaxrnn.engines.cpu.values import Index, Int, Pointer


class Position(NamedTuple):
    """A step of a row and, if that is a token, its numbers."""

    t: Index
    row: Int
    in_step: Index = 0
    in_chunk: Index = 0


class Walk:
    """Writes one worker's way through its task."""

    def __init__(self, worker: Worker, layout: Layout) -> None:
        self.worker, self._layout, self._code = worker, layout, worker.code
        self._tokens, self._carry = Tokens(worker, layout), jax.tree.leaves(layout.plan.carry)
        scratch = worker.own_part(layout.scratch)
        self._tables = {table: scratch + offset for table, offset in layout.offsets.items()}
        self._tables |= {table: worker.addresses[array] for table, array in layout.arrays.items()}
        self._group = Rows(*[worker.code.integer(0)] * 2)

    @contextlib.contextmanager
    def chunks(self, results: Sequence[Table]) -> Iterator[Span]:
        """Loops over all chunks. Moves the carry, and zeroes the padding of the `results`."""
        code, team = self._code, self.worker.team
        with self._tokens.groups() as self._group:
            with team.range(self._group.size) as slot:
                for outside, inside, width in self._carry_lines(self._layout.carry_in, slot):
                    pointwise.copy(outside, inside, width)
            with self._tokens.chunks(self._group) as chunk:
                yield chunk
            with team.range(self._group.size) as slot:
                with code.when(self._tokens.ends_in_reset(slot)):
                    self._zero(self._carry, Position(0, self._group.first + slot))
                for outside, inside, width in self._carry_lines(self._layout.carry_out, slot):
                    pointwise.copy(inside, outside, width)
            self._zero_padding(results)

    def run_steps(
        self, chunk: Span, multiply: Callable[["Walk", TableProduct, Span], None], members: int
    ) -> None:
        """Runs the cell's stages, step after step, shared among at most some members."""
        with self.worker.team.at_most(members), self._tokens.steps(chunk) as step:
            for index, stage in enumerate(self._layout.plan.stages):
                with self._each(step) as (token, after_reset):
                    if index == 0:
                        with self._code.when(after_reset):
                            self._zero(self._carry, token)
                    pointwise.run_stage(self._code, stage, lambda table: self._line(table, token))
                for planned in stage.products:
                    multiply(self, planned, step)

    def copy_tokens(self, chunk: Span, source: Table, destination: Table) -> None:
        """Copies each token's line: a gather into scratch, or a scatter out of it."""
        with self._each(chunk) as (token, _):
            pointwise.copy(self._line(source, token), self._line(destination, token), source.width)

    def matrix(self, table: Table, column_stride: int, first_token: Index = 0) -> Matrix:
        """A scratch table as a matrix, from the line of a step's first token on."""
        whole = Matrix(self._tables[table], table.stride, column_stride)
        return whole.from_(first_token, 0) if table.per is Per.CHUNK_TOKEN else whole

    @contextlib.contextmanager
    def _each(self, span: Span) -> Iterator[tuple[Position, Int]]:
        with self.worker.team.range(span.size) as index:
            t, row, after_reset = self._tokens[span.first + index]
            yield Position(t, row, in_step=index, in_chunk=span.first + index), after_reset

    def _zero_padding(self, tables: Sequence[Table]) -> None:
        code, (first, count) = self._code, self._group
        with (
            code.when(self._tokens.any_padding()),
            self.worker.team.range(self.worker.sizes.time) as t,
            code.range(first, first + count) as row,
            code.when(~self._tokens.is_live(t, row)),
        ):
            self._zero(tables, Position(t, row))

    def _zero(self, tables: Sequence[Table], position: Position) -> None:
        for table in tables:
            pointwise.zero(self._line(table, position), table.width)

    def _line(self, table: Table, position: Position) -> Pointer:
        match table.per:
            case Per.ROW:
                index = position.row - self._group.first
            case Per.STEP_TOKEN:
                index = position.in_step
            case Per.CHUNK_TOKEN:
                index = position.in_chunk
            case Per.FRAME:
                index = self._tokens.frame(position.t, position.row)
            case Per.RESIDUAL:
                index = position.t * self.worker.sizes.batch + position.row
            case Per.CALL:
                index = 0
        return self._tables[table] + index * table.stride

    def _carry_lines(self, arrays: Any, slot: Int) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Yields each part of a row's carry, in `arrays` and in scratch."""
        row = self._group.first + slot
        for array, table in zip(jax.tree.leaves(arrays), self._carry, strict=True):
            outside = self.worker.addresses[array] + row * table.width
            yield outside, self._line(table, Position(0, row)), table.width
