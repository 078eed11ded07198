"""`check_gradients` on step functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import assert_refused, normal
from tests.functions.problems import named

RNG = np.random.default_rng(0)
PARAMS = {"w": normal(RNG, 3, 3, scale=0.5), "h0": normal(RNG, 3)}
INPUTS = normal(RNG, 2, 5, 3)
RESET = np.arange(10).reshape(2, 5) % 3 == 2


def faulty(a):
    """The identity, with a slope that is 10% off."""
    return 1.1 * a - jax.lax.stop_gradient(0.1 * a)


def cell_of(inside=lambda a: a, start=lambda a: a):
    def step(params, h, x):
        h = jnp.tanh(inside(h @ params["w"]) + x)
        return h, h

    return jaxrnn.FunctionCell(step, lambda params: start(params["h0"]), PARAMS, np.zeros(3))


def wrong_rows(*arguments, **options):
    with pytest.raises(AssertionError, match="Gradients do not match") as caught:
        jaxrnn.check_gradients(*arguments, **options)
    return [line.split()[0] for line in str(caught.value).splitlines() if line.endswith("WRONG")]


@pytest.mark.slow
def test_every_floating_or_complex_leaf_gets_a_row():
    def step(params, carry, x):
        z, count, key = carry
        z = z * params["turn"] + params["table"][x["token"]] + jnp.where(x["seen"], x["z"], 0)
        size = params["squash"](abs(z)) * jax.random.uniform(key)
        return (z, count + jnp.argmax(size), key), {"size": size, "count": count, "z": z}

    def start(_):
        return jnp.ones(3, jnp.complex64), jnp.int32(0), jax.random.key(0)

    params = {"turn": 0.3 + 0.8j, "table": PARAMS["w"], "squash": jnp.tanh, "unused": 7}
    frame = {"token": 0, "seen": True, "z": np.zeros(3, np.complex64)}
    inputs = {"token": [[0, 2, 1, 1, 0]] * 2, "seen": ~RESET, "z": INPUTS + 1j * INPUTS[::-1]}
    options = {"reset": RESET, "reset_to": ([1, 2, 3], 4, jax.random.key(1))}
    report = jaxrnn.check_gradients(
        jaxrnn.FunctionCell(step, start, params, frame), inputs, return_carries=True, **options
    )
    assert [(row.name, row.shape) for row in report.rows] == [
        ("layer.params['table']", (3, 3)),
        ("layer.params['turn']", ()),
        ("inputs['z']", (2, 5, 3)),
        ("initial_carry[0]", (2, 3)),
        ("reset_to[0]", (3,)),
    ]
    assert all(0 < row.against_differences < 1e-6 for row in report.rows)


def test_a_fault_in_a_learned_start_is_caught():
    assert wrong_rows(cell_of(start=faulty), INPUTS) == ["layer.params['h0']"]


@pytest.mark.slow
def test_a_fault_that_only_reset_to_or_the_carries_show_is_caught():
    def step(_, carry, x):
        return (faulty(carry[0]), faulty(x[1])), ()

    cell = jaxrnn.FunctionCell(step, lambda _: (0.0, 0.0), None, (0.0, 0.0))
    inputs = [1.0, 2.0], [3.0, 4.0]
    options = {"reset": [True, False], "reset_to": (1.0, 1.0), "drop_states": True}
    options["mask"] = [True, False]  # So the final carry is zeros.
    assert jaxrnn.check_gradients(cell, inputs, **options).ok
    assert wrong_rows(cell, inputs, return_carries=True, **options) == ["inputs[1]", "reset_to[0]"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"seq_lengths": [4, 1]}, {"initial_carry": INPUTS[0]}])
def test_a_cell_without_inputs(options):
    step, start = cell_of().step_fn, cell_of().carry_fn
    cell = jaxrnn.FunctionCell(lambda p, h, _: step(p, h, 1), start, PARAMS, None)
    report = jaxrnn.check_gradients(cell, length=4, implementation="kernel", **options)
    assert [row.name[-5:] for row in report.rows] == ["'h0']", "['w']", "carry"]


@pytest.mark.slow
def test_a_function_that_rounds_to_float32_is_measured_coarsely():
    assert jaxrnn.check_gradients(cell_of(jnp.float32), INPUTS).ok
    assert "layer.params['w']" in wrong_rows(cell_of(lambda a: faulty(jnp.float32(a))), INPUTS)


@pytest.mark.slow
def test_a_surrogate_gradient_passes_without_differences():
    report = jaxrnn.check_gradients(cell_of(faulty), INPUTS, differences=False)
    assert {line.split()[-2] for line in str(report).splitlines()[1:]} == {"-"}


def test_a_call_without_floats_is_refused():
    count = jaxrnn.FunctionCell(lambda _, n, x: (n + x, n), lambda _: 0, None, 0)
    assert_refused(lambda: jaxrnn.check_gradients(count, [1, 2]), ValueError, "no gradient")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flax_lstm", "sampler", "complex_dense", "branching"])
def test_functions_of_the_catalogue_pass(name):
    function = named(name)
    inputs = function.draw_inputs(np.random.default_rng(0), (2, 4))
    assert jaxrnn.check_gradients(function.cell(), inputs, seq_lengths=[4, 2]).ok
