"""Times the kernel and the scan beside PyTorch, which calls cuDNN, and Flax."""

import dataclasses
import time
from typing import Any, NamedTuple, get_args

import torch

from benchmarks.gpu.checks import difference, first_answers
from benchmarks.libraries import Runner, with_flax, with_jaxrnn, with_pytorch
from benchmarks.timing import best_times, print_heading, print_row
from benchmarks.work import GATES, Shape, Task, Work

ROUNDS = 2
TOLERANCE = 3e-2  # Between libraries. In float16, the peers round their carries and sums too.
KERNEL_HIDDEN = 256  # Above this, the kernel is expected to refuse.
COLUMNS = ["kernel", "xla", "PyTorch", "PyTorch packed", "Flax"]


class Load(NamedTuple):
    dtype: str
    shape: Shape
    cells: tuple[str, ...] = tuple(GATES)


# cuDNN is at its best in float16. The most telling come first, in case time runs out.
LOADS = [
    Load("float16", Shape(32, 512, 128, 128)),
    Load("float16", Shape(128, 256, 256, 256)),
    Load("float16", Shape(8, 1024, 64, 64)),
    Load("float16", Shape(64, 128, 512, 512)),
    Load("float16", Shape(256, 128, 128, 128)),
    Load("float32", Shape(32, 512, 128, 128)),
    Load("float32", Shape(128, 256, 256, 256)),
    Load("float16", Shape(16, 1024, 256, 256)),
]
TINY = [Load("float16", Shape(3, 5, 2, 4), ("gru",))]


def draw(cell: str, task: Task, load: Load) -> Work:
    work = Work.draw(cell, task, load.shape)
    names = "w_x", "w_h", "b_x", "b_h", "inputs", "cotangent"
    return dataclasses.replace(work, **{n: getattr(work, n).astype(load.dtype) for n in names})


def runners(work: Work, implementations: list[str], device: str) -> dict[str, Runner]:
    def finishing(runner: Runner) -> Runner:
        def run() -> Any:
            result = runner.run()
            torch.get_device_module(device).synchronize()
            return result

        return runner._replace(run=run)

    *packed, padded = map(finishing, with_pytorch(work, device))
    found = {name: next(with_jaxrnn(work, name)) for name in implementations}
    found |= {"PyTorch": padded, "Flax": next(with_flax(work))}
    return found | ({"PyTorch packed": packed[0]} if packed else {})


def print_table(loads: list[Load], ours: list[str], device: str, deadline: float) -> list[str]:
    """Returns the failures. No load is begun after `deadline`, on the monotonic clock."""
    title = "Milliseconds, and the speed-up of our faster engine over each peer's faster way"
    labels = "task", "cell", "dtype", "batch, time, features, hidden"
    print_heading(title, labels, [*COLUMNS, "over PyTorch", "over Flax"])
    failures = []
    for load in loads:
        if time.monotonic() > deadline:
            print_row("out of time", "", load.dtype, load.shape)
            continue
        works = [draw(cell, task, load) for cell in load.cells for task in get_args(Task)]
        rows = [runners(work, ours, device) for work in works]
        # Not PyTorch: its wait for the whole GPU would break a graph that XLA is recording.
        in_jax = [row[name].run for row in rows for name in [*ours, "Flax"]]
        compiled = dict(zip(in_jax, first_answers(in_jax), strict=True))
        for work, row in zip(works, rows, strict=True):
            label = work.task, work.cell, load.dtype, load.shape
            answers = {
                n: compiled[run] if run in compiled else run() for n, (run, _) in row.items()
            }
            sound, faults = compare(row, answers, load.shape.hidden)
            failures += [f"{' '.join(map(str, label))}: {fault}" for fault in faults]
            times = best_times([(name, row[name].run) for name in sound], ROUNDS, libraries=True)
            print_row(*label, *(times.get(name, "") for name in COLUMNS), *_speedups(times, ours))
    return failures


def compare(
    row: dict[str, Runner], answers: dict[str, Any], hidden: int
) -> tuple[list[str], list[str]]:
    """The names of those that compute what the scan does, and what is wrong with the others."""
    expected, sound, faults = row["xla"].read(answers["xla"]), [], []
    for name, answer in answers.items():
        if isinstance(answer, NotImplementedError):
            if hidden <= KERNEL_HIDDEN:
                faults.append(str(answer))
        elif (error := difference(row[name].read(answer), expected)) <= TOLERANCE:
            sound.append(name)
        else:
            faults.append(f"{name} differs from the scan by {error:.3g}")
    return sound, faults


def _speedups(times: dict[str, float], ours: list[str]) -> list[float]:
    def best(*names: str) -> float:
        return min((times[name] for name in names if name in times), default=float("nan"))

    return [best("PyTorch", "PyTorch packed") / best(*ours), best("Flax") / best(*ours)]
