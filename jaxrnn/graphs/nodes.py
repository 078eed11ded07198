"""The nodes of a graph, and how to walk, rewrite and print them."""

import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


@dataclasses.dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """One value in a step. Make it with `node`, so that equal nodes are the same object.

    Attributes:
        op: The name of a JAX primitive, "input", "constant", "array", or an operation of `vectors`.
        operands: The nodes that it is computed from.
        params: The operation's static arguments.
        type: Its shape and dtype, as a `ShapedArray`.
        primitive: What computes it in JAX.
        index: Which result it is, if the primitive has several.
        source: JAX's record of the line that last made it.
    """

    op: str
    operands: tuple["Node", ...]
    params: dict[str, Any]
    type: Any
    primitive: Any = None
    index: int | None = None
    source: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> Any:
        """The number that fills a constant."""
        return np.frombuffer(self.params["bits"], self.dtype)[0]

    @property
    def call(self) -> Any:
        """What the results of one call of a primitive have in common."""
        return self.primitive, self.operands, _frozen(self.params)

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and bool(self.value == value)

    def __repr__(self) -> str:
        return f"{self.op}:{self.type.str_short(short_dtypes=True)}"


class Graph(NamedTuple):
    """A function from some nodes to others."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


_lock = threading.Lock()
_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def node(
    op: str,
    operands: Iterable[Node],
    type: Any,
    params: Mapping[str, Any] | None = None,
    *,
    primitive: Any = None,
    index: int | None = None,
    source: Any = None,
) -> Node:
    """The one node with these contents. So nothing is computed twice, and graphs compare fast."""
    operands, params = tuple(operands), dict(sorted((params or {}).items()))
    type = type.update(weak_type=False)
    key = op, primitive, index, tuple(map(id, operands)), _frozen(params), type
    with _lock:
        found = _nodes.setdefault(key, Node(op, operands, params, type, primitive, index))
    found.source = source or found.source
    return found


def _frozen(params: Mapping[str, Any]) -> tuple[Any, ...]:
    def key(value: Any) -> Any:
        try:
            hash(value)
        except TypeError:  # As of a `custom_vjp`'s backward. The node keeps it, and so its `id`.
            return id(value)
        return value

    return tuple((name, key(value)) for name, value in params.items())


def inputs(role: str, types: Iterable[Any]) -> tuple[Node, ...]:
    return tuple(node("input", (), type, {"name": f"{role}{i}"}) for i, type in enumerate(types))


def constant(value: Any, type: Any) -> Node:
    """An array filled with one number."""
    return node("constant", (), type, {"bits": np.asarray(value).astype(type.dtype).tobytes()})


def ordered(results: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The nodes that `results` need, each after its operands. It goes no further than `given`."""
    order: dict[Node, None] = {}
    pending = [(result, False) for result in reversed(list(results))]
    while pending:
        one, ready = pending.pop()
        if ready or one in given:
            order[one] = None
        elif one not in order:
            pending += [(one, True), *((operand, False) for operand in reversed(one.operands))]
    return list(order)


def dependents(
    nodes: Iterable[Node], of: Iterable[Node], through: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """`of`, and those of some `ordered` nodes that depend on them."""
    found = set(of)
    found.update(n for n in nodes if not found.isdisjoint(n.operands) and through(n))
    return found


def show(results: Sequence[Node], note: Callable[[Node], str] = lambda _: "") -> tuple[str, dict]:
    """A line for each operation that `results` need, and the name of each node in those lines."""
    names: dict[Node, str] = {}
    lines = []
    for one in ordered(results):
        if one.op in ("input", "constant"):
            names[one] = one.params.get("name") or str(one.value)
            continue
        names[one] = f"v{len(lines)}"
        op = one.op if one.index is None else f"{one.op}.{one.index}"
        kind, operands = one.type.str_short(short_dtypes=True), map(names.__getitem__, one.operands)
        lines.append(f"{note(one)}{names[one]}: {kind} = {op}({', '.join(operands)})")
    return "\n".join(lines), names
