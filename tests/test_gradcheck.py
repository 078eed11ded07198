import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.cells import activations
from tests.cases import Case

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).standard_normal((3, 6, 2))


def failure(layer, **options):
    """The table of a check that must fail, as {name: (vs autodiff, vs differences, verdict)}."""
    with pytest.raises(AssertionError, match="Gradients do not match") as caught:
        jaxrnn.check_gradients(layer, INPUTS, **options)
    rows = [line.split() for line in str(caught.value).splitlines()[2:]]
    return {row[0]: (float(row[-3]), float(row[-2]), row[-1]) for row in rows}


@pytest.mark.slow
def test_a_report_has_a_row_per_weight_input_and_carry():
    case = Case(
        ("bidirectional", "lstm", "elman"), hidden=3, biases=(), cell_options={"zoneout": 0.2}
    )
    options = {"initial_carry": case.carry, "key": KEY, "implementation": "kernel"}
    report = jaxrnn.check_gradients(case.layer, case.inputs, **case.options, **options)
    weights = [f"layer.{side}.{w}" for side in ("forward", "backward") for w in ("w_x", "w_h")]
    carries = ["initial_carry[0][0]", "initial_carry[0][1]", "initial_carry[1]"]
    assert [line.split()[0] for line in str(report).splitlines()[1:]] == [
        *weights,
        "inputs",
        *carries,
    ]
    assert all(0 < row.against_differences < 1e-6 for row in report.rows)


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", ["xla", "kernel"])
def test_a_planted_wrong_backward_is_caught(implementation):
    class Singa(jaxrnn.GRUCell):
        """The direct path to the old state is off by 1%."""

        def blend_backward(self, *args):
            d_h, *others = super().blend_backward(*args)
            return 1.01 * d_h, *others

    table = failure(Singa.init(KEY, 2, 4), implementation=implementation)
    against_autodiff, against_differences, verdict = table["initial_carry"]
    assert min(against_autodiff, against_differences) > 1e-3
    assert verdict == "WRONG"


def test_only_the_wrong_rows_are_marked():
    class Forgetful(jaxrnn.ElmanCell):
        def backward(self, weights, residuals, d_carry, d_output):
            return super().backward(
                weights, residuals._replace(h=residuals.h / 2), d_carry, d_output
            )

    table = failure(Forgetful.init(KEY, 2, 4))
    assert [name for name, row in table.items() if row[2] == "WRONG"] == ["layer.w_h"]


@pytest.mark.slow
def test_a_wrong_derivative_that_autodiff_shares_is_caught_by_differences():
    squash = jax.custom_jvp(lambda a: jnp.tanh(a))
    squash.defjvps(lambda d, y, a: d * (1 - y * y) * 1.001)
    against_autodiff, against_differences, _ = failure(
        jaxrnn.LSTMCell.init(KEY, 2, 4, activation_fn=squash)
    )["layer.w_x"]
    assert against_autodiff < 1e-5 < against_differences


def test_a_wrong_hand_derived_slope_is_caught(monkeypatch):
    monkeypatch.setitem(activations._SLOPE_FROM_OUTPUT, jax.nn.soft_sign, lambda y: 1 - y * y)
    cell = jaxrnn.GRUCell.init(KEY, 2, 4, activation_fn=jax.nn.soft_sign)
    assert failure(cell)["inputs"][0] > 0.01


def test_a_gradient_of_nan_is_a_mismatch():
    class Broken(jaxrnn.ElmanCell):
        def backward(self, weights, residuals, d_carry, d_output):
            return super().backward(weights, residuals, d_carry, d_output * np.nan)

    assert all(row[2] == "WRONG" for row in failure(Broken.init(KEY, 2, 4)).values())


@pytest.mark.slow
def test_sitting_on_a_kink_is_no_false_alarm():
    cell = jaxrnn.LSTMCell.init(KEY, 2, 4, activation_fn=jax.nn.relu)
    assert jaxrnn.check_gradients(cell, np.zeros((3, 6, 2)), seq_lengths=[6, 0, 2]).ok


@pytest.mark.slow
def test_bfloat16_and_a_carry_given_as_lists():
    cell, inputs = jaxrnn.GRUCell.init(KEY, 2, 2), jnp.asarray(INPUTS, jnp.bfloat16)
    assert jaxrnn.check_gradients(cell, inputs, initial_carry=[[1, 0]] * 3).ok
