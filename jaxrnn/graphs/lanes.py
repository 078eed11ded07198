"""Follows where each value of an array lies, so that moving values costs no code.

Every lane of every vector has a number, and an array is a NumPy array of such numbers. Slices,
joins, broadcasts and transposes are then NumPy's own.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrnn.graphs import flat
from jaxrnn.graphs.flat import FEW
from jaxrnn.graphs.nodes import Node

LaneNumbers = np.ndarray


class Lanes:
    """LaneNumbers the lanes of vectors, and makes vectors of numbers.

    Args:
        table: Makes an input of the kernel that holds an array.
    """

    def __init__(self, table: Callable[[np.ndarray], Node]) -> None:
        self._table = table
        self._first: dict[Node, int] = {}
        self._vectors: list[Node] = []
        self._starts = [0]

    def numbers(self, vector: Node) -> LaneNumbers:
        if vector.op == "part":
            return self.numbers(vector.operands[0])[vector.params["start"] :][: vector.size]
        if vector.op in ("constant", "splat") and vector.size > 1:
            return np.broadcast_to(self.numbers(flat.part(vector, 0, 1)), vector.size)
        if vector not in self._first:
            self._first[vector] = self._starts[-1]
            self._vectors.append(vector)
            self._starts.append(self._starts[-1] + vector.size + 1)  # No run spans the gap.
        return self._first[vector] + np.arange(vector.size)

    def vector(self, numbers: LaneNumbers) -> Node:
        """The values with these numbers, in order."""
        numbers = numbers.ravel()
        cuts = _cuts(numbers, most=4 * FEW)
        if cuts is None:
            return self._looked_up(numbers)
        return flat.join([self._run(numbers[a:b]) for a, b in itertools.pairwise(cuts)])

    def elementwise(
        self, op: str, operands: Sequence[LaneNumbers], dtype: Any, **params: Any
    ) -> LaneNumbers:
        """Makes one node for each stretch in which every operand is one run."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        lines = [self._in_runs(np.broadcast_to(o, shape).ravel(), FEW) for o in operands]
        if len(self._stretches(lines)) > FEW:
            lines = [self._in_runs(line, 1) for line in lines]
        results = [
            flat.make(op, [self._run(line[a:b]) for line in lines], b - a, dtype, **params)
            for a, b in self._stretches(lines)
        ]
        return np.concatenate(list(map(self.numbers, results))).reshape(shape)

    def _stretches(self, lines: Sequence[LaneNumbers]) -> list[tuple[int, int]]:
        cuts = {cut for line in lines for cut in _cuts(line, most=FEW) or ()}
        return list(itertools.pairwise(sorted(cuts)))

    def _in_runs(self, line: LaneNumbers, most: int) -> LaneNumbers:
        """The same values, gathered into one vector if they lie in more runs than this."""
        return line if _cuts(line, most) else self.numbers(self.vector(line))

    def _run(self, numbers: LaneNumbers) -> Node:
        vector = self._vectors[bisect.bisect(self._starts, numbers[0]) - 1]
        start = numbers[0] - self._first[vector]
        if numbers[0] == numbers[-1]:
            return flat.splat(flat.part(vector, start, 1), len(numbers))
        return flat.part(vector, start, len(numbers))

    def _looked_up(self, numbers: LaneNumbers) -> Node:
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        used, which = np.unique(owners, return_inverse=True)
        vectors = [self._vectors[index] for index in used]
        ends = np.cumsum([0, *(vector.size for vector in vectors)])
        places = numbers - np.take(self._starts, owners) + ends[which]
        stride = int(places[1] != places[0])
        breaks = np.flatnonzero(np.diff(places) != stride) + 1
        length = int(np.gcd.reduce(breaks, initial=len(places)))
        operands = flat.join(vectors), self._table(places[::length].astype(np.int32))
        return flat.make("lookup", operands, len(places), vectors[0].dtype, stride=stride)


def moved(one: Node, *operands: LaneNumbers) -> LaneNumbers:
    """Does one of `vocabulary.MOVES` in NumPy."""
    params, first = one.params, operands[0]
    match one.op:
        case "broadcast_in_dim":
            new = [a for a in range(len(one.shape)) if a not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(first, new), one.shape)
        case "concatenate":
            return np.concatenate(operands, params["dimension"])
        case "pad":
            return _padded(first, operands[1], params["padding_config"], one.shape)
        case "reshape" if params["dimensions"] is not None:
            return first.transpose(params["dimensions"]).reshape(one.shape)
        case "rev":
            return np.flip(first, params["dimensions"])
        case "slice":
            strides = params["strides"] or [1] * first.ndim
            return first[
                tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            ]
        case "split":
            return np.split(first, np.cumsum(params["sizes"]), params["axis"])[one.index or 0]
        case "stack":
            return np.stack(operands, params["axis"])
        case "tile":
            return np.tile(first, params["reps"])
        case "transpose":
            return first.transpose(params["permutation"])
        case "unstack":
            return np.take(first, [one.index or 0], params["axis"]).reshape(one.shape)
    return first.reshape(one.shape)


def _padded(
    array: LaneNumbers, fill: LaneNumbers, margins: Any, shape: tuple[int, ...]
) -> LaneNumbers:
    places = [
        low + (gap + 1) * np.arange(n)
        for (low, _, gap), n in zip(margins, array.shape, strict=True)
    ]
    kept = [(place >= 0) & (place < size) for place, size in zip(places, shape, strict=True)]
    padded = np.full(shape, fill)
    padded[np.ix_(*map(np.extract, kept, places))] = array[np.ix_(*kept)]
    return padded


def _cuts(numbers: LaneNumbers, most: int) -> list[int] | None:
    """The ends of the *runs*, in which numbers count up or repeat. `None` if there are too many."""
    steps, cuts = np.diff(numbers), [0]
    while cuts[-1] < len(numbers):
        if len(cuts) > most:
            return None
        rest = steps[cuts[-1] :]
        goes_on = np.append((rest == rest[:1]) & (rest >= 0) & (rest <= 1), False)
        cuts.append(cuts[-1] + 1 + int(goes_on.argmin()))
    return cuts
