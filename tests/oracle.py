"""The documented equations and sequence contract in float64 NumPy, a row and a step at a time.

It shares no code with jaxrnn or JAX. Layers are plain dicts, and Autograd differentiates.
"""

import autograd.numpy as np


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def cell_step(kind, weights, carry, x, act=np.tanh, gate=sigmoid):
    w_x, w_h = weights["w_x"], weights["w_h"]
    b_x, b_h = (weights.get(name, np.zeros(w_h.shape[1])) for name in ("b_x", "b_h"))
    if kind == "elman":
        h = act(x @ w_x + b_x + carry @ w_h + b_h)
        return h, h
    if kind == "lstm":
        c, h = carry
        i, f, g, o = np.reshape(x @ w_x + b_x + h @ w_h + b_h, (4, -1))
        c = gate(f) * c + gate(i) * act(g)
        h = gate(o) * act(c)
        return (c, h), h

    h = carry
    x_r, x_z, x_n = np.reshape(x @ w_x + b_x, (3, -1))
    h_r, h_z, h_n = np.reshape(h @ w_h + b_h, (3, -1))
    r, z = gate(x_r + h_r), gate(x_z + h_z)
    if kind == "gru":
        n = act(x_n + r * h_n)
    else:
        assert kind == "gru_before"
        n = act(x_n + ((r * h) @ w_h + b_h)[2 * len(h) :])
    h = z * h + (1 - z) * n
    return h, h


def scan_row(form, weights, carry, inputs, live, reset, *, reverse, drop_states, **functions):
    """`form` is a cell's kind, or ("reversed" | "bidirectional" | "stack", *inner forms)."""

    def inner(index, carry, inputs, turn=False):
        options = {"reverse": reverse != turn, "drop_states": drop_states, **functions}
        return scan_row(form[1 + index], weights[index], carry, inputs, live, reset, **options)

    match form:
        case ("reversed", _):
            return inner(0, carry, inputs, turn=True)
        case ("bidirectional", _, _):
            (first, ahead), (last, back) = (
                inner(0, carry[0], inputs),
                inner(1, carry[1], inputs, True),
            )
            return (first, last), [np.concatenate(pair) for pair in zip(ahead, back, strict=True)]
        case ("stack", *forms):
            carries = []
            for index in range(len(forms)):
                final, inputs = inner(index, carry[index], inputs)
                carries.append(final)
            return tuple(carries), inputs

    zero = np.zeros(weights["w_h"].shape[0])
    zeros = (zero, zero) if form == "lstm" else zero
    outputs = [zero] * len(live)
    for t in reversed(range(len(live))) if reverse else range(len(live)):
        if reset[t] and not reverse:
            carry = zeros
        if live[t]:
            carry, outputs[t] = cell_step(form, weights, carry, inputs[t], **functions)
        elif drop_states:
            carry = zeros
        if reset[t] and reverse:
            carry = zeros
    return carry, outputs
