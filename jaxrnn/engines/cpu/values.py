"""The values of generated code. Their operators append instructions to a function."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from llvmlite import ir

if TYPE_CHECKING:
    from jaxrnn.engines.cpu.code import Function

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
HALF, BFLOAT_BITS = ir.HalfType(), ir.IntType(16)

ELEMENTS = {
    "bool": BYTE,
    "bfloat16": BFLOAT_BITS,
    "float16": HALF,
    "float32": FLOAT,
    "int32": FLOAT,  # Vectors hold their bits.
}
"""How memory holds each dtype."""


class Value:
    """Something that the generated code computes when it runs."""

    def __init__(self, code: "Function", raw: Any) -> None:
        self.code = code
        self.raw = raw

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the kernel runs. Use `Function.when`.")

    def __eq__(self, other: object) -> bool:
        raise TypeError("This value is not known until the kernel runs. Use `equals` or `differs`.")

    def coerce(self, other: Any) -> Any:
        """The LLVM value of `other`. A Python number becomes a constant of this value's type."""
        return other.raw if isinstance(other, Value) else ir.Constant(self.raw.type, other)

    def like(self, raw: Any) -> Self:
        """Wraps another LLVM value as the same kind of value."""
        return type(self)(self.code, raw)


def _binary(instruction: str, *prefix: str, swap: bool = False, **options: Any) -> Any:
    def operator(self: Value, other: Any) -> Value:
        operands = [self.raw, self.coerce(other)][:: -1 if swap else 1]
        return self.like(getattr(self.code.builder, instruction)(*prefix, *operands, **options))

    return operator


class Int(Value):
    """A 64-bit integer, or the truth value that comparing two gives."""

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # For values that are not negative.
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lt__, __le__ = _binary("icmp_signed", "<"), _binary("icmp_signed", "<=")
    __gt__, __ge__ = _binary("icmp_signed", ">"), _binary("icmp_signed", ">=")
    equals, differs = _binary("icmp_signed", "=="), _binary("icmp_signed", "!=")

    def __invert__(self) -> "Int":
        return self.like(self.code.builder.not_(self.raw))

    def as_count(self) -> "Int":
        """A truth value as 1 or 0."""
        return self.code.choose(self, 1, 0)

    def at_most(self, limit: "Index") -> "Int":
        return self.code.choose(self < limit, self, limit)

    def ceil_div(self, divisor: "Index") -> "Int":
        return (self + divisor - 1) // divisor


Index = Int | int


