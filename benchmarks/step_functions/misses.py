"""Beyond the kernel's vocabulary."""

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
)


@listed
def kalman(key: Array, hidden: int) -> StepFunction:
    """A solve."""
    states = hidden // HEADS

    def step(p: Any, carry: Any, x: Array) -> Any:
        a, c = p["dynamics"], p["sensor"]
        mean, covariance = carry[0] @ a, a.T @ carry[1] @ a + 0.5 * jnp.eye(states)
        spread = c.T @ covariance @ c + jnp.diag(jnp.exp(p["log_noise"]))
        gain = jnp.linalg.solve(spread, c.T @ covariance)
        mean = mean + (x - mean @ c) @ gain
        return (mean, covariance - covariance @ c @ gain), mean

    def start(_: Any) -> Any:
        return jnp.zeros(states), jnp.eye(states)

    params = draw_weights(
        key, dynamics=(states, states), sensor=(states, FEATURES), log_noise=(FEATURES,)
    )
    return StepFunction(step, start, params, VECTOR, on_kernel=False)


@listed
def convolutional(key: Array, hidden: int) -> StepFunction:
    """A convolution: inputs and carry are images."""
    channels, image = hidden // HEADS, jax.ShapeDtypeStruct((4, 5, 2), np.float32)

    def step(p: Any, h: Array, x: Array) -> Any:
        both, axes = jnp.concatenate([x, h], axis=-1)[None], ("NHWC", "HWIO", "NHWC")
        (a,) = lax.conv_general_dilated(both, p["w"] / 3, (1, 1), "SAME", dimension_numbers=axes)
        z, n = jnp.split(a, 2, axis=-1)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        return h, h

    params = draw_weights(key, w=(3, 3, 2 + channels, 2 * channels))
    return StepFunction(step, from_zeros(4, 5, channels), params, image, on_kernel=False)


@listed
def branching(key: Array, hidden: int) -> StepFunction:
    """A branch on the carry, with a matrix inside. Zeros would make NaN there."""

    def step(p: Any, h: Array, x: Array) -> Any:
        a = h + x @ p["w_x"]
        h = lax.cond(a[0] >= 0, lambda: (a / jnp.linalg.norm(a)) @ p["w_h"], lambda: 0.5 * a)
        return h, h

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden))
    return StepFunction(step, from_zeros(hidden), params, VECTOR, on_kernel=False)


@listed
def equilibrium(key: Array, hidden: int) -> StepFunction:
    """An inner loop, with a matrix inside."""

    def step(p: Any, h: Array, x: Array) -> Any:
        drive = x @ p["w_x"] + 0.5 * h
        h = lax.fori_loop(0, 4, lambda _, h: jnp.tanh(drive + h @ p["w_h"] / 2), h)
        return h, h

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden))
    return StepFunction(step, from_zeros(hidden), params, VECTOR, on_kernel=False)
