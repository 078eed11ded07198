"""Whole programs: the examples, the documentation's snippets, and a bare import."""

import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in p.read_text()]


def python(*arguments, cwd=ROOT, **environment):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_speaker_example_learns_on_the_kernel(tmp_path):
    dumps = tmp_path / "programs"
    done = python(ROOT / "examples/speaker_id.py", cwd=tmp_path, JAX_DUMP_IR_TO=str(dumps))
    accuracy = re.fullmatch(r"test accuracy: (\d+\.\d)%", done.stdout.splitlines()[-1])
    assert float(accuracy[1]) >= 96.5
    assert "30/30" in done.stderr
    assert matplotlib.image.imread(tmp_path / "speaker_id.png").std() > 0
    assert any("jaxrnn_backward_" in path.read_text() for path in dumps.glob("*train_step*"))


def test_both_own_cells_learn():
    printed = python(ROOT / "examples/own_cells.py").stdout
    assert re.findall(r"(\w+) runs on the (\w+)", printed) == [
        ("ExponentialLSTM", "kernel"),
        ("LayerNormLSTM", "scan"),
    ]
    assert [float(error) < 0.05 for error in re.findall(r"(\S+) at last", printed)] == [True] * 2


def test_the_gradients_of_every_cell_and_operator_are_printed():
    printed = python(ROOT / "examples/verify_gradients.py").stdout
    assert printed.count("vs jax.grad") == 10
    assert printed.endswith("All gradients match.\n")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_a_page_of_snippets_runs(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_import_loads_neither_flax_nor_llvm():
    loaded = python("-c", "import sys, jaxrnn; print(*sys.modules)").stdout.split()
    assert "jaxrnn" in loaded
    assert not {"flax", "llvmlite"} & set(loaded)


CACHED_PROGRAM = """
import sys, jax, jaxrnn, numpy as np
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_log_compiles", True)
for hidden in map(int, sys.argv[1:]):
    cell = jaxrnn.ElmanCell(np.ones((2, hidden)), np.eye(hidden), activation_fn=jax.nn.relu)
    carry, _ = jaxrnn.scan(cell, np.ones((9, 2)), implementation="kernel")
    assert carry.tolist() == [18] * hidden
"""


def test_a_cached_executable_finds_its_own_kernel(tmp_path):
    python("-c", CACHED_PROGRAM, 3, 20, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    again = python("-c", CACHED_PROGRAM, 20, 3, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    assert again.stderr.count("cache hit for 'jit__scan'") == 2
