"""The sLSTM of Beck et al. (2024), "xLSTM: Extended Long Short-Term Memory"."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers

from jaxrnn.cells.base import check_matrix
from jaxrnn.cells.declared import DeclaredCell, Weight, head_width, heads_of
from jaxrnn.cells.protocol import Gates, Weights

_SMALL = initializers.variance_scaling(2 / 5, "fan_in", "normal")


class SLSTMCarry(NamedTuple):
    """An sLSTM's memory `c`, its normaliser `n`, the log `m` of their scale, and its output `h`."""

    c: Any
    n: Any
    m: Any
    h: Any


class SLSTMCell(DeclaredCell):
    """An LSTM with an exponential input gate. Its carry is `SLSTMCarry` and its output is `h`.

        i, f, z, o = x W + b_x + heads(h, w_h)
        l  = m + log σ(f)
        m′ = i where n = 0, else max(i, l)
        p  = exp(i − m′),  q = min(exp(l − m′), 1)
        c′ = q ⊙ c + p ⊙ tanh(z)
        n′ = q ⊙ n + p
        h′ = σ(o) ⊙ c′ / n′

    `W` is `w_x [features, 4*hidden]`. `w_h [heads, width, 4*width]` has a matrix for each head's
    slice of `h`, with that head's blocks of columns. `activation_fn` replaces tanh.

    Make one as `SLSTMCell(w_x, w_h, b_x=None)`, or with `init`, which takes `num_heads=1`. It
    starts `w_h` at zero, and spreads each head's forget biases from 3 to 6.

    Examples:
        With the forget gate open, `c / n` is the mean of all that came so far.

        >>> import jaxrnn
        >>> w_x, w_h, b_x = [[0, 0, 1, 0]], jnp.zeros((1, 1, 4)), [0, 50, 0, 50]
        >>> cell = jaxrnn.SLSTMCell(w_x, w_h, b_x, activation_fn=lambda a: a)
        >>> jaxrnn.scan(cell, [[2.0], [4.0]])[1].tolist()
        [[2.0], [3.0]]
    """

    num_gates = 4

    def forward(
        self, weights: Weights, carry: SLSTMCarry, from_x: Gates
    ) -> tuple[SLSTMCarry, Array]:
        c, n, m, h = carry
        i, f, z, o = map(jnp.add, from_x, weights.dot(self.recurrent_product, h))
        kept = m + jax.nn.log_sigmoid(f)
        # One of p and q is 1. Choosing it, unlike `max` and `min`, has the true slope at a tie.
        above = kept > i
        old_leads = above & (n != 0)
        lesser = jnp.exp(jnp.where(above, i - kept, kept - i))
        p, q = jnp.where(old_leads, lesser, 1), jnp.where(above, 1, lesser)
        c, n = q * c + p * self.activation_fn(z), q * n + p
        h = jax.nn.sigmoid(o) * c / n
        return SLSTMCarry(c, n, jnp.where(old_leads, kept, i), h), h

    @property
    def carry_features(self) -> SLSTMCarry:
        return SLSTMCarry(*[self.hidden_features] * 4)

    @classmethod
    def _table(cls, features: int, hidden: int, num_heads: int = 1) -> dict[str, Weight]:
        width = head_width(hidden, num_heads)
        heads = hidden // width

        def forget_biases(key: Array, shape: Any, dtype: Any) -> Array:
            spread = jnp.tile(jnp.linspace(3, 6, width, dtype=dtype), heads)
            return jnp.pad(spread, (hidden, 2 * hidden))

        return {
            "w_x": Weight("(features, 4*hidden)", (features, 4 * hidden), _SMALL),
            "w_h": Weight("(heads, width, 4*width)", (heads, width, 4 * width), initializers.zeros),
            "b_x": Weight("(4*hidden,)", (4 * hidden,), forget_biases),
        }

    def _own_table(self) -> dict[str, Weight]:
        check_matrix(self, "w_x")
        heads, width = heads_of("w_h", self.w_h, 4)
        if self.w_x.shape[1] % 4 == 0 and self.hidden_features % heads:
            raise ValueError(
                f"The {heads} heads of `w_h` do not divide the {self.hidden_features} units that "
                f"`w_x`, of shape (features, 4*hidden) = {self.w_x.shape}, has."
            )
        return self._table(self.in_features, heads * width, heads)
