"""Writes PyTorch's modules and state dicts."""

from typing import Any

import numpy as np

from jaxrnn import checks
from jaxrnn.interop import layouts
from jaxrnn.interop.foreign import package
from jaxrnn.interop.layouts import CELLS, TORCH, Arrays, Kind
from jaxrnn.interop.torch_import import NAMES, NONLINEARITIES, PROJECTION, name_suffixes
from jaxrnn.layers import Bidirectional, Layer, check_layer


@checks.switches
def to_torch(
    layer: Layer, *, batch_first: bool = True, cell: bool = False, deterministic: bool = False
) -> Any:
    """Makes an `nn.LSTM`, `nn.GRU` or `nn.RNN` with a layer's weights.

    Args:
        layer: A cell or a `Bidirectional`, or a `Stack` of like ones.
        batch_first: As in PyTorch. The default is `scan`'s layout, not PyTorch's.
        cell: Whether to make an `nn.LSTMCell`, `nn.GRUCell` or `nn.RNNCell` instead.
        deterministic: Whether to leave all dropout behind.
    """
    name, options, state = _write_layer(layer, cell, deterministic)
    if not cell:
        options["batch_first"] = batch_first
    torch = package("torch")
    module = getattr(torch.nn, name)(**options, device="meta")  # Draws no weights.
    module.load_state_dict({k: torch.from_numpy(v) for k, v in state.items()}, assign=True)
    return module


@checks.switches
def to_torch_state_dict(
    layer: Layer, *, prefix: str = "", cell: bool = False
) -> dict[str, np.ndarray]:
    """The state dict of `to_torch(layer)` as NumPy arrays, made without PyTorch."""
    if not isinstance(prefix, str):
        raise TypeError(
            f'`prefix` must be a name such as "encoder.rnn", got {checks.show(prefix)}.'
        )
    prefix = prefix if prefix[-1:] in ("", ".", "_") else f"{prefix}."
    *_, state = _write_layer(layer, cell, deterministic=True)
    return {prefix + name: array for name, array in state.items()}


def _write_layer(
    layer: Layer, cell: bool, deterministic: bool
) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """A class's name, its arguments and its state dict."""
    check_layer("layer", layer)
    levels, dropout = layouts.unstacked(layer)
    both_ways = [isinstance(level, Bidirectional) for level in levels]
    if len(set(both_ways)) > 1:
        raise ValueError("In PyTorch all layers are bidirectional or none is. Convert each alone.")
    for level in levels:
        if isinstance(level, Bidirectional) and level.merge != "concat":
            raise ValueError(
                f"PyTorch joins the outputs of both directions, so it cannot hold "
                f"`merge={level.merge!r}`. Convert the layer with 'concat', and merge the halves."
            )
    cells = [
        c
        for x in levels
        for c in ([x.forward, x.backward] if isinstance(x, Bidirectional) else [x])
    ]
    forms, weights, projections = zip(*(_write_cell(c, deterministic) for c in cells), strict=True)
    if unlike := [form for form in forms if form != forms[0]]:
        raise ValueError(
            f"The cells of a PyTorch module are alike, but here are {forms[0]} and {unlike[0]}. "
            "Convert each alone."
        )
    if cell and (len(cells) > 1 or projections[0] is not None):
        raise ValueError("With `cell=True`, `layer` must be one cell, and have no `w_proj`.")

    (kind, options), bias = forms[0], any(arrays.has_bias for arrays in weights)
    suffixes = [s for level in name_suffixes(len(levels), 1 + both_ways[0], cell) for s in level]
    state = {}
    for suffix, arrays, w_proj in zip(suffixes, weights, projections, strict=True):
        theirs = TORCH.write(kind, arrays.with_both_biases() if bias else arrays)
        named = zip((*NAMES, PROJECTION), (*theirs, w_proj), strict=True)
        state |= {stem + suffix: array for stem, array in named if array is not None}
    options = options | {"input_size": layer.in_features, "bias": bias}
    if not cell:
        options |= {"num_layers": len(levels), "bidirectional": both_ways[0]}
        options["dropout"] = 0.0 if deterministic else dropout
    dtype = layouts.exported_dtype(layer)
    return (
        kind + "Cell" * cell,
        options,
        {k: np.array(v, dtype, order="C") for k, v in state.items()},
    )


def _write_cell(cell: Any, deterministic: bool) -> tuple[tuple[Kind, dict[str, Any]], Arrays, Any]:
    """A cell's kind and arguments, its weights in our layout, and its projection in theirs."""
    has = ["activation_fn"] if type(cell) is CELLS["RNN"] else ["w_proj"]
    kind, arrays = layouts.take_apart(cell, "PyTorch", has, deterministic=deterministic)
    options: dict[str, Any] = {"hidden_size": cell.hidden_features}
    if kind == "RNN":
        names = [name for name, fn in NONLINEARITIES.items() if fn is cell.activation_fn]
        if not names:
            raise ValueError(
                "PyTorch's RNN needs an `activation_fn` of `jnp.tanh` or `jax.nn.relu`, got "
                f"{cell.activation_fn!r}."
            )
        options["nonlinearity"] = names[0]
    if (w_proj := getattr(cell, "w_proj", None)) is None:
        return (kind, options), arrays, None
    if cell.out_features >= cell.hidden_features:
        raise ValueError(f"PyTorch needs a `w_proj` that narrows, got shape {w_proj.shape}.")
    return (kind, options | {"proj_size": cell.out_features}), arrays, w_proj.T
