"""The dense layers in which Flax's cells keep their weights, read and written."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.cells import Cell
from jaxrnn.interop import layouts
from jaxrnn.interop.foreign import class_name, known_class, package, to_numpy
from jaxrnn.interop.layouts import CELLS, GATES, Arrays, Kind, reorder


class Dense(NamedTuple):
    """One of a Flax cell's dense layers: some gates of the product with `x` or with `h`."""

    name: str
    side: str
    gates: str
    bias: bool


_LETTERS = {"x": "i", "h": "h"}  # What Flax calls each side.


def _per_gate(gates: str, biased: list[str], **renamed: str) -> list[Dense]:
    parts = [(letter + gate, side, gate) for side, letter in _LETTERS.items() for gate in gates]
    return [Dense(renamed.get(name, name), side, g, name in biased) for name, side, g in parts]


def _joined(gates: str, biased: str, prefix: str = "dense_") -> list[Dense]:
    return [Dense(prefix + _LETTERS[side], side, gates, side == biased) for side in _LETTERS]


KINDS: dict[str, Kind] = {
    "LSTMCell": "LSTM",
    "OptimizedLSTMCell": "LSTM",
    "GRUCell": "GRU",
    "SimpleCell": "RNN",
}
_LSTM_BIASES = ["hi", "hf", "hg", "ho"]
_DENSE_LAYERS = {
    "flax.linen": {
        "LSTMCell": _per_gate("ifgo", _LSTM_BIASES),
        "OptimizedLSTMCell": _per_gate("ifgo", _LSTM_BIASES),
        "GRUCell": _per_gate("rzn", ["ir", "iz", "in", "hn"]),
        "SimpleCell": _joined("h", "x", prefix=""),
    },
    "flax.nnx": {
        "LSTMCell": _per_gate("ifgo", _LSTM_BIASES, **{"if": "if_"}),
        "OptimizedLSTMCell": _joined("ifgo", "h"),
        "GRUCell": _joined("rzn", "x"),
        "SimpleCell": _joined("h", "x"),
    },
}
_FUNCTIONS = ("activation_fn", "gate_fn")


def _stored_weights(api: Any, cell: Any, parts: list[Dense], params: Any) -> dict[str, Any]:
    """A cell's weights, under names such as "hn/bias"."""
    if api.__name__ == "flax.nnx":
        held = {}
        for part in parts:
            dense = getattr(cell, part.name)
            plain = known_class(dense, api, ["Linear"], "__call__")
            if not plain or dense.dot_general is not jax.lax.dot_general:
                raise ValueError(
                    f"`{part.name}` must be an `nnx.Linear` with the usual `dot_general`, got "
                    f"{class_name(dense)}. Quantised and adapted layers are not supported."
                )
            usual = package("flax.nnx.nn.dtypes").promote_dtype
            if dense.promote_dtype is not usual:
                raise ValueError(
                    f"`{part.name}` has a `promote_dtype` of its own, which may change its inputs "
                    "and weights. If it does not, copy the weights into a cell without one."
                )
            held |= {f"{part.name}/kernel": dense.kernel, f"{part.name}/bias": dense.bias}
        return {name: param.get_value() for name, param in held.items() if param is not None}
    if params is None and cell.scope is not None:
        params = cell.variables.get("params")
    if not isinstance(params, Mapping):
        raise ValueError(
            "A Linen module needs its `variables`, or to be bound. For a `Bidirectional` they are "
            '`{"forward_rnn": ..., "backward_rnn": ...}`, each with the parameters of one cell.'
        )
    return package("flax.traverse_util").flatten_dict(api.meta.unbox(params), sep="/")


