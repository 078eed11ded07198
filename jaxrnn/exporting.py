"""Lets `jax.export` serialise a function that takes or returns our layers and named tuples."""

import dataclasses
import functools
import json
from typing import Any

import jax

from jaxrnn import cells, layers, ops, ragged
from jaxrnn.cells.activations import positive
from jaxrnn.pytree import FunctionName

_NAMED_TUPLES = (
    *(cells.LSTMCarry, cells.SLSTMCarry, ragged.Batch, ragged.Packing),
    *(ops.GRUBlockGrad, ops.GRUBlockResult, ops.LSTMCellResult, ops.LSTMCellWeights),
)
_LAYERS = (
    *(cells.ElmanCell, cells.GRUCell, cells.LSTMCell),
    *(cells.LayerNormGRUCell, cells.LayerNormLSTMCell, cells.SLSTMCell),
    *(cells.LRUCell, cells.MinGRUCell, cells.MinLSTMCell, cells.RGLRUCell),
    *(layers.Bidirectional, layers.Residual, layers.Reversed, layers.Stack),
)
_OWN_FUNCTIONS = {"jaxrnn:positive": positive}


def register() -> None:
    for kind in _NAMED_TUPLES:
        jax.export.register_namedtuple_serialization(
            kind, serialized_name=f"jaxrnn.{kind.__name__}"
        )
    for kind in _LAYERS:
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=f"jaxrnn.{kind.__name__}",
            serialize_auxdata=_write_options,
            deserialize_auxdata=functools.partial(_read_options, kind),
        )


def _write_options(options: tuple[Any, ...]) -> bytes:
    def by_name(function: Any) -> dict[str, str]:
        own = (name for name, known in _OWN_FUNCTIONS.items() if known is function)
        if (name := next(own, FunctionName.of(function))) is None:
            raise ValueError(
                f"A cell with the activation {function!r} cannot be an argument of a serialised "
                "function: only those in `jax.nn` and `jax.numpy` have names. Pass the cell's "
                "weights, and make the cell inside the function."
            )
        return {"function": name}

    return json.dumps(options, default=by_name).encode()


def _read_options(kind: type, data: bytes) -> tuple[Any, ...]:
    """Options that are newer than the data get their defaults."""

    def resolve(named: dict[str, str]) -> Any:
        return _OWN_FUNCTIONS.get(name := named["function"]) or FunctionName(name).resolve()

    options = json.loads(data, object_hook=resolve)
    defaults = [field.default for field in dataclasses.fields(kind) if field.metadata.get("static")]
    options += defaults[len(options) :]
    return tuple(tuple(option) if isinstance(option, list) else option for option in options)
