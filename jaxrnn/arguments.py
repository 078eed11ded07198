"""Turns what callers pass to `scan` and `step` into clean arrays, or says what is wrong."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxrnn.cells import Carry
from jaxrnn.checks import check_key
from jaxrnn.layers import Layer

Shape = tuple[int, ...]


def as_inputs(name: str, value: Any, layer: Layer, axes: tuple[str, ...]) -> Array:
    """Checks floating inputs whose axes are named `axes`, "*batch" among them."""
    inputs = _as_array(name, value)
    layout = f"[{', '.join(axes)}]"
    if not jnp.issubdtype(inputs.dtype, jnp.floating):
        raise TypeError(
            f"`{name}` must be floating, got {inputs.dtype}. Embed token ids first, and convert "
            "measurements with `.astype(float)`."
        )
    if inputs.ndim < len(axes) - 1:
        raise ValueError(
            f"`{name}` must be {layout}, got shape {inputs.shape}. Give a series of scalars a "
            f"feature axis with `{name}[..., None]`; run a single frame with `step`."
        )
    if inputs.shape[-1] != layer.in_features:
        raise ValueError(
            f"`{name}` must be {layout} with the layer's {layer.in_features} features, got shape "
            f"{inputs.shape}. Put the features last, or make the layer with "
            f"`in_features={inputs.shape[-1]}`."
        )
    return inputs


def as_lengths(value: Any, batch: Shape, steps: int) -> Array | None:
    """Checks `seq_lengths`, and returns them as int32."""
    if value is None:
        return None
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))
    # Readable lengths stay in NumPy for now: JAX would wrap a 64-bit value around to 32 bits.
    lengths = (
        value if isinstance(value, Array) else jnp.asarray(value) if traced else np.asarray(value)
    )
    if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
        fix = "Pass a mask as `mask`." if lengths.dtype == bool else "Use `.astype(int)`."
        raise TypeError(f"`seq_lengths` must be integers, got {lengths.dtype}. {fix}")
    if lengths.shape != batch:
        raise ValueError(
            f"`seq_lengths` must have the batch shape of `inputs`, {batch}, got {lengths.shape}. "
            "Give one length per row, and check `time_major`."
        )

    if traced or not isinstance(steps, int) or not getattr(lengths, "is_fully_addressable", True):
        most = min(jnp.iinfo(jnp.result_type(lengths)).max, jnp.iinfo(jnp.int32).max)
        return jnp.clip(lengths, 0, most).astype(jnp.int32)
    values = np.asarray(lengths)
    if (stray := values[(values < 0) | (values > steps)]).size:
        raise ValueError(
            f"`seq_lengths` must lie between 0 and the {steps} time steps of `inputs`, got "
            f"{stray[0]}. Check the padding, and `time_major`."
        )
    return jnp.asarray(lengths, jnp.int32)


def as_flags(name: str, value: Any, inputs: Array) -> Array | None:
    """Checks a `mask` or a `reset`."""
    if value is None:
        return None
    flags, expected = _as_array(name, value), inputs.shape[:-1]
    if flags.size and flags.dtype != bool:
        raise TypeError(f"`{name}` must be boolean, got {flags.dtype}. Pass `{name} != 0`.")
    if flags.shape != expected:
        transposed = flags.shape == expected[::-1]
        fix = f"Pass `{name}.T`, or check `time_major`." if transposed else "It is never broadcast."
        raise ValueError(
            f"`{name}` must have the shape of `inputs` without its last axis, {expected}, got "
            f"{flags.shape}. {fix}"
        )
    return flags.astype(bool)


def as_carry(name: str, value: Any, features: Any, batch: Shape) -> Carry:
    """Checks a carry against a layer's `carry_features`, and returns it in that structure."""
    if isinstance(features, tuple):
        fields = getattr(features, "_fields", None)
        named = getattr(value, "_fields", fields)
        if not isinstance(value, tuple | list) or len(value) != len(features) or named != fields:
            expected = f"({', '.join(fields)})" if fields else f"of {len(features)} carries"
            raise ValueError(
                f"`{name}` must be a tuple {expected}, got {_describe(value)}. "
                "`initialize_carry(layer, frame)` shows the structure."
            )
        parts = [
            as_carry(f"{name}[{index}]", part, features[index], batch)
            for index, part in enumerate(value)
        ]
        return features._make(parts) if fields else tuple(parts)  # pyright: ignore[reportAttributeAccessIssue]

    expected = (*batch, features)
    try:
        carry = _as_array(name, value)
    except ValueError:
        carry = None
    if carry is None or carry.shape != expected:
        raise ValueError(
            f"`{name}` must be an array of shape [*batch, hidden] = {expected}, got "
            f"{_describe(value)}. It has no axis for layers or directions, and is never broadcast."
        )
    if jnp.iscomplexobj(carry):
        raise TypeError(f"`{name}` must be real, got {carry.dtype}.")
    return carry


def as_key(key: Any) -> Array | None:
    """Checks an optional random key."""
    if key is not None:
        check_key(key)
    return key


def like_given(carry: Carry, given: Any) -> Carry:
    """Puts `carry` in the containers that the caller used, as `lax.scan` needs of a loop's body."""
    if not (isinstance(carry, tuple) and isinstance(given, tuple | list)):
        return carry
    parts = map(like_given, carry, given)
    return getattr(given, "_make", type(given))(parts)


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a rectangular array of numbers, got {_describe(value)}. Pad "
            "sequences to one length, and pass their lengths as `seq_lengths`."
        ) from error


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None)
        contents = f"({', '.join(fields)})" if fields else f" of {len(value)}"
        return f"a {type(value).__name__}{contents}"
    return "None" if value is None else f"a {type(value).__name__}"
