"""Other kinds of product, and of carry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid

from benchmarks.step_functions.common import (
    FEATURES,
    HEADS,
    VECTOR,
    StepFunction,
    draw_weights,
    from_zeros,
    listed,
    normed,
)


@listed
def complex_diagonal(key: Array, hidden: int) -> StepFunction:
    """A linear recurrence between complex products."""

    def step(p: Any, s: Array, x: Array) -> Any:
        pole = jnp.exp(-jnp.exp(p["nu"] - 1) + 1j * p["theta"])
        s = pole * s + x @ (p["in_real"] + 1j * p["in_imag"])
        return s, (s @ (p["out_real"] + 1j * p["out_imag"])).real + x

    shapes = dict.fromkeys(["in_real", "in_imag"], (FEATURES, hidden))
    shapes |= dict.fromkeys(["out_real", "out_imag"], (hidden, FEATURES))
    params = draw_weights(key, nu=(hidden,), theta=(hidden,), **shapes)
    return StepFunction(step, lambda _: jnp.zeros(hidden, complex), params, VECTOR)


@listed
def complex_dense(key: Array, hidden: int) -> StepFunction:
    """A complex weight on the carry's cycle, an activation of the modulus, and complex outputs."""

    def step(p: Any, s: Array, x: Array) -> Any:
        s = s @ p["w_h"] + x @ p["w_x"]
        s = s / (1 + jnp.abs(s))
        return s, s.conj()

    parts = draw_weights(key, w_x=(FEATURES, hidden), w_h=(2, hidden, hidden))
    real, imag = np.asarray(parts["w_h"])
    params = parts | {"w_h": jax.device_put(real + 1j * imag)}
    return StepFunction(step, lambda _: jnp.zeros(hidden, complex), params, VECTOR)


@listed
def computed_matrix(key: Array, hidden: int) -> StepFunction:
    """Weight norm, around a frozen matrix with a low-rank update."""

    def step(p: Any, h: Array, x: Array) -> Any:
        w = lax.stop_gradient(p["frozen"]) + p["down"] @ p["up"]
        w = w * sigmoid(p["gain"]) / jnp.linalg.norm(w, axis=0)
        h = jnp.tanh(x @ p["w_x"] + h @ w)
        return h, h

    shapes = {"frozen": (hidden, hidden), "down": (hidden, 3), "up": (3, hidden)}
    params = draw_weights(key, w_x=(FEATURES, hidden), gain=(hidden,), **shapes)
    return StepFunction(step, from_zeros(hidden), params, VECTOR)


@listed
def predictive_coding(key: Array, hidden: int) -> StepFunction:
    """One matrix is used both ways round, and another from the left."""

    def step(p: Any, h: Array, x: Array) -> Any:
        h = jnp.tanh(p["dynamics"] @ h)
        error = x - h @ p["decoder"]
        return h + 0.3 * error @ p["decoder"].T, error

    params = draw_weights(key, dynamics=(hidden, hidden), decoder=(hidden, FEATURES))
    return StepFunction(step, from_zeros(hidden), params, VECTOR)


@listed
def linear_attention(key: Array, hidden: int) -> StepFunction:
    """The carry is a matrix, which gains an outer product at each step."""
    width = hidden // HEADS

    def step(p: Any, memory: Array, x: Array) -> Any:
        q, k, v, keep = jnp.split(x @ p["w"], 4)
        memory = sigmoid(keep)[:, None] * memory + jnp.outer(k, v)
        return memory, q @ memory

    params = draw_weights(key, w=(FEATURES, 4 * width))
    return StepFunction(step, from_zeros(width, width), params, VECTOR)


@listed
def dense(key: Array, hidden: int) -> StepFunction:
    """No carry at all: a dense layer and a norm, for a `Stack`."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        return carry, normed(jax.nn.silu(x @ p["w"] + p["b"]))

    params = draw_weights(key, w=(FEATURES, hidden), b=(hidden,))
    return StepFunction(step, lambda _: (), params, VECTOR)


@listed
def spherical(key: Array, hidden: int) -> StepFunction:
    """Zeros would make NaN before the loop, in it and after it, each beside a weight."""

    def step(p: Any, h: Array, x: Array) -> Any:
        a = (x / jnp.linalg.norm(x)) @ p["w_x"] + h @ p["w_h"]
        h = (1 + p["gain"]) * a / jnp.linalg.norm(a)
        return h, jnp.log(jnp.sum(h * h)) * (h @ p["head"])

    params = draw_weights(
        key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), gain=(hidden,), head=(hidden, 3)
    )
    return StepFunction(step, from_zeros(hidden), params, VECTOR)


@listed
def spectral(key: Array, hidden: int) -> StepFunction:
    """A Fourier transform before the carry's cycle, and a sort after it."""

    def step(p: Any, h: Array, x: Array) -> Any:
        spectrum = jnp.log1p(jnp.abs(jnp.fft.rfft(x * (1 + p["window"]))))
        h = jnp.tanh(spectrum @ p["w_x"] + h @ p["w_h"])
        return h, jnp.cumsum(jnp.sort(h @ p["head"]))

    shapes = {"w_x": (FEATURES // 2 + 1, hidden), "w_h": (hidden, hidden), "head": (hidden, 5)}
    params = draw_weights(key, window=(FEATURES,), **shapes)
    return StepFunction(step, from_zeros(hidden), params, VECTOR)
