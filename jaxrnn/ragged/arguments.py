"""Checks of what callers pass to the ragged functions. Values are checked if they can be read."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn import checks
from jaxrnn.checks import Numbers

INT32_MAX = int(np.iinfo(np.int32).max)


def as_values(name: str, value: Any, axes: tuple[str, ...] = ("frames",)) -> Array:
    """Checks an array that begins with the named axes."""
    array = checks.as_array(name, value, "Join a list of sequences with `from_list` or `pad`.")
    check_axes(name, array, axes)
    return array


def check_axes(name: str, array: Any, axes: tuple[str, ...]) -> None:
    if array.ndim < len(axes):
        raise ValueError(f"`{name}` must be [{', '.join(axes)}, ...], got shape {array.shape}.")


def as_vector(name: str, value: Any, low: int, high: float, meaning: str = "") -> Numbers:
    """Checks a vector of integers between `low` and `high`, both included."""
    vector = checks.as_integers(name, value)
    if vector.ndim != 1:
        raise ValueError(f"`{name}` must be a vector, got shape {vector.shape}.")
    if (stray := checks.first_outside(vector, low, high)) is not None:
        raise ValueError(f"`{name}` must lie between {low} and {high}{meaning}, got {stray}.")
    return checks.as_int32(vector)


def as_offsets(value: Any, frames: int = INT32_MAX, of: str = "values") -> Numbers:
    """Checks the offsets of sequences in an array of this many frames, which is called `of`."""
    meaning = f", the length of `{of}`" if frames < INT32_MAX else ""
    offsets = as_vector("offsets", value, 0, frames, meaning)
    known = checks.readable(offsets)
    if not len(offsets) or (known is not None and known[0]):
        raise ValueError(
            f"`offsets` must begin with 0, got {'none' if known is None else known[:5].tolist()}. "
            "Convert lengths with `offsets_from_lengths`."
        )
    if known is not None and (falls := np.flatnonzero(known[1:] < known[:-1])).size:
        raise ValueError(
            f"`offsets` must not fall, but `offsets[{falls[0] + 1}]` is {known[falls[0] + 1]} "
            f"after {known[falls[0]]}. Convert lengths with `offsets_from_lengths`."
        )
    return offsets


def as_ragged(values: Any, offsets: Any) -> tuple[Array, Numbers]:
    values = as_values("values", values)
    return values, as_offsets(offsets, len(values))


def as_padded(padded: Any, lengths: Any) -> tuple[Array, Numbers]:
    padded = as_values("padded", padded, ("sequences", "time"))
    return padded, as_row_lengths(lengths, padded.shape)


def as_row_lengths(value: Any, shape: tuple[int, ...]) -> Numbers:
    """Checks the lengths of a padded batch of this shape."""
    lengths = as_vector("lengths", value, 0, shape[1], ", the time steps of `padded`")
    if len(lengths) != shape[0]:
        raise ValueError(
            f"`lengths` must have one entry for each of the {shape[0]} rows of `padded`, got "
            f"{len(lengths)}. `padded` is [sequences, time, ...]."
        )
    return lengths


def as_size(name: str, given: Any, needed: int | None, default: int | None = None) -> int:
    """A static size of at least `needed`, which is `None` if it depends on traced values."""
    if given is None:
        if (size := default if needed is None else needed) is None:
            raise ValueError(
                f"`{name}` must be given under `jit` and `vmap`: it sets the shape of the result, "
                "which cannot depend on traced values."
            )
        return size
    size = checks.int_at_least(0, name, given)
    if needed is not None and size < needed:
        raise ValueError(f"`{name}` must be at least {needed} to hold every frame, got {size}.")
    return size


def total(lengths: np.ndarray | None) -> int | None:
    """The number of frames, which offsets must be able to count."""
    if lengths is None:
        return None
    if (frames := int(lengths.sum(dtype=np.int64))) > INT32_MAX:
        raise ValueError(
            f"The sequences hold {frames} frames, and offsets count only to {INT32_MAX}."
        )
    return frames


def row_size(array: Array) -> int:
    return math.prod(array.shape[1:])


def as_fill(value: Any, dtype: Any) -> Any:
    """Checks a number to pad an array of this dtype with."""
    fill = checks.as_numbers("fill", value)
    if fill.ndim:
        raise ValueError(f"`fill` must be one number, got shape {fill.shape}.")
    if (known := checks.readable(fill)) is not None and not jnp.issubdtype(dtype, jnp.inexact):
        with np.errstate(invalid="ignore"):
            if known.astype(dtype) != known:
                raise ValueError(f"`fill` must be a value of the frames' {dtype}, got {known}.")
    return fill.astype(dtype)
