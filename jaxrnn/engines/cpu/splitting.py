"""Chooses how a call's work is split over the cores.

Tasks take ranges of rows and never meet, but each reads all the weights at every step, and keeps
totals of its own. The members of a task's team split the weights instead, and meet at every
product. So small cells get tasks, and large cells with few rows get teams.
"""

import os
from typing import NamedTuple

import jax

from jaxrnn.engines.cpu.handler import Kernel, Sizes
from jaxrnn.engines.cpu.totals import FOLD_CHUNKS
from jaxrnn.graphs.flat import is_elementwise
from jaxrnn.graphs.program import Program, Rate

WORKER_WORK = 1_000_000  # Waking a thread costs about as much as this many multiply-adds.
MEMBER_WEIGHTS = 32_768  # A meeting costs about as much as reading this many weights.
ELEMENTWISE_WORK = 4  # On average, an elementwise operation costs this many multiply-adds.
LARGEST_TEAM = 16
FULL_SPEED_ROWS = 4  # With fewer rows, a product waits for its weights and takes no less time.
GRADIENT_TOKENS = 128  # A task with fewer spends too much of its time on its own totals.
TASKS_FLOATS = 2**25  # All tasks may keep this many, or half as many as the sequences hold.


class Cost(NamedTuple):
    """What a kernel does and needs.

    Attributes:
        work: For each token, in multiply-adds.
        weights: How many its products have.
        recurrent: How many of those are in the products of its steps.
        task_floats: The memory of each task.
        token_floats: That of each step of each row.
        summed_chunk: How many tokens are added to the totals at a time. 0 if there are none.
    """

    work: int
    weights: int
    recurrent: int
    task_floats: int = 0
    token_floats: int = 0
    summed_chunk: int = 0

    @classmethod
    def of(cls, program: Program, kernel: Kernel, chunk_tokens: int) -> "Cost":
        rates = program.rates()
        matrices = {one: one.operands[1].size for one in rates if one.op == "product"}
        recurrent = sum(size for one, size in matrices.items() if rates[one] is Rate.STEP)
        weights, summed = sum(matrices.values()), sum(one.size for one in program.sums)
        work = weights + summed + ELEMENTWISE_WORK * sum(n.size for n in rates if is_elementwise(n))
        buffers = jax.tree.leaves((kernel.operands, kernel.results))
        floats = (
            sum(b.floats_per_part for b in buffers if a in b.shape) for a in ("tasks", "time")
        )
        return cls(work, weights, recurrent, *floats, chunk_tokens if summed else 0)

    @property
    def step_members(self) -> int:
        """The most members that it pays to share a step among."""
        return max(1, min(self.recurrent // MEMBER_WEIGHTS, LARGEST_TEAM))


def count_cores() -> int:
    """Those that this process may use, but no more than XLA's pool has threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [os.environ.get(name, "") for name in ("PJRT_NPROC", "NPROC")]  # As XLA reads them.
    pool = next((int(limit) for limit in limits if limit.strip().isdecimal()), cores)
    return max(1, min(cores or 1, pool or 1))


def choose_sizes(time: int, rows: int, cost: Cost) -> Sizes:
    work, frames = time * max(rows, FULL_SPEED_ROWS) * cost.work, time * rows
    workers = max(1, min(count_cores(), work // WORKER_WORK))

    # The more weights a task has to read, the more rows it wants to use them for.
    tasks = rows // max(1, min(cost.recurrent // (2 * MEMBER_WEIGHTS), 32))
    if cost.summed_chunk:
        tasks = min(tasks, frames // GRADIENT_TOKENS)
    affordable = max(TASKS_FLOATS, frames * cost.token_floats // 2) // max(1, cost.task_floats)
    tasks = max(1, min(max(tasks, workers // cost.step_members), rows, workers, affordable))
    members = max(1, min(workers // tasks, 4 * cost.weights // MEMBER_WEIGHTS, LARGEST_TEAM))

    # Packed weights are a quarter faster to read for one row, and a twentieth for many.
    packs, folds = time * (rows + 16) >= 512, 0 < FOLD_CHUNKS * cost.summed_chunk < frames
    return Sizes(time, rows, tasks, members, int(packs), int(folds))
