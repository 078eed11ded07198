"""Against Flax's own cells, and imported layers in our modules."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from jaxrnn import interop
from tests.interop.common import (
    FEATURES,
    HIDDEN,
    INPUTS,
    LENGTHS,
    LIVE,
    Draw,
    assert_close,
    assert_same,
    run,
)

both = pytest.mark.parametrize("api", [linen, nnx], ids=["linen", "nnx"])


def make(api, name, **options):
    if api is linen:
        return getattr(linen, name)(HIDDEN, **options)
    cell_type, draw = getattr(nnx, name), Draw(len(options))
    cell = nnx.eval_shape(lambda: cell_type(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(cell)
    return nnx.merge(graph, jax.tree.map(lambda weight: jax.device_put(draw(*weight.shape)), state))


def with_variables(module):
    if not isinstance(module, linen.Module):
        return module, None
    shapes, draw = jax.eval_shape(module.init, jax.random.key(0), INPUTS), Draw()
    return module, jax.tree.map(lambda weight: draw(*weight.shape), shapes)


def check(ours, module, variables=None):
    carry = Draw(2).carry(ours)
    plain = jax.tree.map(
        lambda n: tuple(n) if isinstance(n, tuple) else n,
        carry,
        is_leaf=lambda n: isinstance(n, jaxrnn.LSTMCarry),
    )
    options = {"initial_carry": jax.device_put(plain), "seq_lengths": LENGTHS, "return_carry": True}
    with jax.disable_jit():
        call = module if variables is None else module.bind(variables)
        final, outputs = call(jax.device_put(INPUTS), **options)
    assert_close(run(ours, carry), (final, outputs * LIVE[..., None]))


def send(api, ours, **options):
    made = interop.to_flax(ours, linen=api is linen, **options)
    return made if api is linen else (made, None)


@pytest.mark.sample(2)
@both
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTMCell", {"activation_fn": jax.nn.soft_sign}),
        ("OptimizedLSTMCell", {}),
        ("GRUCell", {"gate_fn": jax.nn.hard_sigmoid}),
        ("SimpleCell", {"residual": True}),
    ],
)
def test_a_cell_comes_in_and_goes_back(api, name, options):
    module, variables = with_variables(api.RNN(make(api, name, **options)))
    ours = interop.from_flax(module, variables)
    check(ours, module, variables)
    assert_same(interop.from_flax(module.cell, variables and variables["params"]["cell"]), ours)
    back = send(api, ours, cell=True, optimized=name != "LSTMCell")
    assert type(back[0]) is type(module.cell)
    assert_same(interop.from_flax(*back), ours)


@pytest.mark.sample(1)
@both
def test_directions_come_in(api):
    lstm, gru, simple = (make(api, f"{name}Cell") for name in ("OptimizedLSTM", "GRU", "Simple"))
    for module in (
        api.RNN(gru, reverse=True, keep_order=True),
        api.Bidirectional(api.RNN(lstm, reverse=True), api.RNN(gru)),
        api.Bidirectional(api.RNN(gru), api.RNN(gru)),
        api.Bidirectional(api.RNN(gru), api.Bidirectional(api.RNN(lstm), api.RNN(simple))),
    ):
        theirs = with_variables(module)
        check(interop.from_flax(*theirs), *theirs)


@both
def test_two_biases_and_directions_go_out(api):
    draw = Draw()
    b_h = draw(3 * HIDDEN) * (np.arange(3 * HIDDEN) < (3 if api is linen else 2) * HIDDEN)
    gru = draw.cell("GRU", biases=1, b_h=b_h)
    for ours in (
        jaxrnn.Bidirectional(draw.cell("LSTM", forget_bias=1.0), gru),
        jaxrnn.Reversed(draw.cell("Elman", biases=0)),
    ):
        check(ours, *send(api, ours))


def test_linen_parameters_as_models_hold_them():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, inputs):
            boxed = linen.with_partitioning(linen.initializers.zeros, (None, None))
            return linen.RNN(linen.GRUCell(HIDDEN, kernel_init=boxed))(inputs)

    model, variables = with_variables(Model())
    rnn, params = linen.RNN(linen.GRUCell(HIDDEN)), variables["params"]["GRUCell_0"]
    ours = interop.from_flax(rnn, params)
    assert_close(run(ours, lengths=None)[1], model.apply(variables, INPUTS))
    assert_same(interop.from_flax(rnn.bind({"params": {"cell": params}})), ours)
    with pytest.raises(ValueError, match="pass the part that is this module's"):
        interop.from_flax(rnn, variables)
    with pytest.raises(ValueError, match="needs its `variables`"):
        interop.from_flax(rnn)
    with pytest.raises(ValueError, match=r"`ir/kernel` must have shape \(2, 7\)"):
        interop.from_flax(linen.GRUCell(7), params)


def test_what_cannot_come_in_is_named():
    rnn = nnx.RNN(make(nnx, "GRUCell"))
    with pytest.raises(ValueError, match="`merge_fn`"):
        interop.from_flax(nnx.Bidirectional(rnn, rnn, merge_fn=jax.numpy.subtract))
    with pytest.raises(TypeError, match="MGUCell"):
        interop.from_flax(linen.RNN(linen.MGUCell(HIDDEN)), {})
    ones = with_variables(linen.RNN(linen.GRUCell(HIDDEN, carry_init=linen.initializers.ones)))
    with pytest.raises(ValueError, match="`carry_init` is not zeros"):
        interop.from_flax(*ones)
    check(interop.from_flax(*ones, ignore_initial_state=True), *ones)


def test_one_cell_is_not_given_the_parameters_of_two():
    _, variables = with_variables(
        linen.Bidirectional(*(linen.RNN(linen.GRUCell(HIDDEN)) for _ in range(2)))
    )
    rnn = linen.RNN(linen.GRUCell(HIDDEN))
    with pytest.raises(ValueError, match="share one cell"):
        interop.from_flax(linen.Bidirectional(rnn, rnn), variables)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (nnx.LoRALinear, {"lora_rank": 1}, r"overrides `Linear\.__call__`"),
        (nnx.LinearGeneral, {}, "`dense_i` must be an `nnx.Linear`"),
        (nnx.Linear, {"dot_general": lambda *a, **k: jax.lax.dot_general(*a, **k).round()}, "dot_"),
        (nnx.Linear, {"promote_dtype": lambda a, dtype: [x.round() for x in a]}, "promote_dtype"),
        (nnx.Linear, {}, "`dense_i/kernel` has a shape but no values"),
    ],
)
def test_a_replaced_dense_layer_is_refused(kind, options, message):
    cell = make(nnx, "SimpleCell")
    cell.dense_i = nnx.eval_shape(lambda: kind(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=message):
        interop.from_flax(cell)


def test_a_subclass_with_a_start_of_its_own():
    class Renamed(linen.GRUCell):
        pass

    class Ones(linen.GRUCell):
        @linen.nowrap
        def initialize_carry(self, rng, input_shape):
            return 1 + super().initialize_carry(rng, input_shape)

    ones = with_variables(linen.RNN(Ones(HIDDEN)))
    with pytest.raises(ValueError, match=r"overrides `GRUCell\.initialize_carry`"):
        interop.from_flax(*ones)
    expected = interop.from_flax(*with_variables(linen.RNN(Renamed(HIDDEN))))
    assert_same(interop.from_flax(*ones, ignore_initial_state=True), expected)


def test_what_cannot_go_out_is_named():
    draw = Draw()
    for ours, message in [
        (draw.cell("GRU"), "`nnx.GRUCell` has no `b_hn`"),
        (draw.cell("GRU", reset_after=False), "`reset_after`"),
        (draw.cell("LSTM", cell_clip=1.0), "`cell_clip`"),
        (draw.cell("LSTM", recurrent_dropout=0.5), "`recurrent_dropout=0.5`"),
        (jaxrnn.Stack([draw.cell("LSTM"), draw.cell("LSTM", HIDDEN)]), "`Stack`"),
    ]:
        with pytest.raises(ValueError, match=message):
            interop.to_flax(ours)


@pytest.mark.slow
def test_an_imported_layer_is_fine_tuned_in_our_modules():
    draw = Draw()
    shapes = {"weight_ih": [FEATURES], "weight_hh": [HIDDEN], "bias_ih": [], "bias_hh": []}
    state = {f"{name}_l0": draw(3 * HIDDEN, *shape) for name, shape in shapes.items()}
    layer, sgd = interop.from_torch(state), optax.sgd(0.1)

    def loss(call):
        return (call(INPUTS, seq_lengths=LENGTHS) ** 2).mean()

    module = jaxrnn.nnx.Recurrent(layer)
    optimizer = nnx.Optimizer(module, sgd, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(loss)(m)))(module, optimizer)

    twin = jaxrnn.linen.Recurrent(layer)
    variables = twin.init(jax.random.key(0), INPUTS)
    assert_same(twin.layer_from(variables["params"]), layer)
    grads = jax.jit(jax.grad(lambda v: loss(twin.bind(v))))(variables)
    tuned = optax.apply_updates(variables, sgd.update(grads, sgd.init(variables))[0])

    assert_close(module.layer, twin.layer_from(tuned["params"]))
    assert np.mean(run(module.layer)[1] ** 2) < np.mean(run(layer)[1] ** 2)
    after = interop.to_torch_state_dict(module.layer)
    assert all((after[name] != state[name]).all() for name in state)
