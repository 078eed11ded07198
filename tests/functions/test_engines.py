"""Which functions get the kernel, and what the others are told."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrnn
from benchmarks.step_functions import FUNCTIONS
from tests.functions.problems import Problem, named
from tests.matrices import matrix


@pytest.mark.slow
@pytest.mark.parametrize("name", matrix(FUNCTIONS, quick=["liquid"]))
def test_both_passes_get_the_expected_engine_by_default(name):
    problem = Problem(named(name), reset_to="per row", return_carries=True)
    arguments = problem.operands, problem.given, problem.cotangents
    choices = jaxrnn.which_engines(problem.both_passes(), *arguments)
    if name == "dense":  # Without a carry, there need be no loop.
        assert not any(choice.reason for choice in choices)
    elif problem.form.on_kernel:
        assert {choice[1:3] for choice in choices} == {
            ("forward", "kernel"),
            ("backward", "kernel"),
        }
    else:
        assert choices
        assert all(c.engine != "kernel" and "misses.py" in c.reason for c in choices)


# Each has its one operation beyond the kernel on the line after its `def`.


def solved(w, h):
    return jnp.linalg.solve(w, h)


def convolved(w, h):
    return jnp.convolve(h, w[0, :3], "same")


def branched(w, h):
    return lax.cond(h[0] > 0, lambda: h @ w, lambda: h)


def iterated(w, h):
    return lax.while_loop(lambda h: h.max() > 1, lambda h: h @ w, h)


def in_order(w, h):
    return jnp.sort(h)


OPERATIONS = {solved: "solve", convolved: "conv_", branched: "cond", iterated: "while"}
OPERATIONS[in_order] = "sort"
W, X = np.eye(5, dtype=np.float32) / 2, np.ones((2, 4, 5), np.float32)


def cell_of(step):
    return jaxrnn.FunctionCell(step, lambda _: jnp.zeros(5), W, X[0, 0])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_miss_names_the_operation_and_the_users_line(operation):
    cell = cell_of(lambda w, h, x: (jnp.tanh(operation(w, h) + x), h))
    line = operation.__code__.co_firstlineno + 1
    words = rf"(?=.*{OPERATIONS[operation]}).*test_engines\.py\D+{line}\b"
    (choice,) = jaxrnn.which_engines(jaxrnn.scan, cell, X)
    assert choice.engine != "kernel"
    assert re.search(words, choice.reason), choice.reason
    with pytest.raises(NotImplementedError, match=words):
        jaxrnn.scan(cell, X, implementation="kernel")


@pytest.mark.parametrize("operation", matrix(OPERATIONS, quick=[solved]))
def test_off_the_cycle_the_same_operation_costs_no_kernel(operation):
    def step(w, h, x):
        h = jnp.tanh(h @ w + operation(w, x) + operation(w, w[1]))
        return h, operation(w, h)

    carry, outputs = jaxrnn.scan(cell_of(step), X, implementation="kernel")
    expected = jax.jit(lambda w: lax.scan(lambda *args: step(w, *args), jnp.zeros(5), X[0]))(W)
    for got, one_row in zip((carry, outputs), expected, strict=True):
        np.testing.assert_allclose(got, np.stack([one_row] * 2), atol=1e-5)


def test_a_stack_that_samples_is_one_call_of_the_kernel():
    function = named("sampler")
    keys = function.draw_inputs(np.random.default_rng(0), (9,))
    program = jax.jit(jaxrnn.scan).lower(function.cell(), keys).as_text()
    assert program.count("custom_call @jaxrnn_") == 1


def test_a_miss_inside_a_nested_step_names_the_inner_line():
    def ranked(_, h, x):
        return jnp.sort(h + x), h

    inner = jaxrnn.FunctionCell(ranked, lambda _: jnp.zeros(3), None, np.zeros(3))
    outer = jaxrnn.FunctionCell(jaxrnn.step, jaxrnn.initialize_carry, inner, np.zeros(3))
    (choice,) = jaxrnn.which_engines(jaxrnn.scan, outer, np.ones((2, 5, 3)))
    assert f"test_engines.py:{ranked.__code__.co_firstlineno + 1}," in choice.reason


@pytest.mark.parametrize("implementation", ["kernel", "xla"])
def test_the_gradient_of_weights_that_are_indexed_one_by_one(implementation):
    rng = np.random.default_rng(0)
    weights, inputs, cotangent = rng.uniform(0.2, 0.9, 4), *rng.standard_normal((2, 3, 7))

    def step(w, h, x):
        return w[0] * h + w[2] * x / (1 + w[0] * x * x), h * w[3]

    def loss(weights):
        cell = jaxrnn.FunctionCell(step, lambda _: 0.5, weights, 0.0)
        return (jaxrnn.scan(cell, inputs, implementation=implementation)[1] * cotangent).sum()

    def by_hand(weights):
        h, total = 0.5, 0
        for x, d in zip(inputs.T, cotangent.T, strict=True):
            h, y = step(weights, h, x)
            total += (y * d).sum()
        return total

    expected = [by_hand(weights + 1e-20j * one).imag / 1e-20 for one in np.eye(4)]
    np.testing.assert_allclose(jax.grad(loss)(weights), expected, 1e-5, 1e-6)
