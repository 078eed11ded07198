"""Dropout and zoneout. Masks are drawn outside the engines, so one key gives one result on all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn.cells.base import Cell
from jaxrnn.cells.protocol import Carry


class Noise(NamedTuple):
    """A cell's masks, shaped like its sequences. Where one is `None`, nothing is random.

    Attributes:
        recurrent: True for the values that reach `w_h`.
        zoned: For each array of the carry, true for the values that stay as they were.
    """

    recurrent: Array | None = None
    zoned: tuple[Array | None, ...] | None = None


class Mask(NamedTuple):
    """What to draw for each row. A mask of one step serves for all of them."""

    probability: float
    steps: int
    width: int


def zoneout_rates(cell: Cell) -> tuple[float, ...]:
    """The rate for each array of the carry."""
    arrays = len(jax.tree.leaves(cell.carry_features))
    return cell.zoneout if isinstance(cell.zoneout, tuple) else (cell.zoneout,) * arrays


def noise_options(cell: Cell) -> list[str]:
    """The options that make this cell random."""
    rates = {"recurrent_dropout": cell.recurrent_dropout, "zoneout": any(zoneout_rates(cell))}
    return [name for name, rate in rates.items() if rate]


def draw_noise(cell: Cell, key: Array, frames: tuple[int, ...], time_axis: int) -> Noise:
    """The masks for inputs whose shape is `frames` and then the features."""
    steps, rate = frames[time_axis], cell.recurrent_dropout
    widths = jax.tree.leaves(cell.carry_features)
    wanted = [Mask(1 - rate, 1, math.prod(cell.w_h.shape[:-1])) if rate else None]
    wanted += [
        Mask(p, steps, width) if p else None
        for p, width in zip(zoneout_rates(cell), widths, strict=True)
    ]
    recurrent, *zoned = draw_masks(key, wanted, frames, time_axis)
    return Noise(recurrent, tuple(zoned))


def draw_masks(
    key: Array, wanted: Sequence[Mask | None], frames: tuple[int, ...], time_axis: int
) -> list[Any]:
    """Booleans `[*frames, width]` that depend neither on the layout nor on whether x64 is on.

    They come from one draw, because on a CPU each draw takes a quarter of a second to compile.
    """
    batch = (*frames[:time_axis], *frames[time_axis + 1 :])
    sizes = [mask.steps * mask.width if mask else 0 for mask in wanted]
    bits = jax.random.bits(key, (*batch, sum(sizes)), jnp.uint32)

    def draw(mask: Mask, bits: Array) -> Array:
        drawn = (bits >> 1) < np.uint32(round(mask.probability * 2**31))
        drawn = jnp.moveaxis(drawn.reshape(*batch, mask.steps, mask.width), -2, time_axis)
        return jnp.broadcast_to(drawn, (*frames, mask.width))

    pairs = zip(wanted, lax.split(bits, sizes, axis=len(batch)), strict=True)
    return [mask and draw(mask, part) for mask, part in pairs]


def drop(values: Array, keep: Array, rate: float) -> Array:
    """Dropout. It is its own transpose, so it pulls a cotangent back too."""
    return jnp.where(keep, values * (1 / (1 - rate)), 0)


def zoneout(cell: Cell, noise: Noise, old: Carry, new: Carry) -> Carry:
    def zone(mask: Array | None, rate: float, old: Array, new: Array) -> Array:
        if mask is not None:
            return jnp.where(mask, old, new)
        return rate * old + (1 - rate) * new if rate else new

    return jax.tree.map(zone, *_like_carry(cell, noise), old, new, is_leaf=_is_none)


def _like_carry(cell: Cell, noise: Noise) -> tuple[Carry, Carry]:
    structure, rates = jax.tree.structure(cell.carry_features), zoneout_rates(cell)
    return structure.unflatten(noise.zoned or [None] * len(rates)), structure.unflatten(rates)


def _is_none(node: object) -> bool:
    return node is None
