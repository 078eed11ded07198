"""An ONNX `LSTM`, `GRU` or `RNN` node's attributes and weights, to and from cells."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.cells import Cell, Gates, GRUCell, LSTMCarry, LSTMCell, Weights
from jaxrnn.cells.activations import Activation, recall
from jaxrnn.interop import layouts
from jaxrnn.interop.activations import Clipped, formula_of, function_of
from jaxrnn.interop.layouts import CELLS, GATES, ONNX, Arrays, Kind, reorder
from jaxrnn.layers import Bidirectional, Layer, Reversed
from jaxrnn.pytree import option

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")
_PEEPHOLES, _OUR_PEEPHOLES = "iof", "ifo"
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}

# A node's activations f, g and h, under our names, with their defaults.
_ROLES: dict[Kind, dict[str, str]] = {
    "LSTM": {"gate_fn": "Sigmoid", "activation_fn": "Tanh", "output_fn": "Tanh"},
    "GRU": {"gate_fn": "Sigmoid", "activation_fn": "Tanh"},
    "RNN": {"activation_fn": "Tanh"},
}
# The default alpha and beta of those that take them. `None` is where the standard gives no value,
# or one that ONNX Runtime does not use.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    "Affine": (None, None),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (None, None),
    "ThresholdedRelu": (None,),
}
_LISTS = ("activation_alpha", "activation_beta")
_ATTRIBUTES = {*_LISTS, "activations", "clip", "direction", "hidden_size", "layout"}
_ATTRIBUTES |= {"output_sequence"}  # Before opset 7. Like `layout`, it concerns only the outputs.
_OWN_ATTRIBUTE = {"LSTM": "input_forget", "GRU": "linear_before_reset", "RNN": None}


class OnnxLSTMCell(LSTMCell):
    """An LSTM whose output has an activation of its own: `h′ = o ⊙ output_fn(c′)`.

    ONNX's LSTM is this when its activations g and h differ, and when it has a `clip`, which ONNX
    Runtime applies before all activations but h.
    """

    output_fn: Activation = option(default=jnp.tanh)

    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, weights: Weights, carry: LSTMCarry, from_x: Gates
    ) -> tuple[LSTMCarry, Array]:
        (c, _), _, residuals = super().forward(weights, carry, from_x)
        h = recall(self.gate_fn, residuals.o)[0] * self.output_fn(c)
        return LSTMCarry(c, h), h

    def check(self) -> None:
        super().check()
        if self.w_proj is not None:
            raise ValueError("ONNX's LSTM has no `w_proj`.")


class RecurrentNode(NamedTuple):
    """What defines a node. Each of `WEIGHTS` that it has starts with an axis of directions."""

    kind: Kind
    attributes: dict[str, Any]
    weights: dict[str, np.ndarray]


def read_node(node: RecurrentNode) -> Layer:
    """The layer that a node computes."""
    kind, attributes, weights = node
    if unknown := set(attributes) - _ATTRIBUTES - {_OWN_ATTRIBUTE[kind]}:
        raise ValueError(f"The attribute `{min(unknown)}` is not supported.")
    if (direction := attributes.get("direction", "forward")) not in _DIRECTIONS:
        raise ValueError(f"`direction` must be one of {list(_DIRECTIONS)}, got {direction!r}.")
    directions = _DIRECTIONS[direction]
    for name in "WR":
        if name not in weights or weights[name].ndim != 3:
            raise ValueError(f"The input `{name}` must be given, and have three axes.")
    hidden = attributes.get("hidden_size", weights["R"].shape[-1])
    rows = len(GATES[kind]) * hidden
    shapes = (rows, weights["W"].shape[-1]), (rows, hidden), (2 * rows,), (3 * hidden,)
    for name, shape in zip(WEIGHTS, shapes, strict=True):
        layouts.check_shape(name, weights.get(name), (directions, *shape))

    functions = _read_activations(kind, attributes, directions)
    cells = [
        _read_cell(
            RecurrentNode(kind, attributes, {k: v[index] for k, v in weights.items()}), functions
        )
        for index in range(directions)
    ]
    if direction == "bidirectional":
        return Bidirectional(cells[0], cells[1])
    return Reversed(cells[0]) if direction == "reverse" else cells[0]


def _read_activations(kind: Kind, attributes: dict[str, Any], directions: int) -> Iterator[Any]:
    """Each direction's activations in turn. Only those that take an alpha or beta use one up."""
    defaults = list(_ROLES[kind].values()) * directions
    given = attributes.get("activations", defaults)
    if len(given) != len(defaults) and (kind, len(given)) != ("RNN", 2):  # Its default has two.
        raise ValueError(f"`activations` must have {len(defaults)} names, got {given}.")
    names = {name.lower(): name for name in _PARAMETERS}
    values = [iter(attributes.get(name, ())) for name in _LISTS]
    for spelled in given:
        if (name := names.get(spelled.lower())) is None:
            raise ValueError(f"The activation {spelled!r} is none of {sorted(_PARAMETERS)}.")
        parameters: list[Any] = list(map(next, values, _PARAMETERS[name]))
        if None in parameters:
            raise ValueError(
                f"The activation {name} needs a value in `{_LISTS[parameters.index(None)]}`: it "
                "has no default on which the standard and ONNX Runtime agree."
            )
        yield function_of(name, *parameters)


