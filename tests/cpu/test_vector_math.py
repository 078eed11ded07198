"""The kernel's elementwise functions, reached through a cell that only applies one."""

import ctypes
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import vector_math


def on_kernel(function, values):
    cell = jaxrnn.ElmanCell([[1.0]], [[0.0]], activation_fn=function)
    carry, _ = jaxrnn.scan(cell, np.float32(values)[:, None, None], implementation="kernel")
    return np.asarray(carry)[:, 0]


@pytest.mark.parametrize(
    ("function", "exact", "low", "high", "limit"),
    [
        (jnp.tanh, np.tanh, -86, 88.7, 3),
        (jnp.exp, np.exp, -86, 88.7, 3),
        (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)), -86, 88.7, 3),
        (jnp.expm1, np.expm1, -86, 88.7, 3),
        (jnp.log, np.log, 1e-37, 3e38, 3),
        (jnp.log1p, np.log1p, -0.99999, 3e38, 3),
        (jax.lax.erf, np.vectorize(math.erf), -6, 6, 3),
        (jax.lax.erfc, np.vectorize(math.erfc), -6, 9, 8),
    ],
)
def test_units_in_the_last_place(function, exact, low, high, limit):
    sizes = np.geomspace(1e-30, 1e38, 50_000)
    values = np.float32([*np.linspace(low, min(high, 89), 100_000), *sizes, *-sizes])
    values = values[(low <= values) & (values <= high)]
    expected = exact(np.float64(values))
    errors = np.abs(on_kernel(function, values) - expected) / np.spacing(np.float32(abs(expected)))
    assert errors.max() < limit


@pytest.mark.parametrize(
    ("function", "at_minus_infinity", "at_infinity"),
    [
        (jnp.tanh, -1, 1),
        (jax.nn.sigmoid, 0, 1),
        (jnp.exp, 0, np.inf),
        (jnp.expm1, -1, np.inf),
        (jax.nn.relu, 0, np.inf),
        (jax.nn.softplus, 0, np.inf),
        (jax.lax.erf, -1, 1),
        (jax.lax.erfc, 2, 0),
        (jnp.sign, -1, 1),
    ],
)
def test_limits_are_exact_and_nan_passes(function, at_minus_infinity, at_infinity):
    got = on_kernel(function, [-np.inf, -1e30, -200, np.inf, np.nan])
    np.testing.assert_array_equal(got, [at_minus_infinity] * 3 + [at_infinity, np.nan])


@pytest.mark.parametrize(
    "function",
    [
        lambda np, x: np.sqrt(np.abs(x)) - np.square(x) / 3 + x**3 + (x * x + 1) ** -2,
        lambda np, x: np.minimum(np.maximum(-x, -1.5), 0.5),
        lambda np, x: np.where((x > 1) & ~(x >= 3) | (x == -1), x, np.where(x != 0, 7.0, 8.0)),
        lambda np, x: np.where(x < -1, 1.0, np.where(x <= 0, 2.0, x)),
        lambda np, x: np.floor(x) + 10 * np.ceil(x) + 100 * np.round(x) + x * ((x > 1) ^ (x < 3)),
        lambda np, x: np.sin(x) + np.arctan2(x, x * x + 1) + np.cosh(x) + (x * x) ** 0.3 + x % 1.5,
    ],
)
def test_arithmetic_and_comparisons(function):
    values = np.arange(-4, 4.5, 0.5)
    got = on_kernel(lambda x: function(jnp, x), values)
    np.testing.assert_allclose(got, function(np, values), rtol=1e-6)


@pytest.mark.parametrize(("function", "pole"), [(jnp.log, 0), (jnp.log1p, -1)])
def test_logarithms_at_the_ends_of_their_range(function, pole):
    got = on_kernel(function, [-np.inf, pole - 0.5, pole, pole + 1, np.inf, np.nan])
    np.testing.assert_array_equal(got, [np.nan, np.nan, -np.inf, 0, np.inf, np.nan])


def test_the_c_library_has_every_function_that_we_call():
    """A missing one would abort the process."""
    for name in [*vector_math._IN_C.split(), "fmod"]:
        assert getattr(ctypes.CDLL(None), f"{name}f")
