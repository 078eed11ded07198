"""`RNN` around Flax's cells and users' own, against Flax's `RNN`."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.cases import assert_close, assert_same_bits, normal
from tests.matrices import matrix
from tests.modules.flax_cells import (
    HIDDEN,
    INPUTS,
    LENGTHS,
    as_function,
    assert_like_flax,
    built_in,
    own,
)
from tests.modules.frameworks import NNX, Linen, each_framework

BOTH, EITHER, RNG, KEY = [NNX, Linen], [False, True], np.random.default_rng(3), jax.random.key(0)
RAGGED = {"seq_lengths": LENGTHS, "return_carry": True}
CELLS = ["GRUCell", "LSTMCell", "OptimizedLSTMCell", "SimpleCell"]
slow = pytest.mark.slow


def dropping(cell, h):
    return cell.drop(h) + 0.5 * cell.drop(h, broadcast_dims=(0,))


def noisy_rnn(framework, kind, after=dropping, *, each_step=True, **options):
    if framework is Linen:
        options["split_rngs"] = {"params": False, "dropout": each_step}
    elif not each_step:
        options["broadcast_rngs"] = "dropout"
    return kind(own(framework, after), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "name"),
    matrix(BOTH, CELLS, quick=[(NNX, "OptimizedLSTMCell")]) + matrix([Linen], ["MGUCell"]),
)
def test_flaxs_dense_cells_run_on_the_kernel(framework, name):
    engine = assert_like_flax(framework, lambda kind: kind(built_in(framework, name)), **RAGGED)
    assert engine == "kernel"


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("framework", "time_major", "order", "ragged"),
    matrix(
        BOTH,
        EITHER,
        ["forward", "reading", "kept"],
        EITHER,
        quick=[(NNX, False, "kept", True), (Linen, True, "reading", True)],
    ),
)
def test_every_option_with_dropout_and_a_random_start(framework, time_major, order, ragged):
    options = {"reverse": order != "forward", "keep_order": order == "kept", "unroll": 2}
    engine = assert_like_flax(
        framework,
        lambda kind: noisy_rnn(framework, kind, **options),
        INPUTS.swapaxes(0, 1) if time_major else INPUTS,
        time_major=time_major,
        **RAGGED if ragged else {},
    )
    assert engine == "kernel"


@slow
@each_framework
def test_one_dropout_mask_for_all_steps(framework):
    make = functools.partial(noisy_rnn, framework, each_step=False)
    assert assert_like_flax(framework, make, **RAGGED) == "kernel"


@slow
@each_framework
@pytest.mark.parametrize("batch", [(), (1,), (2, 1, 3)])
def test_any_batch_axes_and_masks_for_each_gate(framework, batch):
    def after(cell, h):
        return cell.drop(jnp.stack([h, -h / 2])).sum(0)

    make, inputs = functools.partial(noisy_rnn, framework, after=after), normal(RNG, *batch, 4, 3)
    carry = normal(RNG, *batch, HIDDEN)
    assert assert_like_flax(framework, make, inputs, initial_carry=carry) == "kernel"


@slow
@each_framework
def test_the_key_for_the_carry_comes_from_the_call(framework):
    def run(kind):
        params, rest, call = as_function(kind(own(framework)), INPUTS)
        given = {"rngs": nnx.Rngs(7)} if framework is NNX else {"init_key": jax.random.key(7)}
        return call(params, rest, jnp.asarray(INPUTS), **given)[0]

    assert_close(run(framework.ours.RNN), run(framework.flax.RNN))


@slow
@each_framework
def test_inside_flaxs_bidirectional(framework):
    def make(kind):
        rnns = noisy_rnn(framework, kind), noisy_rnn(framework, kind)
        return framework.flax.Bidirectional(*rnns, merge_fn=jnp.subtract)

    assert assert_like_flax(framework, make, **RAGGED) == "kernel"


@slow
@each_framework
@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
def test_bfloat16(framework, param_dtype):
    def make(kind):
        init = {"recurrent_kernel_init": jax.nn.initializers.normal(0.3)}
        return kind(
            built_in(framework, "GRUCell", dtype=jnp.bfloat16, param_dtype=param_dtype, **init)
        )

    assert assert_like_flax(framework, make, tolerance=6e-2, **RAGGED) == "kernel"


@slow
@each_framework
def test_jaxrnns_own_cell_modules(framework):
    engine = assert_like_flax(framework, lambda kind: kind(framework.make("GRUCell", 4)), **RAGGED)
    assert engine == "kernel"


@each_framework
def test_masks_and_resets_against_a_loop_over_the_cell(framework):
    """A reset goes to the cell's own start, which here is random, and not to `initial_carry`."""
    rnn, carry = framework.ours.RNN(own(framework), checkpoint_every=4), normal(RNG, 4, HIDDEN)
    params, rest, call = as_function(rnn, INPUTS)
    mask, reset = RNG.random((2, 4, 6)) < np.array([0.7, 0.3])[:, None, None]
    reset &= mask
    holed = np.where(mask[..., None], INPUTS, np.nan)
    got, _ = call(params, rest, holed, initial_carry=carry, mask=mask, reset=reset)

    if framework is NNX:
        cell, start = rnn.cell, rnn.cell.initialize_carry((4, 3), nnx.RngStream(0, tag="carry"))
    else:
        cell, start = (
            rnn.cell.bind({"params": params["cell"]}),
            rnn.cell.initialize_carry(KEY, (4, 3)),
        )
    for time in range(6):
        stepped, _ = cell(np.where(reset[:, time, None], start, carry), INPUTS[:, time])
        carry = np.where(mask[:, time, None], stepped, carry)
        assert_close(got["state"][:, time], carry * mask[:, time, None])


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_nnx_cell_with_partitioned_weights(axis_type):
    def make(kind, init):
        return kind(nnx.GRUCell(3, 4, kernel_init=init, rngs=nnx.Rngs(0)))

    init = nnx.initializers.normal(0.5)
    expected = make(nnx.RNN, init)(jnp.asarray(INPUTS))
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,))):
        rnn = make(jaxrnn.nnx.RNN, nnx.with_partitioning(init, (None, "model")))
        assert rnn.cell.dense_i.kernel[...].sharding.spec == P(None, "model")
        assert_close(nnx.jit(lambda rnn: rnn(INPUTS))(rnn), expected)


