"""One of a step's products, on the tensor cores.

A warpgroup makes its own units of each result, from all units of each operand. So it first writes
its units of the operands to shared memory, in the block of every part, and waits for the others.
Twins then hand each other their halves of the results in the same way.

Each exchange takes one barrier per step, because steps alternate between two buffers. A warpgroup
that writes for step `i + 2` has passed the barrier of step `i + 1`, at which the reader arrived
after it was done with step `i`. Every block waits for all that it is sent, so none is written to
after it has ended.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.engines.gpu.plan import ROWS, UNITS, Geometry
from jaxrnn.engines.gpu.tiles import BLOCK, Tile, for_math, for_memory, load
from jaxrnn.graphs.nodes import Node


class Scratch(NamedTuple):
    """A block's shared memory for one product, and the barriers that say when it is filled."""

    weights: Any
    has_weights: Any
    operands: Any
    has_operands: Any
    from_twin: Any = None
    has_from_twin: Any = None


def scratch(plan: Geometry, product: Node) -> Scratch:
    results, operands = plan.share(product)
    height, depth = results * UNITS, operands * plan.width
    for_twins = _shared((2, ROWS, height), jnp.float32), plgpu.Barrier(num_barriers=2)
    return Scratch(
        _shared((plan.warpgroups, height, depth), plan.dtype),
        plgpu.Barrier(num_barriers=plan.warpgroups),
        _shared((2, ROWS, depth), plan.dtype),
        plgpu.Barrier(num_arrivals=plan.parts, num_barriers=2),
        *(for_twins if plan.twins else ()),
    )


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    line = 128 // jnp.dtype(dtype).itemsize  # The tensor cores read 8 lines of 128 bytes.
    transforms = plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(128)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def pack(plan: Geometry, product: Node, matrix: Array) -> Array:
    """From `[results, width, operands, width]` to the matrix of each member of a group.

    Its columns are in the order in which the parts write their operands: by part, then by operand.
    """
    results, operands = plan.share(product)
    if plan.twins:  # Each takes half of the results or of the operands. Zeros make those even.
        axis = 0 if plan.blocks_of(product)[0] > 1 else 2
        even = jnp.pad(matrix, [(0, n % 2 * (i == axis)) for i, n in enumerate(matrix.shape)])
        matrix = jnp.stack(jnp.split(even, 2, axis))
    matrix = matrix.reshape(-1, results, plan.parts, UNITS, operands, plan.parts, UNITS)
    matrix = matrix.transpose(0, 2, 1, 3, 5, 4, 6)
    matrix = matrix.reshape(-1, results * UNITS, operands * plan.width)
    if plan.dtype == jnp.float32:  # Round to TF32. The tensor cores would cut toward zero.
        return lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=10)
    return matrix.astype(plan.dtype)


class Multiplier:
    """Loads this warpgroup's weights, and keeps them for all steps."""

    def __init__(
        self,
        plan: Geometry,
        tile: Tile,
        product: Node,
        matrix: Any,
        bias: Any,
        scratch: Scratch,
    ) -> None:
        self._plan, self._tile, self._scratch = plan, tile, scratch
        self._results = range(plan.blocks_of(product)[0])
        loaded = scratch.has_weights.at[tile.warpgroup]
        plgpu.copy_gmem_to_smem(matrix.at[tile.member], scratch.weights.at[tile.warpgroup], loaded)
        self._biases = [] if bias is None else [tile.load_units(bias, i) for i in self._results]
        plgpu.barrier_wait(loaded)

    def multiply(
        self, turn: Array, operands: list[Array], meanwhile: Callable[[], Any]
    ) -> tuple[list[Array], Any]:
        """The results for the loop's `turn`. `meanwhile` runs while the tensor cores work."""
        if self._plan.twins and len(self._results) == 1:
            operands = self._own_half(operands)
        gathered = self._gather(turn, operands)
        # `turn >> 30` is 0, but the compiler cannot tell. Otherwise it computes the address of
        # every slice of the weights before the loop, and those fill half the registers.
        weights = self._scratch.weights.at[self._tile.warpgroup + (turn >> 30)]

        def run(sums: Any) -> tuple[Array, Any]:
            plgpu.wgmma(sums, weights, gathered.transpose((1, 0)))
            other = meanwhile()
            return sums[...], other

        shape = weights.shape[0], ROWS
        sums, other = pl.run_scoped(run, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))
        if self._plan.twins:
            halves = self._both_halves(turn, sums)
            sums = jnp.concatenate(halves) if len(self._results) > 1 else jnp.add(*halves)
        results = [sums[i * UNITS : (i + 1) * UNITS] for i in self._results]
        return list(map(jnp.add, results, self._biases)) or results, other

    def _gather(self, turn: Array, operands: list[Array]) -> Any:
        plan, tile, slot = self._plan, self._tile, turn & 1
        buffer, filled = self._scratch.operands.at[slot], self._scratch.has_operands.at[slot]
        own = jnp.concatenate([tile.without_padding(operand) for operand in operands])
        own = for_memory(own.astype(plan.dtype))
        place = buffer.at[:, pl.ds(tile.part * len(own), len(own))].transpose((1, 0))
        for distance in range(1, plan.parts if plan.clustered else 0):
            other = tile.member - tile.part + lax.rem(tile.part + distance, jnp.int32(plan.parts))
            # This also arrives at the other's barrier.
            plgpu.async_store_smem(own, place, filled, cluster_idx=other, cluster_dim=BLOCK)
        place[...] = own
        plgpu.commit_smem()  # Lets the tensor cores see what threads have stored.
        plgpu.barrier_arrive(filled)
        plgpu.barrier_wait(filled)
        if plan.clustered:
            plgpu.commit_smem()  # The same for what other blocks have stored.
        return buffer

    def _own_half(self, operands: list[Array]) -> list[Array]:
        half = pl.cdiv(len(operands), 2)
        pairs = zip(operands[:half], [*operands[half:], self._tile.zeros()], strict=False)
        return [self._tile.pick(first, second) for first, second in pairs]

    def _both_halves(self, turn: Array, own: Array) -> tuple[Array, Array]:
        """Swaps sums with the twin. Both return the leader's first, and so stay equal."""
        plan, tile, slot = self._plan, self._tile, turn & 1
        place = self._scratch.from_twin.at[slot].transpose((1, 0))
        filled = self._scratch.has_from_twin.at[slot]
        twin = lax.rem(tile.member + plan.parts, jnp.int32(plan.blocks))
        plgpu.async_store_smem(for_memory(own), place, filled, cluster_idx=twin, cluster_dim=BLOCK)
        plgpu.barrier_wait(filled)
        other = for_math(load(place))
        return tile.pick(own, other), tile.pick(other, own)
