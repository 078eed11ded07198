"""Checks the frames that a stream is given, in NumPy, before any of them is run."""

from typing import Any

import jax
import numpy as np

from jaxrnn import arguments, checks


def as_arrays(name: str, value: Any, frame: Any, *, timed: bool) -> list[np.ndarray]:
    """Returns a contiguous array for each leaf of `frame`, with a time axis first if `timed`."""
    arrays: list[np.ndarray] = []
    lengths: dict[tuple[int, ...], str] = {}

    def convert(name: str, value: Any, kind: jax.ShapeDtypeStruct) -> None:
        array = value if type(value) is np.ndarray and value.dtype == kind.dtype else None
        array = _converted(name, value, kind.dtype) if array is None else array
        if timed and array.shape == (0,):  # An empty list has no other axes.
            array = array.reshape(0, *kind.shape)
        if array.ndim < timed or array.shape[timed:] != kind.shape:
            raise ValueError(_wrong_shape(name, array.shape, kind.shape, timed))
        lengths.setdefault(array.shape[:timed], name)
        arrays.append(np.asarray(array, order="C"))

    checks.map_like(name, value, frame, convert, "Follow the cell's `frame`.")
    arguments.agreed(lengths, "time")
    return arrays


def _converted(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(checks.as_numbers(name, value))
    arguments.check_kind(name, array, dtype, "the layer's frames")
    return array.astype(dtype, copy=False)


def _wrong_shape(name: str, got: tuple[int, ...], frame: tuple[int, ...], timed: bool) -> str:
    fix = "A stream runs one row, so there is no batch axis."
    if timed and got == frame:
        fix = "Run a single frame with `step`."
    elif frame == (1,) and len(got) == timed:
        fix = f"Give scalars a feature axis with `np.expand_dims({name}, -1)`."
    elif not timed and got[1:] == frame:
        fix += " Run several frames with `scan`."
    layout = ", ".join(["time"] * timed + list(map(str, frame)))
    return f"`{name}` must be [{layout}], got shape {got}. {fix}"
