"""The documented equations and sequence contract in float64 NumPy, a row and a step at a time.

It shares no code with jaxrnn or JAX. Layers are plain dicts, and Autograd differentiates.
"""

import autograd.numpy as np

MERGES = {
    "bidirectional": lambda a, b: np.concatenate([a, b]),
    "sum": lambda a, b: a + b,
    "mean": lambda a, b: a / 2 + b / 2,
    "mul": lambda a, b: a * b,
}


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def cell_step(kind, weights, carry, x, keep, act=np.tanh, gate=sigmoid, **lstm_options):
    """`keep` is the scaled mask of recurrent dropout."""
    w_x, w_h = weights["w_x"], weights["w_h"]
    b_x, b_h = (weights.get(name, np.zeros(w_h.shape[1])) for name in ("b_x", "b_h"))
    if kind == "elman":
        return act(x @ w_x + b_x + (keep * carry) @ w_h + b_h)
    if kind == "lstm":
        c, h = carry
        gates = np.reshape(x @ w_x + b_x + (keep * h) @ w_h + b_h, (4, -1))
        return lstm_gates(weights, c, *gates, act, gate, **lstm_options)

    h = carry
    x_r, x_z, x_n = np.reshape(x @ w_x + b_x, (3, -1))
    h_r, h_z, h_n = np.reshape((keep * h) @ w_h + b_h, (3, -1))
    r, z = gate(x_r + h_r), gate(x_z + h_z)
    if kind == "gru":
        n = act(x_n + r * h_n)
    else:
        assert kind == "gru_before"
        n = act(x_n + ((r * keep * h) @ w_h + b_h)[2 * len(h) :])
    return z * h + (1 - z) * n


def lstm_gates(weights, c, i, f, g, o, act, gate, forget_bias=0, cell_clip=np.inf):
    p_i, p_f, p_o = weights.get("peephole", np.zeros(3))
    c = gate(f + p_f * c + forget_bias) * c + gate(i + p_i * c) * act(g)
    c = np.clip(c, -cell_clip, cell_clip)
    h = gate(o + p_o * c) * act(c)
    return c, h @ weights["w_proj"] if "w_proj" in weights else h


def noisy_step(kind, weights, carry, x, t, keep=1, zoned=None, step=cell_step, **options):
    """`zoned` has, for each part of the carry, the share of the old value to keep at each step."""
    new = step(kind, weights, carry, x, keep, **options)
    single = not isinstance(new, tuple)
    olds, news = ([carry], [new]) if single else (carry, new)
    if zoned:
        news = [z[t] * a + (1 - z[t]) * b for z, a, b in zip(zoned, olds, news, strict=True)]
    return news[0] if single else tuple(news), news[-1]


def scan_row(form, weights, carry, inputs, live, reset, *, reverse, drop_states, **functions):
    """`form` is a cell's kind, or (a layer's kind or a `merge`, *inner forms)."""

    def inner(index, carry, inputs, turn=False):
        options = {"reverse": reverse != turn, "drop_states": drop_states, **functions}
        return scan_row(form[1 + index], weights[index], carry, inputs, live, reset, **options)

    match form:
        case ("reversed", _):
            return inner(0, carry, inputs, turn=True)
        case ("residual", _):
            carry, outputs = inner(0, carry, inputs)
            return carry, [y + inputs[t] if live[t] else y for t, y in enumerate(outputs)]
        case (merge, _, _) if merge in MERGES:
            (first, ahead), (last, back) = (
                inner(0, carry[0], inputs),
                inner(1, carry[1], inputs, True),
            )
            return (first, last), [MERGES[merge](*pair) for pair in zip(ahead, back, strict=True)]
        case ("stack", *forms):
            carries = []
            for index in range(len(forms)):
                final, inputs = inner(index, carry[index], inputs)
                carries.append(final)
            return tuple(carries), inputs

    several = isinstance(carry, tuple)
    zeros = tuple(np.zeros(len(part)) for part in carry) if several else np.zeros(len(carry))
    outputs = [zeros[-1] if several else zeros] * len(live)
    for t in reversed(range(len(live))) if reverse else range(len(live)):
        if reset[t] and not reverse:
            carry = zeros
        if live[t]:
            carry, outputs[t] = noisy_step(form, weights, carry, inputs[t], t, **functions)
        elif drop_states:
            carry = zeros
        if reset[t] and reverse:
            carry = zeros
    return carry, outputs
