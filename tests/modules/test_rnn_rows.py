"""Cells that cannot run row by row get Flax's answer, or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, linen, nnx
from jax import lax

import jaxrnn
from jaxrnn.modules.batched import State
from jaxrnn.modules.by_row import by_row
from jaxrnn.modules.independence import NotByRow
from tests.cases import assert_close, assert_refused
from tests.matrices import matrix
from tests.modules.flax_cells import INPUTS, LENGTHS, LinenOwn, as_function, assert_like_flax, own
from tests.modules.frameworks import NNX, Linen, each_framework

KEY, H = jax.random.key(0), INPUTS[:, :4, 0]  # Square, so that a shape tells nothing.
TABLE = np.arange(16.0).reshape(4, 4)


@jax.custom_vjp
def clip_gradient(h):
    return h


clip_gradient.defvjp(lambda h: (h, None), lambda _, d: (d / jnp.linalg.norm(d),))


flip = jax.custom_jvp(jnp.flipud)
flip.defjvps(lambda tangent, *_: tangent)


def best(h):
    return h.argmax(1)


def rolling(h, window):
    return lax.reduce_window(h, -np.inf, lax.max, window, (1, 1), "SAME")


def convolve(image):
    return lax.conv(image, jnp.ones((1, 1, 3)), (1,), "SAME")


MIXING = {
    "mean": lambda h: h - h.mean(0),
    "whole sum": lambda h: h / h.sum(),
    "any": lambda h: lax.cond((h > 100).any(), jnp.negative, jnp.tanh, h),
    "attention": lambda h: jax.nn.softmax(h @ h.T) @ h,
    "first row": lambda h: h - h[:1],
    "roll": lambda h: jnp.roll(h, 1, 0),
    "flip": lambda h: h[::-1],
    "cumsum": lambda h: h.cumsum(0),
    "sort": lambda h: jnp.sort(h, 0),
    "shift": lambda h: lax.pad(h, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "reshape": lambda h: h.T.reshape(h.shape),
    "flat": lambda h: h.ravel()[: len(h), None] * h,
    "fft": lambda h: jnp.fft.fft(h, axis=0).real,
    "window": lambda h: rolling(h, (3, 1)),
    "convolution": lambda h: convolve(h.T[:, None])[:, 0].T,
    "gather": lambda h: h[best(h)],
    "gather from one": lambda h: h * h[0, best(h), None],
    "scatter": lambda h: h.at[best(h)].add(h),
    "one row set": lambda h: h.at[0].set(0.0),
    "one row updated": lambda h: lax.dynamic_update_slice(h, jnp.ones((1, 4)), (0, 0)),
    "size": lambda h: h / len(h),
    "parity": lambda h: -h if len(h) % 2 else h,
    "power": lambda h: h ** len(h),
    "row number": lambda h: h + jnp.arange(len(h))[:, None],
    "row number in NumPy": lambda h: h + np.arange(len(h))[:, None],
    "constant of the size": lambda h: h + np.full(4, len(h)),
    "fixed size": lambda h: h + TABLE,
    "loop over rows": lambda h: lax.scan(lambda a, row: (a + row, a), jnp.zeros(4), h)[1],
    "in a loop": lambda h: lax.fori_loop(0, 2, lambda _, h: h[::-1] * 2 + h, h),
    "in a custom call": flip,
    "gradient": clip_gradient,
    "callback": lambda h: jax.pure_callback(np.flipud, jax.typeof(h), h),
    "squeeze": lambda h: h[:, None].squeeze(),
}
INDEPENDENT = {
    "axis one": lambda h: jax.nn.softmax(h, 1) + h[:, ::-1].cumsum(1) + jnp.sort(h, 1),
    "one hot": lambda h: h * jax.nn.one_hot(best(h), 4),
    "heads": lambda h: (h.reshape(-1, 2) @ TABLE[:2, :2]).reshape(len(h), -1),
    "transposed": lambda h: (TABLE @ h.T).T + jnp.ones_like(h),
    "outer": lambda h: jnp.einsum("bi,bj,bj->bi", h, h, h),
    "lookups": lambda h: jnp.asarray(TABLE)[best(h)] + jnp.take_along_axis(h, best(h)[:, None], 1),
    "writes": lambda h: jax.vmap(lambda row, i: row.at[i].add(1))(h, best(h)).at[:, 0].set(2.0),
    "images": lambda h: convolve(h[:, None])[:, 0] + rolling(h, (1, 3)) + jnp.fft.fft(h).real,
    "strided": lambda h: lax.conv_general_dilated(
        jnp.stack([h, h * h], 1), np.float32(TABLE[:3].reshape(2, 2, 3)), (2,), [(3, 1)], None, (2,)
    ).reshape(-1, 4),
    "loops": lambda h: lax.fori_loop(0, 2, lambda _, h: jax.nn.relu(h @ TABLE), h),
    "top": lambda h: jnp.pad(lax.top_k(jax.nn.gelu(h), 2)[0], [(0, 0), (1, 1)]),
}


def cell_of(function):
    def step(state, h, x):
        return state, function(h), x

    return by_row(step, State({}), H, jnp.asarray(H[None]), rank=1, time_axis=0).cell


@pytest.mark.parametrize("name", MIXING)
def test_each_way_to_mix_rows_is_found(name):
    with pytest.raises(NotByRow):
        cell_of(MIXING[name])


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_function_that_assumes_a_batch_axis_runs_by_row(name):
    rows = jax.vmap(lambda h: cell_of_rows.advance(h, (h, []))[0])
    cell_of_rows = cell_of(INDEPENDENT[name])
    assert_close(*jax.jit(lambda h: (rows(h), INDEPENDENT[name](h)))(H))


class WithStatistics(linen.RNNCellBase):
    """Flax's loop cannot create the variables that it carries, so `initialize_carry` does."""

    training: bool
    num_feature_axes = 1

    def setup(self):
        self.dense, self.norm = linen.Dense(3), linen.BatchNorm(not self.training)

    def __call__(self, h, x):
        h = jnp.tanh(self.norm(self.dense(h) + x))
        return h, h

    def initialize_carry(self, rng, input_shape):
        if self.is_initializing():
            self(*jnp.zeros((2, *input_shape)))
        return jnp.zeros(input_shape)


