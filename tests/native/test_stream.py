"""`Stream` in float32."""

import concurrent.futures
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from benchmarks.step_functions import FUNCTIONS
from jaxrnn.native import Stream
from tests.cases import CELLS, assert_close, assert_same_bits, normal
from tests.functions.problems import named
from tests.matrices import matrix
from tests.native.layers import drawn, frame_by_frame, stream_on

FORMS = [*CELLS, ("stack", "gru", ("residual", "lstm"), "elman")]
# One step at a time; in chunks, with a narrow last strip; and deeper than a block of the routine.
SIZES = [(1, 16), (5, 19), (37, 70), (530, 9)]
MODERN = ["MinGRU", "MinLSTM", "SLSTM", "LayerNormGRU", "LayerNormLSTM", "LRU", "RGLRU"]


def check(layer, frames, expected, steps):
    """In one block, frame by frame, and in uneven blocks, all of which give the same bits."""
    stream = Stream(layer)
    outputs = stream.scan(frames, length=steps)
    assert_close(*(jax.tree.map(as_reals, t) for t in ((stream.carry, outputs), expected)))
    stream.reset()
    assert_same_bits(frame_by_frame(stream, frames, steps), outputs)
    stream.reset()
    blocks = [
        stream.scan(
            jax.tree.map(lambda a, span=span: a[span], frames), length=len(range(steps)[span])
        )
        for span in map(slice, [0, 1, 1, 2, 4], [1, 1, 2, 4, steps])
    ]
    assert_same_bits(jax.tree.map(lambda *each: np.concatenate(each), *blocks), outputs)


def as_reals(array):
    return np.stack([array.real, array.imag]) if np.iscomplexobj(array) else array


@pytest.mark.parametrize(
    ("form", "size", "instructions"),
    matrix(FORMS, SIZES, [None], quick=[("lstm", (1, 16), None), ("gru", (37, 70), None)])
    + matrix(["lstm"], SIZES[1:], ["avx2"]),
    ids=str,
)
def test_cells_match_the_oracle(form, size, instructions, monkeypatch):
    if instructions:
        stream_on(instructions, monkeypatch)
    layer, frames, expected = drawn(form, *size)
    check(layer, frames, expected, len(frames))


@pytest.mark.parametrize(
    ("name", "hidden"),
    matrix(FUNCTIONS, [20, 100], quick=[("gru_d", 20), ("token_gru", 20), ("rollout", 20)]),
)
def test_step_functions_match_a_plain_loop(name, hidden):
    function, steps = named(name, hidden), 27
    # One takes random keys, and one has the kernel only between two parts that XLA runs.
    if name in ("sampler", "spectral") or not function.on_kernel:
        with pytest.raises(NotImplementedError, match=r"cannot run this layer: the (step|kernel)"):
            Stream(function.cell())
        return
    frames = function.draw_inputs(np.random.default_rng(0), (steps,))
    step = jax.tree_util.Partial(function.plain_step_fn, function.params)
    expected = jax.lax.scan(step, function.carry_fn(function.params), frames, steps)
    check(function.cell(), frames, expected, steps)


@pytest.mark.parametrize(("name", "hidden"), matrix(MODERN, [12, 100], quick=[("LRU", 12)]))
def test_modern_cells_match_the_scan(name, hidden):
    rng = np.random.default_rng(0)
    cell = getattr(jaxrnn, f"{name}Cell").init(jax.random.key(0), hidden, hidden)
    cell = jax.tree.map(lambda w: w + normal(rng, *w.shape, scale=0.02), cell)
    frames = normal(rng, 27, hidden)
    check(cell, frames, jaxrnn.scan(cell, frames, implementation="autodiff"), 27)
    rounded, exact = Stream(cell, "int8").scan(frames), Stream(cell).scan(frames)
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


def test_every_dtype_goes_in_out_and_through_the_carry():
    def step_fn(_, carry, x):
        return x, carry  # A delay of one step.

    rng = np.random.default_rng(0)
    frames = {
        "flag": rng.random((4, 3)) < 0.5,
        "id": rng.integers(-(2**31), 2**31, 4, np.int32),
        "half": normal(rng, 4, 2, 3).astype(jnp.bfloat16),
        "wave": (normal(rng, 4, 5) + 1j * normal(rng, 4, 5)).astype(np.complex64),
    }
    start = jax.tree.map(lambda a: a[-1], frames)
    stream = Stream(jaxrnn.FunctionCell(step_fn, lambda _: start, None, start))
    delayed = jax.tree.map(lambda a: np.roll(a, 1, 0), frames)
    assert_same_bits((stream.scan(frames), stream.carry), (delayed, start))
    assert_same_bits(frame_by_frame(stream, frames, 4), delayed)


@pytest.fixture(scope="module")
def lstm():
    return drawn("lstm", 1, 16)


def test_a_carry_moves_between_streams_and_jax(lstm):
    layer, frames, (_, expected) = lstm
    stream = Stream(layer)
    stream.scan(frames[:20])
    carry, twins = stream.carry, [stream.copy(), copy.copy(stream), copy.deepcopy(stream)]
    stream.scan(frames)
    assert isinstance(carry, jaxrnn.LSTMCarry)
    assert_close(jaxrnn.step(layer, carry, frames[20], implementation="xla")[1], expected[20])
    stream.reset([part.tolist() for part in carry])
    for each in stream, *twins:
        assert_close(each.scan(frames[20:]), expected[20:])


def test_frames_come_as_users_bring_them(lstm):
    layer, frames, (_, expected) = lstm
    stream, strided = Stream(layer), np.repeat(frames, 3, axis=1)[:, 1:2]
    swapped = frames.astype(frames.dtype.newbyteorder())
    for given in frames.tolist(), frames.astype(float), jnp.asarray(frames), strided, swapped:
        stream.reset()
        assert_close([stream.step(given[0]), stream.scan(given[1:])], [expected[0], expected[1:]])
    assert stream.scan([]).shape == (0, 16)


def test_noise_is_off_and_wide_weights_are_narrowed(lstm):
    layer, frames, _ = lstm
    with jax.enable_x64(True):
        weights = (np.asarray(w, float) for w in (layer.w_x, layer.w_h, layer.b_x))
        noisy = jaxrnn.LSTMCell(*weights, recurrent_dropout=0.5, zoneout=0.25)
        expected = jaxrnn.scan(noisy, frames, deterministic=True, implementation="xla")[1]
        outputs = Stream(noisy).scan(frames)
    assert outputs.dtype == np.float32
    assert_close(outputs, expected)


def test_streams_of_one_form_keep_their_own_weights_in_their_own_threads():
    problems = [drawn("gru", 37, 70, seed=seed) for seed in range(2)]
    streams = [Stream(layer) for layer, *_ in problems]

    def run(stream, problem):
        for _ in range(50):
            stream.reset()
            first, rest = frame_by_frame(stream, problem[1], 9), stream.scan(problem[1][9:])
            assert_close((stream.carry, np.concatenate([first, rest])), problem[2])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(run, streams + [stream.copy() for stream in streams], problems * 2))


def test_a_call_dispatches_nothing_to_jax(lstm):
    layer, frames, (_, expected) = lstm
    stream = Stream(layer)
    with jax.transfer_guard("disallow_explicit"):
        stream.reset()
        outputs = [
            stream.step(frames[0]),
            stream.step(frames[1].tolist()),
            *stream.scan(frames[2:]),
        ]
    assert_close(np.array(outputs), expected)
