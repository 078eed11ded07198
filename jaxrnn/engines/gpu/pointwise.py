"""A step's elementwise math, on tiles."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines.symbolic.nodes import Constant, Node, Operation

_AS_IN_LAX = """
    abs add clamp cos div eq exp ge gt le log logistic lt max min mul ne neg rsqrt select_n
    sign sin sqrt square sub tanh
"""


def _convert(x: Array) -> Array:
    """From truth values to floats, or the other way."""
    return x.astype(jnp.float32) if x.dtype == bool else x != 0


def _integer_pow(x: Array, power: int) -> Array:
    """Mosaic has only the powers above 1."""
    if power < 0:
        return 1 / _integer_pow(x, -power)
    return jnp.ones_like(x) if power == 0 else x if power == 1 else lax.integer_pow(x, power)


OPERATIONS: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "convert_element_type": _convert,
    "integer_pow": _integer_pow,
    "not": lambda x: _convert(x) == 0,  # Mosaic cannot invert single bits.
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
} | {name: getattr(lax, name) for name in _AS_IN_LAX.split()}
"""By the name of the primitive: those that Mosaic GPU compiles."""


class Values(dict[Node, Array]):
    """The tile of each node in one step. An operation's is computed when it is first wanted."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self._shape = shape

    def __missing__(self, node: Node) -> Array:
        if isinstance(node, Constant):
            return jnp.full(self._shape, node.value, jnp.float32)
        assert isinstance(node, Operation)
        self[node] = OPERATIONS[node.name](*(self[part] for part in node.operands), *node.options)
        return self[node]
