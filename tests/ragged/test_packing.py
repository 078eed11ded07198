"""Packing several sequences into a row, and length buckets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrnn
from jaxrnn import ragged
from tests.cases import Case, assert_close, assert_same_bits
from tests.ragged.sequences import SPARE, check_linear, draw, joined

LENGTHS = [3, 0, 5, 1, 2, 4, 1]
quickly = settings(max_examples=50, deadline=None, derandomize=True, database=None)


@quickly
@given(st.lists(st.integers(0, 9), min_size=1, max_size=40))
def test_every_frame_has_one_place_and_no_two_rows_would_fit_in_one(lengths):
    sequences = [np.full(length, number) for number, length in enumerate(lengths, start=1)]
    packed, packing = ragged.pack(sequences, 9)
    for sequence, start in zip(sequences, packing.starts, strict=True):
        assert_same_bits(packed.ravel()[start : start + len(sequence)], sequence)
    assert_same_bits(packed != 0, np.arange(9) < packing.seq_lengths[:, None])
    assert_same_bits(packing.reset, (packed != 0) & (np.diff(packed, prepend=0) != 0))
    assert len(packed) < 2 or np.sort(packing.seq_lengths)[:2].sum() > 9


def test_a_packed_scan_equals_each_sequence_alone():
    layer, sequences = (
        Case(("bidirectional", "lstm", "gru"), features=2, hidden=3).layer,
        draw(LENGTHS),
    )
    packed, packing = ragged.pack(sequences, time=6, rows=4)
    assert packing.seq_lengths.tolist() == [6, 6, 4, 0]

    @jax.jit
    def run(packed, packing):
        _, outputs = jaxrnn.scan(
            layer, packed, reset=packing.reset, seq_lengths=packing.seq_lengths
        )
        return packing.unpack(outputs), packing.last(outputs), packing.first(outputs)

    (values, offsets), last, first = run(packed, packing)
    inputs, lengths = ragged.pad(sequences)
    (forward, backward), outputs = jaxrnn.scan(layer, inputs, seq_lengths=lengths)
    assert_close(ragged.to_list(values, offsets), ragged.unpad(outputs, lengths))
    assert_close((last[:, :3], first[:, 3:]), (forward.h, backward))


@pytest.mark.parametrize("lengths", [LENGTHS, [0, 0]], ids=str)
def test_packing_on_the_device(lengths):
    values, offsets = joined(draw(lengths), SPARE)
    packing = ragged.Packing.plan(lengths)

    def on_host(values):
        return ragged.pack(ragged.to_list(values, offsets))[0]

    check_linear(lambda values, packing: packing.pack(values), on_host, values, packing)
    assert_close(packing.unpack(packing.pack(values)), joined(draw(lengths)), 0)


@quickly
@given(st.integers(0, 10**6))
def test_a_default_bucket_wastes_less_than_a_third(length):
    steps = ragged.bucket_length(length)
    assert steps == 8 if length <= 8 else length <= steps < 1.5 * length
    assert ragged.bucket_length(steps) == steps


def test_chosen_boundaries():
    assert [ragged.bucket_length(n, np.array([50, 10])) for n in (0, 10, 11)] == [10, 10, 50]


@pytest.mark.parametrize("seed", [None, 0])
def test_batches_hold_each_sequence_once_in_few_shapes(seed):
    sequences = draw(np.random.default_rng(0).integers(0, 100, 300))
    seen, shapes = {}, set()
    for batch in ragged.bucketed_batches(sequences, 16, seed=seed):
        shapes.add(batch.inputs.shape)
        rows = ragged.unpad(batch.inputs[batch.real], batch.seq_lengths[batch.real])
        for index, row in zip(batch.indices[batch.real], rows, strict=True):
            assert seen.setdefault(index, row) is row
    assert_same_bits(seen, sequences)
    assert shapes == {(16, time, 2) for time in (8, 12, 16, 24, 32, 48, 64, 96, 128)}


@pytest.mark.parametrize("seed", [None, 0])
def test_every_row_reads_and_writes_its_own_sequences_place(seed):
    sequences = draw([5, 2, 0, 3, 20, 9, 1, 10])
    expected = np.array([[len(sequence), sequence.sum()] for sequence in sequences])
    in_numpy, in_jax, fillers = np.full((8, 2), np.nan), jnp.full((8, 2), np.nan), 0
    for batch in ragged.bucketed_batches(sequences, 3, seed=seed):
        results = np.stack([batch.seq_lengths, batch.inputs.sum((1, 2))], 1)
        # Since each row is right, it does not matter which of two writes comes last.
        assert_close(expected[batch.indices], results)
        assert_close(jnp.asarray(expected)[batch.indices], results)
        in_numpy[batch.indices] = results
        in_jax = in_jax.at[batch.indices].set(results)
        fillers += np.count_nonzero(~batch.real)
    assert fillers == 4
    assert_close((in_numpy, in_jax), (expected, expected))


def test_a_seed_shuffles_reproducibly():
    def order(seed):
        batches = ragged.bucketed_batches(draw(range(40)), 4, seed=seed)
        return [batch.indices.tolist() for batch in batches]

    assert order(0) == order(0) != order(1) != order(None)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ragged.pack(draw([3]), time=2), "`time` must be at least 3"),
        (lambda: ragged.pack(draw([3, 3]), rows=1), "`rows` must be at least 2"),
        (lambda: ragged.Packing.plan([3]).pack(np.ones(2)), "the plan's 3 frames, got 2"),
        (lambda: ragged.Packing.plan([3]).last(np.ones((3, 1))), r"\(rows, time\) = \(1, 3\)"),
        (lambda: jax.jit(ragged.Packing.plan)([3]), "works on the host"),
        (lambda: ragged.bucket_length(11, [5, 10]), "reach the longest length, 11"),
        (lambda: ragged.bucketed_batches(draw([3]), 0), "`batch_size` must be at least 1"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()
