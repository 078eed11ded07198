"""Finds the recurrent nodes of an ONNX model, and reads each with its weights."""

import os
from typing import Any

import numpy as np

from jaxrnn import checks
from jaxrnn.interop.foreign import class_name, package, to_numpy
from jaxrnn.interop.layouts import CELLS
from jaxrnn.interop.onnx_folding import NotStored, fold
from jaxrnn.interop.onnx_loops import check_functions, check_no_other_recurrence, is_recurrent
from jaxrnn.interop.onnx_nodes import INPUTS, WEIGHTS, RecurrentNode, read_node
from jaxrnn.interop.onnx_states import is_the_models_own
from jaxrnn.interop.onnx_values import STANDARD_DOMAINS, GraphValue, Values
from jaxrnn.layers import Layer


@checks.switches
def from_onnx(
    model: Any, *, ignore_initial_state: bool = False, ignore_loops: bool = False
) -> list[Layer]:
    """Converts each `LSTM`, `GRU` and `RNN` node of a model, those in subgraphs included.

    A layer does not hold `layout`: ONNX's default is `time_major=True`. Its outputs are the node's
    `Y` with the directions joined along the features. The rest of the graph is not converted.

    Args:
        model: A `ModelProto`, its bytes, or the path of a file.
        ignore_initial_state: Whether to accept an `initial_h` or `initial_c` that is neither zeros
            nor made from the values of the graph's inputs. A layer holds no initial state, so you
            must then pass `initial_carry`.
        ignore_loops: Whether to accept a model with a further recurrence that is written in other
            operators, as a `Loop`, as a `Scan` or unrolled. The result has no layer for it.

    Returns:
        A layer for each node, in graph order.
    """
    model = _load(model)
    opset = max(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    values = Values(model.graph)
    nodes = [(node, inputs) for node, inputs in values.nodes if is_recurrent(node.op_type)]
    check_functions(model.functions)
    if not nodes:
        raise ValueError(
            "The model has no LSTM, GRU or RNN node. A recurrence that was exported as a loop or "
            "unrolled into other operators cannot be converted: convert the original with "
            "`from_keras` or `from_torch`."
        )
    if not ignore_loops:
        check_no_other_recurrence(values)
    layers = []
    for node, inputs in nodes:
        try:
            layers.append(_read(node, inputs, opset, ignore_initial_state))
        except ValueError as error:
            name = repr(node.name) if node.name else f"number {len(layers)}"
            raise ValueError(f"Cannot convert the {node.op_type} node {name}. {error}") from error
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
    domains = {entry.domain for entry in model.opset_import}
    if not model.HasField("graph") or domains.isdisjoint(STANDARD_DOMAINS):
        raise ValueError(f"{shown} is damaged, or is not an ONNX model: it lacks a graph or opset.")
    return model


def _read(
    node: Any, values: list[GraphValue | None], opset: int, ignore_initial_state: bool
) -> Layer:
    if node.op_type not in CELLS or node.domain not in STANDARD_DOMAINS:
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
                weights[name] = to_numpy(name, fold(value, opset))
            except NotStored as error:
                raise ValueError(f"Its weight `{name}` cannot be read. {error}") from None
    layer = read_node(RecurrentNode(node.op_type, _attributes(node), weights))
    hidden = weights["R"].shape[-1]
    for name, value in inputs.items():
        if not name.startswith("initial"):
            continue
        if not ignore_initial_state and is_the_models_own(value, opset):
            raise ValueError(
                f"Its `{name}` is stored in the model, or made there without the inputs' values, "
                "and is not known to be zeros. A layer holds no initial state: pass "
                "`ignore_initial_state=True`, and give `scan` an `initial_carry`."
            )
        if 0 < (width := _width(value, opset)) != hidden:
            raise ValueError(
                f"Its `{name}` has width {width}, but its weights have {hidden}, so it "
                "cannot run. PyTorch exports an LSTM with `proj_size` like this, and loses the "
                "projection: convert that module with `from_torch`."
            )
    return layer


def _width(state: GraphValue, opset: int) -> int:
    try:
        return np.atleast_1d(fold(state, opset)).shape[-1]
    except NotStored:
        return state.declared_width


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
