"""The cells: pointwise math, for the classic ones beside its hand-derived backward.

gru, lstm, elman   the three classic cells,
base               what they and a user's own have in common,
activations        and their activations
minimal, normed    minGRU and minLSTM; the GRU and the LSTM with layer norm
slstm, lru, rglru  xLSTM's sLSTM; the linear recurrent unit; Griffin's
declared           how those seven draw and check their weights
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
from jaxrnn.cells.lru import LRUCell
from jaxrnn.cells.lstm import LSTMCarry, LSTMCell
from jaxrnn.cells.minimal import MinGRUCell, MinLSTMCell
from jaxrnn.cells.noise import Noise
from jaxrnn.cells.normed import LayerNormGRUCell, LayerNormLSTMCell
from jaxrnn.cells.protocol import Carry, Gates, Product, Weights
from jaxrnn.cells.rglru import RGLRUCell
from jaxrnn.cells.slstm import SLSTMCarry, SLSTMCell

__all__ = [
    "Carry",
    "Cell",
    "ElmanCell",
    "FunctionCell",
    "GRUCell",
    "Gates",
    "LRUCell",
    "LSTMCarry",
    "LSTMCell",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "MinGRUCell",
    "MinLSTMCell",
    "Noise",
    "Product",
    "RGLRUCell",
    "SLSTMCarry",
    "SLSTMCell",
    "Weights",
]
