"""Rearranges and rounds the operands of a product into the form that tiles read."""

from typing import Any, NamedTuple

from llvmlite import ir

from jaxrnn.engines.cpu import compiler
from jaxrnn.engines.cpu.code import ENTRY, Function
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import Matrix
from jaxrnn.engines.cpu.values import (
    BYTE,
    ELEMENTS,
    FLOAT,
    INT32,
    INT64,
    POINTER,
    VOID,
    Index,
    Pointer,
    Vector,
)


class Format(NamedTuple):
    """How tiles take operands: rounded to a dtype, in 32-bit *words* of one value or several.

    Attributes:
        lift: What is added to a left operand of int8, where the instruction takes it unsigned.
    """

    dtype: str
    per_word: int
    lift: int = 0

    @classmethod
    def of(cls, dtype: str, target: Target) -> "Format":
        if dtype == "int8":
            return cls(dtype, 4, 0 if target.is_arm else 128)
        return cls(dtype, 2 if dtype == "bfloat16" and target.has_bfloat16_dot else 1)

    @property
    def rounds(self) -> bool:
        return self.dtype != "float32"

    def words(self, depth: Any) -> Any:
        return (depth + self.per_word - 1) // self.per_word

    def room(self, depth: int) -> int:
        """The words that packing may write for this depth, which are whole blocks."""
        return -(-self.words(depth) // PANEL) * PANEL

    def encode(self, values: Vector, lift: int = 0) -> Vector:
        """A panel of words, from as many values as they hold."""
        code = values.code
        if self.dtype == "int8":
            # Adding 1.5 × 2²³ rounds to an integer, and leaves it in the low bits.
            bits = (values + (1.5 * 2**23 + lift)).raw
            bits = code.builder.bitcast(bits, ir.VectorType(INT32, values.lanes))
            narrowed = code.builder.trunc(bits, ir.VectorType(BYTE, values.lanes))
        else:
            narrowed = values.narrow(ELEMENTS[self.dtype])
        if self.per_word > 1:
            return Vector(code, code.builder.bitcast(narrowed, ir.VectorType(FLOAT, PANEL)))
        return Vector.widen(code, narrowed)


def encode_rows(form: Format, out: Matrix, source: Matrix, rows: Index, depth: int) -> None:
    """Emits the conversion of a left operand."""
    code, lanes = out.address.code, PANEL * form.per_word
    whole = depth // lanes
    with code.range(0, rows) as row:
        with code.range(0, whole) as block:
            values = source.at(row, block * lanes).load_vector(lanes)
            out.at(row, block * PANEL).store(form.encode(values, form.lift))
        if rest := depth % lanes:
            values = source.at(row, whole * lanes).load_first(rest, lanes)
            out.at(row, whole * PANEL).store(form.encode(values, form.lift))


def pack(
    target: Target,
    form: Format,
    out: Matrix,
    source: Matrix,
    depth: Index,
    columns: Index,
    *,
    transposed: bool = False,
) -> None:
    """Emits a call that makes a right operand, `[depth, columns]`, of `source` or its transpose.

    It reads nothing outside the matrix, and fills the last panel and the last block with zeros.
    """
    name = compiler.linked(routine, target, form, transposed)
    shape = (columns, depth) if transposed else (depth, columns)
    out.address.code.call(name, VOID, *shape, *out, source.address, source.row_stride)


def routine(_: Target, form: Format, transposed: bool) -> Any:
    """The LLVM module of `pack`. It goes through the source in blocks that give 16 × 16 words."""
    code = Function(
        ir.Module("pack"), ENTRY, VOID, [INT64, INT64, POINTER, INT64, INT64, POINTER, INT64]
    )
    rows, columns, *views = code.parameters
    out, source = Matrix(*views[:3]), Matrix(views[3], views[4], 1)
    deep = PANEL * form.per_word
    height, width = (PANEL, deep) if transposed else (deep, PANEL)
    staging = Matrix(code.allocate(ir.ArrayType(FLOAT, height * width)).to(FLOAT), width, 1)

    with code.range(0, rows, height) as row, code.range(0, columns, width) as column:
        block = source.from_(row, column)
        at_edge = (row + height > rows) | (column + width > columns)
        with code.when(at_edge), code.range(0, height) as line:
            count = code.choose(row + line < rows, columns - column, 0)
            staging.at(line, 0).store(block.at(line, 0).load_first(count, width))
        block = staging.if_(at_edge, block)
        lines = [block.at(line, 0).load_vector(width) for line in range(height)]
        if transposed:
            words = _transpose([form.encode(line) for line in lines])
        else:
            words = [form.encode(line) for line in _side_by_side(lines, form.per_word)]
        k, n = (column, row) if transposed else (row, column)
        corner: Pointer = out.at(k // form.per_word, n // PANEL)
        for index, word in enumerate(words):
            (corner + index * out.row_stride).store(word)
    code.finish()
    return code.module


def _interleaved(lanes: range) -> list[int]:
    return [lane + offset for lane in lanes for offset in (0, PANEL)]


def _side_by_side(lines: list[Vector], count: int) -> list[Vector]:
    """Makes one line of every `count`, with each column's values next to each other."""
    if count == 1:
        return lines
    half = count // 2
    lines = _side_by_side(lines, half)
    lanes = [n * half + i for n in _interleaved(range(PANEL)) for i in range(half)]
    return [one.shuffle(other, lanes) for one, other in zip(lines[::2], lines[1::2], strict=True)]


def _transpose(lines: list[Vector]) -> list[Vector]:
    """Each round of interleaving turns the 8 bits of (line, lane) by one."""
    half = PANEL // 2
    for _ in range(4):
        lines = [
            one.shuffle(other, _interleaved(lanes))
            for one, other in zip(lines[:half], lines[half:], strict=True)
            for lanes in (range(half), range(half, PANEL))
        ]
    return lines
