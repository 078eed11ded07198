"""Against Keras itself, on its JAX backend."""

import functools
import pickle

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn import interop
from tests.interop.common import (
    FEATURES,
    HIDDEN,
    INPUTS,
    LIVE,
    Draw,
    assert_close,
    assert_same,
    run,
)

keras = pytest.importorskip("keras")
layers = keras.layers
# Keras uses a `mask` that it is given, and then warns that it does not hand it on.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* with a mask attached to it:UserWarning")

# Zeros compile less than Keras's random initialisers, and `built` replaces them.
ZEROS = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
ALL = {"return_sequences": True, "return_state": True, "zero_output_for_mask": True}


def make(name, hidden=HIDDEN, **options):
    return getattr(layers, name)(hidden, **ZEROS, **{} if "Cell" in name else ALL | options)


def built(layer):
    layer.build((None, None, FEATURES))
    draw = Draw()
    layer.set_weights([draw(*weight.shape) for weight in layer.weights])
    return layer


def call(layer, *args, **options):
    with jax.disable_jit():
        return layer(INPUTS, *args, **options)


def check(theirs, ours, flipped=False):
    carry = Draw(2).carry(ours)
    expected, *states = call(theirs, interop.carry_to_keras(ours, carry), mask=LIVE)
    expected = expected[:, ::-1] if flipped else expected
    assert_close(run(ours, carry), (interop.carry_from_keras(ours, states), expected))


CASES = {
    "LSTM": lambda: make("LSTM"),
    "LSTM without bias": lambda: make("LSTM", use_bias=False, recurrent_dropout=0.25),
    "other activations": lambda: make(
        "LSTM", activation="gelu", recurrent_activation="hard_sigmoid"
    ),
    "GRU": lambda: make("GRU"),
    "GRU without bias": lambda: make("GRU", use_bias=False),
    "reset before": lambda: make("GRU", reset_after=False, activation=layers.LeakyReLU(0.1)),
    "SimpleRNN": lambda: make("SimpleRNN", activation="leaky_relu"),
    "RNN of a cell": lambda: layers.RNN(make("GRUCell"), **ALL),
    "flipped GRU": lambda: make("GRU", go_backwards=True),
    "both ways": lambda: layers.Bidirectional(make("LSTM")),
    "unlike ways": lambda: layers.Bidirectional(
        make("GRU"), backward_layer=make("GRU", reset_after=False, go_backwards=True)
    ),
    "flipped both ways": lambda: layers.Bidirectional(
        make("GRU", go_backwards=True), backward_layer=make("GRU")
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_comes_in_and_goes_back(case):
    theirs, flipped = built(CASES[case]()), "flipped" in case
    ours = interop.from_keras(theirs)
    check(theirs, ours, flipped)
    back = interop.to_keras(ours, return_state=True)
    assert_same(back.get_weights(), theirs.get_weights())
    assert_same(interop.from_keras(back), ours)
    check(back, ours, flipped)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {"forget_bias": 1.0}), ("GRU", {"reset_after": False}), ("GRU", {"biases": 1})],
)
def test_biases_go_out_where_keras_has_them(kind, options):
    ours = Draw().cell(kind, **options)
    check(interop.to_keras(ours, return_state=True), ours)


def test_a_stack_is_a_sequential_that_can_be_saved(tmp_path):
    draw, leaky = Draw(), functools.partial(jax.nn.leaky_relu, negative_slope=0.3)
    ours = jaxrnn.Stack([draw.both_ways("GRU", activation_fn=leaky), draw.cell("LSTM", 10)], 0.25)
    interop.to_keras(ours).save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(run(ours, lengths=None)[1], call(again))
    lower, _, upper = again.layers
    with jax.disable_jit():
        assert_close(run(ours)[1], upper(lower(INPUTS, mask=LIVE), mask=LIVE))
    back = interop.from_keras(again)
    assert back.dropout == 0.25
    assert_close(run(back), run(ours))
    assert len(interop.to_keras(ours, deterministic=True).layers) == 2


def test_stacked_cells():
    theirs = built(layers.RNN([make("LSTMCell"), make("GRUCell")], **ALL))
    ours, (expected, *states) = interop.from_keras(theirs), call(theirs)
    assert_close(run(ours, lengths=None), (interop.carry_from_keras(ours, states), expected))


