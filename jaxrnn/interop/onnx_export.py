"""Writes a layer as an ONNX model."""

from typing import Any

import jax
import numpy as np

from jaxrnn import checks
from jaxrnn.cells import Carry, LSTMCarry
from jaxrnn.interop import layouts
from jaxrnn.interop.foreign import package
from jaxrnn.interop.onnx_nodes import INPUTS, RecurrentNode, both_ways, write_node
from jaxrnn.layers import Bidirectional, Layer, Residual, Reversed, Stack, check_layer, parts_of

# The last opset that changed more in these operators than their types, and its IR version.
_OPSET, _IR_VERSION = 14, 7
_MERGES = {"sum": "Add", "mean": "Mean", "mul": "Mul"}


@checks.switches
def to_onnx(
    layer: Layer,
    *,
    time_major: bool = False,
    sequence_lens: bool = True,
    initial_carry: bool = False,
) -> Any:
    """Makes a `ModelProto` that computes `scan(layer, ..., deterministic=True)`.

    Its input is `inputs`, `[batch, time, features]`, and its outputs are `outputs` and then the
    arrays of the final carry, in the order of `jax.tree.leaves`: `final_c_0`, `final_h_0` and so
    on, numbered by cell. Batch and time may have any size.

    Args:
        layer: Any nest of LSTM, GRU and Elman cells.
        time_major: Whether time is the first axis of `inputs` and `outputs`.
        sequence_lens: Whether the model takes `sequence_lens`, int32 `[batch]`.
        initial_carry: Whether it then takes `initial_c_0`, `initial_h_0` and so on.
    """
    check_layer("layer", layer)
    onnx = package("onnx")
    graph = _Graph(onnx, layouts.exported_dtype(layer), sequence_lens, initial_carry)
    states = _state_names(layer)
    # ONNX Runtime does not implement `layout=1`, so nodes are always time-major.
    turn = [0, 1, 2] if time_major else [1, 0, 2]
    inputs = "inputs" if time_major else graph.add("Transpose", "inputs", perm=turn)
    graph.add("Transpose", graph.layer(layer, inputs, states, False), perm=turn, output="outputs")

    def declare(name: str, *shape: Any, dtype: Any = graph.dtype) -> Any:
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return onnx.helper.make_tensor_value_info(name, element, shape)

    frames = [["time", "batch"][axis] for axis in turn[:2]]
    widths = list(zip(*map(jax.tree.leaves, (states, layer.carry_features)), strict=True))
    takes = [declare("inputs", *frames, layer.in_features)]
    takes += [declare("sequence_lens", "batch", dtype=np.int32)] if sequence_lens else []
    takes += [declare(f"initial_{name}", "batch", width) for name, width in widths if initial_carry]
    gives = [declare("outputs", *frames, layer.out_features)]
    gives += [declare(f"final_{name}", "batch", width) for name, width in widths]
    return onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, type(layer).__name__, takes, gives, graph.tensors),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxrnn",
    )


def _state_names(layer: Layer) -> Carry:
    """A carry of names, such as "h_0"."""
    widths, structure = jax.tree.flatten(layer.carry_features, lambda n: isinstance(n, LSTMCarry))
    return structure.unflatten(
        LSTMCarry(f"c_{index}", f"h_{index}") if isinstance(width, LSTMCarry) else f"h_{index}"
        for index, width in enumerate(widths)
    )


