"""On a GPU an affine cycle is an associative scan. Here its export runs on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import assert_close, assert_same_bits, normal
from tests.matrices import matrix

KEY, WIDTH = jax.random.key(0), 4


def own(step, start=lambda _: jnp.ones(WIDTH)):
    weights = normal(np.random.default_rng(0), WIDTH, WIDTH)
    return jaxrnn.FunctionCell(step, start, weights, np.zeros(WIDTH, np.float32))


def smoother(w, carry, x):
    """A level feeds a second one through a tanh, and the last input is kept."""
    level, slow, last = carry
    level = level + jax.nn.sigmoid(x @ w) * (x - last - level) / 2
    slow = jnp.where(x > 1, 0, 0.5 * slow - jnp.tanh(level))
    return (level, slow, x), slow * level


CELLS = {
    "minGRU": lambda: jaxrnn.MinGRUCell.init(KEY, WIDTH, 5),
    "minLSTM": lambda: jaxrnn.MinLSTMCell.init(KEY, WIDTH, 5),
    "LRU": lambda: jaxrnn.LRUCell.init(KEY, WIDTH, 3),
    "RG-LRU": lambda: jaxrnn.RGLRUCell.init(KEY, WIDTH, WIDTH),
    "own": lambda: own(smoother, lambda w: (w[0], w[1], w[2])),
}


def for_a_gpu(function, *args):
    """The results, and whether the program has a loop."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=anywhere)(
        *args
    )
    return exported.call(*args), "stablehlo.while" in exported.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "time", "reverse"),
    [
        *matrix(CELLS, [13], [False, True], quick=[("own", 13, False)]),
        *matrix(["minGRU", "LRU", "RG-LRU"], [100_000], [False]),
    ],
)
def test_both_passes_have_no_loop_and_match_the_sequential_scan(name, time, reverse):
    cell, rng = CELLS[name](), np.random.default_rng(0)
    mask, reset = rng.random((3, time)) < 0.8, rng.random((3, time)) < min(0.2, 10 / time)
    mask[1] = False
    inputs = np.where(mask[..., None], normal(rng, 3, time, WIDTH), np.nan)

    def scan(cell, inputs, implementation="auto"):
        options = {"reverse": reverse, "implementation": implementation}
        return jaxrnn.scan(cell, inputs, mask=mask, reset=reset, **options)

    def draw(result):
        return normal(rng, *result.shape).astype(result.dtype)

    cotangents = jax.tree.map(draw, jax.eval_shape(scan, cell, inputs))

    def train(implementation):
        results, pull_back = jax.vjp(lambda *args: scan(*args, implementation), cell, inputs)
        both = results, pull_back(cotangents)
        return [part for a in jax.tree.leaves(both) for part in (a.real, a.imag)]

    got, has_loop = for_a_gpu(lambda: train("auto"))
    assert not has_loop
    assert_close(got, jax.jit(lambda: train("xla"))(), 1e-5 if time < 100 else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", matrix(["minGRU", "LRU"], quick=["minGRU"]))
def test_no_nan_crosses_a_reset_in_either_pass(name):
    cell, inputs = CELLS[name](), normal(np.random.default_rng(0), 2, 12, WIDTH)
    reset, spoilt = np.isin(np.arange(24).reshape(2, 12), [4, 8]), inputs.copy()
    spoilt[0, 5] = np.nan

    def both_passes(inputs):
        outputs, pull_back = jax.vjp(lambda x: jaxrnn.scan(cell, x, reset=reset)[1], inputs)
        return jnp.stack([outputs[..., :WIDTH], *pull_back(outputs)])

    clean, got = (np.array(for_a_gpu(both_passes, x)[0]) for x in (inputs, spoilt))
    assert np.isnan(got[:, 0, 5:8]).all()
    clean[:, 0, 4:8] = got[:, 0, 4:8] = 0
    assert_same_bits(got, clean)


@pytest.mark.parametrize(
    "step",
    [
        lambda w, h, x: (h * h / 2 + x, h),
        lambda w, h, x: (jnp.where(h > 0, h, 0) + x, h),
        lambda w, h, x: (x / h, h),
        lambda w, h, x: (h[::-1] + x, h),
        lambda w, h, x: (h @ w + x, h),
    ],
)
def test_any_other_cycle_keeps_its_loop(step):
    forward = jax.jit(lambda x: jaxrnn.scan(own(step), x))
    lowered = forward.trace(np.ones((20, WIDTH), np.float32)).lower(lowering_platforms=("cuda",))
    assert "stablehlo.while" in lowered.as_text()
