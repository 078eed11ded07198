"""Runs one cell over sequences, by making one step function of all that a call asks for.

Noise, resets and the carries to return are only further inputs and outputs of that function.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn import engines, resets
from jaxrnn.cells import Carry, Cell, FunctionCell, Noise, noise, step
from jaxrnn.engines import Settings, sharding
from jaxrnn.graphs.tracing import trace
from jaxrnn.graphs.vocabulary import Unsupported
from jaxrnn.plain import plain, restored
from jaxrnn.resets import Flags, Restart

_CLOSURE = "the step closes over an array on Explicit mesh axes, so pass that in `params`"


class Call(NamedTuple):
    """What is static in a call of `scan`.

    Attributes:
        masked: Whether any step may not be live.
        holes: Whether there is a `mask`.
        sharded: The Explicit mesh axes of each batch axis.
    """

    settings: Settings
    drop_states: bool
    return_carries: bool = False
    masked: bool = False
    holes: bool = False
    sharded: tuple[Any, ...] = ()


class Ran(NamedTuple):
    """The results of `scan`. `carries` is `None` unless it was asked for."""

    carry: Carry
    outputs: Any
    carries: Carry


def start_of(cell: Cell | FunctionCell, inputs: Any) -> Carry:
    """One row's default carry. A `Cell`'s is at least float32, as its math and its sums are."""
    if isinstance(cell, FunctionCell):
        return jax.tree.map(lambda part: lax.convert_element_type(part, part.dtype), cell.start())
    dtype = jnp.float64 if getattr(inputs, "dtype", None) == jnp.float64 else jnp.float32
    return jax.tree.map(lambda width: jnp.zeros(width, dtype), cell.carry_features)


def run_cell(
    cell: Cell | FunctionCell,
    carry: Carry | None,
    reset_to: Carry | None,
    inputs: Any,
    flags: Flags,
    key: Array | None,
    call: Call,
) -> Ran:
    """Runs a cell, with noise if there is a key."""
    start, masks = start_of(cell, inputs), Noise()
    time_axis = call.settings.time_axis(flags.live.ndim - 1)
    if isinstance(cell, Cell):
        dtype = jax.tree.leaves(start)[0].dtype
        if key is not None and noise.noise_options(cell):
            masks = noise.draw_noise(cell, key, flags.live.shape, time_axis)
        cell, carry = jax.tree.map(lambda array: array.astype(dtype), (cell, carry))

    # `shard_map` cannot close over arrays on Explicit axes, so then JAX is left to split the rows.
    if whole := isinstance(cell, FunctionCell) and _closes_over_mesh(cell, start, carry, inputs):
        if call.settings.implementation == "kernel":
            raise Unsupported(_CLOSURE).for_caller()
        call = call._replace(settings=call.settings._replace(implementation="autodiff"))
        batch = flags.live.shape[:time_axis] + flags.live.shape[time_axis + 1 :]
        carry = _for_rows(start, batch) if carry is None else carry

    # A reset goes to a weight. If each row has its own, that rides along with the carry instead.
    targets = plain(_typed_like(start if reset_to is None else reset_to, carry, start))
    shared, own = _partition(targets, plain(start)) if flags.reset is not None else (None, None)
    weights, rows = (cell, None if carry is not None else plain(start), shared), (plain(carry), own)
    run = functools.partial(_run_rows, call)
    sequences = plain(inputs), masks, flags
    final, (outputs, carries) = sharding.per_shard(
        run, list(call.sharded), time_axis, weights, rows, sequences, whole=whole
    )
    return restored(Ran(final, outputs, carries))


def _run_rows(call: Call, weights: Any, rows: Any, sequences: Any) -> tuple[Carry, Any]:
    (cell, start, shared), (carry, own), (inputs, masks, flags) = weights, rows, sequences
    settings, live = call.settings, flags.live
    axis = settings.time_axis(live.ndim - 1)
    if alike := carry is None:
        batch = live.shape[:axis] + live.shape[axis + 1 :]
        carry = _for_rows(start, batch)
    dropping = call.drop_states and call.masked
    before, at_end = resets.restarts(
        flags, axis, reverse=settings.reverse, holes=call.holes, drop_states=dropping
    )

    def advance(weights: Any, rows: Any, frame: tuple[Any, Noise, Restart]) -> tuple[Any, Any]:
        (cell, shared), (carry, own), (x, masks, restart) = weights, rows, frame
        carry, x = restored((restart.apply(carry, _merge(shared, own)), x))
        if isinstance(cell, FunctionCell):
            carry, output = plain(cell.advance(carry, x))
        else:
            by_hand = settings.implementation != "autodiff"
            carry, output = step.advance(cell, masks, carry, x, by_hand=by_hand)
        results = (carry, own), (output, carry if call.return_carries else None)
        return sharding.vary_like(live, results)

    operands = (cell, shared), (carry, own), (inputs, masks, before)
    name = type(cell).__name__
    (carry, _), outputs = engines.run(
        settings,
        name,
        advance,
        *operands,
        live,
        call.masked,
        alike=alike and not jax.tree.leaves(own),
    )
    return at_end.apply(carry, _merge(shared, own)), outputs


def _for_rows(start: Carry, batch: tuple[int, ...]) -> Carry:
    return jax.tree.map(lambda part: lax.broadcast(part, batch), start)


def _closes_over_mesh(cell: FunctionCell, start: Carry, carry: Carry | None, inputs: Any) -> bool:
    if not sharding.explicit_mesh((cell, carry, inputs)):
        return False
    frame = jax.tree.map(lambda row, given: row.update(dtype=given.dtype), cell.frame, inputs)
    traced = trace(FunctionCell.advance, cell, _typed_like(start, carry, start), frame)
    return sharding.explicit_mesh(traced.closure) is not None


def _typed_like(targets: Carry, carry: Carry | None, start: Carry) -> Carry:
    def cast(target: Array, part: Array) -> Array:
        return target if target.dtype == part.dtype else target.astype(part.dtype)

    return jax.tree.map(cast, targets, start if carry is None else carry)


def _partition(targets: Carry, start: Carry) -> tuple[Carry, Carry]:
    """The arrays for one row and those for each, both with `None` in the others' places."""
    shared = jax.tree.map(lambda part, row: part if part.ndim == row.ndim else None, targets, start)
    own = jax.tree.map(lambda part, row: None if part.ndim == row.ndim else part, targets, start)
    return shared, own


def _merge(shared: Carry, own: Carry) -> Carry:
    return jax.tree.map(
        lambda a, b: b if a is None else a, shared, own, is_leaf=lambda a: a is None
    )
