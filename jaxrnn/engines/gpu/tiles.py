"""Where a warpgroup's tile lies in the arrays, and its loads and stores.

In registers a tile is `[units, rows]`, the transpose of its place in memory. That makes the weights
the left operand of a product, and only the right one can be as narrow as a few rows.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.engines.gpu.plan import ROWS, SHAPE, UNITS, Plan

# The kernel's axes: over the batch, over a cluster's blocks, and over a block's warpgroups.
GROUP, BLOCK, WARPGROUP = "jaxrnn_group", "jaxrnn_block", "jaxrnn_warpgroup"

# How a tile's values are dealt to threads: for math, and so that a thread's are adjacent in memory.
_FOR_MATH, _FOR_MEMORY = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED


def for_math(tile: Array) -> Array:
    return plgpu.layout_cast(tile, _FOR_MATH)


def for_memory(tile: Array) -> Array:
    return plgpu.layout_cast(for_math(tile), _FOR_MEMORY)


def _load(ref: Any, layout: Any) -> Array:
    # The types are checked against JAX 0.10, where this function took an index too.
    return plgpu.load(ref, layout=layout, optimized=False)  # pyright: ignore[reportCallIssue]


class Tile:
    """This warpgroup's units and rows."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.group = lax.axis_index(GROUP)
        self.warpgroup = lax.axis_index(WARPGROUP) if plan.warpgroups > 1 else 0
        self.part = lax.axis_index(BLOCK) if plan.clustered else self.warpgroup
        self._rows = pl.ds(self.group * ROWS, ROWS)

    def zeros(self) -> Array:
        return for_math(jnp.zeros(SHAPE, jnp.float32))

    def load(self, ref: Any, *index: Any, column: int = 0) -> Array:
        """From `[*index, batch, columns*width]`. Nothing waits for it until `for_math`."""
        return _load(self._window(ref, index, column), _FOR_MEMORY)

    def store(self, tile: Array, ref: Any, *index: Any, column: int = 0) -> None:
        """The inverse of `load`, in float32. Mosaic refuses stores that 16 bits would scatter."""
        self._window(ref, index, column)[...] = for_memory(tile)

    def load_units(self, ref: Any, column: int = 0) -> Array:
        """From `[columns*width]`, the same for every row."""
        units = _load(ref.at[self._units(column)], _FOR_MATH.reduce(1))
        return for_math(lax.broadcast_in_dim(units, SHAPE, [0]))

    def load_rows(self, ref: Any, t: Array) -> Array:
        """From `[time, batch]`, the same for every unit."""
        rows = _load(ref.at[t, self._rows], _FOR_MATH.reduce(0))
        return for_math(lax.broadcast_in_dim(rows, SHAPE, [1]))

    def without_padding(self, tile: Array) -> Array:
        """Zeroes the units past the hidden size. Their math may give NaN, and so may 0 × NaN."""
        if self._plan.hidden == self._plan.width:
            return tile
        units = for_math(lax.broadcasted_iota(jnp.int32, SHAPE, 0))
        return jnp.where(units < self._plan.hidden - self.part * UNITS, tile, 0)

    def _units(self, column: int) -> Any:
        return pl.ds(column * self._plan.width + self.part * UNITS, UNITS)

    def _window(self, ref: Any, index: tuple[Any, ...], column: int) -> Any:
        return ref.at[*index, self._rows, self._units(column)].transpose((1, 0))
