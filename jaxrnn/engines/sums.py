"""A program's sums over all tokens, as large operations in JAX.

A running float32 sum loses a digit for every tenfold more terms. So long sums are taken in blocks,
and `jnp.sum`, which adds in a tree, joins those.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.graphs.linearity import is_outer, is_scatter
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program, Rate

BLOCK = 256
"""So many terms keep a running sum to a few millionths."""


def terms(program: Program) -> dict[Node, tuple[Node, ...]]:
    """For each sum, the nodes whose value for every token `total` needs."""
    rates = program.rates()

    def of(one: Node) -> tuple[Node, ...]:
        if one in program.inputs:
            return (one,)
        if is_outer(one, sum(rates[operand] is not Rate.CALL for operand in one.operands)):
            return one.operands
        return one.operands[1:] if is_scatter(one) else (one,)

    return {one: of(one) for one in program.sums}


def pay_apart(sums: Sequence[Node], terms: Sequence[Node], tokens: Any) -> bool:
    """Whether to take each example's sums after its loop, from the terms of its tokens.

    Few weights stay in cache, and then a kernel's own sums are faster.
    """
    summed, written = (sum(one.size for one in nodes) for nodes in (sums, terms))
    return not jax.export.is_symbolic_dim(tokens) and summed >= max(tokens * written, 2**15)


def total(one: Node, needed: tuple[Node, ...], tokens: Mapping[Node, Array]) -> Array:
    """The sum of a node. Its terms are `[time, *batch, ...]`, and zero where no step is live."""
    arrays, dtype = [tokens[term] for term in needed], jnp.promote_types(one.dtype, jnp.float32)
    axes = arrays[0].ndim - len(needed[0].shape)
    if needed == (one,):
        return arrays[0].sum(range(axes), dtype).astype(one.dtype)
    add_up = functools.partial(_outer if one.op == "dot_general" else _scattered, one, dtype)
    # The blocks' sums may take a quarter of the memory that their terms do.
    least = 4 * one.size // sum(term.size for term in needed)
    return _in_blocks(add_up, arrays, axes, least).astype(one.dtype)


def _in_blocks(add_up: Callable[..., Array], arrays: list[Array], axes: int, least: int) -> Array:
    time, *batch = arrays[0].shape[:axes]
    rows = math.prod(batch)
    # XLA's product of two sizeable matrices has blocks of its own.
    block = BLOCK if least < 16 else max(64 * BLOCK, least)
    if jax.export.is_symbolic_dim(time * rows) or time * rows <= 2 * block:
        return add_up(axes, *arrays)

    # Rows may lie on several devices, so a block has all of them, or one.
    by_row = rows > block and time >= least
    count = -(-time // (block if by_row else max(1, block // rows)))
    steps = -(-time // count)

    def cut(array: Array) -> Array:
        padded = jnp.pad(array, [(0, count * steps - time)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(count, steps, *array.shape[1:])

    function = functools.partial(add_up, 1 if by_row else axes)
    for _ in batch if by_row else ():
        function = jax.vmap(function, 1)
    return jax.vmap(function)(*map(cut, arrays)).sum(range(axes if by_row else 1))


def _outer(dot: Node, dtype: jnp.dtype, axes: int, left: Array, right: Array) -> Array:
    summed, heads = (
        [[axes + axis for axis in side] for side in pair]
        for pair in dot.params["dimension_numbers"]
    )
    numbers = [[*range(axes), *side] for side in summed], heads
    return lax.dot_general(left, right, numbers, dot.params["precision"], dtype)  # pyright: ignore[reportArgumentType]


def _scattered(one: Node, dtype: jnp.dtype, axes: int, indices: Array, updates: Array) -> Array:
    numbers = one.params["dimension_numbers"]
    numbers = numbers._replace(
        update_window_dims=tuple(axes + a for a in numbers.update_window_dims)
    )
    zeros = jnp.zeros_like(updates, dtype, shape=one.shape)
    return lax.scatter_add(zeros, indices, updates.astype(dtype), numbers, mode=one.params["mode"])
