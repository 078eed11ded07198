import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn.ragged import sequence_gather, sequence_scatter
from tests import vectors
from tests.cases import assert_close, assert_same_bits


@vectors.each_file("paddle", "*")
def test_sequence_scatter(name):
    file = vectors.load("paddle", name)

    def scatter(x, updates):
        return sequence_scatter(x, file["Ids"], updates, file["lod"])

    vectors.check(scatter, file, ["X", "Updates"], ["Out"], "{}_grad")
    gathered = sequence_gather(file["Out_grad"], file["Ids"], file["lod"])
    assert_same_bits(gathered, file["Updates_grad"])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["read", "traced"])
def test_paddles_documented_example(wrap):
    ids = [0, 1, 2, 5, 4, 3, 2, 1, 3, 2, 5, 4]
    updates = [0.3, 0.3, 0.4, 0.1, 0.2, 0.3, 0.4, 0, 0.2, 0.3, 0.1, 0.4]
    rows = [[1.3, 1.3, 1.4, 1, 1, 1], [1, 1, 1.4, 1.3, 1.2, 1.1], [1, 1, 1.3, 1.2, 1.4, 1.1]]
    got = wrap(sequence_scatter)(np.ones((3, 6)), ids, updates, [0, 3, 8, 12])
    assert_close(got, np.array(rows), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "large"),
    [(np.float32, 2**20), (np.float64, 2**50), (np.int32, 2**30), (np.int64, 2**60)],
)
def test_each_dtype_is_exact_with_fewer_sequences_than_rows(dtype, large):
    with jax.enable_x64():
        x = np.full((4, 2), large, dtype)
        got = sequence_scatter(x, [1, 1, 0], np.array([1, 2, 5], dtype), [0, 2, 2, 3])
        assert_same_bits(got, x + np.array([[0, 3], [0, 0], [5, 0], [0, 0]], dtype))


@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 3)])
def test_no_ids_at_all(shape):
    x = np.ones(shape, np.float32)
    assert_same_bits(sequence_scatter(x, [], [], [0]), x)
    assert_same_bits(jax.grad(lambda x: sequence_scatter(x, [], [], [0]).sum())(x), x)


@pytest.mark.parametrize("stray", [np.int32(-1), np.int32(3), np.int32(-4), np.uint32(2**32 - 1)])
def test_a_stray_id_never_lands_in_a_neighbouring_row(stray):
    x, ids = np.ones((3, 3), np.float32), np.array([0, stray, 2], stray.dtype)
    with pytest.raises(ValueError, match=f"`ids` must lie between 0 and 2.* got {stray}"):
        sequence_scatter(x, ids, [1.0, 2, 3], [0, 1, 2, 3])

    @jax.jit
    def both_passes(ids, updates):
        out, pull_back = jax.vjp(lambda u: sequence_scatter(x, ids, u, [0, 1, 2, 3]), updates)
        return out, pull_back(x)[0], sequence_gather(x, ids, [0, 1, 2, 3])

    out, d_updates, gathered = both_passes(ids, jnp.array([1, np.nan, 3]))
    assert_close(out, x + np.diag([1, 0, 3]))
    assert d_updates.tolist() == gathered.tolist() == [1, 0, 1]


def test_traced_offsets_that_are_wrong_lose_ids_but_misplace_none():
    scatter = jax.jit(lambda o: sequence_scatter(np.zeros((3, 1)), [0] * 4, [1, 2, 4, 8], o)[:, 0])
    assert scatter(np.array([1, 2, 3, 3])).tolist() == [2, 4, 0]
    assert scatter(np.array([-7, 3, 1, 99])).tolist() == [7, 0, 8]


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("operands", "error", "words"),
    [
        ((1.0, [0], [1], [0, 1]), ValueError, r"`x` must be \[rows, ...\]"),
        ((X, [[0, 1]], [1], [0, 1]), ValueError, r"`ids` must be \[K\] or \[K, 1\]"),
        ((X, [0], [[1, 1]], [0, 1]), ValueError, r"`updates` must be \[K\] or \[K, 1\]"),
        ((X, [0, 1], [1], [0, 2]), ValueError, "each of the 2 `ids`, got 1"),
        ((X, [0.0], [1], [0, 1]), TypeError, "`ids` must be integers"),
        ((X, [2**32], [1], [0, 1]), ValueError, "got 4294967296"),
        ((X, [0], [1], [0, 0, 1, 1]), ValueError, "each of the 2 rows of `x`, got 3"),
        ((X, [0, 1], [1, 1], [0, 1]), ValueError, "must end with the number of `ids`, 2, got 1"),
        ((X, [0, 1], [1, 1], [0, 3]), ValueError, "the length of `ids`, got 3"),
        ((X, [0, 1], [1, 1], [1, 1]), ValueError, "must begin with 0.*offsets_from_lengths"),
        ((X.astype(int), [0], [0.5], [0, 1]), TypeError, "float32 cannot be added to .* int32"),
        ((X.astype(np.int8), [0], [300], [0, 1]), TypeError, "without loss"),
        ((X.astype(int), [0], [2**40], [0, 1]), ValueError, "does not fit int32.*x64"),
    ],
)
def test_a_mistake_is_named(operands, error, words):
    with pytest.raises(error, match=words):
        sequence_scatter(*operands)
