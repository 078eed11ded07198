"""Where a kernel keeps the values of a step. A *token* is one live step of one row."""

import dataclasses
import enum
from typing import NamedTuple

from jaxrnn.engines.cpu.matrices import count_panels
from jaxrnn.engines.cpu.targets import PANEL


class Per(enum.Enum):
    """What a table has one line for."""

    WORKER = "the token at hand, in a worker's own scratch memory"
    STEP_TOKEN = "each token of a step, in scratch memory"
    CHUNK_TOKEN = "each token of a chunk of steps, in scratch memory"
    ROW = "each row of a group, in scratch memory"
    FRAME = "each step of each row, in an array laid out like the inputs"
    RESIDUAL = "each step of each row, in an array with time first"
    CALL = "the whole call, in an array"


@dataclasses.dataclass(eq=False)
class Table:
    """Lines of `width` values. In scratch memory each takes 32 bits, and truth is 1.0."""

    per: Per
    width: int
    dtype: str = "float32"

    @property
    def in_sequence(self) -> bool:
        return self.per in (Per.FRAME, Per.RESIDUAL)

    @property
    def in_scratch(self) -> bool:
        return not self.in_sequence and self.per is not Per.CALL

    @property
    def stride(self) -> int:
        """Scratch lines are an odd number of cache lines, which spreads them over the cache."""
        return (count_panels(self.width) | 1) * PANEL if self.in_scratch else self.width


class Place(NamedTuple):
    table: Table
    column: int = 0


class Tables(NamedTuple):
    """Those of a program's arrays, under the names of its fields."""

    weights: tuple[Table, ...]
    carry: tuple[Table, ...]
    frames: tuple[Table, ...]
    residuals: tuple[Table, ...]
    outputs: tuple[Table, ...]
    saves: tuple[Table, ...]
