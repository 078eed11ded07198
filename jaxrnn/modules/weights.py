"""Draws a module's layer, and keeps the metadata that Flax's initialisers attach to weights."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import checks
from jaxrnn.cells import Cell
from jaxrnn.layers import Bidirectional, Layer, Residual, Stack
from jaxrnn.merging import Merge

Box = Callable[[Array], Any]
Unbox = Callable[[Any], tuple[Array, Box]]
"""Parts what an initialiser returned into an array, and a way to box another like it."""

# Which of `Cell.init`'s initialisers draws each weight.
INITIALISERS = {
    "w_x": "kernel_init",
    "w_proj": "kernel_init",
    "w_h": "recurrent_kernel_init",
    "b_x": "bias_init",
    "b_h": "bias_init",
}


def is_trained(leaf: Any) -> bool:
    """Whether a leaf of a layer can have a gradient. A step function's `params` may hold others."""
    dtype = getattr(leaf, "dtype", None)
    return (
        isinstance(leaf, float | complex) if dtype is None else jnp.issubdtype(dtype, jnp.inexact)
    )


def draw_layer(
    cell_type: type[Cell],
    key: Array,
    in_features: int,
    hidden_features: int,
    unbox: Unbox,
    options: Mapping[str, Any],
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    merge: Merge = "concat",
    residual: bool = False,
    dropout: float = 0.0,
) -> Layer:
    """A `Stack`, unwrapped if it has one layer, with each weight boxed as its initialiser did.

    Args:
        options: For each cell's `init`.
    """
    boxes: dict[str, Box] = {}

    def unboxing(name: str) -> Callable[..., Array]:
        initialiser = options.get(name, inspect.signature(Cell.init).parameters[name].default)

        def draw(*args: Any) -> Array:
            array, boxes[name] = unbox(initialiser(*args))
            return array

        return draw

    def box(path: Any, weight: Array) -> Any:
        name = INITIALISERS.get(path[-1].name, "")
        return boxes[name](weight) if name in boxes else weight

    plain = {**options, **{name: unboxing(name) for name in INITIALISERS.values()}}
    bidirectional = checks.boolean("bidirectional", bidirectional)
    shape = checks.positive_int("num_layers", num_layers), 2 if bidirectional else 1
    if checks.one_of(Merge, "merge", merge) != "concat" and not bidirectional:
        raise ValueError(
            f"`merge={merge!r}` merges two directions, so it needs `bidirectional=True`."
        )
    layers: list[Layer] = []
    for keys in jax.random.split(key, shape):
        features: Any = layers[-1].out_features if layers else in_features
        cells = [cell_type.init(key, features, hidden_features, **plain) for key in keys]
        layers.append(Bidirectional(cells[0], cells[1], merge) if bidirectional else cells[0])
    if checks.boolean("residual", residual):
        # Only the bottom layer can change the width. If it is alone, `Residual` refuses that.
        bare = int(len(layers) > 1 and in_features != layers[0].out_features)
        layers[bare:] = map(Residual, layers[bare:])
    stack = Stack(layers, dropout)
    return jax.tree.map_with_path(box, stack if len(layers) > 1 else layers[0])