class Vector(Value):
    """Some lanes of float32, or of truth values. LLVM splits it over as many registers as needed.

    The one liberty allowed is fusing a product into a sum, so NaN and infinity behave as usual.
    """

    __add__ = __radd__ = _binary("fadd", flags=["contract"])
    __mul__ = __rmul__ = _binary("fmul", flags=["contract"])
    __sub__ = _binary("fsub", flags=["contract"])
    __rsub__ = _binary("fsub", flags=["contract"], swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", swap=True)
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lt__, __le__ = _binary("fcmp_ordered", "<"), _binary("fcmp_ordered", "<=")
    __gt__, __ge__ = _binary("fcmp_ordered", ">"), _binary("fcmp_ordered", ">=")
    equals, differs = _binary("fcmp_ordered", "=="), _binary("fcmp_unordered", "!=")

    def __neg__(self) -> "Vector":
        return self.like(self.code.builder.fneg(self.raw))

    def __invert__(self) -> "Vector":
        return self.like(self.code.builder.not_(self.raw))

    @property
    def lanes(self) -> int:
        return self.raw.type.count

    def coerce(self, other: Any) -> Any:
        return (other if isinstance(other, Value) else self.code.splat(other, self.lanes)).raw

    def select(self, if_true: "Vector | float", if_false: "Vector | float") -> "Vector":
        """Chooses lane by lane, as these truth values say."""
        choices = self.coerce(if_true), self.coerce(if_false)
        return self.like(self.code.builder.select(self.raw, *choices))

    def intrinsic(self, name: str, *others: "Vector") -> "Vector":
        """Applies one of LLVM's elementwise functions that every target has an instruction for."""
        name = f"llvm.{name}.v{self.lanes}f32"
        return self.like(self.code.call(name, self.raw.type, self, *others))

    @property
    def boolean(self) -> bool:
        return self.raw.type.element != FLOAT

    def on_bits(self, instruction: str, other: "int | Vector") -> "Vector":
        """Applies an integer instruction, such as "shl", to each float's bits."""
        builder, integers = self.code.builder, ir.VectorType(INT32, self.lanes)
        bits = [
            builder.bitcast(operand.raw, integers)
            if isinstance(operand, Value)
            else integers(operand)
            for operand in (self, other)
        ]
        return self.like(builder.bitcast(getattr(builder, instruction)(*bits), self.raw.type))

    def shuffle(self, other: "Vector", lanes: Iterable[int]) -> "Vector":
        """Picks lanes from this vector followed by another."""
        lanes = list(lanes)
        picks = ir.VectorType(INT32, len(lanes))(lanes)
        return self.like(self.code.builder.shuffle_vector(self.raw, other.raw, picks))

    def narrow(self, element: Any) -> Any:
        """As the nearest values of a type in `ELEMENTS`. Returns LLVM's value."""
        builder, kind = self.code.builder, ir.VectorType(element, self.lanes)
        if element == BYTE:
            return builder.zext((self if self.boolean else self.differs(0)).raw, kind)
        if self.boolean:
            return self.select(1, 0).narrow(element)
        if element != BFLOAT_BITS:
            return builder.fptrunc(self.raw, kind)
        # Not every target has an instruction for it. Ties go to even, and NaN must not carry over.
        odd = self.on_bits("lshr", 16).on_bits("and_", 1)
        rounded = self.on_bits("add", odd.on_bits("add", 2**15 - 1))
        high = self.differs(self).select(float("nan"), rounded).on_bits("lshr", 16)
        return builder.trunc(builder.bitcast(high.raw, ir.VectorType(INT32, self.lanes)), kind)

    @classmethod
    def widen(cls, code: "Function", raw: Any) -> "Vector":
        """The inverse of `narrow`. Bytes become truth values."""
        builder, floats = code.builder, ir.VectorType(FLOAT, raw.type.count)
        if raw.type.element == BYTE:
            return cls(code, builder.icmp_unsigned("!=", raw, raw.type(None)))
        if raw.type.element != BFLOAT_BITS:
            return cls(code, builder.fpext(raw, floats))
        low = builder.zext(raw, ir.VectorType(INT32, raw.type.count))
        return cls(code, builder.bitcast(low, floats)).on_bits("shl", 16)

    def lane_by_lane(self, function: str, *others: "Vector") -> "Vector":
        """Applies a C function of floats, in a loop."""
        code, vectors = self.code, (self, *others)
        slots = [code.allocate(self.raw.type).to(FLOAT) for _ in vectors]
        for slot, vector in zip(slots, vectors, strict=True):
            slot.store(vector)
        with code.range(0, self.lanes) as lane:
            floats = [Value(code, code.builder.load((s + lane).raw, typ=FLOAT)) for s in slots]
            (slots[0] + lane).store(Value(code, code.call(function, FLOAT, *floats)))
        return slots[0].load_vector(self.lanes)


class Pointer(Value):
    """An address. Arithmetic counts in elements, as in C."""

    def __init__(self, code: "Function", raw: Any, element: Any = FLOAT) -> None:
        super().__init__(code, raw)
        self.element = element

    def like(self, raw: Any) -> Self:
        return type(self)(self.code, raw, self.element)

    def to(self, element: Any) -> "Pointer":
        return Pointer(self.code, self.raw, element)

    def __add__(self, offset: Index) -> "Pointer":
        index = self.code.integer(offset).raw
        return self.like(self.code.builder.gep(self.raw, [index], source_etype=self.element))

    def as_int(self) -> Int:
        return Int(self.code, self.code.builder.ptrtoint(self.raw, INT64))

    def is_null(self) -> Int:
        return self.as_int().equals(0)

    def load_flag(self) -> Int:
        """Reads a boolean, as a truth value."""
        return self.load().differs(0)

    def load(self) -> Int:
        """Reads an integer of any width."""
        builder = self.code.builder
        return Int(self.code, builder.sext(builder.load(self.raw, typ=self.element), INT64))

    def load_pointer(self, element: Any = FLOAT) -> "Pointer":
        return Pointer(self.code, self.code.builder.load(self.raw, typ=POINTER), element)

    def load_vector(self, lanes: int) -> Vector:
        """Reads floats of any width, or bytes as truth values."""
        kind = ir.VectorType(self.element, lanes)
        return Vector.widen(self.code, self.code.builder.load(self.raw, typ=kind, align=1))

    def load_first(self, count: Index, lanes: int) -> Vector:
        """Reads `count` floats, and touches no others. The lanes after them are zero."""
        code, numbers = self.code, ir.VectorType(INT64, lanes)
        first = code.builder.insert_element(numbers(None), code.integer(count).raw, INT32(0))
        limit = Vector(code, first).shuffle(Vector(code, first), [0] * lanes).raw
        mask = Value(code, code.builder.icmp_signed("<", numbers(list(range(lanes))), limit))
        zeros, alignment = code.splat(0, lanes), Value(code, INT32(4))
        name = f"llvm.masked.load.v{lanes}f32.p0"
        return Vector(code, code.call(name, zeros.raw.type, self, alignment, mask, zeros))

    def broadcast(self, lanes: int) -> Vector:
        """Reads one value into every lane."""
        one = self.load_vector(1)
        return one.shuffle(one, [0] * lanes)

    def prefetch(self) -> None:
        """Asks for this line in the second-level cache. Any address is safe, as none is read."""
        reading, second_level, data = (Value(self.code, INT32(n)) for n in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, reading, second_level, data)

    def store(self, value: Value | int) -> None:
        builder = self.code.builder
        if isinstance(value, Int | int):
            builder.store(builder.trunc(self.code.integer(value).raw, self.element), self.raw)
        else:
            raw = value.narrow(self.element) if isinstance(value, Vector) else value.raw
            builder.store(raw, self.raw, align=1)

    def atomic(self, operation: str, operand: Index) -> Int:
        """Applies "add" or "max" to a number that threads share. Returns its old value."""
        raw = self.code.integer(operand).raw
        return Int(self.code, self.code.builder.atomic_rmw(operation, self.raw, raw, "acq_rel"))

    def atomic_store(self, value: Int) -> None:
        builder = self.code.builder
        typed = builder.inttoptr(self.as_int().raw, INT64.as_pointer())  # llvmlite insists.
        builder.store_atomic(value.raw, typed, "release", 8)

    def atomic_load(self) -> Int:
        return Int(self.code, self.code.builder.load_atomic(self.raw, "acquire", 8, typ=INT64))
