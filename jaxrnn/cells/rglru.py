"""The real-gated linear recurrent unit of De et al. (2024), "Griffin"."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jaxtyping import Float

from jaxrnn.cells.declared import DeclaredCell, Weight, head_width, heads_of
from jaxrnn.cells.protocol import Gates, Weights

_POWER = 8  # The paper's c.


class RGLRUCell(DeclaredCell):
    """Griffin's recurrence. Its carry is `(h, started)`, and its output `h` is as wide as `x`.

        r, i = heads(x, w_x) + b_x
        a  = exp(−8 σ(r) ⊙ softplus(a_param))
        k  = √(1 − a²), but 1 in the first step after the start or a reset
        h′ = a ⊙ h + k ⊙ σ(i) ⊙ x

    `w_x [heads, width, 2*width]` has a matrix for each head's slice of `x`, with that head's blocks
    of columns. `started [*batch, 1]` is 0 before the first step, and 1 after it. The gradient is
    not clipped, and is finite as `a` nears 1.

    Make one as `RGLRUCell(w_x, b_x, a_param=...)`, or with `init`, which takes `num_heads=1`. It
    draws `a_param` so that with `r` open, `a` is uniform between 0.9 and 0.999.

    Attributes:
        a_param: Sets each unit's rate of decay.

    Examples:
        Zero weights give σ(i) = ½, and with a = 1 only the first input gets in.

        >>> import jaxrnn
        >>> cell = jaxrnn.RGLRUCell(jnp.zeros((1, 1, 2)), a_param=[-200.0])
        >>> jaxrnn.scan(cell, [[6.0], [5.0]])[1].tolist()
        [[3.0], [3.0]]
    """

    num_gates = 2

    w_h: ClassVar[None] = None  # pyright: ignore
    activation_fn: ClassVar[None] = None  # pyright: ignore
    recurrent_dropout: ClassVar[float] = 0.0  # pyright: ignore
    _: KW_ONLY
    a_param: Float[Array, " hidden"]

    _reads_input = True

    def forward(self, weights: Weights, carry: Gates, from_x: Gates) -> tuple[Gates, Array]:
        (h, started), (r, i, x) = carry, from_x
        log_a = jax.nn.sigmoid(r) * (-_POWER * jax.nn.softplus(self.a_param))
        # The root's slope is infinite at 0, but the true gradient there is 0.
        k = jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), jnp.finfo(h.dtype).tiny))
        h = jnp.exp(log_a) * h + jnp.where(started > 0.5, k, 1) * (jax.nn.sigmoid(i) * x)
        return (h, jnp.ones_like(started)), h

    @property
    def in_features(self) -> int:
        return self.w_x.shape[-3] * self.w_x.shape[-2]

    @property
    def hidden_features(self) -> int:
        return self.in_features

    @property
    def carry_features(self) -> tuple[int, int]:
        return self.hidden_features, 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zoneout and isinstance(self.zoneout, float):
            vars(self)["zoneout"] = self.zoneout, 0.0  # `started` is no part of the state.

    @classmethod
    def _table(cls, features: int, hidden: int, num_heads: int = 1) -> dict[str, Weight]:
        if features != hidden:
            raise ValueError(
                "RGLRUCell gates its inputs one by one, so `in_features` must equal "
                f"`hidden_features`, got {features} and {hidden}. Project the inputs first."
            )
        width = head_width(hidden, num_heads)
        shape, draw = (hidden // width, width, 2 * width), initializers.lecun_normal(batch_axis=0)
        return {
            "w_x": Weight("(heads, width, 2*width)", shape, draw),
            "b_x": Weight("(2*hidden,)", (2 * hidden,), initializers.zeros),
            "a_param": Weight("(hidden,)", (hidden,), _decays),
        }

    def _own_table(self) -> dict[str, Weight]:
        heads, width = heads_of("w_x", self.w_x, 2)
        return self._table(heads * width, heads * width, heads)


def _decays(key: Array, shape: Any, dtype: Any) -> Array:
    log_a = jnp.log(jax.random.uniform(key, shape, dtype, 0.9, 0.999))
    return jnp.log(jnp.expm1(-log_a / _POWER))  # The inverse of softplus.
