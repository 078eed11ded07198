"""Turns a Python function into a graph. Nothing after this runs the function again."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxrnn.graphs.evaluation import call
from jaxrnn.graphs.nodes import Graph, Node, constant, inputs, node
from jaxrnn.graphs.simplifying import rewritten, simplified

_CALLS = {"closed_call": "call_jaxpr", "jit": "jaxpr", "remat2": "jaxpr"}  # And where the body is.
_OURS = Path(__file__).parent.parent
_LIBRARIES = Path(jax.__file__).parent, _OURS


class Traced(NamedTuple):
    """A function's graph, whose inputs are the arrays that it closes over and then its arguments.

    Attributes:
        closure: Those arrays.
        results: The pytree that it returns, with a shape and a dtype for each output.
        has_effects: Whether it does more than return them, as by printing. Then all of it is one
            operation, which no pass looks into.
    """

    graph: Graph
    closure: list[Any]
    results: Any
    has_effects: bool

    @property
    def arguments(self) -> tuple[Node, ...]:
        return self.graph.inputs[len(self.closure) :]

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return jax.tree.structure(self.results).unflatten(outputs)

    def closed(self) -> Graph:
        """The graph of the arguments alone, for a closure that is not traced."""
        pairs = zip(self.graph.inputs, self.closure, strict=False)
        held = {given: _literal(array, given.type) for given, array in pairs}
        return Graph(self.arguments, rewritten(self.graph.outputs, given=held))

    def __call__(self, *args: Any) -> Any:
        return self.unflatten(call(self.graph, *self.closure, *jax.tree.leaves(args)))


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """An array among a node's parameters, which must be hashable."""

    array: Any


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Runs `function` once, on pytrees of arrays or of their types."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*args)
    if closed.effects:
        closed = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(closed)))(*closed.in_avals)
    jaxpr = closed.jaxpr
    given = inputs("input", [variable.aval for variable in (*jaxpr.constvars, *jaxpr.invars)])
    graph = Graph(given, tuple(_splice(jaxpr, given)))
    return Traced(graph, list(closed.consts), results, bool(closed.effects))


def apply(function: Callable[..., Any], *args: Any, source: Any = None) -> Any:
    """`function` of pytrees of nodes, as a pytree of nodes. So passes are written in plain JAX."""
    types = jax.tree.map(lambda one: one.type, args)
    closed, results = jax.make_jaxpr(function, return_shape=True)(*types)
    return jax.tree.structure(results).unflatten(splice(closed, jax.tree.leaves(args), source))


def splice(body: Any, operands: Sequence[Node], source: Any = None) -> list[Node]:
    """The results of a jaxpr for these operands."""
    jaxpr, closure = getattr(body, "jaxpr", body), getattr(body, "consts", ())
    held = [
        _literal(a, variable.aval) for a, variable in zip(closure, jaxpr.constvars, strict=True)
    ]
    return _splice(jaxpr, [*held, *operands], source)


def line_of(one: Node) -> str:
    """Where the user's code made a node, as " at file:line", or nothing if that is not known."""
    traceback = one.source and one.source.traceback
    for frame in traceback.frames if traceback else ():
        if not _in_library(frame.file_name):
            return f" at {frame.file_name}:{frame.line_num}"
    return ""


def _splice(jaxpr: Any, operands: Sequence[Node], source: Any = None) -> list[Node]:
    nodes = dict(zip((*jaxpr.constvars, *jaxpr.invars), operands, strict=True))

    def read(atom: Any) -> Node:
        return _literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else nodes[atom]

    for equation in jaxpr.eqns:
        results = _results(equation, list(map(read, equation.invars)), source)
        nodes.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _results(equation: Any, operands: list[Node], source: Any) -> list[Node]:
    primitive, line = equation.primitive, source or equation.source_info
    if primitive.name in _CALLS and not equation.effects:
        body = equation.params[_CALLS[primitive.name]]
        # A library's function is traced once, so the lines in it are those of its first caller.
        # Ours is left as it is, as it may hold a user's step function.
        file = getattr(body, "jaxpr", body).debug_info.func_filename
        foreign = _in_library(file or "") and not Path(file).is_relative_to(_OURS)
        return splice(body, operands, line if foreign else source)
    return [
        simplified(
            node(
                primitive.name,
                operands,
                variable.aval,
                equation.params,
                primitive=primitive,
                index=index if primitive.multiple_results else None,
                source=line,
            )
        )
        for index, variable in enumerate(equation.outvars)
    ]


def _literal(value: Any, type: Any) -> Node:
    if type.shape or not isinstance(type.dtype, np.dtype) or type.dtype == jax.dtypes.float0:
        return node("array", (), type, {"held": Held(value)})
    return constant(value, type)


def _in_library(file: str) -> bool:
    return any(Path(file).is_relative_to(home) for home in _LIBRARIES) or "flax" in Path(file).parts
