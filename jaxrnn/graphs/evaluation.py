"""Computes the nodes of a graph in JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.interpreters import ad

from jaxrnn.graphs.nodes import Graph, Node, ordered

Compute = Callable[[Node, list[Any]], Any]
"""Does a node's operation on arrays. If that has several results, it returns them all."""


def compute(one: Node, operands: list[Any]) -> Any:
    if one.op == "array":
        return one.params["held"].array
    if one.op == "constant":
        filled = lax.broadcast(one.value, one.shape) if one.shape else one.value
        return vary_over(one.type.manual_axis_type.varying, filled)
    with source_info_util.user_context(one.source and one.source.traceback):
        return one.primitive.bind(*operands, **one.primitive.get_bind_params(dict(one.params)))


def evaluate(
    results: Sequence[Node], known: Mapping[Node, Any], compute: Compute = compute
) -> list[Array]:
    """The arrays of `results`, given those of enough other nodes."""
    arrays, calls = dict(known), {}
    for one in ordered(results, known):
        if one in arrays:
            continue
        operands = [arrays[operand] for operand in one.operands]
        if one.index is None:
            arrays[one] = compute(one, operands)
        else:
            if one.call not in calls:
                calls[one.call] = compute(one, operands)
            arrays[one] = calls[one.call][one.index]
    return [arrays[result] for result in results]


def call(graph: Graph, *arrays: Any) -> list[Array]:
    return evaluate(graph.outputs, dict(zip(graph.inputs, arrays, strict=True)))


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` as the rule of a primitive, some of whose tangents are an `ad.Zero`."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moved(moved: dict[int, Any]) -> Any:
        return function(*(dict(enumerate(primals)) | moved).values())

    return jax.jvp(of_moved, ({i: primals[i] for i in moving},), (moving,))


def vary_over(axes: Any, array: Any) -> Array:
    """Under `shard_map`, lets an array vary over these axes too. The transpose is a `psum`."""
    missing = tuple(sorted(set(axes) - jax.typeof(array).manual_axis_type.varying)) if axes else ()
    return lax.pcast(array, missing, to="varying") if missing else array
