"""No kernel leaves its buffers, reads what it has not written, or grows its stack with a size."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.cells import Noise
from jaxrnn.engines.cpu import backward_loop, forward_loop, handler, targets
from tests.programs import ROOT, python

guarded = pytest.importorskip("tests.cpu.guarded", reason="guard pages need POSIX")


@pytest.mark.parametrize("name", ["AVX512_BF16", "AVX512", "AVX2", "NEON"])
def test_between_guard_pages_with_poisoned_results_and_a_small_stack(name):
    if not targets.runs_here(getattr(targets, name)):
        pytest.skip(f"this processor has no {name}")
    assert "6 cases passed" in python("-m", "tests.cpu.guarded", name).stdout


@pytest.mark.parametrize("fault", ["overrun", "underrun", "unwritten"])
def test_a_planted_fault_is_caught(fault):
    name = next(name for name, value in vars(targets).items() if value is targets.host())
    command = [sys.executable, "-m", "tests.cpu.guarded", name, fault]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    if fault == "unwritten":
        assert "depends on what its memory held before" in done.stderr
    else:
        assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_indices_beyond_32_bits(tmp_path):
    """The inputs are a sparse file, whose only live step lies past value 2**32."""
    features, time = 2**12, 2**20 + 1
    cell = jaxrnn.ElmanCell(np.full((features, 1), 2.0**-12), [[0.0]], activation_fn=lambda a: a)
    inputs = np.memmap(tmp_path / "inputs", np.float32, "w+", shape=(1, time, features))
    inputs[0, -1] = np.arange(features)
    sizes = handler.Sizes(time, batch=1, tasks=1, members=1)

    def run(make_loop, **given):
        loop = make_loop(cell, Noise(), targets.host(), "float32", False, False)
        operands, results = jax.tree.map(
            lambda buffer: np.zeros(buffer.dimensions(sizes), buffer.dtype),
            (loop.kernel.operands._replace(inputs=None), (loop.kernel.results, handler.SLOTS)),
        )
        operands.route.live[0, -1] = True
        weights = jax.device_get(loop.products.parameters(cell))
        operands = operands._replace(inputs=inputs, weights=weights, **given)
        guarded.call(loop.kernel, *map(jax.tree.leaves, (operands, results)))
        return loop, results[0]

    assert run(forward_loop.ForwardLoop)[1].outputs[0, -1] == (features - 1) / 2
    loop, results = run(backward_loop.BackwardLoop, d_carry=np.float32([[1]]))
    np.testing.assert_array_equal(loop.gradient(cell, results).w_x[:, 0], np.arange(features))
    (tmp_path / "inputs").unlink()