class _Graph:
    """The nodes and initialisers so far. Sequences are `[time, batch, features]`."""

    def __init__(self, onnx: Any, dtype: np.dtype, lengths: bool, initial_carry: bool) -> None:
        self.onnx, self.dtype = onnx, dtype
        self.lengths, self.initial_carry = lengths, initial_carry
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []

    def constant(self, value: Any, dtype: Any = np.int64, name: str = "constant") -> str:
        name = f"{name}_{len(self.tensors)}"
        self.tensors.append(self.onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Adds a node, and returns the name of its first output."""
        name = f"{op}_{len(self.nodes)}"
        given = {key: value for key, value in attributes.items() if value not in (None, [])}
        self.nodes.append(self.onnx.helper.make_node(op, inputs, [output or name], name, **given))
        return output or name

    def layer(self, layer: Layer, inputs: str, states: Any, reverse: bool) -> str:
        """Adds a layer, and returns the name of its outputs."""
        match layer:
            case Reversed():
                return self.layer(layer.layer, inputs, states, not reverse)
            case Residual():
                outputs = self.layer(layer.layer, inputs, states, reverse)
                return self.where_live(self.add("Add", inputs, outputs))
            case Stack():
                for inner, own in zip(layer.layers, states, strict=True):
                    inputs = self.layer(inner, inputs, own, reverse)
                return inputs
            case Bidirectional():
                halves = layer.forward, layer.backward
                joins = layer.merge == "concat"
                simple = joins and not reverse and not any(map(parts_of, halves))
                if simple and (node := both_ways(*map(write_node, halves))):
                    return self.recurrent(node, "bidirectional", inputs, states)
                forward = self.layer(layer.forward, inputs, states[0], reverse)
                backward = self.layer(layer.backward, inputs, states[1], not reverse)
                if joins:
                    return self.add("Concat", forward, backward, axis=2)
                return self.add(_MERGES[layer.merge], forward, backward)
            case _:
                direction = "reverse" if reverse else "forward"
                return self.recurrent(write_node(layer), direction, inputs, [states])

    def where_live(self, sequences: str) -> str:
        """Zeroes the padding."""
        if not self.lengths:
            return sequences
        steps = self.add("Gather", self.add("Shape", sequences), self.constant(0))
        times = self.add("Range", self.constant(0), steps, self.constant(1))
        lengths = self.add("Cast", "sequence_lens", to=self.onnx.TensorProto.INT64)
        live = self.add("Less", self.add("Unsqueeze", times, self.constant([1])), lengths)
        live = self.add("Unsqueeze", live, self.constant([2]))
        return self.add("Where", live, sequences, self.constant(0, self.dtype))

    def recurrent(self, node: RecurrentNode, direction: str, inputs: str, states: Any) -> str:
        """Adds a recurrent node, given the names of the state of each direction."""
        by_part = {"h": states}
        if node.kind == "LSTM":
            by_part = {"h": [state.h for state in states], "c": [state.c for state in states]}
        given = {name: self.constant(w, self.dtype, name) for name, w in node.weights.items()}
        given |= {"X": inputs, "sequence_lens": "sequence_lens" if self.lengths else ""}
        for part, names in by_part.items() if self.initial_carry else ():
            rows = [self.add("Unsqueeze", f"initial_{n}", self.constant([0])) for n in names]
            given[f"initial_{part}"] = self.add("Concat", *rows, axis=0)
        ordered = [given.get(name, "") for name in INPUTS]
        while not ordered[-1]:
            ordered.pop()
        y = self.add(node.kind, *ordered, direction=direction, **node.attributes)
        self.nodes[-1].output.extend(f"{y}_{part}" for part in by_part)
        for part, names in by_part.items():
            for index, name in enumerate(names):
                self.final_state(f"{y}_{part}", index, name)
        joined = self.constant([0, 0, len(states) * node.attributes["hidden_size"]])
        return self.add("Reshape", self.add("Transpose", y, perm=[0, 2, 1, 3]), joined)

    def final_state(self, stacked: str, index: int, name: str) -> None:
        if not (self.lengths and self.initial_carry):
            self.add("Gather", stacked, self.constant(index), output=f"final_{name}")
            return
        # For a row of length 0 ONNX Runtime gives zeros, and `scan` the initial carry.
        column = self.add("Unsqueeze", "sequence_lens", self.constant([1]))
        empty = self.add("Equal", column, self.constant(0, np.int32))
        final = self.add("Gather", stacked, self.constant(index))
        self.add("Where", empty, f"initial_{name}", final, output=f"final_{name}")
