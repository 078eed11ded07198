"""`jaxrnn.linen.RNN` and `jaxrnn.nnx.RNN` beside Flax's own `RNN`, around the same cell."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

import jaxrnn.linen
import jaxrnn.nnx
from benchmarks.timing import Call, Run, best_times, print_heading, print_row, training
from benchmarks.work import SHAPES, Shape

CELLS = {
    "Linen `GRUCell`": linen.GRUCell,
    "Linen `MGUCell`": linen.MGUCell,
    "Linen `LSTMCell`": linen.LSTMCell,
    "NNX `OptimizedLSTMCell`": nnx.OptimizedLSTMCell,
    "NNX `SimpleCell`": nnx.SimpleCell,
}
IMAGES = [((8, 20, 8, 8, 4), 8), ((4, 10, 16, 16, 8), 16)]  # The inputs, and the channels.


def in_training(rnn: Any, inputs: np.ndarray) -> Call:
    """The outputs, and the gradients of the parameters and the inputs."""
    if isinstance(rnn, nnx.Module):
        graph, params, rest = nnx.split(rnn, nnx.Param, ...)
        return training(lambda p, x: nnx.merge(graph, p, rest, copy=True)(x), (params, inputs))
    types, rng = jax.eval_shape(rnn.init, jax.random.key(0), inputs), np.random.default_rng(0)

    def draw(weight: jax.ShapeDtypeStruct) -> np.ndarray:
        return rng.standard_normal(weight.shape, np.float32) * weight.size**-0.25 / 2

    return training(rnn.apply, (jax.tree.map(draw, types), inputs))


def speedup(cell: Any, shape: tuple[int, ...]) -> float:
    kinds = (nnx, jaxrnn.nnx) if isinstance(cell, nnx.Module) else (linen, jaxrnn.linen)
    inputs = np.random.default_rng(0).standard_normal(shape, np.float32)
    calls = [(kind.__name__, in_training(kind.RNN(cell), inputs)) for kind in kinds]
    theirs, ours = best_times(calls, rounds=1).values()
    return theirs / ours


def dense(kind: Callable[..., Any], shape: Shape) -> Any:
    if kind.__module__.startswith("flax.linen"):
        return kind(shape.hidden)
    recurrent = nnx.initializers.lecun_normal()
    return kind(shape.features, shape.hidden, recurrent_kernel_init=recurrent, rngs=nnx.Rngs(0))


def print_table(run: Run) -> None:
    kinds, table = run.some(list(CELLS.values())), []
    title = "training with jaxrnn's `RNN`: speed-up over Flax's, around the same cell"
    print_heading(title, ["batch, time, features, hidden"], run.some(list(CELLS)))
    for shape in run.some(SHAPES):
        table.append([speedup(dense(kind, shape), shape[:3]) for kind in kinds])
        print_row(shape, *table[-1])
    mean, lowest = np.exp(np.log(table).mean()), np.min(table)
    print(f"\nThe geometric mean is {mean:.2f}, and the lowest is {lowest:.2f}.")

    print_heading("the same for `ConvLSTMCell`", ["inputs", "channels"], ["speed-up"])
    for shape, channels in run.some(IMAGES):
        print_row(shape, channels, speedup(linen.ConvLSTMCell(channels, (3, 3)), shape))
