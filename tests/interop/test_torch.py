"""Against PyTorch itself."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import interop
from tests.interop.common import (
    BATCH,
    FEATURES,
    HIDDEN,
    INPUTS,
    LENGTHS,
    STEPS,
    Draw,
    assert_close,
    assert_same,
    run,
)

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported:UserWarning")

DEEP = {"num_layers": 2, "bidirectional": True}


def make(name, **options):
    module, draw = getattr(nn, name)(FEATURES, HIDDEN, **options).eval(), Draw()
    module.load_state_dict(
        {k: torch.tensor(draw(*v.shape)) for k, v in module.state_dict().items()}
    )
    return module


def draw_state(module):
    cells, draw = module.num_layers * (1 + module.bidirectional), Draw(2)
    h = torch.tensor(draw(cells, BATCH, module.proj_size or HIDDEN))
    return (h, torch.tensor(draw(cells, BATCH, HIDDEN))) if module.mode == "LSTM" else h


def run_packed(module, state, inputs=None):
    inputs = torch.tensor(INPUTS) if inputs is None else inputs
    packed = nn.utils.rnn.pack_padded_sequence(inputs, LENGTHS.tolist(), True, False)
    outputs, state = module(packed, state)
    return state, nn.utils.rnn.pad_packed_sequence(outputs, True, total_length=STEPS)[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {}),
        ("LSTM", DEEP | {"proj_size": 3, "dropout": 0.25}),
        ("LSTM", {"bias": False, "num_layers": 2}),
        ("GRU", DEEP),
        ("GRU", {"bias": False}),
        ("RNN", {"bidirectional": True}),
        ("RNN", {"nonlinearity": "relu", "num_layers": 3}),
    ],
    ids=str,
)
def test_a_module_comes_in_and_goes_back(name, options):
    module = make(name, **options)
    layer, state = interop.from_torch(module), draw_state(module)
    final, expected = run_packed(module, state)
    carry, outputs = run(layer, interop.carry_from_torch(layer, state))
    assert_close((interop.carry_to_torch(layer, carry), outputs), (final, expected))

    back = interop.to_torch(layer, batch_first=False)
    assert repr(back) == repr(module)
    assert all(weight.requires_grad for weight in back.parameters())
    assert_same(dict(back.state_dict()), dict(module.state_dict()))
    assert_close(run_packed(back.eval(), state), (final, expected))


@pytest.mark.parametrize(
    ("name", "options"),
    [("LSTM", {"proj_size": 3}), ("GRU", {"bidirectional": True}), ("RNN", {"num_layers": 2})],
    ids=str,
)
def test_gradients(name, options):
    module, draw = make(name, **options), Draw(3)
    layer, state = interop.from_torch(module), draw_state(module)
    state, inputs = jax.tree.map(torch.Tensor.requires_grad_, (state, torch.tensor(INPUTS)))
    results = run_packed(module, state, inputs)
    d_state, d_outputs = cotangents = jax.tree.map(lambda t: torch.tensor(draw(*t.shape)), results)
    torch.autograd.backward(jax.tree.leaves(results), jax.tree.leaves(cotangents))

    @jax.jit
    def gradients(cotangents, *primals):
        def scan(layer, carry, inputs):
            return jaxrnn.scan(layer, inputs, initial_carry=carry, seq_lengths=LENGTHS)

        return jax.vjp(scan, *primals)[1](cotangents)

    carry, d_carry = (interop.carry_from_torch(layer, s) for s in (state, d_state))
    d_layer, d_carry, d_inputs = gradients((d_carry, d_outputs.numpy()), layer, carry, INPUTS)
    expected = {name: weight.grad for name, weight in module.named_parameters()}
    assert_close(interop.to_torch_state_dict(d_layer), expected)
    assert_close(interop.carry_to_torch(layer, d_carry), jax.tree.map(lambda t: t.grad, state))
    assert_close(d_inputs, inputs.grad)


@pytest.mark.parametrize(
    ("name", "options"),
    [("LSTMCell", {}), ("GRUCell", {"bias": False}), ("RNNCell", {"nonlinearity": "relu"})],
)
def test_a_cell_comes_in_and_goes_back(name, options):
    module, (h, c) = make(name, **options), torch.tensor(Draw(2)(2, BATCH, HIDDEN))
    cell, state = interop.from_torch(module), (h, c) if name == "LSTMCell" else h
    expected = module(torch.tensor(INPUTS[:, 0]), state)
    carry, _ = run(cell, interop.carry_from_torch(cell, state, cell=True), lengths=[1] * BATCH)
    assert_close(interop.carry_to_torch(cell, carry, cell=True), expected)
    assert_close(interop.to_torch(cell, cell=True)(torch.tensor(INPUTS[:, 0]), state), expected)


def test_forget_bias_and_missing_biases_go_out():
    draw = Draw()
    layer = jaxrnn.Stack(
        [draw.cell("LSTM", biases=0, forget_bias=1.5), draw.cell("LSTM", HIDDEN, biases=0)]
    )
    before = torch.get_rng_state()
    outputs, _ = interop.to_torch(layer)(torch.tensor(INPUTS))
    assert_close(run(layer, lengths=[STEPS] * BATCH)[1], outputs)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_part_of_a_model_and_of_its_safetensors_file(tmp_path):
    files = pytest.importorskip("safetensors.torch")
    parts = {"rnn": make("LSTM", **DEEP), "rnn2": make("GRU"), "head": nn.Linear(2, 3)}
    model = nn.ModuleDict(parts)
    files.save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    arrays = pytest.importorskip("safetensors.numpy").load_file(path)
    for source in model, model.state_dict(), files.load_file(path), arrays:
        assert_same(interop.from_torch(source, prefix="rnn"), interop.from_torch(model["rnn"]))
        assert_same(interop.from_torch(source, prefix="rnn2."), interop.from_torch(model["rnn2"]))
        with pytest.raises(ValueError, match=r"`prefix` must be one of \['rnn.', 'rnn2.'\]"):
            interop.from_torch(source)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_keep_their_values(dtype):
    module = make("GRU").to(getattr(torch, dtype))
    layer = interop.from_torch(module)
    assert {str(weight.dtype) for weight in jax.tree.leaves(layer)} == {dtype}
    assert_same(dict(interop.to_torch(layer).state_dict()), dict(module.float().state_dict()))


def test_float64_survives_where_jax_has_it():
    module = nn.GRU(FEATURES, HIDDEN, dtype=torch.float64)
    with jax.enable_x64():
        back = interop.to_torch(interop.from_torch(module))
    assert_same(dict(back.state_dict()), dict(module.state_dict()))


def test_the_two_sides_share_no_memory():
    module = make("RNN")
    layer, expected = interop.from_torch(module), interop.from_torch(make("RNN"))
    with torch.no_grad():
        for weight in [*module.parameters(), *interop.to_torch(layer).parameters()]:
            weight.zero_()
    assert_same(layer, expected)


def test_a_parametrised_weight_is_read_as_it_is_used():
    module = nn.utils.parametrizations.weight_norm(make("GRU"), "weight_hh_l0")
    with torch.no_grad():
        module.parametrizations.weight_hh_l0.original0.mul_(2)
    assert_close(run(interop.from_torch(module))[1], run_packed(module, None)[1])


@pytest.mark.parametrize("training", [True, False])
def test_reading_spectral_norm_leaves_the_module_as_it_was(training):
    torch.manual_seed(0)
    module = nn.utils.parametrizations.spectral_norm(make("GRU"), "weight_hh_l0").train(training)
    with torch.no_grad():  # So that the power iteration has far to go.
        module.parametrizations.weight_hh_l0.original.add_(torch.tensor(Draw(4)(15, HIDDEN)))
    before = copy.deepcopy(dict(module.state_dict()))
    layer = interop.from_torch(module)
    assert_same(dict(module.state_dict()), before)
    assert {part.training for part in module.modules()} == {training}
    assert_close(run(layer)[1], run_packed(module.eval(), None)[1])


def test_dropout_on_a_weight_is_not_frozen_in():
    module = make("GRU")
    nn.utils.parametrize.register_parametrization(module, "weight_hh_l0", nn.Dropout())
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match="`weight_hh_l0` is random"):
        interop.from_torch(module.train())
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(run(interop.from_torch(module.eval()))[1], run_packed(module, None)[1])


@pytest.mark.parametrize("level", [0, 1])
def test_a_state_dict_with_a_parametrised_level_is_refused(level):
    module = make("GRU", num_layers=2, bias=False)
    for name in "weight_ih", "weight_hh":
        nn.utils.parametrizations.weight_norm(module, f"{name}_l{level}")
    with pytest.raises(ValueError, match=rf"unknown .*parametrizations\.weight_hh_l{level}"):
        interop.from_torch(module.state_dict())
    assert_close(run(interop.from_torch(module))[1], run_packed(module, None)[1])

    state = nn.ModuleDict({"normed": module, "plain": make("LSTM")}).state_dict()
    with pytest.raises(ValueError, match=r"must be one of \['normed.', 'plain.'\]"):
        interop.from_torch(state)
    assert_same(interop.from_torch(state, prefix="plain"), interop.from_torch(make("LSTM")))


def test_a_module_that_was_changed_after_it_was_made():
    module = make("RNN")
    module.nonlinearity = "relu"  # PyTorch goes on with tanh.
    assert_close(run(interop.from_torch(module))[1], run_packed(module, None)[1])

    usual = module.forward
    module.forward = lambda inputs: usual(2 * inputs)
    with pytest.raises(ValueError, match=r"overrides `RNN\.forward`"):
        interop.from_torch(module)
    module.forward = usual
    assert_same(interop.from_torch(module), interop.from_torch(make("RNN")))

    shortened = make("GRU", num_layers=2)
    shortened.num_layers = 1
    with pytest.raises(ValueError, match=r"'weight_ih_l1'.* leave unused"):
        interop.from_torch(shortened)


def test_a_hook_for_all_modules_is_refused():
    hooks = nn.modules.module
    for register in hooks.register_module_forward_hook, hooks.register_module_forward_pre_hook:
        with register(lambda *_: None), pytest.raises(ValueError, match="has a forward hook"):
            interop.from_torch(make("GRU"))


def test_modules_that_compute_something_else_are_refused():
    class Doubled(nn.GRU):
        def forward(self, inputs):
            return super().forward(2 * inputs)

    with pytest.raises(ValueError, match=r"overrides `GRU\.forward`"):
        interop.from_torch(Doubled(2, 3))

    class Wrapped(nn.GRU):
        def __call__(self, inputs):
            return super().__call__(2 * inputs)

    with pytest.raises(ValueError, match=r"overrides `GRU\.__call__`"):
        interop.from_torch(Wrapped(2, 3))
    pruned = pytest.importorskip("torch.nn.utils.prune").identity(make("GRU"), "weight_hh_l0")
    with pytest.raises(ValueError, match="`weight_hh_l0` is set by a hook"):
        interop.from_torch(pruned)
    with pytest.raises(ValueError, match="weight_hh_l0_orig"):
        interop.from_torch(pruned.state_dict())
    for register in nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook:
        register(hooked := make("GRU"), lambda *_: None)
        with pytest.raises(ValueError, match="has a forward hook"):
            interop.from_torch(hooked)
    with pytest.raises(ValueError, match="has a shape but no values"):
        interop.from_torch(nn.GRU(2, 3, device="meta"))
    with pytest.raises(ValueError, match="Found no LSTM"):
        interop.from_torch(nn.Linear(2, 3))
    with pytest.raises(ValueError, match="the module's is 'tanh'"):
        interop.from_torch(make("RNN"), nonlinearity="relu")


def test_dropout_goes_out_unless_deterministic():
    draw = Draw()
    layer = jaxrnn.Stack([draw.cell("GRU", recurrent_dropout=0.5), draw.cell("GRU", HIDDEN)], 0.5)
    with pytest.raises(ValueError, match=r"`recurrent_dropout=0.5`.*`deterministic=True`"):
        interop.to_torch(layer)
    assert_close(run(layer)[1], run_packed(interop.to_torch(layer, deterministic=True), None)[1])


def test_a_state_without_a_batch_axis():
    module = make("LSTM", num_layers=2)
    layer, (_, state) = interop.from_torch(module), module(torch.tensor(INPUTS[0]))
    carry = interop.carry_from_torch(layer, state)
    assert_same(carry[1], jaxrnn.LSTMCarry(c=state[1][1].detach(), h=state[0][1].detach()))
    assert_close(interop.carry_to_torch(layer, jax.tree.map(jnp.asarray, carry)), state)
    assert np.shape(carry[0].h) == (HIDDEN,)
