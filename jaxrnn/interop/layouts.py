"""How each framework lays out a cell's weights. One description serves both directions."""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import checks
from jaxrnn.cells import Cell, ElmanCell, GRUCell, LSTMCell
from jaxrnn.cells.noise import zoneout_rates
from jaxrnn.layers import Layer, Stack

Kind = Literal["LSTM", "GRU", "RNN"]
CELLS: dict[Kind, type[Cell]] = {"LSTM": LSTMCell, "GRU": GRUCell, "RNN": ElmanCell}
GATES: dict[Kind, str] = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}
"""Our order. Every layout is written in these letters."""


class Arrays(NamedTuple):
    """The weights that all cells have, as NumPy arrays with their gates joined."""

    w_x: Any
    w_h: Any
    b_x: Any = None
    b_h: Any = None

    def with_both_biases(self) -> "Arrays":
        """Zeros in place of a missing bias."""
        zeros = np.zeros_like(self.w_x[0])
        return Arrays(*(zeros if array is None else array for array in self))

    def with_one_bias(self) -> "Arrays":
        """`b_h` added to `b_x`, which is the same function except in a reset-after GRU."""
        _, _, b_x, b_h = self
        total = b_x if b_h is None else b_h if b_x is None else b_x + b_h
        return self._replace(b_x=total, b_h=None)

    @property
    def has_bias(self) -> bool:
        return self.b_x is not None or self.b_h is not None


class Convention(NamedTuple):
    """A framework's order of gates, and whether its matrices have a row for each gate value."""

    gates: dict[Kind, str]
    transposed: bool

    def read(self, kind: Kind, theirs: Arrays) -> Arrays:
        """Their arrays in our layout."""
        arrays = (a.T if self.transposed and a is not None else a for a in theirs)
        return Arrays(*(reorder(a, self.gates[kind], GATES[kind]) for a in arrays))

    def write(self, kind: Kind, ours: Arrays) -> Arrays:
        """Our arrays in their layout."""
        arrays = (reorder(a, GATES[kind], self.gates[kind]) for a in ours)
        return Arrays(*(a.T if self.transposed and a is not None else a for a in arrays))


TORCH = Convention(GATES, transposed=True)
KERAS = Convention({**GATES, "GRU": "zrn"}, transposed=False)
ONNX = Convention({**GATES, "LSTM": "iofg", "GRU": "zrn"}, transposed=True)


def reorder(array: Any, order: str, wanted: str) -> Any:
    """The blocks `wanted` of an array whose last axis has the blocks `order`. `None` stays so."""
    if array is None:
        return None
    blocks = dict(zip(order, np.split(array, len(order), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in wanted], axis=-1)


def check_shape(name: str, array: np.ndarray | None, expected: tuple[int, ...]) -> None:
    """Raises, in the other framework's names, unless a weight is absent or has this shape."""
    if array is not None and array.shape != expected:
        raise ValueError(
            f"`{name}` must have shape {expected} to fit the other weights, got {array.shape}."
        )


def exported_dtype(layer: Layer) -> np.dtype:
    """At least float32: every framework runs it, and adding two 16-bit biases would round."""
    wide = any(getattr(leaf, "dtype", None) == jnp.float64 for leaf in jax.tree.leaves(layer))
    return np.dtype(np.float64 if wide else np.float32)


def take_apart(
    cell: Layer, target: str, has: Collection[str], *, deterministic: bool
) -> tuple[Kind, Arrays]:
    """A cell's kind and its weights in our layout, with `forget_bias` added in.

    Args:
        target: The framework that the cell is going to.
        has: The options, and further weights, that the caller will take there.
        deterministic: Whether dropout may be left behind.
    """
    kind: Kind | None = next((k for k, known in CELLS.items() if type(cell) is known), None)
    if kind is None or not isinstance(cell, Cell):
        raise ValueError(
            f"{target} has no counterpart of `{type(cell).__name__}` in this place: it needs an "
            "`LSTMCell`, a `GRUCell` or an `ElmanCell`."
        )
    if any(zoneout_rates(cell)):
        raise ValueError(
            f"{target} has no `zoneout`, and `zoneout={cell.zoneout}` acts in evaluation too."
        )
    if "recurrent_dropout" not in has:
        leave_dropout("recurrent_dropout", cell.recurrent_dropout, target, deterministic)
    settled = {*Arrays._fields, *has, "forget_bias", "recurrent_dropout", "zoneout"}
    for field in dataclasses.fields(cell):
        value = getattr(cell, field.name)
        is_weight = field.default is None and hasattr(value, "shape")
        if field.name not in settled and (is_weight or value != field.default):
            shown = checks.describe(value) if is_weight else repr(value)
            raise ValueError(f"{target}'s {kind} cannot hold `{field.name}`, here {shown}.")

    dtype = exported_dtype(cell)
    weights = Arrays._make(getattr(cell, name) for name in Arrays._fields)
    arrays: Arrays = jax.tree.map(lambda weight: np.array(weight, dtype), weights)
    if isinstance(cell, LSTMCell) and cell.forget_bias:
        per_gate = np.array([cell.forget_bias * (gate == "f") for gate in GATES[kind]], dtype)
        b_x = np.repeat(per_gate, cell.hidden_features) + (0 if arrays.b_x is None else arrays.b_x)
        arrays = arrays._replace(b_x=b_x)
    return kind, arrays


def leave_dropout(name: str, rate: float, target: str, deterministic: bool) -> None:
    """Raises unless dropout that `target` lacks is off, or the caller has asked to do without."""
    if rate and not deterministic:
        raise ValueError(
            f"{target} has no counterpart of `{name}={rate}`. It acts only in training: pass "
            "`deterministic=True` to convert the layer without dropout."
        )


def stacked(layers: list[Layer], dropout: float = 0.0) -> Layer:
    """A `Stack`, unwrapped if it has one layer."""
    stack = Stack(layers, dropout)
    return stack if len(layers) > 1 else layers[0]


def unstacked(layer: Layer) -> tuple[list[Layer], float]:
    """The arguments of `stacked`."""
    if not isinstance(layer, Stack):
        return [layer], 0.0
    return list(layer.layers), layer.dropout if len(layer.layers) > 1 else 0.0
