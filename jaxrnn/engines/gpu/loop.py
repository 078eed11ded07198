"""The kernel: one warpgroup's way through the steps, with its carry in registers.

A step cannot wait for the GPU's main memory. So during its first product, each step asks for what
the next will read, and stores what the last has left.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines.gpu.multiplier import Multiplier, Scratch
from jaxrnn.engines.gpu.plan import SHAPE, Plan
from jaxrnn.engines.gpu.pointwise import Values
from jaxrnn.engines.gpu.program import Program
from jaxrnn.engines.gpu.tiles import Tile, for_math


class Operands(NamedTuple):
    """The kernel's arguments, padded. The lists are in the order of the program's.

    Attributes:
        spans: `[groups, 2]`: each group of rows has no live step outside `range(*span)`.
        live: `[time, batch]`, of 0 and 1, or `None`.
        reset: The same.
    """

    spans: Any
    live: Any
    reset: Any
    carry: list[Any]
    reads: list[Any]
    shared: list[Any]
    matrices: list[Any]
    biases: list[Any]


class Results(NamedTuple):
    """`carry` and `totals` are `[batch, width]`."""

    carry: list[Any]
    writes: list[Any]
    totals: list[Any]


class _Frame(NamedTuple):
    """What one step reads."""

    live: Array | None
    reset: Array | None
    reads: list[Array]


class _State(NamedTuple):
    carry: list[Array]
    totals: list[Array]
    frame: _Frame
    unstored: list[Array]


class Loop:
    def __init__(
        self,
        program: Program,
        plan: Plan,
        operands: Operands,
        results: Results,
        scratch: list[Scratch],
        *,
        time: int,
        down: bool,
    ) -> None:
        self._program, self._operands, self._results = program, operands, results
        self._time, self._down = time, down
        self._tile = tile = Tile(plan)
        self._start, self._stop = operands.spans[tile.group, 0], operands.spans[tile.group, 1]
        self._shared = dict(zip(program.shared, map(tile.load_units, operands.shared), strict=True))
        self._multipliers = [
            Multiplier(plan, tile, *its)
            for its in zip(
                program.products, operands.matrices, operands.biases, scratch, strict=True
            )
        ]
        self._reads = _places(program.reads, operands.reads)
        self._writes = _places(program.writes, results.writes)

    def run(self) -> None:
        tile, turns, zero = self._tile, self._stop - self._start, jnp.int32(0)
        state = _State(
            [for_math(tile.load(ref)) for ref in self._operands.carry],
            [tile.zeros() for _ in self._program.totals],
            self._load(self._step_of(zero)),
            [tile.zeros() for _ in self._writes],  # Stored in the first step's place, for now.
        )
        state = lax.fori_loop(zero, turns, self._turn, state)
        self._store(self._step_of(turns - 1), state.unstored)
        refs = self._results.carry + self._results.totals
        tile.store(state.carry + state.totals, [(ref, 0) for ref in refs])

        def clear(index: Array, _: None) -> None:
            t = jnp.where(index < self._start, index, index + turns)
            self._store(t, [tile.zeros() for _ in self._writes])

        if self._operands.live is not None:
            lax.fori_loop(zero, self._time - turns, clear, None)

    def _turn(self, turn: Array, state: _State) -> _State:
        program, frame = self._program, state.frame

        def where(live: Any, tiles: list[Array], others: list[Any] | None = None) -> list[Array]:
            if live is None:
                return tiles
            pairs = zip(tiles, others or [0] * len(tiles), strict=True)
            return [jnp.where(live, tile, other) for tile, other in pairs]

        def exchange_with_memory() -> _Frame:
            following = self._load(self._step_of(turn + 1))
            self._store(self._step_of(turn - 1), state.unstored)
            return following

        live = None if frame.live is None else frame.live != 0
        keep = None if frame.reset is None else frame.reset == 0
        carry = state.carry if self._down else where(keep, state.carry)

        values = Values(SHAPE)
        values.update(self._shared.items())
        values.update(zip(program.carry, carry, strict=True))
        for (node, _, _), loaded in zip(self._reads, frame.reads, strict=True):
            value = for_math(loaded).astype(jnp.float32)
            values[node] = value != 0 if node.boolean else value

        following = None
        for product, multiplier in zip(program.products, self._multipliers, strict=True):
            meanwhile = exchange_with_memory if following is None else lambda: None
            operands = [values[node] for node in product.operands]
            results, loaded = multiplier.multiply(turn, operands, meanwhile)
            values.update(zip(product.results, results, strict=True))
            following = following or loaded

        # A row that is not live has gone through the math too, and nothing of that is kept.
        carry = where(live, [values[node] for node in program.next_carry], carry)
        terms = where(live, [values[node] for node in program.totals])
        return _State(
            where(keep, carry) if self._down else carry,
            list(map(jnp.add, state.totals, terms)),
            following or exchange_with_memory(),
            where(live, [values[node] for node, _, _ in self._writes]),
        )

    def _step_of(self, turn: Array) -> Array:
        """The time of a turn. One outside the loop gets the nearest, or 0 if there is no turn."""
        t = self._stop - 1 - turn if self._down else self._start + turn
        return jnp.maximum(jnp.minimum(t, self._stop - 1), self._start)

    def _load(self, t: Array) -> _Frame:
        tile, flags = self._tile, (self._operands.live, self._operands.reset)
        live, reset = (None if ref is None else tile.load_rows(ref, t) for ref in flags)
        return _Frame(live, reset, [tile.load(ref, t, column=i) for _, ref, i in self._reads])

    def _store(self, t: Array, tiles: list[Array]) -> None:
        self._tile.store(tiles, [(ref, column) for _, ref, column in self._writes], t)


def _places(arrays: list[Any], refs: list[Any]) -> list[tuple[Any, Any, int]]:
    """Each node of the arrays, with its ref and its column there."""
    pairs = zip(arrays, refs, strict=True)
    return [(node, ref, column) for nodes, ref in pairs for column, node in enumerate(nodes)]
