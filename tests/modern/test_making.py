"""How the modern cells are drawn, refused and stored."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import LayerNormGRUCell, LRUCell, MinGRUCell, RGLRUCell, SLSTMCell
from tests.cases import assert_refused, assert_same_bits
from tests.modern.test_values import NAMES, random_cell, weights_of

KEY = jax.random.key(0)


def cell_of(name, **options):
    return random_cell(name, np.random.default_rng(0), **options)


def changed(name, **weights):
    return lambda: dataclasses.replace(cell_of(name), **weights)


@pytest.mark.slow
def test_the_lru_starts_on_its_ring_and_keeps_the_scale_of_its_inputs():
    cell = LRUCell.init(KEY, 20, 2000, r_min=0.6, r_max=0.9, max_phase=0.5)
    squared = np.exp(-2 * np.exp(np.float64(cell.nu_log)))
    np.testing.assert_allclose(np.quantile(squared, [0, 0.5, 1]), [0.36, 0.585, 0.81], atol=0.015)
    angles = np.exp(cell.theta_log)
    np.testing.assert_allclose(np.quantile(angles, [0, 0.5, 1]), [0, 0.25, 0.5], atol=0.015)
    np.testing.assert_allclose(np.exp(2 * cell.gamma_log), 1 - squared, 1e-5)
    np.testing.assert_allclose([np.var(cell.w_x), np.var(cell.w_out)], [1 / 40, 1 / 2000], 0.03)
    for radius in 0, 1:
        edge = LRUCell.init(KEY, 20, 2000, r_min=radius, r_max=radius)
        assert all(np.isfinite(weight).all() for weight in jax.tree.leaves(edge))


@pytest.mark.slow
def test_the_other_cells_start_as_in_their_papers():
    cell = RGLRUCell.init(KEY, 600, 600, num_heads=20)
    a = np.exp(-8 * np.logaddexp(0, cell.a_param))
    np.testing.assert_allclose(np.quantile(a, [0, 0.5, 1]), [0.9, 0.9495, 0.999], atol=0.006)
    np.testing.assert_allclose(np.var(cell.w_x), 1 / 30, 0.03)

    cell = SLSTMCell.init(KEY, 500, 8, num_heads=2)
    np.testing.assert_allclose(cell.b_x, [0] * 8 + [3, 4, 5, 6] * 2 + [0] * 16, 1e-6)
    np.testing.assert_allclose(np.var(cell.w_x), 2 / 5 / 500, 0.04)
    assert not cell.w_h.any()

    np.testing.assert_allclose(np.abs(MinGRUCell.init(KEY, 100, 50).w_x).max(), 0.1, 0.01)
    cell = LayerNormGRUCell.init(KEY, 40, 60)
    np.testing.assert_allclose([np.var(cell.w_x), np.var(cell.w_h)], 0.01, 0.04)
    assert_same_bits((cell.gain, cell.b_norm), (jnp.ones(180), jnp.zeros(180)))


def test_init_takes_initialisers_weights_and_a_dtype():
    twos, threes = map(jax.nn.initializers.constant, (2, 3))
    options = {"kernel_init": twos, "recurrent_kernel_init": threes, "gain_c": [5], "epsilon": 0.5}
    cell = jaxrnn.LayerNormLSTMCell.init(
        KEY, np.int8(2), 1, use_bias=False, param_dtype=jnp.float16, **options
    )
    firsts = {name: float(np.ravel(weight)[0]) for name, weight in weights_of(cell).items()}
    assert firsts == {"w_x": 2, "w_h": 3, "gain_x": 1, "gain_h": 1, "gain_c": 5}
    assert (cell.epsilon, cell.gain_c.dtype) == (0.5, jnp.float16)


@pytest.mark.parametrize("name", NAMES)
def test_a_cell_survives_a_pickle_and_serialisation(name):
    cell = cell_of(name, zoneout=0.1)
    loaded = pickle.loads(pickle.dumps(cell))
    assert jax.tree.structure(loaded) == jax.tree.structure(cell)
    assert_same_bits(loaded, cell)
    both = cell, cell.carry_features
    exported = jax.export.export(jax.jit(lambda both: both))(both)
    assert jax.export.deserialize(exported.serialize()).out_tree == jax.tree.structure(both)


@pytest.mark.parametrize("name", NAMES)
def test_each_weight_of_a_wrong_shape_is_named(name):
    cell = cell_of(name)
    for key, weight in weights_of(cell).items():
        with pytest.raises(ValueError, match=f"`{key}` must"):
            dataclasses.replace(cell, **{key: weight[None]})
        if weight.ndim == 1:
            with pytest.raises(ValueError, match=f"`{key}` must have shape"):
                dataclasses.replace(cell, **{key: weight[1:]})


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: SLSTMCell.init(KEY, 3, 10, num_heads=4), ValueError, "4 heads do not divide 10"),
        (lambda: RGLRUCell.init(KEY, 9, 9, num_heads=2), ValueError, "2 heads do not divide 9"),
        (
            lambda: RGLRUCell.init(KEY, 4, 4, num_heads=0),
            ValueError,
            "`num_heads` must be at",
        ),
        (lambda: RGLRUCell.init(KEY, 3, 4), ValueError, "`in_features` must equal.*got 3 and 4"),
        (changed("SLSTMCell", w_h=np.ones((2, 10, 40))), ValueError, "2 heads.*not divide the 21"),
        (changed("SLSTMCell", w_h=np.ones((21, 84))), ValueError, r"one head, pass `w_h\[None\]`"),
        (changed("LayerNormGRUCell", w_h=np.ones((63, 21))), ValueError, r"pass `w_h\.T`"),
        (changed("LayerNormGRUCell", gain=None), TypeError, "needs `gain`"),
        (changed("LayerNormLSTMCell", epsilon=0), ValueError, "`epsilon` must be positive"),
        (changed("LRUCell", w_x=np.ones((42, 5))), ValueError, r"pass `w_x\.T`"),
        (changed("LRUCell", w_out=np.ones((5, 42))), ValueError, r"pass `w_out\.T`"),
        (lambda: LRUCell.init(KEY, 3, 4, r_min=0.9, r_max=0.5), ValueError, "`r_min` <= `r_max`"),
        (lambda: LRUCell.init(KEY, 3, 4, max_phase=0), ValueError, "`max_phase` must be positive"),
        (lambda: MinGRUCell(np.ones((3, 5))), ValueError, r"\(features, 2\*hidden\)"),
        (lambda: MinGRUCell(3, 5), ValueError, r"`MinGRUCell\.init\(key"),
        (lambda: MinGRUCell.init(KEY, 3, 4, num_heads=2), TypeError, "no option `num_heads`"),
        (lambda: MinGRUCell.init(KEY, 3, 4, recurrent_dropout=0.1), TypeError, "no option `rec"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    assert_refused(mistake, error, words)
