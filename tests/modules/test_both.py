"""What holds for the NNX and the Linen modules alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.cases import Case, assert_close, assert_same_bits, uses_kernel
from tests.matrices import matrix
from tests.modules.frameworks import each_framework
from tests.test_own_cells import ExponentialLSTM

INPUTS = Case("gru", batch=(4,), flags=()).inputs
LENGTHS = np.array([7, 1, 3, 6])
LIVE = np.arange(7)[:, None] < LENGTHS[:, None, None]
BIASES = {"bias_init": jax.nn.initializers.normal(0.5)}


def call(bound, *args, **options):
    return jax.jit(lambda params: bound.apply(params, *args, **options))(bound.params)


@pytest.mark.sample(1)
@each_framework
def test_any_layer_as_a_module_matches_the_oracle(framework):
    """The case has NaN in its padding, a row of length 0, two batch axes, and a GRU's `b_h`."""
    case = Case(("stack", ("bidirectional", "lstm", "gru"), "elman"), batch=(2, 3), hidden=4)
    bound = framework(framework.ours.Recurrent(case.layer, return_carry=True))

    @jax.jit
    def both_passes(params, carry, inputs):
        def run(params, carry, inputs):
            return bound.apply(params, inputs, initial_carry=carry, **case.options)

        results, pull_back = jax.vjp(run, params, carry, inputs)
        d_params, *others = pull_back((case.d_carry, case.d_outputs))
        return results, bound.layer(d_params), others

    assert_close(both_passes(bound.params, case.carry, case.inputs), case.expected())


OPTIONS = {
    "Elman": {"activation_fn": jax.nn.relu, "use_bias": False},
    "GRU": {"reset_after": False, "gate_fn": jax.nn.hard_sigmoid, "recurrent_dropout": 0.1},
    "LSTM": {
        "peephole": True,
        "proj_features": 2,
        "forget_bias": 1,
        "cell_clip": 2,
        "zoneout": 0.1,
    },
}


@pytest.mark.sample(1)
@each_framework
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_reaches_the_cell(framework, name):
    expected = getattr(jaxrnn, f"{name}Cell").init(jax.random.key(0), 3, 5, **OPTIONS[name])
    for kind, example in [(name, [INPUTS]), (f"{name}Cell", [None, INPUTS])]:
        bound = framework(framework.make(kind, 5, **OPTIONS[name]), *example)
        layer = bound.layer(bound.params)
        assert jax.tree.structure(layer) == jax.tree.structure(expected)
        assert jax.tree.leaves(jax.tree.map(np.shape, layer)) == jax.tree.leaves(
            jax.tree.map(np.shape, expected)
        )


@pytest.mark.slow
@each_framework
def test_a_stack_is_a_scan_of_its_layer_on_the_kernel(framework):
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.5, **BIASES}
    bound = framework(framework.make("GRU", 4, **options))
    layer = bound.layer(bound.params)
    assert [type(part) for part in layer.layers] == [jaxrnn.Bidirectional] * 2
    assert np.any(layer.layers[1].backward.b_h)
    quiet = call(bound, INPUTS, deterministic=True)
    assert_same_bits(quiet, jaxrnn.scan(layer, INPUTS, deterministic=True)[1])
    assert not np.allclose(call(bound, INPUTS), quiet)
    assert uses_kernel(bound.apply, bound.params, INPUTS)


@pytest.mark.sample(1)
@each_framework
@pytest.mark.parametrize("name", ["LSTM", "GRU", "Elman"])
def test_a_cell_inside_flaxs_rnn_and_bidirectional(framework, name):
    flax = framework.flax
    rnns = [flax.RNN(framework.make(f"{name}Cell", hidden, **BIASES)) for hidden in (4, 5)]
    theirs = framework(flax.Bidirectional(*rnns, return_carry=True))
    ours = framework(
        flax.Bidirectional(*(framework.make(name, h) for h in (4, 5)), return_carry=True)
    )

    def train(bound):
        def loss(params):
            carry, outputs = bound.apply(params, INPUTS, seq_lengths=jnp.asarray(LENGTHS))
            return jnp.sin(outputs * LIVE).sum(), (carry, outputs * LIVE)

        params = jax.tree.structure(bound.params).unflatten(jax.tree.leaves(theirs.params))
        return jax.jit(jax.grad(loss, has_aux=True))(params)

    assert_close(train(ours), train(theirs))


@pytest.mark.sample(1)
@each_framework
@pytest.mark.parametrize("lengths", [None, LENGTHS.reshape(2, 2)], ids=["dense", "ragged"])
def test_outputs_in_reading_order_as_flax_gives_them(framework, lengths):
    options = {"reverse": True, "keep_order": False, "time_major": True}
    theirs = framework(framework.flax.RNN(framework.make("GRUCell", 4), **options))
    ours = framework(framework.make("GRU", 4, **options))
    ours.params = jax.tree.structure(ours.params).unflatten(jax.tree.leaves(theirs.params))
    inputs = np.moveaxis(INPUTS.reshape(2, 2, 7, 3), 2, 0)
    live = 1 if lengths is None else np.arange(7)[:, None, None, None] < lengths[..., None]
    expected = call(theirs, jnp.asarray(inputs), seq_lengths=lengths) * live
    assert_close(call(ours, inputs, seq_lengths=lengths), expected)


