"""Brings trained layers in from PyTorch, Keras, ONNX and Flax, and takes them back.

A converter raises rather than change the function. A framework is imported only by a call that
needs it.

```text
torch_import, torch_export            PyTorch
keras                                 Keras
flax, flax_cells, flax_merges         Flax's wrappers; its cells; its `merge_fn`
onnx_graph, onnx_nodes, onnx_export   ONNX: finding nodes; a node and its layer; writing a model
onnx_values, onnx_folding             a graph's values; computing those that are stored
onnx_states, onnx_loops               what must not be lost: initial states; other recurrences
layouts                               the order of gates and the place of biases
activations                           each framework's activations, as JAX functions
carries                               states, which the frameworks order differently
foreign                               their packages, classes and tensors
```
"""

from jaxrnn.interop.carries import (
    carry_from_keras,
    carry_from_torch,
    carry_to_keras,
    carry_to_torch,
)
from jaxrnn.interop.flax import from_flax, to_flax
from jaxrnn.interop.keras import from_keras, to_keras
from jaxrnn.interop.onnx_export import to_onnx
from jaxrnn.interop.onnx_graph import from_onnx
from jaxrnn.interop.onnx_nodes import OnnxLSTMCell
from jaxrnn.interop.torch_export import to_torch, to_torch_state_dict
from jaxrnn.interop.torch_import import from_torch

__all__ = [
    "OnnxLSTMCell",
    "carry_from_keras",
    "carry_from_torch",
    "carry_to_keras",
    "carry_to_torch",
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_torch",
    "to_flax",
    "to_keras",
    "to_onnx",
    "to_torch",
    "to_torch_state_dict",
]
