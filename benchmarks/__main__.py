"""Times jaxrnn, Flax, PyTorch and ONNX Runtime in turn on the same work: `python -m benchmarks`."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import (
    arithmetic,
    chart,
    composition,
    flax_rnn,
    footprint,
    functions,
    modern,
    operators,
    options,
    peers,
    savings,
    serving,
    streaming,
    timing,
    transforms,
)
from benchmarks.step_functions import FUNCTIONS, HEADS
from benchmarks.timing import Run
from benchmarks.work import GATES, SHAPES, Shape, random_shapes
from jaxrnn.engines.cpu import targets

BESIDE_PEERS = ["training", "ragged", "forward", "xla"]
OTHERS = {
    "peak": arithmetic.print_peak,
    "bfloat16": arithmetic.print_bfloat16,
    "streaming": streaming.print_table,
    "serving": serving.print_float32,
    "int8": serving.print_int8,
    "composition": composition.print_table,
    "savings": savings.print_tables,
    "modern": modern.print_table,
    "layer-norm": modern.print_layer_norm,
    "flax-rnn": flax_rnn.print_table,
    "options": options.print_table,
    "operators": operators.print_operators,
    "helpers": operators.print_ragged_helpers,
    "transforms": transforms.print_table,
    "memory": footprint.print_memory,
    "compilation": footprint.print_compilation,
    "length": footprint.print_length,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    tasks = [*BESIDE_PEERS, *OTHERS, *functions.TASKS]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--smoke", action="store_true", help="only show that everything runs")
    group = parser.add_argument_group(f"for the tasks {', '.join(BESIDE_PEERS)}")
    group.add_argument("--cells", nargs="+", choices=list(GATES), default=list(GATES))
    group.add_argument("--chart", type=Path, default="benchmark.svg", help="where to draw them")
    which = group.add_mutually_exclusive_group()
    sizes = ("BATCH", "TIME", "FEATURES", "HIDDEN")
    which.add_argument("--shape", nargs=4, type=int, action="append", metavar=sizes)
    which.add_argument("--random", type=int, metavar="SEED", help="draw sixteen fresh shapes")
    group = parser.add_argument_group(f"for the tasks {', '.join(functions.TASKS)}")
    group.add_argument("--functions", nargs="+", choices=list(FUNCTIONS), default=list(FUNCTIONS))
    sizes = ("ROWS", "TIME", "HIDDEN")
    group.add_argument("--size", nargs=3, type=int, action="append", metavar=sizes)
    given = parser.parse_args()
    if any(min(size) < 1 or size[-1] % HEADS for size in given.size or []):
        parser.error(f"--size takes positive numbers, and HIDDEN must be a multiple of {HEADS}")
    return given


def main() -> None:
    given = parse_arguments()
    run = Run(1 if given.smoke else given.rounds, given.smoke)
    if given.smoke:
        timing.PAUSE = timing.TURN = 0
    shapes = [Shape(*sizes) for sizes in given.shape] if given.shape else SHAPES
    if given.random is not None:
        shapes = random_shapes(16, given.random)

    jax.config.update("jax_platforms", "cpu")
    versions = ", ".join(f"{n} {version(n)}" for n in ("jax", "flax", "torch", "onnxruntime"))
    print(f"{platform.machine()}, {targets.host().name}, {os.cpu_count()} cores; {versions}")
    speedups = {
        task: peers.print_table(task, given.cells, shapes, run)
        for task in BESIDE_PEERS
        if task in given.tasks
    }
    speedups.pop("xla", None)
    if speedups:
        chart.draw(speedups, given.chart)
        print(f"\nThe chart is in {given.chart}.")
    for task, print_table in OTHERS.items():
        if task in given.tasks:
            print_table(run)
    sizes = [functions.Size(*size) for size in given.size] if given.size else functions.SIZES
    for task, print_table in functions.TASKS.items():
        if task in given.tasks:
            print_table(run, given.functions, sizes)


if __name__ == "__main__":
    main()
