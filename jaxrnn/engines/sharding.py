"""Keeps a scan data parallel under `shard_map` and on meshes with Explicit axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxrnn.graphs.evaluation import vary_over


def batch_spec(array: Array, axes: range) -> list[Any]:
    """The Explicit mesh axes that some axes of an array are sharded over."""
    return [jax.typeof(array).sharding.spec[axis] for axis in axes]


def explicit_mesh(tree: Any) -> Any:
    """The mesh of some arrays, if it has Explicit axes. One that came from the host is on none."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def per_shard(
    function: Callable[[Any, Any, Any], tuple[Any, Any]],
    batch: list[Any],
    time_axis: int,
    *operands: Any,
    whole: bool = False,
) -> tuple[Any, Any]:
    """`function(weights, rows, sequences) -> (rows, sequences)`, for each shard of Explicit axes.

    All rows are sharded as `batch` says, and no further, and the weights are gathered. So the
    engines never meet an Explicit axis, unless the function must see the arrays `whole`.
    """
    if (mesh := explicit_mesh(operands)) is None:
        return function(*vary_together(operands))
    tokens = [*batch[:time_axis], None, *batch[time_axis:]]
    specs = PartitionSpec(), PartitionSpec(*batch), PartitionSpec(*tokens)
    placed = [
        jax.sharding.reshard(operand, NamedSharding(mesh, spec))
        for operand, spec in zip(operands, specs, strict=True)
    ]
    if whole:
        return function(*placed)
    if not any(batch):  # A `vmap` may have taken every axis, and then `shard_map` would refuse.
        with jax.sharding.use_abstract_mesh(mesh):
            on_auto_axes: Any = jax.sharding.auto_axes(function, out_sharding=PartitionSpec())
            return on_auto_axes(*vary_together(placed))
    return jax.shard_map(
        lambda *shards: function(*vary_together(shards)),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs[1:],
        # No names means all, but for any that a `vmap` has taken.
        axis_names=set() if mesh.are_all_axes_explicit else set(mesh.explicit_axes),
    )(*placed)


def for_each_row(row: Array, like: Array, batch_axes: int) -> Array:
    """One row's array for all rows, which the first axes of another array have."""
    # Flags made from that array take on its sharding, and the axes it varies over in `shard_map`.
    flags = jnp.zeros_like(like, bool).any(range(batch_axes, like.ndim))
    row = jnp.expand_dims(row, range(batch_axes))
    return jnp.where(jnp.expand_dims(flags, range(batch_axes, row.ndim)), row, row)


def replicated(like: Array) -> NamedSharding | None:
    """The `out_sharding` for a sum over the batch, which Explicit axes insist on being told."""
    sharding = jax.typeof(like).sharding
    return sharding.update(spec=PartitionSpec()) if sharding.mesh.explicit_axes else None


def shard_like(other: Any, array: Array) -> Array:
    """On Explicit axes, gives `array` the sharding of `other`."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.typeof(other).sharding.spec))


def vary_together(tree: Any) -> Any:
    """Under `shard_map`, lets all arrays vary over the same axes. The transpose is a `psum`."""
    return vary_like(tree, tree)


def vary_like(others: Any, tree: Any) -> Any:
    """Lets the arrays vary over every axis that one of the `others` does."""
    axes = {
        a for other in jax.tree.leaves(others) for a in jax.typeof(other).manual_axis_type.varying
    }
    return jax.tree.map(lambda array: vary_over(axes, array), tree)
