"""Continuous time, and spikes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid, softplus

from benchmarks.step_functions.common import (
    FEATURES,
    SCALAR,
    VECTOR,
    StepFunction,
    draw_weights,
    from_zeros,
    listed,
)


@listed
def liquid(key: Array, hidden: int) -> StepFunction:
    """Three semi-implicit Euler steps for each frame, all with one matrix."""

    def step(p: Any, h: Array, frame: Any) -> Any:
        x, gap = frame
        drive, dt = x @ p["w_x"] + p["b"], gap / 3
        for _ in range(3):
            f = sigmoid(drive + h @ p["w_h"])
            h = (h + dt * f * p["rest"]) / (1 + dt * (jnp.exp(-p["log_tau"]) + f))
        return h, h

    vectors = dict.fromkeys(["b", "rest", "log_tau"], (hidden,))
    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), **vectors)
    return StepFunction(step, from_zeros(hidden), params, (VECTOR, SCALAR))


@listed
def learned_start(key: Array, hidden: int) -> StepFunction:
    """It starts from a weight, counts its steps, and has several outputs."""

    def step(p: Any, carry: Any, frame: Any) -> Any:
        (h, count), (x, gap) = carry, frame
        h = h + gap * (jnp.tanh(jnp.concatenate([x, h]) @ p["w"]) - h)
        return (h, count + 1), {"state": h, "guess": h @ p["head"] / (count + 1)}

    params = draw_weights(key, w=(FEATURES + hidden, hidden), head=(hidden,), h0=(hidden,))
    return StepFunction(step, lambda p: (p["h0"], jnp.int32(0)), params, (VECTOR, SCALAR))


@jax.custom_jvp
def _spike(v: Array) -> Array:
    return (v > 0).astype(v.dtype)


_spike.defjvp(lambda v, d_v: (_spike(*v), d_v[0] / (1 + 2 * jnp.abs(*v)) ** 2))


@listed
def spiking(key: Array, hidden: int) -> StepFunction:
    """Leaky neurons with a `custom_jvp` surrogate. One that has fired rests for a step."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        v, spikes, resting = carry
        v = sigmoid(2 + p["leak"]) * v * (1 - lax.stop_gradient(spikes))
        v = jnp.where(resting, 0, v + x @ p["w_x"] + spikes @ p["w_h"])
        spikes = _spike(v - 0.5)
        return (v, spikes, spikes > 0), spikes

    def start(_: Any) -> Any:
        return jnp.zeros(hidden), jnp.zeros(hidden), jnp.zeros(hidden, bool)

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), leak=(hidden,))
    return StepFunction(step, start, params, VECTOR)


@jax.custom_vjp
def _clipped_spike(v: Array) -> Array:
    return (v > 0).astype(v.dtype)


_clipped_spike.defvjp(
    lambda v: (_clipped_spike(v), v),
    lambda v, d_spike: (jnp.clip(d_spike, -1, 1) * jnp.maximum(0, 1 - jnp.abs(v)),),
)


@listed
def adaptive_spiking(key: Array, hidden: int) -> StepFunction:
    """Its `custom_vjp` surrogate clips the cotangent, so it is the transpose of nothing."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        v, fatigue = carry
        spikes = _clipped_spike(v - 0.5 - softplus(p["adaptation"]) * fatigue)
        v = 0.8 * v + x @ p["w_x"] + spikes @ p["w_h"] - 0.5 * spikes
        return (v, 0.9 * fatigue + 0.1 * spikes), (spikes, spikes.mean())

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), adaptation=())
    return StepFunction(step, lambda _: (jnp.zeros(hidden),) * 2, params, VECTOR)
