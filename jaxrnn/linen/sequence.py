"""Modules that run over whole sequences."""

from dataclasses import KW_ONLY
from typing import Any

from flax import linen
from jax import Array
from jaxtyping import ArrayLike, Bool, Integer, PyTree

from jaxrnn.cells import Carry
from jaxrnn.layers import Layer
from jaxrnn.linen.base import LayerModule
from jaxrnn.linen.sources import Fresh, FreshElman, FreshGRU, FreshLSTM, Given
from jaxrnn.merging import Merge
from jaxrnn.modules import calls


class _Sequence(LayerModule):
    _: KW_ONLY
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    keep_order: bool = True
    checkpoint_every: int | None = None

    @linen.compact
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
        init_key: Array | None = None,
    ) -> Any:
        """Returns `outputs`, or `(carry, outputs)` with `return_carry`. See `jaxrnn.scan`.

        With `return_carries` it returns `(carry, outputs, carries)`. Flax's `Bidirectional` passes
        `init_key`, for which a layer's start has no use.
        """
        return calls.run_sequence(
            self,
            self._layer(inputs),
            self._next_key,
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


class Recurrent(Given, _Sequence):
    """Any layer as a module that is called like Flax's `RNN`. `init` returns that layer's weights.

    Its other attributes are the arguments of `jaxrnn.nnx.Recurrent`.
    """


class _Stacked(Fresh, _Sequence):
    _: KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    merge: Merge = "concat"
    residual: bool = False
    dropout: float = 0.0

    @linen.nowrap
    def _draw(self, key: Array, in_features: int, **form: Any) -> Layer:
        names = "num_layers", "bidirectional", "merge", "residual", "dropout"
        form = {name: getattr(self, name) for name in names}
        return super()._draw(key, in_features, **form)


class GRU(_Stacked, FreshGRU):
    """Layers of `jaxrnn.GRUCell`, called like Flax's `RNN`. The options are `jaxrnn.nnx.GRU`'s.

    Examples:
        >>> import jax
        >>> gru, inputs = GRU(64, num_layers=2, bidirectional=True), jax.numpy.ones((3, 20, 12))
        >>> gru.apply(gru.init(jax.random.key(0), inputs), inputs, seq_lengths=[20, 7, 0]).shape
        (3, 20, 128)
    """


class LSTM(_Stacked, FreshLSTM):
    """Layers of `jaxrnn.LSTMCell`, called like Flax's `RNN`."""


class Elman(_Stacked, FreshElman):
    """Layers of `jaxrnn.ElmanCell`, called like Flax's `RNN`."""
