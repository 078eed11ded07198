"""Calls in Flax's manner. A module holds the defaults, and these functions do the rest."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrnn import arguments, checks, ragged
from jaxrnn.cells import Carry, Cell, FunctionCell
from jaxrnn.engines import Implementation, sharding
from jaxrnn.graphs.evaluation import vary_over
from jaxrnn.layers import Layer, first_cell, noise_sources
from jaxrnn.plain import plain, restored
from jaxrnn.sequence import batch_of, initialize_carry, scan, step


class Module(Protocol):
    @property
    def dtype(self) -> DTypeLike | None: ...
    @property
    def deterministic(self) -> bool: ...
    @property
    def implementation(self) -> Implementation: ...


def run_sequence(
    module: Module, layer: Layer, next_key: Callable[[], Array], inputs: Any, **given: Any
) -> Any:
    """`scan`, called like Flax's `RNN`. `None` stands for the module's own default."""
    given |= switches(module, given)
    return_carry, keep_order = given.pop("return_carry"), given.pop("keep_order")
    axes = arguments.sequence_axes(given["time_major"])
    inputs, frames = _as_inputs(module, layer, inputs, axes)
    carry, *steps = scan(layer, inputs, **_options(module, layer, next_key, given))
    if given["reverse"] and not keep_order:
        lengths = given["seq_lengths"]
        rank = len(frames) - 1 if frames else len(batch_of(layer, given["initial_carry"], lengths))
        steps = turned(steps, lengths, 0 if given["time_major"] else rank)
    return (carry, *steps) if return_carry or given["return_carries"] else steps[0]


def run_step(
    module: Module,
    layer: Layer,
    next_key: Callable[[], Array],
    carry: Any,
    frame: Any,
    **given: Any,
) -> tuple[Carry, Any]:
    """`step`, with the carry returned in the type that it came in, as Flax's `RNN` needs."""
    frame, _ = _as_inputs(module, layer, frame, ("*batch", "features"))
    stepped, output = step(layer, carry, frame, **_options(module, layer, next_key, given))
    return stepped if carry is None else jax.tree.map(_as_given, stepped, carry), output


def num_feature_axes(layer: Layer) -> int:
    """The axes of one row's frame. Of several arrays, the one with the most axes counts."""
    if isinstance(cell := first_cell(layer), FunctionCell):
        return max((array.ndim for array in jax.tree.leaves(cell.frame)), default=0)
    return 1


def batch_in(input_shape: Any, feature_axes: int) -> tuple[Any, ...]:
    """Checks the `input_shape` of Flax's `initialize_carry`, and returns its batch axes."""
    if not isinstance(input_shape, tuple | list) or len(input_shape) < feature_axes:
        raise TypeError(
            "`input_shape` must be the shape of a frame, (*batch, features), got "
            f"{checks.show(input_shape)}. NNX takes it first, and Linen after the key."
        )
    sizes = tuple(
        size if jax.export.is_symbolic_dim(size) else checks.int_at_least(0, "input_shape", size)
        for size in input_shape
    )
    return sizes[: len(sizes) - feature_axes]


def initial_carry(
    module: Module,
    layer: Layer,
    batch: tuple[int, ...],
    carry_init: Callable[..., Array] | None,
    next_key: Callable[[], Array],
) -> Carry:
    """Flax's `initialize_carry`. A `Cell`'s weights need only have shapes and dtypes."""

    def part(row: int | jax.ShapeDtypeStruct, start: Array) -> Array:
        if isinstance(row, int):
            start = start.astype(jnp.promote_types(module.dtype or _cell_dtype(layer), jnp.float32))
        if carry_init is None or not jnp.issubdtype(start.dtype, jnp.inexact):
            array = lax.broadcast(start, batch)
        else:
            shape = (*batch, *start.shape)
            array = checks.draw("carry_init", carry_init, next_key(), shape, start.dtype)
        return vary_over(jax.sharding.get_abstract_mesh().manual_axes, array)

    layer = arguments.as_layer(layer)
    return jax.tree.map(part, layer.carry_features, initialize_carry(layer))


def switches(module: Any, given: dict[str, Any]) -> dict[str, bool]:
    """The options of Flax's `RNN` for which a call may override the module."""
    names = "return_carry", "time_major", "reverse", "keep_order"
    return {name: _switch(module, name, given[name]) for name in names}


def turned(sequences: Any, seq_lengths: Any, time_axis: int) -> Any:
    """A pytree of sequences, with the steps inside each row's length in reverse order."""
    if seq_lengths is None:
        return jax.tree.map(lambda array: lax.rev(array, [time_axis]), sequences)
    lengths = checks.as_integers("seq_lengths", seq_lengths)

    def turn(array: Array) -> Array:
        rows = jnp.moveaxis(array, time_axis, lengths.ndim)
        flat = rows.reshape(math.prod(lengths.shape), *rows.shape[lengths.ndim :])
        flat = ragged.reverse_padded(flat, lengths.ravel())
        return jnp.moveaxis(flat.reshape(rows.shape), lengths.ndim, time_axis)

    return restored(jax.tree.map(turn, plain(sequences)))


def _switch(module: Module, name: str, given: Any) -> bool:
    return checks.boolean(name, getattr(module, name) if given is None else given)


def _options(
    module: Module, layer: Layer, next_key: Callable[[], Array], given: dict[str, Any]
) -> dict[str, Any]:
    deterministic = _switch(module, "deterministic", given["deterministic"])
    key = next_key() if not deterministic and noise_sources(layer) else None
    return given | {
        "key": key,
        "deterministic": deterministic,
        "implementation": module.implementation,
    }


def _cell_dtype(layer: Layer) -> Any:
    """The widest dtype among the weights of the `Cell`s. A step function's are its own affair."""
    nodes = jax.tree.leaves(layer, lambda node: isinstance(node, FunctionCell))
    return jnp.result_type(*(node.dtype for node in nodes if not isinstance(node, FunctionCell)))


def _as_inputs(
    module: Module, layer: Layer, value: Any, axes: tuple[str, ...]
) -> tuple[Any, arguments.Shape | None]:
    """As `arguments.as_inputs`, with the floats cast to the module's dtype."""
    inputs, frames = arguments.as_inputs("inputs", value, layer, axes)
    if (dtype := module.dtype) is not None:
        checks.check_floating_dtype("dtype", dtype)
    elif isinstance(first_cell(layer), Cell):
        dtype = jnp.promote_types(inputs.dtype, _cell_dtype(layer))
    else:
        return inputs, frames
    return jax.tree.map(lambda a: a.astype(dtype) if _is_floating(a) else a, inputs), frames


def _as_given(new: Array, given: Any) -> Array:
    if not (_is_floating(given) and _is_floating(new)):
        return new
    return sharding.shard_like(given, new.astype(jax.dtypes.canonicalize_dtype(given.dtype)))


def _is_floating(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
