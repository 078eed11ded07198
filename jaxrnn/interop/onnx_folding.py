"""Computes the values of an ONNX graph that depend on stored tensors alone."""

from typing import Any

import numpy as np

from jaxrnn.interop.foreign import package
from jaxrnn.interop.onnx_values import EITHER, INPUT, SPARSE, TENSOR, GraphValue, ancestors

MOVES = {
    *("Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
"""Operators whose results hold entries of their first input."""

# What exporters put between stored weights and a node. None is random, and none loops.
_FOLDED = MOVES | {
    *("Concat", "Constant", "ConstantOfShape", "EyeLike", "Pad", "Range", "ScatterElements"),
    *("ScatterND", "Shape", "Size", "Trilu", "Where"),
    *("Abs", "Add", "Ceil", "Clip", "Cos", "Div", "Erf", "Exp", "Floor", "Log", "Max", "Min"),
    *("Mod", "Mul", "Neg", "Pow", "Reciprocal", "Round", "Sign", "Sin", "Sqrt", "Sub", "Sum"),
    *("Relu", "Sigmoid", "Softplus", "Tanh"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or"),
    *("Einsum", "Gemm", "LpNormalization", "MatMul", "ReduceL1", "ReduceL2", "ReduceMax"),
    *("ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
}


class NotStored(ValueError):
    """A value is known only when the model runs."""


def fold(value: GraphValue, opset: int) -> np.ndarray:
    """The entries of a value. Raises `NotStored` if the model alone does not determine them."""
    steps = ancestors(value, lambda step: step.inputs if step.op in _FOLDED else ())
    for step in reversed(steps):
        _check_foldable(step)
    arrays: dict[GraphValue, np.ndarray] = {}
    for step in steps:
        feeds = {v.name: arrays[v] for v in step.inputs if v is not None}
        arrays[step] = _read_tensor(step) if step.op == TENSOR else _run(step, feeds, opset)
    return arrays[value]


def _check_foldable(value: GraphValue) -> None:
    if value.op in (INPUT, EITHER):
        raise NotStored(
            f"It depends on `{value.name}`, which is not stored in the model. Make that an "
            "initialiser."
        )
    if value.op == SPARSE or (
        value.op == "Constant" and any(a.name == "sparse_value" for a in value.proto.attribute)
    ):
        raise NotStored(f"`{value.name}` is a sparse tensor, which is not supported.")
    if "quant" in value.op.lower():
        raise NotStored(f"It is quantised ({value.op}), which is not supported.")
    if value.op == "LpNormalization" and any(
        a.name == "p" and a.i != 2 for a in value.proto.attribute
    ):  # Some releases of ONNX's evaluator leave out the absolute value.
        raise NotStored("It is computed by LpNormalization, which is supported only with `p=2`.")
    if value.op != TENSOR and value.op not in _FOLDED:
        raise NotStored(f"It is computed by a {value.op} node, which is not supported.")


def _read_tensor(value: GraphValue) -> np.ndarray:
    _check_loaded(value.name, value.proto)
    try:
        return package("onnx").numpy_helper.to_array(value.proto)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The tensor `{value.name}` is damaged: {error}") from error


def _run(value: GraphValue, feeds: dict[str, np.ndarray], opset: int) -> np.ndarray:
    for attribute in value.proto.attribute:
        _check_loaded(value.name, attribute.t)
    helper, reference = package("onnx").helper, package("onnx.reference")
    ends = [[helper.make_empty_tensor_value_info(n) for n in ns] for ns in (feeds, [value.name])]
    try:
        graph = helper.make_graph([value.proto], "weight", *ends)
        with np.errstate(all="ignore"):  # As in a runtime: a `Where` may discard a 0 / 0.
            (result,) = reference.ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        return np.asarray(result)
    except Exception as error:  # Whatever NumPy makes of a malformed node.
        raise ValueError(f"The {value.op} of `{value.name}` is damaged: {error}") from error


def _check_loaded(name: str, tensor: Any) -> None:
    if package("onnx.external_data_helper").uses_external_data(tensor):
        raise ValueError(f"`{name}` is external data that was not loaded. Pass the model's path.")