@pytest.mark.parametrize(
    ("framework", "training"), matrix([NNX, Linen], [False, True], quick=[(Linen, True)])
)
def test_batch_norm_gets_flaxs_answer_and_statistics(framework, training):
    def make(kind):
        if framework is Linen:
            return kind(WithStatistics(training), variable_carry="batch_stats")
        return kind(own(NNX, lambda cell, h: cell.norm(h, training=training)))

    options = {"seq_lengths": LENGTHS, "return_carry": True, "padding": None}
    assert assert_like_flax(framework, make, **options) == ("scan" if training else "kernel")


@pytest.mark.slow
@each_framework
def test_flaxs_loop_finds_the_random_streams_as_they_were(framework):
    def make(kind):
        options = {"split_rngs": {"params": False, "dropout": True}} if framework is Linen else {}
        return kind(own(framework, lambda cell, h: cell.drop(h - h.mean(0))), **options)

    assert assert_like_flax(framework, make, reverse=True) == "scan"


def test_what_a_cell_sows_is_stacked_as_in_flax():
    def sow(cell, h):
        cell.sow("intermediates", "h", h)
        return h

    theirs, ours = (
        kind(LinenOwn(sow), variable_axes={"intermediates": 1})
        for kind in (linen.RNN, jaxrnn.linen.RNN)
    )
    variables = {"params": jax.jit(theirs.init)(KEY, INPUTS)["params"]}
    got, expected = (
        rnn.apply(variables, jnp.asarray(INPUTS), mutable="intermediates") for rnn in (ours, theirs)
    )
    assert got[1]["intermediates"]["cell"]["h"][0].shape == (4, 6, 5)
    assert_close(got, expected)
    assert jaxrnn.which_engines(ours.apply, variables, INPUTS)[0].engine == "kernel"


def test_statistics_that_linen_does_not_carry_are_flaxs_error():
    rnn = jaxrnn.linen.RNN(own(Linen, lambda cell, h: cell.norm(h, training=True)))
    with pytest.raises(errors.ScopeCollectionNotFound):
        rnn.init(KEY, INPUTS)


@each_framework
@pytest.mark.parametrize(
    ("made", "called"),
    [
        ({}, {"mask": np.ones((4, 6), bool)}),
        ({}, {"reset": np.ones((4, 6), bool)}),
        ({"checkpoint_every": 2}, {}),
        ({"implementation": "kernel"}, {}),
    ],
)
def test_what_only_scan_can_do_is_refused_with_the_cause(framework, made, called):
    rnn = framework.ours.RNN(own(framework, lambda cell, h: h - h.mean(0)), **made)
    call = rnn if framework is NNX else lambda *args, **options: rnn.init(KEY, *args, **options)
    cause = r"mixes the rows of a batch, with `reduce_sum` at .*test_rnn_rows.py:\d+"
    words = f"`{next(iter(made | called))}.* needs a cell .*{cause}"
    assert_refused(lambda: call(INPUTS, **called), NotImplementedError, words)


def test_which_engines_names_a_variable_that_is_updated():
    class Counting(nnx.SimpleCell):
        def __call__(self, h, x):
            self.calls[...] += 1
            return super().__call__(h, x)

    cell = Counting(3, 4, rngs=nnx.Rngs(0))
    cell.calls = nnx.Variable(jnp.array(0))
    params, rest, call = as_function(jaxrnn.nnx.RNN(cell), INPUTS)
    assert call(params, rest, INPUTS)[1]["cell"]["calls"][...] == 6
    (choice,) = jaxrnn.which_engines(call, params, rest, INPUTS)
    assert choice == ("Counting", "forward", "autodiff", "it updates its variables, in `calls`")
