"""Filters, and cells that feed themselves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp, sigmoid, softplus

import jaxrnn
from benchmarks.step_functions.common import (
    FEATURES,
    HEADS,
    TOKENS,
    VECTOR,
    StepFunction,
    draw_weights,
    from_zeros,
    listed,
)


@listed
def hmm(key: Array, hidden: int) -> StepFunction:
    """A filter over discrete states, which also carries the log-likelihood so far."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        log_belief, total = carry
        prior = jnp.exp(log_belief) @ jax.nn.softmax(p["transitions"])
        joint = jnp.log(prior) + x @ p["means"] - 0.5 * jnp.sum(p["means"] ** 2, 0)
        evidence = logsumexp(joint)
        return (joint - evidence, total + evidence), evidence

    def start(p: Any) -> Any:
        return jax.nn.log_softmax(p["first"]), jnp.zeros(())

    params = draw_weights(
        key, transitions=(hidden, hidden), means=(FEATURES, hidden), first=(hidden,)
    )
    return StepFunction(step, start, params, VECTOR)


@listed
def crf(key: Array, hidden: int) -> StepFunction:
    """The forward algorithm in log space, which broadcasts the carry against a matrix."""
    tags = hidden // HEADS

    def step(p: Any, scores: Array, x: Array) -> Any:
        scores = logsumexp(scores[:, None] + p["transitions"], axis=0) + x @ p["w_x"]
        return scores - scores.max(), scores.max()

    params = draw_weights(key, transitions=(tags, tags), w_x=(FEATURES, tags))
    return StepFunction(step, from_zeros(tags), params, VECTOR)


@listed
def forecaster(key: Array, hidden: int) -> StepFunction:
    """Where there is no observation, it reads its own last forecast."""

    def step(p: Any, carry: Any, frame: Any) -> Any:
        (h, forecast), (x, observed) = carry, frame
        z, n = jnp.split(jnp.where(observed, x, forecast) @ p["w_x"] + h @ p["w_h"], 2)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        out = h @ p["head"]
        mean, scale = out[:FEATURES], softplus(out[FEATURES:])
        return (h, mean), {"mean": mean, "scale": scale}

    params = draw_weights(
        key, w_x=(FEATURES, 2 * hidden), w_h=(hidden, 2 * hidden), head=(hidden, 2 * FEATURES)
    )
    frame = VECTOR, jax.ShapeDtypeStruct((), bool)
    return StepFunction(step, lambda _: (jnp.zeros(hidden), jnp.zeros(FEATURES)), params, frame)


@listed
def rollout(key: Array, hidden: int) -> StepFunction:
    """A latent model that runs on without inputs."""

    def step(p: Any, z: Array, _: None) -> Any:
        z = 0.8 * z + 0.3 * jax.nn.gelu(z @ p["up"] + p["b"]) @ p["down"]
        return z, z[:3]

    params = draw_weights(
        key, up=(hidden, 2 * hidden), b=(2 * hidden,), down=(2 * hidden, hidden), z0=(hidden,)
    )
    return StepFunction(step, lambda p: p["z0"], params, None)


@listed
def sampler(key: Array, hidden: int) -> StepFunction:
    """Two GRUs and a head, which draws the next input. Each frame is a key."""

    def sample(p: Any, h: Any, top: Array, key: Array) -> Any:
        logits = top @ p["head"]
        token = jax.random.categorical(key, logits)
        return (h, token), {"token": token, "log_p": jax.nn.log_softmax(logits)[token]}

    def step(p: Any, carry: Any, key: Array) -> Any:
        h, token = carry
        stack = jaxrnn.Stack([jaxrnn.GRUCell(p[f"w_x{n}"], p[f"w_h{n}"]) for n in range(2)])
        return sample(p, *jaxrnn.step(stack, h, p["embedding"][token]), key)

    def by_hand(p: Any, carry: Any, key: Array) -> Any:
        x, states = p["embedding"][carry[1]], []
        for n, h in enumerate(carry[0]):
            x_r, x_z, x_n = jnp.split(x @ p[f"w_x{n}"], 3)
            h_r, h_z, h_n = jnp.split(h @ p[f"w_h{n}"], 3)
            z = sigmoid(x_z + h_z)
            x = z * h + (1 - z) * jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
            states.append(x)
        return sample(p, tuple(states), x, key)

    def start(_: Any) -> Any:
        return (jnp.zeros(hidden),) * 2, jnp.int32(0)

    matrices = dict.fromkeys(["w_x0", "w_h0", "w_x1", "w_h1"], (hidden, 3 * hidden))
    params = draw_weights(key, embedding=(TOKENS, hidden), head=(hidden, TOKENS), **matrices)
    params["embedding"] = jax.device_put(8 * np.asarray(params["embedding"]))  # Tokens matter.
    return StepFunction(step, start, params, jax.ShapeDtypeStruct((), key.dtype), by_hand=by_hand)
