"""Random sequences, and the other forms of them made with Python loops."""

import jax
import numpy as np

from tests.cases import assert_close, normal

LENGTHS = [[3, 0, 5, 1, 0], [0, 0], [4], []]
SPARE = 2


def draw(lengths, frame=(2,), seed=0):
    rng = np.random.default_rng(seed)
    return [normal(rng, length, *frame) for length in lengths]


def joined(sequences, spare=0, fill=np.nan, frame=(2,)):
    """`(values, offsets)`, with room to spare."""
    values = np.concatenate([*sequences, np.full((spare, *frame), fill, np.float32)])
    return values, np.cumsum([0, *map(len, sequences)])


def padded(sequences, time, fill=np.nan):
    """`(padded, lengths)`."""
    rows = np.full((len(sequences), time, 2), fill, np.float32)
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence)] = sequence
    return rows, np.array([len(sequence) for sequence in sequences], int)


def check_linear(function, reference, frames, *integers):
    """Holds a linear function of `frames` against `reference`, under `jit` and `grad` too.

    Frames that are NaN must have no effect, and no gradient.
    """
    assert_close(function(frames, *integers), reference(frames))
    cotangent = normal(np.random.default_rng(1), *reference(frames).shape)

    @jax.jit
    def both_passes(frames, *integers):
        result, pull_back = jax.vjp(lambda frames: function(frames, *integers), frames)
        return result, pull_back(cotangent)[0]

    units = np.eye(frames.size).reshape(frames.size, *frames.shape)
    gradient = np.reshape([np.sum(reference(unit) * cotangent) for unit in units], frames.shape)
    assert_close(both_passes(frames, *integers), (reference(frames), gradient))
