"""minGRU and minLSTM, of Feng et al. (2024), "Were RNNs All We Needed?"."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import initializers

from jaxrnn.cells.activations import Activation, positive
from jaxrnn.cells.declared import DeclaredCell, Weight
from jaxrnn.cells.protocol import Gates, Weights
from jaxrnn.pytree import option

_UNIFORM = initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # Within ±1/√features.


class _MinimalCell(DeclaredCell):
    """Its gates see only the input."""

    w_h: ClassVar[None] = None  # pyright: ignore
    recurrent_dropout: ClassVar[float] = 0.0  # pyright: ignore
    activation_fn: Activation = option(default=positive)

    @classmethod
    def _table(cls, features: int, hidden: int) -> dict[str, Weight]:
        gates, columns = f"{cls.num_gates}*hidden", cls.num_gates * hidden
        return {
            "w_x": Weight(f"(features, {gates})", (features, columns), _UNIFORM),
            "b_x": Weight(f"({gates},)", (columns,), initializers.zeros),
        }


class MinGRUCell(_MinimalCell):
    """A GRU whose gates see only the input. Its carry and its output are both `h`.

        z, n = x W + b_x
        h′ = (1 − σ(z)) ⊙ h + σ(z) ⊙ g(n)

    `W` is `w_x [features, 2*hidden]`. `g(n)` is `n + ½` from zero up and `σ(n)` below, and
    `activation_fn` replaces it. Make one with `init`, which draws `w_x` uniformly within
    ±1/√features, or as `MinGRUCell(w_x, b_x=None)`.

    Examples:
        Zero weights give σ(z) = g(n) = ½, so the state moves half way to ½.

        >>> import jaxrnn
        >>> jaxrnn.scan(jaxrnn.MinGRUCell([[0.0, 0.0]]), [[1.0], [1.0]])[1].tolist()
        [[0.25], [0.375]]
    """

    num_gates = 2

    def forward(self, weights: Weights, carry: Array, from_x: Gates) -> tuple[Array, Array]:
        z, n = from_x
        update = jax.nn.sigmoid(z)
        h = (1 - update) * carry + update * self.activation_fn(n)
        return h, h


class MinLSTMCell(_MinimalCell):
    """An LSTM whose gates see only the input, and add up to one. Carry and output are both `h`.

        i, f, n = x W + b_x
        p  = σ(f) / (σ(f) + σ(i))
        h′ = p ⊙ h + (1 − p) ⊙ g(n)

    `W` is `w_x [features, 3*hidden]`. `p` stays right where both gates round to zero. `g`,
    `activation_fn` and `init` are as for `MinGRUCell`.

    Examples:
        Equal gates give p = ½, however nearly they are shut.

        >>> import jaxrnn
        >>> jaxrnn.scan(jaxrnn.MinLSTMCell([[-500.0, -500.0, 0.0]]), [[1.0]])[1].tolist()
        [[0.25]]
    """

    num_gates = 3

    def forward(self, weights: Weights, carry: Array, from_x: Gates) -> tuple[Array, Array]:
        i, f, n = from_x
        # σ(f) : σ(i) = (1 + e⁻ⁱ) : (1 + e⁻ᶠ). Scaled so, their largest term is 1.
        least = lax.stop_gradient(jnp.minimum(jnp.minimum(i, f), 0))
        keep, take = (jnp.exp(least) + jnp.exp(least - gate) for gate in (i, f))
        p = keep / (keep + take)
        h = p * carry + (1 - p) * self.activation_fn(n)
        return h, h
