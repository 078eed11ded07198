"""One small batch for all frameworks, and random layers."""

import jax
import numpy as np

import jaxrnn

BATCH, STEPS, FEATURES, HIDDEN = 3, 4, 2, 5
LENGTHS = np.array([2, 4, 1], np.int32)
LIVE = np.arange(STEPS) < LENGTHS[:, None]


class Draw:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape):
        return self.rng.uniform(-0.8, 0.8, shape).astype(np.float32)

    def cell(self, kind, features=FEATURES, hidden=HIDDEN, biases=2, **options):
        cell_type = getattr(jaxrnn, f"{kind}Cell")
        columns, rows = cell_type.num_gates * hidden, hidden
        if "w_proj" in options:
            rows = options["w_proj"].shape[1]
        weights = self(features, columns), self(rows, columns), *self(biases, columns)
        return cell_type(*weights, **options)

    def both_ways(self, kind, features=FEATURES, **options):
        return jaxrnn.Bidirectional(*(self.cell(kind, features, **options) for _ in range(2)))

    def carry(self, layer):
        return jax.tree.map(lambda width: self(BATCH, width), layer.carry_features)


INPUTS = 2 * Draw(1)(BATCH, STEPS, FEATURES)


def run(layer, carry=None, inputs=INPUTS, lengths=LENGTHS):
    """`scan`, one operation at a time: the tests then share what is compiled."""
    with jax.disable_jit():
        options = {"deterministic": True, "implementation": "autodiff"}
        return jaxrnn.scan(layer, inputs, initial_carry=carry, seq_lengths=lengths, **options)


def assert_close(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        ours, theirs = (a.detach() if hasattr(a, "detach") else a for a in (ours, theirs))
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, equal_nan=False)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
