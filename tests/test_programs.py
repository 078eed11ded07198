"""Whole programs: the examples, the documentation's snippets, and a bare import."""

import concurrent.futures
import ipaddress
import re
import shutil
import socket
import subprocess

import matplotlib.image
import pytest

import jaxrnn
from tests.programs import ROOT, python

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in p.read_text()]


def test_the_speaker_example_learns_on_the_kernel(tmp_path):
    dumps = tmp_path / "programs"
    done = python(ROOT / "examples/speaker_id.py", cwd=tmp_path, JAX_DUMP_IR_TO=str(dumps))
    accuracy = re.fullmatch(r"test accuracy: (\d+\.\d)%", done.stdout.splitlines()[-1])
    assert float(accuracy[1]) >= 96.5
    assert "30/30" in done.stderr
    assert matplotlib.image.imread(tmp_path / "speaker_id.png").std() > 0
    assert any("jaxrnn_backward_" in path.read_text() for path in dumps.glob("*train_step*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "count", "least"),
    [
        (["--cells", "MinGRU", "--epochs", 5], 1, 70),
        pytest.param([], 10, 85, marks=pytest.mark.slow),
    ],
)
def test_the_compared_cells_learn_mnist_1d(options, count, least, tmp_path):
    done = python(ROOT / "examples/compare_cells.py", *options, cwd=tmp_path)
    accuracies = re.findall(r"Cell` \| (\S+)%", done.stdout)
    assert [float(accuracy) > least for accuracy in accuracies] == [True] * count
    assert "100%" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["compare_cells.png"]
    assert matplotlib.image.imread(tmp_path / "compare_cells.png").std() > 0


@pytest.mark.slow
def test_both_own_cells_learn():
    printed = python(ROOT / "examples/own_cells.py").stdout
    assert re.findall(r"(\w+) runs on the (\w+)", printed) == [
        ("exponential_lstm", "kernel"),
        ("layer_norm_lstm", "kernel"),
    ]
    assert [float(error) < 0.05 for error in re.findall(r"(\S+) at last", printed)] == [True] * 2


@pytest.mark.slow
def test_the_character_model_learns_a_file_and_samples_it_in_one_kernel_call(tmp_path):
    text, dumps = tmp_path / "text", tmp_path / "programs"
    text.write_text("six naïve zebras jump, " * 20, encoding="utf-8")
    options = "--updates", 60, "--hidden", 24, "--prompt", "zeb", "--temperature", 0.1
    environment = {"JAX_DUMP_IR_TO": str(dumps), "PYTHONUTF8": "1"}
    printed = python(ROOT / "examples/generate.py", text, *options, **environment).stdout
    assert "Sampling runs on the kernel.\n\nzebras jump, six naïve zebras jump, six" in printed
    (program,) = dumps.glob("*jit_sample_*")
    assert program.read_text().count("custom_call @jaxrnn_") == 1


@pytest.mark.slow
def test_the_character_model_learns_its_default_text():
    printed = python(ROOT / "examples/generate.py").stdout
    assert float(re.search(r"(\S+) at last", printed)[1]) < 3
    assert " the " in printed.partition("Sampling runs on the kernel.")[2]


@pytest.mark.slow
def test_the_gradients_of_every_cell_and_operator_are_printed():
    printed = python(ROOT / "examples/verify_gradients.py").stdout
    assert printed.count("vs jax.grad") == 10
    assert printed.endswith("All gradients match.\n")


@pytest.mark.slow
def test_the_policy_learns_to_remember_and_acts_as_it_learns():
    printed = python(ROOT / "examples/episodes.py").stdout
    assert float(re.search(r"right at the end: (\S+)%", printed)[1]) > 90
    assert float(re.search(r"between step and scan: (\S+)", printed)[1]) < 1e-4


DATA_PARALLEL = ROOT / "examples/data_parallel.py", "--epochs", 3


def final_losses(printed):
    return {way: float(loss) for way, loss in re.findall(r"^(\w+): +loss (\S+)", printed, re.M)}


@pytest.mark.slow
def test_every_way_to_shard_reaches_the_loss_of_one_device():
    losses = final_losses(python(*DATA_PARALLEL).stdout)
    assert list(losses) == ["single", "pmap", "shard_map", "auto", "explicit"]
    assert losses["single"] < 1  # It starts at log 9.
    assert losses == pytest.approx(dict.fromkeys(losses, losses["single"]), rel=1e-3)


@pytest.mark.slow
def test_two_processes_reach_the_loss_of_one_device():
    found = socket.getaddrinfo(socket.gethostname(), None)
    if not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found):
        pytest.skip("JAX's CPU collectives use this host's name, which is not on loopback")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def run(process):
        cluster = "--coordinator", address, "--processes", 2, "--process-id", process
        ways = "--ways", "single", "shard_map", "explicit"
        return python(*DATA_PARALLEL, *ways, *cluster, "--cpu-devices", 1).stdout

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for printed in pool.map(run, range(2)):
            assert "2 devices in 2 processes" in printed
            losses = final_losses(printed)
            assert len(losses) == 3
            assert losses == pytest.approx(dict.fromkeys(losses, losses["single"]), rel=1e-3)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Runs a page's Python in a folder that it may write to, and returns its variables."""
    shutil.copytree(ROOT / "examples/data", tmp_path / "examples/data")
    monkeypatch.chdir(tmp_path)

    def run(page):
        exec("\n".join(blocks(page, "python")), variables := {})
        return variables

    return run


