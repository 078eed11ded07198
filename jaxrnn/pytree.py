"""The base of cells and layers: frozen dataclasses that are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp


def option(*, default: Any, kw_only: bool = True) -> Any:
    """Declares a static field: part of a pytree's structure, not one of its leaves."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(option, dataclasses.field)
)
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree.

    Fields that a class adds to inherited ones are keyword-only, so they need no default.

    `jax.tree_util.register_dataclass` would rebuild instances through `__init__`. We must not:
    transforms fill a pytree with things that validation would refuse, such as axis numbers,
    shardings and stacks of weights.
    """

    def __init_subclass__(cls) -> None:
        inherits_fields = dataclasses.is_dataclass(cls)
        dataclasses.dataclass(frozen=True, eq=False, kw_only=inherits_fields)(cls)  # pyright: ignore[reportArgumentType]
        options, children = field_names(cls, static=True), field_names(cls, static=False)

        # Every call of a jitted function runs this, so it makes no keys.
        def flatten(node: Self) -> tuple[list[Any], tuple[Any, ...]]:
            static = [getattr(node, name) for name in options]
            return [getattr(node, name) for name in children], tuple(static)

        def flatten_with_keys(node: Self) -> tuple[list[Any], tuple[Any, ...]]:
            values, static = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, children), values, strict=True)), static

        def unflatten(static: tuple[Any, ...], values: Iterable[Any]) -> Self:
            node = object.__new__(cls)
            vars(node).update(zip([*options, *children], [*static, *values], strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    # JAX's own functions neither pickle nor survive `deepcopy` as themselves, so they go by name.

    def __getstate__(self) -> dict[str, Any]:
        return {name: FunctionName.of(value) or value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            vars(self)[name] = value.resolve() if isinstance(value, FunctionName) else value


def field_names(node: Any, *, static: bool) -> list[str]:
    """The names of a pytree's options, or those of its children."""
    fields = dataclasses.fields(node)
    return [field.name for field in fields if field.metadata.get("static", False) == static]


def with_fields[SomePytree: Pytree](node: SomePytree, /, **fields: Any) -> SomePytree:
    """Like `dataclasses.replace`, but without validation."""
    changed = object.__new__(type(node))
    vars(changed).update(vars(node), **fields)
    return changed


class FunctionName(str):
    """The name of one of JAX's own functions, such as "jax.nn:relu"."""

    _HOMES: ClassVar = {"jax.nn": jax.nn, "jax.numpy": jnp}

    @classmethod
    def of(cls, value: Any) -> Self | None:
        name = getattr(value, "__name__", "")
        homes = [h for h, module in cls._HOMES.items() if name and vars(module).get(name) is value]
        return cls(f"{homes[0]}:{name}") if homes else None

    def resolve(self) -> Any:
        home, _, name = self.partition(":")
        return getattr(self._HOMES[home], name)
