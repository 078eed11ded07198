"""Flax NNX modules. They own parameters, and call `jaxrnn.scan` or `jaxrnn.step`."""

from jaxrnn.nnx.cells import ElmanCell, GRUCell, LSTMCell, RecurrentCell
from jaxrnn.nnx.rnn import RNN
from jaxrnn.nnx.sequence import GRU, LSTM, Elman, Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Elman",
    "ElmanCell",
    "GRUCell",
    "LSTMCell",
    "Recurrent",
    "RecurrentCell",
]
