"""Decides where each value of a step lives, and in which stage it is computed.

A *token* is one live step of one row. A kernel runs a step for all its tokens in *stages*: each
stores some elementwise results, then multiplies. A cell with one recurrent product has two
stages; the reset-before GRU has three.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn.cells import Product
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.tiles import count_panels
from jaxrnn.engines.symbolic.nodes import Multiplication, Node, Operation


class Per(enum.Enum):
    """What a table has one line for."""

    ROW = "each row of a group, in scratch memory"
    STEP_TOKEN = "each token of a step, in scratch memory"
    CHUNK_TOKEN = "each token of a chunk of steps, in scratch memory"
    FRAME = "each step of each row, in an array laid out like the inputs"
    RESIDUAL = "each step of each row, in an array with time first"
    CALL = "the whole call, in an array"


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Lines of `width` values. In scratch memory they are always float32."""

    per: Per
    width: int
    dtype: str = "float32"

    @property
    def in_scratch(self) -> bool:
        return self.per not in (Per.FRAME, Per.RESIDUAL, Per.CALL)

    @property
    def stride(self) -> int:
        """Scratch lines are an odd number of cache lines, which spreads them over the cache."""
        return (count_panels(self.width) | 1) * PANEL if self.in_scratch else self.width


class Place(NamedTuple):
    table: Table
    column: int


class TableProduct(NamedTuple):
    """`result = operand @ weight`, with the product's bias going forward, or its transpose back."""

    product: Product
    operand: Table
    result: Table


@dataclasses.dataclass
class Stage:
    loads: dict[Node, Place] = dataclasses.field(default_factory=dict)
    stores: list[tuple[Node, Place]] = dataclasses.field(default_factory=list)
    products: list[TableProduct] = dataclasses.field(default_factory=list)


class Plan(NamedTuple):
    tables: list[Table]
    carry: Any  # This and the next two are pytrees of some of those tables.
    noise: Any
    shared: Table | None
    stages: list[Stage]


class Planner:
    """Collects what a step reads, multiplies and writes, in that order, then plans its stages."""

    def __init__(self, carry: Any, noise: Any, shared: Sequence[Node]) -> None:
        self._tables: list[Table] = []
        self._stages = [Stage()]
        self._inputs: dict[Node, Place] = {}
        self._ready: dict[Node, int] = {}  # The first stage in which a node can be had.
        self._gathered: dict[tuple[Per, tuple[Node, ...]], Table] = {}
        self._carry = jax.tree.map(lambda node: self.read(Per.ROW, node), carry)
        self._noise = jax.tree.map(lambda node: self.read(Per.FRAME, node, dtype="bool"), noise)
        self._shared = self.read(Per.CALL, *shared) if shared else None

    def table(self, per: Per, width: int, dtype: str = "float32") -> Table:
        """A new table."""
        self._tables.append(Table(per, width, dtype))
        return self._tables[-1]

    def read(self, per: Per, *nodes: Node, ready: int = 0, dtype: str = "float32") -> Table:
        """A table in which the step finds `nodes`, side by side."""
        table = self.table(per, sum(node.width for node in nodes), dtype)
        self._inputs.update(_side_by_side(nodes, table))
        self._ready.update(dict.fromkeys(nodes, ready))
        return table

    def write(self, per: Per, *nodes: Node, dtype: str = "float32") -> Table:
        """A table in which the step leaves `nodes`, side by side, each as soon as it can."""
        table = self._gathered.get((per, nodes))
        if table is None or not table.in_scratch:
            width = sum(node.width for node in nodes)
            table = self._gathered[per, nodes] = self.table(per, width, dtype)
            for node, place in _side_by_side(nodes, table):
                self._stages[self._stage_of(node)].stores.append((node, place))
        return table

    def multiply(self, multiplication: Multiplication, operands_per: Per) -> TableProduct:
        """Schedules a product after the stage that completes its operands."""
        operands = multiplication.operands
        stage = max(map(self._stage_of, operands))
        if stage + 1 == len(self._stages):
            self._stages.append(Stage())
        result = self.read(Per.STEP_TOKEN, *multiplication.results, ready=stage + 1)
        planned = TableProduct(multiplication.product, self.write(operands_per, *operands), result)
        self._stages[stage].products.append(planned)
        return planned

    def finish(self, next_carry: Any) -> Plan:
        """Overwrites the carry in the last stage, when nothing needs the old one any more."""
        for table, node in zip(*map(jax.tree.leaves, (self._carry, next_carry)), strict=True):
            self._stages[-1].stores.append((node, Place(table, 0)))
        self._plan_loads()
        return Plan(self._tables, self._carry, self._noise, self._shared, self._stages)

    def _plan_loads(self) -> None:
        """Lets each stage load what an earlier one has computed, storing that where needed."""
        stored = dict(self._inputs)
        computed_in: dict[Node, Stage] = {}

        def obtain(node: Node, stage: Stage) -> None:
            earlier = computed_in.get(node, stage)
            if node not in stored and earlier is not stage and _can_store(node):
                stored[node] = Place(self.table(Per.STEP_TOKEN, node.width), 0)
                earlier.stores.append((node, stored[node]))
            if node in stored:
                stage.loads[node] = stored[node]
            elif isinstance(node, Operation) and computed_in.get(node) is not stage:
                computed_in[node] = stage
                for operand in node.operands:
                    obtain(operand, stage)

        for stage in self._stages:
            for node, _ in stage.stores:
                obtain(node, stage)
            stored.update((node, place) for node, place in stage.stores if place.table.in_scratch)

    def _stage_of(self, node: Node) -> int:
        if node not in self._ready:
            operands = node.operands if isinstance(node, Operation) else ()
            self._ready[node] = max(map(self._stage_of, operands), default=0)
        return self._ready[node]


def _can_store(node: Node) -> bool:
    """Truth values are computed again instead."""
    return isinstance(node, Operation) and not node.boolean


def _side_by_side(nodes: Iterable[Node], table: Table) -> Iterable[tuple[Node, Place]]:
    column = 0
    for node in nodes:
        yield node, Place(table, column)
        column += node.width
