"""Holds each engine against the oracle, and against its own first answer to expose races."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from benchmarks.gpu import oracle
from benchmarks.timing import jitted, print_heading, print_row
from benchmarks.work import Shape

REPEATS = 30
# As a share of an array's largest value. On a GPU, float32 is multiplied as TF32: the digits of
# float16, but often cut short instead of rounded.
TOLERANCES = {"float32": 1e-2, "float16": 5e-3, "bfloat16": 3e-2}


class Case(NamedTuple):
    """A `ragged` case has lengths, holes and resets, and NaN at every step that is not live."""

    cell: str
    dtype: str
    shape: Shape
    ragged: bool = True
    reverse: bool = False

    def __str__(self) -> str:
        notes = ["ragged"] * self.ragged + ["reverse"] * self.reverse
        return " ".join([self.cell, self.dtype, f"({self.shape})", *notes])


# Between them, every way in which the kernel spreads a cell over the chip.
CASES = [
    Case("gru", "bfloat16", Shape(3, 1, 5, 20)),
    Case("lstm", "float16", Shape(8, 300, 24, 64), ragged=False),
    Case("gru", "bfloat16", Shape(1100, 33, 24, 100), reverse=True),  # More blocks than processors.
    Case("lstm", "bfloat16", Shape(37, 100, 24, 128)),
    Case("gru", "float32", Shape(37, 100, 24, 128)),
    Case("lstm", "float32", Shape(37, 100, 24, 100), reverse=True),  # Clusters of 2,
    Case("gru_before", "float16", Shape(37, 100, 24, 150)),  # of 3,
    Case("lstm", "bfloat16", Shape(300, 50, 24, 256)),  # of 4,
    Case("gru", "float16", Shape(13, 200, 24, 256), ragged=False, reverse=True),
    Case("lstm", "float32", Shape(37, 100, 24, 150)),  # of 6,
    Case("gru", "float32", Shape(37, 100, 24, 250), reverse=True),  # and of 8.
    Case("lstm", "float32", Shape(150, 50, 24, 256)),
]
TINY = [
    Case("lstm", "bfloat16", Shape(3, 6, 2, 5), reverse=True),
    Case("gru_before", "float32", Shape(3, 4, 2, 5)),
]


class Problem:
    """Random arrays for a case, in the order of `oracle.both_passes`."""

    def __init__(self, case: Case) -> None:
        rng, (batch, time, features, hidden) = np.random.default_rng(0), case.shape
        gates, parts = (4, 2) if case.cell == "lstm" else (3, 1)
        self.case, self.flags = case, {}
        self.live, self.reset = np.ones((batch, time), bool), np.zeros((batch, time), bool)
        if case.ragged:
            lengths = np.r_[time, 0, rng.integers(0, time + 1, batch - 2)]
            mask, reset = rng.random((batch, time)) < 0.9, rng.random((batch, time)) < 0.1
            self.flags = {"seq_lengths": lengths, "mask": mask, "reset": reset}
            inside = np.arange(time) < lengths[:, None]
            self.live, self.reset = inside & mask, inside & reset

        def normal(*size: int, scale: float = 1) -> np.ndarray:
            return (scale * rng.standard_normal(size)).astype(np.float32)

        def sequences(width: int) -> np.ndarray:
            values = np.where(self.live[..., None], normal(batch, time, width), np.nan)
            return values.astype(jnp.dtype(case.dtype))

        weights = [normal(rows, gates * hidden, scale=rows**-0.5) for rows in (features, hidden)]
        biases = [normal(gates * hidden, scale=0.3) for _ in range(2)]
        carry, d_carry = ([normal(batch, hidden) for _ in range(parts)] for _ in range(2))
        self.primals = [*weights, *biases, *carry, sequences(features)]
        self.cotangents = [*d_carry, sequences(hidden)]

    def expected(self) -> list[np.ndarray]:
        arrays = self.primals, self.cotangents, self.live, self.reset
        return oracle.both_passes(self.case.cell, *arrays, reverse=self.case.reverse)

    def call(self, implementation: Any) -> Callable[[], list[jax.Array]]:
        case = self.case

        def scan(primals: list[Any], flags: dict[str, Any]) -> list[jax.Array]:
            weights, (*carry, inputs) = primals[:4], primals[4:]
            if case.cell == "lstm":
                cell, initial = jaxrnn.LSTMCell(*weights), tuple(carry)
            else:
                cell, initial = jaxrnn.GRUCell(*weights, reset_after=case.cell == "gru"), carry[0]
            options = {"reverse": case.reverse, "implementation": implementation, **flags}
            return jax.tree.leaves(jaxrnn.scan(cell, inputs, initial_carry=initial, **options))

        def both_passes(primals: list[Any], cotangents: list[Any], flags: Any) -> list[jax.Array]:
            results, pull_back = jax.vjp(lambda primals: scan(primals, flags), primals)
            return results + pull_back(cotangents)[0]

        return jitted(both_passes, self.primals, self.cotangents, self.flags)


def difference(got: list[Any], expected: list[Any]) -> float:
    """The largest, as a share of its array's largest value. NaN anywhere gives NaN."""
    pairs = zip(*jax.tree.map(lambda a: np.asarray(a, np.float64), (got, expected)), strict=True)
    return float(np.max([np.abs(one - other).max() / np.abs(other).max() for one, other in pairs]))


def first_answers(calls: list[Callable[[], Any]]) -> list[Any]:
    """Each call's result, or the error with which it was refused. They compile side by side."""

    def answer(call: Callable[[], Any]) -> Any:
        try:
            return call()
        except NotImplementedError as refusal:
            return refusal

    with ThreadPoolExecutor() as pool:
        return list(pool.map(answer, calls))


def print_table(
    cases: list[Case], implementations: list[str], make: Callable[[Case], Any] = Problem
) -> list[str]:
    """Returns the failures. Each engine has finished before the next begins."""
    title = f"Largest error in values and gradients, and changed answers in {REPEATS} repeats"
    labels = "engine", "cell, dtype (batch, time, features, hidden)"
    print_heading(title, labels, ["error", "allowed", "changed"])
    problems, failures = list(map(make, cases)), []
    expected = [problem.expected() for problem in problems]
    for name in implementations:
        calls = [problem.call(name) for problem in problems]
        for case, call, got, wanted in zip(
            cases, calls, first_answers(calls), expected, strict=True
        ):
            if isinstance(got, NotImplementedError):
                failures.append(f"{name}, {case}: {got}")
                continue
            error, allowed, first = difference(got, wanted), TOLERANCES[case.dtype], _bits(got)
            changed = sum(_bits(call()) != first for _ in range(REPEATS))
            print_row(name, case, error, allowed, changed)
            if not error <= allowed:
                failures.append(f"{name}, {case}: the error is {error:.3g}")
            if changed:
                failures.append(f"{name}, {case}: {changed} repeats gave another answer")
    return failures


def _bits(arrays: list[jax.Array]) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in arrays]
