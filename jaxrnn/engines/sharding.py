"""Keeps a scan data parallel under `shard_map` and on meshes with Explicit axes."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrnn.cells import Carry, Cell
from jaxrnn.engines.common import Flags


def split_by_rows(
    cell: Cell, carry: Carry, inputs: Array, flags: Flags, time_axis: int
) -> tuple[Cell, Carry, Array, Flags]:
    """On Explicit axes, shards the batch of every operand like that of `inputs`, and no more."""
    # An array that came from the host is on no mesh, even if the others are.
    meshes = [jax.typeof(a).sharding.mesh for a in jax.tree.leaves((inputs, cell, carry, flags))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return cell, carry, inputs, flags

    def place(tree: Any, axes: list[Any]) -> Any:
        return jax.sharding.reshard(tree, NamedSharding(mesh, PartitionSpec(*axes)))

    batch = list(jax.typeof(inputs).sharding.spec)[:-1]
    del batch[time_axis]
    tokens = [*batch[:time_axis], None, *batch[time_axis:]]
    return place(cell, []), place(carry, batch), place(inputs, tokens), place(flags, tokens)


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
    axes = frozenset[str]().union(*map(_varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda array: vary_over(axes, array), tree)


def vary_over(axes: Iterable[str], array: Array) -> Array:
    missing = tuple(sorted(set(axes) - _varying(array)))
    return lax.pcast(array, missing, to="varying") if missing else array


def _varying(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def per_shard(
    function: Callable[..., list[Array]], operands: list[Any], results: list[Any]
) -> Callable[..., list[Array]]:
    """Runs a data-parallel function on each shard, given its types on a mesh of Explicit axes."""
    in_specs = tuple(operand.sharding.spec for operand in operands)
    out_specs = [result.sharding.spec for result in results]

    def mesh_axes(*specs: PartitionSpec) -> set[str]:
        return set(jax.tree.leaves([tuple(spec) for spec in specs]))

    def local(*shards: Array) -> list[Array]:
        # A result that has lost one of the operands' sharded axes is a sum over that axis.
        return [
            lax.psum(result, tuple(sorted(mesh_axes(*in_specs) - mesh_axes(spec))))
            for result, spec in zip(function(*shards), out_specs, strict=True)
        ]

    mesh = operands[0].sharding.mesh
    return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
