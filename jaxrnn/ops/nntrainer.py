"""nntrainer's `LSTMCell`: our LSTM in our own layout, with dropout on the new state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import initializers
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float

from jaxrnn import checks
from jaxrnn.cells import Gates, LSTMCarry, LSTMCell, Product, Weights
from jaxrnn.cells.activations import Activation
from jaxrnn.cells.noise import drop
from jaxrnn.ops.common import Arguments, batch_sum, math_of, operator, outer

_XAVIER_UNIFORM = initializers.xavier_uniform()


class LSTMCellResult(NamedTuple):
    """The new state in nntrainer's order. `step` and `scan` refuse it: theirs is `(c, h)`."""

    h: Array
    c: Array


class LSTMCellWeights(NamedTuple):
    """The parameters of `lstm_cell`, in the order in which it takes them."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None
    bias_hh: Array | None


def lstm_cell(
    x: Float[ArrayLike, "batch features"],
    h_prev: Float[ArrayLike, "batch hidden"],
    c_prev: Float[ArrayLike, "batch hidden"],
    weight_ih: Float[ArrayLike, "features 4*hidden"],
    weight_hh: Float[ArrayLike, "hidden 4*hidden"],
    bias_ih: Float[ArrayLike, " 4*hidden"] | None = None,
    bias_hh: Float[ArrayLike, " 4*hidden"] | None = None,
    *,
    activation_fn: Activation = jnp.tanh,
    gate_fn: Activation = jax.nn.sigmoid,
    dropout: float = 0.0,
    key: Array | None = None,
) -> LSTMCellResult:
    """nntrainer's `LSTMCell`.

        a_i, a_f, a_g, a_o = x weight_ih + bias_ih + h_prev weight_hh + bias_hh
        c = σ(a_f) ⊙ c_prev + σ(a_i) ⊙ tanh(a_g)
        h = σ(a_o) ⊙ tanh(c)

    It takes no bias, one integrated bias (`bias_ih` alone), or two.

    Args:
        activation_fn: Replaces tanh. nntrainer calls it `hidden_state_activation`.
        gate_fn: Replaces σ. nntrainer calls it `recurrent_activation`.
        dropout: The share of the new `h` to zero; the rest is scaled by `1 / (1 − dropout)`. Leave
            it at 0 for evaluation.
        key: A random key, for dropout.

    Examples:
        Zero weights give σ(a_f) = ½ and tanh(a_g) = 0, so the memory halves.

        >>> lstm_cell([[5.0]], [[1.0]], [[2.0]], jnp.zeros((1, 4)), jnp.zeros((1, 4))).c.tolist()
        [[1.0]]
    """
    check = Arguments("x", x)
    h_prev = check.state("h_prev", h_prev)
    hidden = h_prev.shape[-1]
    if bias_ih is None and bias_hh is not None:
        raise ValueError("`bias_hh` needs `bias_ih`. Pass a single, integrated bias as `bias_ih`.")

    def bias(name: str, value: Any) -> Array | None:
        return None if value is None else check.weight(name, value, "(4*hidden,)", 4 * hidden)

    weights = LSTMCellWeights(
        check.weight("weight_ih", weight_ih, "(features, 4*hidden)", check.features, 4 * hidden),
        check.weight("weight_hh", weight_hh, "(hidden, 4*hidden)", hidden, 4 * hidden),
        bias("bias_ih", bias_ih),
        bias("bias_hh", bias_hh),
    )
    checks.check_activation("activation_fn", activation_fn, hidden)
    checks.check_activation("gate_fn", gate_fn, hidden)
    keep = None
    if rate := checks.dropout_rate("dropout", dropout):
        if key is None:
            raise ValueError(f"`dropout={rate}` needs a `key`. For evaluation, pass `dropout=0`.")
        checks.check_key(key)
        keep = jax.random.bernoulli(key, np.float32(1 - rate), h_prev.shape)
    carry = LSTMCarry(check.state("c_prev", c_prev, hidden), h_prev)
    return _cell(activation_fn, gate_fn, rate, check.input, carry, weights, keep)


def lstm_cell_init(
    key: Array,
    in_features: int,
    hidden_features: int,
    *,
    weight_init: initializers.Initializer = _XAVIER_UNIFORM,
    bias_init: initializers.Initializer = initializers.zeros,
    use_bias: bool = True,
    integrate_bias: bool = False,
    param_dtype: DTypeLike = jnp.float32,
) -> LSTMCellWeights:
    """Fresh parameters, with nntrainer's defaults, for `lstm_cell(x, h_prev, c_prev, *weights)`.

    Args:
        key: A JAX random key.
        in_features: Width of an input frame.
        hidden_features: Width of the state.
        weight_init: Draws each matrix, in one piece.
        bias_init: Draws each bias.
        use_bias: Whether there is any bias.
        integrate_bias: Whether there is one bias in place of two.
        param_dtype: The dtype of the parameters.
    """
    checks.check_key(key)
    checks.check_floating_dtype("param_dtype", param_dtype)
    features = checks.positive_int("in_features", in_features)
    hidden = checks.positive_int("hidden_features", hidden_features)
    use_bias = checks.boolean("use_bias", use_bias)
    integrate_bias = checks.boolean("integrate_bias", integrate_bias)
    keys = iter(jax.random.split(key, 4))

    def draw(name: str, init: initializers.Initializer, *rows: int) -> Array:
        dtype = jnp.promote_types(param_dtype, jnp.float32)  # QR has no 16-bit form.
        return checks.draw(name, init, next(keys), (*rows, 4 * hidden), dtype).astype(param_dtype)

    return LSTMCellWeights(
        draw("weight_init", weight_init, features),
        draw("weight_init", weight_init, hidden),
        draw("bias_init", bias_init) if use_bias else None,
        draw("bias_init", bias_init) if use_bias and not integrate_bias else None,
    )


class _Affine(Weights):
    """One matrix for all four gates, and perhaps a bias."""

    def __init__(self, weight: Array, bias: Array | None) -> None:
        self._weight, self._bias = weight, bias
        self.d_weight: Any = None
        self.d_bias: Array | None = None

    def dot(self, product: Product, value: Array) -> Gates:
        result = value @ self._weight
        if self._bias is not None:
            result += jnp.broadcast_to(self._bias, result.shape)
        return tuple(jnp.split(result, 4, -1))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        joined = jnp.concatenate(d_result, -1)
        self.d_weight = outer(value, joined)
        self.d_bias = None if self._bias is None else batch_sum(joined)
        return joined @ self._weight.T


def _sides(weights: LSTMCellWeights) -> tuple[_Affine, _Affine]:
    return _Affine(weights.weight_ih, weights.bias_ih), _Affine(weights.weight_hh, weights.bias_hh)


def _lstm_cell(
    activation_fn: Activation,
    gate_fn: Activation,
    rate: float,
    x: Array,
    carry: LSTMCarry,
    weights: LSTMCellWeights,
    keep: Array | None,
) -> tuple[LSTMCellResult, Any]:
    lstm = math_of(LSTMCell, activation_fn=activation_fn, gate_fn=gate_fn)
    on_x, on_h = _sides(weights)
    (c, h), _, saved = lstm.forward(on_h, carry, on_x.dot(lstm.input_product, x))
    return LSTMCellResult(h if keep is None else drop(h, keep, rate), c), (x, weights, keep, saved)


def _lstm_cell_backward(
    activation_fn: Activation, gate_fn: Activation, rate: float, residuals: Any, d: LSTMCellResult
) -> tuple[Any, ...]:
    lstm = math_of(LSTMCell, activation_fn=activation_fn, gate_fn=gate_fn)
    x, weights, keep, saved = residuals
    on_x, on_h = _sides(weights)
    d_h = d.h if keep is None else drop(d.h, keep, rate)
    d_carry, d_from_x = lstm.backward(on_h, saved, LSTMCarry(d.c, d_h), jnp.zeros_like(d_h))
    d_x = on_x.dot_t(lstm.input_product, x, d_from_x)
    return (
        d_x,
        d_carry,
        LSTMCellWeights(on_x.d_weight, on_h.d_weight, on_x.d_bias, on_h.d_bias),
        None,
    )


_cell = operator(_lstm_cell, _lstm_cell_backward, options=3)
