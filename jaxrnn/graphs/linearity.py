"""Two uses of knowing where an operation is linear."""

from collections.abc import Callable, Collection, Sequence

from jaxrnn.graphs.nodes import Node, constant, ordered
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.simplifying import rewritten
from jaxrnn.graphs.vocabulary import MOVES, is_floating

_BILINEAR = ("conv_general_dilated", "dot_general", "mul")
# The operands in which each of the others is linear, taken together.
_LINEAR = {
    **dict.fromkeys([*MOVES, "add", "add_any", "convert_element_type", "neg"], slice(None)),
    **dict.fromkeys(["reduce_sum", "sub"], slice(None)),
    **dict.fromkeys(["cumsum", "div"], slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}
# Small sums are taken before these too. Not before a join: a product has mostly stored it already.
_BEFORE_THESE = {*MOVES, "convert_element_type"} - {"concatenate", "stack"}


def without(results: Sequence[Node], zeros: Collection[Node]) -> tuple[Node, ...]:
    """Takes some inputs to be zero, and with them whatever is linear in them.

    Like JAX, it never multiplies by them: the other factor may be infinite.
    """
    vanished = set(zeros)
    for one in ordered(results):
        if not vanished.isdisjoint(one.operands) and (
            one.op in _BILINEAR or _all_of(one, lambda operand: operand in vanished)
        ):
            vanished.add(one)
    return rewritten(results, given={one: constant(0, one.type) for one in vanished})


def with_early_sums(program: Program) -> Program:
    """Sums over the tokens as early as can be. The old sums are linear functions of the new.

    So a matrix's gradient is never made for one token. What is summed is an outer product, a
    scatter, or a small array.
    """
    rates, given = program.rates(), set(program.inputs)

    def varies(one: Node) -> bool:
        return rates[one] is not Rate.CALL

    passes: set[Node] = set()  # A sum can be taken before these.
    large: set[Node] = set()
    # Such as a scalar's gradient, which one token need not add up, nor put in its place.
    reduced: set[Node] = set()
    for one in (one for one in rates if one not in given):
        varying = [operand for operand in one.operands if varies(operand)]
        if is_outer(one, len(varying)) or is_scatter(one):
            large.add(one)
        elif varying and all(map(is_floating, [one, *varying])) and _is_linear(one, varying):
            if not large.isdisjoint(varying):
                large.add(one)
            begins = one.op == "reduce_sum" or (one.op == "pad" and varying[0].size == 1)
            if begins or any(o in reduced and one.size == o.size for o in varying):
                reduced.add(one)
            if one in large or one in reduced or one.op in _BEFORE_THESE:
                passes.add(one)

    sums, pending, seen = [], list(reversed(program.sums)), set()
    while pending:
        one = pending.pop()
        if one not in seen and not one.is_constant(0):
            seen.add(one)
            if one in passes:
                pending += filter(varies, reversed(one.operands))
            else:
                sums.append(one)
    return program._replace(sums=tuple(sums))


def is_outer(one: Node, varying: int = 2) -> bool:
    """Whether it is a product of two varying operands that is larger than either."""
    return one.op == "dot_general" and varying == 2 and one.size > max(o.size for o in one.operands)


def is_scatter(one: Node) -> bool:
    """Whether it adds to some places among zeros, as the gradient of a lookup does."""
    if one.op != "scatter-add" or not one.operands[0].is_constant(0):
        return False
    return not one.params["dimension_numbers"].operand_batching_dims


def _is_linear(one: Node, varying: list[Node]) -> bool:
    if one.op == "mul":
        return len(varying) == 1
    linear = one.operands[_LINEAR.get(one.op, slice(0))]
    others = len(varying) - sum(operand in varying for operand in linear)
    return not others and _all_of(one, lambda operand: operand in varying)


def _all_of(one: Node, among: Callable[[Node], bool]) -> bool:
    """Whether each operand that the node is linear in is `among` some, or zero."""
    linear = one.operands[_LINEAR.get(one.op, slice(0))]
    return bool(linear) and all(among(operand) or operand.is_constant(0) for operand in linear)
