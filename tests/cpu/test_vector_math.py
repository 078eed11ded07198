"""The kernel's elementwise functions, reached through a cell that only applies one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn


def on_kernel(function, values):
    cell = jaxrnn.ElmanCell([[1.0]], [[0.0]], activation_fn=function)
    carry, _ = jaxrnn.scan(cell, np.float32(values)[:, None, None], implementation="kernel")
    return np.asarray(carry)[:, 0]


@pytest.mark.parametrize(
    ("function", "exact"),
    [(jnp.tanh, np.tanh), (jnp.exp, np.exp), (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)))],
)
def test_within_three_units_in_the_last_place(function, exact):
    small = np.geomspace(1e-30, 10, 20_000)
    values = np.float32([*np.linspace(-86, 88.7, 100_000), *small, *-small])
    expected = exact(np.float64(values))
    errors = np.abs(on_kernel(function, values) - expected) / np.spacing(np.float32(abs(expected)))
    assert errors.max() < 3


@pytest.mark.parametrize(
    ("function", "at_minus_infinity", "at_infinity"),
    [(jnp.tanh, -1, 1), (jax.nn.sigmoid, 0, 1), (jnp.exp, 0, np.inf), (jax.nn.relu, 0, np.inf)],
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
    ],
)
def test_arithmetic_and_comparisons(function):
    values = np.arange(-4, 4.5, 0.5)
    got = on_kernel(lambda x: function(jnp, x), values)
    np.testing.assert_allclose(got, function(np, values), rtol=1e-6)
