"""The work on one token: a sweep of math, a lookup, an update, a reduction, a copy, or zeros."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable

from jaxrnn.engines.cpu import integer_math, vector_math
from jaxrnn.engines.cpu.blocks import LANES, Block, blocks
from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.plan import InMemory, Sweep
from jaxrnn.engines.cpu.tables import Per, Place
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.values import INT32, Index, Pointer, Vector
from jaxrnn.graphs.nodes import Node, ordered

Address = Callable[[Place], Pointer]
"""Finds a place in this token's line of a table."""

_NEUTRAL = {"add": 0.0, "max": -math.inf, "min": math.inf}


def run(code: Function, work: Sweep | InMemory, address: Address, upcoming: Address | None) -> None:
    """A sweep also prefetches its `upcoming` lines of the sequences, which lie far apart."""
    if isinstance(work, Sweep):
        _sweep(code, work, address, upcoming)
    else:
        operation = {"lookup": _lookup, "reduce": _reduce, "update": _update}[work.node.op]
        operation(work.node, address(Place(work.result)), *map(address, work.operands))


def copy(source: Pointer, destination: Pointer, width: int) -> None:
    for block in blocks(source.code, width):
        block.store(destination, block.load(source))


def zero(destination: Pointer, width: int) -> None:
    _fill(destination, width, functools.partial(destination.code.splat, 0))


