"""Where a warpgroup's tile lies in the arrays, and its loads and stores.

In registers a tile is `[units, rows]`, the transpose of its place in memory. That makes the weights
the left operand of a product, and only the right one can be as narrow as a few rows.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.engines.gpu.plan import ROWS, SHAPE, UNITS, Geometry

# The kernel's axes: over the batch, over a cluster's blocks, and over a block's warpgroups.
GROUP, BLOCK, WARPGROUP = "jaxrnn_group", "jaxrnn_block", "jaxrnn_warpgroup"

# How a tile's values are dealt to threads: for math, and so that a thread's are adjacent in memory.
_FOR_MATH, _FOR_MEMORY = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED


def for_math(tile: Array) -> Array:
    return plgpu.layout_cast(tile, _FOR_MATH)


def for_memory(tile: Array) -> Array:
    return plgpu.layout_cast(for_math(tile), _FOR_MEMORY)


def load(ref: Any, layout: Any = _FOR_MEMORY) -> Array:
    """Nothing waits for the values until `for_math`."""
    return plgpu.load(ref, layout=layout, optimized=False)


class Tile:
    """This warpgroup's units and rows.

    Attributes:
        member: Its place among the warpgroups of its group: the parts in order, then their twins.
    """

    def __init__(self, plan: Geometry) -> None:
        self._plan = plan
        self.group = lax.axis_index(GROUP)
        self.warpgroup = lax.axis_index(WARPGROUP) if plan.warpgroups > 1 else 0
        self.member = lax.axis_index(BLOCK) if plan.clustered else self.warpgroup
        self.part = lax.rem(self.member, jnp.int32(plan.parts)) if plan.twins else self.member
        self._leads = self.member < plan.parts if plan.twins else True
        self._rows = pl.ds(self.group * ROWS, ROWS)

    def zeros(self) -> Array:
        return for_math(jnp.zeros(SHAPE, jnp.float32))

    def pick(self, first: Array, second: Array) -> Array:
        """`first` for the first of twins, and `second` for the other."""
        return jnp.where(jnp.broadcast_to(self._leads, first.shape), first, second)

    def load(self, ref: Any, *index: Any, column: int = 0) -> Array:
        """From `[*index, batch, columns*width]`."""
        return load(self._window(ref, index, column))

    def store(self, tiles: list[Array], places: list[tuple[Any, int]], *index: Any) -> None:
        """The inverse of `load`, to a ref and a column for each tile. Of twins, one stores.

        All are float32. Mosaic refuses the stores that 16 bits would scatter.
        """

        @pl.when(self._leads)
        def _() -> None:
            for tile, (ref, column) in zip(tiles, places, strict=True):
                self._window(ref, index, column)[...] = for_memory(tile)

    def load_units(self, ref: Any, column: int = 0) -> Array:
        """From `[columns*width]`, the same for every row."""
        units = load(ref.at[self._units(column)], _FOR_MATH.reduce(1))
        return for_math(lax.broadcast_in_dim(units, SHAPE, [0]))

    def load_rows(self, ref: Any, t: Array) -> Array:
        """From `[time, batch]`, the same for every unit."""
        rows = load(ref.at[t, self._rows], _FOR_MATH.reduce(0))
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
