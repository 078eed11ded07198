"""Moving between lists, offsets, lengths, segment ids and padded batches."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrnn import ragged
from tests.cases import assert_close, assert_same_bits
from tests.ragged.sequences import LENGTHS, SPARE, check_linear, draw, joined, padded

each_batch = pytest.mark.parametrize("lengths", LENGTHS, ids=str)
TIME = 6


def cut(values, offsets):
    return [values[start:stop] for start, stop in pairwise(offsets)]


def trim(rows, lengths):
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


@each_batch
@pytest.mark.parametrize("wrap", [lambda f, **_: f, jax.jit], ids=["read", "traced"])
def test_lengths_offsets_and_segment_ids(lengths, wrap):
    offsets, count = np.cumsum([0, *lengths]), len(lengths)
    ids = np.array([*np.repeat(range(count), lengths), *[count] * SPARE], int)
    assert wrap(ragged.offsets_from_lengths)(np.uint8(lengths)).tolist() == offsets.tolist()
    assert wrap(ragged.lengths_from_offsets)(offsets).tolist() == lengths
    got = wrap(ragged.segment_ids_from_offsets, static_argnums=1)(offsets, len(ids))
    assert got.tolist() == ids.tolist()
    got = wrap(ragged.offsets_from_segment_ids, static_argnums=1)(ids, count)
    assert got.tolist() == offsets.tolist()


def test_narrow_lengths_do_not_overflow():
    assert ragged.offsets_from_lengths(np.int8([100, 100])).tolist() == [0, 100, 200]


@pytest.mark.parametrize("lengths", LENGTHS[:3], ids=str)
def test_lists(lengths):
    sequences = draw(lengths)
    assert_close(ragged.from_list(iter(sequences)), joined(sequences), 0)
    assert_close(ragged.pad(sequences), padded(sequences, max(lengths), fill=0), 0)
    assert_close(ragged.pad(sequences, TIME, fill=-1), padded(sequences, TIME, fill=-1), 0)
    assert_same_bits(ragged.to_list(*map(jnp.asarray, joined(sequences, SPARE))), sequences)
    assert_same_bits(ragged.unpad(*padded(sequences, TIME)), sequences)


def test_an_empty_list_takes_the_frames_and_the_dtype_of_the_others():
    rows, lengths = ragged.pad([[], np.int16([[1, 2]]), jnp.int16([[3, 4], [5, 6]])])
    assert_same_bits(rows, np.int16([[[0, 0], [0, 0]], [[1, 2], [0, 0]], [[3, 4], [5, 6]]]))
    assert lengths.tolist() == [0, 1, 2]
    assert ragged.from_list([[1], [0.5]])[0].tolist() == [1, 0.5]


@each_batch
def test_to_padded(lengths):
    values, offsets = joined(draw(lengths), SPARE)
    check_linear(
        lambda values, offsets: ragged.to_padded(values, offsets, TIME)[0],
        lambda values: padded(cut(values, offsets), TIME, fill=0)[0],
        values,
        offsets,
    )
    expected = padded(draw(lengths), max(lengths, default=0), fill=7)
    assert_close(ragged.to_padded(values, offsets, fill=7), expected, 0)


@pytest.mark.sample(1)
@each_batch
def test_from_padded(lengths):
    rows, lengths = padded(draw(lengths), TIME)
    check_linear(
        lambda rows, lengths_: ragged.from_padded(rows, lengths_, lengths.sum() + SPARE)[0],
        lambda rows: joined(trim(rows, lengths), SPARE, fill=0)[0],
        rows,
        lengths,
    )
    assert_close(ragged.from_padded(rows, lengths), joined(draw(lengths)), 0)
    roomy = joined(draw(lengths), len(rows) * TIME - lengths.sum(), fill=0)
    assert_close(jax.jit(ragged.from_padded)(rows, lengths), roomy, 0)


@each_batch
def test_reverse(lengths):
    values, offsets = joined(draw(lengths), SPARE)

    def turned(values):
        return joined([sequence[::-1] for sequence in cut(values, offsets)], SPARE, fill=0)[0]

    def turned_rows(rows):
        return padded([sequence[::-1] for sequence in trim(rows, lengths)], TIME, fill=0)[0]

    check_linear(ragged.reverse, turned, values, offsets)
    check_linear(ragged.reverse_padded, turned_rows, *padded(draw(lengths), TIME))


@pytest.mark.parametrize("indices", [[2, 1, 0, 2], [4], []])
def test_take(indices):
    values, offsets = joined(draw(LENGTHS[0]), SPARE)

    def taken(values, spare=SPARE):
        return joined([cut(values, offsets)[index] for index in indices], spare, fill=0)

    size = len(taken(values)[0])
    check_linear(
        lambda *operands: ragged.take(*operands, size)[0],
        lambda values: taken(values)[0],
        values,
        offsets,
        np.array(indices, int),
    )
    assert_close(ragged.take(values, offsets, indices), taken(values, 0), 0)


def test_traced_values_that_are_out_of_range_stay_inside():
    values, offsets = np.arange(1, 6), np.array([0, 2, 5])

    def traced(function, *operands, **static):
        result = jax.jit(lambda *operands: function(*operands, **static))(*operands)
        return [part.tolist() for part in result]

    assert traced(ragged.to_padded, values, offsets, time=2) == [[[1, 2], [3, 4]], [2, 2]]
    assert traced(ragged.to_padded, values, np.array([-1, 4, 3, 9]), time=1) == [
        [[1], [0], [5]],
        [1, 0, 1],
    ]
    rows = np.array([[1, 2], [3, 4], [5, 6]])
    assert traced(ragged.from_padded, rows, np.array([9, -1, 2]), size=3) == [
        [1, 2, 5],
        [0, 2, 2, 3],
    ]
    assert traced(ragged.take, values, offsets, np.array([-1, 2, 0]), size=3) == [
        [1, 2, 0],
        [0, 0, 0, 2],
    ]


def test_vmap():
    values, offsets = np.arange(8).reshape(2, 4), np.array([[0, 1, 4], [0, 2, 3]])
    assert jax.vmap(ragged.reverse)(values, offsets).tolist() == [[0, 3, 2, 1], [5, 4, 6, 0]]


VALUES, ROWS = np.ones((4, 2)), np.ones((2, 3, 2))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ragged.to_padded(VALUES, [1, 3]), "begin with 0, got .1, 3.*offsets_from_lengths"),
        (lambda: ragged.to_padded(VALUES, []), "begin with 0"),
        (lambda: ragged.to_padded(VALUES, [0, 3, 2]), r"`offsets\[2\]` is 2 after 3"),
        (lambda: ragged.to_padded(VALUES, np.uint8([0, 3, 2])), "must not fall"),
        (lambda: ragged.to_padded(VALUES, [0, 5]), "the length of `values`, got 5"),
        (lambda: ragged.to_padded(VALUES, [0.0, 4]), "`offsets` must be integers"),
        (lambda: ragged.to_padded(VALUES, [[0, 4]]), "`offsets` must be a vector"),
        (lambda: ragged.to_padded(VALUES, [0, 4], 3), "`time` must be at least 4"),
        (lambda: ragged.to_padded([[1, 2], [3]], [0, 2]), "rectangular.*`from_list`"),
        (lambda: ragged.to_padded([1], [0, 1], fill=np.nan), "`fill` must be a value of .* int32"),
        (lambda: jax.jit(ragged.to_padded)(VALUES, [0, 4]), "`time` must be given under `jit`"),
        (lambda: jax.jit(ragged.to_padded)(VALUES, [0, 4], 4), "`time` .* `static_argnames`"),
        (lambda: ragged.from_padded(ROWS, [3]), "each of the 2 rows of `padded`, got 1"),
        (lambda: ragged.from_padded(ROWS, [3, 4]), "the time steps of `padded`, got 4"),
        (lambda: ragged.from_padded(ROWS, [3, 3], 5), "`size` must be at least 6"),
        (lambda: ragged.from_padded([1, 2], [1, 1]), r"\[sequences, time, ...\], got shape \(2,\)"),
        (lambda: ragged.take(VALUES, [0, 4], [1]), "`indices` must lie between 0 and 0"),
        (lambda: ragged.offsets_from_lengths([1, -1]), "`lengths` must lie between 0 and"),
        (lambda: ragged.offsets_from_lengths([2**30] * 2), "offsets count only to"),
        (lambda: ragged.offsets_from_segment_ids([1, 0], 2), "must not fall.*argsort"),
        (lambda: ragged.offsets_from_segment_ids([0, 3], 2), "`segment_ids` must lie between"),
        (lambda: ragged.pad([]), "at least one sequence"),
        (lambda: ragged.pad(3), "must be a list of arrays"),
        (lambda: ragged.pad([1, 2]), r"`sequences\[0\]` must be \[length, ...\]"),
        (lambda: ragged.pad([VALUES, VALUES.T]), r"`sequences\[1\]` .* \(2,\) .* \(2, 4\)"),
        (lambda: ragged.pad(["ab"]), r"`sequences\[0\]` must be a rectangular array of numbers"),
        (lambda: ragged.pad([VALUES], 3), "`time` must be at least 4"),
        (lambda: jax.jit(ragged.pad)([VALUES]), "works on the host"),
        (lambda: ragged.pool(VALUES, [0, 4], "average"), "`how` must be one of"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()
