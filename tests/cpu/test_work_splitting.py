"""Tasks, groups, chunks and blocks: sizes that cross each, and threads that race."""

import concurrent.futures

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.common import Unsupported
from jaxrnn.engines.cpu import backward_loop, compiler, engine, job, layout, tiles
from tests.cases import Case, assert_same_bits


@pytest.mark.parametrize("tasks", [1, 3, 40])
def test_more_tasks_than_cores_or_rows(tasks, patch):
    patch(engine, "count_tasks", lambda *_: tasks)
    Case("gru_before", batch=(5,), time=backward_loop.CHUNK_TOKENS, hidden=5).check("kernel")


def test_several_groups_of_several_chunks(patch):
    patch(engine, "count_tasks", lambda *_: 1)
    case = Case("lstm", batch=(2 * layout.GROUP_ROWS + 3,), time=14, hidden=5)
    assert case.live.sum() > 3 * backward_loop.CHUNK_TOKENS
    case.check("kernel", reverse=True)


def test_one_long_row():
    Case("gru", batch=(), time=3 * backward_loop.CHUNK_TOKENS + 1, hidden=5).check("kernel")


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


@pytest.mark.parametrize("spins", [0, job.SPINS], ids=["future", "spin"])
def test_racing_callers_get_the_same_bits(spins, patch):
    patch(engine, "count_tasks", lambda *_: 5)
    patch(engine, "_cached_loop", engine._cached_loop.__wrapped__)
    patch(job, "SPINS", spins)
    case = Case("lstm", batch=(20,), time=30, hidden=33)
    train = jax.jit(jax.grad(lambda layer: case.scan(layer, implementation="kernel")[1].sum()))
    first = train(case.layer)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for result in pool.map(train, [case.layer] * 300):
            assert_same_bits(result, first)


@pytest.mark.parametrize("refused", ["ForwardLoop", "BackwardLoop"])
def test_one_pass_on_the_kernel_meets_the_other_on_the_scan(refused, patch):
    def refuse(*_):
        raise Unsupported("the test says so")

    patch(engine, refused, refuse)
    Case("gru", batch=(2, 3)).check("auto")


def test_a_new_length_batch_or_direction_compiles_no_kernel():
    Case("gru", hidden=6).run(implementation="kernel")
    before = set(compiler._addresses)
    Case("gru", hidden=6, batch=(40,), time=31, flags=()).run(implementation="kernel", reverse=True)
    assert set(compiler._addresses) == before
