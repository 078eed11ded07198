"""What needs no framework: state dicts of arrays, carries, and their errors."""

import inspect

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn import interop
from tests.interop.common import BATCH, HIDDEN, Draw, assert_same
from tests.programs import python

draw = Draw()
GRU, LSTM = draw.cell("GRU"), draw.cell("LSTM")
DEEP = jaxrnn.Stack([draw.both_ways("LSTM"), draw.both_ways("LSTM", 2 * HIDDEN)], dropout=0.25)
STATE = interop.to_torch_state_dict(GRU)


@pytest.mark.slow
def test_arrays_are_converted_without_importing_a_framework():
    program = """
import sys, jaxrnn
cell = jaxrnn.interop.from_torch({"weight_ih": [[1.0]] * 3, "weight_hh": [[2.0]] * 3})
print(*jaxrnn.interop.to_torch_state_dict(cell), *sys.modules)
"""
    printed = set(python("-c", program).stdout.split())
    assert "weight_hh_l0" in printed
    assert not {"torch", "keras", "onnx", "flax"} & printed


def test_a_round_trip_through_a_file(tmp_path):
    state = interop.to_torch_state_dict(DEEP, prefix="encoder.rnn")
    assert state["encoder.rnn.weight_ih_l1_reverse"].flags.c_contiguous  # As safetensors needs.
    np.savez(tmp_path / "model.npz", **state, **{"head.weight": np.ones(3, int)})
    with np.load(tmp_path / "model.npz") as file:
        assert_same(interop.from_torch(file, dropout=0.25), DEEP)


def test_the_activation_of_a_plain_rnn_is_asked_for():
    cell = draw.cell("Elman", activation_fn=jax.nn.relu)
    state = interop.to_torch_state_dict(cell, cell=True)
    for wrong in None, "gelu":
        with pytest.raises(ValueError, match='`nonlinearity` must be "tanh" or "relu"'):
            interop.from_torch(state, nonlinearity=wrong)
    assert_same(interop.from_torch(state, nonlinearity="relu"), cell)
    with pytest.raises(ValueError, match="is for a plain RNN"):
        interop.from_torch(STATE, nonlinearity="relu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias_hh_l0": None}, r"lacks \['bias_hh_l0'\]"),
        ({"weight_ih_l0": None}, r"lacks \['weight_ih_l0'\]"),
        ({"weight_ih_l2": draw(15, 5)}, "lacks .*weight_ih_l1.* unknown .*weight_ih_l2"),
        ({"weight_hh_l0_reverse": draw(15, 5)}, "lacks .*weight_ih_l0_reverse"),
        ({"weight_hh_l0_scale": draw(1)}, "unknown .*weight_hh_l0_scale"),
        ({"norm.weight": draw(15), "gain": draw(1)}, r"unknown \['gain', 'norm.weight'\]"),
        ({"h0": draw(5)}, r"unknown \['h0'\].*leave it out"),
        ({"inner.weight_ih": draw(15, 2)}, r"unknown \['inner.weight_ih'\]"),
        ({"weight_hh_l0": draw(5, 15)}, r"`weight_hh_l0` has shape \(5, 15\)"),
        ({"weight_ih_l0": draw(20, 2)}, r"`weight_ih_l0` must have shape \(15, 2\)"),
        ({"weight_ih_l0": draw(15)}, "`weight_ih_l0` must be a matrix"),
        ({"bias_ih_l0": draw(5)}, r"`bias_ih_l0` must have shape \(15,\)"),
        ({"weight_ih_l0": np.ones((15, 2), np.int8)}, "`weight_ih_l0` is int8.*quantised"),
        ({"bias_ih_l0": "text"}, "`bias_ih_l0` must be a rectangular array"),
    ],
)
def test_a_damaged_state_dict(change, message):
    with pytest.raises(ValueError, match=message):
        interop.from_torch({k: v for k, v in (STATE | change).items() if v is not None}, prefix="")


