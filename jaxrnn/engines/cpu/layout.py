"""The memory of a kernel: the arrays that it takes and gives, and its scratch tables."""

from typing import Any, NamedTuple

from jaxrnn.engines.cpu.handler import Buffer
from jaxrnn.engines.cpu.plan import Plan
from jaxrnn.engines.cpu.tables import Per, Table

GROUP_ROWS = 64
"""The most rows that a task takes through time together. It bounds the scratch memory."""

# Who has a part of their own in each scratch buffer, and the tables in it.
_OWNERS = {
    ("tasks",): [Per.ROW],
    ("tasks", "runners"): [Per.STEP_TOKEN, Per.CHUNK_TOKEN],
    ("tasks", "members"): [Per.WORKER],
}


class Route(NamedTuple):
    """The operands that say at which steps to stop. They are empty if every step is live."""

    live: Any
    tokens: Any  # Of each row. They only balance the tasks.


class Layout:
    """Gives each table of a plan a buffer of its own, or a part of some scratch memory.

    Attributes:
        buffers: For each table, the buffer that it lies in.
        offsets: For each in scratch memory, where it begins in its owner's part.
    """

    def __init__(self, plan: Plan, *, time_major: bool, chunk_tokens: int, group_rows: int) -> None:
        assert chunk_tokens >= group_rows, "a chunk must have room for one step"
        self.group_rows = group_rows
        self.plan, self.time_major, self.chunk_tokens = plan, time_major, chunk_tokens
        arrays, time_first = plan.arrays, ("time", "batch")
        frames = time_first if time_major else time_first[::-1]
        self.route = Route(Buffer(("masks", *frames), "bool"), Buffer(("masks", "batch"), "int32"))
        self.carry_in, self.carry_out = (
            tuple(Buffer(("batch", table.width), table.dtype) for table in arrays.carry)
            for _ in range(2)
        )

        self.offsets: dict[Table, int] = {}
        self.buffers: dict[Table, Buffer] = {}
        self.scratch: list[Buffer] = []
        for owners, kinds in _OWNERS.items():
            tables = [table for table in plan.scratch if table.per in kinds]
            self.scratch.append(Buffer((*owners, self._lay(tables))))
            self.buffers |= dict.fromkeys(tables, self.scratch[-1])
        for table in (
            arrays.weights + arrays.frames + arrays.residuals + arrays.outputs + arrays.saves
        ):
            axes = {Per.FRAME: frames, Per.RESIDUAL: time_first, Per.CALL: ()}[table.per]
            self.buffers[table] = Buffer((*axes, table.width), table.dtype)

    def of(self, tables: Any) -> tuple[Buffer, ...]:
        return tuple(self.buffers[table] for table in tables)

    def _lay(self, tables: list[Table]) -> int:
        """Puts tables end to end, and returns how many floats they take."""
        floats, lines = 0, {Per.WORKER: 1, Per.CHUNK_TOKEN: self.chunk_tokens}
        for table in tables:
            self.offsets[table] = floats
            floats += lines.get(table.per, self.group_rows) * table.stride
        return floats
