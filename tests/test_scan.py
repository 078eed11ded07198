"""`scan` against the oracle, and the rules of the sequence contract."""

import autograd.numpy as anp
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests import oracle
from tests.cases import CELLS, IMPLEMENTATIONS, Case, assert_close, assert_same_bits, uses_kernel

each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


@pytest.mark.sample(9)
@each_implementation
@pytest.mark.parametrize(("hidden", "reverse"), [(1, False), (19, True), (100, False)])
@pytest.mark.parametrize("form", CELLS)
def test_every_cell_matches_the_oracle(form, hidden, reverse, implementation):
    Case(form, hidden=hidden).check(implementation, reverse=reverse)


@pytest.mark.sample(4)
@each_implementation
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ((), {}),
        (("seq_lengths",), {"reverse": True}),
        (("mask",), {"time_major": True}),
        (("reset",), {"reverse": True, "time_major": True}),
        (("seq_lengths",), {"drop_states": True}),
        (("seq_lengths", "mask", "reset"), {"drop_states": True, "reverse": True}),
    ],
    ids=str,
)
def test_each_way_of_masking(flags, options, implementation):
    Case("lstm", flags=flags).check(implementation, **options)


@pytest.mark.sample(2)
@each_implementation
@pytest.mark.parametrize(("batch", "time_major"), [((), False), ((2, 3), False), ((3, 1, 2), True)])
def test_any_batch_axes(batch, time_major, implementation):
    Case("gru", batch=batch).check(implementation, time_major=time_major)


@pytest.mark.sample(1)
@each_implementation
@pytest.mark.parametrize("biases", [(), ("b_h",)])
def test_missing_biases(biases, implementation):
    Case("gru_before", biases=biases).check(implementation)


@pytest.mark.sample(1)
@each_implementation
@pytest.mark.parametrize("form", ["lstm", "gru_before"])
def test_other_activations(form, implementation):
    options = {"activation_fn": jax.nn.leaky_relu, "gate_fn": jax.nn.hard_sigmoid}
    case = Case(form, cell_options=options)
    expected = case.expected(
        act=lambda a: anp.where(a >= 0, a, 0.01 * a), gate=lambda a: anp.clip(a / 6 + 0.5, 0, 1)
    )
    assert_close(case.run(implementation=implementation), expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda a: jnp.tanh(a[::-1]), lambda a: anp.tanh(a[::-1])),
        (jax.nn.softmax, lambda a: anp.exp(a) / anp.sum(anp.exp(a))),
        (lambda a: (a > 0).astype(int) * a, lambda a: anp.maximum(a, 0)),
    ],
)
def test_an_activation_that_is_not_elementwise_on_floats(function, reference):
    case = Case("elman", cell_options={"activation_fn": function})
    assert_close(case.run(), case.expected(act=reference))


def test_an_activation_may_close_over_a_learned_value():
    case, scale = Case("elman"), np.linspace(0.5, 1, 19, dtype=np.float32)

    def loss(scale):
        cell = jaxrnn.ElmanCell(**case.weights, activation_fn=lambda a: scale * jnp.tanh(a))
        return case.scan(cell)[1].sum()

    def exact(scale):
        return case.expected(act=lambda a: scale * anp.tanh(a))[1].sum()

    assert_close(loss(scale), exact(scale))
    nudge = 1e-6 * np.arange(19)
    slope = (exact(scale + nudge) - exact(scale - nudge)) / 2e-6
    assert_close(jax.grad(loss)(scale) @ np.arange(19), slope)


@pytest.mark.sample(1)
@each_implementation
def test_a_loss_on_the_final_carry_alone(implementation):
    case = Case(("bidirectional", "lstm", "gru"), batch=(2, 3))
    case.d_outputs = np.zeros_like(case.d_outputs)

    @jax.jit
    def gradients(*primals):
        final = jax.vjp(lambda *a: case.scan(*a, implementation=implementation)[0], *primals)
        return final[1](case.d_carry)

    assert_close(gradients(case.layer, case.carry, case.inputs), case.expected()[2:])


