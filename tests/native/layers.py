"""Random layers, with their oracle's answer for one row."""

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import targets
from jaxrnn.native import systems
from tests import oracle
from tests.cases import draw_layer, normal


def drawn(form, features, hidden, steps=53, seed=0):
    """Returns a layer, frames, and the final carry and the outputs in float64."""
    rng = np.random.default_rng(seed)
    layer, weights, widths, _ = draw_layer(rng, form, features, hidden, ("b_x", "b_h"))
    frames, flags = normal(rng, steps, features), np.ones(steps, bool)
    start, options = jax.tree.map(np.zeros, widths), {"reverse": False, "drop_states": False}
    carry, outputs = oracle.scan_row(form, weights, start, frames, flags, ~flags, **options)
    return layer, frames, (carry, np.array(outputs))


def frame_by_frame(stream, frames, steps):
    outputs = [stream.step(jax.tree.map(lambda a, t=t: a[t], frames)) for t in range(steps)]
    return jax.tree.map(lambda *each: np.stack(each), *outputs)


def stream_on(instructions, monkeypatch):
    """Makes streams use an instruction set, which need not be this processor's best."""
    target = systems.INSTRUCTIONS[instructions]
    if not targets.runs_here(target):
        pytest.skip(f"this processor has no {target.name}")
    monkeypatch.setattr(systems, "here", lambda _: target)


def dense(w, b, transposed=False):
    def step_fn(params, carry, x):
        return carry, (params[0] @ x if transposed else x @ params[0]) + params[1]

    params = (w.T.copy() if transposed else w), b
    return jaxrnn.FunctionCell(step_fn, lambda _: (), params, np.zeros(len(w), np.float32))


def hard_product(depth, width):
    """Frames, a matrix and a bias: of very different scales, at the extremes, and zero."""
    rng = np.random.default_rng(0)
    w = normal(rng, depth, width) * np.exp(normal(rng, width))
    w[:, 0], w[:, 1], w[:, 2:3] = 3, -3, 0
    # No frame's value lies near a tie, where float32 and float64 might round it apart.
    frames = rng.integers(-126, 127, (29, depth)) + rng.uniform(-0.4, 0.4, (29, depth))
    frames[np.arange(29), rng.integers(depth, size=29)] = rng.choice([-127, 127], 29)
    frames *= 10.0 ** rng.integers(-4, 4, (29, 1))
    frames[0], frames[1], frames[2] = 5, -5, 0
    return frames.astype(np.float32), w, normal(rng, width, scale=0.01)


def int8_product(frames, w, b, instructions):
    """What docs/deployment.md says, in float64."""
    frames, w = frames.astype(float), w.astype(float)
    columns = np.abs(w).max(0)
    if instructions in ("avx2", "avx512"):
        for row in range(1, len(w), 2):
            columns = np.maximum(columns, np.abs(w[row - 1] + w[row]))
    tokens = np.abs(frames).max(1, keepdims=True)
    columns, tokens = (np.where(largest, largest, 1) / 127 for largest in (columns, tokens))
    return np.round(frames / tokens) @ np.round(w / columns) * columns * tokens + b
