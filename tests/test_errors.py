"""Likely mistakes, and the words that each gets."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import Bidirectional, ElmanCell, GRUCell, LSTMCell, Reversed, Stack, scan, step

KEY = jax.random.key(0)
GRU, TOP = GRUCell(np.ones((3, 12)), np.ones((4, 12))), GRUCell(np.ones((4, 12)), np.ones((4, 12)))
LSTM = LSTMCell(np.ones((3, 16)), np.ones((4, 16)))
X, H = np.ones((2, 5, 3), np.float32), np.ones((2, 4), np.float32)
lstm = functools.partial(dataclasses.replace, LSTM)
SwappedCarry = collections.namedtuple("SwappedCarry", "h c")

VALUE_ERRORS = [
    (lambda: GRUCell(GRU.w_x, GRU.w_h.T), r"`w_h` .* \(4, 12\), got \(12, 4\).* pass `w_h.T`"),
    (lambda: GRUCell(GRU.w_x.T, GRU.w_h), r"`w_x` .* got \(12, 3\).* pass `w_x.T`"),
    (lambda: GRUCell(LSTM.w_x, LSTM.w_h), r"`w_h` must have shape \(hidden, 3\*hidden\)"),
    (lambda: GRUCell(GRU.w_x, GRU.w_h, np.ones((2, 12))), r"`b_x` .* \(12,\), got \(2, 12\)"),
    (lambda: GRUCell(GRU.w_x, GRU.w_h, b_h=np.ones(4)), r"`b_h` .* \(12,\), got \(4,\)"),
    (lambda: GRUCell(np.ones(12), GRU.w_h), "`w_x` must be a matrix"),
    (lambda: ElmanCell(np.ones((3, 0)), np.ones((0, 0))), "`w_x` must be a matrix"),
    (lambda: GRUCell.init(KEY, 3, 0), "`hidden_features` must be at least 1"),
    (lambda: lstm(peephole=np.ones(12)), r"`peephole` .* \(3, 4\), got \(12,\). Stack the rows"),
    (lambda: lstm(w_proj=np.ones((4, 2))), r"`w_proj` .* \(4, 4\), got \(4, 2\)"),
    (lambda: lstm(w_h=np.ones((2, 16)), w_proj=np.ones((2, 4))), "pass `w_proj.T`"),
    (lambda: lstm(w_h=np.ones((16, 2)), w_proj=np.ones((4, 2))), "pass `w_h.T`"),
    (lambda: LSTMCell.init(KEY, 3, 4, proj_features=0), "`proj_features` must be at least 1"),
    (lambda: lstm(cell_clip=-1), "`cell_clip` must be positive, or None"),
    (lambda: lstm(cell_clip=0), "`cell_clip` must be positive, or None"),
    (lambda: lstm(forget_bias=np.nan), "`forget_bias` must be finite"),
    (lambda: lstm(recurrent_dropout=1), r"`recurrent_dropout` .* \[0, 1\), got 1"),
    (lambda: lstm(zoneout=(0.1, 1.5)), r"`zoneout` .* \[0, 1\], got \(0.1, 1.5\)"),
    (lambda: GRUCell.init(KEY, 3, 4, zoneout=(0.1, 0.2)), "one for each of the carry's 1 array"),
    (lambda: scan(Reversed(lstm(zoneout=0.1)), X), "`LSTMCell` with `zoneout=0.1`.* a `key`"),
    (lambda: step(lstm(recurrent_dropout=0.1), None, X), "`recurrent_dropout=0.1`.* a `key`"),
    (lambda: Stack([]), "at least one layer"),
    (lambda: Stack([GRU, GRU]), r"`layers\[1\]` must take the 4 features .* it takes 3"),
    (lambda: Stack([GRU, TOP], dropout=1.5), r"`dropout` .* \[0, 1\), got 1.5"),
    (lambda: Bidirectional(GRU, TOP), "same number of features, got 3 and 4"),
    (lambda: scan(jax.tree.map(lambda w: w[None], GRU), X), "`w_x` must be a matrix.*jax.vmap"),
    (lambda: scan(GRU, X[0, 0]), r"`inputs` must be \[\*batch, time, features\], got shape \(3,\)"),
    (lambda: scan(GRU, X.swapaxes(1, 2)), r"layer's 3 features, got shape \(2, 3, 5\)"),
    (lambda: scan(GRU, [X[0], X[1, :2]]), "`inputs` must be a rectangular array.*Pad"),
    (lambda: scan(GRU, X, seq_lengths=[5]), r"`seq_lengths` .* \(2,\), got \(1,\)"),
    (lambda: scan(GRU, X, seq_lengths=[5, 6]), "between 0 and the 5 time steps .* got 6"),
    (lambda: scan(GRU, X, seq_lengths=jnp.array([-1, 2])), "between 0 and .* got -1"),
    (lambda: scan(GRU, X, seq_lengths=np.array([2**32 + 1, 2])), "got 4294967297"),
    (lambda: jax.jit(lambda x: scan(GRU, x, seq_lengths=[5, 6]))(X), "between 0 and"),
    (lambda: scan(GRU, X, mask=np.ones((5, 2), bool)), r"\(2, 5\), got \(5, 2\). Pass `mask.T`"),
    (lambda: scan(GRU, X, reset=np.ones(5, bool)), "`reset` .* never broadcast"),
    (lambda: scan(GRU, X, initial_carry=H[None]), r"`initial_carry` .* \(2, 4\), .* \(1, 2, 4\)"),
    (lambda: scan(GRU, X, initial_carry=(H, H)), "`initial_carry` must be an array .* tuple of 2"),
    (lambda: scan(GRU, X, initial_carry=(H[0], H[1, :2])), "`initial_carry` must be an array"),
    (lambda: scan(LSTM, X, initial_carry=np.stack([H, H])), r"must be a tuple \(c, h\)"),
    (lambda: scan(LSTM, X, initial_carry=SwappedCarry(H, H)), r"\(c, h\), got a .*\(h, c\)"),
    (lambda: scan(LSTM, X, initial_carry=(H, None)), r"`initial_carry\[1\]` .* got None"),
    (lambda: scan(Stack([GRU, TOP]), X, initial_carry=(H,)), "a tuple of 2 carries"),
    (lambda: scan(Stack([GRU, TOP], 0.1), X), "needs a `key`.*`deterministic=True`"),
    (lambda: scan(GRU, X, implementation="cudnn"), "`implementation` must be one of"),
    (lambda: step(GRU, H, X), r"`carry` .* \(2, 5, 4\), got .* \(2, 4\)"),
    (lambda: step(Stack([GRU, Reversed(TOP)]), None, X[:, 0]), "reads backward"),
    (lambda: step(Bidirectional(GRU, GRU), None, X[:, 0]), "reads backward"),
]
TYPE_ERRORS = [
    (lambda: GRUCell(GRU.w_x, GRU.w_h, activation_fn="relu"), "`activation_fn` must be a function"),
    (lambda: GRUCell(GRU.w_x * 1j, GRU.w_h), "`w_x` must be real"),
    (lambda: GRUCell.init(KEY, 3.0, 4), "`in_features` must be an integer"),
    (lambda: GRUCell.init(KEY, 3, 4, param_dtype=int), "`param_dtype` must be floating"),
    (lambda: GRUCell.init(0, 3, 4), r"`key` must be a JAX random key"),
    (lambda: lstm(peephole=True), "`peephole` is a weight.*`init`"),
    (lambda: lstm(forget_bias=np.ones(4)), "`forget_bias` must be one number"),
    (lambda: lstm(zoneout="0.1"), "`zoneout` must be one number"),
    (lambda: jax.jit(lambda p: lstm(zoneout=p))(0.1), "`zoneout` must be known when"),
    (lambda: Stack(GRU), "list of layers"),
    (lambda: Reversed(GRUCell), "`layer` must be a jaxrnn cell"),
    (lambda: scan(X, GRU), "`layer` must be a jaxrnn cell"),
    (lambda: scan(GRU, X.astype(int)), "`inputs` must be floating.*Embed token ids"),
    (lambda: scan(GRU, X, seq_lengths=[5.0, 2.0]), "`seq_lengths` must be integers, got float"),
    (lambda: scan(GRU, X, seq_lengths=np.ones((2, 5), bool)), "Pass a mask as `mask`"),
    (lambda: scan(GRU, X, mask=np.ones((2, 5))), "`mask` must be boolean"),
    (lambda: scan(GRU, X, initial_carry=H * 1j), "`initial_carry` must be real"),
    (lambda: scan(GRU, X, key=0), r"`key` must be a JAX random key"),
]


@pytest.mark.parametrize(
    ("error", "mistake", "words"),
    [(ValueError, *row) for row in VALUE_ERRORS] + [(TypeError, *row) for row in TYPE_ERRORS],
)
def test_a_mistake_is_named(error, mistake, words):
    with pytest.raises(error, match=words):
        mistake()


def test_a_kernel_that_cannot_run_says_why():
    def refused(words):
        return pytest.raises(NotImplementedError, match=f'`implementation="kernel"`.*{words}')

    with refused("float32 inputs, not bfloat16"):
        scan(GRU, X.astype(jnp.bfloat16), implementation="kernel")
    with refused("uses `lgamma`"):
        scan(GRUCell(GRU.w_x, GRU.w_h, gate_fn=jax.lax.lgamma), X, implementation="kernel")
    with refused("BF16_BF16_F32"), jax.default_matmul_precision("BF16_BF16_F32"):
        scan(GRU, X, implementation="kernel")
    insisting = jax.jit(lambda x: scan(GRU, x, implementation="kernel"))
    with refused("exported program"):
        jax.export.export(insisting)(X)
    with refused("only for CPU"):
        insisting.trace(X).lower(lowering_platforms=("tpu",))
    with refused("closes over a traced value"):
        cell = functools.partial(GRUCell, GRU.w_x, GRU.w_h)
        jax.jit(lambda k: scan(cell(gate_fn=lambda a: k * a), X, implementation="kernel"))(0.5)
