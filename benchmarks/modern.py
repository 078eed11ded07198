"""The modern cells in training, beside the same math in plain JAX."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxrnn
from benchmarks import modern_math
from benchmarks.modern_math import MATH, Linear
from benchmarks.timing import Call, Run, best_times, print_heading, print_row, training
from benchmarks.work import Shape

SHAPES = [Shape(1, 200, 48, 48), Shape(12, 150, 96, 96), Shape(32, 100, 192, 192)]
LABEL = "batch, time, features, hidden"
HEADS = 4


def draw(name: str, shape: Shape) -> tuple[Any, np.ndarray]:
    """A cell in which no weight is zero, and inputs."""
    rng, kind = np.random.default_rng(0), getattr(jaxrnn, name)
    options = {"num_heads": HEADS} if name in ("SLSTMCell", "RGLRUCell") else {}
    form = jax.eval_shape(lambda: kind.init(jax.random.key(0), *shape[2:], **options))

    def weight(like: jax.ShapeDtypeStruct) -> np.ndarray:
        scale = like.shape[-2] ** -0.5 if like.ndim > 1 else 0.5
        return scale * rng.standard_normal(like.shape, np.float32)

    return jax.tree.map(weight, form), rng.standard_normal(shape[:3], np.float32)


def with_jaxrnn(cell: jaxrnn.Cell, inputs: Array) -> Array:
    return jaxrnn.scan(cell, inputs)[1]


def training_calls(name: str, shape: Shape) -> dict[str, Call]:
    """The outputs and all gradients, in each way that the cell can be run."""
    ways = {"jaxrnn": with_jaxrnn, "lax.scan": modern_math.run}
    if isinstance(MATH[name], Linear):
        ways["associative_scan"] = functools.partial(modern_math.run, parallel=True)
    return {way: training(function, draw(name, shape)) for way, function in ways.items()}


def speedup(times: dict[str, float]) -> float:
    return min(time for way, time in times.items() if way != "jaxrnn") / times["jaxrnn"]


def print_table(run: Run) -> None:
    def measure(name: str, shape: Shape) -> float:
        calls = training_calls(name, shape)
        ours, *others = (jax.tree.leaves(call()) for call in calls.values())
        for theirs in others:
            for one, other in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(one, other, 0, 1e-2 * np.abs(other).max(), False)
        return speedup(best_times(calls.items(), run.rounds))

    title = "training: speed-up over the better of `lax.scan` and `associative_scan`"
    shapes, table = run.some(SHAPES), []
    print_heading(title, [LABEL], map(str, shapes))
    for name in run.some(list(MATH)):
        table.append([measure(name, shape) for shape in shapes])
        print_row(name, *table[-1])
    print_row("geometric mean", *np.exp(np.log(table).mean(0)))
    print(f"\nOver all shapes, the geometric mean is {np.exp(np.log(table).mean()):.2f}.")


def print_layer_norm(run: Run) -> None:
    names = "LSTMCell", "LayerNormLSTMCell"
    print_heading("training, in milliseconds", [LABEL], [*names, "ratio"])
    for shape in run.some(SHAPES):
        calls = [(name, training(with_jaxrnn, draw(name, shape))) for name in names]
        plain, normed = best_times(calls, run.rounds).values()
        print_row(shape, plain, normed, normed / plain)
