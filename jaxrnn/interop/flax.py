"""Flax's own cells, in Linen and NNX, bare or in its `RNN` and `Bidirectional`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import checks
from jaxrnn.interop import layouts
from jaxrnn.interop.flax_cells import KINDS, read_cell, write_cell
from jaxrnn.interop.flax_merges import merge_of
from jaxrnn.interop.foreign import class_name, known_class, package
from jaxrnn.layers import Bidirectional, Layer, Reversed, check_layer
from jaxrnn.merging import MERGES

_HALVES = ("forward_rnn", "backward_rnn")


@checks.switches
def from_flax(module: Any, variables: Any = None, *, ignore_initial_state: bool = False) -> Layer:
    """Converts Flax's LSTM, optimised LSTM, GRU or simple cell, or an `RNN` or `Bidirectional`.

    `reverse=True` gives a `Reversed`, whose outputs are in input order, as with `keep_order=True`.
    A layer does not hold `time_major`.

    Args:
        module: An NNX or a Linen module.
        variables: For a Linen module that is not bound, its variables or its `params`.
        ignore_initial_state: Whether to accept a `carry_init` that is not zeros. A layer holds no
            initial state, so you must then pass `initial_carry`.
    """
    linen = package("flax.linen")
    api = linen if isinstance(module, linen.Module) else package("flax.nnx")
    if api is not linen and variables is not None:
        raise TypeError(f"`variables` is for Linen modules, got one with {class_name(module)}.")
    if isinstance(variables, Mapping):
        variables = variables.get("params", variables)
    methods = ["__call__"] if ignore_initial_state else ["__call__", "initialize_carry"]

    def read(module: Any, params: Any) -> Layer:
        name = known_class(module, api, [*KINDS, "RNN", "Bidirectional"], *methods)
        if name in KINDS:
            if not ignore_initial_state:
                _check_zero_carry(module)
            return read_cell(api, name, module, params)
        if name == "RNN":
            # A cell that was made in a compact method has its parameters beside the RNN's.
            cell = read(module.cell, _inside(params, "cell", params))
            return Reversed(cell) if module.reverse else cell
        if name != "Bidirectional":
            raise TypeError(
                f"`module` must be one of Flax's {', '.join(KINDS)}, RNN and Bidirectional, got "
                f"{class_name(module)}. jaxrnn's own modules need no converter: take their `layer` "
                "(NNX) or `layer_from(params)` (Linen)."
            )
        rnns = [getattr(module, half) for half in _HALVES]
        shared = getattr(rnns[0], "cell", rnns[0]) is getattr(rnns[1], "cell", rnns[1])
        stored = [_inside(params, half, None) for half in _HALVES]
        if shared:  # Linen then stores the cell once.
            if all(stored):
                raise ValueError(
                    "`forward_rnn` and `backward_rnn` share one cell, but `variables` has "
                    "parameters for each. Give each direction a cell of its own."
                )
            stored = [stored[0] or stored[1]] * 2
        # Flax's `Bidirectional` overrides the direction of an `RNN`, but not of another like it.
        first, second = (h.layer if isinstance(h, Reversed) else h for h in map(read, rnns, stored))
        second = Reversed(second) if type(second) is Bidirectional else second
        return Bidirectional(first, second, merge_of(module.merge_fn, first, second))

    return read(module, variables)


@checks.switches
def to_flax(
    layer: Layer,
    *,
    linen: bool = False,
    cell: bool = False,
    optimized: bool = True,
    deterministic: bool = False,
) -> Any:
    """Makes Flax's `RNN` or `Bidirectional` with a layer's weights.

    Args:
        layer: A cell, or a `Reversed` or `Bidirectional` of cells. Flax has no stack.
        linen: Whether to return a Linen `(module, variables)`, rather than an NNX module.
        cell: Whether to make the bare cell instead.
        optimized: Whether an LSTM is an `OptimizedLSTMCell`.
        deterministic: Whether to leave `recurrent_dropout` behind, which Flax lacks.
    """
    check_layer("layer", layer)
    api = package("flax.linen" if linen else "flax.nnx")
    (layer, *above), _ = layouts.unstacked(layer)
    if above:
        raise ValueError(
            "Flax has no counterpart of `Stack`. Convert each of its `layers`, or keep it whole "
            "with `jaxrnn.nnx.Recurrent` or `jaxrnn.linen.Recurrent`."
        )

    def rnn(inner: Layer, **options: bool) -> tuple[Any, dict[str, Any]]:
        made, params = write_cell(api, inner, optimized, deterministic)
        return api.RNN(made, **options), {"cell": params}

    if cell:
        module, params = write_cell(api, layer, optimized, deterministic)
    elif isinstance(layer, Bidirectional):
        rnns, stored = zip(rnn(layer.forward), rnn(layer.backward), strict=True)
        merging = {} if layer.merge == "concat" else {"merge_fn": MERGES[layer.merge]}
        module, params = (
            api.Bidirectional(*rnns, **merging),
            dict(zip(_HALVES, stored, strict=True)),
        )
    elif isinstance(layer, Reversed):
        module, params = rnn(layer.layer, reverse=True, keep_order=True)
    else:
        module, params = rnn(layer)
    return (module, {"params": params}) if linen else module


def _inside(params: Any, name: str, default: Any) -> Any:
    return params.get(name, default) if isinstance(params, Mapping) else default


def _check_zero_carry(cell: Any) -> None:
    draw = cell.carry_init
    if draw in (None, jax.nn.initializers.zeros):
        return
    width = getattr(cell, "features", None) or cell.hidden_features
    if np.any(draw(jax.random.key(0), (1, width), jnp.float32)):
        raise ValueError(
            "The cell's `carry_init` is not zeros, and a layer holds no initial state. Pass "
            "`ignore_initial_state=True`, and give `scan` an `initial_carry`."
        )
