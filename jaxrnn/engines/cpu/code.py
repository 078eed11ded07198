"""A thin layer over llvmlite, so that the code we generate reads like Python.

Operators on `values` append instructions to a function, and `with` blocks append its loops and
branches. Nothing here knows about recurrent networks.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxrnn.engines.cpu.values import (
    BYTE,
    FLOAT,
    INT32,
    INT64,
    POINTER,
    Index,
    Int,
    Pointer,
    Value,
    Vector,
)

ENTRY = "jaxrnn_entry"
"""What a module calls its one public function, until the compiler names it."""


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

    def __init__(
        self, module: Any, name: str, returns: Any, parameters: Sequence[Any], public: bool = False
    ) -> None:
        self.module = module
        self._function = ir.Function(module, ir.FunctionType(returns, parameters), name)
        self._function.linkage = "external" if public or name == ENTRY else "internal"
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

    def choose(self, condition: Int, if_true: Any, if_false: Any) -> Any:
        """One of two integers, or of two pointers."""
        one, other = (v if isinstance(v, Value) else self.integer(v) for v in (if_true, if_false))
        return one.like(self.builder.select(condition.raw, one.raw, other.raw))

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.integer(initial) if isinstance(initial, int) else initial)

    def count_passes(self) -> Int:
        """How often this call of the function has come by here before."""
        counter = self.allocate(INT64)
        self._locals.store(INT64(0), counter.raw)
        passes = counter.load()
        counter.store(passes + 1)
        return passes

    def allocate(self, kind: Any, align: int = 16) -> Pointer:
        """Stack memory. It is reserved once, on entry, even if this is called in a loop."""
        slot: Any = self._locals.alloca(kind)
        self._locals.position_before(self._locals.block.terminator)
        slot.type, slot.align = POINTER, align
        return Pointer(self, slot, kind)

    def integers(self, count: int) -> Pointer:
        """An array on the stack."""
        return self.allocate(ir.ArrayType(INT64, count)).to(INT64)

    def constant(self, data: bytes) -> Pointer:
        """Read-only memory that holds `data`."""
        kind = ir.ArrayType(BYTE, len(data))
        variable: Any = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("data"))
        variable.initializer = kind(bytearray(data))
        variable.global_constant, variable.linkage, variable.align = True, "private", 64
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
    def while_(self, condition: Callable[[], Int], *, hot: bool = False) -> Iterator[None]:
        """A `hot` loop begins with a cache line. A short one is up to a tenth slower otherwise."""
        test, body, end = (self.builder.append_basic_block(n) for n in ("test", "loop", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        back = self.builder.branch(test)
        if hot:
            options = self.module.add_metadata(
                [self.module.add_metadata(["llvm.loop.align", INT32(64)])]
            )
            options.operands = options, *options.operands[-1:]  # LLVM wants it to name itself.
            back.set_metadata("llvm.loop", options)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def until(self, done: Callable[[], Int]) -> Iterator[None]:
        """A loop that runs at least once."""
        body, end = (self.builder.append_basic_block(name) for name in ("loop", "end"))
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(done().raw, end, body)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def range(
        self, start: Index, stop: Index, step: Index = 1, *, hot: bool = False
    ) -> Iterator[Int]:
        """A loop like Python's `for index in range(start, stop, step)`, for a positive step."""
        counter = self.variable(start)
        with self.while_(lambda: counter.value < stop, hot=hot):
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
