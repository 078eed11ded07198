"""Training under `vmap`: over rows, for per-example gradients, and over an ensemble's weights."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxrnn
from benchmarks.timing import Call, Run, best_times, jitted, print_heading, print_row
from benchmarks.work import Shape

SHAPES = [Shape(4, 50, 10, 20), Shape(32, 100, 39, 100), Shape(100, 20, 50, 250)]
ENSEMBLES = [(64, Shape(1, 50, 10, 20)), (8, Shape(8, 100, 39, 100)), (3, Shape(50, 20, 50, 250))]
CELLS = {"LSTM": (jaxrnn.LSTMCell, nn.OptimizedLSTMCell), "GRU": (jaxrnn.GRUCell, nn.GRUCell)}
KEY = jax.random.key(0)

Loss = Callable[[Any, jax.Array], jax.Array]


def models(name: str, shape: Shape) -> list[tuple[Callable[[jax.Array], Any], Loss]]:
    """For jaxrnn and then Flax: a function from a key to weights, and a loss."""
    ours, theirs = CELLS[name]
    layer, frames = nn.RNN(theirs(shape.hidden)), jnp.zeros((1, shape.features))
    return [
        (
            lambda key: ours.init(key, shape.features, shape.hidden),
            lambda cell, inputs: jnp.square(jaxrnn.scan(cell, inputs)[1]).sum(),
        ),
        (
            lambda key: layer.init(key, frames),
            lambda params, inputs: jnp.square(layer.apply(params, inputs)).sum(),
        ),
    ]


def speedup(ours: Call, other: Call, rounds: int) -> str:
    times = best_times([("ours", ours), ("other", other)], rounds)
    return f"{times['other'] / times['ours']:.2f}"


def inputs_of(shape: Shape) -> jax.Array:
    return jax.random.normal(KEY, shape[:3])


def print_table(run: Run) -> None:
    def grad_of_vmap(name: str, shape: Shape) -> str:
        (init, loss), _ = models(name, shape)
        mapped = jax.grad(lambda *args: jax.vmap(loss, (None, 0))(*args).sum())
        calls = (jitted(f, init(KEY), inputs_of(shape)) for f in (mapped, jax.grad(loss)))
        return speedup(*calls, run.rounds)

    def per_example(name: str, shape: Shape) -> str:
        calls = (
            jitted(jax.vmap(jax.grad(loss), (None, 0)), init(KEY), inputs_of(shape))
            for init, loss in models(name, shape)
        )
        return speedup(*calls, run.rounds)

    def ensemble(name: str, members: int, shape: Shape) -> str:
        keys = jax.random.split(KEY, members)
        calls = (
            jitted(jax.vmap(jax.grad(loss), (0, None)), jax.vmap(init)(keys), inputs_of(shape))
            for init, loss in models(name, shape)
        )
        return speedup(*calls, run.rounds)

    print_heading(
        "speed-up in training", ["batch, time, features, hidden"], map(str, run.some(SHAPES))
    )
    for name in CELLS:
        figures = [grad_of_vmap(name, shape) for shape in run.some(SHAPES)]
        print_row(f"{name}, `grad(vmap)` over the batched call", *figures)
        figures = [per_example(name, shape) for shape in run.some(SHAPES)]
        print_row(f"{name}, per-example gradients over Flax's", *figures)
    sizes = (f"{members} × ({shape})" for members, shape in run.some(ENSEMBLES))
    print_heading("speed-up in training", ["members × shape"], sizes)
    for name in CELLS:
        print_row(
            f"{name}, an ensemble over Flax's", *(ensemble(name, *e) for e in run.some(ENSEMBLES))
        )
