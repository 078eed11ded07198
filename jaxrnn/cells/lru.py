"""The LRU of Orvieto et al. (2023), "Resurrecting Recurrent Neural Networks for Long Sequences"."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jaxtyping import Float

from jaxrnn import checks
from jaxrnn.cells.base import check_matrix
from jaxrnn.cells.declared import DeclaredCell, Weight
from jaxrnn.cells.protocol import Gates, Product, Weights
from jaxrnn.pytree import with_fields

_OUTPUT = Product("w_out")
_MARGIN = 1e-7  # Keeps a drawn value off 0 and 1, where its logarithms are infinite.


class LRUCell(DeclaredCell):
    """The linear recurrent unit. Its carry is `(Re s, Im s)`, and its output is as wide as `x`.

        u, v = x W
        s′ = exp(−exp(nu_log) + j exp(theta_log)) ⊙ s + exp(gamma_log) ⊙ (u + j v)
        y  = [Re s′, −Im s′] w_out + skip ⊙ x

    `W` is `w_x [features, 2*hidden]`. The layer is linear, so put a nonlinearity after it.

    Make one with its weights by name, or with `init`. That draws the eigenvalues evenly on the
    ring between `r_min=0.0` and `r_max=1.0`, with phases up to `max_phase=2π`, and sets
    `gamma_log` so that each state has the scale of the inputs. For long memory, raise `r_min`.

    Attributes:
        w_out: The rows for the real parts, then those for the imaginary parts.
        nu_log: The log of each state's rate of decay.
        theta_log: The log of the angle by which it turns.
        gamma_log: The log of the scale of its input.
        skip: How much of the input goes straight to the output.

    Examples:
        A state that does not decay, and turns by π, flips its sign in each step.

        >>> import jaxrnn
        >>> rates = {"nu_log": [-50.0], "theta_log": [math.log(math.pi)], "gamma_log": [0.0]}
        >>> cell = jaxrnn.LRUCell([[1.0, 0.0]], w_out=[[1.0], [0.0]], skip=[0.0], **rates)
        >>> jaxrnn.scan(cell, [[3.0], [0.0], [0.0]])[1].round().tolist()
        [[3.0], [-3.0], [3.0]]
    """

    num_gates = 2

    w_h: ClassVar[None] = None  # pyright: ignore
    b_x: ClassVar[None] = None  # pyright: ignore
    activation_fn: ClassVar[None] = None  # pyright: ignore
    recurrent_dropout: ClassVar[float] = 0.0  # pyright: ignore
    _: KW_ONLY
    w_out: Float[Array, "2*hidden features"]
    nu_log: Float[Array, " hidden"]
    theta_log: Float[Array, " hidden"]
    gamma_log: Float[Array, " hidden"]
    skip: Float[Array, " features"]

    _reads_input = True

    def forward(self, weights: Weights, carry: Gates, from_x: Gates) -> tuple[Gates, Array]:
        (real, imag), (u, v, x) = carry, from_x
        radius, angle = jnp.exp(-jnp.exp(self.nu_log)), jnp.exp(self.theta_log)
        a, b, gamma = radius * jnp.cos(angle), radius * jnp.sin(angle), jnp.exp(self.gamma_log)
        real, imag = a * real - b * imag + gamma * u, a * imag + b * real + gamma * v
        (y,) = weights.dot(_OUTPUT, jnp.concatenate([real, -imag]))
        return (real, imag), y + self.skip * x

    @property
    def out_features(self) -> int:
        return self.in_features

    @property
    def carry_features(self) -> tuple[int, int]:
        return self.hidden_features, self.hidden_features

    @classmethod
    def _table(
        cls,
        features: int,
        hidden: int,
        r_min: float = 0.0,
        r_max: float = 1.0,
        max_phase: float = 2 * math.pi,
    ) -> dict[str, Weight]:
        low, high = checks.finite_number("r_min", r_min), checks.finite_number("r_max", r_max)
        if not 0 <= low <= high <= 1:
            raise ValueError(f"The radii need 0 <= `r_min` <= `r_max` <= 1, got {low} and {high}.")
        if (phase := checks.finite_number("max_phase", max_phase)) <= 0:
            raise ValueError(f"`max_phase` must be positive, got {phase}.")

        def decays(key: Array, shape: Any, dtype: Any) -> Array:
            squared = jax.random.uniform(key, shape, dtype, low**2, high**2)
            return jnp.log(-jnp.log(squared.clip(_MARGIN, 1 - _MARGIN)) / 2)

        def angles(key: Array, shape: Any, dtype: Any) -> Array:
            return jnp.log(phase * jax.random.uniform(key, shape, dtype, _MARGIN))

        draw_in, draw_out = (initializers.normal(n**-0.5) for n in (2 * features, hidden))
        return {
            "w_x": Weight("(features, 2*hidden)", (features, 2 * hidden), draw_in),
            "w_out": Weight("(2*hidden, features)", (2 * hidden, features), draw_out),
            "nu_log": Weight("(hidden,)", (hidden,), decays),
            "theta_log": Weight("(hidden,)", (hidden,), angles),
            "gamma_log": Weight("(hidden,)", (hidden,), initializers.zeros),
            "skip": Weight("(features,)", (features,), initializers.normal(1.0)),
        }

    def _initialised(self, given: dict[str, Any]) -> Self:
        if "gamma_log" in given:
            return self
        return with_fields(self, gamma_log=jnp.log(-jnp.expm1(-2 * jnp.exp(self.nu_log))) / 2)

    def _own_table(self) -> dict[str, Weight]:
        check_matrix(self, "w_x")
        # The vectors tell the sizes even if a matrix is transposed.
        features, hidden = (max(1, getattr(v, "size", 1)) for v in (self.skip, self.nu_log))
        if self.w_x.shape[::-1] == (features, 2 * hidden):
            return self._table(features, hidden)
        return super()._own_table()
