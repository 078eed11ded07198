"""Other frameworks' activations as JAX functions.

An activation is part of a cell's structure, so those with parameters are equal by value, hashable
and picklable: importing a model twice does not compile it twice.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.cells.activations import Activation
from jaxrnn.pytree import Pytree

FORMULAS: dict[str, Callable[..., Array]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "Elu": jax.nn.elu,
    "Gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "HardSigmoid": lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": jax.nn.leaky_relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * jnp.tanh(beta * x),
    "ThresholdedRelu": lambda x, alpha: jnp.where(x > alpha, x, 0),
}


@dataclasses.dataclass(frozen=True)
class Formula:
    """The activation that ONNX calls `name`, with its alpha and beta where it has them."""

    name: str
    parameters: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["parameters"] = tuple(map(_as_stored, self.parameters))

    def __call__(self, x: Array) -> Array:
        return FORMULAS[self.name](x, *self.parameters)


@dataclasses.dataclass(frozen=True)
class Clipped:
    """`fn` of an argument that is first brought within `[-bound, bound]`."""

    fn: Activation
    bound: float

    def __call__(self, x: Array) -> Array:
        return self.fn(jnp.clip(x, -self.bound, self.bound))

    # Like a cell, this holds one of JAX's own functions, which must be pickled by name.
    __getstate__, __setstate__ = Pytree.__getstate__, Pytree.__setstate__


def _as_stored(value: float) -> float:
    """The shortest decimal with the same float32, so that 0.2 is still 0.2 after a file."""
    return float(str(np.float32(value)))


# Where JAX has the function, cells get that: it has a name in pickles and exports, and tanh and
# sigmoid have a cheaper backward.
_IN_JAX: dict[Formula, Activation] = {
    Formula("Affine", (1, 0)): jax.nn.identity,
    Formula("Elu", (1,)): jax.nn.elu,
    Formula("HardSigmoid", (1 / 6, 0.5)): jax.nn.hard_sigmoid,
    Formula("LeakyRelu", (0.01,)): jax.nn.leaky_relu,
    Formula("Relu"): jax.nn.relu,
    Formula("Sigmoid"): jax.nn.sigmoid,
    Formula("Softplus"): jax.nn.softplus,
    Formula("Softsign"): jax.nn.soft_sign,
    Formula("Tanh"): jnp.tanh,
}


def function_of(name: str, *parameters: float) -> Activation:
    """The activation with this formula."""
    formula = Formula(name, parameters)
    return _IN_JAX.get(formula, formula)


def formula_of(fn: Activation) -> Formula | None:
    """The formula of an activation, if it is known to have one."""
    if isinstance(fn, functools.partial) and not fn.args:
        match fn.func, fn.keywords:
            case jax.nn.leaky_relu, {"negative_slope": alpha}:
                return Formula("LeakyRelu", (alpha,))
            case jax.nn.elu, {"alpha": alpha}:
                return Formula("Elu", (alpha,))
            case jax.nn.gelu, {"approximate": False}:
                return Formula("Gelu")
    if isinstance(fn, Formula):
        return fn
    return next((formula for formula, known in _IN_JAX.items() if known is fn), None)
