"""Checks of the functions that callers hand in. One that fails is named, above its own error."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrnn.checks.words import describe, show

_DEFAULT_ACTIVATIONS = jnp.tanh, jax.nn.sigmoid


def check_function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be a function such as `jnp.tanh`, got {show(value)}.")


def check_activation(name: str, function: Any, width: int) -> None:
    """Traces `function` on a vector of this width."""
    if any(function is default for default in _DEFAULT_ACTIVATIONS):
        return
    check_function(name, function)
    wanted = f"`{name}` must be an elementwise JAX function of one array, such as `jax.nn.relu`"
    try:
        result = jax.eval_shape(lambda a: function(a), jax.ShapeDtypeStruct((width,), jnp.float32))
    except Exception as error:
        raise TypeError(f"{wanted}, but it raised: {_gist(error)}") from error
    if getattr(result, "shape", None) != (width,):
        raise ValueError(f"{wanted}, but from shape {(width,)} it made {describe(result)}.")


def draw(
    name: str, initialiser: Any, key: Array, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """Calls the initialiser that was passed as `name`."""
    wanted = f"`{name}` must be a function of `(key, shape, dtype)` that draws an array"
    try:
        array = initialiser(key, shape, dtype)
    except Exception as error:
        raise TypeError(f"{wanted}, but for shape {shape} it raised: {_gist(error)}") from error
    if getattr(array, "shape", None) != shape:
        fix = "Call it first, as in `jax.nn.initializers.orthogonal()`." if callable(array) else ""
        raise TypeError(f"{wanted}, but for shape {shape} it gave {describe(array)}. {fix}".strip())
    return array


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0]
