"""Lists the live steps. A worker has its own lists, and needs no phase for them.

    task    a range of rows; tasks share nothing that they write
    group   up to `GROUP_ROWS` of those rows, taken through all their steps together
    chunk   as many consecutive steps of a group as the scratch tables have lines for
    token   one live step of one row

Tokens are numbered without gaps, so products see dense matrices and padding costs no arithmetic.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxrnn.engines.cpu.handler import Worker
from jaxrnn.engines.cpu.layout import GROUP_ROWS, Layout
from jaxrnn.engines.cpu.values import INT32, Index, Int, Pointer


class Rows(NamedTuple):
    first: Int
    size: Int


class Span(NamedTuple):
    """Consecutive tokens of a chunk."""

    first: Index
    size: Int


class Token(NamedTuple):
    t: Int
    row: Int


def relay_tokens(tokens: Any, runners: Any) -> Any:
    """Enough for a chunk in a relay. Each runner should get several, as some idle at both ends."""
    return tokens // (6 * runners) + 11


class Tokens:
    """Writes the loops over a task's groups, chunks and steps. The first two run at least once."""

    def __init__(self, worker: Worker, layout: Layout) -> None:
        self._worker, self._layout, self._code = worker, layout, worker.code
        self._route = layout.route._make(worker.addresses[array] for array in layout.route)
        room = layout.chunk_tokens + 1
        self._listed = [self._code.integers(room) for _ in Token._fields]
        self._step_ends = self._code.integers(room)
        self._padding = self._code.variable(0)
        self._down = worker.sizes.down > 0

    @contextlib.contextmanager
    def groups(self) -> Iterator[Rows]:
        """Loops over groups of nearly equal size."""
        code, task = self._code, self._task_rows()
        count = code.choose(task.size > 0, task.size.ceil_div(GROUP_ROWS), 1)
        with code.range(0, count) as group:
            start, stop = (task.size * (group + n) // count for n in (0, 1))
            self._padding.value = (stop - start) * self._worker.sizes.time
            yield Rows(task.first + start, stop - start)

    @contextlib.contextmanager
    def chunks(self, group: Rows) -> Iterator[Span]:
        """Loops over the chunks of a group. A chunk takes steps while one more is sure to fit.

        There is at least one for each runner, even if it is empty, as that starts their totals.
        """
        code, time, runners = self._code, self._worker.sizes.time, self._worker.sizes.runners
        down, room = self._down, self._layout.chunk_tokens - group.size
        room = code.choose(
            runners > 1, room.at_most(relay_tokens(time * group.size, runners)), room
        )
        walked, chunks = code.variable(0), code.variable(0)
        with code.until(lambda: (walked.value >= time) & (chunks.value >= runners)):
            chunks.value += 1
            tokens, steps = code.variable(0), code.variable(0)
            with code.while_(lambda: (walked.value < time) & (tokens.value <= room)):
                t, before = code.choose(down, time - 1 - walked.value, walked.value), tokens.value
                with code.range(0, group.size) as slot:
                    tokens.value += self._list(tokens.value, t, group.first + slot)
                (self._step_ends + steps.value).store(tokens.value)
                steps.value += (tokens.value > before).as_count()
                walked.value += 1
            self._padding.value -= tokens.value
            yield Span(0, tokens.value)

    @contextlib.contextmanager
    def steps(self, chunk: Span) -> Iterator[Span]:
        """Loops over those steps of a chunk that have a token."""
        first, step = self._code.variable(0), self._code.variable(0)
        with self._code.while_(lambda: first.value < chunk.size):
            stop = (self._step_ends + step.value).load()
            yield Span(first.value, stop - first.value)
            first.value, step.value = stop, step.value + 1

    def __getitem__(self, number: Int) -> Token:
        return Token(*((column + number).load() for column in self._listed))

    def after(self, t: Index) -> Int | None:
        """The step that comes next, if it pays to prefetch its lines. It may lie beyond the end."""
        return self._code.choose(self._down, -1, 1) + t

    def any_padding(self) -> Int:
        """Once a group's chunks are over: whether any of its steps was not live."""
        return self._padding.value > 0

    def is_live(self, t: Int, row: Int) -> Int:
        return self._routed(self._route.live + self.frame(t, row)).load_flag()

    def frame(self, t: Index, row: Int) -> Int:
        """The index of a step of a row, in an array laid out like the inputs."""
        sizes = self._worker.sizes
        return t * sizes.batch + row if self._layout.time_major else row * sizes.time + t

    def _routed(self, place: Pointer) -> Pointer:
        """A place in the route or, if that is empty, one that holds 1."""
        one = self._code.constant((1).to_bytes(4, "little"))
        return self._code.choose(self._worker.sizes.masks > 0, place, one)

    def _list(self, number: Int, t: Int, row: Int) -> Int:
        """Writes a step into the lists, where the next overwrites it unless this returns 1."""
        for column, value in zip(self._listed, (t, row), strict=True):
            (column + number).store(value)
        return self.is_live(t, row).as_count()

    def _task_rows(self) -> Rows:
        """Tasks get equal shares of the tokens, not of the rows."""
        code, sizes, task = self._code, self._worker.sizes, self._worker.task

        def cost(row: Int) -> Int:
            tokens = self._routed(self._route.tokens.to(INT32) + row).load()
            return tokens + 1  # Even an empty row has a carry to copy.

        total, before, first, stop = (code.variable(0) for _ in range(4))
        with code.range(0, sizes.batch) as row:
            total.value += cost(row)
        with code.range(0, sizes.batch) as row:
            middle = (before.value + cost(row) // 2) * sizes.tasks
            first.value += (middle < task * total.value).as_count()
            stop.value += (middle < (task + 1) * total.value).as_count()
            before.value += cost(row)
        return Rows(first.value, stop.value - first.value)
