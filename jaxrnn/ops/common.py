"""What the operators share: their checks, their dtypes, and how a backward is attached."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import checks
from jaxrnn.cells import Cell
from jaxrnn.engines import sharding
from jaxrnn.pytree import with_fields


def math_of[SomeCell: Cell](kind: type[SomeCell], **options: Any) -> SomeCell:
    """A cell without weights, for its `forward` and `backward`. Ours take whole batches too."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}  # pyright: ignore[reportArgumentType]
    return with_fields(object.__new__(kind), **defaults | {"w_x": None, "w_h": None} | options)


class Arguments:
    """Checks an operator's arrays against the sizes of its input and its state."""

    def __init__(self, name: str, value: Any) -> None:
        self.input, self._name = as_rows(name, value, "features"), name
        self.batch, self.features = self.input.shape[:-1], self.input.shape[-1]

    def state(self, name: str, value: Any, hidden: int | None = None) -> Array:
        """A `[batch, hidden]` array. The first one sets `hidden`."""
        state = as_rows(name, value, "hidden")
        expected = (*self.batch, state.shape[-1] if hidden is None else hidden)
        fix = f"Give one row for each row of `{self._name}`; it is never broadcast."
        checks.check_shape(name, state, "(batch, hidden)", expected, fix)
        return state

    def weight(self, name: str, value: Any, layout: str, *expected: int) -> Array:
        weight = checks.as_floats(name, value)
        fix = f"`{self._name}` has {self.features} features, and the state sets `hidden`."
        checks.check_shape(name, weight, layout, expected, fix)
        return weight


def as_rows(name: str, value: Any, width: str) -> Array:
    """A matrix with a row per batch entry, or the single row that `vmap` makes of one."""
    rows = checks.as_floats(name, value)
    if rows.ndim not in (1, 2):
        raise ValueError(
            f"`{name}` must be [batch, {width}], got shape {rows.shape}. Use `jax.vmap` for more "
            "batch axes, and `jaxrnn.scan` for a sequence."
        )
    return rows


def compiled(function: Callable[..., Any], options: int = 0) -> Callable[..., Any]:
    """Jits a function of some static options and then arrays, and runs it in at least float32.

    Results have the dtype that the floating arrays promote to.
    """

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        static, arrays = args[:options], sharding.vary_together(args[options:])
        dtype = jnp.result_type(*filter(_is_floating, jax.tree.leaves(arrays)))
        working = jnp.promote_types(dtype, jnp.float32)
        arrays = jax.tree.map(lambda a: a.astype(working) if _is_floating(a) else a, arrays)
        return jax.tree.map(lambda result: result.astype(dtype), function(*static, *arrays))

    return jax.jit(run, static_argnums=range(options))


def operator(
    forward: Callable[..., Any], backward: Callable[..., Any], options: int = 0
) -> Callable[..., Any]:
    """A `compiled` function with these two rules as its `jax.custom_vjp`."""

    @functools.wraps(forward)
    def results(*args: Any) -> Any:
        return forward(*args)[0]

    function = jax.custom_vjp(results, nondiff_argnums=tuple(range(options)))
    function.defvjp(forward, backward)
    return compiled(function, options)


def outer(values: Array, d_results: Array) -> Array:
    """`valuesᵀ @ d_results`: the gradient of a matrix, summed over the batch.

    One product may keep a single running sum, which is 1% off after a million rows. So a large
    batch is multiplied in blocks. Wide products need fewer: XLA divides them further itself.
    """
    values, d_results = jnp.atleast_2d(values, d_results)
    rows = max(256, 32 * min(values.shape[1], d_results.shape[1]))
    summed = sharding.replicated(values)
    if len(values) <= rows:
        return jnp.einsum("ri,rj->ij", values, d_results, out_sharding=summed)

    def in_blocks(*pair: Array) -> Array:
        # No block spans two shards of the batch, or XLA would gather it.
        shards = math.gcd(len(values), jax.typeof(values).sharding.mesh.size or 1)
        count, rest = divmod(len(values) // shards, rows)
        split = [a.reshape(shards, len(a) // shards, a.shape[1]) for a in pair]
        blocks = (a[:, rest:].reshape(shards, count, rows, a.shape[2]) for a in split)
        rests = jnp.einsum("sri,srj->ij", *(a[:, :rest] for a in split))
        return jnp.einsum("sbri,sbrj->sbij", *blocks).sum((0, 1)) + rests

    if summed is None:
        return in_blocks(values, d_results)
    return jax.sharding.auto_axes(out_sharding=summed)(in_blocks)(values, d_results)


def batch_sum(d_results: Array) -> Array:
    """The gradient of a bias."""
    return d_results.sum(range(d_results.ndim - 1))


def _is_floating(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
