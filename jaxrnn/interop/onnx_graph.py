"""Finds the recurrent nodes of an ONNX model, and works out their weights."""

import functools
import os
import re
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrnn import checks
from jaxrnn.interop.foreign import class_name, package, to_numpy
from jaxrnn.interop.layouts import CELLS
from jaxrnn.interop.onnx_nodes import INPUTS, WEIGHTS, Node, read_node
from jaxrnn.layers import Layer

_STANDARD = ("", "ai.onnx")
_RECURRENT = re.compile("LSTM|GRU|RNN")
# Operators whose results hold values of their first input.
_MOVES = {"Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVES |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
# What exporters put between stored weights and a node. None is random, and none loops.
_FOLDED = _MOVES | {"Add", "Concat", "Constant", "ConstantOfShape", "Div", "Mul", "Neg", "Pad"}
_FOLDED |= {"Shape", "Sub"}


@checks.switches
def from_onnx(model: Any, *, ignore_initial_state: bool = False) -> list[Layer]:
    """Converts each `LSTM`, `GRU` and `RNN` node of a model, those in subgraphs included.

    A layer does not hold `layout`: ONNX's default is `time_major=True`. Its outputs are the node's
    `Y` with the directions joined along the features. The rest of the graph is not converted.

    Args:
        model: A `ModelProto`, its bytes, or the path of a file.
        ignore_initial_state: Whether to accept a stored `initial_h` or `initial_c` that is not
            zeros. A layer holds no initial state, so you must then pass `initial_carry`.

    Returns:
        A layer for each node, in graph order.
    """
    model = _load(model)
    opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD)
    layers = []
    for node, inputs in _recurrent_nodes(model.graph, ChainMap(), opset):
        try:
            layers.append(_read(node, inputs, ignore_initial_state))
        except ValueError as error:
            name = repr(node.name) if node.name else f"number {len(layers)}"
            raise ValueError(f"Cannot convert the {node.op_type} node {name}. {error}") from error
    if not layers:
        raise ValueError(
            "The model has no LSTM, GRU or RNN node. A recurrence that was exported as a loop or "
            "unrolled into other operators cannot be converted."
        )
    return layers


def _load(source: Any) -> Any:
    onnx, model = package("onnx"), source
    if not isinstance(source, onnx.ModelProto | bytes | str | os.PathLike):
        raise TypeError(f"`model` must be a ModelProto, bytes or a path, got {class_name(source)}.")
    is_path = isinstance(source, str | os.PathLike)
    shown = repr(os.fspath(source)) if is_path else "`model`"
    try:
        if is_path:
            model = onnx.load(source)
        elif isinstance(source, bytes):
            model = onnx.load_from_string(source)
        if model.functions:
            model = package("onnx.inliner").inline_local_functions(model)
    except OSError:
        raise
    except Exception as error:  # Each parser, and the reader of external data, has its own.
        raise ValueError(f"{shown} is damaged, or is not an ONNX model: {error}") from error
    if not model.HasField("graph") or not any(e.domain in _STANDARD for e in model.opset_import):
        raise ValueError(f"{shown} is damaged, or is not an ONNX model: it lacks a graph or opset.")
    return model


class _NotStored(ValueError):
    """A value is known only when the model runs."""