@each_framework
def test_an_own_cell_steps_with_resets(framework):
    cell, reset = ExponentialLSTM.init(jax.random.key(0), 3, 4), np.arange(4) % 2 == 0
    carry, frame = jaxrnn.scan(cell, INPUTS)[0], INPUTS[:, 0]
    bound = framework(framework.ours.RecurrentCell(cell), None, frame)
    assert_close(
        call(bound, carry, frame, reset=reset), jaxrnn.step(cell, carry, frame, reset=reset)
    )


@pytest.mark.sample(1)
@each_framework
@pytest.mark.parametrize("hidden", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_merge_and_residual(framework, hidden):
    options = {"num_layers": 2, "bidirectional": True, "merge": "mean", "residual": True}
    bound, expected = framework(framework.make("Elman", hidden, **options, **BIASES)), INPUTS
    for layer in bound.layer(bound.params).layers:
        adds = expected.shape[-1] == hidden
        both = layer.layer if adds else layer
        forward = jaxrnn.scan(both.forward, expected)[1]
        backward = jaxrnn.scan(both.backward, expected, reverse=True)[1]
        expected = (forward + backward) / 2 + (expected if adds else 0)
    assert_close(call(bound, INPUTS), expected)


MODERN = ["MinGRU", "MinLSTM", "SLSTM", "LayerNormGRU", "LayerNormLSTM", "LRU", "RGLRU"]


@pytest.mark.sample(1)
@each_framework
@pytest.mark.parametrize("name", matrix(MODERN, quick=["RGLRU"]))
def test_a_modern_cell_in_both_modules(framework, name):
    cell = getattr(jaxrnn, f"{name}Cell").init(jax.random.key(0), 4, 4)
    inputs = jnp.asarray(np.concatenate([INPUTS, INPUTS[::-1, :, :1]], -1))

    def gradient(run, weights):
        return jax.jit(jax.grad(lambda weights: jnp.sin(run(weights, inputs)).sum()))(weights)

    expected = gradient(lambda *args: jaxrnn.scan(*args)[1], cell)
    whole = framework(framework.ours.Recurrent(cell), inputs)
    assert_close(whole.layer(gradient(whole.apply, whole.params)), expected)
    assert uses_kernel(whole.apply, whole.params, inputs)
    steps = framework(framework.flax.RNN(framework.ours.RecurrentCell(cell)), inputs)
    weights = jax.tree.leaves(gradient(steps.apply, steps.params))
    assert_close(whole.layer(jax.tree.structure(whole.params).unflatten(weights)), expected)


@each_framework
def test_carry_init(framework):
    cell = framework.make("LSTMCell", 4, proj_features=2, carry_init=jax.nn.initializers.ones)
    rnn = framework(framework.flax.RNN(cell))
    ones = np.ones((4, 4), np.float32), np.ones((4, 2), np.float32)
    assert_close(call(rnn, INPUTS), call(rnn, INPUTS, initial_carry=ones))


# Faults of other tools. The first test above has three more.


@each_framework
def test_one_length_is_not_broadcast_over_a_batch(framework):
    with pytest.raises(ValueError, match=r"`seq_lengths` .* \(4,\), got \(1,\)"):
        call(framework(framework.make("GRU", 4)), INPUTS, seq_lengths=np.array([3]))


@each_framework
def test_a_bfloat16_carry_meets_float32_weights(framework):
    narrow = jnp.full((4, 5), 0.5, jnp.bfloat16)
    for module in framework.make("GRU", 5), framework.flax.RNN(framework.make("GRUCell", 5)):
        bound = framework(module)
        expected = call(bound, INPUTS, initial_carry=jnp.float32(narrow))
        assert_close(call(bound, INPUTS, initial_carry=narrow), expected, 2e-2)


@pytest.mark.sample(2)
@each_framework
@pytest.mark.parametrize(
    ("options", "given", "expected"),
    [
        ({"dtype": jnp.bfloat16}, jnp.float32, jnp.bfloat16),
        ({"param_dtype": jnp.bfloat16}, jnp.bfloat16, jnp.bfloat16),
        ({"param_dtype": jnp.bfloat16}, jnp.float32, jnp.float32),
        ({}, jnp.bfloat16, jnp.float32),
    ],
)
def test_dtypes(framework, options, given, expected):
    bound, inputs = framework(framework.make("GRU", 4, **options)), INPUTS.astype(given)
    layer = bound.layer(bound.params)
    assert layer.w_h.dtype == options.get("param_dtype", jnp.float32)
    assert_same_bits(call(bound, inputs), jaxrnn.scan(layer, inputs.astype(expected))[1])
    rnn = framework(framework.flax.RNN(framework.make("GRUCell", 4, **options)))
    assert jax.eval_shape(rnn.apply, rnn.params, inputs).dtype == expected


@pytest.mark.sample(2)
@each_framework
@pytest.mark.parametrize("in_flaxs_rnn", [False, True], ids=["module", "cell"])
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_the_default_carry_on_a_mesh(framework, in_flaxs_rnn, manual):
    make = framework.make
    bound = framework(framework.flax.RNN(make("LSTMCell", 4)) if in_flaxs_rnn else make("LSTM", 4))

    def gradient(apply):
        return jax.jit(jax.grad(lambda *args: jnp.sin(apply(*args)).sum()))

    expected = gradient(bound.apply)(bound.params, INPUTS)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        mapped = jax.shard_map(bound.apply, in_specs=(P(), P("data")), out_specs=P("data"))
        operands = jax.device_put(bound.params, P()), jax.device_put(INPUTS, P("data"))
        assert_close(gradient(mapped if manual else bound.apply)(*operands), expected)
