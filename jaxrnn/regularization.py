"""An L2 penalty and weight decay that tell weights from biases, as nntrainer's do.

They take any pytree of parameters: a cell, a layer, a Flax module's state, or a whole model. A
*bias* is an array with fewer than two axes, or one that is named like a bias (`b`, `b_x`, `bias`,
`bias_hh`, `out_bias`), so a stack of biases is still one. Any other floating array is a *weight*.
"""

import re
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxrnn import checks

if TYPE_CHECKING:
    import optax

_BIAS_NAME = re.compile(r"(b|bias)(_.*|\d*)|.*_bias")


def l2_penalty(params: Any, scale: ArrayLike = 1.0) -> Array:
    """Returns `scale / 2` times the sum of the squares of the weights, to add to a loss.

    Its gradient is `scale * weight` for each weight, and zero for each bias.

    Examples:
        >>> import jaxrnn
        >>> float(l2_penalty(jaxrnn.ElmanCell([[3.0]], [[4.0]], b_x=[100.0]), 2))
        25.0
    """
    _check_not_negative("scale", scale)
    squares = [
        jnp.sum(jnp.square(leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32))))
        for path, leaf in jax.tree.leaves_with_path(params)
        if _is_floating(leaf) and not _is_bias(path, leaf)
    ]
    if not squares:
        raise ValueError(
            f"`params` must be a pytree that holds a matrix of weights, got "
            f"{checks.describe(params)} with none."
        )
    return jnp.multiply(scale, sum(squares)) / 2


def add_decay(
    weight_decay: ArrayLike = 0.0, bias_decay: ArrayLike = 0.0
) -> "optax.GradientTransformation":
    """An Optax transformation that adds `decay * parameter` to each gradient.

    First in an `optax.chain` it is nntrainer's decay, which the optimiser sees as part of the
    gradient. Between `scale_by_adam` and `scale_by_learning_rate` it is AdamW's.

    Examples:
        >>> import jaxrnn
        >>> cell = jaxrnn.ElmanCell([[4.0]], [[4.0]], b_x=[4.0])
        >>> decay, zeros = add_decay(0.5, bias_decay=0.25), jax.tree.map(jnp.zeros_like, cell)
        >>> updates, _ = decay.update(zeros, decay.init(cell), cell)
        >>> updates.w_h.tolist(), updates.b_x.tolist()
        ([[2.0]], [1.0])
    """
    import optax  # Only here, because it is slow to import.

    _check_not_negative("weight_decay", weight_decay)
    _check_not_negative("bias_decay", bias_decay)

    def decay(path: Any, update: Array, param: Array) -> Array:
        if not _is_floating(param):
            return update
        rate = bias_decay if _is_bias(path, param) else weight_decay
        return (update + jnp.multiply(rate, param)).astype(update.dtype)

    def update(updates: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("Decay needs the parameters: call `update(gradients, state, params)`.")
        if jax.tree.structure(updates) != jax.tree.structure(params):
            raise ValueError(
                f"The gradients must have the structure of `params`, {jax.tree.structure(params)}, "
                f"got {jax.tree.structure(updates)}."
            )
        return jax.tree.map_with_path(decay, updates, params)

    return optax.stateless(update)


def _is_floating(leaf: Any) -> bool:
    return hasattr(leaf, "ndim") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_bias(path: Any, leaf: Array) -> bool:
    # Flax boxes a parameter under `value`, so its name is the one before that.
    names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    name = next((name for name in reversed(names) if name != "value"), "")
    return leaf.ndim < 2 or bool(_BIAS_NAME.fullmatch(name))


def _check_not_negative(name: str, rate: Any) -> None:
    """A rate may be traced, as `optax.inject_hyperparams` makes it."""
    if not isinstance(rate, Tracer):
        checks.not_negative(name, rate)
