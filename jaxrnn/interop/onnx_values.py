"""An ONNX model as values that point to those they are made from, across subgraphs too."""

import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any

STANDARD_DOMAINS = ("", "ai.onnx")

# The `op` of values that no operator computes.
INPUT = "<input>"
TENSOR = "<tensor>"
SPARSE = "<sparse tensor>"
EITHER = "<either>"
"""One of its inputs, as control flow decides. With no inputs, it is a loop's counter."""

# Operators that take only a shape from their input.
_SHAPED = {"ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"}


@dataclasses.dataclass(eq=False, repr=False)
class GraphValue:
    """A value in a graph.

    Attributes:
        position: Greater than those of its inputs, except where a loop feeds a state back.
        op: The operator, with its domain in front unless that is the standard one.
        inputs: `None` stands for an optional input that is left out.
        proto: The node that computes it, or the tensor that stores it.
        declared_width: The size of its last axis, or 0 if the graph does not declare it.
    """

    name: str
    position: int
    op: str
    inputs: list["GraphValue | None"]
    proto: Any = None
    declared_width: int = 0

    @property
    def operands(self) -> list["GraphValue"]:
        """The inputs that decide its entries, and not only its shape."""
        return [] if self.op in _SHAPED else [v for v in self.inputs if v is not None]


@dataclasses.dataclass
class LoopBody:
    """A `Loop` or `Scan` node, the states that its body carries, and the values inside."""

    node: Any
    states: list[GraphValue]
    body: list[GraphValue]


class Values:
    """All values of a graph and its subgraphs.

    Attributes:
        nodes: Each node and its inputs, in graph order.
    """

    def __init__(self, graph: Any) -> None:
        self.all: list[GraphValue] = []
        self.nodes: list[tuple[Any, list[GraphValue | None]]] = []
        self.loops: list[LoopBody] = []
        self._walk(graph, ChainMap(), [])

    def _add(self, name: str, op: str, inputs: Iterable[Any] = (), proto: Any = None) -> GraphValue:
        self.all.append(GraphValue(name, len(self.all), op, list(inputs), proto))
        return self.all[-1]

    def _walk(
        self, graph: Any, outer: ChainMap[str, GraphValue], given: list[GraphValue]
    ) -> list[GraphValue]:
        """Adds a graph whose first inputs are `given`, and returns its outputs."""
        shapes = {v.name: v.type.tensor_type.shape.dim for v in (*graph.input, *graph.value_info)}
        scope = outer.new_child()  # A subgraph sees the names of the graphs around it.

        def define(value: GraphValue) -> None:
            if shape := shapes.get(value.name):
                value.declared_width = shape[-1].dim_value
            scope[value.name] = value

        def find(name: str) -> GraphValue:
            return scope.get(name) or self._add(name, INPUT)

        for declared, value in itertools.zip_longest(graph.input, given):
            define(value or self._add(declared.name, INPUT))
        for tensor in graph.initializer:
            define(self._add(tensor.name, TENSOR, proto=tensor))
        for sparse in graph.sparse_initializer:
            define(self._add(sparse.values.name, SPARSE))
        for node in graph.node:
            inputs = [find(name) if name else None for name in node.input]
            self.nodes.append((node, inputs))
            for value in self._results(node, inputs, scope):
                define(value)
        return [find(output.name) for output in graph.output]

    def _results(
        self, node: Any, inputs: list[Any], scope: ChainMap[str, GraphValue]
    ) -> list[GraphValue]:
        op, graphs = operator(node), subgraphs(node)
        if op in ("Loop", "Scan") and len(graphs) == 1:
            choices = self._loop(node, graphs[0], inputs, scope)
        else:
            branches = [self._walk(graph, scope, []) for graph in graphs]
            if op != "If":
                read = [*inputs, *itertools.chain(*branches)]
                return [self._add(name, op, read, node) for name in node.output]
            choices = zip(*branches, strict=False)
        padded = itertools.chain(choices, itertools.repeat(()))
        return [self._add(name, EITHER, next(padded)) for name in node.output]

    def _loop(
        self, node: Any, body: Any, inputs: list[Any], scope: ChainMap[str, GraphValue]
    ) -> list[list[Any]]:
        """Adds a loop's body, and returns what each of the node's outputs may be."""
        start, is_loop = len(self.all), node.op_type == "Loop"
        # From the right, because the oldest `Scan` has a first input that its body lacks.
        fed = ([None] * len(body.input) + inputs)[len(inputs) :]
        given = [self._add(v.name, EITHER, [x]) for v, x in zip(body.input, fed, strict=True)]
        outputs = self._walk(body, scope, given)
        if is_loop:  # Its counter and its condition come first.
            for counter in given[:1]:
                counter.inputs.clear()
            states, outputs = given[2:], outputs[1:]
        else:
            scanned = next((a.i for a in node.attribute if a.name == "num_scan_inputs"), 0)
            states = given[: len(given) - scanned]
        for state, updated in zip(states, outputs, strict=False):
            state.inputs.append(updated)
        self.loops.append(LoopBody(node, states, self.all[start:]))
        return [[value] for value in (*states, *outputs[len(states) :])]


def operator(node: Any) -> str:
    prefix = "" if node.domain in STANDARD_DOMAINS else f"{node.domain}."
    return f"{prefix}{node.op_type}"


def subgraphs(node: Any) -> list[Any]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def ancestors(
    value: GraphValue, parents: Callable[[GraphValue], Iterable[GraphValue | None]]
) -> list[GraphValue]:
    """`value` and all that `parents` leads to from it, in graph order.

    This does not recurse, because graphs are deeper than Python's stack.
    """
    seen, waiting = {value}, [value]
    while waiting:
        new = {parent for parent in parents(waiting.pop()) if parent is not None} - seen
        seen |= new
        waiting += new
    return sorted(seen, key=lambda value: value.position)
