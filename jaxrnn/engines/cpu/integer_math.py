"""Vector code for int32. A `Vector` holds their bits, so tables need not tell them from floats."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.values import FLOAT, INT32, Vector

_LEAST = -(2**31)


def constant(code: Function, value: int, lanes: int) -> Vector:
    return code.splat(0, lanes).on_bits("or_", value)


def convert(x: Vector, source: str, destination: str) -> Vector:
    """Between "bool", "int32" and "float32". As in XLA, floats saturate and NaN becomes 0."""
    code, floats = x.code, ir.VectorType(FLOAT, x.lanes)
    if source == "bool":
        return x.select(constant(code, 1, x.lanes) if destination == "int32" else 1, 0)
    if destination == "bool":
        return _compare("!=")(x, 0) if source == "int32" else x.differs(0)
    if source == "int32":
        return x.like(code.builder.sitofp(_integers(x, x), floats))
    name = f"llvm.fptosi.sat.v{x.lanes}i32.v{x.lanes}f32"
    return x.like(code.builder.bitcast(code.call(name, ir.VectorType(INT32, x.lanes), x), floats))


def _integers(value: Vector | int, like: Vector) -> Any:
    kind = ir.VectorType(INT32, like.lanes)
    return kind(value) if isinstance(value, int) else like.code.builder.bitcast(value.raw, kind)


def _compare(how: str) -> Callable[[Vector, Any], Vector]:
    return lambda x, y: x.like(x.code.builder.icmp_signed(how, _integers(x, x), _integers(y, x)))


def _instruction(name: str) -> Callable[[Vector, Any], Vector]:
    return lambda x, y: x.on_bits(name, y)


def _number(value: int, like: Vector) -> Vector:
    return constant(like.code, value, like.lanes)


def _divide(name: str, x: Vector, y: Vector, by_zero: Vector) -> Vector:
    """The processor would trap where XLA has an answer: at zero, and at the least over −1."""
    zero, overflows = _equal(y, 0), _equal(x, _LEAST) & _equal(y, -1)
    return zero.select(by_zero, x.on_bits(name, (zero | overflows).select(_number(1, x), y)))


def _negative(x: Vector) -> Vector:
    return _number(0, x).on_bits("sub", x)


def _max(x: Vector, y: Vector) -> Vector:
    return _less(x, y).select(y, x)


def _min(x: Vector, y: Vector) -> Vector:
    return _less(x, y).select(x, y)


_equal, _less = _compare("=="), _compare("<")

OPERATIONS: dict[str, Callable[..., Vector]] = {
    "abs": lambda x: _max(x, _negative(x)),
    "add": _instruction("add"),
    "add_any": _instruction("add"),
    "and": _instruction("and_"),
    "clamp": lambda low, x, high: _min(_max(x, low), high),
    "div": lambda x, y: _divide("sdiv", x, y, _number(-1, x)),
    "eq": _equal,
    "ge": _compare(">="),
    "gt": _compare(">"),
    "le": _compare("<="),
    "lt": _less,
    "max": _max,
    "min": _min,
    "mul": _instruction("mul"),
    "ne": _compare("!="),
    "neg": _negative,
    "not": lambda x: x.on_bits("xor", -1),
    "or": _instruction("or_"),
    "rem": lambda x, y: _divide("srem", x, y, x),
    "sign": lambda x: _min(_max(x, _number(-1, x)), _number(1, x)),
    "square": lambda x: x.on_bits("mul", x),
    "sub": _instruction("sub"),
    "xor": _instruction("xor"),
}
"""By the name of the primitive."""
