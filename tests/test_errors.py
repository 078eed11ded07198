"""Likely mistakes, and the words that each gets."""

import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import (
    Bidirectional,
    ElmanCell,
    GRUCell,
    LSTMCell,
    Reversed,
    Stack,
    ops,
    ragged,
    scan,
    step,
)
from tests.cases import assert_refused

KEY = jax.random.key(0)
GRU, TOP = GRUCell(np.ones((3, 12)), np.ones((4, 12))), GRUCell(np.ones((4, 12)), np.ones((4, 12)))
LSTM = LSTMCell(np.ones((3, 16)), np.ones((4, 16)))
X, H = np.ones((2, 5, 3), np.float32), np.ones((2, 4), np.float32)
lstm = functools.partial(dataclasses.replace, LSTM)
SwappedCarry = collections.namedtuple("SwappedCarry", "h c")
NOISY, DEEP = Stack([GRU, TOP], 0.1), Stack([LSTM, LSTMCell(np.ones((4, 16)), np.ones((4, 16)))])
ZEROS = jax.nn.initializers.zeros
init = functools.partial(GRUCell.init, KEY, 3, 4, kernel_init=ZEROS, recurrent_kernel_init=ZEROS)
lstm_cell = functools.partial(ops.lstm_cell, X[:, 0], H, H, LSTM.w_x, LSTM.w_h)


class Unreadable:
    """Like a PyTorch tensor that needs gradients."""

    shape = X.shape

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("Detach me.")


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
    (lambda: scan(Stack([GRU, TOP]), X, initial_carry=(H,)), "a tuple of 2 parts"),
    (lambda: scan(Stack([GRU, TOP], 0.1), X), "needs a `key`.*`deterministic=True`"),
    (lambda: scan(GRU, X, implementation="cudnn"), "`implementation` must be one of"),
    (lambda: step(GRU, H, X), r"`carry` .* \(2, 5, 4\), got .* \(2, 4\)"),
    (lambda: step(Stack([GRU, Reversed(TOP)]), None, X[:, 0]), "reads backward"),
    (lambda: step(Bidirectional(GRU, GRU), None, X[:, 0]), "reads backward"),
    (lambda: LSTMCell(12, 64), r"For fresh weights, call `LSTMCell.init\(key"),
    (lambda: lstm(gate_fn=jnp.sum), r"`gate_fn` must be an elementwise .* array of shape \(\)"),
    (lambda: GRUCell.init(np.ones((5, 2), np.uint32), 3, 4), r"got keys of shape \(5,\)"),
    (lambda: scan(NOISY, X, key=jax.random.split(KEY)), "`key` must be one random key"),
    (lambda: scan(GRU, Unreadable()), "`inputs` cannot be read as a NumPy array: Detach me"),
    (lambda: scan(GRU, KEY), "`inputs` must be .* got a random key"),
    (lambda: scan(LSTM, X, initial_carry=(H[None], H[None])), r"PyTorch's .* `\(c\[0\], h\[0\]\)`"),
    (lambda: scan(DEEP, X, initial_carry=[np.stack([H, H])] * 2), r"PyTorch's .*zip\(c, h\)"),
    (lambda: step(GRU, X[:, 0], H), "This looks like a carry: that comes first"),
    (lambda: jaxrnn.check_gradients(GRU, X, tolerance=-1), "`tolerance` must not be negative"),
    (lambda: jaxrnn.add_decay(0.1).update(GRU, (), LSTM), "the structure of `params`"),
    (lambda: ragged.pad([1, 2]), "Put a single sequence in a list"),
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
    (lambda: scan(NOISY, X, key=np.int32(0)), r"`key` must be a JAX random key"),
    (lambda: GRUCell(KEY, 3, 4), "`w_x` is a weight.* got a random key.*`init`"),
    (lambda: lstm(activation_fn=np.tanh), "`activation_fn` must be an elementwise JAX function"),
    (lambda: lstm_cell(gate_fn=jnp.maximum), "`gate_fn` must be an elementwise JAX function"),
    (lambda: init(reset_after="false"), "`reset_after` must be True or False, got 'false'"),
    (lambda: init(use_bias="no"), "`use_bias` must be True or False"),
    (lambda: init(bias=False), "GRUCell has no option `bias`. Use `use_bias`"),
    (lambda: init(zone_out=0.1), "no option `zone_out`. Did you mean `zoneout`"),
    (lambda: init(kernel_init="glorot"), r"`kernel_init` must be a function of `\(key, shape"),
    (lambda: init(recurrent_kernel_init=jax.nn.initializers.orthogonal), "`recurrent_.*Call it"),
    (lambda: init(bias_init=jax.nn.initializers.orthogonal()), r"`bias_init` .* shape \(12,\)"),
    (lambda: init(param_dtype="bf16"), "`param_dtype` must be floating.* got 'bf16'"),
    (lambda: init(param_dtype=KEY), "`param_dtype` must be floating.* got a random key"),
    (lambda: init(param_dtype=None), "`param_dtype` must be floating.* got None"),
    (lambda: GRUCell.init(KEY, np.array([3, 4]), 4), "`in_features` must be an integer"),
    (lambda: Stack(None), "`layers` must be a list of layers, got None"),
    (lambda: scan([GRU, TOP], X), "Join layers with `jaxrnn.Stack"),
    (lambda: scan(GRU, np.ma.masked_equal(X, 1)), "`inputs` is a masked array"),
    (lambda: scan(GRU, X, mask=[5, 2]), "Pass lengths as `seq_lengths`"),
    (lambda: scan(GRU, X, time_major="no"), "`time_major` must be True or False"),
    (lambda: scan(GRU, X, reverse="false"), "`reverse` must be True or False"),
    (lambda: step(GRU, H, X[:, 0], drop_states=H[:, 0] > 0), "`drop_states` must be True or False"),
    (lambda: jax.jit(lambda d: scan(GRU, X, deterministic=d))(True), "`deterministic` must be kno"),
    (lambda: jaxrnn.initialize_carry(GRU, (2, 3)), "not a size or a shape"),
    (lambda: jaxrnn.check_gradients(GRU, X, lengths=[5, 2]), "Did you mean `seq_lengths`"),
    (lambda: jaxrnn.check_gradients(GRU, X, seed=KEY), "`seed` must be an integer"),
    (lambda: jax.jit(lambda x: jaxrnn.check_gradients(GRU, x))(X), "`inputs` is traced"),
    (lambda: ops.gru_unit(H, np.ones((2, 12)), drop_states=H[0]), "`drop_states` must be True or"),
    (lambda: ops.lstm_cell_init(KEY, 3, 4, weight_init="xavier"), "`weight_init` must be a func"),
    (lambda: ragged.pad(X, True), "`time` must be an integer, got True"),
    (lambda: ragged.unpad(X, X[..., 0] > 0), r"Turn a mask into lengths with `.sum\(-1\)`"),
    (lambda: ragged.pool_padded(X * 1j, [5, 2], "max"), "needs real frames"),
    (lambda: ragged.bucketed_batches(X, 2, seed=KEY), "`seed` must be an integer"),
]


