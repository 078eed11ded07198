"""The work on one token: a sweep of math, a lookup, an update, a reduction, a copy, or zeros."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

from jaxrnn.engines.cpu import integer_math, vector_math
from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.plan import InMemory, Sweep
from jaxrnn.engines.cpu.tables import Place
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.values import INT32, Index, Pointer, Vector
from jaxrnn.graphs.nodes import Node, ordered

# Each operation spans several registers, which overlaps the long chains of tanh and σ. Half this
# many lanes measured 5% slower forward, and twice as many no faster.
LANES = 32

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
    for column, lanes in _vectors(source.code, width):
        (destination + column).store((source + column).load_vector(lanes))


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
        for column, lanes in _vectors(code, stretch):
            for line, offset in itertools.product(ahead, range(0, lanes, PANEL)):
                (line + (first + column + offset)).prefetch()
            values: dict[Node, Vector] = {}
            for one in ordered(sweep.results, sources):
                if one in sources:
                    values[one] = _load(one, *sources[one], column, lanes)
                else:
                    values[one] = _compute(code, one, [values[o] for o in one.operands], lanes)
            # Every load comes before the first store, which may overwrite the carry.
            for one, place in sweep.stores:
                (addresses[place] + first + column).store(values[one])
            for (one, _), reduction in zip(sweep.reductions, reductions, strict=True):
                reduction.add(values[one.operands[0]])
    for (_, place), reduction in zip(sweep.reductions, reductions, strict=True):
        addresses[place].store(reduction.result())


def _load(one: Node, start: Pointer, repeats: bool, column: Index, lanes: int) -> Vector:
    found = start.broadcast(lanes) if repeats else (start + column).load_vector(lanes)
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
        block, out = source + outer * (count * inner), result + outer * inner
        if inner == 1:
            reduction = _Reduction(code, how, count)
            for column, lanes in _vectors(code, count):
                reduction.add((block + column).load_vector(lanes))
            out.store(reduction.result())
            return
        for column, lanes in _vectors(code, inner):
            total = code.variable((block + column).load_vector(lanes))
            with code.range(1, count) as line:
                values = (block + line * inner + column).load_vector(lanes)
                total.value = vector_math.OPERATIONS[how](total.value, values)
            (out + column).store(total.value)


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
            for column, lanes in _vectors(code, length):
                place = result + offset + column
                new = (pieces + index * length + column).load_vector(lanes)
                place.store(new if how == "set" else operations[how](place.load_vector(lanes), new))


def _piece(lookup: Node, index: Index, table: Pointer, offsets: Pointer) -> Pointer:
    """Here a value leads to an address. So it clamps, whatever the graph has done."""
    last = lookup.operands[0].size - (_piece_length(lookup) if lookup.params["stride"] else 1)
    offset = (offsets.to(INT32) + index).load().at_most(last)
    return table + table.code.choose(offset < 0, 0, offset)


def _piece_length(lookup: Node) -> int:
    return lookup.size // lookup.operands[1].size


def _fill(destination: Pointer, width: int, values: Callable[[int], Vector]) -> None:
    for column, lanes in _vectors(destination.code, width):
        (destination + column).store(values(lanes))


def _vectors(code: Function, width: int) -> Iterator[tuple[Index, int]]:
    """Yields `(column, lanes)`: once inside a loop over whole vectors, and once for the rest.

    The last vector is exactly as short as the rest, so nothing beyond a line is touched.
    """
    rest = width % LANES
    if width > rest:
        with code.range(0, width - rest, LANES) as column:
            yield column, LANES
    if rest:
        yield width - rest, rest
