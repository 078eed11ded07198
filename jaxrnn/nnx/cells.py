"""Modules that advance one step, for Flax's `RNN` and for hand-written decoders."""

from collections.abc import Callable
from typing import Any, ClassVar

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Bool, PyTree

from jaxrnn import cells
from jaxrnn.cells import Carry
from jaxrnn.engines import Implementation
from jaxrnn.layers import Layer
from jaxrnn.modules import calls
from jaxrnn.nnx.base import LayerModule, draw_layer, split_options, stream_of


class RecurrentCell(LayerModule, nnx.RNNCellBase):
    """Any layer that reads forward, as a module with Flax's cell protocol.

    Args:
        layer: Its weights become the module's parameters.
        carry_init: Draws the carry in `initialize_carry`, which by default is the layer's start.
        dtype: As for `Recurrent`, as are the rest.
    """

    def __init__(
        self,
        layer: Layer,
        *,
        carry_init: Callable[..., Array] | None = None,
        dtype: DTypeLike | None = None,
        deterministic: bool = False,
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
        self.carry_init = carry_init

    def __call__(
        self,
        carry: Carry | None,
        inputs: PyTree[ArrayLike] = None,
        *,
        mask: Bool[ArrayLike, "*batch"] | None = None,
        reset: Bool[ArrayLike, "*batch"] | None = None,
        reset_to: Carry | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Carry, Any]:
        """Returns `(carry, output)`, with the carry in the dtype it came in. See `jaxrnn.step`."""
        options = {
            "mask": mask,
            "reset": reset,
            "reset_to": reset_to,
            "deterministic": deterministic,
        }
        return calls.run_step(self, self.layer, self._noise_keys(rngs), carry, inputs, **options)

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        carry_init: Callable[..., Array] | None = None,
    ) -> Carry:
        """A carry for frames of this shape. Only a `carry_init` needs `rngs`."""

        def next_key() -> Array:
            if rngs is None:
                raise ValueError("A `carry_init` needs `rngs`.")
            return rngs() if isinstance(rngs, nnx.RngStream) else stream_of(rngs, "carry")()

        batch = calls.batch_in(input_shape, self.num_feature_axes)
        carry_init = self.carry_init if carry_init is None else carry_init
        return calls.initial_carry(self, self.layer, batch, carry_init, next_key)

    @property
    def num_feature_axes(self) -> int:
        return calls.num_feature_axes(self.weights)


class _FreshCell(RecurrentCell):
    """What `GRUCell`, `LSTMCell` and `ElmanCell` share."""

    _cell_type: ClassVar[type[cells.Cell]]

    def __init__(
        self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        """Makes the module, with fresh weights.

        Args:
            in_features: Width of an input frame.
            hidden_features: Width of the state.
            rngs: Weights are drawn from its `params` stream, and noise from `dropout`.
            **options: Those of `RecurrentCell`, and the others that `jaxrnn.nnx.GRU` takes.
        """
        own = split_options(RecurrentCell, options)
        layer = draw_layer(self._cell_type, rngs, in_features, hidden_features, options)
        super().__init__(layer, rngs=rngs, **own)
        self.hidden_features = hidden_features


class GRUCell(_FreshCell):
    """`jaxrnn.GRUCell`, with Flax's cell protocol.

    Examples:
        >>> import jax.numpy as jnp
        >>> nnx.RNN(GRUCell(12, 64, rngs=nnx.Rngs(0)))(jnp.ones((3, 20, 12))).shape
        (3, 20, 64)
    """

    _cell_type = cells.GRUCell


class LSTMCell(_FreshCell):
    """`jaxrnn.LSTMCell`, with Flax's cell protocol."""

    _cell_type = cells.LSTMCell


class ElmanCell(_FreshCell):
    """`jaxrnn.ElmanCell`, with Flax's cell protocol."""

    _cell_type = cells.ElmanCell
