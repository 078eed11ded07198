"""Finds whether the carry's cycle is elementwise and affine, so that steps can be composed."""

import scipy  # Its modules load when they are first used.

from jaxrnn.graphs.nodes import Node, dependents, ordered
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.vocabulary import PLACEMENTS, is_floating

LARGEST_GROUP = 4
"""Composing two steps of a group takes the cube of its size."""

_SUMS = {*PLACEMENTS, "add", "add_any", "neg", "sub"}


def groups(program: Program) -> list[list[int]] | None:
    """The parts of the carry, in groups that feed each other, or `None` if one is not affine.

    Each group needs only itself and earlier ones. Once those are known for every step, they are to
    it as inputs are: it may depend on them in any way.
    """
    given, count = set(program.inputs), len(program.carry)
    needs = [set(ordered([new], given)) for new in program.next_carry]
    reads = scipy.sparse.csr_array([[old in needed for old in program.carry] for needed in needs])
    reaches = scipy.sparse.csgraph.shortest_path(reads, unweighted=True) < count
    # A group reaches all that an earlier one does, and itself too.
    order = sorted(range(count), key=lambda part: reaches[part].sum())
    found = dict.fromkeys(tuple(j for j in order if reaches[i, j] and reaches[j, i]) for i in order)
    return list(map(list, found)) if all(_is_affine(program, group) for group in found) else None


def cycle(program: Program, group: tuple[int, ...] | list[int]) -> set[Node]:
    """A group's carry, and the nodes on the way from there to its next."""
    given = set(program.inputs)
    nodes = ordered((program.next_carry[part] for part in group), given)
    carry = {program.carry[part] for part in group}.intersection(nodes)
    return dependents((one for one in nodes if one not in given), carry)


def _is_affine(program: Program, group: tuple[int, ...]) -> bool:
    nodes, shape = cycle(program, group), program.carry[group[0]].shape

    def is_linear(one: Node) -> bool:
        places = [place for place, operand in enumerate(one.operands) if operand in nodes]
        scales = (one.op == "mul" and len(places) == 1) or (one.op == "div" and places == [0])
        return one in program.carry or scales or one.op in (*_SUMS, "select_n")

    # A comparison is not floating, so no `select_n` can choose by the group's own values.
    plain = all(one.shape == shape and is_floating(one) and one.dtype.itemsize > 2 for one in nodes)
    return len(group) <= LARGEST_GROUP and plain and all(map(is_linear, nodes))
