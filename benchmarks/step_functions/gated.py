"""Gated cells."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid, softplus

from benchmarks.step_functions.common import (
    FEATURES,
    HEADS,
    OBSERVED,
    SCALAR,
    TOKENS,
    VECTOR,
    StepFunction,
    draw_weights,
    from_zeros,
    listed,
    normed,
)


@listed
def lstm(key: Array, hidden: int) -> StepFunction:
    """One product, of a concatenation."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        c, h = carry
        i, f, g, o = jnp.split(jnp.concatenate([x, h]) @ p["w"] + p["b"], 4)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    params = draw_weights(key, w=(FEATURES + hidden, 4 * hidden), b=(4 * hidden,))
    return StepFunction(step, lambda _: (jnp.zeros(hidden),) * 2, params, VECTOR)


def _of_flax(key: Array, module: nn.RNNCellBase, carry_fn: Callable[[Any], Any]) -> StepFunction:
    types = jax.eval_shape(lambda x: module.init(key, carry_fn(None), x), VECTOR)
    leaves, structure = jax.tree.flatten(types)
    weights = draw_weights(key, **{str(index): leaf.shape for index, leaf in enumerate(leaves)})
    return StepFunction(module.apply, carry_fn, structure.unflatten(weights.values()), VECTOR)


@listed
def flax_gru(key: Array, hidden: int) -> StepFunction:
    return _of_flax(key, nn.GRUCell(hidden), from_zeros(hidden))


@listed
def flax_lstm(key: Array, hidden: int) -> StepFunction:
    """It joins its matrices anew in each step."""
    return _of_flax(key, nn.OptimizedLSTMCell(hidden), lambda _: (jnp.zeros(hidden),) * 2)


@listed
def normed_gru(key: Array, hidden: int) -> StepFunction:
    """A world model's GRU, with one layer norm over all three gates."""

    def step(p: Any, h: Array, x: Array) -> Any:
        r, z, n = jnp.split(normed(x @ p["w_x"] + h @ p["w_h"]) * (1 + p["gain"]) + p["shift"], 3)
        u = sigmoid(z - 1)
        h = (1 - u) * h + u * jnp.tanh(sigmoid(r) * n)
        return h, h

    wide = 3 * hidden
    params = draw_weights(
        key, w_x=(FEATURES, wide), w_h=(hidden, wide), gain=(wide,), shift=(wide,)
    )
    return StepFunction(step, from_zeros(hidden), params, VECTOR)


@listed
def block_gru(key: Array, hidden: int) -> StepFunction:
    """Each head has a recurrent matrix and a norm of its own."""
    width = hidden // HEADS

    def step(p: Any, h: Array, x: Array) -> Any:
        heads = h.reshape(HEADS, width)
        a = (x @ p["w_x"]).reshape(HEADS, -1) + jnp.einsum("nd,nde->ne", heads, p["w_h"])
        a = a * lax.rsqrt(jnp.mean(a * a, -1, keepdims=True) + 1e-3)
        r, z, n = (gate.reshape(-1) for gate in jnp.split(a, 3, axis=-1))
        h = h + sigmoid(z) * (jnp.tanh(sigmoid(r) * n) - h)
        return h, h

    params = draw_weights(key, w_x=(FEATURES, 3 * hidden), w_h=(HEADS, width, 3 * width))
    return StepFunction(step, from_zeros(hidden), params, VECTOR)


@listed
def gru_d(key: Array, hidden: int) -> StepFunction:
    """Missing values and the state decay over the gap since the last frame."""

    def step(p: Any, carry: Any, frame: Any) -> Any:
        gap, observed = frame["gap"], frame["observed"]
        trust = jnp.exp(-jax.nn.relu(gap * p["fade_x"]))
        x = jnp.where(observed, frame["x"], trust * carry["x"] + (1 - trust) * p["mean"])
        h = jnp.exp(-gap * softplus(p["fade_h"])) * carry["h"]
        r, z = jnp.split(sigmoid(jnp.concatenate([x, observed, h]) @ p["gates"]), 2)
        h = h + z * (jnp.tanh(jnp.concatenate([x, observed, r * h]) @ p["candidate"]) - h)
        return {"h": h, "x": jnp.where(observed, frame["x"], carry["x"])}, h

    def start(p: Any) -> Any:
        return {"h": jnp.zeros(hidden), "x": p["mean"]}

    rows, vectors = 2 * FEATURES + hidden, {"fade_x": (FEATURES,), "mean": (FEATURES,)}
    params = draw_weights(
        key, gates=(rows, 2 * hidden), candidate=(rows, hidden), fade_h=(hidden,), **vectors
    )
    return StepFunction(step, start, params, {"x": VECTOR, "observed": OBSERVED, "gap": SCALAR})


@listed
def token_gru(key: Array, hidden: int) -> StepFunction:
    """Token ids go in, and log-probabilities come out of the same embedding."""

    def step(p: Any, h: Array, token: Array) -> Any:
        z, n = jnp.split(p["embedding"][token] @ p["w_x"] + h @ p["w_h"], 2)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        return h, jax.nn.log_softmax(p["embedding"] @ h)

    gates = (hidden, 2 * hidden)
    params = draw_weights(key, embedding=(TOKENS, hidden), w_x=gates, w_h=gates)
    return StepFunction(step, from_zeros(hidden), params, jax.ShapeDtypeStruct((), np.int32))
