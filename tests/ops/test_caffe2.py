import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.ops import gru_unit
from tests import vectors
from tests.cases import IMPLEMENTATIONS, assert_close, assert_same_bits, normal


@vectors.each_file("caffe2", "gru_unit_*")
def test_gru_unit(name):
    file = vectors.load("caffe2", name)

    def unit(h, gates):
        lengths, drop = file.get("seq_lengths"), file["drop_states"]
        return gru_unit(h, gates, lengths, file["timestep"], drop_states=drop)

    vectors.check(unit, file, ["hidden_t_prev", "gates"], ["hidden_t"], "{}_grad")
    vectors.assert_matches(unit(file["hidden_t_prev"][0], file["gates"][0]), file["hidden_t"][0])


@vectors.each_file("caffe2", "lstm_unit_*")
def test_lstm_unit_is_a_step(name):
    file = vectors.load("caffe2", name)
    live = file["timestep"] < file["seq_lengths"]
    i, f, o, g = np.split(np.eye(28), 4, axis=1)
    cell = jaxrnn.LSTMCell(
        np.hstack([i, f, g, o]), np.zeros((7, 28)), forget_bias=file["forget_bias"]
    )

    def unit(c, h, gates):
        return jaxrnn.step(cell, (c, h), gates, mask=live[None], drop_states=file["drop_states"])[0]

    operands = ["cell_t_prev", "hidden_t_prev", "gates"]
    vectors.check(unit, file, operands, ["cell_t", "hidden_t"], "{}_grad")


PARAMETERS = [
    f"{name}_{kind}"
    for kind in "wb"
    for name in ("i2h", "reset_gate_t", "update_gate_t", "output_gate_t")
]


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@vectors.each_file("caffe2", "gru_sequence_*")
def test_the_recurrent_network_is_a_scan(name, implementation):
    file = vectors.load("caffe2", name)
    lengths, drop = file["seq_lengths"], bool(file["drop_states"])

    def network(inputs, h, w_x, w_r, w_u, w_o, b_x, *b_h):
        w_h, after = jnp.concatenate([w_r, w_u, w_o]).T, bool(file["linear_before_reset"])
        h, outputs = jaxrnn.scan(
            jaxrnn.GRUCell(w_x.T, w_h, b_x, jnp.concatenate(b_h), reset_after=after),
            inputs,
            initial_carry=h[0],
            seq_lengths=lengths,
            time_major=True,
            drop_states=drop,
            implementation=implementation,
        )
        # At the padding Caffe2 outputs its state.
        return jnp.where((np.arange(5)[:, None] < lengths)[..., None], outputs, h), h[None]

    operands = ["input", "hidden_init", *PARAMETERS]
    vectors.check(network, file, operands, ["hidden_all", "hidden_last"], "{}_grad")


RNG = np.random.default_rng(0)
H, GATES = normal(RNG, 4, 5), normal(RNG, 4, 15)


@pytest.mark.parametrize(
    ("lengths", "timestep", "live"),
    [
        ([-5, 0, 3, 4], 3, [0, 0, 0, 1]),
        ([-5, 0, 3, 4], -1, [0, 1, 1, 1]),
        (np.array([2**40, -(2**40), 2**32, 2**32 + 1]), 1, [1, 0, 1, 1]),
        (np.uint32([2**32 - 1, 2**31, 0, 1]), np.int8(0), [1, 1, 0, 1]),
        (np.int8([127, -128, 0, 44]), 300, [0, 0, 0, 0]),
    ],
)
def test_any_integer_is_a_valid_length(lengths, timestep, live):
    expected = np.where(np.array(live)[:, None], gru_unit(H, GATES), H)
    assert_close(gru_unit(H, GATES, lengths, timestep), expected)
    assert_close(jax.jit(lambda t: gru_unit(H, GATES, lengths, t))(timestep), expected)
    if np.asarray(lengths).dtype != np.int64:
        assert_close(jax.jit(gru_unit)(H, GATES, lengths, timestep), expected)


@pytest.mark.parametrize("drop_states", [False, True])
def test_neither_the_reset_block_nor_an_ended_row_is_read(drop_states):
    def both_passes(gates):
        def unit(h, gates):
            return gru_unit(h, gates, [1, 0, 1, 1], drop_states=drop_states)

        hidden, pull_back = jax.vjp(unit, H, gates)
        return hidden, *pull_back(H)

    spoilt = GATES.copy()
    spoilt[:, :5] = spoilt[1] = np.nan
    assert_same_bits(both_passes(spoilt), both_passes(GATES))
    assert not both_passes(GATES)[2][:, :5].any()
