"""Flax Linen modules. They own parameters, and call `jaxrnn.scan` or `jaxrnn.step`."""

from jaxrnn.linen.cells import ElmanCell, GRUCell, LSTMCell, RecurrentCell
from jaxrnn.linen.rnn import RNN
from jaxrnn.linen.sequence import GRU, LSTM, Elman, Recurrent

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
