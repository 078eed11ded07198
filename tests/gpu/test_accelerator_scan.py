"""The scan as it is arranged for GPUs and TPUs."""

import flax.linen
import jax
import jax.numpy as jnp
import pytest

import jaxrnn
from tests.cases import Case, assert_close
from tests.gpu import h100

STEPS = 16
OPTIONS = {"extra_shapes": {"peephole": (3, 19), "w_proj": (19, 5)}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "case", "options"),
    [
        ("cuda", Case("lstm", time=11, cell_options=OPTIONS), {}),
        ("tpu", Case("gru_before", batch=(2, 3), time=11), {"reverse": True}),
        ("cuda", Case("gru", time=0), {}),
    ],
)
def test_the_exported_training_step_matches_the_oracle(platform, case, options):
    anywhere = [jax.export.DisabledSafetyCheck.platform()]  # So that a CPU may run it.
    train = jax.jit(lambda: case.run(**options))
    exported = jax.export.export(train, platforms=[platform], disabled_checks=anywhere)()
    assert_close(exported.call(), case.expected(**options))


def launches_in_training(apply, weights, dtype):
    """Those of the forward loop and of the backward loop."""
    train = jax.grad(lambda *args: jnp.sin(apply(*args)).sum(), (0, 1))
    inputs, lengths = jnp.zeros((32, STEPS, 48), dtype), jnp.zeros(32, int)
    forward, backward = h100.launches(h100.compiled_text(train, weights, inputs, lengths))
    return forward, backward


@h100.needs_compiler
@pytest.mark.parametrize(
    ("ours", "theirs", "dtype"),
    [
        (jaxrnn.LSTMCell, flax.linen.OptimizedLSTMCell, jnp.float32),
        (jaxrnn.GRUCell, flax.linen.GRUCell, jnp.bfloat16),
    ],
)
def test_a_step_on_an_h100_has_one_product_and_fewer_launches_than_flax(ours, theirs, dtype):
    key, module = jax.random.key(0), flax.linen.RNN(theirs(128, dtype=dtype))
    loops = launches_in_training(
        lambda cell, inputs, lengths: jaxrnn.scan(cell, inputs, seq_lengths=lengths)[1],
        jax.eval_shape(lambda: ours.init(key, 48, 128)),
        dtype,
    )
    flax_loops = launches_in_training(
        lambda weights, inputs, lengths: module.apply(weights, inputs, seq_lengths=lengths),
        jax.eval_shape(module.init, key, jnp.zeros((1, 1, 48), dtype)),
        dtype,
    )
    for loop in loops:
        assert sum("gemm" in line.split("=")[0] or "cublas" in line for line in loop) == STEPS
        assert len(loop) <= 5 * STEPS < min(map(len, flax_loops))
