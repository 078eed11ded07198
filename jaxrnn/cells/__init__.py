"""The cells: pointwise math, each forward beside its hand-derived backward."""

from jaxrnn.cells.base import Carry, Cell, Gates, Product, Weights
from jaxrnn.cells.elman import ElmanCell
from jaxrnn.cells.gru import GRUCell
from jaxrnn.cells.lstm import LSTMCarry, LSTMCell

__all__ = [
    "Carry",
    "Cell",
    "ElmanCell",
    "GRUCell",
    "Gates",
    "LSTMCarry",
    "LSTMCell",
    "Product",
    "Weights",
]
