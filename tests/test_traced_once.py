"""A cell's Python runs at the call. What it reads may change afterwards, as with `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import assert_close, normal
from tests.matrices import matrix

RNG = np.random.default_rng(0)
WEIGHTS, X = tuple(normal(RNG, 2, 5, 5, scale=0.4)), normal(RNG, 3, 6, 5)


def with_activation(weights, activation_fn):
    return jaxrnn.ElmanCell(*weights, activation_fn=activation_fn)


def with_forward(weights, activation_fn):
    class Own(jaxrnn.Cell):
        num_gates = 1

        def forward(self, weights, carry, from_x):
            h = activation_fn(from_x[0] + weights.dot(self.recurrent_product, carry)[0])
            return h, h

    return Own(*weights)


def with_function(weights, activation_fn):
    def step(weights, h, x):
        h = activation_fn(x @ weights[0] + h @ weights[1])
        return h, h

    return jaxrnn.FunctionCell(step, lambda _: jnp.zeros(5), weights, X[0, 0])


CELLS, ENGINES = [with_activation, with_forward, with_function], ["kernel", "xla"]


def by_hand(weights, inputs, gain):
    """What each of these cells computes, with `tanh(gain * a)` as its activation."""

    def step(h, x):
        h = jnp.tanh(gain * (x @ weights[0] + h @ weights[1]))
        return h, h

    return jax.vmap(lambda row: jax.lax.scan(step, jnp.zeros(5), row)[1])(inputs)


@pytest.mark.parametrize(
    ("make", "implementation"), matrix(CELLS, ENGINES, quick=[(with_activation, "kernel")])
)
def test_lambdas_made_in_a_loop(make, implementation):
    def loss(weights):
        x = X
        for gain in 1.3, -0.4:
            layer = make(weights, lambda a: jnp.tanh(gain * a))  # noqa: B023
            _, x = jaxrnn.scan(layer, x, implementation=implementation)
        return jnp.cos(x).sum()

    def expected(weights):
        return jnp.cos(by_hand(weights, by_hand(weights, X, 1.3), -0.4)).sum()

    assert_close(*(jax.jit(jax.value_and_grad(f))(WEIGHTS) for f in (loss, expected)))


@pytest.mark.parametrize(("make", "implementation"), matrix(CELLS, ENGINES))
def test_a_change_between_the_two_passes(make, implementation):
    settings = {"gain": 1.3}

    def outputs(weights):
        layer = make(weights, lambda a: jnp.tanh(settings["gain"] * a))
        return jaxrnn.scan(layer, X, implementation=implementation)[1]

    _, pull_back = jax.vjp(outputs, WEIGHTS)
    settings["gain"] = -0.4
    assert_close(pull_back(X), jax.vjp(lambda w: by_hand(w, X, 1.3), WEIGHTS)[1](X))


@pytest.mark.parametrize(
    ("make", "implementation"),
    matrix(CELLS, ENGINES, quick=[(with_forward, "xla"), (with_function, "kernel")]),
)
def test_transforming_and_lowering_a_traced_call_runs_no_python(make, implementation):
    calls = []

    def activation(a):
        calls.append(None)
        return jnp.tanh(a)

    @jax.jit
    def loss(weights, inputs):
        layer = make(weights, activation)
        return jaxrnn.scan(layer, inputs, implementation=implementation)[1].sum()

    loss.trace(WEIGHTS, X)
    assert calls
    calls.clear()
    jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (None, 0))).lower(WEIGHTS, np.stack([X, X]))
    jax.jit(lambda x: jax.jvp(loss, (WEIGHTS, x), (WEIGHTS, x))).lower(X)
    assert not calls


# Clearing JAX's caches slows the tests that follow.
@pytest.mark.parametrize("make", matrix(CELLS))
def test_no_kernel_outlives_clear_caches(make):
    settings = {}
    layer = make(WEIGHTS, lambda a: jnp.tanh(settings.get("gain", 1) * a))
    for gain in 1.3, -0.4:
        settings["gain"] = gain
        jax.clear_caches()
        assert_close(jaxrnn.scan(layer, X, implementation="kernel")[1], by_hand(WEIGHTS, X, gain))


@pytest.mark.parametrize(
    ("make", "implementation"), matrix(CELLS, ["auto", "xla"], quick=[(with_activation, "auto")])
)
def test_float64_switched_on_inside_jit(make, implementation):
    @jax.jit
    def outputs(weights, inputs):
        with jax.enable_x64():
            weights, inputs = jax.tree.map(lambda a: a.astype(np.float64), (weights, inputs))
            _, wide = jaxrnn.scan(make(weights, jnp.tanh), inputs, implementation=implementation)
            assert wide.dtype == np.float64
            return wide.astype(np.float32)

    assert_close(outputs(WEIGHTS, X), by_hand(WEIGHTS, X, 1))
