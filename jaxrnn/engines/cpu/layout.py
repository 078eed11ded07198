"""The memory of a kernel: the arrays that it takes and gives, and its scratch tables."""

from typing import Any, NamedTuple

import jax

from jaxrnn.engines.cpu.handler import Buffer
from jaxrnn.engines.cpu.plan import Per, Plan, Table

GROUP_ROWS = 64
"""The most rows that a task takes through time together. It bounds the scratch memory."""


class Route(NamedTuple):
    """The operands that say which way to walk, and where to stop. See `common.Flags`."""

    down: Any
    live: Any
    reset: Any
    tokens: Any  # Of each row. They only balance the tasks.


class Layout:
    """Gives each table of a plan a buffer of its own, or a part of a task's scratch memory."""

    def __init__(self, plan: Plan, *, time_major: bool, chunk_tokens: int) -> None:
        assert chunk_tokens >= GROUP_ROWS, "a chunk must have room for one step"
        self.plan, self.time_major, self.chunk_tokens = plan, time_major, chunk_tokens
        time_first = ("time", "batch")
        frames = time_first if time_major else time_first[::-1]

        def carry() -> Any:
            return jax.tree.map(lambda table: Buffer(("batch", table.width)), plan.carry)

        down, live, reset = (Buffer(shape, "bool") for shape in [(), frames, frames])
        self.route = Route(down, live, reset, Buffer(("batch",), "int32"))
        self.carry_in, self.carry_out = carry(), carry()

        self.arrays: dict[Table, Buffer] = {}
        self.offsets: dict[Table, int] = {}
        floats = 0
        for table in plan.tables:
            if table.in_scratch:
                self.offsets[table] = floats
                floats += (
                    chunk_tokens if table.per is Per.CHUNK_TOKEN else GROUP_ROWS
                ) * table.stride
            else:
                axes = {Per.FRAME: frames, Per.RESIDUAL: time_first, Per.CALL: ()}[table.per]
                self.arrays[table] = Buffer((*axes, table.width), table.dtype)
        self.noise, self.shared = self.buffers((plan.noise, plan.shared))
        self.scratch = Buffer(("tasks", floats))

    def buffers(self, tables: Any) -> Any:
        """The buffers of a pytree of tables."""
        return jax.tree.map(self.arrays.__getitem__, tables)
