"""Lets a task's members be *runners*, which take its chunks in turn, instead of a team.

A runner does all the work of its chunk alone. Only its steps must wait, for those of the chunk
before. So the products before and after the steps run beside the steps of other chunks, and nothing
but the carry passes from core to core.

Whoever is free claims the next chunk. So a runner only ever waits for one that is at work, and one
alone gets through. Which of the totals a chunk is added to follows from its number, and so no bit
depends on who has run it.
"""

import contextlib
from collections.abc import Iterator

from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.team import SLOT_FLOATS, wait_for
from jaxrnn.engines.cpu.values import INT64, Int, Pointer


class Relay:
    """Writes one runner's side. With one runner, every member takes every chunk, and none waits.

    Its slots, one for each runner, must start as zeros.
    """

    def __init__(self, slots: Pointer, runners: Int) -> None:
        self._code, self._slots, self._runners = slots.code, slots, runners
        self._claimed, self._stepped = ((slots + line * PANEL).to(INT64) for line in (1, 2))
        self._chunk = self._code.variable(0)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Around the work of each chunk, which it skips if another runner has claimed that."""
        code, chunk, own = self._code, self._chunk.value, self._code.variable(1)
        with code.when(self._runners > 1):
            own.value = (self._claimed.atomic("max", chunk + 1) <= chunk).as_count()
        with code.when(own.value > 0):
            yield
        self._chunk.value = chunk + 1

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Around a chunk's steps."""
        return self._in_order(self._stepped, self._chunk.value)

    def wait_for_steps(self) -> None:
        """Until the carry has been through all chunks so far."""
        self._wait(self._stepped, self._chunk.value)

    @contextlib.contextmanager
    def adding(self) -> Iterator[tuple[Int, Int]]:
        """Yields to which runner's totals a chunk is added, and how many those already have."""
        runner, earlier = self._chunk.value % self._runners, self._chunk.value // self._runners
        with self._in_order((self._slots + runner * SLOT_FLOATS).to(INT64), earlier):
            yield runner, earlier

    @contextlib.contextmanager
    def _in_order(self, counter: Pointer, number: Int) -> Iterator[None]:
        self._wait(counter, number)
        yield
        with self._code.when(self._runners > 1):
            counter.atomic_store(number + 1)

    def _wait(self, counter: Pointer, number: Int) -> None:
        with self._code.when(self._runners > 1):
            wait_for(counter, number)