class _Value:
    """A value in a graph. This one is an input of the graph."""

    declared_width = 0
    """The size of its last axis, or 0 if the graph does not declare it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def array(self) -> np.ndarray:
        raise _NotStored(
            f"It depends on `{self.name}`, which is not stored in the model. Make that an "
            "initialiser."
        )

    def sources(self) -> list["_Value"]:
        """What this is made of by moving and repeating alone."""
        return [self]


class _Initialiser(_Value):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.name)
        self._tensor = tensor

    def array(self) -> np.ndarray:
        onnx = package("onnx")
        _check_loaded(self.name, self._tensor)
        try:
            return onnx.numpy_helper.to_array(self._tensor)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The tensor `{self.name}` is damaged: {error}") from error


class _Result(_Value):
    def __init__(self, name: str, node: Any, inputs: list[_Value | None], opset: int) -> None:
        super().__init__(name)
        self._node, self._inputs, self._opset = node, inputs, opset

    def array(self) -> np.ndarray:
        return self._array

    @functools.cached_property
    def _array(self) -> np.ndarray:
        node = self._node
        if "quant" in str(node.op_type).lower():
            raise _NotStored(f"It is quantised ({node.op_type}), which is not supported.")
        if node.op_type not in _FOLDED or node.domain not in _STANDARD:
            raise _NotStored(f"It is computed by a {node.op_type} node, which is not supported.")
        for attribute in node.attribute:
            _check_loaded(self.name, attribute.t)
        feeds = {value.name: value.array() for value in self._inputs if value is not None}
        helper = package("onnx").helper
        ends = [[helper.make_empty_tensor_value_info(n) for n in ns] for ns in (feeds, [self.name])]
        try:
            graph, reference = helper.make_graph([node], "weight", *ends), package("onnx.reference")
            return reference.ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feeds)[0]
        except Exception as error:  # Whatever NumPy makes of a malformed node.
            raise ValueError(f"The {node.op_type} of `{self.name}` is damaged: {error}") from error

    def sources(self) -> list[_Value]:
        if self._node.op_type == "ConstantOfShape":  # Its one value, whatever the shape.
            return [_Initialiser(attribute.t) for attribute in self._node.attribute]
        if self._node.op_type not in _MOVES | {"Concat"}:
            return [self]
        moved = self._inputs if self._node.op_type == "Concat" else self._inputs[:1]
        return [source for value in moved if value is not None for source in value.sources()]


def _check_loaded(name: str, tensor: Any) -> None:
    if package("onnx.external_data_helper").uses_external_data(tensor):
        raise ValueError(f"`{name}` is external data that was not loaded. Pass the model's path.")


def _recurrent_nodes(
    graph: Any, outer: ChainMap[str, _Value], opset: int
) -> Iterator[tuple[Any, list[_Value | None]]]:
    """Each recurrent node and its inputs. A subgraph sees the names of the graphs around it."""
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*graph.input, *graph.value_info)}
    scope = outer.new_child()

    def define(value: _Value) -> None:
        if shape := shapes.get(value.name):
            value.declared_width = shape[-1].dim_value
        scope[value.name] = value

    for value in graph.input:
        define(_Value(value.name))
    scope.update({tensor.name: _Initialiser(tensor) for tensor in graph.initializer})
    for node in graph.node:
        inputs = [scope.get(name, _Value(name)) if name else None for name in node.input]
        if _RECURRENT.search(str(node.op_type)):
            yield node, inputs
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _recurrent_nodes(inner, scope, opset)
        for name in node.output:
            define(_Result(name, node, inputs, opset))


def _read(node: Any, values: list[_Value | None], ignore_initial_state: bool) -> Layer:
    if node.op_type not in CELLS or node.domain not in _STANDARD:
        what = "quantised" if "quant" in str(node.op_type).lower() else "not standard"
        raise ValueError(f"It is {what}, from the domain {node.domain!r}, so it is not supported.")
    names = INPUTS if node.op_type == "LSTM" else INPUTS[:-2]
    if len(values) > len(names):
        raise ValueError(f"It has {len(values)} inputs, of at most {len(names)}.")
    inputs = {name: value for name, value in zip(names, values, strict=False) if value is not None}
    weights = {}
    for name, value in inputs.items():
        if name in WEIGHTS:
            try:
                weights[name] = to_numpy(name, value.array())
            except _NotStored as error:
                raise ValueError(f"Its weight `{name}` cannot be read. {error}") from None
        elif name.startswith("initial") and not ignore_initial_state and _stores_non_zeros(value):
            raise ValueError(
                f"Its `{name}` is stored in the model and is not zeros, and a layer holds no "
                "initial state. Pass `ignore_initial_state=True`, and give `scan` an "
                "`initial_carry`."
            )
    layer = read_node(Node(node.op_type, _attributes(node), weights))
    hidden = weights["R"].shape[-1]
    for name, value in inputs.items():
        if name.startswith("initial") and 0 < (width := _width(value)) != hidden:
            raise ValueError(
                f"Its `{name}` has width {width}, but its weights have {hidden}, so it "
                "cannot run. PyTorch exports an LSTM with `proj_size` like this, and loses the "
                "projection: convert that module with `from_torch`."
            )
    return layer


def _width(state: _Value) -> int:
    try:
        return np.atleast_1d(state.array()).shape[-1]
    except _NotStored:
        return state.declared_width


def _stores_non_zeros(state: _Value) -> bool:
    def non_zero(source: _Value) -> bool:
        try:
            return bool(source.array().any())
        except _NotStored:
            return False

    return any(map(non_zero, state.sources()))


def _attributes(node: Any) -> dict[str, Any]:
    onnx = package("onnx")
    declared = onnx.defs.get_schema(node.op_type).attributes
    attributes = {}
    for attribute in node.attribute:
        name = attribute.name
        if name in declared and int(declared[name].type) != attribute.type:
            raise ValueError(f"The attribute `{name}` must be of type {declared[name].type.name}.")
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            value = [text.decode(errors="replace") for text in value]
        attributes[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return attributes
