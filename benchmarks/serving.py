"""`jaxrnn.native` beside ONNX Runtime, on one row and one core. It needs a C compiler, `cc`."""

import ctypes
import dataclasses
import logging
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import quantization

from benchmarks.libraries import jaxrnn_cell, onnx_model
from benchmarks.timing import Call, Run, best_times, print_heading, print_row
from benchmarks.work import Shape, Work
from jaxrnn import native
from jaxrnn.native import systems

STEPS = 1000
SMALL = [(1, 16), (16, 16), (32, 32), (64, 64), (128, 128)]
LARGE = [(256, 256), (384, 384), (512, 512)]

_CALLER = """
#include "layer.h"
void frame_by_frame(const float *inputs, float *outputs, size_t steps) {
    static layer_state state;
    layer_reset(&state);
    for (size_t t = 0; t < steps; t++)
        layer_run(&state, inputs + t * layer_inputs_size, outputs + t * layer_outputs_size, 1);
}
"""


def from_c(work: Work, weights: Any) -> Call:
    """Runs the sequence from a loop in C, a frame to a call."""
    with tempfile.TemporaryDirectory() as folder:
        native.export(jaxrnn_cell(work), Path(folder, "layer"), weights)
        Path(folder, "caller.c").write_text(_CALLER)
        command = "cc -O2 -shared -fPIC caller.c layer.o -lm -o caller.so"
        subprocess.run(command.split(), cwd=folder, check=True)
        function = ctypes.CDLL(str(Path(folder, "caller.so"))).frame_by_frame
    inputs, outputs = work.inputs[0], np.empty_like(work.cotangent[0])
    arguments = inputs.ctypes.data_as(ctypes.c_void_p), outputs.ctypes, ctypes.c_size_t(len(inputs))
    return lambda: (function(*arguments), outputs)[1]


def from_python(work: Work) -> Call:
    stream, frames = native.Stream(jaxrnn_cell(work)), list(work.inputs[0])
    return lambda: (stream.reset(), [stream.step(frame) for frame in frames])[1]


def in_one_call(work: Work, weights: Any) -> Call:
    stream = native.Stream(jaxrnn_cell(work), weights)
    return lambda: (stream.reset(), stream.scan(work.inputs[0]))[1]


def session_of(model: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_in_one_call(work: Work, weights: str) -> Call:
    """Its int8 has a scale per column, and gives up a bit where it would otherwise saturate."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(onnx_model(work).SerializeToString())
        if weights == "int8":
            saturates = systems.here(weights).int8_pairs_saturate
            logging.disable(logging.WARNING)  # It advises optimising a graph of one node.
            quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=saturates)
            logging.disable(logging.NOTSET)
        session = session_of(path.read_bytes())
    feed = {"X": work.inputs[0, :, None]}
    return lambda: session.run(None, feed)[0][:, 0, 0]


def onnx_from_python(work: Work) -> Call:
    names, hidden = ["h", "c"] if work.cell == "lstm" else ["h"], len(work.w_h)
    model = onnx_model(dataclasses.replace(work, inputs=work.inputs[:, :1]), names)
    session, frames = session_of(model.SerializeToString()), list(work.inputs[0, :, None, None])
    results = [f"next_{name}" for name in names]

    def run() -> list[np.ndarray]:
        carry, outputs = [np.zeros((1, 1, hidden), np.float32)] * len(names), []
        for frame in frames:
            carry = session.run(results, dict(zip(names, carry, strict=True), X=frame))
            outputs.append(carry[0])
        return outputs

    return run


def _nanoseconds(calls: dict[str, Call], run: Run, steps: int) -> dict[str, int]:
    times = best_times(calls.items(), run.rounds, libraries=True)
    return {name: round(1e6 * milliseconds / steps) for name, milliseconds in times.items()}


def _error(call: Call, expected: np.ndarray) -> float:
    """The root of the mean square."""
    return float(np.sqrt(np.mean((np.reshape(call(), expected.shape) - expected) ** 2)))


def print_float32(run: Run) -> None:
    figures = ["C, a frame a call", "ONNX Runtime, long", "speed-up"]
    figures += ["Python, a frame a call", "ONNX Runtime, the same", "speed-up"]
    print_heading("serving, in nanoseconds a step", ["cell", "features, hidden"], figures)
    for cell in "lstm", "gru":
        for features, hidden in run.some(SMALL):
            work = Work.draw(cell, "forward", Shape(1, STEPS, features, hidden))
            calls = {
                "C": from_c(work, "float32"),
                "long": onnx_in_one_call(work, "float32"),
                "Python": from_python(work),
                "frames": onnx_from_python(work),
            }
            assert all(_error(call, calls["long"]()) < 1e-5 for call in calls.values())
            c, long, python, frames = _nanoseconds(calls, run, STEPS).values()
            times = c, long, f"{long / c:.2f}", python, frames, f"{frames / python:.2f}"
            print_row(cell.upper(), f"{features}, {hidden}", *times)


def print_int8(run: Run) -> None:
    figures = ["long", "C, a frame a call", "ONNX Runtime, long", "speed-up, long"]
    figures += ["error", "ONNX Runtime's"]
    title = "int8, in nanoseconds a step, beside ONNX Runtime's int8 LSTM and float32 GRU"
    print_heading(title, ["cell", "features, hidden"], figures)
    for cell, theirs in ("lstm", "int8"), ("gru", "float32"):
        for features, hidden in run.some(LARGE):
            work = Work.draw(cell, "forward", Shape(1, STEPS // 2, features, hidden))
            calls = {
                "long": in_one_call(work, "int8"),
                "C": from_c(work, "int8"),
                "theirs": onnx_in_one_call(work, theirs),
            }
            expected = onnx_in_one_call(work, "float32")()
            errors = [_error(calls[name], expected) for name in ("long", "theirs")]
            assert np.array_equal(calls["long"](), calls["C"]()) and errors[0] < 0.01
            long, c, peer = _nanoseconds(calls, run, STEPS // 2).values()
            times = long, c, peer, f"{peer / long:.2f}"
            print_row(cell.upper(), f"{features}, {hidden}", *times, *errors)
