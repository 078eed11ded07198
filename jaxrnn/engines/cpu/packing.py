"""Rearranges and rounds the operands of a product into the form that tiles read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from jaxrnn.engines.cpu import compiler
from jaxrnn.engines.cpu.code import ENTRY, Function
from jaxrnn.engines.cpu.matrices import Matrix
from jaxrnn.engines.cpu.targets import PANEL, Target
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
        words = (_transposed if transposed else _straight)(form, block)
        k, n = (column, row) if transposed else (row, column)
        corner: Pointer = out.at(k // form.per_word, n // PANEL)
        for index, word in enumerate(words):
            (corner + index * out.row_stride).store(word)
    code.finish()
    return code.module


def _straight(form: Format, block: Matrix) -> Iterator[Vector]:
    """Makes one word of each column's values in `per_word` lines."""
    for first in range(0, PANEL * form.per_word, form.per_word):
        lines = _joined([block.at(first + n, 0).load_vector(PANEL) for n in range(form.per_word)])
        lanes = (n * PANEL + column for column in range(PANEL) for n in range(form.per_word))
        yield form.encode(lines.shuffle(lines, lanes))


def _transposed(form: Format, block: Matrix) -> Iterator[Vector]:
    """Loads put squares of 4 × 4 words side by side, so no shuffle leaves its 128 bits."""
    four = 4 * form.per_word
    for column in range(0, 4 * four, four):
        pieces = [block.at(line, column).load_vector(four) for line in range(PANEL)]
        lines = [form.encode(_joined(pieces[line::4])) for line in range(4)]
        for _ in range(2):
            lines = [
                one.shuffle(other, _interleaved(half))
                for one, other in zip(lines[:2], lines[2:], strict=True)
                for half in (0, 2)
            ]
        yield from lines


def _interleaved(half: int) -> list[int]:
    """Of every four lanes of two vectors, the two from `half` on."""
    return [n + lane for n in range(half, PANEL, 4) for lane in (0, PANEL, 1, PANEL + 1)]


def _joined(pieces: list[Vector]) -> Vector:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [one.shuffle(other, range(2 * one.lanes)) for one, other in pairs]
    return pieces[0]
