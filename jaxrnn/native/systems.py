"""The names of the targets: an instruction set, and an operating system."""

from typing import Any

from jaxrnn import checks
from jaxrnn.engines.cpu import targets
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.graphs.vocabulary import Unsupported

# The best first. Each second name adds the instructions for dot products of bytes.
INSTRUCTIONS = {
    "avx512-vnni": targets.AVX512_VNNI,
    "avx512": targets.AVX512,
    "avx2-vnni": targets.AVX2_VNNI,
    "avx2": targets.AVX2,
    "neon-dot": targets.NEON_DOT,
    "neon": targets.NEON,
}
SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0", "windows": "pc-windows-msvc"}


def here(weights: str) -> Target:
    """The best target that this machine runs. It asks for dot products only if they are used."""
    for target in INSTRUCTIONS.values():
        if targets.runs_here(target) and (weights == "int8" or not target.has_int8_dot):
            return target
    raise Unsupported("this processor has neither AVX2 nor NEON")


def named(name: Any, weights: str) -> Target:
    """The target of a name such as "avx2-windows". Without a system, it is for this one."""
    if name is None:
        return here(weights)
    if isinstance(name, str):
        if name in INSTRUCTIONS:
            return INSTRUCTIONS[name]
        instructions, _, system = name.rpartition("-")
        if instructions in INSTRUCTIONS and system in SYSTEMS:
            target = INSTRUCTIONS[instructions]
            return target._replace(triple=f"{target.triple.partition('-')[0]}-{SYSTEMS[system]}")
    raise ValueError(
        f"`target` must be one of {tuple(INSTRUCTIONS)}, alone or followed by '-' and one of "
        f"{tuple(SYSTEMS)}, as in 'neon-linux'; got {checks.show(name)}."
    )
