import jax
import numpy as np
import pytest

import jaxrnn
from tests.cases import IMPLEMENTATIONS, Case, assert_close, assert_same_bits


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", [*IMPLEMENTATIONS, "auto"])
@pytest.mark.parametrize("drop_states", [False, True])
def test_steps_inside_lax_scan_match_the_oracle(drop_states, implementation):
    case = Case(("stack", "lstm", "gru_before"), flags=("mask", "reset"))

    def loop(layer, carry, inputs):
        def advance(carry, at_t):
            frame, flags = at_t
            options = {"drop_states": drop_states, "implementation": implementation}
            return jaxrnn.step(layer, carry, frame, **flags, **options)

        by_time = jax.tree.map(lambda array: array.swapaxes(0, 1), (inputs, case.options))
        carry, outputs = jax.lax.scan(advance, carry, by_time)
        return carry, outputs.swapaxes(0, 1)

    results, pull_back = jax.vjp(loop, case.layer, case.carry, case.inputs)
    gradients = pull_back((case.d_carry, case.d_outputs))
    assert_close((results, gradients), case.expected(drop_states=drop_states))


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_a_python_loop_from_no_carry_matches_the_oracle(batch):
    case = Case("lstm", batch=batch, flags=())
    carry, outputs = None, []
    for t in range(case.time):
        carry, output = jaxrnn.step(case.layer, carry, case.inputs[..., t, :])
        outputs.append(output)
    case.carry = jax.tree.map(np.zeros_like, case.carry)
    assert_close((carry, np.stack(outputs, -2)), case.expected()[:2])


def test_a_layer_reversed_twice_reads_forward():
    case = Case("gru", flags=())
    twice, frame = jaxrnn.Reversed(jaxrnn.Reversed(case.layer)), case.inputs[:, 0]
    assert_same_bits(jaxrnn.step(twice, None, frame), jaxrnn.step(case.layer, None, frame))


def test_the_carry_comes_back_in_the_form_it_was_given():
    case = Case("lstm", flags=())
    frame, (c, h) = case.inputs[:, 0], case.carry
    for given, kind in [
        (None, jaxrnn.LSTMCarry),
        (jaxrnn.LSTMCarry(c, h), jaxrnn.LSTMCarry),
        ((c, h), tuple),
        ([c, h], list),
    ]:
        assert type(jaxrnn.step(case.layer, given, frame)[0]) is kind
        assert type(jaxrnn.scan(case.layer, case.inputs, initial_carry=given)[0]) is kind


def test_initialize_carry_mirrors_the_layer():
    layer = Case(("stack", ("bidirectional", "lstm", "gru"), "elman"), hidden=4).layer
    carry = jaxrnn.initialize_carry(layer, np.full((2, 5, 3), np.nan, np.float16))
    four, five = np.zeros((2, 5, 4), np.float32), np.zeros((2, 5, 5), np.float32)
    expected = ((jaxrnn.LSTMCarry(four, four), five), five)
    assert jax.tree.structure(carry) == jax.tree.structure(expected)
    assert_same_bits(carry, expected)


def test_one_rows_backward_pass_on_the_scan_takes_the_matrix_first():
    """XLA would otherwise transpose it at every step. It is square, so only values tell a slip."""
    case = Case("elman", batch=(), features=5, hidden=5, flags=())
    case.check("xla")
    train = jax.grad(lambda layer: case.scan(layer, implementation="xla")[1].sum())
    text = jax.jit(train).lower(case.layer).as_text()
    assert "contracting_dims = [1] x [0] : (tensor<5x5xf32>, tensor<5xf32>)" in text.replace(
        ", precision = [DEFAULT, DEFAULT]", ""
    )
