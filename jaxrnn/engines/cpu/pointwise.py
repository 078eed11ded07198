"""Elementwise work on one token: a stage of the cell's math, a copy, or zeros."""

from collections.abc import Callable, Iterator

from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.plan import Place, Stage, Table
from jaxrnn.engines.cpu.values import Index, Pointer, Vector
from jaxrnn.engines.cpu.vector_math import OPERATIONS
from jaxrnn.engines.symbolic.nodes import Constant, Node, Operation

# Each operation spans several registers, which overlaps the long chains of tanh and σ. Half this
# many lanes measured 5% slower forward, and twice as many no faster.
LANES = 32


def run_stage(code: Function, stage: Stage, line_of: Callable[[Table], Pointer]) -> None:
    """Computes and stores a stage's values. `line_of` finds this token's line in a table."""
    for width in sorted({node.width for node, _ in stage.stores}):
        stores = [(node, place) for node, place in stage.stores if node.width == width]
        for column, lanes in _vectors(code, width):
            _run_vector(code, stage, stores, line_of, column, lanes)


def _run_vector(
    code: Function,
    stage: Stage,
    stores: list[tuple[Node, Place]],
    line_of: Callable[[Table], Pointer],
    column: Index,
    lanes: int,
) -> None:
    values: dict[Node, Vector] = {}

    def address(place: Place) -> Pointer:
        return line_of(place.table) + place.column + column

    def evaluate(node: Node) -> Vector:
        if node not in values:
            if isinstance(node, Constant):
                values[node] = code.splat(node.value, lanes)
            elif isinstance(node, Operation) and node not in stage.loads:
                values[node] = OPERATIONS[node.name](*map(evaluate, node.operands), *node.options)
            else:
                values[node] = address(stage.loads[node]).load_vector(lanes)
        return values[node]

    # Every load comes before the first store, which may overwrite the carry.
    for value, place in [(evaluate(node), place) for node, place in stores]:
        address(place).store(value)


def copy(source: Pointer, destination: Pointer, width: int) -> None:
    for column, lanes in _vectors(source.code, width):
        (destination + column).store((source + column).load_vector(lanes))


def zero(destination: Pointer, width: int) -> None:
    for column, lanes in _vectors(destination.code, width):
        (destination + column).store(destination.code.splat(0, lanes))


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
