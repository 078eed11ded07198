"""Turns what callers pass to `scan` and `step` into clean arrays, or says what is wrong."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import checks
from jaxrnn.cells import Carry, Cell, FunctionCell
from jaxrnn.layers import Layer, check_layer, first_cell, has_function, noise_sources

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


def as_layer(layer: Layer) -> Layer:
    """Checks a layer, and returns one whose leaves can all be traced."""
    check_layer("layer", layer)
    if not has_function(layer):
        return layer
    return jax.tree.map(_traceable, layer, is_leaf=lambda node: isinstance(node, FunctionCell))


def _traceable(node: Any) -> Any:
    return node.traceable() if isinstance(node, FunctionCell) else node


def as_inputs(
    name: str, value: Any, layer: Layer, axes: tuple[str, ...]
) -> tuple[Any, Shape | None]:
    """Checks inputs whose axes are named `axes`, "*batch" among them and "features" last.

    Returns them and their shape without the features, or `None` if they have no array.
    """
    cell = first_cell(layer)
    if isinstance(cell, Cell):
        inputs = _as_vectors(name, value, layer, axes)
        return inputs, inputs.shape[:-1]

    shapes: dict[Shape, str] = {}

    def convert(name: str, value: Any, frame: jax.ShapeDtypeStruct) -> Array:
        array = _of_kind(name, _as_one_array(name, value), frame.dtype, "the cell's `frame`")
        leading = array.ndim - frame.ndim
        if leading < len(axes) - 2 or array.shape[leading:] != frame.shape:
            layout = ", ".join([*axes[:-1], *map(str, frame.shape)])
            raise ValueError(
                f"`{name}` must be [{layout}], to match the cell's `frame`, got shape "
                f"{array.shape}. A `frame` is one step of one row, with no batch or time axis."
            )
        shapes.setdefault(array.shape[:leading], name)
        return array

    inputs = checks.map_like(name, value, cell.frame, convert, "Follow the cell's `frame`.")
    return inputs, agreed(shapes, ", ".join(axes[:-1]))


def agreed(shapes: dict[Shape, str], axes: str) -> Shape | None:
    """The one shape that some named arrays have along these axes, or `None` if there are none."""
    if len(shapes) > 1:
        (one, first), (other, second), *_ = shapes.items()
        raise ValueError(
            f"`{first}` and `{second}` must agree on their axes [{axes}], got {one} and {other}. "
            "They are never broadcast."
        )
    return next(iter(shapes), None)


def handed_on(name: str, inputs: Any, cell: Cell | FunctionCell, frames: Shape) -> Any:
    """Checks what a cell inside a layer is given."""
    try:
        inputs, found = as_inputs("inputs", inputs, cell, ("*batch", "features"))
        if found not in (None, frames):
            raise ValueError(f"Less a frame's axes, their shape is {found}, and not {frames}.")
    except (TypeError, ValueError) as error:
        raise type(error)(f"`{name}` cannot take what it is handed. {error}") from None
    return inputs


def _as_one_array(name: str, value: Any) -> Array:
    if isinstance(value, tuple) and any(getattr(part, "ndim", 0) for part in value):
        raise TypeError(
            f"`{name}` must be one array, got {checks.describe(value)} arrays. For several inputs, "
            "join their features or write a `FunctionCell`; for a batch, stack them."
        )
    return checks.as_leaf(name, value, _PAD)


def check_kind(name: str, array: checks.Numbers, dtype: Any, example: str) -> None:
    """Raises unless an array holds the example's kind of number, and its integers fit."""
    kind = checks.kind_of(dtype)
    if array.size and checks.kind_of(array.dtype) != kind:
        raise TypeError(f"`{name}` must be {kind}, as in {example}, got {array.dtype}.")
    if kind == "integer" and array.dtype != dtype:
        limits = jnp.iinfo(dtype)
        if (stray := checks.first_outside(array, limits.min, limits.max)) is not None:
            raise ValueError(
                f"`{name}` holds {stray}, which does not fit the {dtype} of {example}."
            )


def _of_kind(name: str, array: Array, dtype: Any, example: str) -> Array:
    """Integers of any type become those of the example. Floats stay as wide as they are."""
    check_kind(name, array, dtype, example)
    kind = checks.kind_of(dtype)
    exact = kind == "integer" or checks.kind_of(array.dtype) != kind
    return array.astype(dtype) if exact and array.dtype != dtype else array


