"""Tells which `merge` a Flax `merge_fn` is. Most are lambdas, so it goes by what they trace to."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.layers import Layer
from jaxrnn.merging import MERGES, Merge

_SPELLINGS: list[tuple[Merge, Callable[..., Any]]] = [
    *MERGES.items(),
    ("sum", lambda a, b: b + a),
    ("mul", lambda a, b: b * a),
    ("mean", lambda a, b: 0.5 * (a + b)),
    ("mean", lambda a, b: (a + b) * 0.5),
]


def merge_of(merge_fn: Callable[..., Any], forward: Layer, backward: Layer) -> Merge:
    widths = forward.out_features, backward.out_features
    halves = [jax.ShapeDtypeStruct((2, 3, width), jnp.float32) for width in widths]

    def traced(function: Callable[..., Any]) -> str:
        return str(jax.make_jaxpr(lambda a, b: function(a, b))(*halves))

    theirs = traced(merge_fn)
    for merge, function in _SPELLINGS:
        if (merge == "concat" or widths[0] == widths[1]) and traced(function) == theirs:
            return merge
    raise ValueError(
        "`Bidirectional` holds a `merge_fn` that joins the features, or that is `a + b`, "
        "`(a + b) / 2` or `a * b`, and this is none of those. Convert `forward_rnn` and "
        "`backward_rnn`, reverse the second, and merge their outputs."
    )
