import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxrnn
import jaxrnn.nnx
from tests.cases import Case, assert_close

SHAPES = {"peephole": (3, 4), "w_proj": (4, 2)}
CELL = Case("lstm", hidden=4, cell_options={"extra_shapes": SHAPES}).layer
ONES = jax.nn.initializers.ones


def decayed(params, transformation):
    zeros = jax.tree.map(jnp.zeros_like, params)
    return transformation.update(zeros, transformation.init(params), params)[0]


def rates(weight_rate, bias_rate, cell=CELL):
    names = ["w_x", "w_h", "b_x", "b_h", "peephole", "w_proj"]
    return [(bias_rate if n[0] == "b" else weight_rate) * getattr(cell, n) for n in names]


def test_the_penalty_is_on_weights_only():
    penalty, gradient = jax.value_and_grad(jaxrnn.l2_penalty)(CELL, 0.3)
    assert_close(penalty, 0.15 * sum(np.sum(np.square(weight)) for weight in rates(1, 0)))
    assert_close(gradient, rates(0.3, 0))


def test_weights_and_biases_decay_at_their_own_rates():
    assert_close(decayed(CELL, jaxrnn.add_decay(0.1, 0.02)), rates(0.1, 0.02))
    assert_close(decayed(CELL, jaxrnn.add_decay(0.1)), rates(0.1, 0))


def test_the_biases_of_an_ensemble_are_still_biases():
    ensemble = jax.tree.map(lambda weight: jnp.stack([weight, -weight]), CELL)
    assert_close(decayed(ensemble, jaxrnn.add_decay(0.1, 0.02)), rates(0.1, 0.02, ensemble))


def test_rates_may_be_scheduled():
    scheduled = optax.inject_hyperparams(jaxrnn.add_decay)(optax.constant_schedule(0.1), 0.02)
    assert_close(jax.jit(lambda cell: decayed(cell, scheduled))(CELL), rates(0.1, 0.02))


def test_an_nnx_optimizer_decays_a_module():
    options = {"num_layers": 2, "dropout": 0.1, "bias_init": ONES}
    module = jaxrnn.nnx.GRU(3, 4, rngs=nnx.Rngs(0), **options)
    before = module.layer.layers
    squares = sum(np.sum(np.square(w)) for cell in before for w in (cell.w_x, cell.w_h))
    assert_close(jaxrnn.l2_penalty(module), squares / 2)

    transformation = optax.chain(jaxrnn.add_decay(0.2, 0.5), optax.sgd(1.0))
    optimizer = nnx.Optimizer(module, transformation, wrt=nnx.Param)
    optimizer.update(module, nnx.grad(lambda module: jaxrnn.l2_penalty(module, 0.1))(module))
    assert_close(module.layer, [[0.7 * c.w_x, 0.7 * c.w_h, c.b_x / 2, c.b_h / 2] for c in before])


def test_other_kinds_of_parameters():
    dense = linen.Dense(2, kernel_init=ONES, bias_init=ONES).init(jax.random.key(0), np.ones(2))
    weights = jaxrnn.ops.LSTMCellWeights(*np.ones((4, 2, 2)))  # A stack of biases, by their names.
    params = dense, weights, (np.ones((2, 2)), np.ones(2))
    got = [float(leaf.mean()) for leaf in jax.tree.leaves(decayed(params, jaxrnn.add_decay(2, 1)))]
    assert got == [1, 2, 2, 2, 1, 1, 2, 1]


def test_a_mistake_is_named():
    with pytest.raises(ValueError, match="`bias_decay` must not be negative"):
        jaxrnn.add_decay(0.1, -0.1)
    with pytest.raises(ValueError, match="needs the parameters"):
        jaxrnn.add_decay(0.1).update(CELL, optax.EmptyState())
    with pytest.raises(ValueError, match="holds a matrix of weights"):
        jaxrnn.l2_penalty(0.1)
