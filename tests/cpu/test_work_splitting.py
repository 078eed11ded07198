"""Tasks, groups, chunks and blocks: sizes that cross each, and threads that race."""

import functools

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import (
    bands,
    compiler,
    engine,
    layout,
    loop,
    products,
    splitting,
    tiles,
    totals,
)
from jaxrnn.graphs.vocabulary import Unsupported
from tests.cases import Case, assert_close, assert_same_bits


@pytest.mark.sample(1)
@pytest.mark.parametrize("tasks", [1, 3, 40])
def test_more_tasks_than_cores_or_rows(tasks, split):
    split(tasks=tasks)
    Case("gru_before", batch=(5,), time=loop.CHUNK_TOKENS, hidden=5).check("kernel")


@pytest.mark.sample(1)
@pytest.mark.parametrize("form", ["lstm", "gru_before"])
def test_teams_and_packing_change_no_bit(form, split):
    case = Case(form, batch=(9,), time=40, features=21, hidden=35)
    split(tasks=2, members=1, packs=1)
    alone = case.run(implementation="kernel")
    assert_close(alone, case.expected())
    for members, packs in [(3, 0), (16, 1)]:
        split(tasks=2, members=members, packs=packs)
        assert_same_bits(case.run(implementation="kernel"), alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "features", "members"), [("lstm", tiles.BLOCK_DEPTH + 5, 1), ("gru_before", 5, 3)]
)
def test_bands_give_the_bits_of_tiles(form, features, members, patch, split):
    case = Case(form, batch=(9,), time=20, features=features, hidden=67)
    assert loop.CHUNK_TOKENS * 67 // 16 > bands.SUMS  # So the sums take several spans.
    patch(products, "LARGE_MATRIX", 0)
    results = []
    for packs in 0, 1:
        split(tasks=1, members=members, packs=packs)
        results.append(case.run(implementation="kernel"))
    assert_close(results[0], case.expected())
    assert_same_bits(*results)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("form", "batch", "time", "tasks", "runners"),
    [
        ("lstm", (), 150, 1, 2),
        ("gru_before", (layout.GROUP_ROWS + 3,), 9, 1, 3),
        ("lstm", (5,), 40, 2, 4),
        ("gru", (2,), 3, 1, 7),  # Most runners get no step.
    ],
)
def test_a_relay_is_right_and_its_bits_do_not_depend_on_the_threads(
    form, batch, time, tasks, runners, split
):
    case, results = Case(form, batch=batch, time=time, features=21, hidden=35), []
    for threads in 1, 64:
        split(tasks=tasks, members=runners, runners=runners, threads=threads)
        results.append(case.run(implementation="kernel"))
    assert_close(results[0], case.expected())
    assert_same_bits(*results)


@pytest.mark.slow
@pytest.mark.parametrize("runners", [3, 1])
def test_totals_that_are_packed_and_folded(runners, patch, split):
    split(tasks=1, members=3, runners=runners, folds=1)
    patch(totals, "LARGE_TOTAL", 0)
    patch(totals, "FOLD_CHUNKS", 2)
    Case("lstm", batch=(11,), time=200, features=21, hidden=19).check("kernel")


def cost_of_an_lstm(hidden, backward):
    weights = 8 * hidden**2
    summed = backward * weights
    widths = 16 * hidden, 10 * hidden
    return splitting.Cost(
        weights, weights // 2, summed, *widths, summed + 1000 * hidden, 8 * hidden, 96
    )


@pytest.mark.parametrize("cores", [1, 2, 8, 12, 64])
@pytest.mark.parametrize(
    ("rows", "hidden"), [(64, 32), (256, 128), (16, 512), (4, 1024), (64, 1024)]
)
@pytest.mark.parametrize("backward", [False, True])
def test_a_large_call_gets_most_of_the_cores(backward, rows, hidden, cores, monkeypatch):
    monkeypatch.setattr(splitting, "count_cores", lambda: cores)
    cost = cost_of_an_lstm(hidden, backward)
    sizes = splitting.choose_sizes(2000, rows, cost)
    assert sizes.tasks <= rows
    assert sizes.threads % sizes.members == 0
    assert 0.5 * cores <= sizes.threads <= min(cores, sizes.tasks * sizes.members)
    floats = sizes.tasks * sizes.runners * cost.task_floats
    assert floats <= max(splitting.TASKS_FLOATS, 8000 * rows * hidden)


