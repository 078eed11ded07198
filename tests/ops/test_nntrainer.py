import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import ops
from jaxrnn.cells import Noise, noise
from tests import vectors
from tests.cases import assert_close, assert_same_bits, normal

KEY = jax.random.key(0)
WEIGHTS = ["weight_ih", "weight_hh", "bias_h"]
FUNCTIONS = {"tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid}


def test_a_single_step():
    file = vectors.load("nntrainer", "lstmcell_single_step")
    operands = ["input", "prev_hidden_state", "prev_cell_state", *WEIGHTS]
    vectors.check(ops.lstm_cell, file, operands, ["hidden_state", "cell_state"], "d_{}")


def unrolled(inputs, *weights, **functions):
    def step(state, x):
        state = ops.lstm_cell(x, *state, *weights, **functions)
        return tuple(state), state.h

    zeros = jnp.zeros((len(inputs), len(weights[1])))
    return jax.lax.scan(step, (zeros, zeros), inputs.swapaxes(0, 1))[1].swapaxes(0, 1)


def scanned(inputs, *weights, **functions):
    return jaxrnn.scan(jaxrnn.LSTMCell(*weights, **functions), inputs, implementation="kernel")[1]


@pytest.mark.sample(1)
@pytest.mark.parametrize("function", [unrolled, scanned])
@pytest.mark.parametrize("name", ["", "_seq", "_seq_act"])
def test_several_steps(name, function):
    file = vectors.load("nntrainer", f"lstm_multi_step{name}")
    functions = {
        "activation_fn": FUNCTIONS[str(file["hidden_state_activation"])],
        "gate_fn": FUNCTIONS[str(file["recurrent_activation"])],
    }

    def run(*operands):
        outputs = function(*operands, **functions)
        return outputs if name else outputs[:, -1]

    vectors.check(run, file, ["input", *WEIGHTS], ["output"], "d_{}")


def check_training(file, step):
    """`step(layer, t, weights, (h, c), x)` gives the next `(h, c)`."""
    names = ops.LSTMCellWeights._fields

    def loss(weights):
        states = list(zip(file["prev_hidden_state"], file["prev_cell_state"], strict=True))
        x, outputs = file["input"], []
        for t in range(2):
            for layer, state in enumerate(states):
                states[layer] = x, _ = step(layer, t, [w[layer] for w in weights], state, x)
            outputs.append(x)
        outputs = jnp.stack(outputs, axis=1)
        return jnp.mean((outputs - file["label"]) ** 2), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))([file[name] for name in names])
    steps = [np.float64(file[name]) - file[f"{name}_after_step"] for name in names]
    expected = [step / file["learning_rate"] for step in steps]
    vectors.assert_matches((outputs, gradients), (file["output"], expected))


@pytest.mark.parametrize("name", ["single", "stacked"])
def test_a_step_of_training(name):
    file = vectors.load("nntrainer", f"train_lstmcell_{name}")
    check_training(file, lambda layer, t, weights, state, x: ops.lstm_cell(x, *state, *weights))


@pytest.mark.parametrize("name", ["single_000_100", "single_050_050", "stacked_050_050"])
def test_a_step_of_training_with_zoneout(name, monkeypatch):
    file = vectors.load("nntrainer", f"train_zoneout_lstm_{name}")
    # nntrainer's masks are 1 where the new value is taken. The key says which of them to use.
    zoned = [jnp.asarray(file[f"{part}_state_zoneout_mask"] == 0) for part in ("cell", "hidden")]

    def stored_masks(cell, key, frames, time_axis):
        return Noise(None, tuple(masks[key[0], key[1]][None] for masks in zoned))

    def step(layer, t, weights, state, x):
        cell = jaxrnn.LSTMCell(*weights, zoneout=0.5, activation_fn=activation)
        options = {"key": jnp.uint32([layer, t]), "implementation": "kernel"}
        return jaxrnn.step(cell, state[::-1], x, **options)[0][::-1]

    def activation(a):  # A new function, so that no other test meets what is compiled here.
        return jnp.tanh(a)

    monkeypatch.setattr(noise, "draw_noise", stored_masks)
    check_training(file, step)


RNG = np.random.default_rng(0)
STATE = normal(RNG, 200, 3), normal(RNG, 200, 20), normal(RNG, 200, 20)
MATRICES, BIASES = (normal(RNG, 3, 80), normal(RNG, 20, 80, scale=0.2)), normal(RNG, 2, 80)


def test_no_bias_one_bias_and_two():
    def run(*biases):
        return ops.lstm_cell(*STATE, *MATRICES, *biases)

    assert_close(run(*BIASES), run(BIASES.sum(0)))
    assert_close(run(), run(np.zeros(80)))


def test_dropout_scales_h_alone_and_has_the_same_mask_backward():
    def both_passes(d_h, **options):
        result, pull_back = jax.vjp(lambda *a: ops.lstm_cell(*a, **options), *STATE, *MATRICES)
        return result, pull_back(result._replace(h=d_h, c=STATE[2]))

    dropped, gradients = both_passes(STATE[1], dropout=0.2, key=KEY)
    scale = np.asarray(dropped.h != 0) * np.float32(1.25)
    assert np.mean(scale != 0) == pytest.approx(0.8, abs=0.02)
    plain, expected = both_passes(scale * STATE[1])
    assert_close((dropped, gradients), (scale * plain.h, plain.c, expected))


def test_the_result_is_refused_as_a_carry():
    result, cell = ops.lstm_cell(*STATE, *MATRICES), jaxrnn.LSTMCell(*MATRICES)
    with pytest.raises(ValueError, match=r"\(c, h\), got a LSTMCellResult\(h, c\)"):
        jaxrnn.step(cell, result, STATE[0])
    with pytest.raises(ValueError, match=r"\(c, h\), got a LSTMCellResult\(h, c\)"):
        jaxrnn.scan(cell, STATE[0][:, None], initial_carry=result)


def test_the_default_initialisers_are_xavier_uniform_and_zeros():
    weights = ops.lstm_cell_init(KEY, 100, 50)
    for matrix, fans in [(weights.weight_ih, 100 + 200), (weights.weight_hh, 50 + 200)]:
        bound = (6 / fans) ** 0.5
        assert 0.99 * bound < np.abs(matrix).max() <= bound
        assert np.std(matrix) == pytest.approx(bound / 3**0.5, rel=0.02)
    assert_same_bits(weights[2:], [np.zeros(200, np.float32)] * 2)


def test_chosen_initialisers_and_biases():
    constant = jax.nn.initializers.constant
    chosen = {"weight_init": constant(1), "bias_init": constant(2), "param_dtype": jnp.bfloat16}
    weights = ops.lstm_cell_init(KEY, 3, 2, integrate_bias=True, **chosen)
    shapes = [((3, 8), 1), ((2, 8), 1), ((8,), 2)]
    assert_same_bits(weights, [jnp.full(shape, value, jnp.bfloat16) for shape, value in shapes])
    assert weights.bias_hh is None
    assert ops.lstm_cell_init(KEY, 3, 2, use_bias=False)[2:] == (None, None)
