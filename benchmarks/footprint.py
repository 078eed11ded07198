"""What is not throughput: memory, compilation, and growth with the length."""

import concurrent.futures
import functools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import psutil
from jax import Array

import jaxrnn
from benchmarks.timing import Run, best_times, jitted, print_heading, print_row
from benchmarks.work import Shape

LONG = Shape(16, 4000, 64, 128)


def final_h(cell: jaxrnn.Cell, inputs: Array, **options: Any) -> Array:
    return jax.tree.leaves(jaxrnn.scan(cell, inputs, **options)[0])[-1].sum()


def problem(kind: type[jaxrnn.Cell], shape: Shape) -> tuple[jaxrnn.Cell, np.ndarray]:
    """Drawn in NumPy, so that it compiles nothing."""
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    columns = kind.num_gates * shape.hidden
    w_x, w_h = (draw((rows, columns)) / rows**0.5 for rows in shape[2:])
    return kind(w_x, w_h, draw(columns)), draw(shape[:3])


def megabytes(function: Callable[..., Any], *operands: Any) -> float:
    return jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes / 1e6


def print_memory(run: Run) -> None:
    cell, inputs = problem(jaxrnn.LSTMCell, LONG._replace(time=200) if run.smoke else LONG)
    layer = nn.RNN(nn.OptimizedLSTMCell(LONG.hidden), return_carry=True)
    params = layer.init(jax.random.key(0), inputs[:, :1])
    steps = {
        "Flax": (jax.grad(lambda *args: layer.apply(*args)[0][1].sum()), params),
        "jaxrnn": (jax.grad(final_h), cell),
        "`checkpoint_every=64`": (jax.grad(functools.partial(final_h, checkpoint_every=64)), cell),
    }
    sizes = {name: megabytes(*step, inputs) for name, step in steps.items()}
    times = best_times([(name, jitted(*step, inputs)) for name, step in steps.items()], run.rounds)
    title = f"an LSTM's gradient at {LONG}, with a loss on the final carry"
    print_heading(title, [""], ["megabytes", "share of Flax's", "milliseconds"])
    for name, size in sizes.items():
        print_row(name, size, f"{size / sizes['Flax']:.2f}", times[name])


def print_length(run: Run) -> None:
    print_heading("a GRU's gradient, per step", ["shape"], ["microseconds", "bytes"])
    for steps in run.some([1_000, 10_000, 100_000]):
        shape = Shape(4, steps, 20, 50)
        step = jax.grad(final_h), *problem(jaxrnn.GRUCell, shape)
        (taken,) = best_times([("", jitted(*step))], run.rounds).values()
        print_row(shape, 1e3 * taken / steps, round(1e6 * megabytes(*step) / steps))


def first_calls(implementation: str, shapes: list[Shape]) -> tuple[list[float], float]:
    """The seconds of the first training step at each shape, and the megabytes gained meanwhile."""
    train = jax.jit(jax.grad(functools.partial(final_h, implementation=implementation), (0, 1)))
    jax.jit(lambda x: x + 1)(0).block_until_ready()  # JAX's own start.
    before, seconds = psutil.Process().memory_info().rss, []
    for shape in shapes:
        operands, start = problem(jaxrnn.LSTMCell, shape), time.perf_counter()
        jax.block_until_ready(train(*operands))
        seconds.append(time.perf_counter() - start)
    return seconds, (psutil.Process().memory_info().rss - before) / 1e6


def print_compilation(run: Run) -> None:
    shapes = [Shape(8, 50, 39, 100), Shape(11, 70, 39, 100)]
    shapes += [Shape(1 + n % 7, 10 + n, 20, 20 + n) for n in run.some(range(198))]
    figures = ["first call, s", "new batch and length, s", "new widths, s"]
    figures.append(f"megabytes after {len(shapes)} shapes")
    print_heading("an LSTM's training step in a new process", ["implementation"], figures)
    for implementation in "kernel", "xla":
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as fresh:
            seconds, gained = fresh.submit(first_calls, implementation, shapes).result()
        print_row(implementation, *seconds[:2], float(np.median(seconds[2:])), round(gained))
