"""`length`, `reset_to`, `return_carries` and `step`, for functions, built-in cells and layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from benchmarks.step_functions import FEATURES
from tests.cases import IMPLEMENTATIONS
from tests.functions.problems import Problem, assert_matches, built_in, layer_of, named
from tests.matrices import matrix


def form_of(name):
    square = functools.partial(named, hidden=FEATURES)
    match name:
        case "function":
            return named("learned_start")
        case "built-in layers":
            both_ways = "bidirectional", built_in("lstm"), built_in("gru")
            return "stack", both_ways, ("reversed", built_in("elman", 2 * FEATURES))
        case "mixed stack":
            return "stack", square("gru_d"), square("dense"), built_in("gru")
        case "mixed directions":
            both_ways = "bidirectional", built_in("elman"), square("normed_gru")
            return "stack", ("reversed", square("liquid")), both_ways
    return built_in(name)


ONE_WAY = ["function", "gru", "lstm", "elman", "mixed stack"]
SETTINGS = {
    "default start": {"initial_carry": False},
    "default start, dropped": {"drop_states": True},
    "one row": {"reset_to": "one row", "initial_carry": False},
    "per row, dropped": {"reset_to": "per row", "drop_states": True, "batch": (2, 3)},
    "one row, dropped, reversed": {"reset_to": "one row", "drop_states": True, "reverse": True},
    "per row, reversed": {"reset_to": "per row", "reverse": True, "flags": ("reset",)},
    "never reset": {"reset_to": "per row", "flags": ("mask",), "drop_states": True},
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "setting", "implementation"),
    matrix(
        [*ONE_WAY, "built-in layers", "mixed directions"],
        SETTINGS,
        IMPLEMENTATIONS,
        quick=[
            ("function", "default start, dropped", "kernel"),
            ("lstm", "per row, dropped", "kernel"),
            ("gru", "one row, dropped, reversed", "xla"),
            ("mixed directions", "one row", "kernel"),
        ],
    ),
)
def test_resets_and_carries(name, setting, implementation):
    problem = Problem(form_of(name), return_carries=True, **SETTINGS[setting])
    problem.check(implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "every", "implementation"),
    matrix(
        ["function", "built-in layers"],
        [1, 3, 20],
        IMPLEMENTATIONS,
        quick=[("function", 3, "kernel")],
    ),
)
def test_checkpoints_in_time_major(name, every, implementation):
    problem = Problem(form_of(name), reset_to="per row", reverse=True, return_carries=True)
    problem.check(implementation=implementation, checkpoint_every=every, time_major=True)


@pytest.mark.parametrize(
    ("name", "reset_to"),
    matrix([*ONE_WAY, "rollout"], [None, "one row", "per row"], quick=[("function", "per row")]),
)
def test_step_in_a_loop(name, reset_to):
    form = named(name) if name == "rollout" else form_of(name)
    problem = Problem(form, flags=("mask", "reset"), reset_to=reset_to, drop_states=True)

    def loop(operands, given):
        def step(carry, frame):
            x, flags = frame
            options = {"reset_to": operands.reset_to, "drop_states": True, **flags}
            return jaxrnn.step(layer_of(form, operands.params), carry, x, **options)

        def swap(tree):
            return jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), tree)

        carry, outputs = jax.lax.scan(step, operands.initial_carry, swap((operands.inputs, given)))
        return carry, swap(outputs)

    problem.check(loop)


def test_length_alone_runs_one_row_from_the_start():
    def fibonacci(_, pair, x):
        assert x is None
        return (pair[1], pair[0] + pair[1]), pair[0]

    cell = jaxrnn.FunctionCell(fibonacci, lambda _: (jnp.int32(0), jnp.int32(1)), (), None)
    expected = (np.int32(8), np.int32(13)), np.int32([0, 1, 1, 2, 3, 5])
    assert_matches(jaxrnn.scan(cell, None, length=6), expected)


@pytest.mark.parametrize("implementation", matrix(IMPLEMENTATIONS))
def test_length_for_a_stack(implementation):
    form = "stack", named("rollout"), ("bidirectional", built_in("gru", 3), built_in("lstm", 3))
    problem = Problem(form, batch=(2, 3), reset_to="one row", return_carries=True)
    problem.check(implementation=implementation)


def test_the_default_carry_is_the_functions_start():
    function = named("learned_start")
    frame = function.draw_inputs(np.random.default_rng(0), (2, 3))
    expected = np.tile(function.params["h0"], (2, 3, 1)), np.zeros((2, 3), np.int32)
    assert_matches(jaxrnn.initialize_carry(function.cell(), frame), expected)


@pytest.mark.parametrize("axes", matrix([(3, 0), (0, 4)], quick=[((3, 0),)]), ids=str)
def test_no_steps_and_no_rows(axes):
    function = named("learned_start")
    inputs = function.draw_inputs(np.random.default_rng(0), axes)
    states, counts = np.zeros((*axes, 20), np.float32), np.zeros(axes, np.int32)
    expected = (
        (np.tile(function.params["h0"], (axes[0], 1)), np.zeros(axes[0], np.int32)),
        {"state": states, "guess": np.zeros(axes, np.float32)},
        (states, counts),
    )
    assert_matches(jaxrnn.scan(function.cell(), inputs, return_carries=True), expected)


@pytest.mark.parametrize("implementation", matrix(["auto", "xla", "autodiff"], quick=["auto"]))
def test_a_function_keeps_its_dtypes_and_may_carry_a_key(implementation):
    def step(scale, carry, x):
        key, total = carry
        key, drawn = jax.random.split(key)
        return (key, total + scale * x), (jax.random.bits(drawn, dtype=np.uint8), total > 2)

    def start(_):
        return jax.random.key(7), jnp.zeros((), jnp.bfloat16)

    scale, inputs = jnp.bfloat16(2), np.int8([1, 99, 2, 3])
    cell, mask = jaxrnn.FunctionCell(step, start, scale, inputs[0]), inputs != 99
    (key, total), outputs = jaxrnn.scan(cell, inputs, mask=mask, implementation=implementation)

    carry, bits = start(scale), np.zeros(4, np.uint8)
    for t in np.flatnonzero(mask):
        carry, (bits[t], _) = jax.jit(step)(scale, carry, inputs[t])
    assert_matches(outputs, (bits, np.array([False, False, False, True])))
    assert_matches(jax.random.key_data(key), jax.random.key_data(carry[0]))
    assert (total.dtype, float(total)) == (jnp.bfloat16, 12)


@pytest.mark.parametrize("mode", matrix(["clip", "fill"], quick=["fill"]))
def test_a_lookup_out_of_range_acts_as_in_jax(mode):
    def step(table, h, offset):
        row = jnp.argmax(h) + offset
        h = 0.5 * h + table.at[row].get(mode=mode, fill_value=0.25 if mode == "fill" else None)
        return h, h

    table = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    cell = jaxrnn.FunctionCell(step, lambda _: jnp.zeros(3), table, np.int32(0))
    offsets = np.int32([0, 2, 5, -3, -9, 2**30, -(2**30), 1])

    def with_gradient(scan, layer):
        outputs, pull_back = jax.vjp(lambda layer: scan(layer, offsets)[1], layer)
        return outputs, jax.tree.leaves(pull_back(jnp.cos(outputs)))

    def plain(table, offsets):
        return jax.lax.scan(functools.partial(step, table), jnp.zeros(3), offsets)

    on_kernel = functools.partial(jaxrnn.scan, implementation="kernel")
    run = jax.jit(with_gradient, static_argnums=0)
    assert_matches(run(on_kernel, cell), run(plain, table))
