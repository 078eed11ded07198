import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from jaxrnn.nnx import GRU, LSTM, Elman, GRUCell, Recurrent
from tests.cases import Case, assert_close, assert_same_bits, uses_kernel

KEY, INPUTS = jax.random.key(0), Case("gru", flags=()).inputs


def load(module, layer):
    """Copies a layer's weights into a module of the same form."""
    params = jax.tree.leaves(module.weights, is_leaf=lambda node: isinstance(node, nnx.Param))
    for param, weight in zip(params, jax.tree.leaves(layer), strict=True):
        param[...] = weight
    return module


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("kind", "options", "form", "biases"),
    [
        (LSTM, {}, "lstm", ("b_x",)),
        (GRU, {}, "gru", ("b_x", "b_h")),
        (GRU, {"reset_after": False, "use_bias": False}, "gru_before", ()),
        (Elman, {}, "elman", ("b_x",)),
    ],
)
def test_values_and_gradients_match_the_oracle(kind, options, form, biases):
    case = Case(form, biases=biases)
    module = load(kind(3, 19, rngs=nnx.Rngs(0), **options), case.layer)

    def loss(module):
        results = module(
            case.inputs, initial_carry=case.carry, return_carry=True, reverse=True, **case.options
        )
        cotangents = case.d_carry, np.where(case.live[..., None], case.d_outputs, 0)
        return optax.tree.vdot(results, cotangents), results

    gradients, results = nnx.jit(nnx.grad(loss, has_aux=True))(module)
    nnx.update(module, gradients)
    assert_close((results, module.layer), case.expected(reverse=True)[:3])


@pytest.mark.parametrize("reverse", [False, True])
def test_it_replaces_flax_rnn(reverse):
    cell = nnx.OptimizedLSTMCell(3, 6, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    theirs = nnx.RNN(cell, return_carry=True, reverse=reverse, keep_order=True)
    ours = LSTM(3, 6, return_carry=True, reverse=reverse, rngs=nnx.Rngs(1))
    load(ours, [cell.dense_i.kernel[...], cell.dense_h.kernel[...], cell.dense_h.bias[...]])
    lengths = np.array([7, 1, 3, 6, 2])
    carry, outputs = theirs(INPUTS, seq_lengths=jnp.asarray(lengths))
    live = np.arange(7)[:, None] < lengths[:, None, None]
    assert_close(ours(INPUTS, seq_lengths=lengths), (carry, outputs * live))


def test_a_stack_has_the_names_shapes_and_carry_that_are_documented():
    module = Elman(3, 4, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
    shapes = {path: param.shape for path, param in nnx.to_flat_state(nnx.state(module))}
    assert shapes == {
        ("weights", "layers", index, direction, name): shape
        for index, features in enumerate([3, 8])
        for direction in ("forward", "backward")
        for name, shape in [("w_x", (features, 4)), ("w_h", (4, 4)), ("b_x", (4,))]
    }
    assert (
        len(
            {
                float(cell.w_h[0, 0])
                for pair in module.layer.layers
                for cell in (pair.forward, pair.backward)
            }
        )
        == 4
    )
    carry, outputs = module(INPUTS, return_carry=True)
    assert jax.tree.map(jnp.shape, carry) == (((5, 4), (5, 4)),) * 2
    assert_same_bits((carry, outputs), jaxrnn.scan(module.layer, INPUTS))


def test_a_call_overrides_the_constructor():
    module = GRU(3, 4, time_major=True, return_carry=True, rngs=nnx.Rngs(0))
    carry, outputs = module(INPUTS.swapaxes(0, 1))
    assert carry.shape == (5, 4)
    assert_close(module(INPUTS, time_major=False, return_carry=False), outputs.swapaxes(0, 1))


def test_dropout_obeys_train_and_eval():
    module = GRU(3, 4, num_layers=2, dropout=0.5, rngs=nnx.Rngs(params=0, dropout=1))
    call, quiet = nnx.jit(lambda module: module(INPUTS)), module(INPUTS, deterministic=True)
    assert (call(module) != call(module)).any()
    assert_close(call(nnx.view(module, deterministic=True)), quiet)
    module.eval()
    assert_close(call(module), quiet)
    module.train()
    assert not np.allclose(call(module), quiet)


def test_plain_jit_may_close_over_a_module_and_gets_the_kernel():
    module = LSTM(3, 4, rngs=nnx.Rngs(0))
    assert uses_kernel(lambda inputs: module(inputs), INPUTS)


def test_noise_may_come_from_the_call():
    module = Recurrent(jaxrnn.GRUCell.init(jax.random.key(0), 3, 4, zoneout=0.5))
    with pytest.raises(ValueError, match=r"`zoneout=0.5`, so it needs `rngs`.*eval"):
        module(INPUTS)
    first, again, other = (module(INPUTS, rngs=nnx.Rngs(dropout=seed)) for seed in (0, 0, 1))
    assert_same_bits(first, again)
    assert (first != other).any()


def test_a_cell_in_flaxs_rnn_obeys_train_and_eval():
    rnn = nnx.RNN(GRUCell(3, 4, zoneout=0.5, rngs=nnx.Rngs(0)))
    assert (rnn(INPUTS) != rnn(INPUTS)).any()
    rnn.eval()
    assert_close(rnn(INPUTS), jaxrnn.scan(rnn.cell.layer, INPUTS, deterministic=True)[1])


def test_an_ensemble_under_nnx_vmap():
    members = nnx.vmap(lambda key: LSTM(3, 4, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))
    gradient = nnx.grad(lambda module: jnp.sin(module(INPUTS)).sum())
    alone = [gradient(LSTM(3, 4, rngs=nnx.Rngs(key))) for key in jax.random.split(KEY, 2)]
    assert_close(nnx.jit(nnx.vmap(gradient))(members), jax.tree.map(lambda *a: np.stack(a), *alone))


def test_an_abstract_module_has_the_same_graph():
    graph, _ = nnx.split(nnx.eval_shape(lambda: GRU(3, 4, num_layers=2, rngs=nnx.Rngs(0))))
    module = GRU(3, 4, num_layers=2, rngs=nnx.Rngs(1))
    assert graph == nnx.graphdef(module)
    assert_same_bits(nnx.merge(graph, nnx.state(module))(INPUTS), module(INPUTS))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_partitioning_metadata(axis_type):
    plain = {"kernel_init": nnx.initializers.normal(0.5), "bias_init": nnx.initializers.normal(1)}
    expected = LSTM(3, 3, rngs=nnx.Rngs(0), **plain)(INPUTS)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,))):
        module = LSTM(
            3,
            3,
            kernel_init=nnx.with_partitioning(plain["kernel_init"], (None, "model")),
            bias_init=nnx.with_partitioning(plain["bias_init"], ("model",)),
            recurrent_kernel_metadata={"out_sharding": (None, "model")},
            rngs=nnx.Rngs(0),
        )
        specs = [P(None, "model"), P(None, "model"), P("model")]
        assert [weight.sharding.spec for weight in jax.tree.leaves(module.layer)] == specs
        assert_close(nnx.jit(lambda module: module(INPUTS))(module), expected)
