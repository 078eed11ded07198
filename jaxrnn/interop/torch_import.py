"""Reads PyTorch's `nn.LSTM`, `nn.GRU` and `nn.RNN`, their cells, and their state dicts."""

import copy
import itertools
import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.cells import Cell
from jaxrnn.interop import layouts
from jaxrnn.interop.foreign import check_no_hooks, class_name, known_class, package, to_numpy
from jaxrnn.interop.layouts import CELLS, GATES, TORCH, Arrays, Kind
from jaxrnn.layers import Bidirectional, Layer

NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")  # In the order of `Arrays`.
PROJECTION = "weight_hr"
NONLINEARITIES = {"tanh": jnp.tanh, "relu": jax.nn.relu}
_CLASSES = [kind + suffix for kind in CELLS for suffix in ("", "Cell")]
_WEIGHT = re.compile(r"(?:weight|bias)_(?:ih|hh|hr)(?:_l(\d+))?(_reverse)?")
# Also under the names that parametrisations, pruning and the old `weight_norm` give it.
_FIRST_WEIGHT = re.compile(
    r"(.*?)(?:parametrizations\.)?weight_(?:ih|hh)(?:_l0)?(?:\.original\d*|_orig|_v)?"
)
_METHODS = ("__call__", "_call_impl", "forward", "permute_hidden")  # They decide the results.
_MODES = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}


def from_torch(
    source: Any,
    *,
    prefix: str | None = None,
    nonlinearity: str | None = None,
    dropout: float | None = None,
) -> Layer:
    """Converts an `nn.LSTM`, `nn.GRU` or `nn.RNN`, or one of their cells.

    A layer does not hold `batch_first`: run it with `time_major=not module.batch_first`.

    Args:
        source: The module, a model that contains it, or the state dict of either, with tensors or
            arrays as its values. Under the layer's prefix a state dict may hold nothing else.
        prefix: Its name in the model, such as "encoder.rnn". Needed only if there are several.
        nonlinearity: "tanh" or "relu". Needed for the state dict of a plain RNN.
        dropout: The rate between layers. By default the module's, and none for a state dict.

    Returns:
        A cell or a `Bidirectional`, or a `Stack` of them if there are several layers.

    Examples:
        >>> state = {"rnn.weight_ih_l0": np.ones((6, 5)), "rnn.weight_hh_l0": np.ones((6, 2))}
        >>> cell = from_torch(state)
        >>> type(cell).__name__, cell.in_features, cell.hidden_features
        ('GRUCell', 5, 2)
    """
    if isinstance(source, Mapping):
        found = {m[1] for key in source if (m := _FIRST_WEIGHT.fullmatch(str(key)))}
        prefix = _choose(found, prefix)
        own_keys = [key for key in source if _belongs(str(key), prefix, found)]
        state = {str(key).removeprefix(prefix): source[key] for key in own_keys}
        return _read_layer(state, prefix, nonlinearity, dropout or 0.0)

    torch = sys.modules.get("torch")
    if torch is None or not isinstance(source, torch.nn.Module):
        raise TypeError(
            f"`source` must be a PyTorch module or a state dict, got {class_name(source)}. Files "
            "are not opened here: read one with, for example, `safetensors.numpy.load_file`."
        )
    recurrent = (torch.nn.RNNBase, torch.nn.RNNCellBase)
    named = source.named_modules(remove_duplicate=False)
    modules = {name and f"{name}.": m for name, m in named if isinstance(m, recurrent)}
    module = modules[prefix := _choose(set(modules), prefix)]
    if known_class(module, torch.nn, _CLASSES, *_METHODS) is None:
        raise TypeError(f"{class_name(module)} is none of PyTorch's {', '.join(_CLASSES)}.")
    # `nn.RNN` goes by its `mode`, whatever its `nonlinearity` was set to later.
    own = _MODES.get(getattr(module, "mode", ""), getattr(module, "nonlinearity", None))
    if own and nonlinearity not in (None, own):
        raise ValueError(f"`nonlinearity` is {nonlinearity!r}, but the module's is {own!r}.")
    dropout = getattr(module, "dropout", 0.0) if dropout is None else dropout
    return _read_layer(_current_weights(module), prefix, nonlinearity or own, dropout or 0.0)


def name_suffixes(layers: int, directions: int, cell: bool) -> list[list[str]]:
    """What ends the names of each cell's weights, by layer and direction."""
    ends = ["", "_reverse"][:directions]
    return [[""]] if cell else [[f"_l{index}{end}" for end in ends] for index in range(layers)]


def _choose(found: set[str], prefix: str | None) -> str:
    if not found:
        raise ValueError(
            "Found no LSTM, GRU or RNN: nothing has a `weight_ih_l0` or `weight_ih`. A quantised "
            "or scripted module is not supported; of a checkpoint, pass the state dict inside it."
        )
    matching = found if prefix is None else found & {prefix} or found & {f"{prefix}."}
    if len(matching) != 1:
        raise ValueError(f"`prefix` must be one of {sorted(found)}, got {prefix!r}.")
    return matching.pop()


def _belongs(key: str, prefix: str, found: set[str]) -> bool:
    """Whether a state dict's key is that of the layer at `prefix`, of the layers `found`."""
    if not key.startswith(prefix):
        return False
    if prefix[-1:] in ("", "."):
        return True
    # A prefix such as "enc_" is no module's, and also starts "enc_2_weight_ih" and "enc_fc.bias".
    longer = tuple(other for other in found if len(other) > len(prefix))
    return "." not in key.removeprefix(prefix) and not key.startswith(longer)


