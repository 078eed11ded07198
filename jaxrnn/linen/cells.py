"""Modules that advance one step, for Flax's `RNN` and for hand-written decoders."""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import linen
from jax import Array
from jaxtyping import ArrayLike, Bool, PyTree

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
        inputs: PyTree[ArrayLike] = None,
        *,
        mask: Bool[ArrayLike, "*batch"] | None = None,
        reset: Bool[ArrayLike, "*batch"] | None = None,
        reset_to: Carry | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carry, Any]:
        """Returns `(carry, output)`, with the carry in the dtype it came in. See `jaxrnn.step`."""
        options = {
            "mask": mask,
            "reset": reset,
            "reset_to": reset_to,
            "deterministic": deterministic,
        }
        return calls.run_step(self, self._layer(inputs), self._next_key, carry, inputs, **options)

    @linen.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Carry:
        """A carry for frames of this shape: the layer's start, or what `carry_init` draws.

        A learned start comes from the module's parameters, so ask for it inside `apply`.
        """
        batch = calls.batch_in(input_shape, self.num_feature_axes)
        if self.carry_init is not None:
            checks.check_key(rng, "rng")
        keys = (jax.random.fold_in(rng, index) for index in itertools.count())
        if self.scope is not None and self.has_variable("params", "weights"):
            layer = self.layer_from(self.variables["params"])
        else:
            layer = self._form_for(input_shape)
        return calls.initial_carry(self, layer, batch, self.carry_init, keys.__next__)

    @property
    def num_feature_axes(self) -> int:
        return 1


class RecurrentCell(Given, _Step):
    """Any layer that reads forward, with Flax's cell protocol. `init` returns its weights."""

    @property
    def num_feature_axes(self) -> int:
        return calls.num_feature_axes(self._form_for(()))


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