def _as_vectors(name: str, value: Any, layer: Layer, axes: tuple[str, ...]) -> Array:
    inputs = checks.as_array(
        name, _as_one_array(name, value) if isinstance(value, tuple) else value, _PAD
    )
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
        if (
            stepping
            and not has_function(layer)
            and inputs.shape[-1] in jax.tree.leaves(layer.carry_features)
        ):
            fix = "This looks like a carry: that comes first, and the inputs second."
        raise ValueError(
            f"`{name}` must be {layout} with the layer's {layer.in_features} features, got shape "
            f"{inputs.shape}. {fix}"
        )
    return inputs


def as_length(length: Any) -> Any:
    if length is None:
        raise ValueError("A cell without inputs needs `length`, the number of steps to run.")
    return (
        length if jax.export.is_symbolic_dim(length) else checks.int_at_least(0, "length", length)
    )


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


def as_flags(name: str, value: Any, expected: Shape) -> Array | None:
    """Checks a `mask` or a `reset`."""
    if value is None:
        return None
    flags = checks.as_array(name, value, _PAD)
    if flags.size and flags.dtype != bool:
        lengths = name == "mask" and 0 < flags.ndim < len(expected)
        fix = "Pass lengths as `seq_lengths`." if lengths else f"Pass `{name} != 0`."
        raise TypeError(f"`{name}` must be boolean, got {flags.dtype}. {fix}")
    if flags.shape != expected:
        transposed = flags.shape == expected[::-1]
        fix = f"Pass `{name}.T`, or check `time_major`." if transposed else "It is never broadcast."
        raise ValueError(
            f"`{name}` must have the shape of `inputs` without their features, {expected}, got "
            f"{flags.shape}. {fix}"
        )
    return flags.astype(bool)


def as_carry(name: str, value: Any, layer: Layer, *batches: Shape) -> Carry | None:
    """Checks a carry, each of whose arrays has one of these batch shapes."""
    if value is None:
        return None

    def convert(name: str, value: Any, row: int | jax.ShapeDtypeStruct) -> Array:
        shapes = [(*batch, *((row,) if isinstance(row, int) else row.shape)) for batch in batches]
        try:
            carry = checks.as_leaf(name, value)
        except ValueError:
            carry = None
        if carry is None or carry.shape not in shapes:
            layout = "[*batch, hidden] = " if isinstance(row, int) and len(shapes) == 1 else ""
            raise ValueError(
                f"`{name}` must be an array of shape {layout}{' or '.join(map(str, shapes))}, got "
                f"{checks.describe(value)}. It has no axis for layers or directions, and is never "
                "broadcast."
            )
        if not isinstance(row, int):
            return _as_carry_of(name, carry, row.dtype)
        if checks.kind_of(carry.dtype) in ("complex", "random keys"):
            raise TypeError(f"`{name}` must be real, got {carry.dtype}.")
        return carry

    fix = "`initialize_carry(layer, frame)` shows the structure of the carries."
    try:
        return checks.map_like(name, value, layer.carry_features, convert, fix)
    except ValueError as error:
        pair = isinstance(value, tuple | list) and len(value) == 2 and not has_function(layer)
        if pair and all(getattr(part, "ndim", None) == len(batches[0]) + 2 for part in value):
            raise ValueError(f"{error} {_TORCH_STATE}") from None
        raise


def _as_carry_of(name: str, carry: Array, dtype: Any) -> Array:
    """A step function's carry has the dtypes of its start, unless it comes in 64 bits."""
    if jnp.issubdtype(dtype, jnp.inexact) and not checks.is_key(carry):
        wide = jnp.issubdtype(carry.dtype, jnp.inexact) and jnp.finfo(carry.dtype).bits == 64
        if jnp.iscomplexobj(carry) <= jnp.issubdtype(dtype, jnp.complexfloating):
            return carry.astype(jnp.promote_types(dtype, carry.dtype) if wide else dtype)
    return _of_kind(name, carry, dtype, "what `carry_fn` returns")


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
    if not (isinstance(carry, tuple | list) and isinstance(given, tuple | list)):
        return carry
    parts = map(like_given, carry, given)
    return getattr(given, "_make", type(given))(parts)
