"""The memory of a kernel: the arrays that it takes and gives, and its scratch tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.engines.cpu.handler import Buffer
from jaxrnn.engines.cpu.plan import Per, Plan, Table, TableProduct
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.tiles import count_panels

GROUP_ROWS = 64
"""The most rows that a task takes through time together. It bounds the scratch memory."""


class Route(NamedTuple):
    """The operands that say which way to walk, and where to stop. See `common.Flags`."""

    down: Any
    live: Any
    reset: Any


class Packed(NamedTuple):
    """A weight and its bias, as `tiles.pack` leaves them."""

    weight: Any
    bias: Any


def _packed_buffers(planned: TableProduct, *, bias: bool) -> Packed:
    panels = count_panels(planned.result.width)
    return Packed(
        weight=Buffer((panels, planned.operand.width, PANEL)),
        bias=Buffer((panels, 1, PANEL)) if bias else None,
    )


class Layout:
    """Gives each table of a plan a buffer of its own, or a part of a task's scratch memory."""

    def __init__(
        self,
        plan: Plan,
        products: Sequence[TableProduct],
        *,
        biases: bool,
        time_major: bool,
        chunk_tokens: int,
    ) -> None:
        assert chunk_tokens >= GROUP_ROWS, "a chunk must have room for one step"
        self.plan, self.time_major, self.chunk_tokens = plan, time_major, chunk_tokens
        time_first = ("time", "batch")
        frames = time_first if time_major else time_first[::-1]

        def carry() -> Any:
            return jax.tree.map(lambda table: Buffer(("batch", table.width)), plan.carry)

        self.route = Route(*(Buffer(shape, boolean=True) for shape in [(), frames, frames]))
        self.weights = {planned: _packed_buffers(planned, bias=biases) for planned in products}
        self.carry_in, self.carry_out = carry(), carry()

        self.arrays: dict[Table, Buffer] = {}
        self.offsets: dict[Table, int] = {}
        self.scratch_floats = 0
        for table in plan.tables:
            if table.in_scratch:
                self.offsets[table] = self.scratch_floats
                lines = chunk_tokens if table.per is Per.CHUNK_TOKEN else GROUP_ROWS
                self.scratch_floats += lines * table.stride
            else:
                axes = {Per.FRAME: frames, Per.RESIDUAL: time_first, Per.CALL: ()}[table.per]
                self.arrays[table] = Buffer((*axes, table.width), table.boolean)
        self.noise, self.shared = self.buffers((plan.noise, plan.shared))
        self.scratch = Buffer(("tasks", self.scratch_floats))

    def buffers(self, tables: Any) -> Any:
        """The buffers of a pytree of tables."""
        return jax.tree.map(self.arrays.__getitem__, tables)
