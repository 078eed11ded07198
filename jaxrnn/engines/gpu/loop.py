"""The kernel: one warpgroup's way through the steps, with its carry in registers.

A step cannot wait for the GPU's main memory. So during its first product, each step asks for what
the next will read, and stores what the last has left.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines.gpu import pointwise
from jaxrnn.engines.gpu.multiplier import Multiplier, Scratch
from jaxrnn.engines.gpu.plan import SHAPE, Geometry, products_of
from jaxrnn.engines.gpu.tiles import Tile, for_math
from jaxrnn.graphs.nodes import Node, ordered
from jaxrnn.graphs.program import Program

Tiles = list[Array]
"""A node's values: a tile for each time that it has the hidden size."""


class PaddedOperands(NamedTuple):
    """The kernel's arguments, padded. The lists are in the order of the program's.

    Attributes:
        spans: `[groups, 2]`: each group of rows has no live step outside `range(*span)`.
        live: `[time, batch]`, of 0 and 1, or `None`.
        frames: `[time, batch, width]`, or `[time, batch]` for a scalar.
    """

    spans: Any
    live: Any
    carry: list[Any]
    frames: list[Any]
    vectors: list[Any]
    matrices: list[Any]
    biases: list[Any]


class PaddedResults(NamedTuple):
    carry: list[Any]
    outputs: list[Any]


class _Frame(NamedTuple):
    """What one step reads."""

    live: Array | None
    reads: list[Tiles]


class _State(NamedTuple):
    carry: list[Tiles]
    frame: _Frame
    unstored: list[Tiles]


def vectors_of(program: Program) -> list[Node]:
    """The weights that the elementwise math reads."""
    nodes = program.nodes()
    read = {o for n in nodes for o in (n.operands[:1] if n.op == "product" else n.operands)}
    return [weight for weight in program.weights if weight in read or weight in program.results]


class Warpgroup:
    def __init__(
        self,
        program: Program,
        plan: Geometry,
        operands: PaddedOperands,
        results: PaddedResults,
        scratch: list[Scratch],
        *,
        time: int,
        down: bool,
    ) -> None:
        self._program, self._plan, self._operands, self._results = program, plan, operands, results
        self._time, self._down = time, down
        self._tile = tile = Tile(plan)
        self._start, self._stop = operands.spans[tile.group, 0], operands.spans[tile.group, 1]
        self._vectors = {
            weight: [tile.load_units(ref, column) for column in self._columns(ref)]
            for weight, ref in zip(vectors_of(program), operands.vectors, strict=True)
        }
        its = zip(products_of(program), operands.matrices, operands.biases, scratch, strict=True)
        self._multipliers = {
            product: Multiplier(plan, tile, product, *rest) for product, *rest in its
        }

    def run(self) -> None:
        tile, turns, zero = self._tile, self._stop - self._start, jnp.int32(0)

        def zeros() -> list[Tiles]:
            return [[tile.zeros() for _ in self._columns(ref)] for ref in self._results.outputs]

        carry = [
            [for_math(tile.load(r, column=c)) for c in self._columns(r)]
            for r in self._operands.carry
        ]
        # The zeros are stored in the first step's place, for now.
        state = _State(carry, self._load(self._step_of(zero)), zeros())
        state = lax.fori_loop(zero, turns, self._turn, state)
        self._store(self._results.outputs, state.unstored, self._step_of(turns - 1))
        self._store(self._results.carry, state.carry)

        def clear(index: Array, _: None) -> None:
            t = jnp.where(index < self._start, index, index + turns)
            self._store(self._results.outputs, zeros(), t)

        if self._operands.live is not None:
            lax.fori_loop(zero, self._time - turns, clear, None)

    def _turn(self, turn: Array, state: _State) -> _State:
        program, frame = self._program, state.frame
        live = None if frame.live is None else frame.live != 0

        def exchange_with_memory() -> _Frame:
            following = self._load(self._step_of(turn + 1))
            self._store(self._results.outputs, state.unstored, self._step_of(turn - 1))
            return following

        values = dict(zip(program.carry, state.carry, strict=True))
        read = dict(zip(program.frames, frame.reads, strict=True)) | self._vectors
        for one, loaded in read.items():
            tiles = [for_math(tile).astype(jnp.float32) for tile in loaded]
            values[one] = [tile != 0 for tile in tiles] if one.dtype == bool else tiles

        following = None
        for one in ordered(program.results, program.inputs):
            if one in self._multipliers:
                meanwhile = exchange_with_memory if following is None else lambda: None
                operand = values[one.operands[0]]
                values[one], loaded = self._multipliers[one].multiply(turn, operand, meanwhile)
                following = following or loaded
            elif one.op != "input":
                operands = [values[operand] for operand in one.operands]
                values[one] = pointwise.compute(one, operands, self._plan.hidden, SHAPE)

        # A row that is not live has gone through the math too, and nothing of that is kept.
        carry, outputs = ([values[one] for one in nodes] for nodes in program[4:6])
        if live is not None:
            carry = jax.tree.map(lambda new, old: jnp.where(live, new, old), carry, state.carry)
            outputs = jax.tree.map(lambda new: jnp.where(live, new, 0), outputs)
        return _State(carry, following or exchange_with_memory(), outputs)

    def _step_of(self, turn: Array) -> Array:
        """The time of a turn. One outside the loop gets the nearest, or 0 if there is no turn."""
        t = self._stop - 1 - turn if self._down else self._start + turn
        return jnp.maximum(jnp.minimum(t, self._stop - 1), self._start)

    def _load(self, t: Array) -> _Frame:
        tile, live = self._tile, self._operands.live

        def read(ref: Any) -> Tiles:
            if ref.ndim == 2:
                return [tile.load_rows(ref, t)]
            return [tile.load(ref, t, column=column) for column in self._columns(ref)]

        return _Frame(
            None if live is None else tile.load_rows(live, t),
            list(map(read, self._operands.frames)),
        )

    def _store(self, refs: list[Any], values: list[Tiles], *index: Array) -> None:
        places = [(ref, column) for ref in refs for column in self._columns(ref)]
        self._tile.store(jax.tree.leaves(values), places, *index)

    def _columns(self, ref: Any) -> range:
        return range(ref.shape[-1] // self._plan.width)
