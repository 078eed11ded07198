"""The gradients of weights are sums over the batch, which may hold very many frames."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from examples.verify_gradients import operators
from tests.cases import assert_close
from tests.ops.test_every_operator import BATCH, WITH_WEIGHTS, training


def problem(name, copies):
    """The operator, a batch of many copies of a few rows, and its weights' gradients in float64."""
    operator = operators(BATCH, features=1, hidden=2)[name]
    operands = operator.draw(np.random.default_rng(0))
    is_rows = {key: key in ("x", "src", "h_prev", "c_prev", "context") for key in operands}
    with jax.enable_x64():
        few, _ = jax.jit(training(operator[1]))(jax.tree.map(np.float64, operands))
    expected = {key: copies * np.asarray(few[key]) for key in operands if not is_rows[key]}
    many = {key: a.repeat(copies, 0) if is_rows[key] else a for key, a in operands.items()}
    return operator.function, many, expected


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_a_million_rows(name):
    function, operands, expected = problem(name, 333_337)
    got, _ = jax.jit(training(function))(operands)
    assert_close({key: got[key] for key in expected}, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_batch_is_not_gathered(axis_type):
    function, operands, expected = problem("ops.lstm_cell", 1000)
    specs = {key: P() if key in expected else P("data") for key in operands}
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        operands = jax.device_put(operands, specs)
        step = jax.jit(training(function)).lower(operands).compile()
        got, _ = step(operands)
    assert_close({key: got[key] for key in expected}, expected)
    assert "all-gather" not in step.as_text() and "collective-permute" not in step.as_text()
