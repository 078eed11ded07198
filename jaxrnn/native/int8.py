"""Rewrites a kernel's products to take integers of 8 bits.

    x W + b  ≈  (round(x / s) round(W / c)) c s + b

Each column of `W` has its own scale in `c`, and each token its own `s`, so that the largest value
becomes ±127. No step therefore depends on the frames that come with it. The sums are exact.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxrnn.engines.cpu.loop import Form
from jaxrnn.engines.cpu.packing import Format
from jaxrnn.engines.cpu.products import View
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.graphs import flat, narrowing
from jaxrnn.graphs.nodes import Node, constant, node
from jaxrnn.graphs.program import trimmed
from jaxrnn.graphs.vocabulary import Unsupported

LARGEST = 127  # Never −128, which has no opposite.
_QUIETEST = 1e-30  # A token of zeros needs a scale too.
_DEEPEST = 2**31 // LARGEST**2


def check_finite(layer: Any) -> None:
    for path, weight in jax.tree.leaves_with_path(layer):
        _check_finite(f"`layer{jax.tree_util.keystr(path)}`", weight)


def quantised(form: Form, arrays: list[np.ndarray]) -> tuple[Form, list[np.ndarray]]:
    """Takes and returns a form, and an array for each of its weights."""
    weights = dict(zip(form.program.weights, zip(arrays, form.views, strict=True), strict=True))
    made: dict[Node, tuple[Node, ...]] = {}

    def weight(array: np.ndarray) -> Node:
        kind = ShapedArray(array.shape, array.dtype)
        one = node("input", (), kind, {"name": f"weight{len(weights)}"})
        weights[one] = array, View(array.size, 0, array.shape[1], False) if array.ndim > 1 else None
        return one

    def rewrite(one: Node, _: Node) -> Node | None:
        if one.op != "product":
            return None
        value, matrix, *bias = one.operands
        if matrix not in made:
            integers, scales = _rounded(_matrix(*weights[matrix], matrix.shape), form.target)
            # Where the instruction takes the value unsigned, the sums start without what that adds.
            start = -Format.of("int8", form.target).lift * integers.sum(0, np.int64)
            made[matrix] = tuple(map(weight, (integers, start.astype(np.int32), scales)))
        result = _product(value, *made[matrix])
        return _apply("add", result, *bias) if bias else result

    program = narrowing.narrowed(form.program.rewritten(rewrite))
    program = trimmed(program._replace(weights=tuple(weights)))._replace(frames=program.frames)
    kept = [weights[one] for one in program.weights]
    dtypes = tuple(one.dtype.name for one in program.weights), *form.dtypes[1:]
    form = form._replace(program=program, dtypes=dtypes, views=tuple(view for _, view in kept))
    return form, [array for array, _ in kept]


def _product(value: Node, integers: Node, start: Node, scales: Node) -> Node:
    sizes = flat.join([_apply("abs", piece) for piece in flat.pieces_of(value)])
    largest = _apply("max", flat.reduce("max", sizes), _number(_QUIETEST))
    inverse = _apply("div", _number(LARGEST), largest)
    scaled = flat.join([_apply("mul", piece, inverse) for piece in flat.pieces_of(value)])
    sums = flat.make("product", [scaled, integers, start], scales.size, np.int32, rounding="int8")
    return _apply("mul", _apply("mul", _apply("convert", sums), scales), largest)


def _rounded(matrix: np.ndarray, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The integers, as floats, and each column's scale with the tokens' 1/127 in it."""
    _check_finite(f"a matrix of shape {matrix.shape} that the step multiplies by", matrix)
    if len(matrix) > _DEEPEST:
        raise Unsupported(f"a sum of {len(matrix)} products of int8 could overflow 32 bits")
    bounded = matrix = matrix.astype(np.float64)
    if target.int8_pairs_saturate:  # Two that add up to 127 do so to at most 128 once rounded.
        bounded = np.concatenate([matrix, matrix[:-1:2] + matrix[1::2]])
    scales = np.abs(bounded).max(0) / LARGEST
    integers = np.rint(matrix / np.where(scales > 0, scales, 1))
    return integers.astype(np.float32), (scales / LARGEST).astype(np.float32)


def _matrix(array: np.ndarray, view: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.ascontiguousarray(array)
    strides = (4 * view.row_stride, 4)[:: -1 if view.transposed else 1]
    return np.ndarray(shape, np.float32, array, 4 * view.offset, strides)


def _apply(op: str, first: Node, *others: Node) -> Node:
    """An elementwise operation that gives floats. Others may be scalars."""
    others = tuple(flat.splat(one, first.size) if one.size == 1 else one for one in others)
    return flat.make(op, [first, *others], first.size, np.float32)


def _number(value: float) -> Node:
    return constant(value, ShapedArray((1,), np.float32))


def _check_finite(name: str, weight: Any) -> None:
    if jnp.issubdtype(jax.typeof(weight).dtype, np.inexact) and not np.isfinite(weight).all():
        raise ValueError(
            f'`weights="int8"` needs finite weights, but {name} holds NaN or infinity.'
        )
