"""Lets several workers share work that is too fine to hand out through a thread pool.

Every member of a team runs the same loops, and all work lies in *phases*. A phase has up to one
part for each member, and nobody leaves it before all are done. A member claims its own part, whose
data its cache holds, and then any that nobody has claimed. So it only ever waits for a thread that
is at work, and one member alone gets through. One that starts late finds phases done, and catches
up. A part computes the same bits whoever runs it.
"""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.values import INT32, INT64, POINTER, Index, Int, Pointer

SLOT_FLOATS = 64
"""A part's two numbers lie in separate cache lines, so a claim seldom has to leave its core."""

# How often a member looks whether another's part is done: before it tries to take the part (some
# 2 µs), and before it offers its core to other threads.
PATIENCE = 8_000
SPINS = 50_000


class Part(NamedTuple):
    number: Int
    among: Int

    def of(self, size: Index) -> tuple[Int, Int]:
        """This part's share of `range(size)`."""
        return self.number * size // self.among, (self.number + 1) * size // self.among


class Team:
    """Writes one member's side of the phases. The slots must start as zeros."""

    def __init__(self, slots: Pointer, size: Int, member: Int) -> None:
        self._code, self._slots, self._size, self.member = slots.code, slots, size, member
        self._phases, self._most = self._code.variable(0), 2**31
        if "next_part" not in self._code.module.globals:
            _define_next_part(self._code.module)

    def alone_if(self, condition: Int) -> "Team":
        """This team, or one of this member alone. The two share a count of phases."""
        other = copy.copy(self)
        other._size = self._code.choose(condition, 1, self._size)
        return other

    @contextlib.contextmanager
    def phase(self, most_parts: Index) -> Iterator[Part]:
        """Loops over the parts that this member gets."""
        code = self._code
        if self._most == 1:
            yield Part(code.integer(0), code.integer(1))
            return
        count = self._size.at_most(self._most).at_most(most_parts)
        count, part = code.choose(count > 0, count, 1), code.variable(0)
        self._phases.value += (self._size > 1).as_count()  # Only those that every member runs.

        def take_next(finished: Index, if_alone: int) -> None:
            part.value = if_alone
            with code.when(self._size > 1):
                state = self._slots, self._phases.value, count, self.member, finished
                part.value = Int(code, code.call("next_part", INT64, *state))

        take_next(-1, if_alone=0)
        with code.while_(lambda: part.value >= 0):
            index = part.value
            yield Part(index, count)
            take_next(index, if_alone=-1)

    @contextlib.contextmanager
    def at_most(self, members: int) -> Iterator[None]:
        """Limits the parts of the phases inside. For one member, they all become one phase."""
        whole = self._most
        with self.phase(1) if members == 1 else contextlib.nullcontext():
            self._most = members
            yield
            self._most = whole

    @contextlib.contextmanager
    def range(self, size: Index) -> Iterator[Int]:
        """A phase that loops over `range(size)`."""
        with self.phase(size) as part, self._code.range(*part.of(size)) as index:
            yield index


class Alone(Team):
    """A team that is known to have one member. Its phases are no code at all."""

    def __init__(self, code: Function) -> None:
        self._code, self.member, self._most = code, code.integer(0), 1

    @contextlib.contextmanager
    def at_most(self, members: int) -> Iterator[None]:
        yield


def wait_for(counter: Pointer, least: Int) -> None:
    """Until another member, which is at work, has counted this far."""
    _spin(counter, least, SPINS)
    with counter.code.while_(lambda: counter.atomic_load() < least):
        if hasattr(os, "sched_yield"):
            counter.code.call("sched_yield", INT32)


def _spin(counter: Pointer, least: Int, looks: Index) -> None:
    looked = counter.code.variable(0)
    with counter.code.while_(lambda: (counter.atomic_load() < least) & (looked.value < looks)):
        looked.value += 1


def _define_next_part(module: Any) -> None:
    """Marks a part as done, and claims another. If none is left, waits, and returns −1."""
    code = Function(module, "next_part", INT64, [POINTER, *[INT64] * 4])
    slots, phase, count, member, finished = code.parameters

    def claimed(part: Int) -> Pointer:
        """The last phase in which the part was claimed."""
        return (slots + part * SLOT_FLOATS).to(INT64)

    def done(part: Int) -> Pointer:
        """Twice the last phase in which it was done, plus 1 if that was by another member."""
        return (slots + part * SLOT_FLOATS + SLOT_FLOATS // 2).to(INT64)

    def pending(part: Int) -> Int:
        return done(part).atomic_load() < 2 * phase

    with code.when(finished >= 0):
        done(finished).atomic_store(2 * phase + finished.differs(member).as_count())
    with code.range(member, member + count) as turn:
        part = turn % count
        expected = part.differs(member) & (done(part).atomic_load() % 2).equals(0)
        _spin(done(part), 2 * phase, code.choose(expected, PATIENCE, 0))
        with code.when(pending(part)), code.when(claimed(part).atomic("max", phase) < phase):
            code.finish(part)
    with code.range(0, count) as part:
        wait_for(done(part), 2 * phase)
    code.finish(code.integer(-1))