def _read_cell(node: RecurrentNode, functions: Iterator[Activation]) -> Cell:
    """One direction, whose weights have lost that axis."""
    kind, attributes, weights = node
    biases = np.split(weights["B"], 2) if "B" in weights else []
    arrays = ONNX.read(kind, Arrays(weights["W"], weights["R"], *biases))
    peephole = reorder(weights.get("P"), _PEEPHOLES, _OUR_PEEPHOLES)
    options: dict[str, Any] = {role: next(functions) for role in _ROLES[kind]}
    if attributes.get("input_forget"):
        if options["gate_fn"] is not jax.nn.sigmoid:
            raise ValueError("`input_forget` is supported only with Sigmoid gates.")
        arrays, peephole = jax.tree.map(_coupled(4), arrays), jax.tree.map(_coupled(3), peephole)
    if (bound := attributes.get("clip")) is not None:
        if not bound > 0:
            raise ValueError(f"`clip` must be positive, got {bound}.")
        options |= {role: Clipped(fn, bound) for role, fn in options.items() if role != "output_fn"}
    if kind == "GRU":
        options["reset_after"] = bool(attributes.get("linear_before_reset"))
    if kind == "LSTM":
        options["peephole"] = None if peephole is None else peephole.reshape(3, -1)
        if options["output_fn"] != options["activation_fn"]:
            return OnnxLSTMCell(*arrays, **options)
        del options["output_fn"]
    return CELLS[kind](*arrays, **options)


def _coupled(blocks: int) -> Any:
    """Makes f = 1 − i, which is σ(−a_i), in a weight whose blocks start with i and f."""

    def couple(weight: np.ndarray) -> np.ndarray:
        i, _, *rest = np.split(weight, blocks, axis=-1)
        return np.concatenate([i, -i, *rest], axis=-1)

    return couple


def write_node(cell: Any) -> RecurrentNode:
    """The node, without a `direction`, that computes a cell when it is deterministic."""
    plain = cell
    if type(cell) is OnnxLSTMCell:
        fields = {name: value for name, value in vars(cell).items() if name != "output_fn"}
        plain = LSTMCell(**fields)
    has = "activation_fn", "gate_fn", "peephole", "reset_after"
    kind, arrays = layouts.take_apart(plain, "ONNX", has, deterministic=True)
    w_x, w_h, b_x, b_h = ONNX.write(kind, arrays.with_both_biases())
    weights = {"W": w_x, "R": w_h}
    if arrays.has_bias:
        weights["B"] = np.concatenate([b_x, b_h])
    if getattr(cell, "peephole", None) is not None:
        peephole = np.array(cell.peephole, w_x.dtype).ravel()
        weights["P"] = reorder(peephole, _OUR_PEEPHOLES, _PEEPHOLES)
    attributes = {"hidden_size": cell.hidden_features, **_write_activations(kind, cell)}
    if isinstance(cell, GRUCell):
        attributes["linear_before_reset"] = int(cell.reset_after)
    return RecurrentNode(kind, attributes, {name: weight[None] for name, weight in weights.items()})


def _write_activations(kind: Kind, cell: Cell) -> dict[str, Any]:
    attributes: dict[str, Any] = {name: [] for name in ("activations", *_LISTS)}
    bounds = set()
    for role in _ROLES[kind]:
        fn = getattr(cell, role, cell.activation_fn)
        if role != "output_fn":
            bounds.add(fn.bound if isinstance(fn, Clipped) else None)
            fn = fn.fn if isinstance(fn, Clipped) else fn
        if (formula := formula_of(fn)) is None or formula.name not in _PARAMETERS:
            name = role if hasattr(cell, role) else "activation_fn"
            raise ValueError(f"ONNX has no activation that is known to equal `{name}={fn!r}`.")
        attributes["activations"].append(formula.name)
        for name, value in zip(_LISTS, formula.parameters, strict=False):
            attributes[name].append(value)
    if len(bounds) > 1:
        raise ValueError(f"ONNX has one `clip` for `gate_fn` and `activation_fn`, got {bounds}.")
    return attributes | {"clip": bounds.pop()}


def both_ways(forward: RecurrentNode, backward: RecurrentNode) -> RecurrentNode | None:
    """One node for the two directions, if they are alike enough."""
    shared = "hidden_size", "clip", "linear_before_reset"
    first, second = forward.attributes, backward.attributes
    if forward.kind != backward.kind or any(first.get(k) != second.get(k) for k in shared):
        return None
    # ONNX Runtime 1.20 to 1.26 look an RNN's alpha and beta up by direction, and abort the process
    # if only one direction has put one in the list.
    if forward.kind == "RNN" and any(len(first[name]) != len(second[name]) for name in _LISTS):
        return None
    attributes = first | {name: first[name] + second[name] for name in ("activations", *_LISTS)}
    weights = {
        name: np.concatenate(
            [n.weights.get(name, np.zeros_like(like)) for n in (forward, backward)]
        )
        for name, like in (forward.weights | backward.weights).items()
    }
    return RecurrentNode(forward.kind, attributes, weights)
