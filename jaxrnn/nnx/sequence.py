"""Modules that run over whole sequences."""

from typing import Any, ClassVar

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, Integer, PyTree

from jaxrnn import cells
from jaxrnn.cells import Carry
from jaxrnn.engines import Implementation
from jaxrnn.layers import Layer
from jaxrnn.merging import Merge
from jaxrnn.modules import calls
from jaxrnn.nnx.base import LayerModule, draw_layer, split_options


class Recurrent(LayerModule):
    """Any layer as a module that is called like Flax's `RNN`: an imported one, or your own cell.

    Args:
        layer: Its weights become the module's parameters.
        dtype: What inputs are cast to, and so the dtype of the products and the outputs. By
            default, as in Flax, the wider of the dtypes of the inputs and the weights; a
            `FunctionCell` gets its inputs as they are.
        time_major: The default for calls, as are the next four.
        return_carry: Whether a call returns `(carry, outputs)`.
        reverse: Whether to read from the end.
        keep_order: Whether outputs then stay in input order. Flax's default is that they do not.
        deterministic: Whether to turn noise off. `.train()` and `.eval()` set it.
        checkpoint_every: As for `jaxrnn.scan`.
        implementation: As for `jaxrnn.scan`.
        rngs: Noise is drawn from its `dropout` stream.
    """

    def __init__(
        self,
        layer: Layer,
        *,
        dtype: DTypeLike | None = None,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        keep_order: bool = True,
        deterministic: bool = False,
        checkpoint_every: int | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(
            layer,
            dtype=dtype,
            deterministic=deterministic,
            implementation=implementation,
            rngs=rngs,
        )
        self.time_major, self.return_carry = time_major, return_carry
        self.reverse, self.keep_order = reverse, keep_order
        self.checkpoint_every = checkpoint_every

    def __call__(
        self,
        inputs: PyTree[ArrayLike] = None,
        *,
        length: int | None = None,
        initial_carry: Carry | None = None,
        seq_lengths: Integer[ArrayLike, "*batch"] | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        mask: Bool[ArrayLike, "*batch time"] | None = None,
        reset: Bool[ArrayLike, "*batch time"] | None = None,
        reset_to: Carry | None = None,
        return_carries: bool = False,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Returns `outputs`, or `(carry, outputs)` with `return_carry`. See `jaxrnn.scan`.

        With `return_carries` it returns `(carry, outputs, carries)`.
        """
        return calls.run_sequence(
            self,
            self.layer,
            self._noise_keys(rngs),
            inputs,
            length=length,
            initial_carry=initial_carry,
            seq_lengths=seq_lengths,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
            mask=mask,
            reset=reset,
            reset_to=reset_to,
            return_carries=return_carries,
            deterministic=deterministic,
            checkpoint_every=self.checkpoint_every,
        )


class _Stacked(Recurrent):
    """What `GRU`, `LSTM` and `Elman` share."""

    _cell_type: ClassVar[type[cells.Cell]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        merge: Merge = "concat",
        residual: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        """Makes the module, with fresh weights.

        Args:
            in_features: Width of an input frame.
            hidden_features: Width of the state, in each direction.
            num_layers: How many layers to stack. The carry is a `Stack`'s, unless there is one.
            bidirectional: Whether each layer reads both ways.
            merge: As for `jaxrnn.Bidirectional`. "concat" doubles the output's width.
            residual: Whether each layer adds its input to its output. The bottom one of several
                does so only if their widths agree.
            dropout: The rate of dropout between layers.
            rngs: Weights are drawn from its `params` stream, and noise from `dropout`.
            **options: Those of `Recurrent`; those of the cell's `init`, `param_dtype` and the
                initialisers among them; and `kernel_metadata`, `recurrent_kernel_metadata` and
                `bias_metadata`, as in Flax.
        """
        own = split_options(Recurrent, options)
        form = {"num_layers": num_layers, "bidirectional": bidirectional, "dropout": dropout}
        form |= {"merge": merge, "residual": residual}
        layer = draw_layer(self._cell_type, rngs, in_features, hidden_features, options, **form)
        super().__init__(layer, rngs=rngs, **own)
        self.hidden_features = hidden_features


class GRU(_Stacked):
    """Layers of `jaxrnn.GRUCell`, called like Flax's `RNN`.

    Examples:
        >>> import jax.numpy as jnp
        >>> gru = GRU(12, 64, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> gru(jnp.ones((3, 20, 12)), seq_lengths=[20, 7, 0]).shape
        (3, 20, 128)
    """

    _cell_type = cells.GRUCell


class LSTM(_Stacked):
    """Layers of `jaxrnn.LSTMCell`, called like Flax's `RNN`."""

    _cell_type = cells.LSTMCell


class Elman(_Stacked):
    """Layers of `jaxrnn.ElmanCell`, called like Flax's `RNN`."""

    _cell_type = cells.ElmanCell
