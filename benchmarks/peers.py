"""One layer beside the best of Flax, PyTorch and ONNX Runtime."""

import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks.libraries import PEERS, Runner, with_jaxrnn
from benchmarks.timing import Run, best_times, print_heading, print_row
from benchmarks.work import Shape, Work

Speedups = dict[str, dict[Shape, float]]  # For each cell.


def check_agreement(runners: list[tuple[str, Runner]]) -> None:
    """Raises unless all compute what the first does, to 1e-4 of the largest value."""
    (_, first), *others = runners
    expected = [np.asarray(array) for array in first.read(first.run())]
    for name, runner in others:
        for got, wanted in zip(runner.read(runner.run()), expected, strict=True):
            tolerance = 1e-4 * np.abs(wanted).max()
            np.testing.assert_allclose(got, wanted, 0, tolerance, equal_nan=False, err_msg=name)


def measure(task: str, cell: str, shape: Shape, rounds: int) -> dict[str, float]:
    """Each library's best round, in its best way. The task "xla" trains our scan beside Flax."""
    implementation, rivals = ("xla", ["Flax"]) if task == "xla" else ("auto", PEERS)
    work = Work.draw(cell, "training" if task == "xla" else task, shape)
    runners = [("jaxrnn", runner) for runner in with_jaxrnn(work, implementation)]
    runners += [(name, runner) for name in rivals for runner in PEERS[name](work)]
    check_agreement(runners)
    return best_times([(name, runner.run) for name, runner in runners], rounds, libraries=True)


def print_table(task: str, cells: Sequence[str], shapes: Sequence[Shape], run: Run) -> Speedups:
    speedups: Speedups = {cell: {} for cell in cells}
    for cell in cells:
        for shape in run.some(shapes):
            times = measure(task, cell, shape, run.rounds)
            if not any(speedups.values()):
                labels = "cell", "batch, time, features, hidden"
                print_heading(f"{task}, in milliseconds", labels, [*times, "speed-up"])
            ours, *peers = times.values()
            speedups[cell][shape] = min(peers) / ours
            print_row(cell.upper(), shape, *times.values(), f"{speedups[cell][shape]:.2f}")

    every = [value for values in speedups.values() for value in values.values()]
    means = (
        f"{c.upper()} {statistics.geometric_mean(s.values()):.2f}" for c, s in speedups.items()
    )
    print(f"\nSpeed-up over the best peer: {statistics.geometric_mean(every):.2f} as a")
    print(f"geometric mean ({', '.join(means)}); the lowest is {min(every):.2f}.")
    return speedups
