"""`RNN` with what only Linen has, against Flax's `RNN`."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from tests.cases import normal
from tests.matrices import matrix
from tests.modules.flax_cells import HIDDEN, LENGTHS, LinenOwn, assert_like_flax
from tests.modules.frameworks import Linen


class Tied(linen.Module):
    """Its cell shares an embedding with it, and it draws again after two runs."""

    kind: type

    class Cell(linen.RNNCellBase):
        embed: linen.Module
        num_feature_axes = 1

        def setup(self):
            self.start = self.param("start", linen.initializers.normal(1), (HIDDEN,))
            self.gru, self.drop = linen.GRUCell(HIDDEN), linen.Dropout(0.3, deterministic=False)

        def __call__(self, h, x):
            h, _ = self.gru(h, self.drop(x + self.embed(self.embed.attend(x).argmax(-1))))
            return h, h

        def initialize_carry(self, rng, input_shape):
            return jnp.broadcast_to(self.start, (*input_shape[:-1], HIDDEN))

    @linen.compact
    def __call__(self, inputs, **options):
        embed, split_rngs = linen.Embed(7, 3), {"params": False, "dropout": True}
        rnn = self.kind(self.Cell(embed), split_rngs=split_rngs)
        outputs = rnn(inputs, **options) + rnn(inputs * embed(jnp.array(1)), **options)
        return linen.Dropout(0.3, deterministic=False)(outputs)


def partitioned(kind):
    init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
    return kind(linen.GRUCell(6, kernel_init=init))


class Normed(linen.Module):
    kind: type

    @linen.compact
    def __call__(self, inputs, **options):
        return linen.WeightNorm(self.kind(linen.GRUCell(HIDDEN, parent=None)))(inputs, **options)


LINEN = {
    "shared": Tied,
    "partitioned": partitioned,
    "remat of the cell": lambda kind: kind(linen.remat(linen.GRUCell)(HIDDEN)),
    "remat of the rnn": lambda kind: linen.remat(kind)(linen.GRUCell(HIDDEN)),
    "weight norm of the rnn": Normed,
    "weight norm in the cell": lambda kind: kind(
        LinenOwn(lambda cell, h: linen.WeightNorm(linen.Dense(HIDDEN))(h))
    ),
}


@pytest.mark.parametrize("name", matrix(LINEN))
def test_linens_sharing_and_wrappers(name):
    assert assert_like_flax(Linen, LINEN[name]) == "kernel"


@pytest.mark.slow
def test_conv_lstm_keeps_nan_in_the_padding():
    inputs = normal(np.random.default_rng(0), 4, 6, 3, 5, 2)
    assert_like_flax(
        Linen,
        lambda kind: kind(linen.ConvLSTMCell(3, (3, 2))),
        inputs,
        seq_lengths=LENGTHS,
        return_carry=True,
    )
