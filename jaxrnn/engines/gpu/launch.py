"""Pads and packs a program's operands, calls the kernel, and takes the padding off its results."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.engines.common import Flags, Unsupported
from jaxrnn.engines.gpu import multiplier, tiles
from jaxrnn.engines.gpu.loop import Loop, Operands, Results
from jaxrnn.engines.gpu.plan import ROWS, Plan
from jaxrnn.engines.gpu.program import Program
from jaxrnn.engines.products import where


def launch(
    program: Program,
    plan: Plan,
    flags: Flags,
    carry: list[Array],
    reads: list[Array],
    shared: list[Array],
    parameters: list[tuple[Array, Array | None]],
    *,
    down: bool,
) -> Results:
    """Runs the steps up or down the time axis.

    Args:
        flags: `[time, batch]`.
        carry: `[batch, hidden]`.
        reads: `[time, batch, columns*hidden]`.
        shared: `[hidden]`.
        parameters: For each product, its matrix `[results*hidden, operands*hidden]` and its bias.
    """
    time, batch, _ = reads[0].shape
    padding = _Padding(plan, batch)
    live, reset = (None if flag is None else padding.rows(flag, 1) for flag in flags[:2])
    spans = live_spans(live, time, padding.batch)
    keep_first, keep_last = _outside(spans, flags.reset)[:: -1 if down else 1]

    operands = Operands(
        spans,
        None if live is None else live.astype(jnp.int32),
        None if reset is None else reset.astype(jnp.int32),
        [padding.add(part) for part in where(keep_first, carry)],
        [padding.add(array) for array in reads],
        [padding.units(vector) for vector in shared],
        [
            multiplier.pack(plan, product, padding.matrix(matrix))
            for product, (matrix, _) in zip(program.products, parameters, strict=True)
        ],
        [None if bias is None else padding.units(bias) for _, bias in parameters],
    )
    per_row = jax.ShapeDtypeStruct((padding.batch, plan.width), jnp.float32)
    types = Results(
        [per_row] * len(carry),
        [
            jax.ShapeDtypeStruct((time, padding.batch, len(columns) * plan.width), jnp.float32)
            for columns in program.writes
        ],
        [per_row] * len(program.totals),
    )
    results = _call(program, plan, operands, types, time=time, down=down)
    results = jax.tree.map(padding.remove, results)
    return results._replace(carry=where(keep_last, results.carry))


def _call(program: Program, plan: Plan, operands: Operands, types: Results, **way: Any) -> Results:
    arrays, operand_tree = jax.tree.flatten(operands)
    outputs, result_tree = jax.tree.flatten(types)
    if any(array.size >= 2**31 for array in arrays + outputs):
        raise Unsupported("the GPU kernel takes arrays of under 2**31 values")

    def jaxrnn_loop(*refs: Any, scratch: Any) -> None:
        given, wanted = refs[: len(arrays)], refs[len(arrays) :]
        operands, results = operand_tree.unflatten(given), result_tree.unflatten(wanted)
        Loop(program, plan, operands, results, scratch, **way).run()

    kernel = plgpu.kernel(
        jaxrnn_loop,
        out_type=outputs,
        scratch_types={"scratch": [multiplier.scratch(plan, p) for p in program.products]},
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


def _outside(spans: Array, reset: Array | None) -> tuple[Array | None, Array | None]:
    """Which rows have no reset below their span, and which none above. The kernel skips those."""
    if reset is None:
        return None, None
    time, batch = reset.shape
    start, stop = jnp.repeat(spans, ROWS, axis=0)[:batch].T[:, None]
    steps = jnp.arange(time, dtype=jnp.int32)[:, None]
    return ~(reset & (steps < start)).any(0), ~(reset & (steps >= stop)).any(0)


class _Padding:
    """Zeros up to whole tiles, after the rows and after each block of `hidden` columns."""

    def __init__(self, plan: Plan, batch: int) -> None:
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
