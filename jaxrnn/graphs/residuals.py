"""Chooses what the forward pass saves: the fewest bytes from which the backward can do the rest."""

from collections.abc import Collection, Sequence

import numpy as np
import scipy  # Its modules load when they are first used.

from jaxrnn.graphs.nodes import Node, ordered
from jaxrnn.graphs.vocabulary import is_cheap

_UNCUT = 2**30


def choose(needed: Sequence[Node], varying: Collection[Node], free: Collection[Node]) -> list[Node]:
    """A minimum cut between what must not be computed again and what is `needed`.

    Each node is an edge, whose capacity is its size. Among equal cuts this takes the last, which
    leaves the least to redo. For an LSTM that is its carry and its four gates.

    Args:
        needed: The values of the forward pass that the backward pass reads.
        varying: The nodes that differ from token to token.
        free: Those of them that are in memory anyway.
    """
    nodes = [one for one in ordered(needed, free) if one in varying and one not in free]
    entry = {one: 2 * number + 2 for number, one in enumerate(nodes)}  # Its exit is the next.
    source, sink = 0, 1
    edges = {(entry[one] + 1, sink): _UNCUT for one in needed if one in entry}
    for one, start in entry.items():
        edges[start, start + 1] = min(one.size * one.dtype.itemsize, _UNCUT // len(nodes))
        origins = [entry[operand] + 1 for operand in one.operands if operand in entry]
        edges.update(
            {(origin, start): _UNCUT for origin in (origins if is_cheap(one) else [source])}
        )
    if not edges:
        return []

    size, ends = 2 * len(nodes) + 2, np.array(list(edges), np.int32).T
    capacity = scipy.sparse.csr_array(
        (np.array(list(edges.values()), np.int32), ends), (size, size)
    )
    spare = capacity - scipy.sparse.csgraph.maximum_flow(capacity, source, sink).flow
    near_sink = set(scipy.sparse.csgraph.breadth_first_order((spare > 0).T, sink, True, False))
    return [
        one for one, start in entry.items() if start + 1 in near_sink and start not in near_sink
    ]
