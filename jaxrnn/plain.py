"""Holds random keys and complex numbers as real arrays, which engines can pad, zero and select."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.checks import is_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Complex:
    real: Array
    imag: Array

    def restore(self) -> Array:
        return lax.complex(self.real, self.imag)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Keys:
    data: Array
    impl: Any = dataclasses.field(metadata={"static": True})

    def restore(self) -> Array:
        return jax.random.wrap_key_data(self.data, impl=self.impl)


def plain(tree: Any) -> Any:
    def hold(array: Array) -> Any:
        if is_key(array):
            return _Keys(jax.random.key_data(array), jax.random.key_impl(array))
        return _Complex(lax.real(array), lax.imag(array)) if jnp.iscomplexobj(array) else array

    return jax.tree.map(hold, tree)


def restored(tree: Any) -> Any:
    """The inverse of `plain`."""
    return jax.tree.map(
        lambda leaf: leaf.restore() if _is_held(leaf) else leaf, tree, is_leaf=_is_held
    )


def _is_held(node: Any) -> bool:
    return isinstance(node, _Complex | _Keys)
