from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import ragged
from tests.cases import assert_close, assert_same_bits
from tests.ragged.sequences import LENGTHS, SPARE, check_linear, draw, joined, padded

POOLINGS = {
    "sum": lambda frames: frames.sum(0),
    "mean": lambda frames: frames.mean(0),
    "first": lambda frames: frames[0],
    "last": lambda frames: frames[-1],
    "max": lambda frames: frames.max(0),
}


def pooled(sequences, how):
    return np.reshape([POOLINGS[how](s) if len(s) else [0, 0] for s in sequences], (-1, 2))


def pool_in_padding(values, offsets, how):
    """`pool`, by way of `pool_padded`."""
    return ragged.pool_padded(*ragged.to_padded(values, offsets, fill=1), how)


both_forms = pytest.mark.parametrize("pool", [ragged.pool, pool_in_padding])


@pytest.mark.sample(2)
@pytest.mark.parametrize("lengths", LENGTHS[:2], ids=str)
@pytest.mark.parametrize("how", ["sum", "mean", "first", "last"])
def test_linear_poolings(how, lengths):
    values, offsets = joined(draw(lengths), SPARE)
    check_linear(
        lambda *operands: ragged.pool(*operands, how),
        lambda values: pooled([values[a:b] for a, b in pairwise(offsets)], how),
        values,
        offsets,
    )
    check_linear(
        lambda *operands: ragged.pool_padded(*operands, how),
        lambda rows: pooled([row[:n] for row, n in zip(rows, lengths, strict=True)], how),
        *padded(draw(lengths), 6),
    )


@pytest.mark.parametrize(
    ("pool", "form"),
    [
        (ragged.pool, lambda sequences, fill: joined(sequences, SPARE, fill)),
        (ragged.pool_padded, lambda sequences, fill: padded(sequences, 6, fill)),
    ],
)
def test_max_and_its_gradient_with_a_tie(pool, form):
    sequences = [sequence - 5 for sequence in draw(LENGTHS[0])]
    sequences[0][:2] = -1
    frames, where = form(sequences, np.nan)
    cotangent = draw([5])[0]
    got, pull_back = jax.vjp(jax.jit(lambda frames: pool(frames, where, "max")), frames)
    highest = [s == s.max(0, initial=-np.inf) for s in sequences]
    shares = [at / np.maximum(at.sum(0), 1) * d for at, d in zip(highest, cotangent, strict=True)]
    assert_close((got, pull_back(cotangent)), (pooled(sequences, "max"), form(shares, 0)[0]))


@both_forms
@pytest.mark.parametrize("how", POOLINGS)
def test_no_frames_and_no_sequences(pool, how):
    assert_same_bits(pool(np.ones((0, 2)), [0, 0], how), np.zeros((1, 2), np.float32))
    assert pool(np.ones((0, 2)), [0], how).shape == (0, 2)


@both_forms
def test_max_keeps_nan_and_minus_infinity(pool):
    values = np.full(20_001, -np.inf, np.float32)
    values[777] = np.nan
    assert_same_bits(pool(values, [0, 20_000, 20_001], "max"), np.float32([np.nan, -np.inf]))


@both_forms
def test_narrow_dtypes_are_summed_in_32_bits(pool):
    assert_same_bits(pool(jnp.ones(1024, jnp.bfloat16), [0, 1024], "sum"), jnp.bfloat16([1024]))
    small = np.int8([100, 101, -3])
    assert_same_bits(pool(small, [0, 2, 3], "sum"), np.int32([201, -3]))
    assert_same_bits(pool(small, [0, 2, 3], "mean"), np.float32([100.5, -3]))
    assert_same_bits(pool(small, [0, 2, 2, 3], "max"), np.int8([101, 0, -3]))
    assert_same_bits(pool(small > 0, [0, 2, 3], "max"), np.array([True, False]))
    assert_same_bits(pool(np.int32([2**30 + 1]), [0, 1], "max"), np.int32([2**30 + 1]))
