import jax
import numpy as np
import pytest

import jaxrnn
from tests.cases import IMPLEMENTATIONS, Case, assert_close, assert_same_bits


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("form", "reverse"),
    [
        (("stack", ("bidirectional", "lstm", "gru"), ("reversed", "elman")), False),
        (("bidirectional", ("stack", "gru_before", "elman"), "elman"), True),
    ],
    ids=["stack", "bidirectional"],
)
def test_nested_layers_match_the_oracle(form, reverse, implementation):
    Case(form, hidden=5).check(implementation, reverse=reverse)


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_packed_sequences_equal_each_sequence_alone(implementation):
    case = Case(("bidirectional", "lstm", "gru"), batch=(), time=8, flags=())

    def outputs(inputs, **options):
        return jaxrnn.scan(case.layer, inputs, implementation=implementation, **options)[1]

    alone = np.concatenate([outputs(case.inputs[:4]), outputs(case.inputs[4:])])
    assert_close(outputs(case.inputs, reset=np.arange(8) % 4 == 0), alone)


def pass_through(layers, dropout):
    cell = jaxrnn.ElmanCell(np.eye(10), np.zeros((10, 10)), activation_fn=jax.nn.relu)
    return jaxrnn.Stack([cell] * layers, dropout)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_dropout_acts_afresh_between_layers_and_not_after_the_last(layers):
    _, outputs = jaxrnn.scan(
        pass_through(layers, 0.25), np.ones((20, 50, 10)), key=jax.random.key(0)
    )
    outputs, kept = np.asarray(outputs), 0.75 ** (layers - 1)
    np.testing.assert_allclose(outputs[outputs != 0], 1 / kept, rtol=1e-6)
    assert abs(np.mean(outputs != 0) - kept) < 0.02


def test_dropout_depends_on_the_key_alone():
    stack, inputs = pass_through(2, 0.5), np.ones((4, 9, 10), np.float32)

    def outputs(seed, **options):
        return jaxrnn.scan(stack, inputs, key=jax.random.key(seed), **options)[1]

    assert_same_bits(outputs(0, implementation="kernel"), outputs(0, implementation="autodiff"))
    assert (outputs(0) != outputs(1)).any()
    assert_same_bits(outputs(0, deterministic=True), inputs)
    assert_same_bits(jaxrnn.scan(stack, inputs, deterministic=True)[1], inputs)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "time_major": True, "drop_states": True}]
)
def test_the_directions_of_one_long_row_share_a_call(options):
    case = Case(("bidirectional", "lstm", "lstm"), batch=(1,), time=70, flags=("mask",))
    other = Case("lstm", batch=(1,), time=70, seed=1)  # As wide as the forward cell.
    case.layer = jaxrnn.Bidirectional(case.layer.forward, other.layer)
    case.weights, case.carry = (case.weights[0], other.weights), (case.carry[0], other.carry)
    case.d_carry, case.d_outputs = (case.d_carry[0], other.d_carry), case.d_outputs[..., :38]
    assert jax.jit(case.scan).lower().as_text().count("@jaxrnn_forward_") == 1
    case.check("kernel", **options)
