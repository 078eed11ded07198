"""Which initial states `from_onnx` may leave out."""

import numpy as np
import pytest

from jaxrnn import interop
from tests.interop.common import BATCH, FEATURES, HIDDEN, assert_close, assert_same, run
from tests.interop.onnx_models import (
    export,
    helper,
    joined,
    loop_of,
    model_of,
    nodes_of,
    recurrent,
    run_model,
    tensor,
)

NODE, WEIGHTS, FED = recurrent("GRU")
(LAYER,) = interop.from_onnx(model_of([NODE], WEIGHTS))
START = FED["h"]
GIVEN = {"X": FED["X"], "lens": FED["lens"], "given": -START, "flag": np.array(True)}
GIVEN |= {"index": np.array([0])}
STORED = WEIGHTS | {"start": START, "zeros": 0 * START, "matrix": WEIGHTS["R"][0, :HIDDEN]}
STORED |= {"zero": np.float32(0), "first": np.array([[0]])}


def branching(then, otherwise):
    graphs = {
        f"{side}_branch": model_of(nodes_of(f"{side} = Identity {name}"), {}, None, [side]).graph
        for side, name in [("then", then), ("else", otherwise)]
    }
    return [helper.make_node("If", ["flag"], ["h"], **graphs)]


def model_with(state):
    nodes = nodes_of(state) if isinstance(state, str) else state
    return model_of([*nodes, NODE], STORED, GIVEN, ["Y", "h"])


def check_refused(model):
    with pytest.raises(ValueError, match=r"`initial_h`.*`ignore_initial_state=True`"):
        interop.from_onnx(model)
    assert_same(interop.from_onnx(model, ignore_initial_state=True), [LAYER])


BLANK = "shape = Shape given; blank = ConstantOfShape shape"


@pytest.mark.parametrize(
    "state",
    [
        "h = Sub start start",
        "h = Sub given given",
        "h = Mul given zero",
        f"{BLANK}; h = Add blank zeros",
        f"{BLANK}; product = MatMul blank matrix; h = Tanh product",
        f"{BLANK}; h = Div blank start",
        "h = Where flag zeros zero",
        branching("zeros", "zeros"),
    ],
)
def test_zeros_are_left_out(state):
    model = model_with(state)
    (layer,), (y, _) = interop.from_onnx(model), run_model(model, GIVEN)
    assert_close(run(layer)[1], joined(y))


@pytest.mark.parametrize(
    "state",
    [
        "h = Identity given",
        "product = MatMul given matrix; sum = Add product start; h = Tanh sum",
        "row = Gather start index; h = MatMul row matrix",
        "h = Where flag given zeros",
        branching("given", "zeros"),
    ],
)
def test_a_state_from_the_inputs_is_the_callers(state):
    model = model_with(state)
    (layer,), (y, h) = interop.from_onnx(model), run_model(model, GIVEN)
    assert_close(run(layer, h[0])[1], joined(y))


@pytest.mark.parametrize(
    "state",
    [
        f"{BLANK}; h = Add start blank",
        f"{BLANK}; h = Sigmoid blank",
        f"{BLANK}; h = ScatterND blank first start",
        "shape = Shape given; spread = Expand start shape; h = Tanh spread",
        "nothing = Mul given zero; h = Add start nothing",
        "h = Tanh start",
        "h = CastLike start given",
        "h = RandomNormalLike given",
        "h = Gather start index",
        "h = Where flag start given",
        "both = Concat given start; h = Identity both",
        branching("start", "given"),
    ],
)
def test_a_state_of_the_models_own_is_not_lost_unasked(state):
    check_refused(model_with(state))


def test_a_sparse_state():
    model = model_of([NODE], WEIGHTS)
    values, indices = tensor(np.float32([1]), "h"), tensor(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, START.shape))
    check_refused(model)


def looping(op, first, handed_on):
    """A loop that runs the node twice, and carries its state."""
    nodes = [NODE, *nodes_of(f"next = Identity {handed_on}")]
    return model_of(loop_of(op, nodes, first, "h"), STORED, GIVEN, ["last"])


@pytest.mark.parametrize("op", ["Loop", "Scan"])
def test_a_state_that_a_loop_carries(op):
    for first, carry in ("zeros", None), ("given", GIVEN["given"][0]):
        model = looping(op, first, "Y_h")
        (layer,), (last,) = interop.from_onnx(model), run_model(model, GIVEN)
        assert_close(run(layer, run(layer, carry)[0])[0], last[0])
    check_refused(looping(op, "start", "Y_h"))
    check_refused(looping(op, "zeros", "start"))


def test_a_long_chain_of_shared_values():
    chain = "; ".join(f"v{i + 1} = Max v{i} v{i}" for i in range(1500))
    check_refused(model_with(f"{BLANK}; v0 = Add blank start; {chain}; h = Identity v1500"))


def test_what_pytorch_exports():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self, begin):
            super().__init__()
            self.encoder, self.decoder = (torch.nn.GRU(FEATURES, HIDDEN) for _ in range(2))
            self.start, self.begin = torch.nn.Parameter(torch.tensor(START[:, :1])), begin

        def forward(self, x):
            return self.decoder(x, self.begin(self, x))[0]

    learned = Model(lambda model, x: model.start + x.new_zeros(1, x.size(1), HIDDEN))
    model = export(learned, FED["X"])
    with pytest.raises(ValueError, match="`ignore_initial_state=True`"):
        interop.from_onnx(model)
    (decoder,) = interop.from_onnx(model, ignore_initial_state=True)
    outputs = run(decoder, START[0, [0] * BATCH], lengths=None)[1]
    assert_close(outputs, learned(torch.tensor(FED["X"])).swapaxes(0, 1))

    encoded = Model(lambda model, x: model.encoder(x)[1])
    encoder, decoder = interop.from_onnx(export(encoded, FED["X"]))
    outputs = run(decoder, run(encoder, lengths=None)[0], lengths=None)[1]
    assert_close(outputs, encoded(torch.tensor(FED["X"])).swapaxes(0, 1))
