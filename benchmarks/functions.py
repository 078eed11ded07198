"""A `FunctionCell` beside `lax.scan` of the same step function."""

import concurrent.futures
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxrnn
from benchmarks.step_functions import FEATURES, FUNCTIONS, StepFunction
from benchmarks.timing import Call, Run, best_times, jitted, print_heading, print_row, training


class Size(NamedTuple):
    rows: int
    time: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SIZES = [Size(1, 200, 48), Size(4, 150, 72), Size(12, 100, 100), Size(40, 60, 160)]
LABEL = "rows, time, hidden"

Scan = Callable[[Any, Any, Array | None], Any]  # Of params, inputs and lengths.


def with_jaxrnn(function: StepFunction, size: Size) -> Scan:
    def scan(params: Any, inputs: Any, lengths: Array | None) -> Any:
        cell = jaxrnn.FunctionCell(function.step_fn, function.carry_fn, params, function.frame)
        if function.frame is not None:
            return jaxrnn.scan(cell, inputs, seq_lengths=lengths)
        starts = _starts(function, params, size)
        return jaxrnn.scan(cell, None, length=size.time, initial_carry=starts, seq_lengths=lengths)

    return scan


def with_lax(function: StepFunction, size: Size) -> Scan:
    """What a user would write. Its masking is the cheapest: NaN would get through to a gradient."""

    def scan_row(params: Any, start: Any, inputs: Any, length: Array | None) -> Any:
        step = functools.partial(function.plain_step_fn, params)
        if length is None:
            return lax.scan(step, start, inputs, length=size.time)

        def masked(carry: Any, frame: Any) -> Any:
            new, y = step(carry, frame[0])
            old = carry, jax.tree.map(jnp.zeros_like, y)
            return jax.tree.map(functools.partial(jnp.where, frame[1]), (new, y), old)

        return lax.scan(masked, start, (inputs, jnp.arange(size.time) < length))

    def scan(params: Any, inputs: Any, lengths: Array | None) -> Any:
        # Without inputs, rows differ only in their starts. Otherwise `vmap` may share what it can.
        start, axis = function.carry_fn(params), None
        if function.frame is None:
            start, axis = _starts(function, params, size), 0
        return jax.vmap(scan_row, (None, axis, 0, 0))(params, start, inputs, lengths)

    return scan


def _starts(function: StepFunction, params: Any, size: Size) -> Any:
    return jax.vmap(lambda: function.carry_fn(params), axis_size=size.rows)()


def draw(name: str, size: Size) -> tuple[StepFunction, Any]:
    function = FUNCTIONS[name](jax.random.key(0), size.hidden)
    return function, function.draw_inputs(np.random.default_rng(0), size[:2])


def both_tasks(scan: Scan, params: Any, inputs: Any, lengths: Any = None) -> list[Call]:
    """The forward pass, and training, which asks for the gradients of weights and inputs."""

    def differentiable(*operands: Any) -> list[Array]:
        return [a for a in jax.tree.leaves(scan(*operands)) if jnp.issubdtype(a.dtype, jnp.inexact)]

    forward = jitted(scan, params, inputs, lengths)
    return [forward, training(differentiable, (params, inputs), lengths)]


def ratios(above: list[Call], below: list[Call], run: Run) -> list[float]:
    """The time of each call above, over that of its counterpart below."""
    times = list(best_times(enumerate(above + below), run.rounds).values())
    return [times[index] / times[len(above) + index] for index in range(len(above))]


def speedups(name: str, size: Size, run: Run, *, ragged: bool = False) -> list[float]:
    function, inputs = draw(name, size)
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, size.time + 1, size.rows, np.int32) if ragged else None
    theirs, ours = (
        both_tasks(way(function, size), function.params, inputs, lengths)
        for way in (with_lax, with_jaxrnn)
    )
    return ratios(theirs, ours, run)


def pair(figures: Sequence[float]) -> str:
    return " / ".join(f"{figure:.2f}" for figure in figures)


def those(names: Sequence[str], *, on_kernel: bool) -> Iterator[str]:
    return (n for n in names if FUNCTIONS[n](jax.random.key(0), 8).on_kernel == on_kernel)


