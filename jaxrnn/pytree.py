"""The base of cells and layers: frozen dataclasses that are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax


def option(*, default: Any, kw_only: bool = True) -> Any:
    """Declares a static field: part of a pytree's structure, not one of its leaves."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(option,))
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree.

    `jax.tree_util.register_dataclass` would rebuild instances through `__init__`. We must not:
    transforms fill a pytree with things that validation would refuse, such as axis numbers,
    shardings and stacks of weights.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # pyright: ignore[reportArgumentType]
        options = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in options]

        def flatten(node: Self) -> tuple[list[Any], tuple[Any, ...]]:
            keyed = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in children]
            return keyed, tuple(getattr(node, name) for name in options)

        def unflatten(static: tuple[Any, ...], values: Iterable[Any]) -> Self:
            node = object.__new__(cls)
            vars(node).update(zip([*options, *children], [*static, *values], strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
