"""The innermost step of a product: a register of sums takes one word of depth.

A word is a float, two bfloat16s or four bytes. With bytes the sums are the bits of int32s, and x86
takes the value as unsigned.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.values import BYTE, INT32, Value, Vector

_INT16 = ir.IntType(16)


class Dot(NamedTuple):
    """How a target multiplies words that hold `per_word` values."""

    target: Target
    per_word: int

    def multiply_add(self, total: Vector, value: Vector, weight: Vector) -> Vector:
        if self.per_word == 1:
            return total + value * weight
        if self.per_word == 2:
            factors = (_as(_BFloat(), 2, word) for word in (weight, value))
            return _call("x86.avx512bf16.dpbf16ps.512", total, total, *factors)
        return _BYTES[self.target.name](total, value, weight)

    def add(self, start: Vector, total: Vector) -> Vector:
        return start.on_bits("add", total) if self.per_word == 4 else start + total


def _vnni(total: Vector, value: Vector, weight: Vector) -> Vector:
    words = [_as(INT32, 1, vector) for vector in (total, value, weight)]
    return _floats(_call(f"x86.avx512.vpdpbusd.{32 * total.lanes}", words[0], *words), total)


def _avx(total: Vector, value: Vector, weight: Vector) -> Vector:
    """`vpmaddubsw` adds two products in 16 bits, so the two weights' sum must lie within ±128."""
    to_pairs, to_fours = {
        8: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
        16: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
    }[total.lanes]
    pairs = _call(to_pairs, _as(_INT16, 2, total), _as(BYTE, 4, value), _as(BYTE, 4, weight))
    fours = _call(to_fours, _as(INT32, 1, total), pairs, pairs.like(pairs.coerce(1)))
    return total.on_bits("add", _floats(fours, total))


def _neon_dot(total: Vector, value: Vector, weight: Vector) -> Vector:
    sums, factors = _as(INT32, 1, total), (_as(BYTE, 4, word) for word in (weight, value))
    return _floats(_call("aarch64.neon.sdot.v4i32.v16i8", sums, sums, *factors), total)


def _neon(total: Vector, value: Vector, weight: Vector) -> Vector:
    shorts, halves = _as(_INT16, 2, total), zip(_split(value, 2), _split(weight, 2), strict=True)
    products = [
        _call("aarch64.neon.smull.v8i16", shorts, *(_as(BYTE, 4, words) for words in half))
        for half in halves
    ]
    pairs = _call("aarch64.neon.addp.v8i16", shorts, *products)
    fours = _call("aarch64.neon.saddlp.v4i32.v8i16", _as(INT32, 1, total), pairs)
    return total.on_bits("add", _floats(fours, total))


# How each target multiplies bytes.
_BYTES = {
    "AVX-512 VNNI": _vnni,
    "AVX-512": _avx,
    "AVX-VNNI": _vnni,
    "AVX2": _avx,
    "NEON DotProd": _neon_dot,
    "NEON": _neon,
}


def _call(intrinsic: str, like: Any, *operands: Value) -> Any:
    return like.like(like.code.call(f"llvm.{intrinsic}", like.raw.type, *operands))


def _as(element: Any, per_word: int, words: Vector) -> Value:
    kind = ir.VectorType(element, per_word * words.lanes)
    return Value(words.code, words.code.builder.bitcast(words.raw, kind))


def _floats(bits: Value, like: Vector) -> Vector:
    return like.like(like.code.builder.bitcast(bits.raw, like.raw.type))


def _split(vector: Vector, lanes: int) -> list[Vector]:
    return [vector.shuffle(vector, range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]


class _BFloat(ir.FloatType):
    """LLVM's `bfloat`, which llvmlite has no class for."""

    def __new__(cls) -> Any:
        return object.__new__(cls)

    def __str__(self) -> Any:
        return "bfloat"
