"""The plain recurrent cell."""

from typing import NamedTuple

from jax import Array

from jaxrnn.cells.activations import activate, recall
from jaxrnn.cells.base import Cell
from jaxrnn.cells.protocol import Gates, Weights


class ElmanResiduals(NamedTuple):
    h: Array
    h_next: Array


class ElmanCell(Cell):
    """The plain recurrent cell. Its carry and its output are both `h`.

        h′ = tanh(x W + b_x + h U + b_h)

    `W` is `w_x [features, hidden]` and `U` is `w_h [hidden, hidden]`. `activation_fn` replaces
    tanh.

    Make one with `init`, or as `ElmanCell(w_x, w_h, b_x=None, b_h=None, **options)`. `Cell` has
    the options that all cells share.

    Examples:
        With unit weights and no activation, the state is a running sum.

        >>> import jaxrnn
        >>> cell = jaxrnn.ElmanCell([[1.0]], [[1.0]], activation_fn=lambda a: a)
        >>> jaxrnn.scan(cell, [[1.0], [2.0], [3.0]])[1].tolist()
        [[1.0], [3.0], [6.0]]
    """

    num_gates = 1

    def forward(
        self, weights: Weights, carry: Array, from_x: Gates
    ) -> tuple[Array, Array, ElmanResiduals]:
        (x_h,), (h_h,) = from_x, weights.dot(self.recurrent_product, carry)
        h_next, saved = activate(self.activation_fn, x_h + h_h)
        return h_next, h_next, ElmanResiduals(carry, saved)

    def backward(
        self, weights: Weights, residuals: ElmanResiduals, d_carry: Array, d_output: Array
    ) -> tuple[Array, Gates]:
        _, back_h = recall(self.activation_fn, residuals.h_next)
        d_gates = (back_h(d_carry + d_output),)
        return weights.dot_t(self.recurrent_product, residuals.h, d_gates), d_gates
