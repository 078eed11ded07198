"""Carries as other frameworks hold them: flat, bottom layer first, and with `h` before `c`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn import arguments, checks
from jaxrnn.cells import Carry, FunctionCell, LSTMCarry
from jaxrnn.cells.declared import DeclaredCell
from jaxrnn.interop.foreign import package, to_numpy
from jaxrnn.layers import Layer, check_layer, parts_of


@checks.switches
def carry_from_torch(layer: Layer, state: Any, *, cell: bool = False) -> Carry:
    """Turns PyTorch's `h` or `(h, c)`, each `[layers*directions, *batch, hidden]`, into a carry.

    Args:
        layer: The layer that the carry is for.
        state: Tensors or arrays.
        cell: Whether `state` is that of an `nn.LSTMCell` or the like, which lacks the first axis.
    """
    cells, arrays = _torch_form(layer, cell)
    parts = list(state) if isinstance(state, tuple | list) and arrays > 1 else [state]
    if len(parts) != arrays or (arrays == 1 and isinstance(state, tuple)):
        expected = "`(h, c)`" if arrays > 1 else "one tensor"
        raise ValueError(f"`state` must be {expected}, got {checks.describe(state)}.")
    _refuse_our_order("state", state)
    parts = [to_numpy("state", part)[None if cell else ...] for part in parts]
    for part in parts:
        if part.ndim < 2 or len(part) != cells:
            raise ValueError(
                f"`state` must have shape [layers*directions, *batch, hidden], starting with "
                f"{cells}, got {part.shape}. For the state of a PyTorch cell, pass `cell=True`."
            )
    return _join(layer, [part[index] for index in range(cells) for part in parts])


@checks.switches
def carry_to_torch(layer: Layer, carry: Carry, *, cell: bool = False) -> Any:
    """Turns a carry into PyTorch's `h` or `(h, c)`, as tensors. See `carry_from_torch`."""
    _, arrays = _torch_form(layer, cell)
    states, torch = carry_to_keras(layer, carry), package("torch")
    parts = [torch.from_numpy(np.stack(states[index::arrays])) for index in range(arrays)]
    parts = [part[0] if cell else part for part in parts]
    return tuple(parts) if arrays > 1 else parts[0]


def carry_from_keras(layer: Layer, states: Sequence[Any]) -> Carry:
    """Turns Keras's states, such as `[h, c, backward_h, backward_c]`, into `layer`'s carry."""
    _check_convertible(layer)
    _refuse_our_order("states", states)
    flat, expected = jax.tree.leaves(states), len(jax.tree.leaves(layer.carry_features))
    if len(flat) != expected:
        raise ValueError(f"`states` must hold {expected} array(s) for this layer, got {len(flat)}.")
    return _join(layer, [to_numpy("states", state) for state in flat])


def carry_to_keras(layer: Layer, carry: Carry) -> list[np.ndarray]:
    """Turns a carry into the list that Keras takes as `initial_state`."""
    _check_convertible(layer)
    leaves = jax.tree.leaves(_swap(_checked("carry", layer, carry)))
    return [
        np.array(leaf, np.float64 if leaf.dtype == np.float64 else np.float32) for leaf in leaves
    ]


def _check_convertible(layer: Layer) -> None:
    check_layer("layer", layer)
    if isinstance(layer, FunctionCell | DeclaredCell):
        raise ValueError(
            f"PyTorch and Keras have no counterpart of `{type(layer).__name__}`, or of its carry."
        )
    for part in parts_of(layer):
        _check_convertible(part)


def _is_lstm(node: Any) -> bool:
    return isinstance(node, LSTMCarry)


def _swap(carry: Any) -> Any:
    """Exchanges `c` and `h` throughout."""
    return jax.tree.map(
        lambda n: LSTMCarry(n.h, n.c) if _is_lstm(n) else n, carry, is_leaf=_is_lstm
    )


def _join(layer: Layer, states: list[np.ndarray]) -> Carry:
    carry = _swap(jax.tree.structure(layer.carry_features).unflatten(states))
    return _checked("the carry", layer, carry)


def _checked(name: str, layer: Layer, carry: Carry) -> Carry:
    first = next(iter(jax.tree.leaves(carry)), 0.0)
    return arguments.as_carry(name, carry, layer, np.shape(first)[:-1])


def _refuse_our_order(name: str, state: Any) -> None:
    if any(map(_is_lstm, jax.tree.leaves(state, is_leaf=_is_lstm))):
        raise ValueError(f"`{name}` holds an `LSTMCarry`, so it is in jaxrnn's order already.")


def _torch_form(layer: Layer, cell: bool) -> tuple[int, int]:
    """The number of cells, and of arrays in the state of each."""
    _check_convertible(layer)
    widths = jax.tree.leaves(layer.carry_features, is_leaf=_is_lstm)
    if len(set(widths)) > 1:
        raise ValueError(
            f"PyTorch stacks the states of all cells, so they must be alike, got widths {widths}."
        )
    if cell and len(widths) > 1:
        raise ValueError(f"With `cell=True`, `layer` must be one cell, but it has {len(widths)}.")
    return len(widths), len(jax.tree.leaves(widths[0]))
