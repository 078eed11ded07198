"""Calls that leave work out, or share it in another way."""

import functools

import jax
import numpy as np
from jax import Array

import jaxrnn
from benchmarks.composition import KEY, outputs
from benchmarks.options import SHAPES
from benchmarks.timing import Call, Run, best_times, jitted, print_heading, print_row, training
from benchmarks.work import Shape

ONE_ROW = [
    Shape(1, 1000, 8, 16),
    Shape(1, 300, 40, 50),
    Shape(1, 500, 64, 64),
    Shape(1, 200, 128, 128),
]


def speedup(slow: Call, fast: Call, run: Run) -> float:
    times = best_times(enumerate([slow, fast]), run.rounds)
    return times[0] / times[1]


def draw(shape: Shape) -> tuple[jaxrnn.Bidirectional, Array]:
    cells = (jaxrnn.LSTMCell.init(key, *shape[2:]) for key in jax.random.split(KEY))
    return jaxrnn.Bidirectional(*cells), jax.random.normal(KEY, shape[:3])


def halves_in_turn(layer: jaxrnn.Bidirectional, inputs: Array) -> Array:
    halves = outputs(layer.forward, inputs), outputs(layer.backward, inputs, reverse=True)
    return jax.numpy.concatenate(halves, axis=-1)


def print_tables(run: Run) -> None:
    label, shapes = ["batch, time, features, hidden"], run.some(SHAPES)
    print_heading("an LSTM's speed-up with frozen weights, in training", label, map(str, shapes))
    figures = []
    for layer, inputs in map(draw, shapes):
        frozen = training(lambda inputs, cell: outputs(cell, inputs), (inputs,), layer.forward)
        figures.append(speedup(training(outputs, (layer.forward, inputs)), frozen, run))
    print_row("the inputs' gradient alone, over both", *figures)

    shapes = run.some(ONE_ROW)
    print_heading("a bidirectional LSTM, over its two halves in turn", label, map(str, shapes))
    figures = []
    for operands in map(draw, shapes):
        ways = (lambda f, o=operands: jitted(f, *o), functools.partial(training, primals=operands))
        figures.append([speedup(way(halves_in_turn), way(outputs), run) for way in ways])
    for task, row in zip(["forward", "training"], np.transpose(figures), strict=True):
        print_row(task, *row)
