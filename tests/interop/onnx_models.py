"""ONNX models written with ONNX's own helpers, and run by ONNX Runtime."""

import io
import warnings

import numpy as np
import pytest

from tests.interop.common import BATCH, FEATURES, HIDDEN, INPUTS, LENGTHS, Draw

onnx = pytest.importorskip("onnx")
helper, tensor = onnx.helper, onnx.numpy_helper.from_array


def declare(name, array=None):
    if array is None:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return helper.make_tensor_value_info(name, tensor(array).data_type, array.shape)


def model_of(nodes, stored, fed=None, outputs=("Y",), **options):
    inputs = [declare(*item) for item in (fed or {}).items()]
    tensors = [tensor(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "graph", inputs, [*map(declare, outputs)], tensors)
    options = {"opset_imports": [helper.make_opsetid("", 14)], "ir_version": 8} | options
    return helper.make_model(graph, **options)


def nodes_of(text):
    """Nodes from lines such as "h = Add a b"."""
    lines = [line.split() for line in text.split(";")]
    return [helper.make_node(op, inputs, [output]) for output, _, op, *inputs in lines]


def loop_of(op, nodes, first, state):
    """A `Loop` or `Scan` of two steps, each from `state` to "next". It ends in "last"."""
    carried, step = {state: np.zeros((1, BATCH, HIDDEN), np.float32)}, {"step": np.int64(0)}
    if op == "Scan":
        body = model_of(nodes, {}, carried | step, ["next"]).graph
        inputs, steps, options = [first, "steps"], np.arange(2), {"num_scan_inputs": 1}
    else:
        takes = step | {"go": np.array(True)} | carried
        body = model_of([*nodes, *nodes_of("on = Identity go")], {}, takes, ["next"]).graph
        body.output.insert(0, declare("on", takes["go"]))
        inputs, steps, options = ["steps", "", first], np.array(2), {}
    return [
        helper.make_node("Constant", [], ["steps"], value=tensor(steps)),
        helper.make_node(op, inputs, ["last"], "upper", body=body, **options),
    ]


def recurrent(op, weights="WRB", seed=0, **attributes):
    """A node, its random weights, and what to feed it."""
    draw, rows = Draw(seed), {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * HIDDEN
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    shapes = {"W": (rows, FEATURES), "R": (rows, HIDDEN), "B": (2 * rows,), "P": (3 * HIDDEN,)}
    stored = {name: draw(directions, *shapes[name]) for name in weights}
    states = "hc" if op == "LSTM" else "h"
    fed = {"X": INPUTS.swapaxes(0, 1).copy(), "lens": LENGTHS}
    fed |= {name: 2 * draw(directions, BATCH, HIDDEN) for name in states}
    order = ["X", "W", "R", "B", "lens", "h", "c", "P"][: 8 if op == "LSTM" else 6]
    inputs = [name if name in stored | fed else "" for name in order]
    outputs = ["Y", *(f"Y_{name}" for name in states)]
    node = helper.make_node(op, inputs, outputs, **{"hidden_size": HIDDEN} | attributes)
    return node, stored, fed


def run_model(model, fed):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, fed)


def joined(y):
    """ONNX's `[time, directions, batch, hidden]` as `[batch, time, features]`."""
    return np.concatenate(y.transpose(1, 2, 0, 3), axis=-1)


def export(module, *inputs, **options):
    """What PyTorch exports for time-major inputs, the first of which has any batch size."""
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    options |= {"input_names": ["X"], "dynamic_axes": {"X": {1: "batch"}}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):  # Of its own age, and of tracing.
        torch.onnx.export(module, tuple(map(torch.tensor, inputs)), file, **options)
    return onnx.load_from_string(file.getvalue())
