"""A *product* multiplies a value that varies by a matrix that does not. These passes tidy them."""

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.simplifying import rebuilt
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import is_floating


class Axes(NamedTuple):
    """Those of one operand of a `dot_general`, whose result has the heads, then each's `kept`."""

    heads: tuple[int, ...]
    kept: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, dot: Node, side: int) -> "Axes":
        summed, heads = (tuple(pair[side]) for pair in dot.params["dimension_numbers"])
        axes = range(len(dot.operands[side].shape))
        return cls(heads, tuple(axis for axis in axes if axis not in heads + summed), summed)

    def arrange(self, array: Any) -> Any:
        """An operand as `[heads, kept, summed]`."""
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in self]
        return array.transpose(self.heads + self.kept + self.summed).reshape(sizes)


def value_side(one: Node, rates: Mapping[Node, Rate]) -> int | None:
    """If a node is a product, which of its operands varies."""
    if one.op != "dot_general":
        return None
    varying = [side for side, operand in enumerate(one.operands) if rates[operand] is not Rate.CALL]
    return varying[0] if len(varying) == 1 else None


def promoted(program: Program) -> Program:
    """JAX multiplies spikes or integers by floats as they are. This converts them first."""

    def promote(dot: Node, _: Node) -> Node | None:
        if dot.op != "dot_general" or not is_floating(dot) or all(map(is_floating, dot.operands)):
            return None
        convert = functools.partial(apply, lambda array: array.astype(dot.dtype), source=dot.source)
        return rebuilt(dot, [one if is_floating(one) else convert(one) for one in dot.operands])

    return program.rewritten(promote)


def parted(program: Program) -> Program:
    """`[x, h] @ w` becomes `x @ w[:n] + h @ w[n:]`, so that the first can leave the loop."""
    rates = program.rates()

    def part(dot: Node, old: Node) -> Node | None:
        # In 16 bits, each term would be rounded.
        if (side := value_side(old, rates)) is None or dot.dtype.itemsize < 4:
            return None
        value, was, summed = dot.operands[side], old.operands[side], Axes.of(dot, side).summed
        if was.op != "concatenate" or summed != (was.params["dimension"],):
            return None
        pairs = zip(value.operands, was.operands, strict=True)
        groups = itertools.groupby(pairs, lambda pair: rates[pair[1]] > Rate.BEFORE)
        join = functools.partial(lax.concatenate, dimension=summed[0])
        values = [apply(join, [piece for piece, _ in group]) for _, group in groups]
        ends = list(itertools.accumulate((v.shape[summed[0]] for v in values), initial=0))
        (rows,) = Axes.of(dot, 1 - side).summed
        matrices = apply(
            lambda w: [lax.slice_in_dim(w, *span, axis=rows) for span in itertools.pairwise(ends)],
            dot.operands[1 - side],
        )
        terms = [rebuilt(dot, _placed(side, *pair)) for pair in zip(values, matrices, strict=True)]
        return apply(functools.partial(functools.reduce, lax.add), terms)

    return program.rewritten(part)


def joined(program: Program) -> Program:
    """`h @ u` and `h @ w` become the two halves of `h @ [u, w]`, which is one pass over `h`."""
    rates = program.rates()
    alike: dict[Any, list[Node]] = collections.defaultdict(list)
    for dot in rates:
        if (side := value_side(dot, rates)) is not None and len(dot.shape) == 1 < dot.size:
            matrix, axes = dot.operands[1 - side], Axes.of(dot, 1 - side)
            if len(axes.kept) == len(axes.summed) == 1:
                how = side, axes, matrix.dtype, dot.dtype, dot.params["precision"], rates[dot]
                alike[dot.operands[side], how].append(dot)
    groups = {dot: group for group in alike.values() if len(group) > 1 for dot in group}
    parts: dict[Node, Node] = {}

    def join(dot: Node, old: Node) -> Node | None:
        if old in groups and old not in parts:
            group, side = groups[old], value_side(old, rates) or 0
            parts.update(zip(group, _together(group, side, dot.operands[side]), strict=True))
        return parts.get(old)

    return program.rewritten(join)


def _together(dots: Sequence[Node], side: int, value: Node) -> list[Node]:
    (columns,), widths = Axes.of(dots[0], 1 - side).kept, [dot.size for dot in dots]
    matrices = [dot.operands[1 - side] for dot in dots]
    matrix = apply(functools.partial(lax.concatenate, dimension=columns), matrices)
    whole = rebuilt(
        dots[0], _placed(side, value, matrix), dots[0].type.update(shape=(sum(widths),))
    )
    return apply(lambda whole: list(lax.split(whole, widths)), whole)


def _placed(side: int, value: Node, matrix: Node) -> tuple[Node, Node]:
    return (matrix, value) if side else (value, matrix)
