"""Exports, linked into C programs that run here or under qemu. `.ci/run` installs the tools."""

import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines.cpu import targets
from jaxrnn.native import export, systems
from tests.cases import assert_close
from tests.matrices import matrix
from tests.native.layers import dense, drawn, hard_product, int8_product

CALLER, UNSUPPORTED = Path(__file__).with_name("caller.c"), 77
STRICT = "-O1", "-Wall", "-Wextra", "-Werror", "-I."
ARM = "aarch64-linux-gnu-gcc", "qemu-aarch64"
C_RUNTIME = {"memcpy", "memset", "bzero", "__bzero", "_fltused"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the callers are written for Linux")


def tool(folder, name, *arguments, **options):
    if not shutil.which(name) and not name.startswith("./"):
        pytest.skip(f"{name} is not installed")
    options = {"check": True, "timeout": 120, "stdout": subprocess.PIPE} | options
    return subprocess.run([name, *map(str, arguments)], cwd=folder, **options)


def build(folder, layer, weights="float32", instructions=None):
    """Returns the command that runs `caller.c` on a layer."""
    export(layer, folder / "net", weights, instructions)
    sources = *STRICT, CALLER, "net.o", "-lm", "-o", "caller"
    if instructions is None or targets.runs_here(systems.INSTRUCTIONS[instructions]):
        tool(folder, "cc", *sources)
        return ["./caller"]
    if not instructions.startswith("neon"):
        pytest.skip(f"this processor has no {instructions}")
    tool(folder, ARM[0], "-static", *sources)
    return [ARM[1], "-cpu", "cortex-a76" if "dot" in instructions else "cortex-a53", "./caller"]


def outputs_of(folder, command, frames):
    printed = tool(folder, *command, input=frames.tobytes()).stdout
    return np.frombuffer(printed, np.float32).reshape(len(frames), -1)


@pytest.mark.parametrize(
    ("instructions", "form", "size"),
    matrix(
        ["avx512", "avx2", "neon"],
        ["lstm", ("stack", "gru", "gru_before")],
        [(3, 13), (37, 70)],
        quick=[("avx2", "lstm", (37, 70))],
    ),
    ids=str,
)
def test_float32_between_guard_pages(instructions, form, size, tmp_path):
    layer, frames, (_, expected) = drawn(form, *size)
    command = build(tmp_path, layer, "float32", instructions)
    assert_close(outputs_of(tmp_path, command, frames), expected)


@pytest.mark.slow
@pytest.mark.parametrize("instructions", systems.INSTRUCTIONS)
def test_int8_between_guard_pages(instructions, tmp_path):
    frames, w, b = hard_product(67, 150)
    outputs = outputs_of(tmp_path, build(tmp_path, dense(w, b), "int8", instructions), frames)
    for got, expected in zip(outputs, int8_product(frames, w, b, instructions), strict=True):
        assert_close(got, expected, 2e-6)
    layer, frames, (_, expected) = drawn("gru", 37, 70)
    command = build(tmp_path, layer, "int8", instructions)
    assert_close(outputs_of(tmp_path, command, frames), expected, 0.05)


@pytest.mark.parametrize("instructions", matrix([None, "neon"], quick=[None]))
def test_silence_leaves_no_denormal_and_an_overrun_is_caught(instructions, tmp_path):
    halving = jaxrnn.ElmanCell([[1.0]], [[0.5]], activation_fn=jnp.positive)
    command, frames = build(tmp_path, halving, "float32", instructions), np.eye(160, 1, dtype="f4")
    expected = [2.0**-t if t <= 126 else 0 for t in range(160)]
    assert outputs_of(tmp_path, command, frames).ravel().tolist() == expected
    if not instructions:
        done = tool(tmp_path, *command, "overrun", input=frames.tobytes(), check=False)
        assert done.returncode == -signal.SIGSEGV


@pytest.mark.slow
@pytest.mark.parametrize(
    ("instructions", "processor", "supported"),
    [
        ("neon-dot", "cortex-a53", False),
        ("avx2", "Nehalem", False),
        ("avx2", "Haswell", True),
        ("avx2-vnni", "Haswell", False),
        ("avx512", "Haswell", False),
    ],
)
def test_a_program_can_ask_whether_its_processor_will_do(
    instructions, processor, supported, tmp_path
):
    arm = instructions.startswith("neon")
    if not arm and platform.machine() != "x86_64":
        pytest.skip("this needs a C compiler for x86-64")
    compiler, qemu = ARM if arm else ("cc", "qemu-x86_64")
    layer, frames, _ = drawn("elman", 3, 5, steps=2)
    export(layer, tmp_path / "net", "int8", f"{instructions}-linux")
    tool(tmp_path, compiler, "-static", *STRICT, CALLER, "net.o", "-lm")
    done = tool(tmp_path, qemu, "-cpu", processor, "./a.out", input=frames.tobytes(), check=False)
    assert done.returncode == (0 if supported else UNSUPPORTED)


TWO_EXPORTS = """
#include <cstdio>
#include "first.h"
#include "First.h"
#include "first.h"
int main() {
    first_state one;
    First_state other;
    const int32_t ids[] = {2, 1000000000, -7};
    const float x[] = {0.5f, 1, 2};
    float sines[3], mixed[3][2];
    bool odd[3];
    first_reset(&one);
    First_reset(&other);
    first_run(&one, ids, x, odd, sines, 3);
    First_run(&other, sines, mixed[0], 3);
    for (int t = 0; t < 3; t++) std::printf("%d %f %f\\n", odd[t], mixed[t][0], mixed[t][1]);
}
"""


def test_two_exports_link_into_one_shared_library_for_cpp(tmp_path):
    def step_fn(table, total, frame):
        total += table.at[frame["id"]].get(mode="clip") * frame["x"]
        return total, dict(zip(keys, [frame["id"] % 2 == 1, jnp.sin(total)], strict=True))

    keys = "*/ #error /* ??/\n\\", "é\0 $name"
    table, frame = np.array([1, 2, 3, 4], np.float32), {"id": 0, "x": 0.0}
    header, _ = export(
        jaxrnn.FunctionCell(step_fn, lambda _: 1.0, table, frame), tmp_path / "first"
    )
    export(dense(np.array([[2, -1]], "f4"), np.array([0, 1], "f4")), tmp_path / "First", "int8")
    assert "const int32_t *inputs_id, const float *inputs_x, bool *outputs_0" in header.read_text()

    # They call nothing that could allocate, lock or start a thread, and have no writable data.
    symbols = re.findall(
        r"(\w) (\S+)\n", tool(tmp_path, "nm", "first.o", "First.o").stdout.decode()
    )
    public = {f"{name}_{function}" for name in ("first", "First") for function in ("reset", "run")}
    assert {name for kind, name in symbols if kind == "T"} == public
    assert {name for kind, name in symbols if kind not in "Ttr"} - C_RUNTIME == {"sinf"}

    (tmp_path / "main.cpp").write_text(TWO_EXPORTS)
    strict = "-Wl,-z,text,-z,defs,--fatal-warnings", "-nodefaultlibs"
    tool(tmp_path, "cc", "-shared", *strict, "first.o", "First.o", "-lm", "-lc", "-o", "both.so")
    tool(tmp_path, "c++", *STRICT, "-pedantic", "main.cpp", "./both.so")
    printed = np.loadtxt(tool(tmp_path, "./a.out").stdout.splitlines())
    sines = np.sin(1 + np.cumsum([3 * 0.5, 4 * 1, 1 * 2]))
    assert_close(printed, np.stack([[0, 0, 1], 2 * sines, 1 - sines], 1))


@pytest.mark.slow
@pytest.mark.parametrize("system", ["macos", "windows"])
@pytest.mark.parametrize("instructions", systems.INSTRUCTIONS)
def test_objects_for_other_systems_link(instructions, system, tmp_path, monkeypatch):
    """They are never run. Nothing in them may be left undefined but what the C runtime has."""
    weights = "int8" if "-" in instructions else "float32"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")  # No C compiler.
        export(
            drawn("lstm", 37, 70, steps=1)[0], tmp_path / "net", weights, f"{instructions}-{system}"
        )
    arm = instructions.startswith("neon")
    if system == "macos":
        platform_ = "-arch", "arm64" if arm else "x86_64", "-platform_version", "macos", 11, 11
        command = "-flavor", "darwin", "-dylib", *platform_, "-u", "_net_run", "-u", "_net_reset"
        command += "-U", "dyld_stub_binder"
        command += tuple(word for name in C_RUNTIME for word in ("-U", f"_{name}"))
    else:
        machine = f"/machine:{'arm64' if arm else 'x64'}"
        command = "-flavor", "link", "/dll", "/noentry", machine, "/export:net_run"
        command += "/export:net_reset", *(f"/alternatename:{n}=net_reset" for n in C_RUNTIME)
    tool(tmp_path, "lld", *command, "net.o")
    assert (tmp_path / ("a.out" if system == "macos" else "net.dll")).stat().st_size > 37 * 280
