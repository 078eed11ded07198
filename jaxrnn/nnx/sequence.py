"""Modules that run over whole sequences."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Float, Integer

from jaxrnn.arguments import as_inputs
from jaxrnn.cells import Carry, Cell, ElmanCell, GRUCell, LSTMCell
from jaxrnn.checks import check_floating_dtype
from jaxrnn.engines import Implementation
from jaxrnn.layers import Layer, init_layer, noise_sources
from jaxrnn.sequence import scan


class _Recurrent(nnx.Module):
    _cell_type: ClassVar[type[Cell]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        deterministic: bool = False,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
        **cell_options: Any,
    ) -> None:
        """Makes the module.

        Args:
            in_features: Width of an input frame.
            hidden_features: Width of the state, in each direction.
            num_layers: How many layers to stack.
            bidirectional: Whether each layer reads both ways, which doubles the output's width.
            dropout: The rate of dropout between layers, drawn from the `dropout` stream.
            dtype: What inputs are cast to, and so the dtype of the products and the outputs. By
                default, as in Flax, the wider of the inputs' dtype and `param_dtype`.
            param_dtype: The dtype of the weights.
            time_major: The default for calls.
            return_carry: The default for calls.
            reverse: The default for calls.
            deterministic: The default for calls. `.train()` and `.eval()` set it.
            implementation: As for `jaxrnn.scan`.
            rngs: Weights are drawn from its `params` stream.
            **cell_options: For the cell's `init`: initialisers, `use_bias` and the cell's options.
        """
        if dtype is not None:
            check_floating_dtype("dtype", dtype)
        layer = init_layer(
            self._cell_type,
            rngs.params(),
            in_features,
            hidden_features,
            num_layers=num_layers,
            bidirectional=bidirectional,
            dropout=dropout,
            param_dtype=param_dtype,
            **cell_options,
        )
        self.weights = nnx.data(jax.tree.map(nnx.Param, layer))
        # A module without noise holds no stream, so calling it changes nothing.
        self.rngs = rngs.dropout.fork() if noise_sources(layer) else None
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.dtype, self.param_dtype = dtype, param_dtype
        self.time_major, self.return_carry, self.reverse = time_major, return_carry, reverse
        self.deterministic = deterministic
        self.implementation: Implementation = implementation

    @property
    def layer(self) -> Layer:
        """The current weights as a plain layer, for `jaxrnn.scan` and `jaxrnn.step`."""
        return jax.tree.map(
            lambda param: param[...], self.weights, is_leaf=lambda node: isinstance(node, nnx.Param)
        )

    def __call__(
        self,
        inputs: Float[ArrayLike, "*batch time features"],
        *,
        initial_carry: Carry | None = None,
        seq_lengths: Integer[ArrayLike, "*batch"] | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        mask: Bool[ArrayLike, "*batch time"] | None = None,
        reset: Bool[ArrayLike, "*batch time"] | None = None,
        deterministic: bool | None = None,
    ) -> Any:
        """Returns `outputs`, or `(carry, outputs)` with `return_carry`. See `jaxrnn.scan`.

        The carry is a `Stack`'s, or that of the one layer. `reverse=True` keeps the outputs in
        input order, like Flax's `reverse=True, keep_order=True`.
        """
        layer = self.layer
        deterministic = self.deterministic if deterministic is None else deterministic
        carry, outputs = scan(
            layer,
            self._cast(as_inputs("inputs", inputs, layer, ("*batch", "time", "features"))),
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            mask=mask,
            reset=reset,
            reverse=self.reverse if reverse is None else reverse,
            time_major=self.time_major if time_major is None else time_major,
            key=None if self.rngs is None or deterministic else self.rngs(),
            deterministic=deterministic,
            implementation=self.implementation,
        )
        return_carry = self.return_carry if return_carry is None else return_carry
        return (carry, outputs) if return_carry else outputs

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` turn dropout on and off.

        Args:
            deterministic: Whether to turn dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _cast(self, inputs: Array) -> Array:
        if self.dtype is None:
            return inputs.astype(jnp.result_type(inputs, self.param_dtype))
        return inputs.astype(self.dtype)


class GRU(_Recurrent):
    """Layers of `jaxrnn.GRUCell`, called like Flax's `RNN`.

    Examples:
        >>> gru = GRU(12, 64, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> gru(jnp.ones((3, 20, 12)), seq_lengths=[20, 7, 0]).shape
        (3, 20, 128)
    """

    _cell_type = GRUCell


class LSTM(_Recurrent):
    """Layers of `jaxrnn.LSTMCell`, called like Flax's `RNN`."""

    _cell_type = LSTMCell


class Elman(_Recurrent):
    """Layers of `jaxrnn.ElmanCell`, called like Flax's `RNN`."""

    _cell_type = ElmanCell
