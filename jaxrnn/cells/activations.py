"""Activations, each with one saved value from which the backward pass recovers the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Activation = Callable[[Array], Array]

_SLOPE_FROM_OUTPUT: dict[Activation, Activation] = {
    jax.nn.sigmoid: lambda y: y * (1 - y),
    jnp.tanh: lambda y: (1 + y) * (1 - y),  # 1 − y², without its cancellation near ±1.
}


def positive(x: Array) -> Array:
    """The minimal cells' g: `x + ½` from zero up, and `σ(x)` below."""
    return jnp.where(x >= 0, x + 0.5, jax.nn.sigmoid(x))


def activate(fn: Activation, x: Array) -> tuple[Array, Array]:
    """Returns `y = fn(x)` and the value to save for `recall`."""
    y = fn(x)
    return y, y if fn in _SLOPE_FROM_OUTPUT else x


def recall(fn: Activation, saved: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Returns `y` and the function from `d_y` to `d_x`, given the value that `activate` saved."""
    if fn in _SLOPE_FROM_OUTPUT:
        return saved, lambda d_y: d_y * _SLOPE_FROM_OUTPUT[fn](saved)
    y, pull_back = jax.vjp(fn, saved)
    return y, lambda d_y: pull_back(d_y)[0]
