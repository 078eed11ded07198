"""The GRU and the LSTM with layer normalisation."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import initializers
from jaxtyping import Float

from jaxrnn import checks
from jaxrnn.cells.declared import DeclaredCell, Weight
from jaxrnn.cells.lstm import LSTMCarry
from jaxrnn.cells.protocol import Gates, Product, Weights
from jaxrnn.pytree import option

_RECURRENT = Product("w_h")


def layer_norm(v: Array, epsilon: float) -> Array:
    """Scales a vector to a mean of 0 and a biased variance of 1."""
    centred = v - jnp.mean(v)
    return centred * lax.rsqrt(jnp.mean(centred * centred) + epsilon)


def _plus(v: Array, bias: Array | None) -> Array:
    return v if bias is None else v + bias


class _NormedCell(DeclaredCell):
    """A norm spans all the gates, so its products come whole, and their biases after it."""

    epsilon: float = option(default=1e-5)

    @property
    def input_product(self) -> Product:
        return Product("w_x")

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["epsilon"] = epsilon = checks.finite_number("epsilon", self.epsilon)
        if epsilon <= 0:
            raise ValueError(f"`epsilon` must be positive, or zeros would give 0/0, got {epsilon}.")


class LayerNormGRUCell(_NormedCell):
    """The GRU of Dreamer's world models (Hafner et al., 2023). Carry and output are both `h`.

        r, z, n = LN(x W + h U) ⊙ gain + b_norm
        u  = σ(z − 1)
        h′ = (1 − u) ⊙ h + u ⊙ tanh(σ(r) ⊙ n)

    `W` is `w_x [features, 3*hidden]` and `U` is `w_h [hidden, 3*hidden]`. `activation_fn` replaces
    tanh. Make one as `LayerNormGRUCell(w_x, w_h, gain=..., b_norm=...)`, or with `init`, which
    draws `W` and `U` as one truncated LeCun-normal matrix.

    Attributes:
        gain: The norm's scale.
        b_norm: The norm's shift, or `None`.
        epsilon: Added to the variance.

    Examples:
        A shift of 1 in z gives u = ½, and n = 0, so the state halves.

        >>> import jaxrnn
        >>> w = jnp.zeros((1, 3))
        >>> cell = jaxrnn.LayerNormGRUCell(w, w, gain=[1, 1, 1], b_norm=[0, 1, 0])
        >>> jaxrnn.step(cell, [4.0], [1.0])[0].tolist()
        [2.0]
    """

    num_gates = 3

    b_x: ClassVar[None] = None  # pyright: ignore
    _: KW_ONLY
    gain: Float[Array, " 3*hidden"]
    b_norm: Float[Array, " 3*hidden"] | None = None
    epsilon: float = option(default=1e-3)

    def forward(self, weights: Weights, carry: Array, from_x: Gates) -> tuple[Array, Array]:
        normed = layer_norm(from_x[0] + weights.dot(_RECURRENT, carry)[0], self.epsilon)
        r, z, n = jnp.split(_plus(normed * self.gain, self.b_norm), 3)
        u = jax.nn.sigmoid(z - 1)
        h = (1 - u) * carry + u * self.activation_fn(jax.nn.sigmoid(r) * n)
        return h, h

    @classmethod
    def _table(cls, features: int, hidden: int) -> dict[str, Weight]:
        draw_x, draw_h = (
            initializers.variance_scaling(rows / (features + hidden), "fan_in", "truncated_normal")
            for rows in (features, hidden)
        )
        return {
            "w_x": Weight("(features, 3*hidden)", (features, 3 * hidden), draw_x),
            "w_h": Weight("(hidden, 3*hidden)", (hidden, 3 * hidden), draw_h),
            "gain": Weight("(3*hidden,)", (3 * hidden,), initializers.ones),
            "b_norm": Weight("(3*hidden,)", (3 * hidden,), initializers.zeros),
        }


class LayerNormLSTMCell(_NormedCell):
    """The LSTM of Ba et al. (2016). Its carry is `LSTMCarry(c, h)` and its output is `h`.

        i, f, g, o = LN(x W) ⊙ gain_x + LN(h U) ⊙ gain_h + b_x
        c′ = σ(f) ⊙ c + σ(i) ⊙ tanh(g)
        h′ = σ(o) ⊙ tanh(LN(c′) ⊙ gain_c + b_c)

    `W` is `w_x [features, 4*hidden]` and `U` is `w_h [hidden, 4*hidden]`. `activation_fn` replaces
    tanh in both places. Make one as `LayerNormLSTMCell(w_x, w_h, b_x, gain_x=..., ...)`, or with
    `init`, which starts the gains at one and the biases at zero.

    Attributes:
        gain_x: The scale of the input product's norm.
        gain_h: That of the recurrent product's.
        gain_c: That of the memory's.
        b_c: The shift of the memory's norm, or `None`.
        epsilon: Added to each variance.

    Examples:
        The scale of the inputs hardly matters.

        >>> import jaxrnn
        >>> cell, x = jaxrnn.LayerNormLSTMCell.init(jax.random.key(0), 3, 4), jnp.ones((2, 3))
        >>> bool(jnp.allclose(jaxrnn.scan(cell, x)[1], jaxrnn.scan(cell, 50 * x)[1], atol=1e-3))
        True
    """

    num_gates = 4

    _: KW_ONLY
    gain_x: Float[Array, " 4*hidden"]
    gain_h: Float[Array, " 4*hidden"]
    gain_c: Float[Array, " hidden"]
    b_c: Float[Array, " hidden"] | None = None

    def forward(self, weights: Weights, carry: LSTMCarry, from_x: Gates) -> tuple[LSTMCarry, Array]:
        c, h = carry
        a_x = _plus(layer_norm(from_x[0], self.epsilon) * self.gain_x, self.b_x)
        a_h = layer_norm(weights.dot(_RECURRENT, h)[0], self.epsilon) * self.gain_h
        i, f, g, o = jnp.split(a_x + a_h, 4)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * self.activation_fn(g)
        shown = _plus(layer_norm(c, self.epsilon) * self.gain_c, self.b_c)
        h = jax.nn.sigmoid(o) * self.activation_fn(shown)
        return LSTMCarry(c, h), h

    @property
    def carry_features(self) -> LSTMCarry:
        return LSTMCarry(c=self.hidden_features, h=self.hidden_features)

    @classmethod
    def _table(cls, features: int, hidden: int) -> dict[str, Weight]:
        wide = 4 * hidden
        return {
            "w_x": Weight("(features, 4*hidden)", (features, wide), initializers.lecun_normal()),
            "w_h": Weight("(hidden, 4*hidden)", (hidden, wide), initializers.orthogonal()),
            "b_x": Weight("(4*hidden,)", (wide,), initializers.zeros),
            "gain_x": Weight("(4*hidden,)", (wide,), initializers.ones),
            "gain_h": Weight("(4*hidden,)", (wide,), initializers.ones),
            "gain_c": Weight("(hidden,)", (hidden,), initializers.ones),
            "b_c": Weight("(hidden,)", (hidden,), initializers.zeros),
        }
