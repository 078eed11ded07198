"""Times jaxrnn, Flax, PyTorch and ONNX Runtime in turn on the same work: `python -m benchmarks`."""

import argparse
import os
import platform
import statistics
from importlib.metadata import version
from typing import get_args

import jax
import numpy as np

from benchmarks import operators, transforms
from benchmarks import options as cell_options
from benchmarks.libraries import PEERS, Runner, with_jaxrnn
from benchmarks.timing import best_times, print_heading, print_row
from benchmarks.work import GATES, SHAPES, Shape, Task, Work, random_shapes

FEATURES = {
    "options": cell_options.print_table,
    "operators": operators.print_operators,
    "transforms": transforms.print_table,
    "helpers": operators.print_ragged_helpers,
}


def check_agreement(runners: list[tuple[str, Runner]]) -> None:
    """Raises unless all compute what the first does, to 1e-4 of the largest value."""
    (_, first), *others = runners
    expected = [np.asarray(array) for array in first.read(first.run())]
    for name, runner in others:
        for got, wanted in zip(runner.read(runner.run()), expected, strict=True):
            tolerance = 1e-4 * np.abs(wanted).max()
            np.testing.assert_allclose(got, wanted, 0, tolerance, equal_nan=False, err_msg=name)


def measure(work: Work, implementation: str, rounds: int) -> dict[str, float]:
    """Each library's best round, in its best way to do the work."""
    runners = [("jaxrnn", runner) for runner in with_jaxrnn(work, implementation)]
    runners += [(name, runner) for name, make in PEERS.items() for runner in make(work)]
    check_agreement(runners)
    return best_times([(name, runner.run) for name, runner in runners], rounds)


def print_table(task: Task, shapes: list[Shape], options: argparse.Namespace) -> None:
    speedups: dict[str, list[float]] = {cell: [] for cell in options.cells}
    for cell in options.cells:
        for shape in shapes:
            times = measure(Work.draw(cell, task, shape), options.implementation, options.rounds)
            if not any(speedups.values()):
                labels = "cell", "batch, time, features, hidden"
                print_heading(f"{task}, in milliseconds", labels, [*times, "speed-up"])
            ours, *peers = times.values()
            speedups[cell].append(min(peers) / ours)
            print_row(cell.upper(), shape, *times.values(), f"{speedups[cell][-1]:.2f}")

    everything = [value for values in speedups.values() for value in values]
    means = ", ".join(
        f"{c.upper()} {statistics.geometric_mean(s):.2f}" for c, s in speedups.items()
    )
    print(f"\nSpeed-up over the best peer: {statistics.geometric_mean(everything):.2f} as a")
    print(f"geometric mean ({means}); the lowest is {min(everything):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    tasks = [*get_args(Task), *FEATURES]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--cells", nargs="+", choices=list(GATES), default=list(GATES))
    parser.add_argument("--implementation", choices=["auto", "kernel", "xla"], default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    which = parser.add_mutually_exclusive_group()
    sizes = ("BATCH", "TIME", "FEATURES", "HIDDEN")
    which.add_argument("--shape", nargs=4, type=int, action="append", metavar=sizes)
    which.add_argument("--random", type=int, metavar="SEED", help="draw eight fresh shapes")
    options = parser.parse_args()

    shapes = [Shape(*sizes) for sizes in options.shape] if options.shape else SHAPES
    if options.random is not None:
        shapes = random_shapes(len(SHAPES), options.random)
    jax.config.update("jax_platforms", "cpu")
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("jax", "flax", "torch", "onnxruntime")
    )
    print(f"{platform.machine()}, {os.cpu_count()} cores; {versions}")
    for task in options.tasks:
        if task in FEATURES:
            FEATURES[task](options.rounds)
        else:
            print_table(task, shapes, options)


if __name__ == "__main__":
    main()
