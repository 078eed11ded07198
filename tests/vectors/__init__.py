"""Loads the reference vectors, and compares with them."""

from pathlib import Path

import jax
import numpy as np
import pytest

FOLDER = Path(__file__).parent
NNTRAINER = FOLDER.parent.parent.parent / "shared/vectors/nntrainer"


def load(system, name):
    if system == "nntrainer" and not NNTRAINER.is_dir():
        pytest.skip("nntrainer's own test data is not beside the checkout; see tests/vectors")
    with np.load((NNTRAINER if system == "nntrainer" else FOLDER / system) / f"{name}.npz") as file:
        return dict(file)


def each_file(system, pattern):
    """Runs a test on each file that matches, as its argument `name`."""
    names = sorted(path.stem for path in (FOLDER / system).glob(f"{pattern}.npz"))
    assert names
    return pytest.mark.parametrize("name", names)


def assert_matches(got, expected):
    """Holds each array to 1e-5 of `max(1, max|expected|)`."""
    for one, other in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert one.shape == other.shape
        bound = 1e-5 * max(1, np.abs(other).max())
        np.testing.assert_allclose(np.asarray(one), other, 0, bound, equal_nan=False)


def check(function, file, operands, results, gradient):
    """Holds `function` of the named operands against the named results, and its gradients too.

    `gradient` is the pattern of the keys for cotangents and gradients, such as "d_{}".
    """

    @jax.jit
    def both_passes(primals, cotangents):
        values, pull_back = jax.vjp(lambda *args: jax.tree.leaves(function(*args)), *primals)
        return values, pull_back(cotangents)

    primals, values = ([file[key] for key in keys] for keys in (operands, results))
    cotangents = [file.get(gradient.format(key), np.zeros_like(file[key])) for key in results]
    expected = values, [file[gradient.format(key)] for key in operands]
    assert_matches(both_passes(primals, cotangents), expected)
