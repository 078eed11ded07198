"""Gradients that are sums over millions of steps stay within 1e-5 of float64.

Every row repeats the same few frames. The cells forget, so each further period adds the same to a
gradient, and the oracle need run only one row for a few periods.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from benchmarks.step_functions import StepFunction
from tests.cases import assert_close, normal
from tests.functions import oracle
from tests.functions.problems import built_in, layer_of

PERIOD = 25
FRAMES = 1 + normal(np.random.default_rng(0), PERIOD, 1, scale=0.1)
ELMAN = {"w_x": [[0.5, -0.3]], "w_h": [[0.3, 0.1], [0.2, 0.2]], "b_x": [0.1, 0], "b_h": [0, -0.1]}


def with_small_weights(p, h, x):
    h = jnp.tanh(x @ p["w_x"] + h @ p["w_h"] + p["b_x"]) * p["gain"] + p["b_h"]
    return h, p["scale"] * h


@functools.cache
def form_of(kind):
    if kind == "built-in":
        params = {name: np.float32(weight) for name, weight in ELMAN.items()}
        return dataclasses.replace(built_in("elman", 1, 2), params=params)
    weights = ELMAN | {"gain": [0.9, 0.7], "scale": 1.1, "start": [0.2, -0.1]}
    params = {name: np.asarray(weight, np.float32) for name, weight in weights.items()}
    return StepFunction(with_small_weights, lambda p: p["start"], params, FRAMES[0])


def resets(kind, time):
    """Each reset adds to the gradient of a learned start."""
    return np.arange(time) % 5 == 0 if kind == "function" else None


@functools.cache
def exact_sum(kind, periods):
    form, time = form_of(kind), periods * PERIOD
    operands = form.params, np.tile(FRAMES, (periods, 1)), None, None
    reset = np.zeros(time, bool) if resets(kind, time) is None else resets(kind, time)
    _, pull_back = oracle.scan(form, operands, np.ones(time, bool), reset)
    return pull_back([[np.zeros(2)], [np.ones((time, 2))]])[:-1]


def exact_mean(kind, time):
    further = time // PERIOD - 2
    sums = zip(exact_sum(kind, 2), exact_sum(kind, 3), strict=True)
    return [(two + further * (three - two)) / (2 * time) for two, three in sums]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "implementation", "rows", "time"),
    [
        ("built-in", "kernel", 1000, 1000),
        ("built-in", "xla", 100, 10_000),
        *(
            slow(kind, implementation, *size)
            for kind in ("built-in", "function")
            for implementation in ("kernel", "xla")
            for size in [(16_000, 1000), (100, 100_000), (1, 10_000_000)]
        ),
    ],
)
def test_the_weights_gradients(kind, implementation, rows, time):
    def loss(params, inputs, reset):
        layer = layer_of(form_of(kind), params)
        return jaxrnn.scan(layer, inputs, reset=reset, implementation=implementation)[1].mean()

    inputs, reset = np.tile(FRAMES, (rows, time // PERIOD, 1)), resets(kind, time)
    reset = None if reset is None else np.tile(reset, (rows, 1))
    got = jax.jit(jax.grad(loss))(form_of(kind).params, inputs, reset)
    assert_close(got, exact_mean(kind, time), 1e-5)
