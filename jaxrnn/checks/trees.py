"""Checks of pytrees, whose errors name the leaf."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.checks.arrays import as_array
from jaxrnn.checks.words import describe, is_key

_KINDS = {
    "boolean": jnp.bool_,
    "integer": jnp.integer,
    "floating": jnp.floating,
    "complex": jnp.complexfloating,
    "random keys": jax.dtypes.prng_key,
}


@functools.cache
def kind_of(dtype: Any) -> str:
    return next((name for name, kind in _KINDS.items() if jnp.issubdtype(dtype, kind)), str(dtype))


def as_leaf(name: str, value: Any, fix: str = "") -> Array:
    """As `as_array`, but it may hold random keys."""
    return value if is_key(value) else as_array(name, value, fix)


def as_arrays(name: str, tree: Any) -> Any:
    """A pytree whose leaves are JAX arrays. Python's numbers stay weakly typed."""

    def convert(path: Any, leaf: Any) -> Array:
        if isinstance(leaf, int | float | complex):
            return jnp.asarray(leaf)
        return as_leaf(name + jax.tree_util.keystr(path), leaf)

    return jax.tree.map_with_path(convert, tree)


def map_like(
    name: str, value: Any, template: Any, convert: Callable[[str, Any, Any], Any], fix: str
) -> Any:
    """`convert(name, part, leaf)` for each leaf of a template, in the template's containers.

    A list may stand for a tuple, and either for a named tuple.
    """
    if isinstance(template, tuple | list):
        fields = getattr(template, "_fields", None)
        named = getattr(value, "_fields", fields) if fields else None
        if not isinstance(value, tuple | list) or len(value) != len(template) or named != fields:
            expected = f"({', '.join(fields)})" if fields else f"of {len(template)} parts"
            raise ValueError(f"`{name}` must be a tuple {expected}, got {describe(value)}. {fix}")
        pairs = enumerate(zip(value, template, strict=True))
        parts = [map_like(f"{name}[{index}]", *pair, convert, fix) for index, pair in pairs]
        return getattr(template, "_make", type(template))(parts)
    if template is not None and jax.tree_util.all_leaves([template]):
        return convert(name, value, template)

    (leaves, expected), (given, got) = map(_children, (template, value))
    if got != expected:
        raise ValueError(f"`{name}` must be {_outline(template)}, got {_outline(value)}. {fix}")
    return expected.unflatten(
        map_like(name + jax.tree_util.keystr(path), part, leaf, convert, fix)
        for (path, leaf), (_, part) in zip(leaves, given, strict=True)
    )


def _children(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)


def _outline(tree: Any) -> str:
    return f"a dict with the keys {sorted(tree)}" if isinstance(tree, dict) else describe(tree)