def with_activation(activation):
    return built(make("SimpleRNN", activation=activation))


def test_every_activation_of_keras_is_matched_or_refused():
    x, refused = np.linspace(-7, 7, 57, dtype=np.float32), []
    others = {"deserialize", "get", "serialize", "threshold"}  # The last needs arguments.
    for name in sorted(n for n in set(dir(keras.activations)) - others if n[0] != "_"):
        theirs = getattr(keras.activations, name)
        try:
            cell = interop.from_keras(with_activation(theirs))
        except ValueError as error:
            assert f"`activation={name}` is not elementwise" in str(error)
            refused.append(name)
            continue
        assert_close(cell.activation_fn(x), theirs(x))
        assert interop.to_keras(cell).activation is theirs
        assert_same(pickle.loads(pickle.dumps(cell)), cell)
    assert refused == ["glu", "log_softmax", "softmax", "sparsemax"]


def test_an_activation_of_the_users_own():
    theirs = with_activation(lambda x: keras.activations.relu(x, max_value=0.5))
    check(theirs, interop.from_keras(theirs))


def test_input_dropout_is_not_lost_unasked():
    theirs = built(make("GRU", dropout=0.5, recurrent_dropout=0.25))
    with pytest.raises(ValueError, match=r"`dropout=0.5`.*`deterministic=True`"):
        interop.from_keras(theirs)
    ours = interop.from_keras(theirs, deterministic=True)
    assert ours.recurrent_dropout == 0
    check(theirs, ours)


class Doubled(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states)


class LearnedStart(layers.GRU):
    def get_initial_state(self, batch_size):
        return [keras.ops.ones((batch_size, self.units))]


class Wrapped(layers.GRU):
    def __call__(self, inputs):
        return super().__call__(2 * inputs)


class NoMemory(layers.LSTMCell):
    def _compute_carry_and_output_fused(self, z, c):
        return super()._compute_carry_and_output_fused(z, 0 * c)


def patched():
    layer = built(plain())
    layer.cell.call = lambda inputs, states, training=False: (states[0], states)
    return layer


def sequential(*parts):
    return keras.Sequential([keras.Input((None, FEATURES)), *parts])


def plain(**options):
    return make("GRU", return_state=False, **options)


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (lambda: make("GRU"), "no weights yet"),
        (lambda: built(layers.Bidirectional(plain(), merge_mode=None)), "merge_mode=None"),
        (lambda: layers.RNN(Doubled(HIDDEN)), r"overrides `GRUCell\.call`"),
        (lambda: sequential(plain(go_backwards=True), plain()), "go_backwards"),
        (
            lambda: sequential(sequential(plain(), plain(go_backwards=True)), plain()),
            "go_backwards",
        ),
        (lambda: Wrapped(HIDDEN), r"overrides `GRU\.__call__`"),
        (lambda: layers.RNN(NoMemory(HIDDEN)), r"overrides `LSTMCell\._compute_carry"),
        (patched, r"overrides `GRUCell\.call`"),
        (lambda: LearnedStart(HIDDEN), r"overrides `GRU\.get_initial_state`"),
        (lambda: sequential(plain(), layers.Dropout(0.5, name="last")), r"last\.rate=0\.5"),
        (lambda: sequential(plain(), layers.ReLU(name="head")), "`head` is a .*ReLU"),
        (lambda: "model.keras", "must be a Keras 3 layer"),
    ],
)
def test_what_cannot_come_in_is_named(theirs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        interop.from_keras(theirs())


def test_what_cannot_go_out_is_named():
    draw = Draw()
    for ours, message in [
        (draw.cell("LSTM", peephole=draw(3, HIDDEN)), "`peephole`"),
        (draw.cell("LSTM", w_proj=draw(HIDDEN, 2)), "`w_proj`"),
        (draw.cell("GRU", activation_fn=jax.nn.gelu), "`activation_fn=.*gelu"),
        (jaxrnn.Stack([jaxrnn.Reversed(draw.cell("GRU")), draw.cell("GRU", HIDDEN)]), "flipped"),
    ]:
        with pytest.raises(ValueError, match=message):
            interop.to_keras(ours)
