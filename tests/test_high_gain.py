"""With a gain of 1.5 a cell can be chaotic, and blows up the rounding of every engine.

So float64 is the truth, and the error of plain autodiff in float32 is the yardstick.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import CELLS, Case
from tests.matrices import matrix

DATA_SETS = 10
ROUNDING = 1e-6  # Errors below this are all as good as each other.
# Units, steps, activation. A single unit adds up the most rounding.
SIZES = {"one unit": (1, 97, jnp.sin), "narrow": (5, 97, jnp.sin), "wide": (49, 130, jnp.tanh)}


def with_gain(weight):
    gain = 1.5 / np.linalg.norm(weight, 2) if weight.ndim == 2 else 1
    return np.asarray(weight) * np.float32(gain)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(implementation, primals, cotangents):
    def scan(layer, carry, inputs):
        return jaxrnn.scan(layer, inputs, initial_carry=carry, implementation=implementation)

    results, pull_back = jax.vjp(scan, *primals)
    return results, pull_back(cotangents)


def error(got, truth):
    """The worst of any array, as a share of its largest value, or of 1."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(truth), strict=True)
    errors = [np.abs(np.asarray(a) - b).max() / np.abs(b).max(initial=1) for a, b in pairs]
    return np.max([ROUNDING, *errors])


@pytest.mark.parametrize(("form", "size"), matrix(CELLS, SIZES, quick=[("elman", "one unit")]))
def test_no_engine_is_much_further_from_float64_than_autodiff(form, size):
    hidden, time, activation_fn = SIZES[size]
    options, ratios = {"activation_fn": activation_fn}, []
    for seed in range(DATA_SETS):
        case = Case(form, (2,), time, hidden, hidden, flags=(), cell_options=options, seed=seed)
        layer = jax.tree.map(with_gain, case.layer)
        operands = (layer, case.carry, case.inputs), (case.d_carry, case.d_outputs)
        with jax.enable_x64():
            wide = jax.tree.map(lambda array: array.astype(np.float64), operands)
            truth = jax.device_get(both_passes("autodiff", *wide))
        yardstick, *errors = (
            error(both_passes(name, *operands), truth) for name in ("autodiff", "xla", "kernel")
        )
        ratios.append(np.divide(errors, yardstick))

    # One rounding at the wrong moment can decide a data set, for any engine, but not their mean.
    assert np.max(ratios) < 20
    assert np.exp(np.log(ratios).mean(0)).max() < 2
