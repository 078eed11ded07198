"""Spares a residual that only a weight's gradient reads, such as an LSTM's incoming `h`.

That gradient is the sum of `hᵀ d` over the tokens. The backward pass comes to the step that made
`h` right after the one that made `d`. If it can compute `h` there, it only has to carry `d` along.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp

from jaxrnn.graphs.linearity import is_outer
from jaxrnn.graphs.nodes import Node, constant, inputs, ordered
from jaxrnn.graphs.program import Program, trimmed
from jaxrnn.graphs.simplifying import rebuilt
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import is_cheap


class Retimed(NamedTuple):
    """A backward pass with two more parts in its carry, which start as zeros.

    They are `d`, and a flag that a token has set it. One of the sums lacks its last term, which is
    that of the forward's initial carry and the final `d`.

    Attributes:
        part: The part of the forward's carry that is no longer read.
        total: The sum, as the other backward pass had it.
        place: Its place among the sums.
    """

    program: Program
    part: Node
    total: Node
    place: int


@functools.lru_cache(maxsize=256)
def retimed(forward: Program, backward: Program) -> Retimed | None:
    nodes = backward.nodes()
    backward = backward._replace(weights=forward.weights, frames=forward.frames + backward.frames)
    for old, new in zip(forward.carry, forward.next_carry, strict=True):
        readers = [one for one in nodes if old in one.operands]
        if len(readers) != 1 or old in backward.results or not is_outer(total := readers[0]):
            continue
        known = {*forward.weights, *forward.frames, *backward.residuals} - {old}
        redone = [one for one in ordered([new], known) if one not in known]
        only_summed = total in backward.sums and not any(total in n.operands for n in nodes)
        if only_summed and all(one.op == "constant" or is_cheap(one) for one in redone):
            return Retimed(
                _delayed(backward, total, old, new), old, total, backward.sums.index(total)
            )
    return None


def _delayed(backward: Program, total: Node, old: Node, new: Node) -> Program:
    (d,) = (operand for operand in total.operands if operand is not old)
    waiting, is_set = inputs("delayed", [d.type, d.type.update(shape=(), dtype=jnp.float32)])
    # Zero times the final carry would not be zero if that is infinite.
    value = apply(lambda is_set, new: jnp.where(is_set > 0, new, 0), is_set, new)
    later = rebuilt(total, [value if operand is old else waiting for operand in total.operands])
    return trimmed(
        backward._replace(
            carry=(*backward.carry, waiting, is_set),
            next_carry=(*backward.next_carry, d, constant(1, is_set.type)),
            sums=tuple(later if one is total else one for one in backward.sums),
        )
    )
