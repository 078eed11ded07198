"""Makes a `FunctionCell` of a Flax cell, whose step was written for a whole batch."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxrnn.cells import FunctionCell
from jaxrnn.graphs.evaluation import call, evaluate
from jaxrnn.graphs.nodes import Graph, Node
from jaxrnn.graphs.rules import inlined
from jaxrnn.graphs.tracing import trace
from jaxrnn.modules.batched import State, Step, Traces, with_own_gradients
from jaxrnn.modules.independence import NotByRow
from jaxrnn.modules.lowering import compute_row


class ByRow(NamedTuple):
    """A cell for one row.

    Attributes:
        cell: Its frame is a pair, of the inputs and the `noise`.
        noise: The random bits that the Flax cell draws, laid out like the inputs.
        counts: The state's counts after all steps.
    """

    cell: FunctionCell
    noise: list[Array]
    counts: Any


def by_row(step: Step, state: State, carry: Any, inputs: Array, rank: int, time_axis: int) -> ByRow:
    """Raises `NotByRow`, unless the result gives what a loop over `step` does.

    Args:
        step: The Flax cell.
        state: With keys for all steps.
        carry: For the whole batch.
        inputs: The sequences. Only their type is read.
        rank: How many batch axes they have.
        time_axis: 0 or `rank`.
    """
    frame, first = frame_of(inputs, time_axis), state.for_one_step()
    batch = frame.shape[:rank]
    if any(part.shape[:rank] != batch for part in jax.tree.leaves(carry)):
        raise NotByRow("a part of its carry does not begin with the batch axes")
    row = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape[rank:], a.dtype), (carry, frame))

    def traces(batch: tuple[int, ...]) -> Traces:
        types = jax.tree.map(lambda a: ShapeDtypeStruct((*batch, *a.shape), a.dtype), row)
        return Traces.of(step, first, *types)

    def resized(other: tuple[int, ...]) -> Traces:
        try:
            return whole if other == batch else traces(other)
        except Exception as error:
            raise NotByRow(f"it fails on a batch of the shape {other}: {error}") from error

    whole, axes = traces(batch), []
    whole.check_state()
    for index, size in enumerate(batch):
        found = [None] * len(whole.draws)
        if size != 1:
            larger = size + (2 if size == 0 else 1)  # JAX traces an axis of size 1 in other ways.
            other = resized((*batch[:index], larger, *batch[index + 1 :]))
            found = whole.row_axes(other, (size, larger))
            if any(axis != index for axis in found[len(whole.draws) :]):
                raise NotByRow("a part of its output does not begin with the batch axes")
        axes.append(found)
    single = resized((1,) * rank)
    _check_single(whole, single, rank)

    counts, bits = whole.draw(state, inputs.shape[time_axis])
    noise = [_per_row(array, batch, [a[i] for a in axes]) for i, array in enumerate(bits)]
    noise = [jnp.moveaxis(array, 0, time_axis) for array in noise]
    drawn = [ShapeDtypeStruct(one.shape, one.dtype) for one in single.draws]
    frame_type = row[1], drawn
    if _on_a_mesh((state, carry, inputs, whole.traced.closure)):
        # There `scan` changes the types of the arrays, so the cell must be traced inside it.
        step_fn, params = functools.partial(_traced_again, step, rank), first
    else:
        traced = trace(functools.partial(_one_row, single, rank), first, row[0], frame_type)
        meaning = inlined(with_own_gradients(traced.graph, traced.graph.inputs))
        step_fn = _Graph(traced.graph, jax.tree.structure(traced.results), meaning)
        params = traced.closure, first
    types, structure = jax.tree.flatten(row[0])
    cell = FunctionCell(step_fn, _Zeros(tuple(types), structure), params, frame_type)
    return ByRow(cell, noise, counts)


def frame_of(inputs: Array, time_axis: int) -> ShapeDtypeStruct:
    """The type of one step of all rows."""
    return ShapeDtypeStruct(inputs.shape[:time_axis] + inputs.shape[time_axis + 1 :], inputs.dtype)


def _check_single(whole: Traces, single: Traces, rank: int) -> None:
    """A batch of one row can go another way, as through `squeeze`."""
    ones = (1,) * rank
    expected = [((*ones, *one.shape[rank:]), one.dtype) for one in whole.results]
    if [(one.shape, one.dtype) for one in single.results] != expected:
        raise NotByRow("for a batch of one row, it does not return one row")
    if len(single.draws) != len(whole.draws):
        raise NotByRow("what it draws depends on the size of the batch")


def _per_row(bits: Array, batch: tuple[int, ...], axes: list[int | None]) -> Array:
    """`[time, ...]` becomes `[time, *batch, ...]`, given where each batch axis is, if anywhere."""
    for index, (size, axis) in enumerate(zip(batch, axes, strict=True), start=1):
        if axis is None:
            bits = jnp.repeat(jnp.expand_dims(bits, index), size, index)
        else:
            shape, at = bits.shape, index + axis
            bits = bits.reshape(*shape[:at], size, shape[at] // size, *shape[at + 1 :])
            bits = jnp.moveaxis(bits, at, index)
    return bits


def _on_a_mesh(arrays: Any) -> bool:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return any(
        m.explicit_axes or m.manual_axes for m in [jax.sharding.get_abstract_mesh(), *meshes]
    )


def _traced_again(step: Step, rank: int, state: State, carry: Any, frame: Any) -> Any:
    single = Traces.of(step, state, *_as_batch((carry, frame[0]), rank))
    return _one_row(single, rank, state, carry, frame)


def _one_row(single: Traces, rank: int, state: State, carry: Any, frame: Any) -> Any:
    """Runs a row as a batch of one, with its random bits taken from the frame."""
    (x, noise), traced = frame, single.traced
    arrays = [*traced.closure, *jax.tree.leaves((state, _as_batch((carry, x), rank)))]
    known = dict(zip((*traced.graph.inputs, *single.draws), arrays + noise, strict=True))
    results = evaluate(single.results, known, compute_row)
    rows = [result.reshape(result.shape[rank:]) for result in results]
    return jax.tree.structure(single.made[1:]).unflatten(rows)


def _as_batch(row: Any, rank: int) -> Any:
    return jax.tree.map(lambda array: array.reshape((1,) * rank + array.shape), row)


# `scan` is compiled once for each step function. These are equal if they compute the same, so eager
# calls compile once, and they hold nothing of the module or of the trace that they came from.


@dataclasses.dataclass(frozen=True)
class _Graph:
    graph: Graph = dataclasses.field(compare=False)  # Each trace of `relu` gives a new node.
    results: Any
    meaning: tuple[Node, ...]

    def __call__(self, *args: Any) -> Any:
        return self.results.unflatten(call(self.graph, *jax.tree.leaves(args)))


@dataclasses.dataclass(frozen=True)
class _Zeros:
    types: tuple[ShapeDtypeStruct, ...]
    structure: Any

    def __call__(self, params: Any) -> Any:
        return self.structure.unflatten(jnp.zeros(row.shape, row.dtype) for row in self.types)
