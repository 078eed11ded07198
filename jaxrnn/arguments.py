"""Turns what callers pass to `scan` and `step` into clean arrays, or says what is wrong."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import checks
from jaxrnn.cells import Carry
from jaxrnn.layers import Layer, noise_sources

Shape = tuple[int, ...]

_PAD = "Pad sequences to one length with `jaxrnn.ragged.pad`, and pass their `seq_lengths`."
_TORCH_STATE = (
    "PyTorch's state is `(h, c)`, each with a first axis for layers and directions. Here each cell "
    "has its own carry, and an LSTM's is `(c, h)`: pass `(c[0], h[0])` to one, or "
    "`tuple(zip(c, h))` to a `Stack`."
)


def sequence_axes(time_major: bool) -> tuple[str, ...]:
    if checks.boolean("time_major", time_major):
        return "time", "*batch", "features"
    return "*batch", "time", "features"


def as_inputs(name: str, value: Any, layer: Layer, axes: tuple[str, ...]) -> Array:
    """Checks floating inputs whose axes are named `axes`, "*batch" among them."""
    inputs = checks.as_array(name, value, _PAD)
    layout = f"[{', '.join(axes)}]"
    if not jnp.issubdtype(inputs.dtype, jnp.floating):
        fix = "Embed token ids first, and convert measurements with `.astype(float)`."
        if isinstance(value, int | tuple) and inputs.ndim <= 1:
            fix = f"Pass an array {layout}, not a size or a shape."
        raise TypeError(f"`{name}` must be floating, got {inputs.dtype}. {fix}")
    if inputs.ndim < len(axes) - 1:
        raise ValueError(
            f"`{name}` must be {layout}, got shape {inputs.shape}. Give a series of scalars a "
            f"feature axis with `{name}[..., None]`; run a single frame with `step`."
        )
    if inputs.shape[-1] != layer.in_features:
        fix = f"Put the features last, or make the layer with `in_features={inputs.shape[-1]}`."
        stepping = name == "inputs" and "time" not in axes
        if stepping and inputs.shape[-1] in jax.tree.leaves(layer.carry_features):
            fix = "This looks like a carry: that comes first, and the inputs second."
        raise ValueError(
            f"`{name}` must be {layout} with the layer's {layer.in_features} features, got shape "
            f"{inputs.shape}. {fix}"
        )
    return inputs


def as_lengths(value: Any, batch: Shape, steps: int) -> Any:
    """Checks `seq_lengths`, and returns them as int32."""
    if value is None:
        return None
    lengths = checks.as_integers("seq_lengths", value, "Pass a mask as `mask`.")
    if lengths.shape != batch:
        raise ValueError(
            f"`seq_lengths` must have the batch shape of `inputs`, {batch}, got {lengths.shape}. "
            "Give one length per row, and check `time_major`."
        )
    if isinstance(steps, int) and (stray := checks.first_outside(lengths, 0, steps)) is not None:
        raise ValueError(
            f"`seq_lengths` must lie between 0 and the {steps} time steps of `inputs`, got "
            f"{stray}. Check the padding, and `time_major`."
        )
    return checks.as_int32(lengths)


def as_flags(name: str, value: Any, inputs: Array) -> Array | None:
    """Checks a `mask` or a `reset`."""
    if value is None:
        return None
    flags, expected = checks.as_array(name, value, _PAD), inputs.shape[:-1]
    if flags.size and flags.dtype != bool:
        lengths = name == "mask" and 0 < flags.ndim < len(expected)
        fix = "Pass lengths as `seq_lengths`." if lengths else f"Pass `{name} != 0`."
        raise TypeError(f"`{name}` must be boolean, got {flags.dtype}. {fix}")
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
    try:
        return _as_carry(name, value, features, batch)
    except ValueError as error:
        pair = isinstance(value, tuple | list) and len(value) == 2
        if pair and all(getattr(part, "ndim", None) == len(batch) + 2 for part in value):
            raise ValueError(f"{error} {_TORCH_STATE}") from None
        raise


def _as_carry(name: str, value: Any, features: Any, batch: Shape) -> Carry:
    if isinstance(features, tuple):
        fields = getattr(features, "_fields", None)
        named = getattr(value, "_fields", fields)
        if not isinstance(value, tuple | list) or len(value) != len(features) or named != fields:
            expected = f"({', '.join(fields)})" if fields else f"of {len(features)} carries"
            raise ValueError(
                f"`{name}` must be a tuple {expected}, got {checks.describe(value)}. "
                "`initialize_carry(layer, frame)` shows the structure."
            )
        parts = [
            _as_carry(f"{name}[{index}]", part, features[index], batch)
            for index, part in enumerate(value)
        ]
        return features._make(parts) if fields else tuple(parts)  # pyright: ignore[reportAttributeAccessIssue]

    expected = (*batch, features)
    try:
        carry = checks.as_array(name, value)
    except ValueError:
        carry = None
    if carry is None or carry.shape != expected:
        raise ValueError(
            f"`{name}` must be an array of shape [*batch, hidden] = {expected}, got "
            f"{checks.describe(value)}. It has no axis for layers or directions, and is never "
            "broadcast."
        )
    if jnp.iscomplexobj(carry):
        raise TypeError(f"`{name}` must be real, got {carry.dtype}.")
    return carry


def as_key(key: Any, layer: Layer, deterministic: bool) -> Array | None:
    """The key to draw noise from, or `None` for a call without noise."""
    if key is not None:
        checks.check_key(key)
    if checks.boolean("deterministic", deterministic) or not (sources := noise_sources(layer)):
        return None
    if key is None:
        raise ValueError(
            f"The layer holds {sources[0]}, so it needs a `key` for training, or "
            "`deterministic=True` for evaluation."
        )
    return key


def like_given(carry: Carry, given: Any) -> Carry:
    """Puts `carry` in the containers that the caller used, as `lax.scan` needs of a loop's body."""
    if not (isinstance(carry, tuple) and isinstance(given, tuple | list)):
        return carry
    parts = map(like_given, carry, given)
    return getattr(given, "_make", type(given))(parts)
