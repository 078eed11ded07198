"""Checks of plain arguments that several public functions share."""

import operator
from typing import Any


def positive_int(name: str, value: Any) -> int:
    """Returns a size of any integer type as an `int`."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if value < 1:
        raise ValueError(f"`{name}` must be at least 1, got {value}.")
    return operator.index(value)


def check_key(key: Any) -> None:
    """Catches a seed, or Flax's `Rngs`, in place of a key. JAX checks a key's shape and dtype."""
    if not hasattr(type(key), "dtype"):
        raise TypeError(
            f"`key` must be a JAX random key, got {type(key).__name__}. Make one with "
            "`jax.random.key(seed)`."
        )
