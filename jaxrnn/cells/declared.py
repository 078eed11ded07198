"""A cell that lists its weights in one table, from which they are both drawn and checked."""

import abc
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrnn import checks
from jaxrnn.cells.base import Cell, check_matrix
from jaxrnn.pytree import field_names

_ROLES = {
    "kernel_init": ("w_x", "w_out"),
    "recurrent_kernel_init": ("w_h",),
    "bias_init": ("b_x", "b_norm", "b_c"),
}


class Weight(NamedTuple):
    """A row of the table: a shape in words and in numbers, and the paper's initialiser."""

    layout: str
    shape: tuple[int, ...]
    draw: Callable[[Array, Any, Any], Array]


class DeclaredCell(Cell):
    """A subclass removes a field of `Cell`'s that it has no use for by making it a `ClassVar`."""

    b_h: ClassVar[None] = None  # pyright: ignore

    @classmethod
    @abc.abstractmethod
    def _table(cls, features: int, hidden: int) -> dict[str, Weight]:
        """Any further parameter is an option of `init`."""

    @classmethod
    def init(
        cls,
        key: Array,
        in_features: int,
        hidden_features: int,
        *,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        **options: Any,
    ) -> Self:
        """Makes a cell with fresh weights, drawn as in its paper.

        Args:
            key: A JAX random key.
            in_features: Width of an input frame.
            hidden_features: Width of the state.
            use_bias: Whether the cell has its biases.
            param_dtype: The dtype of the weights.
            **options: The cell's options, and any weight to take as given. `kernel_init`,
                `recurrent_kernel_init` and `bias_init` replace the paper's initialisers, and draw
                each weight in one piece.
        """
        checks.check_key(key)
        checks.check_floating_dtype("param_dtype", param_dtype)
        own, fields = (list(inspect.signature(f).parameters) for f in (cls._table, cls))
        checks.check_known_options(cls.__name__, options, [*own[2:], *fields, *_ROLES])
        table = cls._table(
            checks.positive_int("in_features", in_features),
            checks.positive_int("hidden_features", hidden_features),
            **{name: options[name] for name in own if name in options},
        )
        weights: dict[str, Any] = {name: options[name] for name in fields if name in options}
        if not checks.boolean("use_bias", use_bias):
            weights = {**dict.fromkeys(table.keys() & _ROLES["bias_init"]), **weights}
        dtype = jnp.promote_types(param_dtype, jnp.float32)
        for (name, weight), own_key in zip(
            table.items(), jax.random.split(key, len(table)), strict=True
        ):
            if name not in weights:
                role = next((role for role, names in _ROLES.items() if name in names), "")
                draw = options.get(role, weight.draw)
                weights[name] = checks.draw(role, draw, own_key, weight.shape, dtype)
        cell = cls(**weights)._initialised(options)
        return jax.tree.map(lambda weight: weight.astype(param_dtype), cell)

    def _initialised(self, given: dict[str, Any]) -> Self:
        """Sets the fresh weights that depend on others."""
        return self

    def _own_table(self) -> dict[str, Weight]:
        """The table for the sizes that this cell's weights suggest."""
        check_matrix(self, "w_x")
        if self.w_h is None:
            return self._table(self.in_features, max(1, self.hidden_features))
        check_matrix(self, "w_h")
        return self._table(self.in_features, min(self.w_h.shape))

    def check(self) -> None:
        """Raises unless the weights fit one another."""
        table, kind = self._own_table(), type(self).__name__
        for name in reversed(field_names(self, static=False)):
            if name in table:
                value, (layout, shape, _) = getattr(self, name), table[name]
                if value is None and name not in _ROLES["bias_init"]:
                    raise TypeError(f"{kind} needs `{name}`, of shape {layout}, got None.")
                fix = f"{kind} joins {self.num_gates} gates along the last axis."
                checks.check_shape(name, value, layout, shape, fix if "*" in layout else "")


def head_width(hidden: int, num_heads: Any) -> int:
    """The width of each head."""
    if hidden % (heads := checks.positive_int("num_heads", num_heads)):
        raise ValueError(
            f"`num_heads` must divide `hidden_features`, but {heads} heads do not divide {hidden}."
        )
    return hidden // heads


def heads_of(name: str, weight: Any, gates: int) -> tuple[int, int]:
    """The number and the width of the heads of a weight that has a matrix for each."""
    shape = getattr(weight, "shape", ())
    if len(shape) != 3 or 0 in shape or shape[2] != gates * shape[1]:
        raise ValueError(
            f"`{name}` must have shape (heads, width, {gates}*width), where the heads divide the "
            f"state evenly, got {shape}. For one head, pass `{name}[None]`."
        )
    return shape[0], shape[1]
