"""Fast, exact recurrences for JAX: built-in cells, any Flax cell or your own function.

The Flax modules are in `jaxrnn.nnx` and `jaxrnn.linen`, and `jaxrnn.native` serves a layer without
JAX.
"""

from jaxrnn import exporting, interop, ops, ragged
from jaxrnn.cells import (
    Cell,
    ElmanCell,
    FunctionCell,
    GRUCell,
    LayerNormGRUCell,
    LayerNormLSTMCell,
    LRUCell,
    LSTMCarry,
    LSTMCell,
    MinGRUCell,
    MinLSTMCell,
    Product,
    RGLRUCell,
    SLSTMCarry,
    SLSTMCell,
)
from jaxrnn.engines import EngineChoice, which_engines
from jaxrnn.gradcheck import GradientReport, check_gradients
from jaxrnn.layers import Bidirectional, Layer, Residual, Reversed, Stack
from jaxrnn.pytree import option
from jaxrnn.regularization import add_decay, l2_penalty
from jaxrnn.sequence import initialize_carry, scan, step

exporting.register()

__all__ = [
    "Bidirectional",
    "Cell",
    "ElmanCell",
    "EngineChoice",
    "FunctionCell",
    "GRUCell",
    "GradientReport",
    "LRUCell",
    "LSTMCarry",
    "LSTMCell",
    "Layer",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "MinGRUCell",
    "MinLSTMCell",
    "Product",
    "RGLRUCell",
    "Residual",
    "Reversed",
    "SLSTMCarry",
    "SLSTMCell",
    "Stack",
    "add_decay",
    "check_gradients",
    "initialize_carry",
    "interop",
    "l2_penalty",
    "ops",
    "option",
    "ragged",
    "scan",
    "step",
    "which_engines",
]
