"""The cells: pointwise math, each forward beside its hand-derived backward.

gru, lstm, elman   the three cells,
base               what they and a user's own have in common,
activations        and their activations
protocol           how a cell's math reaches its matrices,
weights            and the products that it gets
step               that math as a step function, with
noise              dropout and zoneout
function           a user's step function as it is
"""

from jaxrnn.cells.base import Cell
from jaxrnn.cells.elman import ElmanCell
from jaxrnn.cells.function import FunctionCell
from jaxrnn.cells.gru import GRUCell
from jaxrnn.cells.lstm import LSTMCarry, LSTMCell
from jaxrnn.cells.noise import Noise
from jaxrnn.cells.protocol import Carry, Gates, Product, Weights

__all__ = [
    "Carry",
    "Cell",
    "ElmanCell",
    "FunctionCell",
    "GRUCell",
    "Gates",
    "LSTMCarry",
    "LSTMCell",
    "Noise",
    "Product",
    "Weights",
]
