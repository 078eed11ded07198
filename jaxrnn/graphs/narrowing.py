"""Two passes over flat vectors, which let a kernel keep more of them in registers."""

import collections
import itertools

from jaxrnn.graphs import flat
from jaxrnn.graphs.flat import FEW, is_elementwise
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.simplifying import rebuilt

Cut = tuple[int, int]
"""A start and a width."""


def with_biases(program: Program) -> Program:
    """A weight that is added to a product becomes the product's third operand."""
    users = collections.Counter(
        [o for n in program.nodes() for o in n.operands] + [*program.results]
    )

    def fuse(one: Node, old: Node) -> Node | None:
        for side in (0, 1) if one.op == old.op == "add" else ():
            product, bias = one.operands[side], one.operands[1 - side]
            plain = product.op == "product" and len(product.operands) == 2
            if plain and bias in program.weights and users[old.operands[side]] == 1:
                return rebuilt(product, (*product.operands, bias))
        return None

    return program.rewritten(fuse)


def narrowed(program: Program) -> Program:
    """Computes each elementwise vector in the parts that are taken of it, if those do not overlap.

    `split(a + b)` becomes four sums of parts. Then all the gates' math is one loop, of their width.
    """
    nodes = program.nodes()
    spans = _spans(nodes, program)
    pieces: dict[Node, dict[Cut, Node]] = {}

    def whole(one: Node) -> Node:
        return flat.join(list(pieces[one].values()))

    def piece(one: Node, start: int, width: int) -> Node:
        return pieces[one].get((start, width)) or flat.part(whole(one), start, width)

    def made(one: Node, start: int, width: int) -> Node:
        if one.op == "part":
            return piece(one.operands[0], one.params["start"] + start, width)
        if is_elementwise(one):
            operands = [piece(operand, start, width) for operand in one.operands]
            return flat.make(one.op, operands, width, one.dtype, **one.params)
        operands = list(map(whole, one.operands))
        if one.op == "reduce" and one.size == 1:
            return flat.reduce(one.params["how"], operands[0])
        return flat.join(operands) if one.op == "join" else rebuilt(one, operands)

    for one in nodes:
        pieces[one] = {span: made(one, *span) for span in spans[one]}
    return program.with_results(map(whole, program.results))


def _spans(nodes: list[Node], program: Program) -> dict[Node, list[Cut]]:
    """Goes from the results back, and cuts each node as its users ask."""
    asked: dict[Node, set[Cut]] = collections.defaultdict(set)
    any_way = set(program.results)  # All of these is needed, in whatever pieces.
    spans = {}
    for one in reversed(nodes):
        spans[one] = [(0, one.size)]
        if is_elementwise(one) or one.op == "part":
            spans[one] = _apart(asked[one], one.size, one in any_way) or spans[one]
            shift = one.params["start"] if one.op == "part" else 0
            for operand in one.operands:
                asked[operand].update((shift + start, width) for start, width in spans[one])
        else:
            any_way.update(one.operands)
    return spans


def _apart(asked: set[Cut], size: int, with_gaps: bool) -> list[Cut] | None:
    cuts = sorted({0, size, *(end for start, width in asked for end in (start, start + width))})
    spans = [(start, stop - start) for start, stop in itertools.pairwise(cuts)]
    if len(spans) > FEW or not asked <= set(spans):
        return None
    return [span for span in spans if with_gaps or span in asked]
