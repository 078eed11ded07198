"""Layers, flags and modules, beside the bare scans that they are made of."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx
from jax import Array

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from benchmarks.options import SHAPES
from benchmarks.timing import Run, best_times, jitted, print_heading, print_row, training
from benchmarks.work import Shape

KEY = jax.random.key(0)
Model = tuple[Callable[[Any, Array], Array], Any]  # A function of weights and inputs; its weights.


def outputs(layer: jaxrnn.Layer, inputs: Array, **options: Any) -> Array:
    return jaxrnn.scan(layer, inputs, **options)[1]


def models(shape: Shape) -> Iterator[tuple[str, Model, list[jaxrnn.Cell]]]:
    """Yields a name, a model, and the cells that it runs."""
    features, hidden = shape.features, shape.hidden
    keys = jax.random.split(KEY)
    first, other = (jaxrnn.LSTMCell.init(key, features, hidden) for key in keys)
    upper = jaxrnn.LSTMCell.init(KEY, hidden, hidden)
    reset = jax.random.bernoulli(KEY, 0.05, shape[:2])
    linen = jaxrnn.linen.LSTM(hidden)

    yield "a stack of three", (outputs, jaxrnn.Stack([first, upper, upper])), [first, upper, upper]
    yield "bidirectional", (outputs, jaxrnn.Bidirectional(first, other)), [first, other]
    yield "resets", (lambda *args: outputs(*args, reset=reset), first), [first]
    module = jaxrnn.nnx.LSTM(features, hidden, rngs=nnx.Rngs(0))
    yield "the NNX module", (lambda module, inputs: module(inputs), module), [first]
    params = linen.init(KEY, jax.numpy.ones((1, features)))
    yield "the Linen module", (linen.apply, params), [first]


def cost(shape: Shape, model: Model, cells: list[jaxrnn.Cell], rounds: int) -> str:
    parts = [(*model, shape.features), *((outputs, cell, cell.in_features) for cell in cells)]
    calls = []
    for function, weights, features in parts:
        inputs = jax.random.normal(KEY, (shape.batch, shape.time, features))
        calls += [jitted(function, weights, inputs), training(function, (weights, inputs))]
    times = list(best_times(enumerate(calls), rounds).values())
    return " / ".join(f"{times[n] / sum(times[n + 2 :: 2]):.2f}" for n in range(2))


def print_table(run: Run) -> None:
    title, shapes = (
        "time as a multiple of its bare LSTM scans', forward / training",
        run.some(SHAPES),
    )
    print_heading(title, ["batch, time, features, hidden"], map(str, shapes))
    for row in zip(*map(models, shapes), strict=True):
        pairs = zip(shapes, row, strict=True)
        print_row(row[0][0], *(cost(shape, *one[1:], run.rounds) for shape, one in pairs))