@pytest.mark.parametrize("prefix", ["model.rnn.", "rnn_"])
def test_only_keys_under_the_prefix_are_the_layers(prefix):
    state = interop.to_torch_state_dict(GRU, prefix=prefix)
    state |= interop.to_torch_state_dict(LSTM, prefix=f"{prefix[:-1]}_2_")
    state |= dict.fromkeys([f"{prefix[:-1]}_norm.weight", "model.gain", "step", 0], draw(3))
    assert_same(interop.from_torch(state, prefix=prefix), GRU)
    with pytest.raises(ValueError, match=rf"unknown \['{prefix}gain'\]"):
        interop.from_torch(state | {f"{prefix}gain": draw(3)}, prefix=prefix)


def test_a_file_is_never_unpickled(tmp_path):
    with pytest.raises(TypeError, match="Files are not opened here"):
        interop.from_torch(tmp_path / "model.pt")


class Own(jaxrnn.GRUCell):
    pass


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (draw.cell("GRU", reset_after=False), "`reset_after`"),
        (draw.cell("GRU", zoneout=0.1), "`zoneout"),
        (draw.cell("GRU", gate_fn=jax.nn.hard_sigmoid), "`gate_fn`"),
        (draw.cell("LSTM", activation_fn=jax.nn.relu), "`activation_fn`"),
        (draw.cell("Elman", activation_fn=jax.nn.elu), "`activation_fn`"),
        (draw.cell("LSTM", cell_clip=3.0), "`cell_clip`"),
        (draw.cell("LSTM", peephole=draw(3, HIDDEN)), "`peephole`"),
        (draw.cell("LSTM", w_proj=draw(HIDDEN, HIDDEN)), "`w_proj` that narrows"),
        (Own(GRU.w_x, GRU.w_h), "`Own`"),
        (jaxrnn.Reversed(GRU), "`Reversed`"),
        (jaxrnn.Bidirectional(GRU, LSTM), "are alike"),
        (jaxrnn.Stack([GRU, draw.cell("GRU", HIDDEN, 3)]), "are alike"),
        (jaxrnn.Stack([GRU, draw.both_ways("GRU", HIDDEN)]), "bidirectional or none"),
    ],
)
def test_what_pytorch_cannot_hold_is_named(layer, message):
    with pytest.raises(ValueError, match=message):
        interop.to_torch_state_dict(layer)


def test_states_in_the_wrong_form():
    h = draw(1, BATCH, HIDDEN)
    for layer, state, message in [
        (GRU, h[0], "pass `cell=True`"),
        (GRU, (h, h), "must be one tensor"),
        (LSTM, h, r"must be `\(h, c\)`"),
        (LSTM, jaxrnn.LSTMCarry(h, h), "in jaxrnn's order already"),
        (LSTM, (h, h[..., 1:]), r"must be an array of shape"),
        (DEEP, (h, h), "starting with 4"),
        (jaxrnn.Bidirectional(GRU, LSTM), h, "must be alike"),
    ]:
        with pytest.raises(ValueError, match=message):
            interop.carry_from_torch(layer, state)
    with pytest.raises(ValueError, match="must hold 2 array"):
        interop.carry_from_keras(LSTM, [h[0]])


SWITCHES = [
    (name, option.name)
    for name, function in inspect.getmembers(interop, inspect.isfunction)
    for option in inspect.signature(function).parameters.values()
    if isinstance(option.default, bool)
]


@pytest.mark.parametrize(("name", "switch"), SWITCHES)
def test_a_switch_given_as_text_is_refused(name, switch):
    with pytest.raises(TypeError, match=f"`{switch}` must be True or False"):
        getattr(interop, name)(GRU, **{switch: "false"})


def test_a_prefix_must_be_a_name():
    with pytest.raises(TypeError, match="`prefix` must be a name"):
        interop.to_torch_state_dict(GRU, prefix=None)
