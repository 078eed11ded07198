"""Every instruction set: run where this processor can, and compiled where it cannot."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from llvmlite import binding

import jaxrnn
from jaxrnn.engines.cpu import compiler, packing, products, targets, tiles
from jaxrnn.engines.cpu.targets import AVX2, AVX512, AVX512_BF16, NEON
from jaxrnn.graphs.vocabulary import Unsupported
from tests.cases import CELLS, Case, assert_same_bits, uses_kernel
from tests.cpu.kernels import generated

each_target = pytest.mark.parametrize("target", [AVX512, AVX2, NEON], ids=lambda t: t.name)
MULTIPLY_ADD = {
    AVX512: r"vfmadd\w+\s.*%zmm",
    AVX2: r"vfmadd\w+\s.*%ymm",
    NEON: r"fmla\s+v\d+\.4s",
    AVX512_BF16: r"vdpbf16ps\s.*%zmm",
}


@pytest.mark.sample(1)
@each_target
@pytest.mark.parametrize("form", CELLS)
def test_the_code_runs(form, target, patch):
    if not targets.runs_here(target):
        pytest.skip(f"this processor has no {target.name}")
    patch(targets, "host", lambda: target)
    Case(form, batch=(13,), hidden=35).check("kernel")


@pytest.mark.sample(1)
@pytest.mark.parametrize("target", [AVX512_BF16, AVX2, NEON], ids=lambda t: t.name)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_operands_are_rounded_as_on_the_scan(dtype, target, patch):
    if not targets.runs_here(target):
        pytest.skip(f"this processor has no {target.name}")
    patch(targets, "host", lambda: target)
    # Small integers keep every sum exact, so only the rounding of operands can differ.
    rng = np.random.default_rng(0)
    w_x, x = (rng.integers(-3, 4, shape) for shape in [(37, 35), (9, 3, 37)])
    w_x[0], w_x[1, :4], x[..., 1] = rng.integers(2**11, 2**12, 35), [257, 259, 2049, 2051], 1
    w_h = np.eye(35)[rng.permutation(35)]
    cell = jaxrnn.ElmanCell(w_x, w_h, activation_fn=jnp.negative)

    def both_passes(implementation):
        results, pull_back = jax.vjp(
            lambda *args: jaxrnn.scan(*args, implementation=implementation), cell, x.astype(dtype)
        )
        return results, pull_back(jax.tree.map(jnp.sign, results))

    assert_same_bits(*(jax.jit(both_passes, static_argnums=0)(i) for i in ("kernel", "xla")))


@pytest.mark.sample(1)
@each_target
def test_every_tile_of_the_target_in_this_processors_instructions(target, patch, split):
    stand_in = targets.host()._replace(tile_panels=target.tile_panels)
    patch(targets, "host", lambda: stand_in)
    patch(products, "LARGE_MATRIX", 0)  # So tiles prefetch.
    split(tasks=1, members=1, packs=1)
    # One row ends at each step, so every height occurs, in spans of unequal width.
    case = Case("lstm", batch=(13,), time=13, hidden=59, flags=())
    case.options["seq_lengths"] = lengths = case.live.cumsum(0)[:, 0]
    case.live = case.live.cumsum(1) <= lengths[:, None]
    case.check("kernel")


@pytest.mark.sample(1)
@each_target
def test_both_passes_compile_to_vector_code(target):
    case = Case("lstm", hidden=35)
    passes = generated(lambda: case.run(inputs_dtype=jnp.bfloat16), target=target)
    for work in "forward", "backward":
        assert re.search(
            MULTIPLY_ADD[target], compiler.assembly(passes[work].kernel.module(), target)
        )


@pytest.mark.parametrize("target", [AVX512_BF16, AVX2, NEON], ids=lambda t: t.name)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_calls_no_library_function(dtype, target):
    """LLVM falls back on functions such as `__truncsfbf2`, and a missing one aborts the process."""
    module = packing.routine(target, packing.Format.of(dtype, target), True)
    assert not re.search(r"\s(callq?|bl|blr)\s", compiler.assembly(module, target))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        *((target, {"prefetches": True}) for target in MULTIPLY_ADD),
        *((target, {"in_bands": True}) for target in (AVX512, AVX2, NEON)),
        *((target, {"trim": 8}) for target in (AVX2, NEON)),
    ],
    ids=lambda one: one.name if isinstance(one, targets.Target) else min(one),
)
def test_no_tile_spills_its_sums(target, options):
    tiling = tiles.Tiling(1 + target.has_bfloat16_dot, **options)
    assembly = compiler.assembly(tiles.routine(target, tiling), target)
    loops = re.findall(r"^(\.?LBB\w+):((?:\n\t.*)*?\s\1)$", assembly, re.MULTILINE)
    tile_loops = [body for _, body in loops if re.search(MULTIPLY_ADD[target], body)]
    assert len(tile_loops) == (
        2 if tiling.in_bands else 4 if tiling.trim else sum(target.tile_panels)
    )
    for body in tile_loops:
        assert not re.search(r"mm\d+, .*\(%rsp\)|\(%rsp\), %[xyz]mm|q\d+, \[sp", body), body


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (AVX2.triple, AVX512_BF16.needs | {"sse4a"}, AVX512_BF16),
        (AVX2.triple, AVX512_BF16.needs, AVX512),  # Intel's.
        (AVX2.triple, AVX512.needs, AVX512),
        (AVX2.triple, AVX2.needs | {"avx512f"}, AVX2),
        (NEON.triple, set(), NEON),
    ],
)
def test_the_target_follows_the_processors_features(triple, features, expected, monkeypatch):
    monkeypatch.setattr(binding, "get_process_triple", lambda: triple)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: dict.fromkeys(features, True))
    assert targets.host.__wrapped__() == expected


def test_an_older_processor_gets_the_scan(patch):
    patch(binding, "get_process_triple", lambda: AVX2.triple)
    patch(binding, "get_host_cpu_features", lambda: {"avx": True, "avx2": False})
    patch(targets, "host", targets.host.__wrapped__)
    with pytest.raises(Unsupported, match="neither AVX2 nor NEON"):
        targets.host()
    case = Case("gru")
    assert not uses_kernel(case.scan)
    case.check("auto")
