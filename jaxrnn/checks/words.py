"""How an error speaks of the value that it got."""

from typing import Any

import jax
import jax.numpy as jnp


def describe(value: Any) -> str:
    """What kind of thing a value is."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None)
        contents = f"({', '.join(fields)})" if fields else f" of {len(value)}"
        return f"a {type(value).__name__}{contents}"
    if hasattr(type(value), "shape") and not callable(value):
        return f"{'a random key' if is_key(value) else 'an array'} of shape {tuple(value.shape)}"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"a {type(value).__name__}"


def show(value: Any) -> str:
    """The value itself if it is short, and otherwise its kind."""
    return text if len(text := repr(value)) <= 40 and "\n" not in text else describe(value)


def is_key(value: Any) -> bool:
    """Whether this is an array of typed keys, as `jax.random.key` makes them."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