@pytest.mark.parametrize("cores", [2, 64])
def test_a_small_call_wakes_no_thread(cores, monkeypatch):
    monkeypatch.setattr(splitting, "count_cores", lambda: cores)
    assert splitting.choose_sizes(10, 2, cost_of_an_lstm(16, False)).threads == 1


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("cores", [2, 16])
def test_one_long_row_gets_a_relay_if_its_cell_is_small(cores, backward, monkeypatch):
    monkeypatch.setattr(splitting, "count_cores", lambda: cores)
    small, large = (
        splitting.choose_sizes(2000, 1, cost_of_an_lstm(hidden, backward)) for hidden in (64, 512)
    )
    assert 1 < small.runners == small.members <= 8  # More would only wait for the steps.
    assert large.runners == 1 < large.members


def test_two_rows_that_may_differ_in_length_do_not_get_a_core_each(monkeypatch):
    monkeypatch.setattr(splitting, "count_cores", lambda: 2)
    cost = cost_of_an_lstm(16, True)
    even, ragged = (splitting.choose_sizes(2000, 2, cost, masked=m) for m in (False, True))
    assert (even.tasks, ragged.tasks, ragged.runners) == (2, 1, 2)


def test_cores_that_may_be_unequal_get_several_tasks_each(monkeypatch):
    for cores, tasks in (2, 2), (10, 40):
        monkeypatch.setattr(splitting, "count_cores", lambda cores=cores: cores)
        sizes = splitting.choose_sizes(500, 640, cost_of_an_lstm(64, False))
        assert (sizes.threads, sizes.tasks, sizes.members) == (cores, tasks, 1)


def test_the_bits_do_not_depend_on_how_many_threads_take_the_tasks(split):
    case, results = Case("gru", batch=(11,), time=40), []
    for threads in 1, 3:
        split(tasks=5, threads=threads)
        results.append(case.run(implementation="kernel"))
    assert_same_bits(*results)


@pytest.mark.sample(1)
@pytest.mark.parametrize("room", [0, splitting.TASKS_FLOATS], ids=["in turn", "side by side"])
def test_each_model_of_an_ensemble_gets_its_own_answer(room, patch, split):
    split(tasks=2, members=2)
    patch(splitting, "TASKS_FLOATS", room)
    cases = [Case("gru", hidden=5, seed=seed) for seed in range(4)]

    def both_passes(layer, carry, inputs, flags, cotangents):
        scan = functools.partial(cases[0].scan, implementation="kernel", **flags)
        results, pull_back = jax.vjp(scan, layer, carry, inputs)
        return *results, *pull_back(cotangents)

    def grid(*arrays):
        return np.reshape(arrays, (2, 2, *arrays[0].shape))

    each = [(c.layer, c.carry, c.inputs, c.options, (c.d_carry, c.d_outputs)) for c in cases]
    operands, mapped = jax.tree.map(grid, *each), jax.jit(jax.vmap(jax.vmap(both_passes)))
    assert ("stablehlo.while" in mapped.lower(*operands).as_text()) == (room == 0)
    assert_close(mapped(*operands), jax.tree.map(grid, *(case.expected() for case in cases)))


@pytest.mark.slow
def test_several_groups_of_several_chunks(split):
    split(tasks=1)
    case = Case("lstm", batch=(2 * layout.GROUP_ROWS + 3,), time=14, hidden=5)
    assert case.live.sum() > 3 * loop.CHUNK_TOKENS
    case.check("kernel", reverse=True)


def test_one_long_row():
    Case("gru", batch=(), time=3 * loop.CHUNK_TOKENS + 1, hidden=5).check("kernel")


def test_products_of_several_blocks():
    Case("gru", features=tiles.BLOCK_DEPTH + 5, hidden=tiles.BLOCK_ROWS + 3).check("kernel")


def test_no_live_step_at_all():
    case = Case("lstm", flags=())
    case.options["mask"] = case.live = np.zeros((5, 7), bool)
    case.check("kernel")


def test_a_rows_bits_do_not_depend_on_the_rest_of_the_batch():
    case = Case("lstm", batch=(23,), flags=())
    whole, alone = (
        jaxrnn.scan(case.layer, inputs, implementation="kernel")[1]
        for inputs in (case.inputs, case.inputs[9])
    )
    assert_same_bits(alone, whole[9])


@pytest.mark.parametrize("refused", ["forward", "backward"])
def test_one_pass_on_the_kernel_meets_the_other_on_the_scan(refused, patch):
    def refuse(form, generate=engine.generate):
        if form.name == refused:
            raise Unsupported("the test says so")
        return generate(form)

    patch(engine, "generate", refuse)
    Case("gru", batch=(2, 3)).check("auto")


def test_a_new_length_batch_or_direction_compiles_no_kernel():
    Case("gru", hidden=6, flags=("seq_lengths", "mask")).run(implementation="kernel")
    before = set(compiler._addresses)
    Case("gru", hidden=6, batch=(40,), time=31, flags=()).run(implementation="kernel", reverse=True)
    assert set(compiler._addresses) == before
