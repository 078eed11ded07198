"""`ops` and `ragged` beside the same work in plain `jax.numpy`, both under `jit`."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.timing import Call, Run, best_times, jitted, print_heading, print_row, training
from examples import verify_gradients
from jaxrnn import ragged

# For the batch, the features and the hidden units of the example's operators.
SIZES = [(1, 39, 50), (30, 80, 200), (200, 300, 500)]
# Sequences, their longest length, and the width of a frame.
RAGGED_SIZES = [(30, 50, 13), (300, 200, 39), (3000, 200, 39)]


def speedups(
    ours: Callable[..., Any], plain: Callable[..., Any], primals: Any, *others: Any, rounds: int
) -> str:
    """Forward and in training, once the two are seen to agree."""
    calls: list[Call] = []
    for function in ours, plain:
        calls += [jitted(function, *primals, *others), training(function, primals, *others)]
    for got, expected in zip(*(jax.tree.leaves(call()) for call in calls[1::2]), strict=True):
        np.testing.assert_allclose(got, expected, 0, 1e-4 * np.abs(expected).max(), equal_nan=False)
    times = list(best_times(enumerate(calls), rounds).values())
    return f"{times[2] / times[0]:.2f} / {times[3] / times[1]:.2f}"


def print_operators(run: Run) -> None:
    title = "speed-up over the equations in plain JAX, forward / training"
    print_heading(title, ["batch, features, hidden"], (str(size)[1:-1] for size in run.some(SIZES)))
    tables = [verify_gradients.operators(*size) for size in run.some(SIZES)]
    for name in tables[0]:
        figures = []
        for operator in (table[name] for table in tables):
            operands = operator.draw(np.random.default_rng(0))
            pair = [lambda named, f=f: tuple(jax.tree.leaves(f(**named))) for f in operator[:2]]
            figures.append(speedups(*pair, (operands,), rounds=run.rounds))
        print_row(f"`{name}`", *figures)


def ragged_work(count: int, time: int, width: int) -> Iterator[tuple[Any, ...]]:
    """Yields a name, our function, the plain one, the frames, and where the sequences lie."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, time + 1, count, np.int32)
    offsets, size = np.cumsum([0, *lengths], dtype=np.int32), int(lengths.sum())
    values = rng.standard_normal((size, width), np.float32)
    padded = rng.standard_normal((count, time, width), np.float32)

    def ids(offsets: Array) -> Array:
        return jnp.repeat(jnp.arange(count), jnp.diff(offsets), total_repeat_length=size)

    def inside(lengths: Array) -> Array:
        return (jnp.arange(time) < lengths[:, None])[..., None]

    def to_padded(values: Array, offsets: Array) -> Array:
        return jnp.where(
            inside(jnp.diff(offsets)), values[offsets[:-1, None] + jnp.arange(time)], 0
        )

    def from_padded(padded: Array, lengths: Array) -> Array:
        return padded[jnp.nonzero(inside(lengths)[..., 0], size=size)]

    def reverse(values: Array, offsets: Array) -> Array:
        return values[(offsets[:-1] + offsets[1:] - 1)[ids(offsets)] - jnp.arange(size)]

    yield "to_padded", lambda *a: ragged.to_padded(*a, time)[0], to_padded, values, offsets
    yield "from_padded", lambda *a: ragged.from_padded(*a, size)[0], from_padded, padded, lengths
    yield "reverse", ragged.reverse, reverse, values, offsets
    for how, segment, reduce, least in [
        ("sum", jax.ops.segment_sum, jnp.sum, 0),
        ("max", jax.ops.segment_max, jnp.max, -jnp.inf),
    ]:
        yield (
            f"pool, {how}",
            lambda v, o, how=how: ragged.pool(v, o, how),
            lambda v, o, segment=segment: segment(v, ids(o), count),
            values,
            offsets,
        )
        yield (
            f"pool_padded, {how}",
            lambda p, n, how=how: ragged.pool_padded(p, n, how),
            lambda p, n, reduce=reduce, least=least: reduce(jnp.where(inside(n), p, least), 1),
            padded,
            lengths,
        )


def print_ragged_helpers(run: Run) -> None:
    title = "speed-up over plain JAX, forward / training"
    print_heading(
        title, ["sequences, longest, width"], (str(s)[1:-1] for s in run.some(RAGGED_SIZES))
    )
    for row in zip(*(ragged_work(*size) for size in run.some(RAGGED_SIZES)), strict=True):
        figures = [
            speedups(ours, plain, (frames,), where, rounds=run.rounds)
            for _, ours, plain, frames, where in row
        ]
        print_row(row[0][0], *figures)
