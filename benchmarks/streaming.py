"""`step` beside a Flax cell: jitted alone, and inside a user's own `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

import jaxrnn
from benchmarks.timing import Run, best_times, jitted, print_heading, print_row, training
from benchmarks.transforms import CELLS
from benchmarks.work import Shape

SHAPES = [
    Shape(1, 100, 13, 32),
    Shape(1, 100, 80, 200),
    Shape(1, 100, 256, 700),
    Shape(12, 100, 39, 100),
    Shape(100, 30, 100, 300),
]


def loop(step: Callable[..., Any], weights: Any, carry: Any, frames: Array) -> Array:
    return lax.scan(functools.partial(step, weights), carry, frames)[1]


def print_table(run: Run) -> None:
    labels = "cell", "batch, time, features, hidden"
    figures = ["one step", "a loop, forward", "a loop, training"]
    print_heading("speed-up of `step` over a Flax cell", labels, figures)
    key = jax.random.key(0)
    for name, (ours, theirs) in CELLS.items():
        for shape in run.some(SHAPES):
            frames = jax.random.normal(key, (shape.time, shape.batch, shape.features))
            cell, module = ours.init(key, shape.features, shape.hidden), theirs(shape.hidden)
            carry, calls = module.initialize_carry(key, frames[0].shape), []
            params = module.init(key, carry, frames[0])
            for step, weights in (jaxrnn.step, cell), (module.apply, params):
                whole, operands = functools.partial(loop, step), (weights, carry, frames)
                calls += [jitted(step, weights, carry, frames[0]), jitted(whole, *operands)]
                calls += [training(whole, operands)]
            times = best_times(enumerate(calls), run.rounds)
            print_row(name, shape, *(f"{times[n + 3] / times[n]:.2f}" for n in range(3)))