def _current_weights(module: Any) -> dict[str, Any]:
    """The weights that the module's `forward` would use in evaluation."""
    if stale := [name for name in vars(module) if _WEIGHT.fullmatch(name)]:
        raise ValueError(
            f"`{stale[0]}` is set by a hook, as in pruning and the old `weight_norm`, so it may be "
            "out of date. Make it a parameter with `prune.remove`, `remove_weight_norm` or "
            "`remove_spectral_norm`."
        )
    check_no_hooks(module, "Remove the hook, or pass the module's `state_dict()`.")
    parametrised = getattr(module, "parametrizations", {})
    weights = {
        name: _evaluate(name, parametrised[name]) if name in parametrised else getattr(module, name)
        for name in dir(module)
        if _WEIGHT.fullmatch(name)
    }
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    layers, directions = getattr(module, "num_layers", 0), getattr(module, "bidirectional", 0) + 1
    ends = itertools.chain(*name_suffixes(layers, directions, cell=not layers))
    used = {stem + end for end in ends for stem in (*NAMES, PROJECTION)}
    if unused := sorted(set(weights) - used):
        raise ValueError(
            f"The module has {unused}, which its `num_layers` and `bidirectional` leave unused. "
            "Delete them, or correct those settings."
        )
    return weights


def _evaluate(name: str, parametrisation: Any) -> np.ndarray:
    """A parametrised weight, from copies, because `spectral_norm` changes as it is read."""
    torch = package("torch")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        first, second = (to_numpy(name, copy.deepcopy(parametrisation)()) for _ in range(2))
        if not np.allclose(first.astype(float), second.astype(float), equal_nan=True):
            raise ValueError(
                f"The parametrisation of `{name}` is random, which a layer cannot hold. If it is "
                "so only in training, as dropout is, call the module's `eval()` first."
            )
        return to_numpy(name, copy.deepcopy(parametrisation).eval()())


def _read_layer(
    state: dict[str, Any], prefix: str, nonlinearity: str | None, dropout: float
) -> Layer:
    matches = [match for name in state if (match := _WEIGHT.fullmatch(name))]
    indices = {match[1] for match in matches} - {None}
    directions = 2 if any(match[2] for match in matches) else 1
    suffixes = name_suffixes(len(indices), directions, cell=not indices)
    stems = list(NAMES if any(name.startswith("bias") for name in state) else NAMES[:2])
    stems += [PROJECTION] * any(name.startswith(PROJECTION) for name in state)
    expected = {stem + suffix for level in suffixes for suffix in level for stem in stems}
    unknown = set(state) - expected
    wrong = {"lacks": expected - set(state), "has the unknown": unknown}
    if faults := [
        f"{f} {sorted(prefix + n for n in names)}" for f, names in wrong.items() if names
    ]:
        advice = (
            " An unknown key may change what the layer computes. If it is a parametrisation's, "
            "pass the module itself; if it has no part in the layer, leave it out."
        )
        raise ValueError(f"The state dict {', and '.join(faults)}.{advice * bool(unknown)}")

    arrays = {prefix + name: to_numpy(prefix + name, value) for name, value in state.items()}
    layers: list[Layer] = []
    for level in suffixes:
        cells = [_read_cell(arrays, prefix, suffix, nonlinearity) for suffix in level]
        layers.append(Bidirectional(cells[0], cells[1]) if directions == 2 else cells[0])
    return layouts.stacked(layers, dropout)


def _read_cell(
    state: dict[str, np.ndarray], prefix: str, suffix: str, nonlinearity: str | None
) -> Cell:
    names = [prefix + stem + suffix for stem in (*NAMES, PROJECTION)]
    w_x, w_h, b_x, b_h, w_proj = state[names[0]], state[names[1]], *map(state.get, names[2:])
    for name, matrix in (names[0], w_x), (names[1], w_h), (names[4], w_proj):
        if matrix is not None and (matrix.ndim != 2 or not matrix.size):
            raise ValueError(f"`{name}` must be a matrix, got shape {matrix.shape}.")
    rows, hidden = len(w_h), (w_h if w_proj is None else w_proj).shape[1]
    kinds: list[Kind] = [kind for kind in CELLS if len(GATES[kind]) * hidden == rows]
    if not kinds or (w_proj is not None and kinds != ["LSTM"]):
        raise ValueError(
            f"`{names[1]}` has shape {w_h.shape}, but a state of {hidden} needs {4 * hidden} rows "
            f"in an LSTM, {3 * hidden} in a GRU or {hidden} in an RNN; only an LSTM is projected."
        )
    shapes = (rows, w_x.shape[1]), w_h.shape, (rows,), (rows,), (w_h.shape[1], hidden)
    for name, shape in zip(names, shapes, strict=True):
        layouts.check_shape(name, state.get(name), shape)

    kind, options = kinds[0], dict[str, Any]()
    if w_proj is not None:
        options["w_proj"] = w_proj.T
    if kind == "RNN":
        if nonlinearity not in NONLINEARITIES:
            raise ValueError(
                "These are a plain RNN's weights, which do not say what its activation is. "
                f'`nonlinearity` must be "tanh" or "relu", got {nonlinearity!r}.'
            )
        options["activation_fn"] = NONLINEARITIES[nonlinearity]
    elif nonlinearity not in (None, "tanh"):
        raise ValueError(f"`nonlinearity` is for a plain RNN, but these weights are a {kind}'s.")
    return CELLS[kind](*TORCH.read(kind, Arrays(w_x, w_h, b_x, b_h)), **options)
