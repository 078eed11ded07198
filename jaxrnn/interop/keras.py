"""Keras 3's `LSTM`, `GRU`, `SimpleRNN` and `Bidirectional`, on any of its backends."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import checks
from jaxrnn.cells import Cell
from jaxrnn.cells.activations import Activation
from jaxrnn.interop import layouts
from jaxrnn.interop.activations import formula_of, function_of
from jaxrnn.interop.foreign import check_no_hooks, class_name, known_class, package, to_numpy
from jaxrnn.interop.layouts import CELLS, KERAS, Arrays, Kind
from jaxrnn.layers import Bidirectional, Layer, Reversed, Stack, check_layer
from jaxrnn.merging import Merge

_CLASSES: dict[Kind, str] = {"LSTM": "LSTM", "GRU": "GRU", "RNN": "SimpleRNN"}
_CELL_KINDS: dict[str, Kind] = {f"{name}Cell": kind for kind, name in _CLASSES.items()}
_WRAPPERS = (*_CLASSES.values(), "RNN")
_METHODS = (  # Those that decide what is computed.
    *("__call__", "call", "inner_loop", "get_initial_state"),
    *("_compute_carry_and_output", "_compute_carry_and_output_fused"),
)
_FUNCTIONS = {"activation_fn": "activation", "gate_fn": "recurrent_activation"}
_OPTIONS = ("reset_after", "recurrent_dropout")  # Named alike on both sides.
_MERGE_MODES: dict[Merge, str] = {"concat": "concat", "sum": "sum", "mean": "ave", "mul": "mul"}

_AS_IN_JAX = (
    *("celu", "elu", "hard_sigmoid", "hard_silu", "hard_tanh", "log_sigmoid", "mish", "relu"),
    *("relu6", "selu", "sigmoid", "silu", "softplus", "sparse_plus", "squareplus"),
)
_ACTIVATIONS: dict[str, Activation] = {name: getattr(jax.nn, name) for name in _AS_IN_JAX} | {
    "exponential": jnp.exp,
    "gelu": function_of("Gelu"),  # JAX's is approximate by default.
    "leaky_relu": function_of("LeakyRelu", 0.2),  # JAX's slope is 0.01.
    "linear": jax.nn.identity,
    "softsign": jax.nn.soft_sign,
    "tanh": jnp.tanh,
}


@checks.switches
def from_keras(layer: Any, *, deterministic: bool = False) -> Layer:
    """Converts a built `LSTM`, `GRU`, `SimpleRNN`, `RNN` or `Bidirectional`, or a cell.

    A `Sequential` of those, and `StackedRNNCells`, give a `Stack`. `go_backwards` gives a
    `Reversed`, whose outputs are in input order: Keras's are those, flipped along time.

    Args:
        layer: The Keras layer.
        deterministic: Whether to leave all dropout behind. A layer with `dropout` on its inputs,
            which cells here lack, needs it.
    """
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(layer, keras.Layer):
        raise TypeError(f"`layer` must be a Keras 3 layer, got {class_name(layer)}.")
    check_no_hooks(layer, "Remove the hook.")
    if known_class(layer, keras, ["Sequential"], "__call__", "call"):
        return _read_sequential(keras, layer, deterministic)

    others = ("Bidirectional", "StackedRNNCells")
    name = known_class(layer, keras.layers, [*_CELL_KINDS, *_WRAPPERS, *others], *_METHODS)
    if name in _CELL_KINDS:
        return _read_cell(keras, layer, _CELL_KINDS[name], deterministic)
    if name in _WRAPPERS:
        cell = from_keras(layer.cell, deterministic=deterministic)
        return Reversed(cell) if layer.go_backwards else cell
    if name == "StackedRNNCells":
        return layouts.stacked([from_keras(c, deterministic=deterministic) for c in layer.cells])
    if name == "Bidirectional":
        merges: list[Merge] = [m for m, mode in _MERGE_MODES.items() if mode == layer.merge_mode]
        if not merges:
            raise ValueError(
                f"`Bidirectional` has one output, so it cannot hold "
                f"`merge_mode={layer.merge_mode!r}`. Convert `forward_layer` and `backward_layer`, "
                "and merge their outputs yourself."
            )
        halves = layer.forward_layer, layer.backward_layer
        first, second = (from_keras(half, deterministic=deterministic) for half in halves)
        if isinstance(first, Reversed):  # Then Keras has both halves in reading order.
            return Reversed(Bidirectional(first.layer, second, merges[0]))
        return Bidirectional(first, second.layer, merges[0])  # pyright: ignore[reportAttributeAccessIssue]
    raise TypeError(
        f"`{layer.name}` is a {class_name(layer)}, not one of Keras's recurrent layers. Pick those "
        "out of a model with `model.get_layer(name)`."
    )


@checks.switches
def to_keras(layer: Layer, *, deterministic: bool = False, **options: Any) -> Any:
    """Makes a built Keras layer with a layer's weights, or a `Sequential` for a `Stack`.

    Args:
        layer: A cell, a `Reversed` or `Bidirectional` of cells, or a `Stack` of those. `Reversed`
            gives `go_backwards=True`, for which Keras returns the outputs flipped along time.
        deterministic: Whether to leave all dropout behind.
        **options: For the top recurrent layer, such as `return_state`. `return_sequences` and
            `zero_output_for_mask` are true by default, as in `scan`.
    """
    check_layer("layer", layer)
    keras = package("keras")
    (*lower, top), dropout = layouts.unstacked(layer)
    _refuse_flip_inside(lower)
    dtype, parts = layouts.exported_dtype(layer).name, []
    always = {"return_sequences": True, "zero_output_for_mask": True, "dtype": dtype}
    for level in lower:
        parts.append(_write_level(keras, level, deterministic, always))
        if dropout and not deterministic:
            parts.append(keras.layers.Dropout(dropout, dtype=dtype))
    last = _write_level(keras, top, deterministic, always | options)
    if not lower:
        return last
    if options.get("return_state"):
        raise ValueError("A `Sequential` cannot have `return_state`. Convert each layer alone.")
    return keras.Sequential([keras.Input((None, layer.in_features), dtype=dtype), *parts, last])


def _refuse_flip_inside(lower: Sequence[Layer]) -> None:
    for level in lower:
        if isinstance(level, Stack):
            _refuse_flip_inside(level.layers)
        elif isinstance(level, Reversed):
            raise ValueError(
                "With `go_backwards` Keras hands the next layer a flipped sequence, and a "
                "`Reversed` in a `Stack` does not. Convert each layer alone."
            )


def _shared_options(cell: Any, deterministic: bool) -> dict[str, Any]:
    """Of Keras's cell or of ours."""
    options = {name: getattr(cell, name) for name in _OPTIONS if hasattr(cell, name)}
    return options | {"recurrent_dropout": 0.0} if deterministic else options


