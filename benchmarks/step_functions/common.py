"""What describes a step function, and the list of them all."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxrnn

FEATURES, HEADS, TOKENS = 12, 4, 37
VECTOR = jax.ShapeDtypeStruct((FEATURES,), np.float32)
SCALAR = jax.ShapeDtypeStruct((), np.float32)
OBSERVED = jax.ShapeDtypeStruct((FEATURES,), bool)

Step = Callable[[Any, Any, Any], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class StepFunction:
    """The four arguments of a `FunctionCell`, and what is known about them.

    Attributes:
        on_kernel: Whether the CPU kernel should run it.
        by_hand: The same step in plain JAX, if `step_fn` calls jaxrnn.
    """

    step_fn: Step
    carry_fn: Callable[[Any], Any]
    params: Any
    frame: Any
    on_kernel: bool = True
    by_hand: Step | None = None

    @property
    def plain_step_fn(self) -> Step:
        return self.by_hand or self.step_fn

    def cell(self) -> "jaxrnn.FunctionCell":
        return jaxrnn.FunctionCell(self.step_fn, self.carry_fn, self.params, self.frame)

    def draw_inputs(self, rng: np.random.Generator, axes: tuple[int, ...]) -> Any:
        """Frames along `axes`. Integers are token ids, and floating scalars are gaps in time."""

        def draw(leaf: jax.ShapeDtypeStruct) -> Any:
            shape = (*axes, *leaf.shape)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(rng.integers(2**32, size=(*shape, 2), dtype="u4"))
            if leaf.dtype == bool:
                return rng.random(shape) < 0.6
            if jnp.issubdtype(leaf.dtype, jnp.integer):
                return rng.integers(TOKENS, size=shape, dtype=leaf.dtype)
            values = rng.standard_normal(shape) if leaf.shape else rng.uniform(0.1, 1, shape)
            return np.asarray(values, leaf.dtype)

        return jax.tree.map(draw, self.frame)


FUNCTIONS: dict[str, Callable[[Array, int], StepFunction]] = {}


def listed(factory: Callable[[Array, int], StepFunction]) -> Callable[[Array, int], StepFunction]:
    FUNCTIONS[factory.__name__] = factory
    return factory


def draw_weights(key: Array, **shapes: tuple[int, ...]) -> dict[str, Array]:
    """Matrices keep a value's size, and nothing is zero. Drawn in NumPy, which compiles nothing."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def draw(shape: tuple[int, ...]) -> Array:
        scale = 0.8 * shape[-2] ** -0.5 if len(shape) > 1 else 0.3
        return jax.device_put(np.asarray(scale * rng.standard_normal(shape), np.float32))

    return {name: draw(shape) for name, shape in shapes.items()}


def from_zeros(*shape: int) -> Callable[[Any], Array]:
    return lambda _: jnp.zeros(shape)


def normed(a: Array) -> Array:
    return (a - a.mean()) * lax.rsqrt(a.var() + 1e-3)
