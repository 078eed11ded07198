"""Against ONNX Runtime with random weights, and against ONNX's own node tests."""

import functools
import importlib
import pickle

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn import interop
from tests.interop.common import (
    BATCH,
    HIDDEN,
    INPUTS,
    LENGTHS,
    Draw,
    assert_close,
    assert_same,
    run,
)
from tests.interop.onnx_models import joined, model_of, onnx, recurrent, run_model

BOTH = {"direction": "bidirectional"}


def activations(names, alpha=(), beta=()):
    lists = {"activations": names.split(), "activation_alpha": alpha, "activation_beta": beta}
    return {name: values for name, values in lists.items() if values}


def check_export(layer, lengths=LENGTHS):
    model, carry = interop.to_onnx(layer, initial_carry=True), Draw(2).carry(layer)
    onnx.checker.check_model(model, full_check=True)
    arrays = [INPUTS, np.int32(lengths), *jax.tree.leaves(carry)]
    fed = dict(zip([value.name for value in model.graph.input], arrays, strict=True))
    outputs, *final = run_model(model, fed)
    assert_close(run(layer, carry, lengths=lengths), (final, outputs))
    return model


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"weights": "WR", "direction": "reverse"}),
        ("LSTM", {"weights": "WRBP"} | BOTH),
        ("LSTM", {"weights": "WRBP", "clip": 0.6} | BOTH),
        ("LSTM", {"weights": "WRBP", "input_forget": 1}),
        ("LSTM", {"input_forget": 1, "clip": 0.6}),
        ("LSTM", activations("HardSigmoid Elu LeakyRelu")),
        ("LSTM", activations("Sigmoid Softsign Softsign")),
        (
            "LSTM",
            BOTH
            | activations(
                "HardSigmoid Tanh Elu Sigmoid ScaledTanh Affine",
                [0.3, 0.7, 1.2, 0.5],
                [0.4, 0.8, 0.1],
            ),
        ),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1} | BOTH),
        ("GRU", {"linear_before_reset": 1, "clip": 0.6, "direction": "reverse"}),
        ("GRU", {"clip": 0.6, "weights": "WR"}),
        ("GRU", BOTH | activations("sigmoid softplus Sigmoid ThresholdedRelu", [0.2])),
        ("RNN", {"direction": "reverse"}),
        ("RNN", {"clip": 0.6} | activations("Relu Tanh")),
        ("RNN", BOTH | activations("Elu LeakyRelu", [0.7, 0.3])),
    ],
    ids=str,
)
def test_a_node_comes_in_and_goes_back(op, options):
    node, stored, fed = recurrent(op, **options)
    model = model_of([node], stored, fed, node.output)
    (layer,), (y, *final) = interop.from_onnx(model), run_model(model, fed)

    def as_carry(h, c=None):
        return interop.carry_from_torch(layer, h if c is None else (h, c))

    assert_close(run(layer, as_carry(fed["h"], fed.get("c"))), (as_carry(*final), joined(y)))
    (again,) = interop.from_onnx(check_export(layer))
    assert_same(again, layer)
    assert_same(pickle.loads(pickle.dumps(layer)), layer)
    assert hash(jax.tree.structure(again)) == hash(jax.tree.structure(layer))


@pytest.mark.parametrize(
    "options",
    [
        activations("Tanh LeakyRelu", [0.3]),
        activations("Elu Relu", [0.7]),
        activations("LeakyRelu HardSigmoid", [0.3, 0.4], [0.6]),
    ],
    ids=str,
)
def test_elman_directions_with_unlike_parameters_go_out_as_two_nodes(options):
    # As one node they abort ONNX Runtime 1.20 to 1.26, so only the export is run.
    node, stored, _ = recurrent("RNN", **BOTH, **options)
    (layer,) = interop.from_onnx(model_of([node], stored))
    halves = [layer.forward, jaxrnn.Reversed(layer.backward)]
    assert_same(interop.from_onnx(interop.to_onnx(layer)), halves)
    written = [n for n in check_export(layer).graph.node if n.op_type == "RNN"]
    for name, expected in options.items():
        lists = [a for n in written for a in n.attribute if a.name == name]
        got = [v for a in lists for v in (*a.floats, *map(bytes.decode, a.strings))]
        assert got == pytest.approx(expected)


