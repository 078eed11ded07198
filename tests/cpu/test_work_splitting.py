"""Tasks, groups, chunks and blocks: sizes that cross each, and threads that race."""

import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import compiler, engine, layout, loop, splitting, tiles
from jaxrnn.graphs.vocabulary import Unsupported
from tests.cases import Case, assert_close, assert_same_bits


@pytest.mark.parametrize("tasks", [1, 3, 40])
def test_more_tasks_than_cores_or_rows(tasks, split):
    split(tasks=tasks)
    Case("gru_before", batch=(5,), time=loop.SUMMING_CHUNK_TOKENS, hidden=5).check("kernel")


@pytest.mark.parametrize("form", ["lstm", "gru_before"])
def test_teams_and_packing_change_no_bit(form, split):
    case = Case(form, batch=(9,), time=40, features=21, hidden=35)
    split(tasks=2, members=1, packs=1)
    alone = case.run(implementation="kernel")
    assert_close(alone, case.expected())
    for members, packs in [(3, 0), (16, 1)]:
        split(tasks=2, members=members, packs=packs)
        assert_same_bits(case.run(implementation="kernel"), alone)


@pytest.mark.parametrize("cores", [1, 2, 8, 64])
@pytest.mark.parametrize(
    ("rows", "hidden"), [(64, 32), (256, 128), (16, 512), (4, 1024), (64, 1024)]
)
@pytest.mark.parametrize("backward", [False, True])
def test_a_large_call_gets_most_of_the_cores(backward, rows, hidden, cores, monkeypatch):
    monkeypatch.setattr(splitting, "count_cores", lambda: cores)
    weights = 8 * hidden**2
    cost = splitting.Cost(
        weights, weights, weights // 2, backward * weights, 8 * hidden, backward * 160
    )
    sizes = splitting.choose_sizes(500, rows, cost)
    assert sizes.tasks <= rows
    assert sizes.members <= cost.step_members
    assert 0.75 * cores <= sizes.tasks * sizes.members <= cores


def test_several_groups_of_several_chunks(split):
    split(tasks=1)
    case = Case("lstm", batch=(2 * layout.GROUP_ROWS + 3,), time=14, hidden=5)
    assert case.live.sum() > 3 * loop.SUMMING_CHUNK_TOKENS
    case.check("kernel", reverse=True)


def test_one_long_row():
    Case("gru", batch=(), time=3 * loop.SUMMING_CHUNK_TOKENS + 1, hidden=5).check("kernel")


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
