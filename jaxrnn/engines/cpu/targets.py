"""The instruction sets that we generate code for."""

import functools
from typing import NamedTuple

from llvmlite import binding

from jaxrnn.graphs.vocabulary import Unsupported

PANEL = 16
"""Floats in a cache line: the width of a panel of columns in a product, on every target."""


class Target(NamedTuple):
    """An instruction set, and the product tiles that its registers hold.

    Attributes:
        name: The instruction set's usual name.
        triple: LLVM's name for the architecture and the operating system.
        cpu: LLVM's name for the oldest processor that has the instructions.
        needs: The features that a processor must have: that one's, and any on top.
        tile_panels: For tiles of 1, 2, ... rows, the most panels that they may span.
            A tile needs 8 registers of sums to hide the latency of a multiply-add, and must leave
            some free, or it spills: one for each operand along its shorter side, and one more.
    """

    name: str
    triple: str
    cpu: str
    needs: frozenset[str]
    tile_panels: tuple[int, ...]

    @property
    def lanes(self) -> int:
        """The floats in a register."""
        return 4 if self.is_arm else 16 if "avx512f" in self.needs else 8

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.needs

    @property
    def has_int8_dot(self) -> bool:
        return not self.needs.isdisjoint({"avx512vnni", "avxvnni", "dotprod"})

    @property
    def int8_pairs_saturate(self) -> bool:
        """Whether it adds the products of two neighbouring bytes in 16 bits, with one unsigned."""
        return not (self.has_int8_dot or self.is_arm)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")


def _triple(architecture: str) -> str:
    return f"{architecture}-{binding.get_process_triple().partition('-')[2]}"


_V3 = frozenset({"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

# A panel takes 1 of AVX-512's 32 registers, 2 of AVX2's 16, and 4 of NEON's 32.
AVX512 = Target("AVX-512", _triple("x86_64"), "x86-64-v4", _V4, (12, 6, 4, 4, 4, 4, 3, 3))
AVX512_BF16 = AVX512._replace(name="AVX-512 BF16", needs=_V4 | {"avx512bf16"})
AVX2 = Target("AVX2", _triple("x86_64"), "x86-64-v3", _V3, (6, 3, 2, 1, 1, 1))
NEON = Target("NEON", _triple("aarch64"), "generic", frozenset(), (4, 2, 1, 1, 1))

# With dot products of bytes, which only int8 weights use.
AVX512_VNNI = AVX512._replace(name="AVX-512 VNNI", needs=_V4 | {"avx512vnni"})
AVX2_VNNI = AVX2._replace(name="AVX-VNNI", needs=_V3 | {"avxvnni"})
NEON_DOT = NEON._replace(name="NEON DotProd", needs=frozenset({"dotprod"}))


def runs_here(target: Target) -> bool:
    """Whether this processor has the target's instructions. One that it lacks kills the process."""
    if target.triple != binding.get_process_triple().replace("arm64", "aarch64"):
        return False
    return all(binding.get_host_cpu_features().get(feature) for feature in target.needs)


@functools.cache
def host() -> Target:
    """The best target that this processor can run."""
    # The bfloat16 dot product doubles the speed on AMD's, which alone have SSE4a. On Intel's it is
    # reported to be slower than float32.
    dot_pays = binding.get_host_cpu_features().get("sse4a")
    for target in (AVX512_BF16,) * bool(dot_pays) + (AVX512, AVX2, NEON):
        if runs_here(target):
            return target
    raise Unsupported(f"this processor ({binding.get_host_cpu_name()}) has neither AVX2 nor NEON")
