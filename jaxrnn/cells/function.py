"""A layer made of any step function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import checks
from jaxrnn.cells.protocol import Carry
from jaxrnn.pytree import Pytree, with_fields

inside_step_fn = jax.make_user_context(default_value=False)
"""Whether a step function is being traced. Then `jaxrnn.step` becomes a part of it."""

_STATIC = {"static": True}


class FunctionCell(Pytree):
    """Any recurrence, written in plain JAX for one step of one row. Its leaves are `params`.

    Attributes:
        step_fn: `step_fn(params, carry, x)` returns the next carry and an output. All are pytrees
            of arrays of any shape and dtype, and the carry may be `()`. It may call `jaxrnn.step`,
            a Flax `apply` or an Equinox module. Arrays that it closes over act as weights.
        carry_fn: `carry_fn(params)` is one row's start: the default carry, and where a reset
            returns to. It gets gradients, so a start can be learned.
        params: The weights.
        frame: An example of one `x`, as arrays or `jax.ShapeDtypeStruct`s, which tells the batch
            and time axes of the inputs from their own. `None` if there are no inputs.

    Examples:
        A running mean, which counts its steps.

        >>> import jaxrnn
        >>> def mean(params, carry, x):
        ...     total, count = carry[0] + x, carry[1] + 1
        ...     return (total, count), total / count
        >>> cell = jaxrnn.FunctionCell(mean, lambda params: (0.0, 0), None, frame=0.0)
        >>> jaxrnn.scan(cell, [[2.0, 4.0, 6.0], [1.0, 2.0, 0.0]], seq_lengths=[3, 2])[1].tolist()
        [[2.0, 3.0, 4.0], [1.0, 1.5, 0.0]]
    """

    step_fn: Callable[[Any, Carry, Any], tuple[Carry, Any]] = dataclasses.field(metadata=_STATIC)
    carry_fn: Callable[[Any], Carry] = dataclasses.field(metadata=_STATIC)
    params: Any
    frame: Any = dataclasses.field(metadata=_STATIC)

    def __post_init__(self) -> None:
        for name, form in ("step_fn", "(params, carry, x)"), ("carry_fn", "(params)"):
            if not callable(value := getattr(self, name)):
                raise TypeError(
                    f"`{name}` must be a function of `{form}`, got {checks.describe(value)}. Write "
                    "`FunctionCell(step_fn, carry_fn, params, frame)`."
                )
        vars(self)["frame"] = jax.tree.map_with_path(_as_type, self.frame)

    @property
    def in_features(self) -> int | None:
        """The width of a frame, if that is one vector."""
        return _width(self.frame)

    @property
    def out_features(self) -> int | None:
        """The width of an output, if that is one vector."""
        return _width(jax.eval_shape(_first_output, self.traceable(), self.frame))

    @property
    def carry_features(self) -> Any:
        """A pytree like one row's carry, holding the shape and the dtype of each of its arrays."""
        return jax.eval_shape(FunctionCell.start, self.traceable())

    def check(self) -> None:
        """What the functions do is checked when they are traced."""

    def start(self) -> Carry:
        """One row's start."""
        return checks.as_arrays("carry_fn(params)", self.carry_fn(self._plain_params()))

    def advance(self, carry: Carry, x: Any) -> tuple[Carry, Any]:
        """Runs `step_fn`, and checks that it can be run again on its own carry."""
        with inside_step_fn(True):
            results = self.step_fn(self._plain_params(), carry, x)
        if not isinstance(results, tuple | list) or len(results) != 2:
            raise TypeError(
                f"`step_fn` must return (carry, output), got {checks.describe(results)}."
            )
        stepped = checks.map_like("carry", results[0], carry, _same_type, _KEEP)
        return stepped, checks.as_arrays("output", results[1])

    def traceable(self) -> "FunctionCell":
        """With leaves that are no arrays, such as an Equinox module's functions, made static."""

        def hold(leaf: Any) -> Any:
            return _Static(leaf) if callable(leaf) or isinstance(leaf, str) else leaf

        return with_fields(self, params=jax.tree.map(hold, self.params))

    def as_given(self) -> "FunctionCell":
        """The inverse of `traceable`."""
        return with_fields(self, params=self._plain_params())

    def _plain_params(self) -> Any:
        return jax.tree.map(
            lambda v: v.value if _is_static(v) else v, self.params, is_leaf=_is_static
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def _is_static(leaf: Any) -> bool:
    return isinstance(leaf, _Static)


_KEEP = "`step_fn` must return a carry with the structure, shapes and dtypes that it is given."


def _same_type(name: str, new: Any, old: Any) -> Any:
    array = checks.as_arrays(name, new)
    if not isinstance(array, jax.Array):
        raise TypeError(f"{_KEEP} `{name}` is an array, but became {checks.describe(new)}.")
    if jax.typeof(array).weak_type and checks.kind_of(array.dtype) == checks.kind_of(old.dtype):
        array = array.astype(old.dtype)
    if (array.shape, array.dtype) != (old.shape, old.dtype):
        raise TypeError(
            f"{_KEEP} `{name}` went in as {old.dtype}{list(old.shape)}, and came out as "
            f"{array.dtype}{list(array.shape)}. Make it so in `carry_fn`, or cast it back."
        )
    return array


def _as_type(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        leaf = checks.as_numbers(f"frame{jax.tree_util.keystr(path)}", leaf)
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype)


def _first_output(cell: FunctionCell, frame: Any) -> Any:
    return cell.advance(cell.start(), frame)[1]


def _width(types: Any) -> int | None:
    is_vector = isinstance(types, jax.ShapeDtypeStruct) and types.ndim == 1
    return types.shape[0] if is_vector and jnp.issubdtype(types.dtype, jnp.floating) else None