@pytest.mark.parametrize(
    ("error", "mistake", "words"),
    [(ValueError, *row) for row in VALUE_ERRORS] + [(TypeError, *row) for row in TYPE_ERRORS],
)
def test_a_mistake_is_named(error, mistake, words):
    assert_refused(mistake, error, words)


def test_the_advice_for_pytorchs_state_works():
    h, c = np.stack([H, 2 * H]), np.stack([3 * H, 4 * H])
    carry, _ = scan(DEEP, X[:, :0], initial_carry=tuple(zip(c, h, strict=True)))
    assert [part[0, 0] for part in jax.tree.leaves(jax.device_get(carry))] == [3, 1, 4, 2]


def test_switches_and_keys_may_be_of_any_usual_type():
    clean = jax.make_jaxpr(lambda: scan(NOISY, X, time_major=True, deterministic=True))()
    mixed = jax.make_jaxpr(lambda: scan(NOISY, X, time_major=np.True_, deterministic=1))()
    assert str(mixed) == str(clean)
    assert init(reset_after=np.array(False)).reset_after is False
    raw = np.asarray(jax.random.PRNGKey(0))
    assert jax.eval_shape(lambda: scan(NOISY, X, key=raw))[1].shape == (2, 5, 4)


def test_a_kernel_that_cannot_run_says_why():
    def refused(words):
        return pytest.raises(NotImplementedError, match=f'`implementation="kernel"`.*{words}')

    with refused("float16, not float64"), jax.enable_x64():
        scan(GRU, X.astype(jnp.float64), implementation="kernel")
    with refused("uses `lgamma`"):
        scan(GRUCell(GRU.w_x, GRU.w_h, gate_fn=jax.lax.lgamma), X, implementation="kernel")
    with refused("BF16_BF16_F32"), jax.default_matmul_precision("BF16_BF16_F32"):
        scan(GRU, X, implementation="kernel")
    insisting = jax.jit(lambda x: scan(GRU, x, implementation="kernel"))
    with refused("exported program"):
        jax.export.export(insisting)(X)
    with refused("only for CPUs and NVIDIA GPUs"):
        insisting.trace(X).lower(lowering_platforms=("tpu",))
