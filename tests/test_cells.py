"""Cells as data: how they are made, and how they behave as pytrees."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrnn
from tests.cases import Case, assert_close, assert_same_bits

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("kind", "options", "shapes"),
    [
        (jaxrnn.LSTMCell, {}, {"w_x": (3, 20), "w_h": (5, 20), "b_x": (20,)}),
        (jaxrnn.GRUCell, {}, {"w_x": (3, 15), "w_h": (5, 15), "b_x": (15,), "b_h": (15,)}),
        (jaxrnn.GRUCell, {"reset_after": False}, {"w_x": (3, 15), "w_h": (5, 15), "b_x": (15,)}),
        (jaxrnn.GRUCell, {"use_bias": False}, {"w_x": (3, 15), "w_h": (5, 15)}),
        (
            jaxrnn.LSTMCell,
            {"peephole": True, "proj_features": 2},
            {"w_x": (3, 20), "w_h": (2, 20), "b_x": (20,), "peephole": (3, 5), "w_proj": (5, 2)},
        ),
        (
            jaxrnn.LSTMCell,
            {"peephole": False, "w_proj": np.ones((5, 7))},
            {"w_x": (3, 20), "w_h": (7, 20), "b_x": (20,), "w_proj": (5, 7)},
        ),
        (jaxrnn.ElmanCell, {}, {"w_x": (3, 5), "w_h": (5, 5), "b_x": (5,)}),
    ],
)
def test_the_names_and_shapes_that_checkpoints_hold(kind, options, shapes):
    leaves = jax.tree.leaves_with_path(kind.init(KEY, 3, np.int64(5), **options))
    assert {key.name: leaf.shape for (key,), leaf in leaves} == shapes


def test_default_initialisers():
    cell = jaxrnn.LSTMCell.init(KEY, 100, 30)
    assert np.std(cell.w_x) == pytest.approx(100**-0.5, rel=0.03)
    assert not np.any(cell.b_x)
    gates = np.split(np.asarray(cell.w_h), 4, axis=1)
    assert_close([gate.T @ gate for gate in gates], [np.eye(30)] * 4)
    assert not np.allclose(gates[0], gates[1])


def test_chosen_initialisers_and_dtype():
    constant = jax.nn.initializers.constant
    chosen = {
        "kernel_init": constant(1),
        "recurrent_kernel_init": constant(2),
        "bias_init": constant(3),
    }
    cell = jaxrnn.GRUCell.init(KEY, 3, 5, **chosen)
    assert [np.unique(leaf).tolist() for leaf in jax.tree.leaves(cell)] == [[1], [2], [3], [3]]

    rounded = jax.tree.map(lambda w: w.astype(jnp.bfloat16), jaxrnn.GRUCell.init(KEY, 3, 5))
    assert_same_bits(jaxrnn.GRUCell.init(KEY, 3, 5, param_dtype=jnp.bfloat16), rounded)


def test_a_cell_is_immutable_and_replace_makes_another():
    cell = Case("gru").layer
    with pytest.raises(dataclasses.FrozenInstanceError):
        cell.reset_after = False
    changed = dataclasses.replace(cell, reset_after=False)
    assert jax.tree.structure(changed) != jax.tree.structure(cell)


def test_transforms_may_put_anything_in_the_leaves():
    layer = Case(("stack", ("bidirectional", "lstm", "gru"), "elman")).layer
    assert jax.tree.map(lambda _: "label", layer).layers[0].backward.w_h == "label"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cell: pickle.loads(pickle.dumps(cell))])
def test_a_copy_has_the_same_structure(clone):
    cell = Case("lstm").layer
    assert jax.tree.structure(clone(cell)) == jax.tree.structure(cell)
    assert_same_bits(clone(cell), cell)


@pytest.mark.slow
def test_optax_updates_a_layer():
    case, optimizer = Case(("bidirectional", "gru", "lstm")), optax.sgd(0.5)
    updates, _ = optimizer.update(case.run()[2], optimizer.init(case.layer))
    pairs = zip(jax.tree.leaves(case.layer), jax.tree.leaves(case.expected()[2]), strict=True)
    assert_close(optax.apply_updates(case.layer, updates), [w - 0.5 * d for w, d in pairs])
