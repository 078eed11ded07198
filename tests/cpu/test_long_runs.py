"""Threads, devices, one core, an early exit, many calls and long sequences."""

import concurrent.futures
import os
import sys

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import job
from tests.cases import Case, assert_close, assert_same_bits
from tests.programs import python

# More workers than cores, in teams that meet at every step.
PROGRAM = """
import hashlib, resource, jax, numpy as np, jaxrnn
from jaxrnn.engines.cpu import engine, handler, splitting
splitting.MEMBER_WEIGHTS = 1
engine.choose_sizes = lambda time, rows, *_, **__: handler.Sizes(time, rows, 2, {members})
cell = jaxrnn.GRUCell(*np.random.default_rng(0).normal(0, 0.2, (2, 20, 60)))
inputs = jax.device_put(np.random.default_rng(1).normal(size=(4, {time}, 20)))
train = jax.jit(jax.grad(lambda cell, x: jaxrnn.scan(cell, x, implementation="kernel")[1].sum()))
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize("runners", [1, 2], ids=["team", "relay"])
@pytest.mark.parametrize("spins", [0, job.SPINS], ids=["future", "spin"])
def test_eight_threads_on_four_devices_get_the_same_bits(spins, runners, patch, split):
    split(tasks=3, members=2, runners=runners)
    patch(job, "SPINS", spins)
    case = Case("lstm", batch=(20,), time=30, hidden=33)
    train = jax.jit(jax.grad(lambda layer: case.scan(layer, implementation="kernel")[1].sum()))
    layers = [jax.device_put(case.layer, device) for device in jax.devices()]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # They race to compile, too.
        first, *others = pool.map(train, layers * 75)
    for result in others:
        assert_same_bits(result, first)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this needs Linux")
@pytest.mark.slow
def test_one_core_gives_the_same_bits_and_exit_does_not_wait_for_the_caller():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    program = PROGRAM.format(members=4, time=2000)
    program += "print(hashlib.sha256(np.asarray(train(cell, inputs).w_h)).hexdigest())\n"
    program += "pending = [train(cell, inputs) for _ in range(20)]\n"
    program += "assert not pending[-1].w_h.is_ready()"
    pinned, free = (python("-c", prefix + program).stdout for prefix in (pin, ""))
    assert len(pinned) > 64
    assert pinned == free


@pytest.mark.skipif(sys.platform != "linux", reason="`ru_maxrss` has other units elsewhere")
@pytest.mark.slow
def test_memory_is_flat_over_100_000_calls():
    program = PROGRAM.format(members=1, time=2)
    program += """
many = jax.jit(lambda calls: jax.lax.fori_loop(0, calls, lambda _, c: train(c, 0 * inputs), cell))
for calls in 2_000, 50_000:  # Each calls two kernels.
    jax.block_until_ready(many(calls))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    before, after = map(int, python("-c", program).stdout.split())
    assert (
        after - before < 2_000
    )  # KiB. The record of a call, if it leaked, would be ten times that.


@pytest.mark.slow
def test_100_000_steps_in_linear_memory():
    case = Case("gru", batch=(2,), time=100_000, hidden=5)
    # Sums of this many terms lose some more bits.
    assert_close(case.run(implementation="kernel"), case.run(implementation="xla"), 1e-4)

    def memory(time):
        train = jax.jit(jax.grad(lambda *args: jaxrnn.scan(*args)[1].sum()))
        compiled = train.lower(case.layer, np.zeros((2, time, 3), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(100_000) <= 10 * memory(10_000)
