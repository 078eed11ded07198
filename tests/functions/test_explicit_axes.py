"""On Explicit mesh axes, a step function may close over arrays, and `vmap` may take an axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxrnn
from tests.functions.problems import assert_matches
from tests.matrices import matrix

RNG = np.random.default_rng(0)
W, X, D_Y = (np.float32(RNG.standard_normal(s) / 2) for s in [(7, 7), (4, 5, 7), (4, 5, 7)])
LENGTHS = np.int32([5, 3, 0, 2])


def step(w, h, x):
    h = jnp.tanh(jax.nn.relu(h) @ w + x * w[1])
    return h, h


def by_hand(w, x, lengths):
    outputs = jax.vmap(lambda row: lax.scan(lambda *args: step(w, *args), w[0], row)[1])(x)
    return jnp.where((np.arange(5) < lengths[:, None])[..., None], outputs, 0)


def closed_over(w, x, lengths, **options):
    cell = jaxrnn.FunctionCell(lambda _, h, x: step(w, h, x), lambda _: w[0], None, X[0, 0])
    return jaxrnn.scan(cell, x, seq_lengths=lengths, **options)[1]


def mapped(w, x, lengths):
    cell = jaxrnn.FunctionCell(step, lambda w: w[0], w, X[0, 0])
    return jax.vmap(lambda row, length: jaxrnn.scan(cell, row, seq_lengths=length)[1])(x, lengths)


def both_passes(function, w, x, lengths, d_y):
    outputs, pull_back = jax.vjp(lambda w, x: function(w, x, lengths), w, x)
    return outputs, pull_back(d_y)


@pytest.mark.parametrize("function", matrix([closed_over, mapped], quick=[closed_over]))
def test_values_and_gradients(function):
    run, arguments = jax.jit(both_passes, static_argnums=0), (W, X, LENGTHS, D_Y)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        got = run(function, *jax.device_put(arguments, (P(), *[P("data")] * 3)))
    assert_matches(got, run(by_hand, *arguments))


def test_a_closure_is_named_as_what_costs_the_kernel():
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        w, x = jax.device_put((W, X), (P(), P("data")))
        with pytest.raises(NotImplementedError, match="pass that in `params`"):
            closed_over(w, x, None, implementation="kernel")