def read_cell(api: Any, name: str, cell: Any, params: Any) -> Cell:
    kind, parts = KINDS[name], _DENSE_LAYERS[api.__name__][name]
    stored = _stored_weights(api, cell, parts, params)
    expected = {f"{p.name}/kernel" for p in parts} | {f"{p.name}/bias" for p in parts if p.bias}
    if set(stored) != expected:
        raise ValueError(
            f"Flax's {name} has the parameters {sorted(expected)}, got {sorted(stored)}. Of a "
            "whole model's, pass the part that is this module's."
        )
    stored = {path: to_numpy(path, value) for path, value in stored.items()}
    hidden = getattr(cell, "features", None) or cell.hidden_features
    weights = {}
    for side in "xh":
        own = [part for part in parts if part.side == side]
        kernels = [stored[f"{part.name}/kernel"] for part in own]
        rows = kernels[0].shape[:1] if side == "x" else (hidden,)
        for part, kernel in zip(own, kernels, strict=True):
            columns = len(part.gates) * hidden
            layouts.check_shape(f"{part.name}/kernel", kernel, (*rows, columns))
            layouts.check_shape(f"{part.name}/bias", stored.get(f"{part.name}/bias"), (columns,))
        order, zeros = "".join(part.gates for part in own), np.zeros_like(kernels[0][0])
        weights[f"w_{side}"] = reorder(np.concatenate(kernels, -1), order, GATES[kind])
        if any(part.bias for part in own):
            biases: list[Any] = [stored.get(f"{part.name}/bias", zeros) for part in own]
            weights[f"b_{side}"] = reorder(np.concatenate(biases), order, GATES[kind])
    arrays = Arrays(**weights)
    if getattr(cell, "residual", False):  # h U + h = h (U + I), in a type that keeps U's digits.
        arrays = arrays._replace(w_h=arrays.w_h + np.eye(hidden, dtype=np.float32))
    functions = {fn: getattr(cell, fn) for fn in _FUNCTIONS if hasattr(cell, fn)}
    return CELLS[kind](*(arrays if kind == "GRU" else arrays.with_one_bias()), **functions)


def write_cell(
    api: Any, cell: Any, optimized: bool, deterministic: bool
) -> tuple[Any, dict[str, Any]]:
    """A Flax cell and its parameters, which in NNX it also holds."""
    kind, arrays = layouts.take_apart(cell, "Flax", _FUNCTIONS, deterministic=deterministic)
    name = [name for name in KINDS if KINDS[name] == kind][-1 if optimized else 0]
    parts, gates = _DENSE_LAYERS[api.__name__][name], GATES[kind]
    w_x, w_h, b_x, b_h = jax.tree.leaves(arrays.with_both_biases())
    biases = {"x": b_x + b_h, "h": b_x + b_h}  # Only one side of a gate has a bias, ...
    if kind == "GRU":  # ... except that r scales b_hn.
        n = slice(2 * cell.hidden_features, None)
        biases["x"][n], biases["h"][n] = b_x[n], b_h[n]
        if b_h[n].any() and not any(part.bias for part in parts if part.side == "h"):
            raise ValueError(
                "`nnx.GRUCell` has no `b_hn`, the last third of `b_h`, and here it is not zero. "
                "Linen's has (`linen=True`), and so has `jaxrnn.nnx.Recurrent(layer)`."
            )
    params = {}
    for part in parts:
        whole = {"kernel": w_x if part.side == "x" else w_h}
        whole |= {"bias": biases[part.side]} if part.bias else {}
        params[part.name] = {
            k: jnp.asarray(reorder(v, gates, part.gates)) for k, v in whole.items()
        }

    options = {fn: getattr(cell, fn) for fn in _FUNCTIONS if hasattr(cell, fn)}
    options |= {"dtype": None, "param_dtype": w_x.dtype.type}
    if api.__name__ == "flax.linen":
        return getattr(api, name)(cell.hidden_features, **options), params
    sizes = cell.in_features, cell.hidden_features
    made = api.eval_shape(lambda: getattr(api, name)(*sizes, **options, rngs=api.Rngs(0)))
    for dense, weights in params.items():
        for weight, array in weights.items():
            setattr(getattr(made, dense), weight, api.Param(array))
    return made, params
