"""A thin layer over llvmlite, so that the code we generate reads like Python.

Operators on `Int`, `Vector` and `Pointer` append instructions to a function, and `with` blocks
append its loops and branches. Nothing here knows about recurrent networks.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from llvmlite import ir

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()

ENTRY = "jaxrnn_entry"
"""What a module calls its one public function, until the compiler names it."""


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

    def on_bits(self, instruction: str, number: int) -> "Vector":
        """Applies an integer instruction, such as "shl", to each float's bits and a number."""
        builder, integers = self.code.builder, ir.VectorType(INT32, self.lanes)
        bits = builder.bitcast(self.raw, integers), ir.Constant(integers, number)
        return self.like(builder.bitcast(getattr(builder, instruction)(*bits), self.raw.type))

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
        """Reads floats, or bytes as truth values."""
        builder, kind = self.code.builder, ir.VectorType(self.element, lanes)
        if self.element == FLOAT:
            return Vector(self.code, builder.load(self.raw, typ=kind, align=4))
        flags = builder.load(self.raw, typ=kind, align=1)
        return Vector(self.code, builder.icmp_unsigned("!=", flags, kind(None)))

    def broadcast(self, lanes: int) -> Vector:
        """Reads one float into every lane."""
        one, all_from_first = self.load_vector(1).raw, ir.VectorType(INT32, lanes)(None)
        return Vector(self.code, self.code.builder.shuffle_vector(one, one, all_from_first))

    def store(self, value: Value | int) -> None:
        builder = self.code.builder
        if isinstance(value, Int | int):
            builder.store(builder.trunc(self.code.integer(value).raw, self.element), self.raw)
        else:
            builder.store(value.raw, self.raw, align=4)

    def atomic_add(self, amount: int) -> Int:
        """Adds to a counter that threads share, and returns its new value."""
        before = self.code.builder.atomic_rmw("add", self.raw, INT64(amount), "acq_rel")
        return Int(self.code, before) + amount

    def atomic_load(self) -> Int:
        return Int(self.code, self.code.builder.load_atomic(self.raw, "acquire", 8, typ=INT64))


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = initial.code.allocate(initial.raw.type).raw
        self.value = initial

    @property
    def value(self) -> Any:
        initial = self._initial
        return initial.like(initial.code.builder.load(self._slot, typ=initial.raw.type))

    @value.setter
    def value(self, new: Any) -> None:
        self._initial.code.builder.store(self._initial.coerce(new), self._slot)


class Function:
    """A function being written. Its parameters are `Int`s and `Pointer`s."""

    def __init__(self, module: Any, name: str, returns: Any, parameters: Sequence[Any]) -> None:
        self.module = module
        self._function = ir.Function(module, ir.FunctionType(returns, parameters), name)
        self._function.linkage = "external" if name == ENTRY else "internal"
        for attribute in ("noinline", "nounwind"):
            self._function.attributes.add(attribute)
        self._locals: Any = ir.IRBuilder(self._function.append_basic_block("locals"))
        self.builder: Any = ir.IRBuilder(self._function.append_basic_block("body"))
        self._locals.position_before(self._locals.branch(self.builder.block))
        self.parameters: list[Any] = [
            (Int if raw.type == INT64 else Pointer)(self, raw) for raw in self._function.args
        ]

    # Values

    def integer(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, INT64(int(value)))

    def splat(self, value: float, lanes: int) -> Vector:
        return Vector(self, ir.VectorType(FLOAT, lanes)([float(np.float32(value))] * lanes))

    def null(self) -> Pointer:
        return Pointer(self, POINTER(None))

    def choose(self, condition: Int, if_true: Index, if_false: Index) -> Int:
        choices = self.integer(if_true).raw, self.integer(if_false).raw
        return Int(self, self.builder.select(condition.raw, *choices))

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.integer(initial) if isinstance(initial, int) else initial)

    def allocate(self, kind: Any) -> Pointer:
        """Stack memory. It is reserved once, on entry, even if this is called in a loop."""
        slot: Any = self._locals.alloca(kind)
        self._locals.position_before(self._locals.block.terminator)
        slot.type, slot.align = POINTER, 16
        return Pointer(self, slot, kind)

    def constant(self, data: bytes) -> Pointer:
        """Read-only memory that holds `data`."""
        kind = ir.ArrayType(BYTE, len(data))
        variable: Any = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("data"))
        variable.initializer = kind(bytearray(data))
        variable.global_constant, variable.linkage = True, "private"
        return Pointer(self, self.builder.bitcast(variable, POINTER))

    def address_of(self, function: "Function") -> Pointer:
        return Pointer(self, self.builder.bitcast(function._function, POINTER))

    # Control flow

    def call(self, callee: str | Pointer, returns: Any, *arguments: Value | int) -> Any:
        """Calls a function by name or by address, and returns LLVM's value."""
        raws = [(a if isinstance(a, Value) else self.integer(a)).raw for a in arguments]
        kind = ir.FunctionType(returns, [raw.type for raw in raws])
        if isinstance(callee, Pointer):
            function = self.builder.inttoptr(callee.as_int().raw, kind.as_pointer())
        else:
            function = self.module.globals.get(callee) or ir.Function(self.module, kind, callee)
        return self.builder.call(function, raws)

    def finish(self, result: Value | None = None) -> None:
        """Returns from the function."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.raw)

    def when(self, condition: Int) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Int]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block(n) for n in ("test", "loop", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
        """A loop like Python's `for index in range(start, stop, step)`, for a positive step."""
        counter = self.variable(start)
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def switch(self, value: Int, cases: Sequence[int]) -> Iterator[int]:
        """Yields each case while the code to run for it is being written."""
        end = self.builder.append_basic_block("end")
        jump = self.builder.switch(value.raw, end)
        for case in cases:
            block = self.builder.append_basic_block("case")
            jump.add_case(INT64(case), block)
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(end)
        self.builder.position_at_end(end)


class Struct:
    """A C struct in memory, laid out as a ctypes class says. Its fields are attributes."""

    def __init__(self, layout: Any, address: Pointer) -> None:
        vars(self).update(layout=layout, address=address)

    @classmethod
    def on_stack(cls, code: Function, layout: Any, **fields: Value | int) -> "Struct":
        struct = cls(layout, code.allocate(ir.ArrayType(BYTE, ctypes.sizeof(layout))))
        for name, value in fields.items():
            setattr(struct, name, value)
        return struct

    def field(self, name: str) -> Pointer:
        """The address of a field."""
        address = self.address.to(BYTE) + getattr(self.layout, name).offset
        return address.to(_element(dict(self.layout._fields_)[name]))

    def __getattr__(self, name: str) -> Any:
        kind, field = dict(self.layout._fields_)[name], self.field(name)
        if issubclass(kind, ctypes.Structure):
            return Struct(kind, field)
        if issubclass(kind, ctypes.Array):
            return field.to(_element(kind._type_))
        if field.element != POINTER:
            return field.load()
        if kind is ctypes.c_void_p:
            return field.load_pointer()
        if issubclass(kind._type_, ctypes.Structure):
            return Struct(kind._type_, field.load_pointer())
        return field.load_pointer(_element(kind._type_))

    def __setattr__(self, name: str, value: Value | int) -> None:
        self.field(name).store(value)


def _element(kind: Any) -> Any:
    """The LLVM type of a ctypes integer or pointer."""
    if kind is ctypes.c_void_p or hasattr(kind, "contents"):
        return POINTER
    return ir.IntType(8 * ctypes.sizeof(kind))
