"""No kernel leaves its buffers, reads what it has not written, or grows its stack with a size."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import handler, targets
from tests.cpu.kernels import generated
from tests.programs import ROOT, python

guarded = pytest.importorskip("tests.cpu.guarded", reason="guard pages need POSIX")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AVX512_BF16", "AVX512", "AVX2", "NEON"])
def test_between_guard_pages_with_poisoned_results_and_a_small_stack(name):
    if not targets.runs_here(getattr(targets, name)):
        pytest.skip(f"this processor has no {name}")
    assert "8 cases passed" in python("-m", "tests.cpu.guarded", name).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AVX512", "AVX2", "NEON"])
def test_lookups_updates_and_folds_between_guard_pages(name):
    if not targets.runs_here(getattr(targets, name)):
        pytest.skip(f"this processor has no {name}")
    assert "passed" in python("-m", "tests.cpu.guarded", name, "step functions").stdout


@pytest.mark.slow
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
    sizes = handler.Sizes(time, batch=1, tasks=1, members=1, masks=1)

    def both_passes(cell, inputs):
        (_, outputs), pull_back = jax.vjp(lambda cell: jaxrnn.scan(cell, inputs), cell)
        return outputs, pull_back((np.ones((1, 1), np.float32), jax.numpy.zeros_like(outputs)))[
            0
        ].w_x

    passes = generated(
        both_passes, cell, jax.ShapeDtypeStruct(inputs.shape, "f4"), target=targets.host()
    )

    def run(kernel, weight, carry):
        operands, results = jax.tree.map(
            lambda buffer: np.zeros(buffer.dimensions(sizes), buffer.dtype),
            (kernel.operands, (kernel.results, handler.SLOTS)),
        )
        operands.live.live[0, 0, -1], operands.carry[0][:] = True, carry
        for array in operands.weights:
            array[:] = weight if array.size == features else 0
        frames = [inputs if frame.shape == inputs.shape else frame for frame in operands.frames]
        guarded.call(kernel, *map(jax.tree.leaves, (operands._replace(frames=frames), results)))
        return results[0].results

    assert run(passes["forward"].kernel, 2.0**-12, 0).outputs[0][0, -1] == (features - 1) / 2
    totals = passes["backward"].totals.gather(run(passes["backward"].kernel, 0, 1).sums)
    (d_w_x,) = (total for total in totals if total.size == features)
    np.testing.assert_array_equal(d_w_x.ravel(), np.arange(features))
    (tmp_path / "inputs").unlink()
