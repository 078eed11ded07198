"""Recurrent layers that are written in other operators, beside a proper node."""

import numpy as np
import pytest

from jaxrnn import interop
from tests.interop.common import FEATURES, HIDDEN, assert_close, assert_same, run
from tests.interop.onnx_models import (
    export,
    helper,
    joined,
    loop_of,
    model_of,
    nodes_of,
    recurrent,
    run_model,
)

NODE, WEIGHTS, FED = recurrent("GRU")
STORED = WEIGHTS | {"U": WEIGHTS["R"][0, :HIDDEN], "half": np.float32(0.5)}
each_loop = pytest.mark.parametrize("op", ["Loop", "Scan"])


def beside_a_node(op, step, inner=()):
    """The node, and a loop whose `step` takes the state `s` to `next`."""
    loop = loop_of(op, [*inner, *nodes_of(step)], "h", "s")
    return model_of([NODE, *loop], STORED, FED, ["Y", "last"])


def check_first(layers, model):
    assert_close(run(layers[0], FED["h"][0])[1], joined(run_model(model, FED)[0]))


@each_loop
@pytest.mark.parametrize(
    "step",
    [
        "product = MatMul s U; sum = Add product Y_h; next = Tanh sum",
        "kept = Mul s half; next = Add kept Y_h",
    ],
)
def test_a_layer_that_is_a_loop_is_not_skipped_unasked(op, step):
    model = beside_a_node(op, step)
    with pytest.raises(ValueError, match=rf"{op} node 'upper'.*`from_keras`.*`ignore_loops=True`"):
        interop.from_onnx(model)
    check_first(interop.from_onnx(model, ignore_loops=True), model)
    del model.graph.node[0]
    with pytest.raises(ValueError, match=r"no LSTM, GRU or RNN node.*`from_keras`"):
        interop.from_onnx(model)


@each_loop
def test_a_loop_that_only_collects_is_no_layer(op):
    model = beside_a_node(op, "product = MatMul Y_h U; term = Tanh product; next = Add s term")
    check_first(interop.from_onnx(model), model)


@each_loop
def test_a_loop_around_a_node(op):
    inner = [helper.make_node("GRU", [*NODE.input[:-1], "s"], ["", "new"], hidden_size=HIDDEN)]
    for step in "next = MatMul new U", "kept = Mul s half; next = Add kept new":
        model = beside_a_node(op, step, inner)
        outer, looped = layers = interop.from_onnx(model)
        check_first(layers, model)
        assert_same(looped, outer)
    with pytest.raises(ValueError, match=f"{op} node 'upper'"):
        interop.from_onnx(beside_a_node(op, "product = MatMul s U; next = Add product new", inner))


def pytorch_model(head):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.cell = nn.LSTM(FEATURES, HIDDEN), nn.GRUCell(HIDDEN, HIDDEN)
            self.first, self.second = nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, HIDDEN)

        def forward(self, x):
            h = None
            for frame in self.rnn(x)[0]:
                h = head(self, frame, frame if h is None else h)
            return h

    return Model()


@pytest.mark.parametrize("folded", [True, False])
def test_an_unrolled_cell_is_not_skipped_unasked(folded):
    module = pytorch_model(lambda model, x, h: model.cell(x, h))
    model = export(module, FED["X"], do_constant_folding=folded)
    with pytest.raises(ValueError, match=r"unrolled.*`from_torch`.*`ignore_loops=True`"):
        interop.from_onnx(model)
    assert_same(interop.from_onnx(model, ignore_loops=True), [interop.from_torch(module.rnn)])


@pytest.mark.parametrize(
    "head",
    [
        lambda model, x, h: h + model.first(x).tanh(),
        lambda model, x, h: h + model.second(model.first(h).relu()),
    ],
    ids=["a head for each frame", "a block that is shared"],
)
def test_a_matrix_that_is_only_used_again_is_no_layer(head):
    module = pytorch_model(head)
    assert_same(interop.from_onnx(export(module, FED["X"])), [interop.from_torch(module.rnn)])
