"""Checks the frames that a stream is given, in NumPy, before any of them is run."""

from typing import Any

import jax
import numpy as np

from jaxrnn import arguments, checks

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


class Frames:
    """Takes frames whose leaves have these types.

    Attributes:
        whole_arrays: The shapes and dtypes with which one array is a frame, with no more checks.
    """

    def __init__(self, types: Any) -> None:
        self._types = types
        self._leaves, self._structure = jax.tree.flatten(types)
        # The dtypes that need no look at the values, as their cast to the leaf's is always allowed.
        self._harmless = [
            {kind.dtype, *(_FLOATS if kind.dtype in _FLOATS else ())} for kind in self._leaves
        ]
        alone = isinstance(types, jax.ShapeDtypeStruct)
        self.whole_arrays = {(types.shape, dtype) for dtype in self._harmless[0]} if alone else ()

    def as_arrays(self, name: str, value: Any, *, timed: bool) -> list[np.ndarray]:
        """Returns a contiguous array for each leaf, with a time axis first if `timed`."""
        leaves, structure = jax.tree_util.tree_flatten(value)
        if structure != self._structure or not self._plainly_fit(leaves, timed):
            leaves = self._checked(name, value, timed)
        pairs = zip(leaves, self._leaves, strict=True)
        return [np.asarray(leaf, kind.dtype, order="C") for leaf, kind in pairs]

    def _plainly_fit(self, leaves: list[Any], timed: bool) -> bool:
        """A quick yes for the usual input. Checking it in full takes longer than a small step."""
        for leaf, kind, dtypes in zip(leaves, self._leaves, self._harmless, strict=True):
            if not (type(leaf) is np.ndarray or isinstance(leaf, np.generic)):
                return False
            time = leaves[0].shape[:timed]
            if leaf.dtype not in dtypes or leaf.shape != time + kind.shape or len(time) < timed:
                return False
        return True

    def _checked(self, name: str, value: Any, timed: bool) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        lengths: dict[tuple[int, ...], str] = {}

        def check(name: str, value: Any, kind: jax.ShapeDtypeStruct) -> None:
            array = np.asarray(checks.as_numbers(name, value))
            arguments.check_kind(name, array, kind.dtype, "the layer's frames")
            if timed and array.shape == (0,):  # An empty list has no other axes.
                array = array.reshape(0, *kind.shape)
            if array.ndim < timed or array.shape[timed:] != kind.shape:
                raise ValueError(_wrong_shape(name, array.shape, kind.shape, timed))
            lengths.setdefault(array.shape[:timed], name)
            arrays.append(array)

        checks.map_like(name, value, self._types, check, "Follow the cell's `frame`.")
        arguments.agreed(lengths, "time")
        return arrays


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