def _sweep(code: Function, sweep: Sweep, address: Address, upcoming: Address | None) -> None:
    places = [*sweep.loads.values(), *(place for _, place in sweep.stores + sweep.reductions)]
    addresses = {place: address(place) for place in places}
    ahead = [upcoming(place) for place in addresses if upcoming and place.table.in_sequence]
    # It goes in stretches, within which each lookup reads one piece.
    stretch = math.gcd(sweep.width, *map(_piece_length, sweep.lookups))
    reductions = [_Reduction(code, one.params["how"], stretch) for one, _ in sweep.reductions]
    whole = contextlib.nullcontext(0)
    with whole if stretch == sweep.width else code.range(0, sweep.width, stretch) as first:
        # Where each load begins, and whether it reads one value for all lanes.
        sources = {
            one: (addresses[place] + (0 if one.op == "splat" else first), one.op == "splat")
            for one, place in sweep.loads.items()
        }
        for one, operands in sweep.lookups.items():
            length, stride = _piece_length(one), one.params["stride"]
            piece = _piece(one, first // length, *map(address, operands))
            sources[one] = piece + first % length * stride, not stride
        for block in blocks(code, stretch, exact=bool(reductions)):
            for line, offset in itertools.product(ahead, range(0, block.lanes, PANEL)):
                (line + (first + block.column + offset)).prefetch()
            values: dict[Node, Vector] = {}
            for one in ordered(sweep.results, sources):
                if one in sources:
                    values[one] = _load(one, *sources[one], block)
                else:
                    operands = [values[operand] for operand in one.operands]
                    values[one] = _compute(code, one, operands, block.lanes)
                # Storing at once frees the registers, but the carry may yet be loaded.
                for stored, place in sweep.stores:
                    if stored is one and place.table.per is not Per.ROW:
                        block.store(addresses[place] + first, values[one])
            for one, place in sweep.stores:
                if place.table.per is Per.ROW:
                    block.store(addresses[place] + first, values[one])
            for (one, _), reduction in zip(sweep.reductions, reductions, strict=True):
                reduction.add(values[one.operands[0]])
    for (_, place), reduction in zip(sweep.reductions, reductions, strict=True):
        addresses[place].store(reduction.result())


def _load(one: Node, start: Pointer, one_value: bool, block: Block) -> Vector:
    found = start.broadcast(block.lanes) if one_value else block.load(start)
    return found.differs(0) if one.dtype == bool and not found.boolean else found


def _compute(code: Function, one: Node, operands: list[Vector], lanes: int) -> Vector:
    if one.op == "constant":
        if one.dtype == "int32":
            return integer_math.constant(code, int(one.value), lanes)
        filled = code.splat(float(one.value), lanes)
        return filled.differs(0) if one.dtype == bool else filled
    if one.op == "convert":
        return integer_math.convert(operands[0], one.operands[0].dtype.name, one.dtype.name)
    whole = one.operands[0].dtype == "int32" and one.op != "bitcast"
    return (integer_math if whole else vector_math).OPERATIONS[one.op](*operands, **one.params)


class _Reduction:
    """The sum or the extreme of some vectors: lane by lane, and in the end across the lanes."""

    def __init__(self, code: Function, how: str, width: int) -> None:
        self._combine, self._neutral = vector_math.OPERATIONS[how], _NEUTRAL[how]
        self._lanes = min(LANES, 2 ** (width - 1).bit_length())
        self._total = code.variable(code.splat(self._neutral, self._lanes))

    def add(self, values: Vector) -> None:
        if values.lanes < self._lanes:
            neutral = values.code.splat(self._neutral, values.lanes)
            values = values.shuffle(neutral, (min(i, values.lanes) for i in range(self._lanes)))
        self._total.value = self._combine(self._total.value, values)

    def result(self) -> Vector:
        total = self._total.value
        while half := total.lanes // 2:
            total = self._combine(*(total.shuffle(total, range(i, i + half)) for i in (0, half)))
        return total


def _reduce(one: Node, result: Pointer, source: Pointer) -> None:
    code, how, inner = result.code, one.params["how"], one.params["inner"]
    count = one.operands[0].size // one.size
    with code.range(0, one.size // inner) as outer:
        lines, out = source + outer * (count * inner), result + outer * inner
        if inner == 1:
            reduction = _Reduction(code, how, count)
            for block in blocks(code, count, exact=True):
                reduction.add(block.load(lines))
            out.store(reduction.result())
            return
        for block in blocks(code, inner):
            total = code.variable(block.load(lines))
            with code.range(1, count) as line:
                values = block.load(lines + line * inner)
                total.value = vector_math.OPERATIONS[how](total.value, values)
            block.store(out, total.value)


def _lookup(one: Node, result: Pointer, table: Pointer, offsets: Pointer) -> None:
    length = _piece_length(one)
    with result.code.range(0, one.size // length) as index:
        piece = _piece(one, index, table, offsets)
        if one.params["stride"]:
            copy(piece, result + index * length, length)
        else:
            _fill(result + index * length, length, piece.broadcast)


def _update(one: Node, result: Pointer, table: Pointer, offsets: Pointer, pieces: Pointer) -> None:
    """It skips a piece that would not lie inside the table, whatever the graph has done."""
    code, how, count = result.code, one.params["how"], one.operands[1].size
    length = one.operands[2].size // count
    operations = (integer_math if one.dtype == "int32" else vector_math).OPERATIONS
    copy(table, result, one.size)
    with code.range(0, count) as index:
        offset = (offsets.to(INT32) + index).load()
        with code.when((offset >= 0) & (offset <= one.size - length)):
            for block in blocks(code, length):
                place, new = result + offset, block.load(pieces + index * length)
                block.store(place, new if how == "set" else operations[how](block.load(place), new))


def _piece(lookup: Node, index: Index, table: Pointer, offsets: Pointer) -> Pointer:
    """Here a value leads to an address. So it clamps, whatever the graph has done."""
    last = lookup.operands[0].size - (_piece_length(lookup) if lookup.params["stride"] else 1)
    offset = (offsets.to(INT32) + index).load().at_most(last)
    return table + table.code.choose(offset < 0, 0, offset)


def _piece_length(lookup: Node) -> int:
    return lookup.size // lookup.operands[1].size


def _fill(destination: Pointer, width: int, values: Callable[[int], Vector]) -> None:
    for block in blocks(destination.code, width):
        block.store(destination, values(block.lanes))
