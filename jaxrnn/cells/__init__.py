"""The cells: pointwise math, each forward beside its hand-derived backward.

gru, lstm, elman   the three cells,
base               what they and a user's own have in common,
activations        and their activations
protocol           how a cell's math reaches its matrices
step               what engines call: that math, with
noise              dropout and zoneout, and with a
derived            backward if the cell has none
usage              checks a forward, and finds which weights it reads
"""

from jaxrnn.cells.base import Cell
from jaxrnn.cells.elman import ElmanCell
from jaxrnn.cells.gru import GRUCell
from jaxrnn.cells.lstm import LSTMCarry, LSTMCell
from jaxrnn.cells.noise import Noise
from jaxrnn.cells.protocol import Carry, Gates, Product, Weights

__all__ = [
    "Carry",
    "Cell",
    "ElmanCell",
    "GRUCell",
    "Gates",
    "LSTMCarry",
    "LSTMCell",
    "Noise",
    "Product",
    "Weights",
]
