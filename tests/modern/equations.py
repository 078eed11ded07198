"""The modern cells' equations in float64 NumPy. Each returns its carry, and then its output."""

import autograd.numpy as np

from tests.oracle import sigmoid


def log_sigmoid(a):
    return -np.logaddexp(0, -a)


def g(n):
    return np.where(n >= 0, n + 0.5, sigmoid(n))


def norm(v, epsilon):
    return (v - np.mean(v)) / np.sqrt(np.var(v) + epsilon)


def heads(v, w):
    count, width, _ = w.shape
    blocks = np.einsum("nd,ndge->gne", v.reshape(count, width), w.reshape(count, width, -1, width))
    return np.ravel(blocks)


def min_gru(w, carry, x, keep):
    z, n = np.reshape(x @ w["w_x"] + w["b_x"], (2, -1))
    h = (1 - sigmoid(z)) * carry[0] + sigmoid(z) * g(n)
    return (h,), h


def min_lstm(w, carry, x, keep):
    i, f, n = np.reshape(x @ w["w_x"] + w["b_x"], (3, -1))
    p = sigmoid(log_sigmoid(f) - log_sigmoid(i))
    h = p * carry[0] + (1 - p) * g(n)
    return (h,), h


def slstm(w, carry, x, keep):
    c, n, m, h = carry
    i, f, z, o = np.reshape(x @ w["w_x"] + w["b_x"] + heads(keep * h, w["w_h"]), (4, -1))
    kept = m + log_sigmoid(f)
    m = np.where(n == 0, i, np.maximum(i, kept))
    p, q = np.exp(i - m), np.minimum(np.exp(kept - m), 1)
    c, n = q * c + p * np.tanh(z), q * n + p
    h = sigmoid(o) * c / n
    return (c, n, m, h), h


def normed_gru(w, carry, x, keep):
    gates = norm(x @ w["w_x"] + (keep * carry[0]) @ w["w_h"], 1e-3) * w["gain"] + w["b_norm"]
    r, z, n = np.reshape(gates, (3, -1))
    u = sigmoid(z - 1)
    h = (1 - u) * carry[0] + u * np.tanh(sigmoid(r) * n)
    return (h,), h


def normed_lstm(w, carry, x, keep):
    c, h = carry
    gates = norm(x @ w["w_x"], 1e-5) * w["gain_x"] + norm((keep * h) @ w["w_h"], 1e-5) * w["gain_h"]
    i, f, z, o = np.reshape(gates + w["b_x"], (4, -1))
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(z)
    h = sigmoid(o) * np.tanh(norm(c, 1e-5) * w["gain_c"] + w["b_c"])
    return (c, h), h


def lru(w, carry, x, keep):
    u, v = np.reshape(x @ w["w_x"], (2, -1))
    eigenvalues = np.exp(-np.exp(w["nu_log"]) + 1j * np.exp(w["theta_log"]))
    s = eigenvalues * (carry[0] + 1j * carry[1]) + np.exp(w["gamma_log"]) * (u + 1j * v)
    y = np.concatenate([np.real(s), -np.imag(s)]) @ w["w_out"] + w["skip"] * x
    return (np.real(s), np.imag(s)), y


def rglru(w, carry, x, keep):
    h, started = carry
    r, i = np.reshape(heads(x, w["w_x"]) + w["b_x"], (2, -1))
    log_a = -8 * sigmoid(r) * np.logaddexp(0, w["a_param"])
    k = np.sqrt(-np.expm1(2 * log_a)) if started[0] else 1
    h = np.exp(log_a) * h + k * sigmoid(i) * x
    return (h, np.ones(1)), h


EQUATIONS = {
    "MinGRUCell": min_gru,
    "MinLSTMCell": min_lstm,
    "SLSTMCell": slstm,
    "LayerNormGRUCell": normed_gru,
    "LayerNormLSTMCell": normed_lstm,
    "LRUCell": lru,
    "RGLRUCell": rglru,
}


def scan_row(name, weights, carry, inputs, live, reset, keep=1):
    """The final carry, and the outputs of the live steps."""
    outputs = []
    for t, x in enumerate(inputs):
        if reset[t]:
            carry = [np.zeros(len(part)) for part in carry]
        if live[t]:
            carry, output = EQUATIONS[name](weights, carry, x, keep)
            outputs.append(output)
    return carry, outputs
