"""The operators of four reference systems, on plain arrays in their home layouts.

Each is compiled and has a `jax.custom_vjp`, and each only adapts a layout around the math of one of
our cells. The fifth, PaddlePaddle's, is `jaxrnn.ragged.sequence_scatter`.
"""

from jaxrnn.ops.caffe2 import gru_unit
from jaxrnn.ops.nntrainer import LSTMCellResult, LSTMCellWeights, lstm_cell, lstm_cell_init
from jaxrnn.ops.singa import singa_gru_step
from jaxrnn.ops.tensorflow import GRUBlockGrad, GRUBlockResult, gru_block_cell, gru_block_cell_grad

__all__ = [
    "GRUBlockGrad",
    "GRUBlockResult",
    "LSTMCellResult",
    "LSTMCellWeights",
    "gru_block_cell",
    "gru_block_cell_grad",
    "gru_unit",
    "lstm_cell",
    "lstm_cell_init",
    "singa_gru_step",
]