def _read_sequential(keras: Any, model: Any, deterministic: bool) -> Layer:
    levels, gaps = [], [[]]  # The dropout before each level, and after the last.
    for part in model.layers:
        if type(part) is keras.layers.Dropout:
            gaps[-1].append(part)
        else:
            levels.append(from_keras(part, deterministic=deterministic))
            gaps.append([])
    _refuse_flip_inside(levels[:-1])
    found = [dropout for gap in gaps for dropout in gap]
    one_in_each_gap = [len(gap) for gap in gaps] == [0, *[1] * (len(levels) - 1), 0]
    alike = all(d.rate == found[0].rate and d.noise_shape is None for d in found)
    if found and one_in_each_gap and alike and not deterministic:
        return layouts.stacked(levels, found[0].rate)
    for dropout in found:
        target = "A `Stack`, with its one rate between all layers,"
        layouts.leave_dropout(f"{dropout.name}.rate", dropout.rate, target, deterministic)
    return layouts.stacked(levels)


def _read_cell(keras: Any, cell: Any, kind: Kind, deterministic: bool) -> Cell:
    if not cell.built:
        raise ValueError(f"`{cell.name}` has no weights yet. Call the layer, or load its weights.")
    layouts.leave_dropout("dropout", cell.dropout, "jaxrnn", deterministic)
    options = _shared_options(cell, deterministic)
    for ours, theirs in _FUNCTIONS.items():
        if hasattr(cell, theirs):
            options[ours] = _read_activation(keras, theirs, getattr(cell, theirs))

    def read(name: str) -> np.ndarray:
        return to_numpy(name, keras.ops.convert_to_numpy(getattr(cell, name)))

    biases = np.atleast_2d(read("bias")) if cell.use_bias else []  # Two rows with `reset_after`.
    theirs = Arrays(read("kernel"), read("recurrent_kernel"), *biases)
    return CELLS[kind](*KERAS.read(kind, theirs), **options)


