"""What the masks of dropout and zoneout look like from outside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
import jaxrnn.nnx
from tests.cases import assert_close, assert_same_bits

KEY, WIDTH = jax.random.key(0), 50


def identity(a):
    return a


def test_recurrent_dropout_has_one_scaled_mask_per_row():
    cell = jaxrnn.ElmanCell(
        np.zeros((1, WIDTH)), np.eye(WIDTH), activation_fn=identity, recurrent_dropout=0.2
    )
    ones = np.ones((100, WIDTH))
    _, outputs = jaxrnn.scan(cell, np.zeros((100, 3, 1)), initial_carry=ones, key=KEY)
    kept = np.asarray(outputs[:, 0] != 0)
    assert_close(outputs, kept[:, None] * np.array([1.25, 1.25**2, 1.25**3])[:, None])
    assert kept.mean() == pytest.approx(0.8, abs=0.02)
    assert len(np.unique(kept, axis=0)) == 100


def test_zoneout_is_drawn_afresh_for_each_step_and_is_not_scaled():
    counter = jaxrnn.ElmanCell(
        np.ones((1, WIDTH)), np.eye(WIDTH), activation_fn=identity, zoneout=0.3
    )
    _, outputs = jaxrnn.scan(counter, np.ones((20, 30, 1)), key=KEY)
    moved = np.diff(outputs, axis=1, prepend=0)
    assert set(np.unique(moved)) == {0, 1}
    assert moved.mean() == pytest.approx(0.7, abs=0.02)
    for axis in range(3):
        assert (moved * np.roll(moved, 1, axis)).mean() == pytest.approx(0.49, abs=0.02)


def test_each_part_of_the_carry_has_its_own_rate_and_mask():
    cell = jaxrnn.LSTMCell.init(KEY, 2, WIDTH, zoneout=(0.5, 0.2))
    old = jaxrnn.LSTMCarry(jnp.full((200, WIDTH), 3.0), jnp.full((200, WIDTH), 2.0))
    new, output = jaxrnn.step(cell, old, np.ones((200, 2)), key=KEY)
    c_kept, h_kept = np.asarray(new.c == 3), np.asarray(new.h == 2)
    shares = [c_kept.mean(), h_kept.mean(), (c_kept & h_kept).mean()]
    assert shares == pytest.approx([0.5, 0.2, 0.1], abs=0.02)
    assert_same_bits(output, new.h)


def test_two_directions_have_their_own_masks():
    cell = jaxrnn.GRUCell.init(KEY, 2, WIDTH, zoneout=0.5)
    (first, second), _ = jaxrnn.scan(jaxrnn.Bidirectional(cell, cell), np.ones((9, 1, 2)), key=KEY)
    assert np.mean((first == 0) == (second == 0)) == pytest.approx(0.5, abs=0.1)


@pytest.mark.sample(1)
@pytest.mark.parametrize("option", ["zoneout", "recurrent_dropout"])
def test_a_module_draws_cell_noise_from_its_stream(option):
    module, inputs = jaxrnn.nnx.GRU(2, 5, rngs=nnx.Rngs(0), **{option: 0.5}), np.ones((3, 4, 2))
    assert (module(inputs) != module(inputs)).any()
    module.eval()
    assert_same_bits(module(inputs), jaxrnn.scan(module.layer, inputs, deterministic=True)[1])
