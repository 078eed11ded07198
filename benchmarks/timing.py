"""The clock, and the tables that it fills."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

PAUSE = 0.1  # Seconds. A library's idle threads spin for a while, and would slow the next one.
TURN = 0.1  # Seconds for which a library runs in each round.
SLICES = (
    5  # Calls of one library need no pause, so they swap this often in a turn, and share noise.
)
LONG = 1  # Seconds. A call that takes longer is timed once in each round.
HOPELESS = 3  # A library's way that is this much slower than its best gets no further round.

Call = Callable[[], Any]


class Run(NamedTuple):
    """How thoroughly to measure."""

    rounds: int
    smoke: bool

    def some[Size](self, sizes: Sequence[Size]) -> Sequence[Size]:
        """All of the sizes or, only to show that the code runs, the first."""
        return sizes[:1] if self.smoke else sizes


def time_turn(run: Call, seconds: float, calls: int) -> list[float]:
    """At least so many calls, unless they are long, after one to warm up."""
    run()
    durations: list[float] = []
    while sum(durations) < seconds or (len(durations) < calls and min(durations, default=0) < LONG):
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations


def time_round(calls: Sequence[Call], *, libraries: bool) -> list[float]:
    """The median of each call, in milliseconds."""
    durations: list[list[float]] = [[] for _ in calls]
    for number in range(1 if libraries else SLICES):
        for call, own in zip(calls, durations, strict=True):
            if libraries:
                time.sleep(PAUSE)
                own += time_turn(call, TURN, 3)
            elif not number or sum(own) < TURN or (number < 3 and own[0] < LONG):
                own += time_turn(call, TURN / SLICES, 1)
    return [1e3 * statistics.median(own) for own in durations]


def best_times(
    calls: Iterable[tuple[str, Call]], rounds: int, *, libraries: bool = False
) -> dict[str, float]:
    """The best round of each name. `libraries` says that not all calls are JAX's."""
    calls, best = list(calls), {}
    for _ in range(rounds):
        times = time_round([call for _, call in calls], libraries=libraries)
        for (name, _), taken in zip(calls, times, strict=True):
            best[name] = min(best.get(name, np.inf), taken)
        calls = [way for way, t in zip(calls, times, strict=True) if t <= HOPELESS * best[way[0]]]
    return best


def jitted(function: Callable[..., Any], *operands: Any) -> Call:
    """A call of a compiled function on operands that are already on the device."""
    compiled, operands = jax.jit(function), jax.device_put(operands)
    return lambda: jax.block_until_ready(compiled(*operands))


def training(function: Callable[..., Any], primals: tuple[Any, ...], *others: Any) -> Call:
    """`function(*primals, *others)`, and the gradients of `primals` for random cotangents."""

    def both_passes(primals: Any, cotangents: Any, others: Any) -> Any:
        results, pull_back = jax.vjp(lambda *args: function(*args, *others), *primals)
        # An integer's gradient is a float0, which would send every call through JAX's slow path.
        return results, [d for d in jax.tree.leaves(pull_back(cotangents)) if d.dtype != jax.float0]

    rng, types = np.random.default_rng(0), jax.eval_shape(function, *primals, *others)
    cotangents = jax.tree.map(lambda t: rng.standard_normal(t.shape).astype(t.dtype), types)
    return jitted(both_passes, primals, cotangents, others)


def print_heading(title: str, labels: Iterable[str], figures: Iterable[str]) -> None:
    labels, figures = list(labels), list(figures)
    print(f"\n{title}\n")
    print_row(*labels, *figures)
    print_row(*["---"] * len(labels), *["---:"] * len(figures))


def print_row(*cells: Any) -> None:
    texts = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)
