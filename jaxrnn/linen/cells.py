"""Modules that advance one step, for Flax's `RNN` and for hand-written decoders."""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY

import jax
from flax import linen
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

from jaxrnn import checks
from jaxrnn.cells import Carry
from jaxrnn.linen.base import LayerModule
from jaxrnn.linen.sources import FreshElman, FreshGRU, FreshLSTM, Given
from jaxrnn.modules import calls


class _Step(LayerModule, linen.RNNCellBase):
    _: KW_ONLY
    carry_init: Callable[..., Array] | None = None

    @linen.compact
    def __call__(
        self,
        carry: Carry | None,
        inputs: Float[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*batch"] | None = None,
        reset: Bool[ArrayLike, "*batch"] | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carry, Array]:
        """Returns `(carry, output)`, with the carry in the dtype it came in. See `jaxrnn.step`."""
        options = {"mask": mask, "reset": reset, "deterministic": deterministic}
        return calls.run_step(self, self._layer(inputs), self._next_key, carry, inputs, **options)

    @linen.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Carry:
        """A carry for frames of this shape: zeros, or what `carry_init` draws from `rng`."""
        input_shape = calls.as_input_shape(input_shape)
        if self.carry_init is not None:
            checks.check_key(rng, "rng")
        keys = (jax.random.fold_in(rng, index) for index in itertools.count())
        form = self._form(input_shape[-1])
        return calls.initial_carry(self, form, input_shape, self.carry_init, keys.__next__)

    @property
    def num_feature_axes(self) -> int:
        return 1


class RecurrentCell(Given, _Step):
    """Any layer that reads forward, with Flax's cell protocol. `init` returns its weights."""


class GRUCell(FreshGRU, _Step):
    """`jaxrnn.GRUCell`, with Flax's cell protocol.

    Examples:
        >>> rnn, inputs = linen.RNN(GRUCell(64)), jax.numpy.ones((3, 20, 12))
        >>> rnn.apply(rnn.init(jax.random.key(0), inputs), inputs).shape
        (3, 20, 64)
    """


class LSTMCell(FreshLSTM, _Step):
    """`jaxrnn.LSTMCell`, with Flax's cell protocol."""


class ElmanCell(FreshElman, _Step):
    """`jaxrnn.ElmanCell`, with Flax's cell protocol."""
