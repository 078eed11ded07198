"""Views of the matrices that products read and write."""

from typing import NamedTuple

from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.values import Index, Int, Pointer


class Matrix(NamedTuple):
    """A strided view. A column of `left` is one float; a column of the others is a panel."""

    address: Pointer
    row_stride: Index
    column_stride: Index

    def at(self, row: Index, column: Index) -> Pointer:
        return self.address + row * self.row_stride + column * self.column_stride

    def at_float(self, row: Index, column: int) -> Pointer:
        """For a view whose columns are panels."""
        return self.at(row, column // PANEL) + column % PANEL

    def from_(self, row: Index, column: Index) -> "Matrix":
        return self._replace(address=self.at(row, column))

    def from_column(self, floats: Index) -> "Matrix":
        """It may start inside a panel, if those lie side by side."""
        return self._replace(address=self.address + self.column_stride * floats // PANEL)

    def mirrored(self, columns: Index) -> "Matrix":
        return Matrix(self.at(0, columns - 1), self.row_stride, 0 - self.column_stride)

    def transposed(self) -> "Matrix":
        return Matrix(self.address, self.column_stride, self.row_stride)

    def if_(self, condition: Int, otherwise: "Matrix") -> "Matrix":
        pairs = zip(self, otherwise, strict=True)
        return Matrix(*(condition.code.choose(condition, *pair) for pair in pairs))


def count_panels(columns: int) -> int:
    return -(-columns // PANEL)


def zeros(code: Function) -> Matrix:
    """Zeros of any shape, to start from."""
    return Matrix(code.constant(bytes(4 * PANEL)), 0, 0)
