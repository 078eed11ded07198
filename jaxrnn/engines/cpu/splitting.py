"""Chooses how a call's work is split over the cores, by estimating the time of each way.

Tasks take ranges of rows and never meet, but each reads all the weights at every step, and keeps
totals of its own. The members of a task's team split the weights instead, and meet at every
product. As a relay they split the time, and gain only on what lies outside the steps. So many rows
get tasks. Few rows get a team if the cell is large, and a relay if it is small.

The choice depends on the sizes and the number of cores alone, and never on timing. Times are in
multiply-adds. Their constants were fitted on two cores; how they grow with more is reasoned.
"""

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxrnn.engines.cpu.handler import Kernel, Sizes
from jaxrnn.engines.cpu.plan import Plan
from jaxrnn.engines.cpu.tokens import relay_tokens
from jaxrnn.engines.cpu.totals import FOLD_CHUNKS
from jaxrnn.graphs.flat import is_elementwise
from jaxrnn.graphs.program import Program, Rate

ELEMENTWISE = 8  # One value of an elementwise operation, on average.
WAKING = 600_000  # Waking a thread. Each further one costs a quarter, as the others work meanwhile.
MEETING = 30_000  # A step's meetings in a team of two. They cost as much again with each doubling.
BATON = 5_000  # Passing a row's carry on to the next runner, and as much again for the signal.
HANDOVER = 12  # Passing one value to another core.
TOTAL = 100  # Starting one value of a task's totals in fresh memory, and adding it to the others.
MEMBER_WEIGHTS = 32_768  # With fewer recurrent weights for each, members do not share the steps.
UNEVEN_ROWS = 0.3  # Rows of unequal lengths give some task this much more than its share.
LARGEST_TEAM = 16  # Beyond this, members would lie on different chiplets.

# Reading a weight takes as long as multiplying so many rows by it, by how many a core has to read.
READING = {8_192: 1.5, 200_000: 2.5, math.inf: 5}

# A processor with this many cores may have slow ones, which finish their last task late by this
# share of it. Threads take tasks as they come free, so more and smaller tasks lessen the wait.
UNEQUAL_FROM_CORES, LATENESS = 6, 0.5

# All tasks together may keep this many floats, or half as many as the sequences hold.
TASKS_FLOATS = 2**25


class Cost(NamedTuple):
    """What a kernel does and needs.

    Attributes:
        weights: How many its products have.
        recurrent: How many of those are in the products of its steps.
        summed: How many values its totals have.
        elementwise: How many values it computes for each token, outside products.
        multiplied: How many values of each token go into or out of the products and the totals.
        task_floats: The memory of each task, or each runner.
        token_floats: That of each step of each row.
        chunk_tokens: How many tokens are added to the totals at a time.
    """

    weights: int
    recurrent: int
    summed: int
    elementwise: int
    multiplied: int
    task_floats: int
    token_floats: int
    chunk_tokens: int

    @classmethod
    def of(cls, program: Program, plan: Plan, kernel: Kernel, chunk_tokens: int) -> "Cost":
        buffers = jax.tree.leaves((kernel.operands, kernel.results))
        products = {one.node: stage.rate for stage in plan.stages for one in stage.products}
        return cls(
            sum(one.operands[1].size for one in products),
            sum(one.operands[1].size for one in products if products[one] is Rate.STEP),
            sum(one.size for one in program.sums),
            sum(one.size for one in program.nodes() if is_elementwise(one)),
            sum(one.size + one.operands[0].size for one in products)
            + sum(term.size for one in program.sums if one.op == "outer" for term in one.operands),
            sum(buffer.floats_per_part for buffer in buffers if "tasks" in buffer.shape),
            sum(buffer.floats_per_part for buffer in buffers if "time" in buffer.shape),
            chunk_tokens,
        )

    @property
    def token(self) -> int:
        """The time that one token takes on one core, but for the totals."""
        return self.weights + ELEMENTWISE * self.elementwise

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


