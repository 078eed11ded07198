"""Where a model may keep its nodes and weights, and damaged files."""

import numpy as np
import pytest

from jaxrnn import interop
from tests.interop.common import FEATURES, HIDDEN, Draw, assert_close, assert_same, run
from tests.interop.onnx_models import (
    declare,
    export,
    helper,
    joined,
    model_of,
    onnx,
    recurrent,
    run_model,
    tensor,
)

NODE, STORED, FED = recurrent("GRU")
make = helper.make_node


def plain(stored=STORED):
    return interop.from_onnx(model_of([NODE], stored))


def without(name):
    return {key: value for key, value in STORED.items() if key != name}


def test_weights_in_constants_and_computed_from_them():
    w_t = STORED["W"].transpose(0, 2, 1)
    nodes = [
        make("Constant", [], ["B"], value=tensor(STORED["B"])),
        make("Constant", [], ["axes"], value_ints=[0]),
        make("Transpose", ["w_t"], ["W"], perm=[0, 2, 1]),
        make("Split", ["turned"], ["z", "n", "r"]),
        make("Concat", ["z", "r", "n"], ["flat"], axis=0),
        make("Unsqueeze", ["flat", "axes"], ["R"]),
    ]
    turned = STORED["R"].reshape(3, HIDDEN, HIDDEN)[[0, 2, 1]].reshape(-1, HIDDEN)
    assert_same(
        interop.from_onnx(model_of([*nodes, NODE], {"w_t": w_t, "turned": turned})), plain()
    )


def test_subgraphs_see_outer_names_and_shadow_them():
    _, other, _ = recurrent("GRU", seed=1)
    inner = model_of([NODE], {"W": other["W"]}).graph
    deep = model_of([make("Loop", ["n", ""], ["Y"], body=inner)], {"R": other["R"]}).graph
    branch = make("If", ["flag"], ["Z"], else_branch=deep, then_branch=model_of([NODE], {}).graph)
    expected = plain(other | {"B": STORED["B"]}) + plain() + plain()
    assert_same(interop.from_onnx(model_of([branch, NODE], STORED)), expected)

    shadowed = make("Loop", ["n", ""], ["Y"], body=model_of([NODE], {}, {"W": other["W"]}).graph)
    with pytest.raises(ValueError, match=r"weight `W` cannot be read.*not stored in the model"):
        interop.from_onnx(model_of([shadowed], STORED))


def test_a_node_in_a_local_function():
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("own", 1)]
    function = helper.make_function("own", "MyGRU", NODE.input, ["Y"], [NODE], opsets[:1])
    call = make("MyGRU", NODE.input, ["Y"], domain="own")
    model = model_of([call], STORED, FED, opset_imports=opsets, functions=[function])
    assert_same(interop.from_onnx(model), plain())


def test_files_and_external_data(tmp_path):
    model, path = model_of([NODE], STORED), tmp_path / "model.onnx"
    assert_same(interop.from_onnx(model.SerializeToString()), plain())
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_same(interop.from_onnx(path), plain())
    assert_same(interop.from_onnx(str(path)), plain())
    with pytest.raises(ValueError, match="`W` is external data that was not loaded"):
        interop.from_onnx(onnx.load(path, load_external_data=False))

    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(ValueError, match="is damaged"):
        interop.from_onnx(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"weights\.bin"):
        interop.from_onnx(path)
    with pytest.raises(FileNotFoundError):
        interop.from_onnx(tmp_path / "absent.onnx")


def test_a_file_cut_anywhere_is_called_damaged():
    whole = model_of([NODE], STORED).SerializeToString()
    for content in [b"not a model", *(whole[:size] for size in range(len(whole)))]:
        with pytest.raises(ValueError, match="is damaged, or is not an ONNX model"):
            interop.from_onnx(content)


def test_an_operator_whose_name_is_not_text():
    model = model_of([make("Identity", ["w"], ["W"]), NODE], without("W") | {"w": STORED["W"]})
    with pytest.raises(ValueError, match="Its weight `W` cannot be read"):
        interop.from_onnx(model.SerializeToString().replace(b"Identity", b"Id\xffntity"))


def test_a_damaged_tensor_or_node():
    model = model_of([NODE], STORED)
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(ValueError, match="The tensor `W` is damaged"):
        interop.from_onnx(model)
    turn = make("Transpose", ["w"], ["W"], perm=[7])
    with pytest.raises(ValueError, match="The Transpose of `W` is damaged"):
        interop.from_onnx(model_of([turn, NODE], without("W") | {"w": STORED["W"]}))
    with pytest.raises(ValueError, match="has no LSTM, GRU or RNN node"):
        interop.from_onnx(model_of([turn], {}))


def test_quantised_nodes_and_weights_are_named():
    node = make("DynamicQuantizeLSTM", ["X"], ["Y"], domain="com.microsoft")
    with pytest.raises(ValueError, match=r"DynamicQuantizeLSTM node.*quantised"):
        interop.from_onnx(model_of([NODE, node], STORED))
    stored = without("W") | {"q": STORED["W"].astype(np.int8), "scale": np.float32(0.1)}
    with pytest.raises(ValueError, match=r"`W`.*quantised \(DequantizeLinear\)"):
        interop.from_onnx(model_of([make("DequantizeLinear", ["q", "scale"], ["W"]), NODE], stored))


