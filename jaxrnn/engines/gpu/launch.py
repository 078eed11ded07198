"""Pads and packs a program's operands, calls the kernel, and takes the padding off its results."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.engines.gpu import multiplier, tiles
from jaxrnn.engines.gpu.loop import PaddedOperands, PaddedResults, Warpgroup, vectors_of
from jaxrnn.engines.gpu.plan import ROWS, Geometry, products_of
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.vocabulary import Unsupported


def launch(
    program: Program,
    plan: Geometry,
    live: Array | None,
    tokens: tuple[int, int],
    weights: list[Array],
    carry: list[Array],
    frames: list[Array],
    *,
    down: bool,
) -> PaddedResults:
    """Runs the steps up or down the time axis.

    Args:
        live: `[time, batch]`.
        tokens: That shape.
        carry: `[batch, width]`.
        frames: `[time, batch, width]`.
    """
    (time, batch), products = tokens, products_of(program)
    padding, given = _Padding(plan, batch), dict(zip(program.weights, weights, strict=True))
    live = None if live is None else padding.rows(live, 1)

    def frame(array: Array) -> Array:
        if array.shape[-1] == 1 < plan.hidden:
            return padding.rows(array[..., 0].astype(jnp.float32), 1)
        return padding.add(array.astype(plan.dtype) if array.dtype == bool else array)

    def vector(weight: Node) -> Array:
        array = given[weight].astype(jnp.float32)
        return padding.units(jnp.broadcast_to(array, max(weight.size, plan.hidden)))

    operands = PaddedOperands(
        live_spans(live, time, padding.batch),
        None if live is None else live.astype(jnp.int32),
        list(map(padding.add, carry)),
        list(map(frame, frames)),
        list(map(vector, vectors_of(program))),
        [multiplier.pack(plan, p, padding.matrix(given[p.operands[1]].T)) for p in products],
        [vector(p.operands[2]) if p.operands[2:] else None for p in products],
    )

    def padded(*axes: int, nodes: tuple[Node, ...]) -> list[Any]:
        widths = [one.size // plan.hidden * plan.width for one in nodes]
        return [jax.ShapeDtypeStruct((*axes, padding.batch, w), jnp.float32) for w in widths]

    types = PaddedResults(padded(nodes=program.carry), padded(time, nodes=program.outputs))
    return jax.tree.map(padding.remove, _call(program, plan, operands, types, time=time, down=down))


def _call(
    program: Program, plan: Geometry, operands: PaddedOperands, types: PaddedResults, **way: Any
) -> PaddedResults:
    arrays, operand_tree = jax.tree.flatten(operands)
    outputs, result_tree = jax.tree.flatten(types)
    if any(array.size >= 2**31 for array in arrays + outputs):
        raise Unsupported("the GPU kernel takes arrays of under 2**31 values")

    def jaxrnn_loop(*refs: Any, scratch: Any) -> None:
        given, wanted = refs[: len(arrays)], refs[len(arrays) :]
        operands, results = operand_tree.unflatten(given), result_tree.unflatten(wanted)
        Warpgroup(program, plan, operands, results, scratch, **way).run()

    kernel = plgpu.kernel(
        jaxrnn_loop,
        out_type=outputs,
        scratch_types={"scratch": [multiplier.scratch(plan, p) for p in products_of(program)]},
        grid=(len(operands.spans),),
        grid_names=(tiles.GROUP,),
        cluster=(plan.blocks,) if plan.clustered else (),
        cluster_names=(tiles.BLOCK,) if plan.clustered else (),
        num_threads=plan.warpgroups,
        thread_name=tiles.WARPGROUP,
        # Mosaic would put barriers around every store, in case a thread reads it back. None does.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )
    return result_tree.unflatten(kernel(*arrays))


def live_spans(live: Array | None, time: int, batch: int) -> Array:
    """For each group of rows, its first live step and one past its last. Without any, 0 and 0."""
    if live is None:
        return jnp.tile(jnp.array([0, time], jnp.int32), (batch // ROWS, 1))
    steps, busy = jnp.arange(time, dtype=jnp.int32), live.T.reshape(-1, ROWS, time).any(1)
    stop = jnp.where(busy, steps + 1, 0).max(1)
    return jnp.stack([jnp.where(busy, steps, stop[:, None]).min(1), stop], axis=1)


class _Padding:
    """Zeros up to whole tiles, after the rows and after each block of `hidden` columns."""

    def __init__(self, plan: Geometry, batch: int) -> None:
        self._plan, self._given = plan, batch
        self.batch = batch + -batch % ROWS

    def add(self, array: Array) -> Array:
        return self.rows(self.units(array), array.ndim - 2)

    def remove(self, array: Array) -> Array:
        blocks = array.reshape(*array.shape[:-1], -1, self._plan.width)
        return lax.collapse(blocks[..., : self._given, :, : self._plan.hidden], -2)

    def rows(self, array: Array, axis: int) -> Array:
        return _pad(array, axis, self.batch)

    def units(self, array: Array) -> Array:
        blocks = array.reshape(*array.shape[:-1], -1, self._plan.hidden)
        return lax.collapse(_pad(blocks, blocks.ndim - 1, self._plan.width), -2)

    def matrix(self, matrix: Array) -> Array:
        """Returns `[results, width, operands, width]`."""
        padded, width = self.units(self.units(matrix.T).T), self._plan.width
        return padded.reshape(len(padded) // width, width, -1, width)


def _pad(array: Array, axis: int, size: int) -> Array:
    return jnp.pad(array, [(0, size - n if i == axis else 0) for i, n in enumerate(array.shape)])