@pytest.mark.sample(3)
@pytest.mark.parametrize("page", sorted({*PAGES} - {TUTORIAL}), ids=lambda page: page.name)
def test_a_page_of_snippets_runs(page, run_page, capsys):
    run_page(page)
    if shown := blocks(page, "output"):
        assert capsys.readouterr().out == "".join(shown)


def test_the_tutorial_runs_and_its_c_program_scores_as_its_model_does(run_page, tmp_path):
    model = run_page(TUTORIAL)["model"]
    if not shutil.which("cc"):
        pytest.skip("the Python ran, but cc is not installed")
    (tmp_path / "main.c").write_text(*blocks(TUTORIAL, "c"))
    printed = subprocess.check_output(*blocks(TUTORIAL, "sh"), shell=True, text=True)
    scores = jaxrnn.step(model, None, [0.0] * 12)[1]
    assert float(re.search(r"-?\d+\.\d+", printed)[0]) == pytest.approx(float(scores[0]), abs=1e-4)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^ +- (\w+)$", (ROOT / "docs/api/jaxrnn.md").read_text(), re.MULTILINE)
    modules = [page.stem for page in ROOT.glob("docs/api/*.md")]
    assert set(jaxrnn.__all__) - set(modules) == set(listed)


def test_import_loads_neither_flax_nor_llvm_nor_optax():
    loaded = python("-c", "import sys, jaxrnn; print(*sys.modules)").stdout.split()
    assert "jaxrnn" in loaded
    assert not {"flax", "llvmlite", "optax"} & set(loaded)


CACHED_PROGRAM = """
import sys, jax, jaxrnn, numpy as np
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_log_compiles", True)
for hidden in map(int, sys.argv[1:]):
    cell = jaxrnn.ElmanCell(np.ones((2, hidden)), np.eye(hidden), activation_fn=jax.nn.relu)
    carry, _ = jaxrnn.scan(cell, np.ones((9, 2)), implementation="kernel")
    assert carry.tolist() == [18] * hidden
"""


@pytest.mark.slow
def test_a_cached_executable_finds_its_own_kernel(tmp_path):
    python("-c", CACHED_PROGRAM, 3, 20, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    again = python("-c", CACHED_PROGRAM, 20, 3, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    assert again.stderr.count("cache hit for 'jit__scan'") == 2
