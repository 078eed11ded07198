"""SINGA's `GRULayer`: our reset-after GRU, with no bias on the recurrent side."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxrnn import checks
from jaxrnn.cells import Gates, GRUCell, Product, Weights
from jaxrnn.ops.common import Arguments, batch_sum, math_of, operator, outer

_GRU = math_of(GRUCell)


def singa_gru_step(
    src: Float[ArrayLike, "batch features"],
    context: Float[ArrayLike, "batch hidden"] | None,
    w_z_hx: Float[ArrayLike, "hidden features"],
    w_r_hx: Float[ArrayLike, "hidden features"],
    w_c_hx: Float[ArrayLike, "hidden features"],
    w_z_hh: Float[ArrayLike, "hidden hidden"],
    w_r_hh: Float[ArrayLike, "hidden hidden"],
    w_c_hh: Float[ArrayLike, "hidden hidden"],
    b_z: Float[ArrayLike, " hidden"] | None = None,
    b_r: Float[ArrayLike, " hidden"] | None = None,
    b_c: Float[ArrayLike, " hidden"] | None = None,
) -> Float[Array, "batch hidden"]:
    """One step of SINGA's `GRULayer`. Matrices are `(out, in)`.

        z    = σ(src w_z_hxᵀ + context w_z_hhᵀ + b_z)
        r    = σ(src w_r_hxᵀ + context w_r_hhᵀ + b_r)
        c    = tanh(src w_c_hxᵀ + r ⊙ (context w_c_hhᵀ) + b_c)
        data = z ⊙ context + (1 − z) ⊙ c

    `context=None` stands for zeros. Give all three biases or none. The gradient of `context` is the
    true one: SINGA adds `z` to it where `grad ⊙ z` belongs.

    Examples:
        Zero weights give z = ½ and c = 0, so the state halves.

        >>> singa_gru_step([[5.0]], [[2.0]], *jnp.zeros((6, 1, 1))).tolist()
        [[1.0]]
    """
    check = Arguments("src", src)
    if context is None:
        hidden = len(jnp.atleast_1d(checks.as_floats("w_z_hh", w_z_hh)))
    else:
        context = check.state("context", context)
        hidden = context.shape[-1]

    def gates(layout: str, shape: tuple[int, ...], **given: Any) -> Gates:
        return tuple(check.weight(name, value, layout, *shape) for name, value in given.items())

    # From here on the gates are in our order.
    shape = hidden, check.features
    w_x = gates("(hidden, features)", shape, w_r_hx=w_r_hx, w_z_hx=w_z_hx, w_c_hx=w_c_hx)
    w_h = gates("(hidden, hidden)", (hidden, hidden), w_r_hh=w_r_hh, w_z_hh=w_z_hh, w_c_hh=w_c_hh)
    biases = {"b_r": b_r, "b_z": b_z, "b_c": b_c}
    missing = [name for name, bias in biases.items() if bias is None]
    if 0 < len(missing) < 3:
        raise ValueError(f"Give all three biases or none; `{missing[0]}` is missing.")
    b_x = None if missing else gates("(hidden,)", (hidden,), **biases)
    if context is None:
        context = jnp.zeros((*check.batch, hidden), check.input.dtype)
    return _step(check.input, context, w_x, w_h, b_x)


class _SeparateWeights(Weights):
    """One `(out, in)` matrix for each gate."""

    def __init__(self, matrices: Gates) -> None:
        self._matrices = matrices
        self.d_matrices: Gates = ()

    def dot(self, product: Product, value: Array) -> Gates:
        return tuple(value @ matrix.T for matrix in self._matrices)

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        self.d_matrices = tuple(outer(d_gate, value) for d_gate in d_result)
        d_r, d_z, d_n = map(jnp.matmul, d_result, self._matrices)
        return d_r + d_z + d_n


def _singa_gru_step(
    src: Array, context: Array, w_x: Gates, w_h: Gates, b_x: Gates | None
) -> tuple[Array, Any]:
    from_x = _SeparateWeights(w_x).dot(_GRU.input_product, src)
    if b_x is not None:
        from_x = tuple(a + jnp.broadcast_to(b, a.shape) for a, b in zip(from_x, b_x, strict=True))
    data, _, saved = _GRU.forward(_SeparateWeights(w_h), context, from_x)
    return data, (src, w_x, w_h, b_x, saved)


def _singa_gru_step_backward(residuals: Any, grad: Array) -> tuple[Any, ...]:
    src, w_x, w_h, b_x, saved = residuals
    on_src, on_context = _SeparateWeights(w_x), _SeparateWeights(w_h)
    d_context, d_from_x = _GRU.backward(on_context, saved, grad, jnp.zeros_like(grad))
    d_src = on_src.dot_t(_GRU.input_product, src, d_from_x)
    d_b_x = None if b_x is None else tuple(map(batch_sum, d_from_x))
    return d_src, d_context, on_src.d_matrices, on_context.d_matrices, d_b_x


_step = operator(_singa_gru_step, _singa_gru_step_backward)
