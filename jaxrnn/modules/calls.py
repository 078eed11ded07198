"""Calls in Flax's manner. A module holds the defaults, and these functions do the rest."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrnn import arguments, checks, ragged
from jaxrnn.cells import Carry
from jaxrnn.engines import Implementation, sharding
from jaxrnn.graphs.evaluation import vary_over
from jaxrnn.layers import Layer, noise_sources
from jaxrnn.sequence import scan, step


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
    for name in ("return_carry", "time_major", "reverse", "keep_order"):
        given[name] = _switch(module, name, given[name])
    return_carry, keep_order = given.pop("return_carry"), given.pop("keep_order")
    inputs = _as_inputs(module, layer, inputs, arguments.sequence_axes(given["time_major"]))
    carry, outputs = scan(layer, inputs, **_options(module, layer, next_key, given))
    if given["reverse"] and not keep_order:
        outputs = _in_reading_order(outputs, given["seq_lengths"], given["time_major"])
    return (carry, outputs) if return_carry else outputs


def run_step(
    module: Module,
    layer: Layer,
    next_key: Callable[[], Array],
    carry: Any,
    frame: Any,
    **given: Any,
) -> tuple[Carry, Array]:
    """`step`, with the carry returned in the type that it came in, as Flax's `RNN` needs."""
    frame = _as_inputs(module, layer, frame, ("*batch", "features"))
    stepped, output = step(layer, carry, frame, **_options(module, layer, next_key, given))
    return stepped if carry is None else jax.tree.map(_as_given, stepped, carry), output


def as_input_shape(value: Any) -> tuple[Any, ...]:
    """Checks the `input_shape` of Flax's `initialize_carry`."""
    if not isinstance(value, tuple | list) or not value:
        raise TypeError(
            "`input_shape` must be the shape of a frame, (*batch, features), got "
            f"{checks.show(value)}. NNX takes it first, and Linen after the key."
        )
    return tuple(
        size if jax.export.is_symbolic_dim(size) else checks.int_at_least(0, "input_shape", size)
        for size in value
    )


def initial_carry(
    module: Module,
    layer: Layer,
    input_shape: tuple[int, ...],
    carry_init: Callable[..., Array] | None,
    next_key: Callable[[], Array],
) -> Carry:
    """Flax's `initialize_carry`. The layer's weights need only have shapes and dtypes."""
    dtype = jnp.promote_types(module.dtype or _param_dtype(layer), jnp.float32)

    def part(width: int) -> Array:
        shape = (*input_shape[:-1], width)
        if carry_init is None:
            array = jnp.zeros(shape, dtype)
        else:
            array = checks.draw("carry_init", carry_init, next_key(), shape, dtype)
        return vary_over(jax.sharding.get_abstract_mesh().manual_axes, array)

    return jax.tree.map(part, layer.carry_features)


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


def _param_dtype(layer: Layer) -> Any:
    return jnp.result_type(*(weight.dtype for weight in jax.tree.leaves(layer)))


def _as_inputs(module: Module, layer: Layer, value: Any, axes: tuple[str, ...]) -> Array:
    """Checks the inputs, and casts them to the module's dtype."""
    inputs, _ = arguments.as_inputs("inputs", value, layer, axes)
    if module.dtype is None:
        return inputs.astype(jnp.promote_types(inputs.dtype, _param_dtype(layer)))
    checks.check_floating_dtype("dtype", module.dtype)
    return inputs.astype(module.dtype)


def _as_given(new: Array, given: Any) -> Array:
    if not (hasattr(given, "dtype") and jnp.issubdtype(given.dtype, jnp.floating)):
        return new
    return sharding.shard_like(given, new.astype(jax.dtypes.canonicalize_dtype(given.dtype)))


def _in_reading_order(outputs: Array, seq_lengths: Any, time_major: bool) -> Array:
    time_axis = 0 if time_major else outputs.ndim - 2
    if seq_lengths is None:
        return lax.rev(outputs, [time_axis])
    rows = jnp.moveaxis(outputs, time_axis, -2)
    flat = rows.reshape(math.prod(rows.shape[:-2]), *rows.shape[-2:])
    turned = ragged.reverse_padded(flat, checks.as_integers("seq_lengths", seq_lengths).ravel())
    return jnp.moveaxis(turned.reshape(rows.shape), -2, time_axis)
