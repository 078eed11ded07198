"""Each library's way to do the work. Peers get time-major arrays, their faster layout."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import torch
from torch.nn.utils import rnn

import jaxrnn
from benchmarks.work import GATES, Work


class Runner(NamedTuple):
    """`run` is timed. `read` turns its result into batch-major NumPy arrays, to compare.

    They are the outputs and, in training, the gradients of the inputs, `w_x`, `w_h` and `b_x`.
    """

    run: Callable[[], Any]
    read: Callable[[Any], list[np.ndarray]]


def _swap(sequences: Any) -> np.ndarray:
    return np.ascontiguousarray(np.swapaxes(np.asarray(sequences), 0, 1))


def _jitted(work: Work, apply: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    def train(weights: Any, inputs: Any, cotangent: Any, lengths: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda *args: apply(*args, lengths), weights, inputs)
        return outputs, *pull_back(cotangent)

    def forward(weights: Any, inputs: Any, _: Any, lengths: Any) -> Any:
        return apply(weights, inputs, lengths), None, None

    function = jax.jit(forward if work.task == "forward" else train)
    operands = jax.device_put((*operands, work.lengths))
    return lambda: jax.block_until_ready(function(*operands))


def jaxrnn_cell(work: Work) -> jaxrnn.Cell:
    if work.cell == "lstm":
        return jaxrnn.LSTMCell(work.w_x, work.w_h, work.b_x)
    return jaxrnn.GRUCell(work.w_x, work.w_h, work.b_x, work.b_h)


def with_jaxrnn(work: Work, implementation: Any) -> Iterator[Runner]:
    def apply(cell: Any, inputs: Any, lengths: Any) -> Any:
        return jaxrnn.scan(cell, inputs, seq_lengths=lengths, implementation=implementation)[1]

    def read(result: Any) -> list[np.ndarray]:
        outputs, d, d_inputs = result
        return [outputs] if d is None else [outputs, d_inputs, d.w_x, d.w_h, d.b_x]

    yield Runner(_jitted(work, apply, jaxrnn_cell(work), work.inputs, work.cotangent), read)


def with_flax(work: Work) -> Iterator[Runner]:
    lstm, hidden = work.cell == "lstm", work.w_h.shape[0]
    gates, biased = ("ifgo", "h") if lstm else ("rzn", "i")
    params: dict[str, Any] = {}
    for side, weight in [("i", work.w_x), ("h", work.w_h)]:
        for gate, block in zip(gates, np.split(weight, len(gates), 1), strict=True):
            params[side + gate] = {"kernel": block}
    for gate, block in zip(gates, np.split(work.b_x, len(gates)), strict=True):
        params[biased + gate]["bias"] = block
    if not lstm:
        params["hn"]["bias"] = work.b_h[2 * hidden :]
    # Flax traces the initialisers even when it is given weights, and its own have no float16.
    options = {"param_dtype": work.w_h.dtype, "recurrent_kernel_init": nn.initializers.zeros}
    cell = (nn.OptimizedLSTMCell if lstm else nn.GRUCell)(hidden, **options)
    layer = nn.RNN(cell, time_major=True)

    def apply(params: Any, inputs: Any, lengths: Any) -> Any:
        return layer.apply({"params": {"cell": params}}, inputs, seq_lengths=lengths)

    def read(result: Any) -> list[np.ndarray]:
        outputs, d, d_inputs = result
        if d is None:
            return [_swap(outputs)]
        kinds = [("i", "kernel"), ("h", "kernel"), (biased, "bias")]
        joined = [np.hstack([d[side + gate][kind] for gate in gates]) for side, kind in kinds]
        return [_swap(outputs) * work.live, _swap(d_inputs), *joined]

    yield Runner(_jitted(work, apply, params, _swap(work.inputs), _swap(work.cotangent)), read)


def with_pytorch(work: Work, device: str = "cpu") -> Iterator[Runner]:
    """Padded and, for ragged work, packed too. Packing is not timed."""
    layer = (torch.nn.LSTM if work.cell == "lstm" else torch.nn.GRU)(len(work.w_x), len(work.w_h))
    inputs, cotangent = (torch.tensor(_swap(a)).to(device) for a in (work.inputs, work.cotangent))
    weights = list(layer.to(inputs).train(work.task != "forward").parameters())
    for weight, value in zip(weights, [work.w_x.T, work.w_h.T, work.b_x, work.b_h], strict=True):
        weight.data.copy_(torch.from_numpy(value))

    if work.task == "forward":
        infer = torch.inference_mode()(lambda: layer(inputs)[0])
        yield Runner(infer, lambda outputs: [_swap(outputs.cpu())])
        return

    def train(sequences: Any, data: Any, cotangent: Any, pad: Callable[[Any], Any]) -> Runner:
        def run() -> Any:
            outputs = layer(sequences)[0]
            outputs = outputs.data if isinstance(outputs, rnn.PackedSequence) else outputs
            return outputs.detach(), *torch.autograd.grad(outputs, [data, *weights], cotangent)

        def read(result: Any) -> list[np.ndarray]:
            padded = [_swap(pad(sequence).cpu()) * work.live for sequence in result[:2]]
            return padded + [gradient.cpu().numpy().T for gradient in result[2:5]]

        data.requires_grad_()
        return Runner(run, read)

    if work.lengths is not None:
        packed, packed_cotangent = (
            rnn.pack_padded_sequence(a, work.lengths.tolist(), enforce_sorted=False)
            for a in (inputs, cotangent)
        )

        def pad(data: Any) -> Any:
            return rnn.pad_packed_sequence(packed._replace(data=data), total_length=len(inputs))[0]

        yield train(packed, packed.data, packed_cotangent.data, pad)
    yield train(inputs, inputs, cotangent, lambda data: data)


def onnx_model(work: Work, carry: Sequence[str] = ()) -> Any:
    """From "X" to "Y". It also takes the named parts of the carry, and returns the next ones."""
    import onnx  # Here, because the GPU's benchmark does without it.

    order = [0, 3, 1, 2] if work.cell == "lstm" else [1, 0, 2]  # i o f g, and z r n.

    def reorder(weight: np.ndarray) -> np.ndarray:
        blocks = np.split(weight.T, GATES[work.cell])
        return np.concatenate([blocks[index] for index in order])[None]

    biases = np.hstack([reorder(work.b_x), reorder(work.b_h)])
    weights = {"W": reorder(work.w_x), "R": reorder(work.w_h), "B": biases}
    options = {"linear_before_reset": 1} if work.cell == "gru" else {}
    helper, hidden, floats = onnx.helper, len(work.w_h), onnx.TensorProto.FLOAT
    shapes = {"X": _swap(work.inputs).shape} | dict.fromkeys(carry, (1, len(work.inputs), hidden))
    operands = ["X", *weights, *(["", *carry] if carry else [])]
    results = ["Y", *(f"next_{name}" for name in carry)]
    node = helper.make_node(work.cell.upper(), operands, results, hidden_size=hidden, **options)
    graph = helper.make_graph(
        [node],
        work.cell,
        [helper.make_tensor_value_info(name, floats, shape) for name, shape in shapes.items()],
        [helper.make_tensor_value_info(name, floats, None) for name in results],
        [onnx.numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 14)])


def with_onnx_runtime(work: Work) -> Iterator[Runner]:
    """Forward only: it does not train these operators."""
    import onnxruntime

    if work.task != "forward":
        return
    model, inputs = onnx_model(work), _swap(work.inputs)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    yield Runner(lambda: session.run(None, {"X": inputs})[0], lambda out: [_swap(out[:, 0])])


PEERS = {"Flax": with_flax, "PyTorch": with_pytorch, "ONNX Runtime": with_onnx_runtime}
