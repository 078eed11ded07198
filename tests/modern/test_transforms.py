"""The modern cells, in a `Residual` and a merge, under transforms and in the Flax modules."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from tests.cases import assert_close, normal
from tests.modern.test_making import cell_of
from tests.modern.test_values import NAMES

pytestmark = pytest.mark.slow

LENGTHS = np.int32([5, 2, 0, 4])


def inputs_for(layer):
    return normal(np.random.default_rng(1), 4, 5, layer.in_features)


@pytest.mark.parametrize("name", NAMES)
def test_steps_modules_and_float64_agree_with_the_scan(name):
    cell = cell_of(name)
    inputs = inputs_for(cell)
    carry, outputs = jaxrnn.scan(cell, inputs)

    start = jaxrnn.initialize_carry(cell, inputs[:, 0])
    final, frames = jax.lax.scan(lambda c, x: jaxrnn.step(cell, c, x), start, inputs.swapaxes(0, 1))
    assert_close((final, frames.swapaxes(0, 1)), (carry, outputs))
    assert_close(jaxrnn.nnx.Recurrent(cell)(inputs), outputs)
    module = jaxrnn.linen.Recurrent(cell)
    assert_close(module.init_with_output(jax.random.key(0), inputs)[0], outputs)
    with jax.enable_x64():
        wide = jaxrnn.scan(cell, np.float64(inputs))
    assert {part.dtype for part in jax.tree.leaves(wide)} == {np.dtype(np.float64)}
    assert_close(wide, (carry, outputs))


@pytest.mark.parametrize("name", ["LRUCell", "RGLRUCell"])
def test_a_residual_block_is_sharded_and_exported(name):
    layer = jaxrnn.Residual(jaxrnn.Bidirectional(cell_of(name), cell_of(name), "mean"))
    inputs = inputs_for(layer)

    @jax.jit
    @jax.value_and_grad
    def train(layer, inputs, lengths):
        return (jaxrnn.scan(layer, inputs, seq_lengths=lengths)[1] ** 2).sum()

    with jax.numpy_dtype_promotion("strict"):
        expected = train(layer, inputs, LENGTHS)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (AxisType.Explicit,))):
        sharded = jax.device_put((inputs, LENGTHS), PartitionSpec("rows"))
        assert_close(train(layer, *sharded), expected)
        assert_close(train(layer, sharded[0], LENGTHS), expected)
    exported = jax.export.export(train)(layer, inputs, LENGTHS).serialize()
    assert_close(jax.export.deserialize(exported).call(layer, inputs, LENGTHS), expected)
