"""Chooses how a call's work is split over the cores.

Tasks take ranges of rows and never meet, but each reads all the weights at every step, and keeps
gradients of its own. The members of a task's team split the weights instead, and meet at every
product. So small cells get tasks, and large cells with few rows get teams.
"""

import os
from typing import NamedTuple

import jax

from jaxrnn.cells import Cell
from jaxrnn.engines.cpu.handler import Sizes

WORKER_WORK = 1_000_000  # Waking a thread costs about as much as this many multiply-adds.
MEMBER_WEIGHTS = 32_768  # A meeting costs about as much as reading this many weights.
LARGEST_TEAM = 16
FULL_SPEED_ROWS = 4  # With fewer rows, a product waits for its weights and takes no less time.
GRADIENT_TOKENS = 128  # A task with fewer spends too much of its time on its own gradients.


class Weights(NamedTuple):
    """How many a cell has: in all, and in the products of its steps."""

    total: int
    recurrent: int

    @classmethod
    def of(cls, cell: Cell) -> "Weights":
        total = sum(weight.size for weight in jax.tree.leaves(cell) if weight.ndim == 2)
        return cls(total, total - cell.w_x.size)

    @property
    def step_members(self) -> int:
        """The most members that it pays to share a step among."""
        return max(1, min(self.recurrent // MEMBER_WEIGHTS, LARGEST_TEAM))


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def choose_sizes(time: int, rows: int, weights: Weights, *, backward: bool) -> Sizes:
    work = time * max(rows, FULL_SPEED_ROWS) * weights.total
    workers = max(1, min(count_cores(), work // WORKER_WORK))

    # The more weights a task has to read, the more rows it wants to use them for.
    tasks = rows // max(1, min(weights.recurrent // (2 * MEMBER_WEIGHTS), 32))
    if backward:
        tasks = min(tasks, time * rows // GRADIENT_TOKENS)
    tasks = max(1, min(max(tasks, workers // weights.step_members), rows, workers))
    members = max(1, min(workers // tasks, 4 * weights.total // MEMBER_WEIGHTS, LARGEST_TEAM))

    # Packed weights are a quarter faster to read for one row, and a twentieth for many.
    return Sizes(time, rows, tasks, members, packs=int(time * (rows + 16) >= 512))
