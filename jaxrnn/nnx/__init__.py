"""Flax NNX modules. They own parameters and call `jaxrnn.scan`."""

from jaxrnn.nnx.sequence import GRU, LSTM, Elman

__all__ = ["GRU", "LSTM", "Elman"]
