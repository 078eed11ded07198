"""TensorFlow's `GRUBlockCell` and `GRUBlockCellGrad`: our reset-before GRU."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxrnn.cells import Gates, GRUCell, Product, Weights
from jaxrnn.cells.gru import RECURRENT_N, RECURRENT_RZ, GRUResiduals
from jaxrnn.ops.common import Arguments, batch_sum, compiled, math_of, operator, outer

_GRU = math_of(GRUCell, reset_after=False)


class GRUBlockResult(NamedTuple):
    """The reset gate, the update gate, the candidate and the new state."""

    r: Array
    u: Array
    c: Array
    h: Array


class GRUBlockGrad(NamedTuple):
    """The cotangents of the input, of the old state, and of the arguments of tanh and σ."""

    d_x: Array
    d_h_prev: Array
    d_c_bar: Array
    d_r_bar_u_bar: Array


def gru_block_cell(
    x: Float[ArrayLike, "batch features"],
    h_prev: Float[ArrayLike, "batch hidden"],
    w_ru: Float[ArrayLike, "features+hidden 2*hidden"],
    w_c: Float[ArrayLike, "features+hidden hidden"],
    b_ru: Float[ArrayLike, " 2*hidden"],
    b_c: Float[ArrayLike, " hidden"],
) -> GRUBlockResult:
    """TensorFlow's `GRUBlockCell`.

        r, u = σ([x, h_prev] w_ru + b_ru)
        c    = tanh([x, r ⊙ h_prev] w_c + b_c)
        h    = u ⊙ h_prev + (1 − u) ⊙ c

    All four results can be differentiated. TensorFlow drops the cotangents of `r`, `u` and `c`.

    Examples:
        Zero weights give u = ½ and c = 0, so the state halves.

        >>> weights = jnp.zeros((2, 2)), jnp.zeros((2, 1)), jnp.zeros(2), jnp.zeros(1)
        >>> gru_block_cell([[5.0]], [[2.0]], *weights).h.tolist()
        [[1.0]]
    """
    return _cell(*_as_operands(x, h_prev, w_ru, w_c, b_ru, b_c))


def gru_block_cell_grad(
    x: Float[ArrayLike, "batch features"],
    h_prev: Float[ArrayLike, "batch hidden"],
    w_ru: Float[ArrayLike, "features+hidden 2*hidden"],
    w_c: Float[ArrayLike, "features+hidden hidden"],
    b_ru: Float[ArrayLike, " 2*hidden"],
    b_c: Float[ArrayLike, " hidden"],
    r: Float[ArrayLike, "batch hidden"],
    u: Float[ArrayLike, "batch hidden"],
    c: Float[ArrayLike, "batch hidden"],
    d_h: Float[ArrayLike, "batch hidden"],
) -> GRUBlockGrad:
    """TensorFlow's `GRUBlockCellGrad`: pulls `d_h` back, given `gru_block_cell`'s `r`, `u`, `c`.

    As in TensorFlow, the gradients of the parameters are left to the caller:

        d_w_ru = [x, h_prev]ᵀ d_r_bar_u_bar        d_b_ru = Σ d_r_bar_u_bar
        d_w_c  = [x, r ⊙ h_prev]ᵀ d_c_bar          d_b_c  = Σ d_c_bar
    """
    operands = _as_operands(x, h_prev, w_ru, w_c, b_ru, b_c, r=r, u=u, c=c, d_h=d_h)
    return _grad(*operands)


def _as_operands(
    x: Any, h_prev: Any, w_ru: Any, w_c: Any, b_ru: Any, b_c: Any, **states: Any
) -> tuple[Array, ...]:
    check = Arguments("x", x)
    h_prev = check.state("h_prev", h_prev)
    hidden = h_prev.shape[-1]
    rows = check.features + hidden
    return (
        check.input,
        h_prev,
        check.weight("w_ru", w_ru, "(features + hidden, 2*hidden)", rows, 2 * hidden),
        check.weight("w_c", w_c, "(features + hidden, hidden)", rows, hidden),
        check.weight("b_ru", b_ru, "(2*hidden,)", 2 * hidden),
        check.weight("b_c", b_c, "(hidden,)", hidden),
        *(check.state(name, value, hidden) for name, value in states.items()),
    )


class _JoinedWeights(Weights):
    """Each matrix takes the input and the state together, so `dot` covers the input too."""

    def __init__(self, x: Array, w_ru: Array, w_c: Array) -> None:
        self._x, self._matrices = x, {RECURRENT_RZ: w_ru, RECURRENT_N: w_c}
        self.d_x = jnp.zeros_like(x)
        self.d_matrices: dict[Product, Array] = {}

    def dot(self, product: Product, value: Array) -> Gates:
        result = jnp.concatenate([self._x, value], -1) @ self._matrices[product]
        return tuple(jnp.split(result, len(product.blocks), -1))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        joined = jnp.concatenate(d_result, -1)
        d_x, d_value = jnp.split(joined @ self._matrices[product].T, [self._x.shape[-1]], -1)
        self.d_x += d_x
        self.d_matrices[product] = outer(jnp.concatenate([self._x, value], -1), joined)
        return d_value


def _gru_block_cell(
    x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array
) -> tuple[GRUBlockResult, Any]:
    biases = tuple(jnp.broadcast_to(b, h_prev.shape) for b in (*jnp.split(b_ru, 2), b_c))
    h, _, saved = _GRU.forward(_JoinedWeights(x, w_ru, w_c), h_prev, biases)
    # What is saved of σ and tanh is their result.
    return GRUBlockResult(saved.r, saved.z, saved.n, h), (x, w_ru, w_c, saved)


def _pull_back(residuals: Any, d_results: GRUBlockResult) -> tuple[GRUBlockGrad, Array, Array]:
    (x, w_ru, w_c, saved), (d_r, d_u, d_c, d_h) = residuals, d_results
    weights = _JoinedWeights(x, w_ru, w_c)
    d_h_prev, d_gates = _GRU.backward(weights, saved, d_h, jnp.zeros_like(d_h), (d_r, d_u, d_c))
    grad = GRUBlockGrad(weights.d_x, d_h_prev, d_gates[2], jnp.concatenate(d_gates[:2], -1))
    return grad, weights.d_matrices[RECURRENT_RZ], weights.d_matrices[RECURRENT_N]


def _gru_block_cell_backward(residuals: Any, d_results: GRUBlockResult) -> tuple[Array, ...]:
    (d_x, d_h_prev, d_c_bar, d_ru_bar), d_w_ru, d_w_c = _pull_back(residuals, d_results)
    return d_x, d_h_prev, d_w_ru, d_w_c, batch_sum(d_ru_bar), batch_sum(d_c_bar)


def _gru_block_cell_grad(*operands: Array) -> GRUBlockGrad:
    x, h_prev, w_ru, w_c, _, _, r, u, c, d_h = operands
    residuals, none = (x, w_ru, w_c, GRUResiduals(h_prev, r, u, c, None)), jnp.zeros_like(d_h)
    return _pull_back(residuals, GRUBlockResult(none, none, none, d_h))[0]


_cell = operator(_gru_block_cell, _gru_block_cell_backward)
_grad = compiled(_gru_block_cell_grad)
