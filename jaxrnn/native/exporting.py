"""`export`: a layer as a C header and an object file."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llvmlite import ir

from jaxrnn import checks
from jaxrnn.engines.cpu import compiler, pointwise
from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.values import INT64, POINTER, VOID
from jaxrnn.graphs.vocabulary import Unsupported
from jaxrnn.layers import Layer
from jaxrnn.native import header, lowering, systems
from jaxrnn.native.lowering import Lowered, WeightDtype


def export(
    layer: Layer,
    path: str | os.PathLike[str],
    weights: WeightDtype = "float32",
    target: str | None = None,
) -> tuple[Path, Path]:
    """Writes a layer as a C header and an object file, which need no library but libc and libm.

    For the path "out/vad" they are `out/vad.h` and `out/vad.o`. The header declares `vad_state`,
    `vad_reset`, `vad_run` and `vad_supported`, and the weights are inside the object. Exporting
    needs no C compiler, and if it fails it writes neither file.

    Args:
        layer: As for `Stream`.
        path: The files' path without a suffix. Its last part must be a C identifier. Missing
            folders are made, and an earlier export is replaced.
        weights: As for `Stream`.
        target: An instruction set and a system, such as "avx2-windows" or "neon-dot-macos". The
            sets are "avx2", "avx2-vnni", "avx512", "avx512-vnni", "neon" and "neon-dot", and the
            systems "linux", "macos" and "windows". Without a system it is for this one. `None` is
            the best for this machine, which other machines may lack.

    Returns:
        The paths of the header and of the object.
    """
    layer, stem = lowering.as_one_way_layer(layer), _as_stem(path)
    checks.one_of(WeightDtype, "weights", weights)
    try:
        lowered = lowering.lower(layer, weights, systems.named(target, weights))
    except Unsupported as reason:
        raise lowering.refusal(reason) from None
    text = header.write(stem.name, lowered, weights)
    code = compiler.object_file(_module(stem.name, lowered), lowered.kernel.target)
    paths = stem.with_suffix(".h"), stem.with_suffix(".o")
    _write_together(dict(zip(paths, (text.encode("ascii"), code), strict=True)))
    return paths


def _as_stem(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a path such as 'out/vad', got {checks.describe(path)}.")
    name = os.path.basename(path)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            f"`path` must end in a C identifier, which begins the names of the functions, got "
            f"{name!r}. Use ASCII letters, digits and underscores, no digit first, and no suffix."
        )
    return Path(path)


def _module(name: str, lowered: Lowered) -> Any:
    module, sequences = ir.Module(name), lowered.sequences

    code = Function(module, f"{name}_reset", VOID, [POINTER], public=True)
    start = lowered.carry_bytes(lowered.start)
    pointwise.copy(code.constant(start.tobytes()), code.parameters[0], start.size // 4)
    code.finish()

    code = Function(module, f"{name}_run", VOID, [POINTER] * (1 + sequences) + [INT64], public=True)
    state, *arrays, steps = code.parameters
    lowered.kernel.run(code.constant(lowered.weights.tobytes()), state, steps, *arrays)
    code.finish()
    return module


def _write_together(files: Mapping[Path, bytes]) -> None:
    """Writes them all elsewhere in their folder, and only then moves them into place."""
    folder = next(iter(files)).parent
    for path in filter(Path.is_dir, files):
        raise IsADirectoryError(f"`export` cannot write {path}, which is a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for path, content in files.items():
            Path(staging, path.name).write_bytes(content)
        for path in files:
            Path(staging, path.name).replace(path)
