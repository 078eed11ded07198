"""Sums by index that keep their precision, however many terms meet in one place.

A scatter keeps one running sum for each place. In float32 that is 1e-5 off after a thousand equal
terms, and 1% off after a million. So no running sum here is longer than about `_RUN` terms. XLA's
sum along an axis is a tree, and needs no such care.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.engines import sharding
from jaxrnn.ragged.frames import accumulate, locate, where_rows

_RUN = 128  # So many roundings lose at most 128 · 2⁻²⁴ < 1e-5 of the terms' total size.

Places = tuple[Array, ...]
"""A vector of indices for each leading axis of an array. A first index past the end is no place."""


def sum_sequences(values: Array, offsets: Array) -> Array:
    """The sum of each sequence, given settled offsets."""
    sequence, _, used = locate(offsets, len(values))
    return _sum_sorted(values, sequence, used, len(offsets) - 1)


def add_at(totals: Array, places: Places, terms: Array) -> Array:
    """`totals.at[places].add(terms)`, with floats in at least 32 bits."""
    if not jnp.issubdtype(totals.dtype, jnp.inexact):
        return totals.at[places].add(terms, mode="drop")
    merged = _merge_if_crowded(totals.shape[: len(places)], places, len(terms), _widen(terms))
    return _widen(totals).at[places].add(merged, mode="drop").astype(totals.dtype)


def read_at(values: Array, places: Places, most: int) -> Array:
    """`values[places]`, with zeros for no place. No place is read more than `most` times.

    The gradient is a sum over the reads of each place, as precise as `add_at`.
    """
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return _read(values, places)
    return _read_at(*sharding.vary_together((values, places)), most)


def _read(values: Array, places: Places) -> Array:
    if not values.size:
        return jnp.zeros((len(places[0]), *values.shape[len(places) :]), values.dtype)
    return values.at[places].get(mode="fill", fill_value=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _read_at(values: Array, places: Places, most: int) -> Array:
    return _read(values, places)


@_read_at.defjvp
def _read_at_jvp(most: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (values, places), picked = primals, _read_at(*primals, most)
    d_picked = _read(_widen(tangents[0]), places)
    merge = functools.partial(_merge_if_crowded, values.shape[: len(places)], places, most)
    # The transposed merge changes no value here. Reverse mode turns it back into the merge.
    (d_picked,) = jax.linear_transpose(merge, d_picked)(d_picked)
    return picked, d_picked.astype(values.dtype)


def _widen(array: Array) -> Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _sum_sorted(terms: Array, ids: Array, used: Array, count: int) -> Array:
    """As `_sum_in_turn`, for ids that never fall.

    A block of terms that all have one id is summed apart, and is one term of the next round. So in
    each round, an id keeps only the terms in the two blocks at its ends.
    """
    if len(ids) <= _RUN or not jnp.issubdtype(terms.dtype, jnp.inexact):
        return _sum_in_turn(terms, ids, used, count)
    width = _RUN // 2
    blocks = len(ids) // width
    grid = ids[: blocks * width].reshape(blocks, width)
    first, apart = grid[:, :1], count + jnp.arange(blocks, dtype=jnp.int32)[:, None]
    targets = jnp.append(jnp.where(first == grid[:, -1:], apart, grid), ids[grid.size :])
    sums, of_blocks = jnp.split(_sum_in_turn(terms, targets, used, count + blocks), [count])
    return sums + _sum_sorted(of_blocks, first[:, 0], first[:, 0] < count, count)


def _sum_in_turn(terms: Array, ids: Array, used: Array, count: int) -> Array:
    """For each of `count` ids, one running sum of its terms that are used."""
    zeros, layout = jnp.zeros((count, *terms.shape[1:]), terms.dtype), jax.typeof(terms).sharding
    return zeros.at[jnp.where(used, ids, count)].add(
        terms, mode="drop", out_sharding=layout if any(layout.spec) else None
    )


def _merge_if_crowded(shape: tuple[int, ...], places: Places, most: int, terms: Array) -> Array:
    """Terms with the same sum for each place, of which no place has over `_RUN` that are not 0."""
    if most <= _RUN or 0 in shape:
        return terms
    places = lax.optimization_barrier(places)  # XLA takes seconds to fold constant ones.
    merge = functools.partial(_merge_by_place, shape, places)
    return lax.cond(_any(_is_crowded(shape, places)), merge, lambda terms: terms, terms)


def _is_crowded(shape: tuple[int, ...], places: Places) -> Array:
    """True if a place has more than `_RUN` terms, and seldom otherwise.

    Places share a small table of counts, because one for each could take longer than the sum.
    """
    size = 1 << (len(places[0]) // 16).bit_length()
    keys = functools.reduce(lambda a, b: _scramble(a) + b, (p.astype(jnp.uint32) for p in places))
    slots = (_scramble(keys) % size).astype(jnp.int32)
    return _sum_in_turn(jnp.ones_like(slots), slots, places[0] < shape[0], size).max() > _RUN


@jax.custom_batching.custom_vmap
def _any(flag: Array) -> Array:
    """One flag for a whole `vmap`. With one for each member, `lax.cond` would run both branches."""
    return flag


_any.def_vmap(lambda size, batched, flags: (_any(flags.any()), False))


def _merge_by_place(shape: tuple[int, ...], places: Places, terms: Array) -> Array:
    """Puts the sum of each place's terms in the last of them, and zeros in the others.

    A place's terms are dealt at random among lanes of about `_RUN / 2`, and its lanes lie side by
    side like a sequence. Sorting the terms would do too, but takes many times as long.
    """
    order, table = jnp.arange(len(terms), dtype=jnp.int32), jnp.zeros(shape, jnp.int32)
    lanes = -(-table.at[places].add(1, mode="drop") // (_RUN // 2))
    offsets = accumulate(lanes.ravel())
    first, choices = _read(offsets[:-1].reshape(shape), places), _read(lanes, places)
    drawn = _scramble(order.astype(jnp.uint32)) % jnp.maximum(choices, 1).astype(jnp.uint32)
    size = min(table.size, len(terms)) + len(terms) // (_RUN // 2)  # At least `lanes.sum()`.
    by_lane = _sum_in_turn(terms, first + drawn.astype(jnp.int32), choices > 0, size)
    by_place = sum_sequences(by_lane, offsets).reshape(*shape, *terms.shape[1:])
    last = _read(table.at[places].max(order, mode="drop"), places)
    return where_rows(order == last, _read(by_place, places), 0)


def _scramble(bits: Array) -> Array:
    """A hash, so that no period in the indices can send them all to one slot or one lane."""
    for _ in range(2):
        bits *= jnp.uint32(0x9E3779B1)  # A prime near 2³² over the golden ratio.
        bits ^= bits >> 16
    return bits
