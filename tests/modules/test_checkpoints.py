"""Orbax checkpoints. Those in `checkpoints/` were stored once, and must open in every release.

Never write them again. For a new format, add another folder with `save`.
"""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from tests.cases import assert_close

STORED = Path(__file__).parent / "checkpoints"
INPUTS = np.sin(np.arange(24, dtype=np.float32)).reshape(2, 4, 3)
BIASES = {"bias_init": jax.nn.initializers.normal(0.5)}


def cell(key):
    peephole = jax.random.normal(key, (3, 3))
    layer = jaxrnn.LSTMCell.init(key, 3, 3, peephole=peephole, proj_features=2, **BIASES)
    return layer, lambda layer: jaxrnn.scan(layer, INPUTS)[1]


def nnx_module(key):
    options = {"num_layers": 2, "bidirectional": True, **BIASES}
    graph, state = nnx.split(jaxrnn.nnx.GRU(3, 2, rngs=nnx.Rngs(key), **options))
    return state, lambda state: nnx.merge(graph, state)(INPUTS)


def linen_module(key):
    module = jaxrnn.linen.LSTM(2, num_layers=2, bidirectional=True, **BIASES)
    return module.init(key, INPUTS), lambda variables: module.apply(variables, INPUTS)


def save(make, folder):
    weights, run = make(jax.random.key(0))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / make.__name__, weights)
    np.save(folder / f"{make.__name__}_outputs.npy", run(weights))


@pytest.mark.parametrize("make", [cell, nnx_module, linen_module])
def test_a_checkpoint_restores_to_the_same_outputs(make, tmp_path):
    save(make, tmp_path)
    others, run = make(jax.random.key(1))
    for folder in tmp_path, STORED:
        expected = np.load(folder / f"{make.__name__}_outputs.npy")
        assert not np.allclose(run(others), expected)
        with ocp.StandardCheckpointer() as checkpointer:
            assert_close(run(checkpointer.restore(folder / make.__name__, others)), expected)