def print_speedups(run: Run, names: Sequence[str], sizes: Sequence[Size]) -> None:
    sizes, table = run.some(sizes), []
    print_heading("speed-up over `lax.scan`, forward / training", [LABEL], map(str, sizes))
    for name in run.some(list(those(names, on_kernel=True))):
        table.append([speedups(name, size, run) for size in sizes])
        print_row(name, *map(pair, table[-1]))
    if table:
        logs = np.log(table)  # [function, size, task]
        print_row("geometric mean", *map(pair, np.exp(logs.mean(0))))
        print_row("lowest", *map(pair, np.exp(logs.min(0))))
        mean, lowest = pair(np.exp(logs.mean((0, 1)))), pair(np.exp(logs.min((0, 1))))
        print(f"\nOver all sizes, the geometric mean is {mean}, and the lowest is {lowest}.")


def print_misses(run: Run, names: Sequence[str], sizes: Sequence[Size]) -> None:
    title = "off the kernel: time as a multiple of `lax.scan`'s, forward / training"
    print_heading(title, [LABEL], map(str, run.some(sizes)))
    for name in run.some(list(those(names, on_kernel=False))):
        for label, ragged in (name, False), (f"{name}, with lengths", True):
            found = (speedups(name, size, run, ragged=ragged) for size in run.some(sizes))
            print_row(label, *map(pair, map(np.reciprocal, found)))


def print_plain_lstm(run: Run, _: Sequence[str], sizes: Sequence[Size]) -> None:
    def built_in(cell: jaxrnn.LSTMCell, inputs: Array, _: None) -> Any:
        return jaxrnn.scan(cell, inputs)

    title = "an LSTM in plain JAX: time as a multiple of `LSTMCell`'s"
    print_heading(title, [LABEL], ["forward", "training"])
    for size in run.some(sizes):
        function, inputs = draw("lstm", size)
        cell = jaxrnn.LSTMCell(*np.split(function.params["w"], [FEATURES]), function.params["b"])
        plain = both_tasks(with_jaxrnn(function, size), function.params, inputs)
        print_row(size, *ratios(plain, both_tasks(built_in, cell, inputs), run))


def print_sampling(run: Run, _: Sequence[str], sizes: Sequence[Size]) -> None:
    def measure(steps: int, hidden: int) -> list[float]:
        function = FUNCTIONS["sampler"](jax.random.key(0), hidden)

        def by_hand(params: Any, keys: Array) -> Array:
            step = functools.partial(function.plain_step_fn, params)
            return lax.scan(step, function.carry_fn(params), keys)[1]["token"]

        keys = jax.random.split(jax.random.key(1), steps)
        ours = jitted(lambda *args: jaxrnn.scan(*args)[1]["token"], function.cell(), keys)
        times = best_times(enumerate([ours, jitted(by_hand, function.params, keys)]), run.rounds)
        return [1e3 * times[0] / steps, times[1] / times[0]]

    figures = ["microseconds a token", "speed-up over a hand-written `lax.scan`"]
    print_heading("sampling one row from two GRUs", ["time, hidden"], figures)
    for size in run.some(sizes):
        print_row(f"{size.time}, {size.hidden}", *measure(size.time, size.hidden))


def first_call(name: str, size: Size, task: int) -> float:
    """Seconds to trace, compile and run."""
    function, inputs = draw(name, size)
    jax.jit(lambda x: x + 1)(0).block_until_ready()  # JAX's own start.
    scan, start = with_jaxrnn(function, size), time.perf_counter()
    if task == 0:
        jitted(scan, function.params, inputs, None)()
    else:
        both_tasks(scan, function.params, inputs)[task]()
    return time.perf_counter() - start


def print_first_calls(run: Run, names: Sequence[str], sizes: Sequence[Size]) -> None:
    def in_a_new_process(*arguments: Any) -> float:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as fresh:
            return fresh.submit(first_call, *arguments).result()

    title, table = f"seconds of the first call in a new process, at {sizes[-1]}", []
    print_heading(title, ["function"], ["forward", "training"])
    for name in run.some(names):
        table.append([in_a_new_process(name, sizes[-1], task) for task in range(2)])
        print_row(name, *table[-1])
    print_row("median", *map(statistics.median, zip(*table, strict=True)))
    print_row("highest", *map(max, zip(*table, strict=True)))


TASKS = {
    "functions": print_speedups,
    "misses": print_misses,
    "plain-lstm": print_plain_lstm,
    "sampling": print_sampling,
    "first-call": print_first_calls,
}
