"""A user can ask which engine a call gets, and why."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn
from jaxrnn import EngineChoice, GRUCell, scan, which_engines
from tests.cases import Case, assert_refused, uses_kernel

CASE = Case("gru", batch=(4,), flags=())
GRU, X = CASE.layer, CASE.inputs


def test_each_pass_of_each_cell_is_listed_however_often_we_ask():
    def branch(a):
        return jax.lax.cond(a[0] > 0, jnp.sin, jnp.cos, a)

    layer = jaxrnn.Stack([GRU, jaxrnn.ElmanCell(GRU.w_h, np.eye(57), activation_fn=branch)])
    train = jax.jit(jax.grad(lambda layer, inputs: scan(layer, inputs)[1].sum()))
    choices = which_engines(train, layer, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert sorted(choice[:3] for choice in choices) == [
        ("ElmanCell", "backward", "xla"),
        ("ElmanCell", "forward", "xla"),
        ("GRUCell", "backward", "kernel"),
        ("GRUCell", "forward", "kernel"),
    ]
    assert all(("`cond`" in c.reason) == (c.engine == "xla") for c in choices)
    assert which_engines(train, layer, X) == choices


@pytest.mark.parametrize("implementation", ["xla", "autodiff"])
def test_an_engine_that_was_asked_for(implementation):
    assert which_engines(scan, GRU, X, implementation=implementation) == [
        EngineChoice("GRUCell", "forward", implementation, "the call asks for this implementation")
    ]


def test_it_agrees_with_the_program():
    assert which_engines(scan, GRU, X) == [("GRUCell", "forward", "kernel", "")]
    assert uses_kernel(scan, GRU, X)
    with jax.enable_x64():
        (choice,) = which_engines(scan, GRU, np.float64(X))
        assert not uses_kernel(scan, GRU, np.float64(X))
    assert choice.engine == "xla"
    assert "not float64" in choice.reason


@pytest.mark.parametrize(
    ("axis_type", "engine", "words"),
    [(AxisType.Auto, "xla", "Auto mesh axes"), (AxisType.Explicit, "kernel", "")],
)
def test_it_sees_the_sharding(axis_type, engine, words):
    sharding = NamedSharding(jax.make_mesh((4,), ("data",), (axis_type,)), P("data"))
    (choice,) = which_engines(scan, GRU, jax.device_put(X, sharding))
    assert choice.engine == engine
    assert words in choice.reason


def test_a_choice_made_while_tracing_and_a_name_beyond_ascii():
    cell = functools.partial(type("Zelleß", (GRUCell,), {}), GRU.w_x, GRU.w_h)
    watched = cell(activation_fn=lambda a: jax.debug.callback(id, a) or a)
    assert which_engines(scan, watched, X) == [
        ("Zelleß", "forward", "autodiff", "the step has a side effect, such as a callback")
    ]


def test_a_reason_that_names_a_line_typed_at_the_prompt():
    step_fn = eval(compile("lambda _, h, x: (jax.lax.sort(h), x)", "<stdin>", "eval"))
    cell = jaxrnn.FunctionCell(step_fn, lambda _: X[0, 0], None, X[0, 0])
    (choice,) = which_engines(scan, cell, X)
    assert choice.reason == "the step uses `sort` at <stdin>:1, which the kernel lacks"


def test_a_layer_in_place_of_the_function():
    assert_refused(lambda: which_engines(GRU, X), TypeError, r"which_engines\(jaxrnn.scan, layer")


@pytest.mark.parametrize(
    ("rows", "hidden", "engines"),
    [
        (1, 200, ["xla", "xla"]),
        (1, 400, ["kernel", "xla"]),
        (2, 200, ["kernel", "kernel"]),
        (31, 400, ["kernel", "xla"]),
        (32, 400, ["kernel", "kernel"]),
    ],
)
def test_auto_leaves_a_single_step_of_few_rows_to_the_scan(rows, hidden, engines):
    train = jax.value_and_grad(
        lambda cell, **options: jaxrnn.step(cell, None, np.ones((rows, 4)), **options)[1].sum()
    )
    cell = jaxrnn.GRUCell.init(jax.random.key(0), 4, hidden)
    forward, backward = sorted(which_engines(train, cell), reverse=True)
    assert [forward.engine, backward.engine] == engines
    assert (f"fewer than {32 if hidden == 400 else 2} frames" in backward.reason) == (
        backward.engine == "xla"
    )
    assert {c.engine for c in which_engines(train, cell, implementation="kernel")} == {"kernel"}


@pytest.mark.parametrize(
    ("rows", "state", "engine"), [(32, (), "xla"), (31, (), "kernel"), (32, (2,), "kernel")]
)
def test_auto_leaves_many_rows_of_single_numbers_to_the_scan(rows, state, engine):
    def loss(weights):
        cell = jaxrnn.FunctionCell(
            lambda w, h, x: (w[0] * h + w[1] * x,) * 2, lambda _: np.zeros(state), weights, 0.0
        )
        return (jaxrnn.scan(cell, np.ones((rows, 5)))[1] ** 2).sum()

    choices = which_engines(jax.value_and_grad(loss), np.array([0.5, 2]))
    assert [choice.engine for choice in choices] == [engine] * 2
    assert all(("single number" in c.reason) == (engine == "xla") for c in choices)


def test_auto_leaves_one_small_step_to_the_scan():
    (choice,) = which_engines(jaxrnn.step, GRU, None, X[0, 0])
    assert choice.engine == "xla"
    assert "a single step this small" in choice.reason
    for inputs in X[:1, :2], np.repeat(X[:1, :1], 100, 0):  # Two steps, or many rows.
        assert which_engines(scan, GRU, inputs)[0].engine == "kernel"


def test_functions_with_the_same_graph_each_get_their_own_line():
    for file in "first.py", "second.py":
        in_order = eval(compile("lambda a: jnp.sort(a)", file, "eval"))
        cell = jaxrnn.ElmanCell(GRU.w_x, np.eye(57), activation_fn=in_order)
        (choice,) = which_engines(scan, cell, X)
        assert f"`sort` at {file}:1, " in choice.reason
