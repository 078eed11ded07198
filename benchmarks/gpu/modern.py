"""Checks and times the modern cells. On a GPU, the linear ones run in parallel over time."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from benchmarks import modern, modern_math
from benchmarks.gpu import checks
from benchmarks.gpu.checks import Case, difference, first_answers
from benchmarks.gpu.speed import ROUNDS, TOLERANCE
from benchmarks.modern_math import MATH, Linear
from benchmarks.timing import best_times, jitted, print_heading, print_row
from benchmarks.work import Shape

Load = tuple[str, Shape]

_LINEAR = [name for name, math in MATH.items() if isinstance(math, Linear)]
CASES = [
    Case(name, "float32", Shape(13, 1001 if name in _LINEAR else 40, 36, 36), reverse=bool(n % 2))
    for n, name in enumerate(MATH)
]
LOADS = [(name, Shape(32, 512, 128, 128)) for name in MATH]
LOADS += [(name, Shape(4, 8192, 256, 256)) for name in _LINEAR]
TINY_CASES = [Case("RGLRUCell", "float32", Shape(3, 9, 8, 8), reverse=True)]
TINY_LOADS = [("MinGRUCell", Shape(2, 3, 4, 4))]
COLUMNS = ["jaxrnn", "lax.scan", "associative_scan"]


class Problem:
    """Rows with lengths and resets, and NaN in the padding."""

    def __init__(self, case: Case) -> None:
        rng, (batch, steps, *_) = np.random.default_rng(1), case.shape
        self.case, (self.cell, inputs) = case, modern.draw(case.cell, case.shape)
        self.lengths = np.r_[steps, 0, rng.integers(0, steps + 1, batch - 2)]
        self.live = (np.arange(steps) < self.lengths[:, None])[..., None]
        self.reset = rng.random((batch, steps)) < 0.1
        cotangent = rng.standard_normal((batch, steps, self.cell.out_features), np.float32)
        self.inputs, self.cotangent = (np.where(self.live, a, np.nan) for a in (inputs, cotangent))

    def expected(self) -> list[np.ndarray]:
        """From the plain math in float64."""

        def scan(cell: Any, inputs: jax.Array) -> jax.Array:
            if not self.case.reverse:
                return modern_math.run(cell, inputs, self.reset)
            # Read from the end, a reset comes one step later, and one keeps the padding out.
            after = np.roll(self.reset | ~self.live[..., 0], -1, axis=1)
            return modern_math.run(cell, inputs[:, ::-1], after[:, ::-1])[:, ::-1]

        arrays = self.cell, self.inputs, self.cotangent
        with jax.enable_x64():
            wide = jax.tree.map(lambda array: np.nan_to_num(np.float64(array)), arrays)
            return jax.device_get(_both(lambda *a: jnp.where(self.live, scan(*a), 0), *wide)())

    def call(self, implementation: Any) -> Callable[[], list[jax.Array]]:
        options = {"seq_lengths": self.lengths, "reset": self.reset, "reverse": self.case.reverse}

        def scan(cell: Any, inputs: jax.Array) -> jax.Array:
            return jaxrnn.scan(cell, inputs, implementation=implementation, **options)[1]

        return _both(scan, self.cell, self.inputs, self.cotangent)


def _both(scan: Callable[..., jax.Array], *arrays: Any) -> Callable[[], list[jax.Array]]:
    def both_passes(cell: Any, inputs: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        with jax.default_matmul_precision("highest"):  # A norm magnifies TF32's rounding.
            outputs, pull_back = jax.vjp(scan, cell, inputs)
            return jax.tree.leaves((outputs, pull_back(cotangent)))

    return jitted(both_passes, *arrays)


def print_checks(cases: list[Case]) -> list[str]:
    """Returns the failures."""
    return checks.print_table(cases, ["auto"], Problem)


def print_speed(loads: list[Load], deadline: float) -> list[str]:
    """Returns the failures. No load is begun after `deadline`, on the monotonic clock."""
    title = "Milliseconds of training in float32, beside the same math in plain JAX"
    print_heading(title, ["cell", modern.LABEL], [*COLUMNS, "speed-up"])
    failures = []
    for name, shape in loads:
        if time.monotonic() > deadline:
            print_row("out of time", shape)
            continue
        calls = modern.training_calls(name, shape)
        ours, *others = map(jax.tree.leaves, first_answers(list(calls.values())))
        errors = [difference(ours, theirs) for theirs in others]
        if not np.max(errors) <= TOLERANCE:
            failures.append(f"{name} ({shape}) differs from plain JAX by {np.max(errors):.3g}")
            continue
        times = best_times(calls.items(), ROUNDS)
        print_row(name, shape, *(times.get(way, "") for way in COLUMNS), modern.speedup(times))
    return failures