def choose_sizes(
    time: int, rows: int, cost: Cost, models: int = 1, *, masked: bool = False
) -> Sizes:
    """The split of each of some models, which run side by side."""
    # Packed weights are a third faster to read for one row, and a tenth or more for many.
    packs = time * (rows + 3) >= 72
    folds = cost.summed > 0 and time * rows > FOLD_CHUNKS * cost.chunk_tokens
    most = _most_tasks(time, rows, cost, models)
    ways = (
        Sizes(time, rows, tasks, members, int(packs), int(folds), threads, runners, int(masked))
        for tasks, members, threads in _ways(min(rows, most), models)
        for runners in sorted({1, members if tasks * members <= most else 1})
    )
    return min(ways, key=lambda sizes: estimate(sizes, cost, models))


def fit_side_by_side(time: int, rows: int, cost: Cost, models: int) -> bool:
    """Whether there is room for one task of every model at once."""
    return _most_tasks(time, rows, cost, models) > 0


def estimate(sizes: Sizes, cost: Cost, models: int = 1) -> float:
    """The time of a call."""
    task = _time_of_task(sizes, cost)
    turns = -(-models * sizes.tasks // (sizes.threads // sizes.members))
    late = LATENESS if sizes.threads >= UNEQUAL_FROM_CORES else 0
    adding = TOTAL * cost.summed * models * (sizes.tasks * sizes.runners - 1) / sizes.threads
    waking = WAKING * (sizes.threads + 2) / 4 if sizes.threads > 1 else 0
    return (turns + late) * task + adding + waking


def _time_of_task(sizes: Sizes, cost: Cost) -> float:
    rows, runners = -(-sizes.batch // sizes.tasks), sizes.runners
    if sizes.masks and sizes.tasks > 1:
        rows = min(sizes.batch / sizes.tasks + UNEVEN_ROWS, sizes.batch)
    team = sizes.members // runners
    stepping = min(team, cost.step_members)
    share = cost.recurrent / stepping
    reading = next(rows for weights, rows in READING.items() if share <= weights)
    step = math.hypot(rows, reading) * share + rows * ELEMENTWISE * cost.elementwise / stepping
    step += MEETING * math.log2(stepping) + rows * HANDOVER * cost.multiplied * (1 - 1 / team)
    rest = rows * (cost.weights - cost.recurrent + cost.summed) / team
    start = TOTAL * cost.summed / team
    if runners == 1:
        return start + sizes.time * (step + rest)

    # Either the runners are always busy, or the steps are.
    tokens = min(cost.chunk_tokens - rows, relay_tokens(sizes.time * rows, runners))
    steps = min(sizes.time, max(tokens, 0) // max(rows, 1) + 1)
    chunks = max(runners, math.ceil(sizes.time / max(steps, 1)))
    all_busy = math.ceil(chunks / runners) * (step + rest) + (runners - 1) * step
    passing = chunks * BATON * (1 + rows)
    return start + max(steps * all_busy, sizes.time * step + steps * rest) + passing


def _ways(most_tasks: int, models: int) -> Iterator[tuple[int, int, int]]:
    """Tasks, members and threads. A team's members must all have a thread at once."""
    cores = count_cores()
    for threads in sorted({cores, *(2**n for n in range(cores.bit_length()))}):
        for members in range(1, min(threads, LARGEST_TEAM) + 1):
            teams = threads // members
            for turns in 1, 2, 4:
                tasks = max(1, min(turns * teams // max(models, 1), most_tasks))
                yield tasks, members, min(teams, max(models, 1) * tasks) * members


def _most_tasks(time: int, rows: int, cost: Cost, models: int) -> int:
    """For each model. So memory does not grow with the number of cores."""
    room = max(TASKS_FLOATS // max(models, 1), time * rows * cost.token_floats // 2)
    return (room - cost.weights) // max(1, cost.task_floats)
