"""The C header of an export."""

import math
import re
import string
from typing import Any, NamedTuple

import jax

from jaxrnn.engines.cpu.targets import Target
from jaxrnn.native.lowering import Lowered

_C_TYPES = {
    "bfloat16": "uint16_t",
    "bool": "bool",
    "complex64": "float",
    "float16": "uint16_t",
    "float32": "float",
    "int32": "int32_t",
}

_HEADER = string.Template("""\
/* ${name}: a recurrent layer with ${weights} weights, exported by jaxrnn.
 * Link with libm and ${name}.o, which is machine code for ${instructions} on ${triple}. */

#ifndef JAXRNN_EXPORT_${name}_H
#define JAXRNN_EXPORT_${name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
${includes}
#ifdef __cplusplus
extern "C" {
#endif
${sizes}
/* One sequence's carry, and room to work in. It holds no pointer, so it can be copied.
 * States are independent: each may be used by another thread. */
typedef struct ${name}_state {
    float opaque[${floats}];
} ${name}_state;

/* Puts a state at the layer's start. Call it before the first ${name}_run. */
void ${name}_reset(${name}_state *state);

/* Advances a state by some steps, which may be none.
 *
${arrays} * Arrays are in row-major order, need no alignment, and must not overlap.
 * A call allocates nothing, takes no lock and starts no thread. It flushes denormal numbers to
 * zero, and leaves the floating-point mode as it found it. */
void ${name}_run(${parameters});

/* Whether this processor has the instructions that the other two functions need. */
static inline bool ${name}_supported(void) {
${supported}
}

#ifdef __cplusplus
}
#endif

#endif
""")


class _Array(NamedTuple):
    name: str
    python_name: str
    kind: jax.ShapeDtypeStruct
    const: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape + (2,) * (self.kind.dtype.name == "complex64")

    @property
    def parameter(self) -> str:
        return f"{self.const}{_C_TYPES[self.kind.dtype.name]} *{self.name}"

    @property
    def comment(self) -> str:
        axes = "".join(f"[{size}]" for size in ("steps", *self.shape))
        origin = f"; {_as_comment(self.python_name)}" if self.python_name != self.name else ""
        return f" *   {self.name}{axes}: {self.kind.dtype.name}{origin}\n"


def write(name: str, lowered: Lowered, weights: str) -> str:
    target = lowered.kernel.target
    arrays = _arrays("inputs", lowered.frame, "const ") + _arrays("outputs", lowered.output, "")
    parameters = [f"{name}_state *state", *(array.parameter for array in arrays), "size_t steps"]
    sizes = ",\n".join(f"    {name}_{a.name}_size = {math.prod(a.shape)}" for a in arrays)
    includes, supported = (_arm_check if target.is_arm else _x86_check)(target)
    return _HEADER.substitute(
        name=name,
        weights=weights,
        instructions=target.name,
        triple=target.triple,
        includes=includes,
        sizes=sizes
        and f"\n/* How many values a step has in each array. */\nenum {{\n{sizes}\n}};\n",
        floats=lowered.kernel.state_bytes // 4,
        arrays="".join(array.comment for array in arrays) + " *\n" * bool(arrays),
        parameters=", ".join(parameters),
        supported=supported,
    )


def _arrays(role: str, types: Any, const: str) -> list[_Array]:
    """Leaves are named for their keys if those make distinct identifiers, and else numbered."""
    leaves = jax.tree.leaves_with_path(types)
    keys = [[jax.tree_util.keystr((key,), simple=True) for key in path] for path, _ in leaves]
    names = ["_".join([role, *parts]) for parts in keys]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"\w+", n, re.ASCII) for n in names):
        names = [f"{role}_{index}" for index in range(len(names))]
    return [
        _Array(name, role + jax.tree_util.keystr(path), kind, const)
        for name, (path, kind) in zip(names, leaves, strict=True)
    ]


def _as_comment(text: str) -> str:
    """Escapes all that could end a comment, open one, or join its line to the next."""
    return re.sub(r"[^\w .,'\[\]()-]", lambda m: f"<U+{ord(m[0]):04X}>", text, flags=re.ASCII)


# Where `cpuid` reports each feature: the leaf, the subleaf, the register (eax is 0) and the bit.
_CPUID = {
    "fma": (1, 0, 2, 12),
    "movbe": (1, 0, 2, 22),
    "osxsave": (1, 0, 2, 27),
    "f16c": (1, 0, 2, 29),
    "bmi": (7, 0, 1, 3),
    "avx2": (7, 0, 1, 5),
    "bmi2": (7, 0, 1, 8),
    "avx512f": (7, 0, 1, 16),
    "avx512dq": (7, 0, 1, 17),
    "avx512cd": (7, 0, 1, 28),
    "avx512bw": (7, 0, 1, 30),
    "avx512vl": (7, 0, 1, 31),
    "avx512vnni": (7, 0, 2, 11),
    "avxvnni": (7, 1, 0, 4),
    "lzcnt": (0x80000001, 0, 2, 5),
}

_X86_INCLUDES = """\
#ifdef _MSC_VER
#include <intrin.h>
#endif
"""

_X86 = string.Template("""\
    /* Where cpuid reports each feature: leaf, subleaf, register and bit. */
    static const unsigned needs[][4] = {
${needs}
    };
    unsigned r[4];
    for (size_t i = 0; i < sizeof needs / sizeof *needs; i++) {
#ifdef _MSC_VER
        __cpuidex((int *)r, (int)needs[i][0], (int)needs[i][1]);
#else
        __asm__ __volatile__("cpuid" : "=a"(r[0]), "=b"(r[1]), "=c"(r[2]), "=d"(r[3])
                                     : "a"(needs[i][0]), "c"(needs[i][1]));
#endif
        if (!(r[needs[i][2]] >> needs[i][3] & 1)) return false;
    }
    /* The system must also keep the vector registers. */
#ifdef _MSC_VER
    r[0] = (unsigned)_xgetbv(0);
#else
    __asm__ __volatile__("xgetbv" : "=a"(r[0]), "=d"(r[3]) : "c"(0));
#endif
    return (r[0] & ${registers}) == ${registers};""")


def _x86_check(target: Target) -> tuple[str, str]:
    """The includes, and the body of the function that asks the processor."""
    needs = sorted((_CPUID[feature], feature) for feature in target.needs | {"osxsave"})
    lines = [
        f"        {{{at[0]:#x}, {at[1]}, {at[2]}, {at[3]}}}, /* {name} */" for at, name in needs
    ]
    # macOS turns on the registers of AVX-512 only once a thread has used them.
    wide = "avx512f" in target.needs and "apple" not in target.triple
    return _X86_INCLUDES, _X86.substitute(
        needs="\n".join(lines), registers=hex(0xE6 if wide else 6)
    )


def _arm_check(target: Target) -> tuple[str, str]:
    if not target.has_int8_dot or "apple" in target.triple:
        return "", "    return true; /* Every processor of this target has them. */"
    if "windows" in target.triple:
        asked = "IsProcessorFeaturePresent(43) != 0; /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */"
        return "#include <windows.h>\n", f"    return {asked}"
    return "#include <sys/auxv.h>\n", "    return getauxval(AT_HWCAP) >> 20 & 1; /* ASIMDDP */"
