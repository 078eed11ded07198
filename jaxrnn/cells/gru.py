"""The gated recurrent unit."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrnn import checks
from jaxrnn.cells.activations import Activation, activate, recall
from jaxrnn.cells.base import Cell, Shapes
from jaxrnn.cells.protocol import Gates, Product, Weights
from jaxrnn.pytree import option

RECURRENT = Product("w_h", "b_h", range(3), of=3)
RECURRENT_RZ = RECURRENT._replace(blocks=range(2))
RECURRENT_N = RECURRENT._replace(blocks=range(2, 3))


class GRUResiduals(NamedTuple):
    h: Array
    r: Array
    z: Array
    n: Array
    h_n: Array | None  # Only with `reset_after`.


class GRUCell(Cell):
    """The gated recurrent unit. Its carry and its output are both `h`.

        r  = σ(x W_r + b_xr + h U_r + b_hr)
        z  = σ(x W_z + b_xz + h U_z + b_hz)
        n  = tanh(x W_n + b_xn + r ⊙ (h U_n + b_hn))     with `reset_after`
        n  = tanh(x W_n + b_xn + (r ⊙ h) U_n + b_hn)     without
        h′ = z ⊙ h + (1 − z) ⊙ n

    `W` is `w_x [features, 3*hidden]` and `U` is `w_h [hidden, 3*hidden]`, with blocks of columns
    in the order r, z, n. `activation_fn` replaces tanh.

    Make one with `init`, or as `GRUCell(w_x, w_h, b_x=None, b_h=None, **options)`. `Cell` has
    the options that all cells share.

    Attributes:
        reset_after: Whether the reset gate acts after the recurrent product, as in PyTorch, cuDNN
            and Flax, or before it, as in TensorFlow's `GRUBlockCell`.
        gate_fn: Replaces σ.

    Examples:
        Zero weights give z = ½ and n = 0, so the state halves.

        >>> import jax.numpy as jnp, jaxrnn
        >>> cell = jaxrnn.GRUCell(jnp.zeros((5, 6)), jnp.zeros((2, 6)))
        >>> jaxrnn.step(cell, jnp.array([2.0, -4.0]), jnp.ones(5))[0].tolist()
        [1.0, -2.0]
    """

    num_gates = 3

    reset_after: bool = option(default=True)
    gate_fn: Activation = option(default=jax.nn.sigmoid)

    def forward(
        self, weights: Weights, carry: Array, from_x: Gates
    ) -> tuple[Array, Array, GRUResiduals]:
        h, (x_r, x_z, x_n) = carry, from_x
        if self.reset_after:
            h_r, h_z, h_n = weights.dot(RECURRENT, h)
        else:
            (h_r, h_z), h_n = weights.dot(RECURRENT_RZ, h), None
        r, saved_r = activate(self.gate_fn, x_r + h_r)
        (recalled,) = weights.dot(RECURRENT_N, r * h) if h_n is None else (r * h_n,)
        h_next, saved_z, saved_n = self.blend(h, x_z + h_z, x_n + recalled)
        return h_next, h_next, GRUResiduals(h, saved_r, saved_z, saved_n, h_n)

    def backward(
        self,
        weights: Weights,
        residuals: GRUResiduals,
        d_carry: Array,
        d_output: Array,
        d_gates: tuple[Any, Any, Any] = (0, 0, 0),
    ) -> tuple[Array, Gates]:
        """`d_gates` are cotangents of r, z and n, for a caller that makes those results too."""
        (h, saved_r, saved_z, saved_n, h_n), (d_r, d_z, d_n) = residuals, d_gates
        r, back_r = recall(self.gate_fn, saved_r)
        d_h, d_a_z, d_a_n = self.blend_backward(h, saved_z, saved_n, d_carry + d_output, d_z, d_n)
        if h_n is not None:
            d_a_r = back_r(d_a_n * h_n + d_r)
            d_h += weights.dot_t(RECURRENT, h, (d_a_r, d_a_z, d_a_n * r))
        else:
            d_rh = weights.dot_t(RECURRENT_N, r * h, (d_a_n,))
            d_a_r = back_r(d_rh * h + d_r)
            d_h += d_rh * r + weights.dot_t(RECURRENT_RZ, h, (d_a_r, d_a_z))
        return d_h, (d_a_r, d_a_z, d_a_n)

    def blend(self, h: Array, a_z: Array, a_n: Array) -> tuple[Array, Array, Array]:
        """The step from the arguments of z and n on. Returns h′, and what to save of z and n."""
        z, saved_z = activate(self.gate_fn, a_z)
        n, saved_n = activate(self.activation_fn, a_n)
        return z * h + (1 - z) * n, saved_z, saved_n

    def blend_backward(
        self, h: Array, saved_z: Array, saved_n: Array, d_h_next: Array, d_z: Any = 0, d_n: Any = 0
    ) -> tuple[Array, Array, Array]:
        """Returns the cotangents of the arguments of `blend`."""
        z, back_z = recall(self.gate_fn, saved_z)
        n, back_n = recall(self.activation_fn, saved_n)
        return d_h_next * z, back_z(d_h_next * (h - n) + d_z), back_n(d_h_next * (1 - z) + d_n)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["reset_after"] = checks.boolean("reset_after", self.reset_after)

    @classmethod
    def _weights_to_draw(
        cls, features: int, hidden: int, options: dict[str, Any]
    ) -> tuple[Shapes, dict[str, Any]]:
        shapes, given = super()._weights_to_draw(features, hidden, options)
        if options.get("reset_after", cls.reset_after):  # r scales b_hn, but not b_xn.
            shapes["b_h"] = shapes["b_x"]
        return shapes, given