def _read_activation(keras: Any, name: str, fn: Any) -> Activation:
    for known, ours in _ACTIVATIONS.items():
        if fn is getattr(keras.activations, known, None):
            return ours
    if type(fn) is keras.layers.LeakyReLU:
        return function_of("LeakyRelu", fn.negative_slope)
    shown = f"`{name}={getattr(fn, '__name__', class_name(fn))}`"
    if keras.backend.backend() != "jax":
        raise ValueError(f"{shown} has no counterpart in JAX. Load the model with Keras on JAX.")
    if getattr(fn, "weights", None):
        raise ValueError(f"{shown} has weights or state of its own, which a cell cannot hold.")
    row = jnp.linspace(2.0, -3.0, 8)[None]
    whole, halves = fn(row), np.concatenate([fn(half) for half in jnp.split(row, 2, -1)], -1)
    if whole.shape != row.shape or not np.allclose(whole, halves, equal_nan=True):
        raise ValueError(f"{shown} is not elementwise, as a cell's activations must be.")
    return fn


def _write_level(keras: Any, level: Layer, deterministic: bool, options: dict[str, Any]) -> Any:
    backwards = isinstance(level, Reversed)
    inner = level.layer if isinstance(level, Reversed) else level
    if isinstance(inner, Bidirectional):
        shared = {key: value for key, value in options.items() if key != "name"}
        first, weights = _write_cell(keras, inner.forward, backwards, deterministic, shared)
        second, more = _write_cell(keras, inner.backward, not backwards, deterministic, shared)
        own = {"name": options.get("name"), "dtype": options["dtype"]}
        made = keras.layers.Bidirectional(
            first, _MERGE_MODES[inner.merge], backward_layer=second, **own
        )
        weights += more
    else:
        made, weights = _write_cell(keras, inner, backwards, deterministic, options)
    made.build((None, None, level.in_features))
    made.set_weights(weights)
    return made


def _write_cell(
    keras: Any, cell: Any, backwards: bool, deterministic: bool, options: dict[str, Any]
) -> tuple[Any, list[np.ndarray]]:
    """A layer that is not built yet, and its weights."""
    kind, arrays = layouts.take_apart(cell, "Keras", [*_FUNCTIONS, *_OPTIONS], deterministic=True)
    own = _shared_options(cell, deterministic)
    for ours, theirs in _FUNCTIONS.items():
        if hasattr(cell, ours):
            own[theirs] = _write_activation(keras, ours, getattr(cell, ours))
    two_rows = own.get("reset_after") and arrays.has_bias
    theirs = KERAS.write(kind, arrays.with_both_biases() if two_rows else arrays.with_one_bias())
    w_x, w_h, *biases = jax.tree.leaves(theirs)
    made = getattr(keras.layers, _CLASSES[kind])(
        cell.hidden_features, use_bias=arrays.has_bias, go_backwards=backwards, **own, **options
    )
    return made, [w_x, w_h, *([np.stack(biases)] if two_rows else biases)]


def _write_activation(keras: Any, name: str, fn: Activation) -> Any:
    formula = formula_of(fn)
    for known, ours in _ACTIVATIONS.items():
        if ours is fn or ours == formula:
            return known
    if formula and formula.name == "LeakyRelu":
        return keras.layers.LeakyReLU(*formula.parameters)
    if getattr(fn, "__module__", "").startswith("keras."):
        return fn
    raise ValueError(f"Keras has no activation that is known to equal `{name}={fn!r}`.")
