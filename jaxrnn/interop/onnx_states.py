"""Decides whether a layer may go without an ONNX node's initial state.

It may if the state is zeros, which is `scan`'s default, or if it comes from the entries of the
graph's inputs, which makes it the caller's to give. Anything else is the model's own.
"""

from collections.abc import Callable

from jaxrnn.interop.onnx_folding import MOVES, NotStored, fold
from jaxrnn.interop.onnx_values import EITHER, INPUT, TENSOR, GraphValue, ancestors

# The inputs whose entries an operator hands on as they are.
_HANDED_ON = {
    **dict.fromkeys(MOVES, slice(1)),
    **dict.fromkeys([EITHER, "Concat"], slice(None)),
    **dict.fromkeys(["Pad", "ScatterElements", "ScatterND"], slice(0, 3, 2)),
    "Where": slice(1, None),
}
_PICKERS = {"Gather", "GatherElements", "GatherND", "Where"}  # Another input's entries choose.
_ZERO_IF_ALL_ARE = {"Abs", "Add", "Neg", "ReduceMean", "ReduceSum", "Relu", "Sub", "Sum", "Tanh"}
_ZERO_IF_ONE_IS = {"MatMul", "Mul"}


def is_the_models_own(state: GraphValue, opset: int) -> bool:
    """Whether a state may have entries that are not zero, and that no input's entries decide."""
    try:
        return bool(fold(state, opset).any())
    except NotStored:
        pass
    values = ancestors(state, lambda value: value.operands)
    leaves = {v: not _is_stored_zeros(v, opset) for v in values if not v.operands}

    def may_be_non_zero(value: GraphValue, known: set[GraphValue]) -> bool:
        if value in leaves:
            return leaves[value]
        if value.op == "Sub" and len(set(value.operands)) == 1:
            return False
        if value.op in _ZERO_IF_ONE_IS:
            return known.issuperset(value.operands)
        if value.op == "Div":
            return value.operands[0] in known
        parts = value.operands if value.op in _ZERO_IF_ALL_ARE else _handed_on(value)
        return not parts or not known.isdisjoint(parts)

    non_zero = _all_that(may_be_non_zero, values)

    def reads_an_input(value: GraphValue, known: set[GraphValue]) -> bool:
        read = value.operands if value.op in _PICKERS else _handed_on(value) or value.operands
        return value in non_zero and (value.op == INPUT or not known.isdisjoint(read))

    from_inputs = _all_that(reads_an_input, values)

    def has_own_entries(value: GraphValue, known: set[GraphValue]) -> bool:
        if parts := _handed_on(value):
            return not known.isdisjoint(parts)
        return value in non_zero and value not in from_inputs

    return state in _all_that(has_own_entries, values)


def _handed_on(value: GraphValue) -> list[GraphValue]:
    """The values whose entries make up this one. There are none if it computes its own."""
    if value.op == "Pad" and any(a.name == "value" and a.f for a in value.proto.attribute):
        return []  # Before opset 11, the padding is an attribute.
    return [v for v in value.inputs[_HANDED_ON.get(value.op, slice(0))] if v is not None]


def _is_stored_zeros(value: GraphValue, opset: int) -> bool:
    if value.op == "ConstantOfShape":  # Its one entry, whatever the shape.
        tensors = [GraphValue(value.name, 0, TENSOR, [], a.t) for a in value.proto.attribute]
        return all(_is_stored_zeros(tensor, opset) for tensor in tensors)
    try:
        return not fold(value, opset).any()
    except NotStored:
        return False


def _all_that(
    holds: Callable[[GraphValue, set[GraphValue]], bool], values: list[GraphValue]
) -> set[GraphValue]:
    """The least set of values that a rule leads to. Only loops need a further round."""
    known: set[GraphValue] = set()
    while True:
        before = len(known)
        for value in values:
            if value not in known and holds(value, known):
                known.add(value)
        if len(known) == before:
            return known
