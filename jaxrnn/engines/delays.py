"""The scan's way with a sum that `graphs/retiming.py` has delayed.

One factor of that sum is a part of the carry, which only repeats a value of the live step before.
The scan stores that value anyway. Rather than store it twice, it moves the other, smaller factor.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrnn.engines import sums
from jaxrnn.engines.common import Operands, Results
from jaxrnn.graphs.nodes import Node, inputs
from jaxrnn.graphs.program import Program


class Delay(NamedTuple):
    """A sum's factors: `other`, and the part of the carry at `place`, which repeats `value`."""

    other: Node
    value: Node
    place: int


def find(program: Program, needed: Mapping[Node, tuple[Node, ...]]) -> dict[Node, Delay]:
    """The delayed sums, given every sum's terms."""
    uses = Counter(term for terms in needed.values() for term in terms)
    return {
        one: Delay(other, value, place)
        for place, (part, value) in enumerate(zip(program.carry, program.next_carry, strict=True))
        for one, terms in needed.items()
        if one.op == "dot_general" and part in terms and uses[value]
        for other in set(terms) - set(program.carry)
    }


def total(
    one: Node,
    delay: Delay,
    tokens: Mapping[Node, Array],
    start: Array,
    live: Array,
    walk_back: Callable[[Program, Operands], Results],
) -> Array:
    """The sum. `start` is the initial value of the carry's part."""
    (held,), (given,) = (inputs(role, [delay.other.type]) for role in ("carry", "frame"))
    shift = Program(carry=(held,), frames=(given,), next_carry=(given,), outputs=(held,))
    others = tokens[delay.other]
    zeros = jnp.zeros_like(others.sum(0), others.dtype)
    (first,), (following,), *_ = walk_back(shift, Operands((), (zeros,), (others,), (), live))

    def add_up(other: Array, late: Array) -> Array:
        factors = {term: other if term is delay.other else late for term in one.operands}
        return sums.total(one, one.operands, factors)

    return add_up(following, tokens[delay.value]) + add_up(first[None], start[None])
