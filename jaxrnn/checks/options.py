"""Checks of single values: sizes, rates, switches, dtypes and keys."""

import difflib
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxrnn.checks.words import describe, is_key, show

# What to write for the options that other libraries' cells and layers have.
_TRANSLATIONS = {
    "lengths": "Did you mean `seq_lengths`?",
    "activation": "Pass a function as `activation_fn`.",
    "batch_first": "The batch comes first, unless a call has `time_major=True`.",
    "bias": "Use `use_bias`.",
    "bidirectional": "Use `jaxrnn.Bidirectional`, or a sequence module such as `jaxrnn.nnx.GRU`.",
    "dropout": "A cell has `recurrent_dropout`; `dropout` acts between the layers of a `Stack`.",
    "dtype": "Weights have `param_dtype`, and the products have the dtype of the inputs.",
    "nonlinearity": "Pass a function as `activation_fn`.",
    "num_layers": "Use `jaxrnn.Stack`, or a sequence module such as `jaxrnn.nnx.GRU`.",
    "proj_size": "An LSTM has `proj_features`.",
}


def positive_int(name: str, value: Any) -> int:
    """Returns a size of any integer type as an `int`."""
    return int_at_least(1, name, value)


def int_at_least(least: int, name: str, value: Any) -> int:
    """As `positive_int`, with another bound."""
    _check_static(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"`{name}` must be an integer, got {show(value)}.")
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, got {number}.")
    return number


def finite_number(name: str, value: Any) -> float:
    """Returns a number of any real type as a `float`."""
    _check_static(name, value)
    if not hasattr(type(value), "__float__") or is_key(value) or np.ndim(value):
        raise TypeError(f"`{name}` must be one number, got {show(value)}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, got {value}.")
    return float(value)


def not_negative(name: str, value: Any) -> float:
    """As `finite_number`, for zero and above."""
    if (number := finite_number(name, value)) < 0:
        raise ValueError(f"`{name}` must not be negative, got {value}.")
    return number


def dropout_rate(name: str, value: Any) -> float:
    """Returns a rate of dropout as a `float`."""
    if not 0 <= (rate := finite_number(name, value)) < 1:
        raise ValueError(f"`{name}` is the share of values to drop, in [0, 1), got {rate}.")
    return rate


def boolean(name: str, value: Any) -> bool:
    """Returns a switch as a `bool`. Python alone would take the string "false" for true."""
    _check_static(name, value)
    if getattr(value, "shape", ()) or is_key(value) or value not in (True, False, None):
        raise TypeError(f"`{name}` must be True or False, got {show(value)}.")
    return bool(value)


def switches[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Passes each keyword whose default is True or False through `boolean`."""
    names = {
        name for name, default in (function.__kwdefaults__ or {}).items() if type(default) is bool
    }

    @functools.wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> Result:
        for name in names & options.keys():
            options[name] = boolean(name, options[name])
        return function(*args, **options)

    return checked


def one_of(literal: Any, name: str, value: Any) -> Any:
    """Returns a string that the `Literal` type allows."""
    choices = get_args(literal)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, got {show(value)}.")
    return value


def check_known_options(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Catches a misspelt option, and one from another library."""
    for name in given:
        if name not in known:
            guesses = [f"Did you mean `{n}`?" for n in difflib.get_close_matches(name, known, 1)]
            fix = _TRANSLATIONS.get(name, "".join(guesses))
            raise TypeError(f"{owner} has no option `{name}`. {fix}".strip())


def check_floating_dtype(name: str, dtype: Any) -> None:
    try:
        floating = not isinstance(dtype, Array | None) and jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        floating = False
    if not floating:
        raise TypeError(f"`{name}` must be floating, such as `jnp.float32`, got {show(dtype)}.")


def check_key(key: Any, name: str = "key") -> None:
    """Accepts one key, from `jax.random.key` or `jax.random.PRNGKey`."""
    raw = isinstance(key, Array | np.ndarray) and key.dtype == np.uint32 and key.ndim > 0
    if not (raw or is_key(key)):
        raise TypeError(
            f"`{name}` must be a JAX random key, got {describe(key)}. Make one with "
            "`jax.random.key(seed)`."
        )
    if keys := key.shape[:-1] if raw else key.shape:
        raise ValueError(
            f"`{name}` must be one random key, got keys of shape {keys}. Pass one of them, or map "
            "over them with `jax.vmap`."
        )


def as_generator(seed: Any) -> np.random.Generator:
    """NumPy's generator for the argument `seed`."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise TypeError(
            f"`seed` must be an integer from 0 up, or a NumPy `Generator`, got {show(seed)}."
        ) from None


def _check_static(name: str, value: Any) -> None:
    if isinstance(value, Tracer):
        raise TypeError(
            f"`{name}` must be known when the call is traced, but it is itself traced. Pass a "
            "Python value, or name it in `static_argnames`."
        )
