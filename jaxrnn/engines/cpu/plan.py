"""Decides when each value of a step is computed, and where it lives.

A kernel works in *stages*: each does some work on every token, and then multiplies for all of them
at once. Stages before and after the carry's cycle cover a chunk of steps, and the others one step.
Within a stage, a token's work is *sweeps* along the lanes, which keep their values in registers.
What a norm's sum or a lookup gives can be had only by a sweep of the next *level*.

Whatever must be in memory, but for the carry, is put there as early as can be. All else is
computed by the first sweep that needs it.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxrnn.engines.cpu.tables import Per, Place, Table, Tables
from jaxrnn.graphs.flat import is_elementwise, pieces_of
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program, Rate

# A matrix this small stays in the first-level cache, where one row reads it as fast as many do.
SMALL_MATRIX = 4096
SHORTEST_LOAD = 8  # A sweep reads a lookup's pieces where they lie, if they are at least this long.


@dataclasses.dataclass
class Sweep:
    """One loop over `width` lanes. It loads all that it needs before it overwrites the carry.

    Attributes:
        lookups: The loads that go through offsets: the places of the table and of those.
    """

    width: int
    loads: dict[Node, Place] = dataclasses.field(default_factory=dict)
    lookups: dict[Node, tuple[Place, ...]] = dataclasses.field(default_factory=dict)
    stores: list[tuple[Node, Place]] = dataclasses.field(default_factory=list)
    reductions: list[tuple[Node, Place]] = dataclasses.field(default_factory=list)

    @property
    def results(self) -> list[Node]:
        return [n for n, _ in self.stores] + [n.operands[0] for n, _ in self.reductions]


class InMemory(NamedTuple):
    """An operation from memory to memory: a lookup, an update, a wide reduction, or a product."""

    node: Node
    operands: tuple[Place, ...]
    result: Table


def is_small(product: Node, rate: Rate) -> bool:
    """Whether a product is taken token by token, straight from where its operand lies."""
    fits = product.operands[1].size <= SMALL_MATRIX and product.params["rounding"] == "float32"
    return fits and rate is Rate.STEP


class Stage(NamedTuple):
    rate: Rate
    work: list[Sweep | InMemory]
    products: list[InMemory]


class Total(NamedTuple):
    """The sum over tokens of `valuesᵀ @ cotangents`, or of the cotangents themselves."""

    values: Table | None
    cotangents: Table
    rounding: str = "float32"


class Plan(NamedTuple):
    """A program's stages.

    Attributes:
        arrays: The tables of what the kernel reads and writes.
        scratch: The tables in scratch memory.
    """

    arrays: Tables
    scratch: list[Table]
    stages: list[Stage]
    totals: list[Total]


class _When(NamedTuple):
    rate: Rate
    stage: int = 0
    level: int = 0

    def next_level(self) -> "_When":
        return self._replace(level=self.level + 1)


_START, _FIRST_OF_STEP, _END = _When(Rate.BEFORE), _When(Rate.STEP), _When(Rate.AFTER, 2**31)


def plan(program: Program, dtypes: Sequence[Sequence[str]]) -> Plan:
    """Plans a program of flat vectors. `dtypes` are those of its arrays, field by field."""
    return _Planner(program, dtypes).run()


class _Planner:
    def __init__(self, program: Program, dtypes: Sequence[Sequence[str]]) -> None:
        self._program, self._rates = program, program.rates()
        # A tiny step mostly waits for its own chain of operations. The processor can take the
        # inputs' products meanwhile, so they stay in the step.
        products = [one for one in self._rates if one.op == "product"]
        tiny = sum(one.operands[1].size for one in products) <= SMALL_MATRIX // 2
        waits = any(self._rates[one] is Rate.STEP for one in products)
        self._earliest = Rate.STEP if tiny and waits else Rate.BEFORE
        kinds = Per.CALL, Per.ROW, Per.FRAME, Per.RESIDUAL, None, Per.FRAME, Per.RESIDUAL, None
        self._arrays = Tables._make(
            tuple(Table(per, one.size, dtype) for one, dtype in zip(nodes, names, strict=True))
            for per, nodes, names in zip(kinds, program, dtypes, strict=True)
            if per
        )
        # Where and from when a sweep can load a node.
        places = map(Place, itertools.chain(*self._arrays))
        self._homes = dict(zip(program.inputs, places, strict=False))
        self._ready = {n: _FIRST_OF_STEP if n in program.carry else _START for n in program.inputs}
        self._copies: dict[Node, tuple[Table, _When]] = {}  # Tables that hold one node, whole.
        self._lookups: dict[Node, tuple[Place, ...]] = {}
        self._uses: dict[Table, set[_When]] = {}  # The stages that touch each scratch table.
        self._dense: set[Table] = set()  # Those that a product reads or writes.
        self._sweeps: dict[tuple[_When, int], Sweep] = {}
        self._moves: list[tuple[_When, InMemory]] = []

    def run(self) -> Plan:
        program, arrays = self._program, self._arrays
        for one in program.nodes():
            if one not in self._ready and one.op not in ("join", "outer"):
                self._ready[one] = self._schedule(one)
        nodes, tables = program.outputs + program.saves, arrays.outputs + arrays.saves
        written = list(zip(nodes, tables, strict=True))
        for one, table in written:
            if one not in program.carry:
                self._store(one, table)
        totals = list(map(self._total, program.sums))
        self._overwrite_carry([pair for pair in written if pair[0] in program.carry])
        self._plan_loads()
        for table, uses in self._uses.items():
            if len(uses) > 1 or table in self._dense:
                in_step = all(use.rate is Rate.STEP for use in uses)
                table.per = Per.STEP_TOKEN if in_step else Per.CHUNK_TOKEN
        return Plan(arrays, [*arrays.carry, *self._uses], self._stages(), totals)

    def _schedule(self, one: Node) -> _When:
        """Plans what a node needs in memory. Returns from when a sweep can have the node."""
        if one.op == "constant" or is_elementwise(one):
            return max(map(self._when, one.operands), default=_START)
        if one.op in ("part", "splat"):
            place, when = self._in_memory(one.operands[0])
            self._homes[one] = place._replace(column=place.column + one.params.get("start", 0))
            return when
        if one.op == "product":
            return self._product(one)
        if one.op == "reduce" and one.size == 1:
            when, self._homes[one] = self._when(one.operands[0]), Place(self._table(1))
            self._sweep(when, one.operands[0].size).reductions.append((one, self._homes[one]))
            self._use(self._homes[one].table, when)
            return when.next_level()
        places, whens = zip(*(self._in_memory(o, words=True) for o in one.operands), strict=True)
        if one.op == "lookup" and one.size // one.operands[1].size >= SHORTEST_LOAD:
            self._lookups[one] = places
            return max(whens)
        self._copies[one] = self._result(one, max(whens), places), max(whens).next_level()
        return self._copies[one][1]

    def _product(self, one: Node) -> _When:
        value, rate = one.operands[0], max(self._rates[one], self._earliest)
        given = value in self._program.frames + self._program.carry
        ready = given and self._homes[value].table.dtype == one.params["rounding"] == "float32"
        small = is_small(one, rate)
        if value in self._program.frames and ready:
            place, when = self._homes[value], _START  # Its reads overlap the arithmetic.
        elif value in self._program.carry and (small or (ready and rate is Rate.STEP)):
            place, when = self._homes[value], _FIRST_OF_STEP  # A later stage overwrites it.
        elif small:
            place, when = self._in_memory(value, words=True)
        else:
            table, when = self._copy(value)
            place = Place(table)
        when = _When(rate, when.stage if when.rate is rate else 0)
        result = self._result(one, when, [place, *(self._homes[w] for w in one.operands[1:])])
        self._dense |= {result, place.table}
        self._copies[one] = result, _When(rate, when.stage + 1)
        return self._copies[one][1]

    def _when(self, one: Node) -> _When:
        if one not in self._ready:  # A join is made only if something needs all of it at once.
            table, self._ready[one] = self._copy(one)
            self._homes[one] = Place(table)
        return self._ready[one]

    def _in_memory(self, one: Node, *, words: bool = False) -> tuple[Place, _When]:
        """The carry does not count, as it is overwritten. `words` insists on values of 32 bits."""
        home = None if one.op == "splat" or one in self._program.carry else self._homes.get(one)
        if home is not None and (not words or home.table.dtype in ("float32", "int32")):
            return home, self._ready[one]
        table, when = self._copy(one)
        return Place(table), when

    def _copy(self, one: Node) -> tuple[Table, _When]:
        if one not in self._copies:
            table = self._table(one.size)
            self._copies[one] = table, self._store(one, table).next_level()
        return self._copies[one]

    def _store(self, one: Node, table: Table) -> _When:
        column = 0
        for piece in pieces_of(one):
            self._sweep(self._ready[piece], piece.size).stores.append((piece, Place(table, column)))
            self._use(table, self._ready[piece])
            column += piece.size
        return max(self._ready[piece] for piece in pieces_of(one))

    def _result(self, one: Node, when: _When, operands: Sequence[Place]) -> Table:
        self._homes[one] = Place(table := self._table(one.size))
        self._moves.append((when, InMemory(one, tuple(operands), table)))
        for place in (*operands, self._homes[one]):
            self._use(place.table, when)
        return table

    def _total(self, one: Node) -> Total:
        tables = [self._copy(part)[0] for part in (one.operands if one.op == "outer" else [one])]
        for table in tables:
            self._use(table, _END)
        if one.op == "outer":
            return Total(tables[0], tables[1], one.params["rounding"])
        return Total(None, tables[0])

    def _overwrite_carry(self, saved: Sequence[tuple[Node, Table]]) -> None:
        """In the step's last sweeps. Only the one that stores a part of the carry can load it.

        That one also writes the old part where it is `saved`, which spares a sweep.
        """
        whens = [self._when(one) for one in self._program.next_carry]
        whens += [when for when, _ in self._sweeps if when.rate is Rate.STEP]
        last = max(_FIRST_OF_STEP, _START, *whens)
        for old, table in saved:
            self._sweep(last, old.size).stores.append((old, Place(table)))
        for old, new in zip(self._program.carry, self._program.next_carry, strict=True):
            if new is not old:
                self._sweep(last, new.size).stores.append((new, self._homes[old]))

    def _plan_loads(self) -> None:
        """Lets each sweep load what an earlier one has computed, storing that where needed."""
        homes, computed = dict(self._homes), dict[Node, _When]()

        def keep(one: Node, when: _When) -> None:
            homes[one] = Place(self._table(one.size))
            self._sweep(when, one.size).stores.append((one, homes[one]))
            self._use(homes[one].table, when)

        for (when, _), sweep in sorted(self._sweeps.items(), key=lambda item: item[0]):
            pending = sweep.results
            while pending:
                one = pending.pop()
                if one.op == "constant" or computed.get(one) == when:
                    continue
                if one in self._lookups:
                    sweep.lookups[one] = self._lookups[one]
                    for place in sweep.lookups[one]:
                        self._use(place.table, when)
                    continue
                if one not in homes and one not in computed:
                    computed[one] = when
                    pending += one.operands
                    continue
                if one not in homes:
                    keep(one, computed[one])
                elif when.rate is Rate.AFTER and homes[one].table.per is Per.ROW:
                    self._sweep(_FIRST_OF_STEP, one.size).loads[one] = homes[one]
                    keep(one, _FIRST_OF_STEP)
                sweep.loads[one] = homes[one]
                self._use(homes[one].table, when)
            for one, place in sweep.stores:
                if place.table in self._uses and one.op != "splat" and one not in self._homes:
                    homes.setdefault(one, place)

    def _stages(self) -> list[Stage]:
        stages: dict[_When, Stage] = {}
        sweeps = [(when, sweep) for (when, _), sweep in self._sweeps.items()]
        for when, work in sorted([*self._moves, *sweeps], key=lambda item: item[0]):
            stage = stages.setdefault(when._replace(level=0), Stage(when.rate, [], []))
            is_product = isinstance(work, InMemory) and work.node.op == "product"
            (stage.products if is_product else stage.work).append(work)  # pyright: ignore[reportArgumentType]
        return list(stages.values())

    def _sweep(self, when: _When, width: int) -> Sweep:
        return self._sweeps.setdefault((when, width), Sweep(width))

    def _table(self, width: int) -> Table:
        """A new one in scratch memory. How long its lines must last is settled in the end."""
        self._uses[table := Table(Per.WORKER, width)] = set()
        return table

    def _use(self, table: Table, when: _When) -> None:
        if table in self._uses:
            self._uses[table].add(when._replace(level=0))
