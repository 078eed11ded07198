"""Likely mistakes with the modules, and the words that each gets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from tests.cases import assert_refused

KEY, X, ZEROS = jax.random.key(0), np.ones((2, 5, 3), np.float32), jax.nn.initializers.zeros
NOISY = jaxrnn.GRUCell(np.ones((3, 12)), np.ones((4, 12)), zoneout=0.1)
VARIABLES = {"params": {"weights": {"w_x": NOISY.w_x, "w_h": NOISY.w_h}}}
CHEAP = {"kernel_init": ZEROS, "recurrent_kernel_init": ZEROS}
gru = functools.partial(jaxrnn.nnx.GRU, 3, 4, rngs=nnx.Rngs(0), **CHEAP)
Recurrent, RecurrentCell = jaxrnn.nnx.Recurrent, jaxrnn.nnx.RecurrentCell


def rnn(**options):
    return jaxrnn.nnx.RNN(nnx.SimpleCell(3, 4, rngs=nnx.Rngs(0), **CHEAP), **options)


VALUE_ERRORS = [
    (lambda: gru(num_layers=0), "`num_layers` must be at least 1"),
    (lambda: gru(merge="sum"), "`merge='sum'` .* needs `bidirectional=True`"),
    (lambda: gru(residual=True), "widths must agree, but `layer` takes 3 features and outputs 4"),
    (lambda: rnn()(X[0, 0]), r"`inputs` must have a time axis .* got shape \(3,\)"),
    (lambda: rnn()(X, seq_lengths=[9, 1]), "`seq_lengths` must lie between 0 and the 5"),
    (lambda: rnn()(X, mask=np.ones(5, bool)), "`mask` must have the shape of `inputs`"),
    (lambda: rnn(implementation="cudnn"), "`implementation` must be one of"),
    (lambda: gru(dropout=1.5), r"`dropout` .* \[0, 1\), got 1.5"),
    (lambda: gru(implementation="cudnn"), "`implementation` must be one of"),
    (lambda: gru(rngs=nnx.Rngs(dropout=0)), "`rngs` needs a `params` stream"),
    (lambda: gru(rngs=nnx.Rngs(params=0), zoneout=0.1), "`rngs` needs a `dropout` stream"),
    (lambda: jaxrnn.linen.GRU(0), "`features` must be at least 1"),
    (lambda: jaxrnn.linen.GRU(4).layer_from(VARIABLES), r"got the keys \['params'\]. Pass `var"),
    (lambda: jaxrnn.l2_penalty(jaxrnn.linen.GRU(4)), "`params` must be a pytree that holds"),
]
TYPE_ERRORS = [
    (lambda: gru(kernel_metadata=(None, "model")), "`kernel_metadata` must be a dict"),
    (lambda: jaxrnn.nnx.RNN(NOISY), "`cell` must be a Flax cell.* in `Recurrent`"),
    (lambda: jaxrnn.linen.RNN(linen.GRUCell).init(KEY, X), "`cell` must be .* the class GRUCell"),
    (lambda: gru(dtype=int), "`dtype` must be floating"),
    (lambda: gru(dtype=jnp.float32)(X.astype(int)), "Embed token ids"),
    (lambda: gru(rngs=KEY), "`rngs` must be an `nnx.Rngs`, got a random key"),
    (lambda: gru(batch_first=True), "no option `batch_first`. The batch comes first"),
    (lambda: gru(bidirectional="no"), "`bidirectional` must be True or False"),
    (lambda: gru(kernel_init=nnx.initializers.lecun_normal), "`kernel_init` .* Call it first"),
    (lambda: Recurrent(NOISY, rngs=nnx.Rngs(0))(X, rngs=KEY), "`rngs` must be an `nnx.Rngs`"),
    (lambda: Recurrent(NOISY)(X, return_carry="yes"), "`return_carry` must be True or False"),
    (lambda: Recurrent(jaxrnn.GRUCell), "`layer` must be .* got the class GRUCell"),
    (lambda: Recurrent(linen.GRUCell(4)), "Convert it with `jaxrnn.interop.from_flax`"),
    (lambda: jaxrnn.scan(Recurrent(NOISY), X), "Call a module itself, or pass its `layer`"),
    (lambda: RecurrentCell(NOISY).initialize_carry(KEY, (2, 3)), "`input_shape` must be the shape"),
    (lambda: RecurrentCell(NOISY).initialize_carry((2, 3), nnx.Rngs(0), 0), "`carry_init` must be"),
    (lambda: jaxrnn.linen.GRU(3, 4), "takes one size, `features`.* got 3 and 4"),
    (lambda: jaxrnn.linen.GRUCell(4).initialize_carry(KEY, X), "`input_shape` must be the shape"),
    (lambda: jaxrnn.linen.GRUCell(4, carry_init=ZEROS).initialize_carry(0, (3,)), "`rng` must be"),
]


@pytest.mark.parametrize(
    ("error", "mistake", "words"),
    [(ValueError, *row) for row in VALUE_ERRORS] + [(TypeError, *row) for row in TYPE_ERRORS],
)
def test_a_mistake_is_named(error, mistake, words):
    assert_refused(mistake, error, words)
