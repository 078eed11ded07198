"""Cuts a line of values into the blocks that vector code takes at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.values import Index, Pointer, Vector

# Each operation spans several registers, which overlaps the long chains of tanh and σ. Half this
# many lanes measured 5% slower forward, and twice as many no faster.
LANES = 32
END = 8  # So many lanes are moved left to end with a line, as fewer take several loads or stores.


class Block(NamedTuple):
    """Some columns of a line, as one vector. Nothing beyond them is touched.

    Attributes:
        repeats: How many lanes of its last `END` hold the same columns as those before them.
    """

    column: Index
    lanes: int
    repeats: int = 0

    def load(self, line: Pointer) -> Vector:
        if not self.repeats:
            return (line + self.column).load_vector(self.lanes)
        head, end = ((line + column).load_vector(len(lanes)) for column, lanes in self._parts())
        end = end.shuffle(end, (lane % END for lane in range(head.lanes)))
        return head.shuffle(end, range(self.lanes))

    def store(self, line: Pointer, values: Vector) -> None:
        if not self.repeats:
            (line + self.column).store(values)
            return
        for column, lanes in self._parts():
            (line + column).store(values.shuffle(values, lanes))

    def _parts(self) -> list[tuple[Index, range]]:
        head = self.lanes - END
        moved = self.column + (head - self.repeats)
        return [(self.column, range(head)), (moved, range(head, self.lanes))]


def blocks(code: Function, width: int, *, exact: bool = False) -> Iterator[Block]:
    """Yields one inside a loop over whole blocks, and one for the rest.

    Unless they must be `exact`, the last may hold some columns twice. No two share a column.
    """
    rest = width % LANES
    repeats = 0 if exact or rest < END else -rest % END
    if width > rest:
        with code.range(0, width - rest, LANES) as column:
            yield Block(column, LANES)
    if rest:
        yield Block(width - rest, rest + repeats, repeats)
