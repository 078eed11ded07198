"""What all five operators have in common."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from examples.verify_gradients import operators
from jaxrnn import ops
from tests.cases import assert_close, assert_same_bits

BATCH = 3
OPERATORS = operators(BATCH, features=5, hidden=7)
each_operator = pytest.mark.parametrize("name", OPERATORS)
WITH_WEIGHTS = ["ops.gru_block_cell", "ops.singa_gru_step", "ops.lstm_cell"]


def draw(name, seed=0):
    return OPERATORS[name].draw(np.random.default_rng(seed))


def training(function):
    """Gradients and results. Every result gets a cotangent, TensorFlow's `r`, `u` and `c` too."""

    def loss(operands):
        results = jax.tree.leaves(function(**operands))
        return sum(jnp.sin(3 * result).sum() for result in results), results

    return jax.grad(loss, has_aux=True)


def by_rows(operands, rows, others):
    return {name: rows if len(array) == BATCH else others for name, array in operands.items()}


@pytest.mark.sample(1)
@each_operator
def test_float64_matches_autodiff_of_the_equations(name):
    with jax.enable_x64():
        operands = jax.tree.map(np.float64, draw(name))
        got, expected = (jax.jit(training(f))(operands) for f in OPERATORS[name][:2])
    assert_close(got, expected, 1e-13)


@each_operator
def test_it_is_one_compiled_function_with_a_custom_vjp(name):
    jaxpr = jax.make_jaxpr(OPERATORS[name].function)(**draw(name))
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["jit"]
    assert "custom_vjp_call" in str(jaxpr)


@pytest.mark.sample(1)
@each_operator
def test_vmap_over_everything(name):
    members = [draw(name, seed) for seed in range(2)]
    function, equations = (training(f) for f in OPERATORS[name][:2])
    got = jax.jit(jax.vmap(function))(jax.tree.map(lambda *a: np.stack(a), *members))
    assert_close(got, jax.tree.map(lambda *a: np.stack(a), *map(jax.jit(equations), members)))


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_vmap_over_rows(name):
    operands, (function, equations, _) = draw(name), OPERATORS[name]
    mapped = jax.vmap(lambda operands: function(**operands), [by_rows(operands, 0, None)])
    got = jax.jit(training(lambda **operands: mapped(operands)))(operands)
    assert_close(got, jax.jit(training(equations))(operands))


def test_vmap_over_lengths_and_timesteps():
    operands, lengths, steps = draw("ops.gru_unit"), np.array([2, 0, 5]), np.array([1, 0, 5])
    rows = jax.vmap(ops.gru_unit)(*operands.values(), lengths, steps)
    assert_close(rows, ops.gru_unit(**operands, seq_lengths=lengths - steps))


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", WITH_WEIGHTS)
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_a_sharded_batch(name, manual):
    operands, (function, equations, _) = draw(name), OPERATORS[name]
    expected, specs = jax.jit(training(equations))(operands), by_rows(operands, P("data"), P())

    def run(operands):
        return function(**operands)

    with jax.set_mesh(jax.make_mesh((BATCH,), ("data",), (AxisType.Explicit,))):
        run = jax.shard_map(run, in_specs=(specs,), out_specs=P("data")) if manual else run
        got = jax.jit(training(lambda **operands: run(operands)))(jax.device_put(operands, specs))
    assert_close(got, expected)


@each_operator
def test_lists_and_float64_give_the_same_result(name):
    function, operands = OPERATORS[name].function, draw(name)
    for convert in np.ndarray.tolist, np.float64:
        given = {key: convert(array) for key, array in operands.items()}
        assert_same_bits(function(**given), function(**operands))


@pytest.mark.parametrize("name", ["ops.gru_unit", *WITH_WEIGHTS])
def test_bfloat16_is_computed_in_float32_and_rounded_once(name):
    function = OPERATORS[name].function
    narrow = jax.tree.map(lambda array: jnp.asarray(array, jnp.bfloat16), draw(name))
    wide = function(**jax.tree.map(jnp.float32, narrow))
    assert_same_bits(function(**narrow), jax.tree.map(jnp.bfloat16, wide))


@pytest.mark.parametrize("name", ["ops.gru_unit", *WITH_WEIGHTS])
def test_every_axis_of_every_operand_is_checked(name):
    function, operands = OPERATORS[name].function, draw(name)
    for key, array in operands.items():
        wrong = [np.delete(array, 0, axis) for axis in range(array.ndim)] + [np.stack([array] * 2)]
        for bad in [*wrong, array.sum()]:
            with pytest.raises(ValueError, match=r"`\w+` must (have shape|be \[)"):
                function(**operands | {key: bad})


def test_the_gradient_operator_checks_its_further_operands():
    operands = draw("ops.gru_block_cell")
    further = dict.fromkeys(["r", "u", "c", "d_h"], operands["h_prev"])
    for key, array in further.items():
        with pytest.raises(ValueError, match=f"`{key}` must have shape"):
            ops.gru_block_cell_grad(**operands, **further | {key: array[:, :1]})


def call(name, **changes):
    return functools.partial(getattr(ops, name), **draw(f"ops.{name}") | changes)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (call("gru_unit", seq_lengths=[1]), ValueError, r"`seq_lengths` .* \(3,\), got \(1,\)"),
        (call("gru_unit", seq_lengths=[1.0] * 3), TypeError, "`seq_lengths` must be integers"),
        (call("gru_unit", timestep=[1, 2]), ValueError, "`timestep` must be one integer"),
        (call("gru_unit", timestep=0.5), TypeError, "`timestep` must be integers"),
        (call("singa_gru_step", b_r=None), ValueError, "all three biases or none; `b_r`"),
        (call("singa_gru_step", w_c_hx=np.ones((5, 7))), ValueError, "pass `w_c_hx.T`"),
        (call("lstm_cell", bias_ih=None), ValueError, "`bias_hh` needs `bias_ih`"),
        (call("lstm_cell", dropout=0.5), ValueError, "needs a `key`"),
        (call("lstm_cell", dropout=1), ValueError, r"`dropout` .* \[0, 1\)"),
        (call("lstm_cell", dropout=0.5, key=3), TypeError, "`key` must be a JAX random key"),
        (call("lstm_cell", gate_fn="sigmoid"), TypeError, "`gate_fn` must be a function"),
        (call("lstm_cell", h_prev=None), ValueError, "`h_prev` must be .* numbers, got None"),
    ],
)
def test_a_mistake_is_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
