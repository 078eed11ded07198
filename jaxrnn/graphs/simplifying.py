"""Identities that every new node goes through, so that the passes meet few ways to say a thing."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxrnn.graphs.nodes import Node, constant, node, ordered

Rewrite = Callable[[Node, Node], Node | None]
"""Is shown a node with its operands already rewritten, and as it was. May give another for it."""

_RESHAPES = {"broadcast_in_dim", "reshape", "slice", "squeeze"}  # If they keep every value.
_KEEP_A_CONSTANT = {*_RESHAPES, "convert_element_type", "pvary", "reshard", "rev", "split"}
_NEUTRAL = {"add": 0, "add_any": 0, "mul": 1}


def simplified(new: Node) -> Node:
    op, operands = new.op, new.operands
    if op in _KEEP_A_CONSTANT and len(operands) == 1 and operands[0].op == "constant":
        value = operands[0].value
        # From other floats to integers, NumPy would not saturate as XLA does.
        if value in (0, 1) or new.dtype.kind not in "biu" or value.dtype.kind in "biu":
            return constant(value if new.dtype.kind == "c" else value.real, new.type)
    if operands and new.index is None and new.size == 0 and jnp.issubdtype(new.dtype, jnp.number):
        return constant(0, new.type)
    if op in ("concatenate", "convert_element_type", "copy") and _types(operands) == [new.type]:
        return operands[0]
    if op in _RESHAPES and new.size == operands[0].size and not _permutes(new):
        return _reshaped(new)
    if op in _NEUTRAL:
        for one, other in itertools.permutations(operands, 2):
            if other.is_constant(_NEUTRAL[op]) and one.type == new.type:
                return one
    if op in ("real", "imag") and operands[0].op == "complex":
        part = operands[0].operands[op == "imag"]
        return part if part.type == new.type else new
    if op == "transpose":
        return _transposed(new)
    return new


def rebuilt(old: Node, operands: Iterable[Node], type: Any = None, **params: Any) -> Node:
    """The same operation on other operands."""
    origin = {"primitive": old.primitive, "index": old.index, "source": old.source}
    return simplified(node(old.op, operands, type or old.type, old.params | params, **origin))


def rewritten(
    results: Sequence[Node],
    rule: Rewrite = lambda new, old: None,
    given: Mapping[Node, Node] | None = None,
) -> tuple[Node, ...]:
    """Rebuilds a graph from its inputs on.

    The nodes in `given` are replaced as it says, and what lies behind them is left out.
    """
    new = dict(given or {})
    for old in ordered(results, new):
        if old not in new:
            operands = tuple(new[operand] for operand in old.operands)
            same = old if operands == old.operands else rebuilt(old, operands)
            new[old] = rule(same, old) or same
    return tuple(new[result] for result in results)


def _types(nodes: Iterable[Node]) -> list[Any]:
    return [one.type for one in nodes]


def _permutes(new: Node) -> bool:
    """Or takes its sizes from further operands."""
    return len(new.operands) > 1 or (new.op == "reshape" and new.params["dimensions"] is not None)


def _reshaped(new: Node) -> Node:
    (operand,) = new.operands
    if operand.op == "reshape" and not _permutes(operand):
        (operand,) = operand.operands
    if operand.shape == new.shape:
        return operand
    params = {"new_sizes": new.shape, "dimensions": None, "sharding": None}
    return node("reshape", [operand], new.type, params, primitive=lax.reshape_p, source=new.source)


def _transposed(new: Node) -> Node:
    (operand,), order = new.operands, tuple(new.params["permutation"])
    axes = tuple(range(len(order)))
    if order == axes:
        return operand
    if operand.op == "transpose":
        both = tuple(operand.params["permutation"][axis] for axis in order)
        return rebuilt(new, operand.operands, permutation=both)
    if operand.op == "dot_general":  # (aᵀ b)ᵀ = bᵀ a, which is how JAX gives a matrix's gradient.
        contracted, heads = operand.params["dimension_numbers"]
        first, second = len(heads[0]), len(operand.operands[0].shape) - len(contracted[0])
        if order == axes[:first] + axes[second:] + axes[first:second]:
            swapped = contracted[::-1], heads[::-1]
            return rebuilt(operand, operand.operands[::-1], new.type, dimension_numbers=swapped)
    return new