def test_a_clipped_lstm_trains_by_default():
    node, stored, _ = recurrent("LSTM", "WRBP", clip=0.6)
    (cell,) = interop.from_onnx(model_of([node], stored))
    assert isinstance(cell, interop.OnnxLSTMCell)

    def loss(cell, implementation):
        _, outputs = jaxrnn.scan(cell, INPUTS, seq_lengths=LENGTHS, implementation=implementation)
        return (outputs * Draw()(*outputs.shape)).sum()

    gradient = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(gradient(cell, "auto"), gradient(cell, "autodiff"))


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_onnx_s_own_node_tests(op, monkeypatch):
    # Each module there registers its cases by calling `expect`.
    cases, module = [], importlib.import_module(f"onnx.backend.test.case.node.{op.lower()}")
    monkeypatch.setattr(module, "expect", lambda node, **case: cases.append((node, case)))
    for name in vars(exporter := getattr(module, op)):
        if name.startswith("export"):
            getattr(exporter, name)()
    assert len(cases) >= 4
    for node, case in cases:
        given = dict(zip(filter(None, node.input), case["inputs"], strict=True))
        (layer,) = interop.from_onnx(model_of([node], given))
        batch_first = any(a.name == "layout" and a.i for a in node.attribute)
        inputs = given["X"] if batch_first else given["X"].swapaxes(0, 1)
        carry, y = jaxrnn.scan(layer, inputs, implementation="autodiff")
        states = interop.carry_to_keras(layer, carry)
        arrays = 1 + (op == "LSTM")
        h, c = (np.stack(states[i::arrays], int(batch_first)) for i in (0, arrays - 1))
        y = y.reshape(*y.shape[:2], len(states) // arrays, -1)
        got = [y if batch_first else y.transpose(1, 2, 0, 3), h, c]
        assert_close(
            [a for a, name in zip(got, node.output, strict=False) if name], case["outputs"]
        )


def nested():
    draw, leaky = Draw(), functools.partial(jax.nn.leaky_relu, negative_slope=0.1)
    lstm = draw.cell("LSTM", forget_bias=1.0, peephole=draw(3, HIDDEN), recurrent_dropout=0.5)
    unlike = jaxrnn.Bidirectional(
        draw.cell("GRU", 10, gate_fn=jax.nn.hard_sigmoid),
        draw.cell("Elman", 10, activation_fn=leaky),
    )
    alike = jaxrnn.Bidirectional(lstm, draw.cell("LSTM", biases=0))
    return jaxrnn.Stack([alike, unlike, jaxrnn.Reversed(draw.both_ways("GRU", 10))], 0.5)


@pytest.mark.parametrize("lengths", [LENGTHS, [3, 0, 2], [0] * BATCH], ids=str)
def test_any_nest_of_layers_goes_out(lengths):
    model = check_export(nested(), lengths)
    kinds = [node.op_type for node in model.graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    assert kinds == ["LSTM", "GRU", "RNN", "GRU", "GRU"]


def test_the_inputs_and_outputs_of_a_model():
    layer = Draw().both_ways("LSTM")
    model = interop.to_onnx(layer)
    names = [value.name for value in model.graph.output]
    assert names == ["outputs", "final_c_0", "final_h_0", "final_c_1", "final_h_1"]
    outputs, *final = run_model(model, {"inputs": INPUTS, "sequence_lens": np.int32([3, 0, 2])})
    assert_close(run(layer, lengths=[3, 0, 2]), (final, outputs))

    model = interop.to_onnx(layer, time_major=True, sequence_lens=False)
    onnx.checker.check_model(model, full_check=True)
    outputs, *final = run_model(model, {"inputs": INPUTS.swapaxes(0, 1).copy()})
    assert_close(run(layer, lengths=None), (final, outputs.swapaxes(0, 1)))


def test_what_cannot_go_out_is_named():
    draw = Draw()
    for layer, message in [
        (draw.cell("LSTM", cell_clip=1.0), "`cell_clip`"),
        (draw.cell("LSTM", w_proj=draw(HIDDEN, 2)), "`w_proj`"),
        (draw.cell("GRU", zoneout=0.1), "`zoneout"),
        (draw.cell("GRU", gate_fn=jax.nn.silu), "`gate_fn=.*silu"),
    ]:
        with pytest.raises(ValueError, match=message):
            interop.to_onnx(layer)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("GRU", {"direction": "up"}, "`direction` must be one of"),
        ("GRU", {"direction": 1}, "`direction` must be of type STRING"),
        ("GRU", {"hidden_size": 4}, r"`W` must have shape \(1, 12, 2\)"),
        ("GRU", {"weights": "W"}, "`R` must be given"),
        ("GRU", {"input_forget": 1}, "`input_forget` is not supported"),
        ("GRU", {"clip": -1.0}, "`clip` must be positive"),
        ("GRU", activations("Sigmoid"), "`activations` must have 2 names"),
        ("RNN", activations("Swish"), "'Swish' is none of"),
        ("RNN", activations("ThresholdedRelu"), "needs a value in `activation_alpha`"),
        ("RNN", activations("Affine", [2.0]), "needs a value in `activation_beta`"),
        ("LSTM", {"input_forget": 1} | activations("Relu Tanh Tanh"), "only with Sigmoid"),
    ],
)
def test_what_cannot_come_in_is_named(op, options, message):
    node, stored, _ = recurrent(op, name="encoder", **options)
    with pytest.raises(ValueError, match=f"{op} node 'encoder'.*{message}"):
        interop.from_onnx(model_of([node], stored))
