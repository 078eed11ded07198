"""Long short-term memory."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrnn.cells.activations import Activation, activate, recall
from jaxrnn.cells.base import Cell, Gates, Product, Weights
from jaxrnn.pytree import option

RECURRENT = Product("w_h", "b_h", range(4), of=4)


class LSTMCarry(NamedTuple):
    """An LSTM's memory `c` and hidden state `h`, in Flax's order. PyTorch's is `(h, c)`."""

    c: Any
    h: Any


class LSTMResiduals(NamedTuple):
    c: Array
    h: Array
    i: Array
    f: Array
    g: Array
    o: Array


class LSTMCell(Cell):
    """Long short-term memory. Its carry is `LSTMCarry(c, h)` and its output is `h`.

        a_i, a_f, a_g, a_o = x W + b_x + h U + b_h
        c′ = σ(a_f) ⊙ c + σ(a_i) ⊙ tanh(a_g)
        h′ = σ(a_o) ⊙ tanh(c′)

    `W` is `w_x [features, 4*hidden]` and `U` is `w_h [hidden, 4*hidden]`, with blocks of columns
    in the order i, f, g, o. `activation_fn` replaces tanh in both places.

    Attributes:
        gate_fn: Replaces σ.

    Examples:
        Zero weights give σ(a_f) = ½ and tanh(a_g) = 0, so the memory halves.

        >>> import jax.numpy as jnp, jaxrnn
        >>> cell = jaxrnn.LSTMCell(jnp.zeros((5, 8)), jnp.zeros((2, 8)))
        >>> carry = jaxrnn.LSTMCarry(c=jnp.array([2.0, -4.0]), h=jnp.zeros(2))
        >>> jaxrnn.step(cell, carry, jnp.ones(5))[0].c.tolist()
        [1.0, -2.0]
    """

    num_gates = 4

    gate_fn: Activation = option(default=jax.nn.sigmoid)

    @property
    def carry_features(self) -> LSTMCarry:
        return LSTMCarry(c=self.hidden_features, h=self.out_features)

    def forward(
        self, weights: Weights, carry: LSTMCarry, from_x: Gates
    ) -> tuple[LSTMCarry, Array, LSTMResiduals]:
        c, h = carry
        (x_i, x_f, x_g, x_o), (h_i, h_f, h_g, h_o) = from_x, weights.dot(RECURRENT, h)
        i, saved_i = activate(self.gate_fn, x_i + h_i)
        f, saved_f = activate(self.gate_fn, x_f + h_f)
        g, saved_g = activate(self.activation_fn, x_g + h_g)
        o, saved_o = activate(self.gate_fn, x_o + h_o)
        c_next = f * c + i * g
        h_next = o * self.activation_fn(c_next)
        residuals = LSTMResiduals(c, h, saved_i, saved_f, saved_g, saved_o)
        return LSTMCarry(c_next, h_next), h_next, residuals

    def backward(
        self, weights: Weights, residuals: LSTMResiduals, d_carry: LSTMCarry, d_output: Array
    ) -> tuple[LSTMCarry, Gates]:
        c, h = residuals.c, residuals.h
        i, back_i = recall(self.gate_fn, residuals.i)
        f, back_f = recall(self.gate_fn, residuals.f)
        g, back_g = recall(self.activation_fn, residuals.g)
        o, back_o = recall(self.gate_fn, residuals.o)
        _, saved = activate(self.activation_fn, f * c + i * g)  # Cheaper to redo than to store.
        squashed, back_c = recall(self.activation_fn, saved)

        d_h_next = d_carry.h + d_output
        d_c_next = d_carry.c + back_c(d_h_next * o)
        d_gates = (
            back_i(d_c_next * g),
            back_f(d_c_next * c),
            back_g(d_c_next * i),
            back_o(d_h_next * squashed),
        )
        d_h = weights.dot_t(RECURRENT, h, d_gates)
        return LSTMCarry(c=d_c_next * f, h=d_h), d_gates
