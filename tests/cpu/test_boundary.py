"""The boundary with XLA: our structs against its header, and the handler's own checks."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from llvmlite import binding

from jaxrnn.engines.cpu import compiler, engine, handler, targets, xla_structs
from tests.cases import Case, uses_kernel
from tests.cpu.kernels import generated
from tests.programs import python

# Names that later headers changed, without moving anything.
RENAMED = {
    "XLA_FFI_Extension_Base": "XLA_FFI_InternalExtension",
    "XLA_FFI_Error_GetMessage": "XLA_FFI_Error_GetDetails",
    "XLA_FFI_ExecutionContext_Get": "XLA_FFI_InvokeContext_Get",
}


@pytest.mark.skipif(not shutil.which("c++"), reason="reading jaxlib's header needs a C++ compiler")
def test_every_struct_matches_jaxlibs_header(tmp_path):
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    everything = [*vars(xla_structs).values(), *xla_structs.ARGUMENTS.values()]
    structs = [s for s in everything if isinstance(s, type) and hasattr(s, "_fields_")]
    assert len(structs) >= 15

    claims = [f"XLA_FFI_{name} == {value}" for name, value in xla_structs.CONSTANTS.items()]
    for struct in structs:
        c_name = f"XLA_FFI_{struct.__name__}"
        for name, kind in struct._fields_:
            claims.append(f"offsetof({c_name}, {name}) == {getattr(struct, name).offset}")
            claims.append(f"sizeof((({c_name}*)0)->{name}) == {ctypes.sizeof(kind)}")
    for struct in xla_structs.ARGUMENTS.values():  # We allocate these, so XLA must know no more.
        claims.append(f"sizeof(XLA_FFI_{struct.__name__}) == {ctypes.sizeof(struct)}")
    source = "".join(f"static_assert({claim});\n" for claim in claims)
    for old, new in RENAMED.items():
        source = source.replace(old, new) if new in header.read_text() else source

    (tmp_path / "check.cc").write_text(f'#include "{header}"\n{source}')
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", tmp_path / "check.cc"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_kernel_needs_no_header(patch, tmp_path):
    patch(jax.ffi, "include_dir", lambda: str(tmp_path))
    patch(engine, "generate", engine.generate.__wrapped__)
    Case("gru").check("kernel")


REFUSED_PROGRAM = """
import warnings, jaxrnn, numpy as np, pytest
from jaxrnn.engines.cpu import xla_structs
xla_structs.VERSION = 0, 0
with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
    for hidden in 3, 20:
        cell = jaxrnn.ElmanCell(np.ones((2, hidden)), np.eye(hidden), activation_fn=lambda a: a)
        assert jaxrnn.scan(cell, np.ones((9, 2)))[0].tolist() == [18] * hidden
    with pytest.raises(NotImplementedError, match="refuses the CPU kernel"):
        jaxrnn.scan(cell, np.ones((9, 2)), implementation="kernel")
(warning,) = caught
print(warning.message)
"""


@pytest.mark.slow
def test_a_version_that_xla_refuses_gets_the_scan_and_one_warning():
    """To every jaxlib, version 0.0 is what ours will be to one that has dropped it."""
    assert "API version (0.0)" in python("-c", REFUSED_PROGRAM).stdout


def test_without_executable_memory_the_scan_runs(patch):
    def refuse():
        raise PermissionError

    patch(binding, "check_jit_execution", refuse)
    patch(compiler, "_engine", compiler._engine.__wrapped__)
    patch(compiler, "_addresses", {})
    patch(engine, "generate", engine.generate.__wrapped__)
    case = Case("gru")
    assert not uses_kernel(case.scan)
    case.check("auto")
    with pytest.raises(NotImplementedError, match="make memory executable"):
        case.scan(implementation="kernel")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda operands, results: operands.pop(), "wrong number of arrays"),
        (lambda operands, results: results.append(results[0]), "wrong number of arrays"),
        (
            lambda operands, results: operands.insert(-3, np.float16(operands.pop(-4))),
            "dtype or rank",
        ),
        (lambda operands, results: operands.insert(-3, operands.pop(-4)[0]), "dtype or rank"),
        (lambda operands, results: operands.insert(-3, operands.pop(-4)[:, 1:]), "wrong shape"),
        (lambda operands, results: operands.insert(-3, operands.pop(-4)[..., 1:]), "wrong shape"),
        (lambda operands, results: results.append(results.pop()[:0]), "wrong shape"),
    ],
)
def test_the_handler_refuses_arrays_it_would_misread(spoil, words):
    kernel = generated(Case("elman", flags=()).scan, target=targets.host())["forward"].kernel
    sizes = handler.Sizes(time=4, batch=2, tasks=1, members=1)
    operands, results = (
        [np.zeros(buffer.dimensions(sizes), buffer.dtype) for buffer in jax.tree.leaves(tree)]
        for tree in (kernel.operands, (kernel.results, handler.SLOTS))
    )

    def call():
        return jax.block_until_ready(jax.ffi.ffi_call(kernel.registered_name, results)(*operands))

    call()
    spoil(operands, results)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxrnn kernel .*{words}"):
        call()
