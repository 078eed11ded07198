import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import ops
from tests import vectors
from tests.cases import IMPLEMENTATIONS

OPERANDS = ["x", "h_prev", "w_ru", "w_c", "b_ru", "b_c"]


@vectors.each_file("tensorflow", "gru_block_cell_*")
def test_gru_block_cell_and_its_gradient_operator(name):
    file = vectors.load("tensorflow", name)
    vectors.check(ops.gru_block_cell, file, OPERANDS, ["r", "u", "c", "h"], "d_{}")
    grad = ops.gru_block_cell_grad(*(file[key] for key in [*OPERANDS, "r", "u", "c", "d_h"]))
    assert grad._fields == ("d_x", "d_h_prev", "d_c_bar", "d_r_bar_u_bar")
    vectors.assert_matches(grad, [file[key] for key in grad._fields])


def unrolled(x, h, *weights):
    return jax.lax.scan(lambda h, x: (ops.gru_block_cell(x, h, *weights).h,) * 2, h, x)[1]


def scanned(x, h, w_ru, w_c, b_ru, b_c):
    w_x, w_h = jnp.split(jnp.hstack([w_ru, w_c]), [x.shape[-1]])
    cell = jaxrnn.GRUCell(w_x, w_h, jnp.hstack([b_ru, b_c]), reset_after=False)
    return jaxrnn.scan(cell, x, initial_carry=h, time_major=True, implementation="kernel")[1]


@pytest.mark.parametrize("function", [unrolled, scanned])
def test_a_sequence_of_gru_block_cells(function):
    file = vectors.load("tensorflow", "gru_block_unrolled_t6")
    vectors.check(function, file, OPERANDS, ["h"], "d_{}")


LSTM_OPERANDS = ["x", "cs_prev", "h_prev", "w", "b", "wci", "wcf", "wco"]


def block_lstm(file, implementation, kind=jaxrnn.LSTMCell):
    """`scan` gives only the last `c`, so this makes a scan of each step."""

    def ours(weight):
        i, g, f, o = jnp.split(weight, 4, axis=-1)
        return jnp.concatenate([i, f, g, o], axis=-1)

    def run(x, c, h, w, b, *peephole):
        cell = kind(
            *jnp.split(ours(w), [x.shape[-1]]),
            ours(b),
            peephole=jnp.stack(peephole) if file["use_peephole"] else None,
            forget_bias=file["forget_bias"],
            cell_clip=file["cell_clip"] if file["cell_clip"] > 0 else None,
        )

        def step(carry, at_t):
            frame, live = at_t
            options = {"mask": jnp.full(len(frame), live), "implementation": implementation}
            carry, h = jaxrnn.step(cell, carry, frame, drop_states=True, **options)
            return carry, (carry[0], h)

        return jax.lax.scan(step, (c, h), (x, np.arange(len(x)) < file["seq_len_max"]))[1]

    return run


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", ["plain", "peephole", "short"])
def test_block_lstm(name, implementation):
    file = vectors.load("tensorflow", f"block_lstm_{name}")
    vectors.check(block_lstm(file, implementation), file, LSTM_OPERANDS, ["cs", "h"], "{}_grad")


class StraightThrough(jaxrnn.LSTMCell):
    """Its backward does not know where the clip acted, like TensorFlow's."""

    def _clip(self, c):
        return super()._clip(c)[0], None


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["xla", "kernel"])
def test_our_clip_differs_from_tensorflows_only_in_stopping_the_gradient(implementation):
    file = vectors.load("tensorflow", "block_lstm_clip")
    theirs = block_lstm(file, implementation, StraightThrough)
    vectors.check(theirs, file, LSTM_OPERANDS, ["cs", "h"], "{}_grad")

    values, pull_back = jax.vjp(block_lstm(file, implementation), *map(file.get, LSTM_OPERANDS))
    vectors.assert_matches(values, (file["cs"], file["h"]))
    d_x = pull_back((file["cs_grad"], file["h_grad"]))[0]
    assert np.abs(d_x - file["x_grad"]).max() > 0.01
