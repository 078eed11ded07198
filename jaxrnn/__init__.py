"""Recurrent primitives for JAX. The Flax modules are in `jaxrnn.nnx`."""

from jaxrnn.cells import Cell, ElmanCell, GRUCell, LSTMCarry, LSTMCell, Product
from jaxrnn.layers import Bidirectional, Layer, Reversed, Stack
from jaxrnn.pytree import option
from jaxrnn.sequence import initialize_carry, scan, step

__all__ = [
    "Bidirectional",
    "Cell",
    "ElmanCell",
    "GRUCell",
    "LSTMCarry",
    "LSTMCell",
    "Layer",
    "Product",
    "Reversed",
    "Stack",
    "initialize_carry",
    "option",
    "scan",
    "step",
]
