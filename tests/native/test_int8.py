"""int8 weights, against the documented formula in NumPy."""

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.native import Stream, systems
from tests.cases import CELLS, assert_close, assert_same_bits, normal
from tests.matrices import matrix
from tests.native.layers import dense, drawn, frame_by_frame, hard_product, int8_product, stream_on


@pytest.mark.parametrize(
    ("instructions", "shape", "transposed"),
    matrix(
        systems.INSTRUCTIONS,
        [(1, 2), (67, 150), (2101, 19)],
        [False, True],
        quick=[("avx2", (67, 150), True), ("neon", (67, 150), True)],
    ),
    ids=str,
)
def test_a_product_is_the_formulas_and_never_saturates(
    instructions, shape, transposed, monkeypatch
):
    stream_on(instructions, monkeypatch)
    frames, w, b = hard_product(*shape)
    stream = Stream(dense(w, b, transposed), "int8")
    outputs = stream.scan(frames)
    for got, expected in zip(outputs, int8_product(frames, w, b, instructions), strict=True):
        assert_close(got, expected, 2e-6)
    assert_same_bits(frame_by_frame(stream, frames, len(frames)), outputs)


@pytest.mark.parametrize(
    ("form", "hidden"),
    matrix([*CELLS, ("stack", "lstm", "gru")], [11, 130], quick=[("gru", 130)]),
    ids=str,
)
def test_cells_stay_near_the_oracle_and_frames_equal_blocks(form, hidden):
    layer, frames, (_, expected) = drawn(form, 37, hidden)
    stream = Stream(layer, "int8")
    outputs = stream.scan(frames)
    assert 1e-4 < np.linalg.norm(outputs - expected) / np.linalg.norm(expected) < 0.02
    stream.reset()
    assert_same_bits(frame_by_frame(stream, frames, len(frames)), outputs)


@pytest.mark.slow
def test_a_frame_that_is_not_finite_shows_in_its_own_output_alone():
    rng = np.random.default_rng(0)
    frames = normal(rng, 5, 40)
    frames[1, 7], frames[3, 39] = np.nan, np.inf
    outputs = Stream(dense(normal(rng, 40, 300), normal(rng, 300)), "int8").scan(frames)
    assert np.isfinite(outputs).sum(1).tolist() == [300, 0, 300, 0, 300]


@pytest.mark.slow
def test_a_product_of_joined_and_parted_values():
    def step_fn(w, h, x):
        h = jax.numpy.tanh(jax.numpy.concatenate([x[3:], h * 2, x[:3], h[:5]]) @ w[:, 2:22])
        return h, h

    rng = np.random.default_rng(0)
    w, frames = normal(rng, 34, 25, scale=0.1), normal(rng, 30, 9)
    cell = jaxrnn.FunctionCell(step_fn, lambda _: np.zeros(20, "f4"), w, frames[0])
    expected = jax.lax.scan(lambda h, x: step_fn(w, h, x), np.zeros(20, "f4"), frames)[1]
    assert_close(Stream(cell, "int8").scan(frames), expected, 0.03)
