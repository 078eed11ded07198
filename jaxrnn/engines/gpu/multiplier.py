"""One of a step's products, on the tensor cores.

A warpgroup makes its own units of each result, from all units of each operand. So it first writes
its units of the operands to shared memory, in every block of the cluster, and waits for the others.

That takes one barrier per step, because steps alternate between two buffers. A warpgroup that
writes for step `i + 2` has passed the barrier of step `i + 1`, at which every other one arrived
after its product of step `i` was done.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.engines.gpu.plan import ROWS, UNITS, Plan
from jaxrnn.engines.gpu.tiles import BLOCK, Tile, for_memory
from jaxrnn.engines.symbolic.nodes import Multiplication


class Scratch(NamedTuple):
    """A block's shared memory for one product, and the barriers that say when it is filled."""

    weights: Any
    has_weights: Any
    operands: Any
    has_operands: Any


def scratch(plan: Plan, product: Multiplication) -> Scratch:
    depth, height = len(product.operands) * plan.width, len(product.results) * UNITS
    line = 128 // jnp.dtype(plan.dtype).itemsize  # The tensor cores read 8 lines of 128 bytes.
    transforms = plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(128)
    return Scratch(
        plgpu.SMEM((plan.warpgroups, height, depth), plan.dtype, transforms=transforms),
        plgpu.Barrier(num_barriers=plan.warpgroups),
        plgpu.SMEM((2, ROWS, depth), plan.dtype, transforms=transforms),
        plgpu.Barrier(num_arrivals=plan.parts, num_barriers=2),
    )


def pack(matrix: Array, plan: Plan) -> Array:
    """From `[results, width, operands, width]` to the matrix of each part.

    Its columns are in the order in which the parts write their operands: by part, then by operand.
    """
    results, _, operands, _ = matrix.shape
    matrix = matrix.reshape(results, plan.parts, UNITS, operands, plan.parts, UNITS)
    matrix = matrix.transpose(1, 0, 2, 4, 3, 5).reshape(plan.parts, results * UNITS, -1)
    if plan.dtype == jnp.float32:  # Round to TF32. The tensor cores would cut toward zero.
        return lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=10)
    return matrix.astype(plan.dtype)


class Multiplier:
    """Loads this warpgroup's weights, and keeps them for all steps."""

    def __init__(self, plan: Plan, tile: Tile, matrix: Any, bias: Any, scratch: Scratch) -> None:
        self._plan, self._tile, self._scratch = plan, tile, scratch
        self._results = range(matrix.shape[1] // UNITS)
        loaded = scratch.has_weights.at[tile.warpgroup]
        plgpu.copy_gmem_to_smem(matrix.at[tile.part], scratch.weights.at[tile.warpgroup], loaded)
        self._biases = [] if bias is None else [tile.load_units(bias, i) for i in self._results]
        plgpu.barrier_wait(loaded)

    def multiply(
        self, turn: Array, operands: list[Array], meanwhile: Callable[[], Any]
    ) -> tuple[list[Array], Any]:
        """The results for the loop's `turn`. `meanwhile` runs while the tensor cores work."""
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
        results = [sums[i * UNITS : (i + 1) * UNITS] for i in self._results]
        return list(map(jnp.add, results, self._biases)) or results, other

    def _gather(self, turn: Array, operands: list[Array]) -> Any:
        plan, tile, slot = self._plan, self._tile, turn & 1
        buffer, filled = self._scratch.operands.at[slot], self._scratch.has_operands.at[slot]
        own = jnp.concatenate([tile.without_padding(operand) for operand in operands])
        own = for_memory(own.astype(plan.dtype))
        place = buffer.at[:, pl.ds(tile.part * len(own), len(own))].transpose((1, 0))
        for distance in range(1, plan.blocks):  # Each of these arrives at the other's barrier.
            other = lax.rem(tile.part + distance, jnp.int32(plan.blocks))
            plgpu.async_store_smem(own, place, filled, cluster_idx=other, cluster_dim=BLOCK)
        place[...] = own
        plgpu.commit_smem()  # Lets the tensor cores see what threads have stored.
        plgpu.barrier_arrive(filled)
        plgpu.barrier_wait(filled)
        if plan.clustered:
            plgpu.commit_smem()  # The same for what other blocks have stored.
        return buffer