def test_a_learned_initial_state_is_not_lost_unasked():
    spread = make("Expand", ["start", "shape"], ["h"])
    zeros = model_of([spread, NODE], STORED | {"start": np.zeros(HIDDEN, np.float32)})
    assert_same(interop.from_onnx(zeros), plain())
    filled = make("ConstantOfShape", ["shape"], ["h"], value=tensor(np.float32([0.5])))
    for model in (
        model_of([NODE], STORED | {"h": FED["h"]}),
        model_of([spread, NODE], STORED | {"start": FED["h"][0, 0]}),
        model_of([filled, NODE], STORED),
    ):
        with pytest.raises(ValueError, match="`initial_h` is stored in the model"):
            interop.from_onnx(model)
        assert_same(interop.from_onnx(model, ignore_initial_state=True), plain())


def test_a_state_that_does_not_fit_the_weights():
    node, stored, fed = recurrent("LSTM")
    wide = np.zeros((1, 3, HIDDEN + 2), np.float32)
    computed = model_of([make("Expand", ["zero", "shape"], ["c"]), node], stored)
    computed.graph.value_info.append(declare("c", wide))
    given, held = (
        model_of([node], stored, fed | {"c": wide}),
        model_of([node], stored | {"c": wide}),
    )
    for model in computed, given, held:
        with pytest.raises(ValueError, match=r"`initial_c` has width 7.*`proj_size`"):
            interop.from_onnx(model)


@pytest.mark.parametrize("folded", [True, False])
def test_what_pytorch_exports(folded):
    module = pytest.importorskip("torch").nn.LSTM(FEATURES, HIDDEN, 2, bidirectional=True)
    layers = interop.from_onnx(export(module, FED["X"], do_constant_folding=folded))
    assert_same(tuple(layers), interop.from_torch(module).layers)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_as_pytorch_exports_it(dim):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.GRU(FEATURES, HIDDEN)
    torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0", dim)
    with torch.no_grad():
        module.parametrizations.weight_hh_l0.original0.mul_(2)
    model = export(module, FED["X"], do_constant_folding=False)
    assert "ReduceL2" in {node.op_type for node in model.graph.node}
    (layer,), (expected, _) = interop.from_onnx(model), module(torch.tensor(FED["X"]))
    assert_close(run(layer, lengths=None)[1], expected.swapaxes(0, 1))


COMPUTED = {
    "unit rows": [make("LpNormalization", ["v"], ["R"])],
    "a norm spelled out": [
        make("ReduceSumSquare", ["v"], ["squares"], axes=[2]),
        make("Sqrt", ["squares"], ["norm"]),
        make("Div", ["v", "norm"], ["R"]),
    ],
    "low rank": [make("MatMul", ["a", "b"], ["change"]), make("Add", ["v", "change"], ["R"])],
    "pruned": [
        make("Abs", ["v"], ["size"]),
        make("Greater", ["size", "half"], ["kept"]),
        make("Where", ["kept", "v", "zero"], ["R"]),
    ],
    "deeper than Python's stack": [
        make("Neg", [f"v{i}" if i else "v"], [f"v{i + 1}" if i < 1100 else "R"])
        for i in range(1101)
    ],
}
PARTS = {"v": STORED["R"], "a": STORED["W"], "b": Draw(3)(FEATURES, HIDDEN)}
PARTS |= {"half": np.float32(0.5), "zero": np.float32(0)}


@pytest.mark.parametrize("case", COMPUTED)
def test_a_weight_computed_from_stored_tensors(case):
    model = model_of([*COMPUTED[case], NODE], without("R") | PARTS, FED)
    (layer,), (y,) = interop.from_onnx(model), run_model(model, FED)
    assert_close(run(layer, FED["h"][0])[1], joined(y))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make("RandomNormalLike", ["v"], ["R"]), "a RandomNormalLike node"),
        (make("Dropout", ["v"], ["R"]), "a Dropout node"),
        (make("Mul", ["v", "gain"], ["R"]), "depends on `gain`"),
        (make("Abs", ["v"], ["R"], domain="own"), r"a own\.Abs node"),
        (make("LpNormalization", ["v"], ["R"], p=1), "only with `p=2`"),
    ],
)
def test_a_weight_that_cannot_be_worked_out(node, message):
    with pytest.raises(ValueError, match=f"`R` cannot be read.*{message}"):
        interop.from_onnx(model_of([node, NODE], without("R") | PARTS, {"gain": np.float32(2)}))


def test_a_node_in_a_function_that_cannot_be_inlined_is_not_skipped():
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("own", 1)]
    newer = [helper.make_opsetid("", 15)]
    function = helper.make_function("own", "Encoder", NODE.input, ["Y"], [NODE], newer)
    call = make("Encoder", NODE.input, ["Z"], domain="own")
    model = model_of([call, NODE], STORED, FED, opset_imports=opsets, functions=[function])
    with pytest.raises(ValueError, match="function 'Encoder' has a GRU node"):
        interop.from_onnx(model)
