"""Finds the recurrences of an ONNX model that are not nodes, so that none is skipped unseen."""

import collections
import re
from collections.abc import Iterable
from typing import Any

from jaxrnn.interop.onnx_values import TENSOR, GraphValue, LoopBody, Values, ancestors, subgraphs

_PRODUCTS = {"Conv", "Einsum", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"}
_PRODUCTS |= {f"com.microsoft.{op}" for op in ("DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul")}
_POINTWISE = {"Elu", "HardSigmoid", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Softsign", "Tanh"}


def is_recurrent(op: Any) -> bool:
    """Whether an operator is a recurrent layer, be it one that cannot be converted."""
    return bool(re.search("LSTM|GRU|RNN", str(op)))


def check_no_other_recurrence(values: Values) -> None:
    """Raises if a recurrent layer was exported as a loop, or unrolled."""
    fix = "To convert only the LSTM, GRU and RNN nodes, pass `ignore_loops=True`."
    for loop in values.loops:
        if state := next((state for state in loop.states if _recurs(state, loop)), None):
            name = repr(loop.node.name) if loop.node.name else f"that carries `{state.name}`"
            raise ValueError(
                f"The {loop.node.op_type} node {name} is a recurrent layer written in other "
                "operators, which cannot be converted. Keras 3 exports GRUs and masked layers "
                f"this way: convert the Keras model with `from_keras`. {fix}"
            )
    if matrix := _unrolled_matrix(values):
        raise ValueError(
            f"`{matrix.name}` is the matrix of a recurrent layer that was unrolled into other "
            "operators, which cannot be converted. Convert the original with `from_torch` or "
            f"`from_keras`. {fix}"
        )


def check_functions(functions: Iterable[Any]) -> None:
    """Raises if a function that ONNX could not inline has a recurrence, which would go unseen."""
    for function in functions:
        waiting = list(function.node)
        while waiting:
            node = waiting.pop()
            if is_recurrent(node.op_type) or node.op_type in ("Loop", "Scan"):
                raise ValueError(
                    f"The function {function.name!r} has a {node.op_type} node, and cannot be "
                    "inlined because its opset is not the model's. Export the model with one opset."
                )
            waiting += [inner for graph in subgraphs(node) for inner in graph.node]


def _recurs(state: GraphValue, loop: LoopBody) -> bool:
    """Whether a state comes back to itself through a layer's math, and not by a recurrent node.

    Counters and results that are being collected come back through sums and joins alone. Around a
    recurrent node, pointwise math is how its state is masked.
    """
    inside = {value for value in loop.body if not is_recurrent(value.op)}
    math = _PRODUCTS | _POINTWISE if len(inside) == len(loop.body) else _PRODUCTS

    def parents(value: GraphValue) -> Iterable[GraphValue]:
        return inside.intersection(value.operands)

    return any(v.op in math and state in ancestors(v, parents) for v in ancestors(state, parents))


def _unrolled_matrix(values: Values) -> GraphValue | None:
    """A stored matrix that multiplies what it has just produced, with no other product between."""
    uses = collections.defaultdict[GraphValue, set[GraphValue]](set)
    for product in values.all:
        for operand in product.operands[:2] if product.op in _PRODUCTS else ():
            while operand.op in ("Cast", "Identity", "Transpose") and operand.operands:
                operand = operand.operands[0]
            if operand.op in (TENSOR, "Constant"):
                uses[operand].add(product)

    def parents(value: GraphValue) -> list[GraphValue]:
        return [] if value.op in _PRODUCTS or is_recurrent(value.op) else value.operands

    for matrix, products in uses.items():
        for product in products if len(products) > 1 else ():
            before = {v for operand in product.operands for v in ancestors(operand, parents)}
            if before & (products - {product}):
                return matrix
    return None
