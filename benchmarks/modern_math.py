"""The modern cells as a careful user writes them in plain JAX, for a whole batch.

All that needs no carry is computed for every step at once, outside the loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid, softplus


class Linear(NamedTuple):
    """`h′ = a h + b`, where `terms(weights, x, first)` gives `a` and `b`."""

    terms: Callable[[Any, Array, Array], tuple[Array, Array]]
    output: Callable[[Any, Array, Array], Array] = lambda w, x, h: h


class Gated(NamedTuple):
    """The output is the last of the `parts` of the carry that `step` returns."""

    drive: Callable[[Any, Array], Array]
    step: Callable[[Any, tuple[Array, ...], Array], tuple[Array, ...]]
    parts: int


def _g(n: Array) -> Array:
    return jnp.where(n >= 0, n + 0.5, sigmoid(n))


def _norm(v: Array, epsilon: float) -> Array:
    return (v - v.mean(-1, keepdims=True)) * lax.rsqrt(v.var(-1, keepdims=True) + epsilon)


def _heads(v: Array, w: Array) -> Array:
    count, width, _ = w.shape
    slices, blocks = v.reshape(*v.shape[:-1], count, width), w.reshape(count, width, -1, width)
    return jnp.einsum("...nd,ndge->...gne", slices, blocks).reshape(*v.shape[:-1], -1)


def _min_gru(w: Any, x: Array, first: Array) -> tuple[Array, Array]:
    z, n = jnp.split(x @ w.w_x + w.b_x, 2, -1)
    return 1 - sigmoid(z), sigmoid(z) * _g(n)


def _min_lstm(w: Any, x: Array, first: Array) -> tuple[Array, Array]:
    i, f, n = jnp.split(x @ w.w_x + w.b_x, 3, -1)
    p = sigmoid(f) / (sigmoid(f) + sigmoid(i))  # The cheapest form, though it can be 0/0.
    return p, (1 - p) * _g(n)


def _lru(w: Any, x: Array, first: Array) -> tuple[Array, Array]:
    b = jnp.exp(w.gamma_log) * lax.complex(*jnp.split(x @ w.w_x, 2, -1))
    return jnp.exp(-jnp.exp(w.nu_log) + 1j * jnp.exp(w.theta_log))[None, None], b


def _lru_output(w: Any, x: Array, s: Array) -> Array:
    return jnp.concatenate([s.real, -s.imag], -1) @ w.w_out + w.skip * x


def _rglru(w: Any, x: Array, first: Array) -> tuple[Array, Array]:
    r, i = jnp.split(_heads(x, w.w_x) + w.b_x, 2, -1)
    log_a = -8 * sigmoid(r) * softplus(w.a_param)
    return jnp.exp(log_a), jnp.where(first, 1, jnp.sqrt(-jnp.expm1(2 * log_a))) * sigmoid(i) * x


def _slstm(w: Any, carry: tuple[Array, ...], drive: Array) -> tuple[Array, ...]:
    c, n, m, h = carry
    i, f, z, o = jnp.split(drive + _heads(h, w.w_h), 4, -1)
    kept = m + log_sigmoid(f)
    m = jnp.where(n == 0, i, jnp.maximum(i, kept))
    p, q = jnp.exp(i - m), jnp.minimum(jnp.exp(kept - m), 1)
    c, n = q * c + p * jnp.tanh(z), q * n + p
    return c, n, m, sigmoid(o) * c / n


def _normed_gru(w: Any, carry: tuple[Array, ...], drive: Array) -> tuple[Array, ...]:
    r, z, n = jnp.split(_norm(drive + carry[0] @ w.w_h, w.epsilon) * w.gain + w.b_norm, 3, -1)
    u = sigmoid(z - 1)
    return ((1 - u) * carry[0] + u * jnp.tanh(sigmoid(r) * n),)


def _normed_lstm(w: Any, carry: tuple[Array, ...], drive: Array) -> tuple[Array, ...]:
    i, f, g, o = jnp.split(drive + _norm(carry[1] @ w.w_h, w.epsilon) * w.gain_h, 4, -1)
    c = sigmoid(f) * carry[0] + sigmoid(i) * jnp.tanh(g)
    return c, sigmoid(o) * jnp.tanh(_norm(c, w.epsilon) * w.gain_c + w.b_c)


MATH: dict[str, Linear | Gated] = {
    "MinGRUCell": Linear(_min_gru),
    "MinLSTMCell": Linear(_min_lstm),
    "LRUCell": Linear(_lru, _lru_output),
    "RGLRUCell": Linear(_rglru),
    "SLSTMCell": Gated(lambda w, x: x @ w.w_x + w.b_x, _slstm, 4),
    "LayerNormGRUCell": Gated(lambda w, x: x @ w.w_x, _normed_gru, 1),
    "LayerNormLSTMCell": Gated(
        lambda w, x: _norm(x @ w.w_x, w.epsilon) * w.gain_x + w.b_x, _normed_lstm, 2
    ),
}


def run(cell: Any, inputs: Array, reset: Array | None = None, *, parallel: bool = False) -> Array:
    """The outputs for `inputs [batch, time, features]`, by `lax.scan` or in parallel."""
    math, x = MATH[type(cell).__name__], inputs.swapaxes(0, 1)
    resets = None if reset is None else reset.T[..., None]
    if isinstance(math, Gated):

        def step(carry: tuple[Array, ...], frame: Any) -> tuple[Any, Array]:
            drive, restart = frame
            carry = carry if restart is None else tuple(jnp.where(restart, 0, c) for c in carry)
            carry = math.step(cell, carry, drive)
            return carry, carry[-1]

        zeros = (jnp.zeros((len(inputs), cell.hidden_features), x.dtype),) * math.parts
        return lax.scan(step, zeros, (math.drive(cell, x), resets))[1].swapaxes(0, 1)

    first = (jnp.arange(len(x)) == 0)[:, None, None]
    a, b = math.terms(cell, x, first if resets is None else first | resets)
    a = a if resets is None else jnp.where(resets, 0, a)
    a = jnp.broadcast_to(a, (len(x), *a.shape[1:]))
    if parallel:
        _, h = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b))
    else:
        _, h = lax.scan(lambda h, ab: (ab[0] * h + ab[1],) * 2, jnp.zeros_like(b[0]), (a, b))
    return math.output(cell, x, h).swapaxes(0, 1)
