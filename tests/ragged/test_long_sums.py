"""Sums of very many terms, against float64. Equal terms are the hardest: their errors agree."""

import functools
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxrnn import ragged
from tests.cases import assert_close, assert_same_bits, normal

MILLION = 10**6


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def assert_each_close(got, expected):
    np.testing.assert_allclose(np.asarray(got), expected, 1e-5, equal_nan=False)


def pull_back(function, x, cotangent):
    return jax.vjp(function, x)[1](cotangent)[0]


def added(shape, index, terms):
    totals = np.zeros(shape)
    np.add.at(totals, index, np.float64(terms))
    return totals


@pytest.mark.slow
@pytest.mark.parametrize(("how", "expected"), [("sum", 1.6 * MILLION), ("mean", 0.1)])
def test_pooling_sixteen_million_frames(how, expected):
    values = tenths(16 * MILLION)
    assert_each_close(ragged.pool(values, [0, len(values)], how), [expected])
    assert_each_close(ragged.pool_padded(values[None], [len(values)], how), [expected])


def test_long_and_short_sequences_side_by_side():
    lengths = [0, 1, 127, 128, 0, 129, 3, 128**2, 0, 0, MILLION + 1, 2, 5000, 0]
    offsets, rng = np.cumsum([0, *lengths]), np.random.default_rng(0)
    values = np.stack([tenths(offsets[-1]), 1 + rng.random(offsets[-1], np.float32)], 1)
    expected = [values[a:b].sum(0, np.float64) for a, b in pairwise(offsets)]
    values = np.pad(values, [(0, 300), (0, 0)], constant_values=np.nan)
    pool = functools.partial(ragged.pool, offsets=offsets, how="sum")
    assert_each_close(pool(values), expected)
    cotangent = normal(rng, len(lengths), 2)
    gradient = np.pad(cotangent.repeat(lengths, 0), [(0, 300), (0, 0)])
    assert_same_bits(pull_back(pool, values, cotangent), gradient)


def test_the_tangent_of_a_maximum_with_a_million_ties():
    pool = functools.partial(ragged.pool, offsets=[0, MILLION], how="max")
    assert_each_close(jax.jvp(pool, (np.ones(MILLION, "f4"),), (tenths(MILLION),))[1], [0.1])


@pytest.mark.slow
@pytest.mark.parametrize("period", [1, 64, 987])
def test_a_million_ids_in_few_places(period):
    ids, offsets = np.arange(MILLION) % period, [0, 300, 300, MILLION]
    x, rows = np.zeros((4, 1000), np.float32), np.repeat([0, 2], [300, MILLION - 300])
    terms = tenths(MILLION) * np.float32(1 + ids % 3)
    expected = added(x.shape, (rows, ids), terms)
    assert_each_close(ragged.sequence_scatter(x + 1, ids, terms, offsets), expected + 1)
    gather = functools.partial(ragged.sequence_gather, ids=ids, offsets=offsets)
    assert_each_close(pull_back(gather, x, terms), expected)


def test_a_sequence_that_is_taken_a_million_times():
    values, indices = np.zeros((4, 2), np.float32), np.append(np.ones(MILLION, int), 0)
    gradient = pull_back(
        lambda values: ragged.take(values, [0, 1, 3, 4], indices)[0],
        values,
        tenths(2 * MILLION + 1, 2),
    )
    assert_each_close(gradient, np.outer([0.1, 0.1 * MILLION, 0.1 * MILLION, 0], [1, 1]))


@pytest.mark.sample(1)
@pytest.mark.parametrize("count", [100, 1024])
def test_bfloat16_is_added_in_32_bits(count):
    ids, ones, x = np.zeros(count, int), jnp.ones(count, jnp.bfloat16), jnp.bfloat16([[512]])
    assert ragged.sequence_scatter(x, ids, ones, [0, count]).tolist() == [[512 + count]]
    gather = functools.partial(ragged.sequence_gather, ids=ids, offsets=[0, count])
    assert pull_back(gather, x, 1.25 * ones).tolist() == [[jnp.bfloat16(1.25 * count)]]


@pytest.mark.slow
def test_crowded_places_under_vmap_and_forward_mode_with_stray_ids():
    rng, offsets = np.random.default_rng(0), np.array([0, 900])
    x, terms = normal(rng, 2, 1, 900), normal(rng, 2, 900)
    ids = np.stack([rng.permutation(900), rng.integers(-1, 3, 900)])  # The second is crowded.
    valid, index = ids >= 0, (np.arange(2)[:, None], 0, ids)
    terms[~valid] = np.nan
    expected = added(x.shape, index, np.where(valid, terms, 0))
    scatter = jax.vmap(ragged.sequence_scatter, (0, 0, 0, None))
    assert_close(scatter(x, ids, terms, offsets), x + expected)

    def gather(x):
        return jax.vmap(ragged.sequence_gather, (0, 0, None))(x, ids, offsets)

    assert_close(pull_back(gather, x, terms), expected)
    assert_close(jax.jvp(gather, (x,), (x,))[1], np.where(valid, x[index], 0))


def test_repeats_of_frames_that_are_sharded_by_feature():
    def loss(values):
        return ragged.take(values, [0, 1, 3], [1] * 200)[0].sum()

    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Explicit,))):
        gradient = jax.jit(jax.grad(loss))(jax.device_put(tenths(3, 4), P(None, "model")))
    assert_close(gradient, np.outer([0, 200, 200], np.ones(4)))