@pytest.mark.sample(2)
@each_implementation
@pytest.mark.parametrize(("rows", "time"), [(3, 0), (0, 4), (0, 0)])
def test_no_steps_or_no_rows(rows, time, implementation):
    case = Case("lstm", batch=(rows,), time=time)
    carry, outputs, d_layer, d_carry, d_inputs = case.run(implementation=implementation)
    assert_same_bits((carry, d_carry), (case.carry, case.d_carry))
    assert_same_bits(d_layer, jax.tree.map(np.zeros_like, case.layer))
    assert (outputs.shape, d_inputs.shape) == ((rows, time, 19), (rows, time, 3))
    assert_same_bits(
        jaxrnn.scan(case.layer, case.inputs, implementation=implementation)[0],
        jax.tree.map(np.zeros_like, case.carry),
    )


@each_implementation
def test_an_empty_row_hands_its_carry_through_even_if_nan(implementation):
    case = Case("gru")
    case.carry[1] = np.nan  # Row 1 has length 0.
    carry, outputs, d_layer, d_carry, _ = case.run(implementation=implementation)
    assert np.isnan(carry[1]).all()
    assert_same_bits(d_carry[1], case.d_carry[1])
    assert_close((outputs, d_layer), case.expected()[1:3])


@each_implementation
def test_nan_in_a_live_input_stays_in_its_row_and_episode(implementation):
    case = Case("lstm", flags=())
    reset = np.zeros((5, 7), bool)
    reset[:, 5] = True
    clean = np.array(case.scan(reset=reset, implementation=implementation)[1])
    case.inputs[2, 3, 0] = np.nan
    clean[2, 3:5] = np.nan
    assert_same_bits(case.scan(reset=reset, implementation=implementation)[1], clean)


@pytest.mark.sample(1)
@each_implementation
def test_a_scan_in_pieces_equals_one_scan(implementation):
    case = Case(("stack", "lstm", "gru"), flags=("mask", "reset"))
    carry, pieces = None, []
    for part in (slice(0, 3), slice(3, 7)):
        flags = {name: flag[:, part] for name, flag in case.options.items()}
        carry, outputs = jaxrnn.scan(
            case.layer,
            case.inputs[:, part],
            initial_carry=carry,
            **flags,
            implementation=implementation,
        )
        pieces.append(outputs)
    case.carry = jax.tree.map(np.zeros_like, case.carry)
    assert_close((carry, np.concatenate(pieces, 1)), case.expected()[:2])


@pytest.mark.sample(1)
@each_implementation
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_traced_lengths_act_as_clipped(dtype, implementation):
    case, limits = Case("elman", flags=(), time=130), np.iinfo(dtype)
    lengths = np.array([limits.min, limits.max, 0, 3, 127], dtype)
    scan = jax.jit(lambda lengths: case.scan(seq_lengths=lengths, implementation=implementation))
    clipped = np.clip(lengths.astype(np.int64), 0, 130)
    assert_same_bits(scan(lengths), case.scan(seq_lengths=clipped, implementation=implementation))


@pytest.mark.parametrize("implementation", ["xla", "kernel"])
def test_gradient_of_the_weights_alone(implementation):
    case = Case("gru_before")
    _, pull_back = jax.vjp(
        lambda layer: case.scan(layer, implementation=implementation), case.layer
    )
    (d_layer,) = pull_back((case.d_carry, case.d_outputs))
    assert isinstance(d_layer, jaxrnn.GRUCell)
    assert not d_layer.reset_after
    assert_close(d_layer, case.expected()[2])


@pytest.mark.sample(1)
@pytest.mark.parametrize("form", CELLS)
def test_the_kernel_is_the_default(form):
    case = Case(form)
    gradient = jax.grad(lambda layer: case.scan(layer)[1].sum())
    assert "jaxrnn_backward_" in jax.jit(gradient).lower(case.layer).as_text()
    assert uses_kernel(case.scan)
    assert not uses_kernel(lambda: case.scan(implementation="xla"))


def test_a_saturated_gate_keeps_its_small_value():
    cell = jaxrnn.ElmanCell([[1.0]], [[0.0]], activation_fn=jax.nn.sigmoid)
    inputs = np.float32([[-16], [-40], [-80]])
    _, outputs = jaxrnn.scan(cell, inputs, implementation="kernel")
    np.testing.assert_allclose(outputs, oracle.sigmoid(np.float64(inputs)), rtol=1e-6)


class TestJittedOrNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_values(self):
        case = Case("lstm")
        got = self.variant(jaxrnn.scan)(
            case.layer, case.inputs, initial_carry=case.carry, **case.options
        )
        assert_close(got, case.expected()[:2])