@slow
def test_init_gives_flaxs_outputs_too():
    rngs = {"params": KEY, "dropout": jax.random.key(1)}
    got, expected = (
        noisy_rnn(Linen, kind).init_with_output(rngs, jnp.asarray(INPUTS))
        for kind in (jaxrnn.linen.RNN, linen.RNN)
    )
    assert_same_bits(got[1], expected[1])
    assert_close(got[0], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("framework", matrix(BOTH, quick=[Linen]))
def test_eager_calls_compile_once_and_keep_no_stale_value(framework, caplog):
    scale = [1.0]
    rnn = noisy_rnn(
        framework, framework.ours.RNN, lambda cell, h: scale[0] * cell.drop(jax.nn.relu(h))
    )
    params, rest, call = as_function(rnn, INPUTS)
    first = call(params, rest, INPUTS)[0]["state"]
    gc.collect()
    with jax.log_compiles():
        assert_same_bits(call(params, rest, INPUTS)[0]["state"], first)
    assert "Compiling" not in caplog.text
    scale[0] = 2.0
    assert_close(call(params, rest, INPUTS)[0]["state"][:, 0], 2 * first[:, 0])


@slow
@each_framework
def test_a_traced_value_that_the_cell_closes_over_gets_its_gradient(framework):
    params, _, _ = as_function(framework.flax.RNN(own(framework)), INPUTS)

    def loss(scale, kind):
        rnn = kind(own(framework, lambda cell, h: scale * h))
        if framework is Linen:
            rnn = rnn.bind({"params": params})
        return rnn(jnp.asarray(INPUTS))["sum"].sum()

    with jax.checking_leaks():
        got = jax.grad(loss)(0.7, framework.ours.RNN)
    assert_close(got, jax.grad(loss)(0.7, framework.flax.RNN))


@slow
@each_framework
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_on_a_mesh(framework, way):
    rnn = framework.ours.RNN(built_in(framework, "GRUCell", activation_fn=jax.nn.relu))
    params, rest, call = as_function(rnn, INPUTS)

    def apply(params, inputs):
        return call(params, rest, inputs)[0]

    def gradient(apply):
        return jax.jit(jax.grad(lambda *args: jnp.sin(apply(*args)).sum()))

    inputs = np.concatenate([INPUTS, -INPUTS])
    expected = gradient(apply)(params, inputs)
    axis_type = AxisType.Auto if way == "auto" else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        if way == "shard_map":
            apply = jax.shard_map(apply, in_specs=(P(), P("data")), out_specs=P("data"))
        operands = jax.device_put(params, P()), jax.device_put(inputs, P("data"))
        assert_close(gradient(apply)(*operands), expected)
        (choice,) = jaxrnn.which_engines(apply, *operands)
        assert (choice.cell, choice.engine) == (
            "FunctionCell",
            "xla" if way == "auto" else "kernel",
        )


def test_a_plain_jit_may_close_over_an_nnx_module_that_is_given_its_carry():
    rnn = jaxrnn.nnx.RNN(built_in(NNX, "SimpleCell"))
    (choice,) = jaxrnn.which_engines(lambda x: rnn(x, initial_carry=np.ones((4, 5))), INPUTS)
    assert choice.engine == "kernel"
