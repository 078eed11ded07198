"""Long short-term memory."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxrnn import checks
from jaxrnn.cells.activations import Activation, activate, recall
from jaxrnn.cells.base import Cell, Shapes
from jaxrnn.cells.protocol import Gates, Product, Weights
from jaxrnn.pytree import option

PROJECTION = Product("w_proj")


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
        i  = σ(a_i + p_i ⊙ c)
        f  = σ(a_f + p_f ⊙ c + forget_bias)
        c′ = clip(f ⊙ c + i ⊙ tanh(a_g))
        o  = σ(a_o + p_o ⊙ c′)
        h′ = (o ⊙ tanh(c′)) w_proj

    `W` is `w_x [features, 4*hidden]` and `U` is `w_h [hidden, 4*hidden]`, with blocks of columns
    in the order i, f, g, o. `activation_fn` replaces tanh in both places. `init` also takes
    `peephole=True`, for peepholes that start at zero, and `proj_features`, to draw a `w_proj`.

    Make one with `init`, or as `LSTMCell(w_x, w_h, b_x=None, b_h=None, **options)`. `Cell` has
    the options that all cells share.

    Attributes:
        peephole: The rows p_i, p_f and p_o, or `None`.
        w_proj: A projection of `h`, or `None`. With one, `w_h` is `[projected, 4*hidden]`.
        forget_bias: Added at run time, so it is in no checkpoint and does not decay.
        cell_clip: A positive bound on `|c′|`, or `None`. No gradient passes a clipped value.
        gate_fn: Replaces σ.

    Examples:
        Zero weights give f = ½ and tanh(a_g) = 0, so the memory halves.

        >>> import jaxrnn
        >>> cell = jaxrnn.LSTMCell(jnp.zeros((5, 8)), jnp.zeros((2, 8)))
        >>> carry = jaxrnn.LSTMCarry(c=jnp.array([2.0, -4.0]), h=jnp.zeros(2))
        >>> jaxrnn.step(cell, carry, jnp.ones(5))[0].c.tolist()
        [1.0, -2.0]
    """

    num_gates = 4

    _: KW_ONLY
    peephole: Float[Array, "3 hidden"] | None = None
    w_proj: Float[Array, "hidden projected"] | None = None
    forget_bias: float = option(default=0.0)
    cell_clip: float | None = option(default=None)
    gate_fn: Activation = option(default=jax.nn.sigmoid)

    def forward(
        self, weights: Weights, carry: LSTMCarry, from_x: Gates
    ) -> tuple[LSTMCarry, Array, LSTMResiduals]:
        c, h = carry
        a_i, a_f, a_g, a_o = map(jnp.add, from_x, weights.dot(self.recurrent_product, h))
        if self.forget_bias:
            a_f += self.forget_bias
        if self.peephole is not None:
            a_i, a_f = a_i + self.peephole[0] * c, a_f + self.peephole[1] * c
        i, saved_i = activate(self.gate_fn, a_i)
        f, saved_f = activate(self.gate_fn, a_f)
        g, saved_g = activate(self.activation_fn, a_g)
        c_next, _ = self._clip(f * c + i * g)
        if self.peephole is not None:
            a_o += self.peephole[2] * c_next
        o, saved_o = activate(self.gate_fn, a_o)
        h_next = o * self.activation_fn(c_next)
        if self.w_proj is not None:
            (h_next,) = weights.dot(PROJECTION, h_next)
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
        c_next, clipped = self._clip(f * c + i * g)  # Cheaper to redo than to store.
        squashed, back_c = recall(self.activation_fn, activate(self.activation_fn, c_next)[1])

        d_h_next = d_carry.h + d_output
        if self.w_proj is not None:
            d_h_next = weights.dot_t(PROJECTION, o * squashed, (d_h_next,))
        d_a_o = back_o(d_h_next * squashed)
        d_c_next = d_carry.c + back_c(d_h_next * o)
        if self.peephole is not None:
            d_c_next += d_a_o * self.peephole[2]
        if clipped is not None:
            d_c_next = jnp.where(clipped, 0, d_c_next)
        d_a_i, d_a_f, d_a_g = back_i(d_c_next * g), back_f(d_c_next * c), back_g(d_c_next * i)
        d_c = d_c_next * f
        if self.peephole is not None:
            d_c += d_a_i * self.peephole[0] + d_a_f * self.peephole[1]
            weights.add_gradient("peephole", jnp.stack([d_a_i * c, d_a_f * c, d_a_o * c_next]))
        d_gates = d_a_i, d_a_f, d_a_g, d_a_o
        return LSTMCarry(d_c, weights.dot_t(self.recurrent_product, h, d_gates)), d_gates

    def _clip(self, c: Array) -> tuple[Array, Array | None]:
        """Returns `c` within `cell_clip`, and where it was not. `jnp.clip` has slope ½ at a tie."""
        if self.cell_clip is None:
            return c, None
        above, below = c > self.cell_clip, c < -self.cell_clip
        return jnp.where(above, self.cell_clip, jnp.where(below, -self.cell_clip, c)), above | below

    @property
    def out_features(self) -> int:
        return self.hidden_features if self.w_proj is None else self.w_proj.shape[-1]

    @property
    def carry_features(self) -> LSTMCarry:
        return LSTMCarry(c=self.hidden_features, h=self.out_features)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["forget_bias"] = checks.finite_number("forget_bias", self.forget_bias)
        if self.cell_clip is not None:
            vars(self)["cell_clip"] = bound = checks.finite_number("cell_clip", self.cell_clip)
            if bound <= 0:
                raise ValueError(f"`cell_clip` must be positive, or None for no clip, got {bound}.")

    @classmethod
    def _weights_to_draw(
        cls, features: int, hidden: int, options: dict[str, Any]
    ) -> tuple[Shapes, dict[str, Any]]:
        shapes, given = super()._weights_to_draw(features, hidden, dict(options))
        if isinstance(given.get("peephole"), bool):
            given["peephole"] = jnp.zeros((3, hidden)) if given["peephole"] else None
        if (projected := given.pop("proj_features", None)) is not None:
            shapes["w_proj"] = hidden, checks.positive_int("proj_features", projected)
        elif given.get("w_proj") is not None:
            shapes["w_proj"] = hidden, *checks.as_floats("w_proj", given["w_proj"]).shape[-1:]
        shapes["w_h"] = shapes.get("w_proj", [hidden])[-1], 4 * hidden
        return shapes, given

    def _check_shapes(self) -> None:
        if self.w_proj is None:
            super()._check_shapes()
        else:
            # If the two disagree on the columns, one is transposed. Its longer side is the gates'.
            agree = self.w_h.shape[1] == self.w_x.shape[1]
            projected, columns = self.w_h.shape if agree else sorted(self.w_h.shape)
            self._check_gate_weights("projected", projected, columns // 4)
            expected, fix = (columns // 4, projected), "It projects `h` to the rows of `w_h`."
            checks.check_shape("w_proj", self.w_proj, "(hidden, projected)", expected, fix)
        expected, fix = (3, self.hidden_features), "Stack the rows for the gates i, f and o."
        checks.check_shape("peephole", self.peephole, "(3, hidden)", expected, fix)
