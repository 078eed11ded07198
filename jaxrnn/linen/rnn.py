"""Flax's `RNN`, around any Linen cell."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import errors, linen
from flax.core import lift, partial_eval
from flax.linen.transforms import lift_transform
from jax import Array
from jaxtyping import ArrayLike, Bool, Integer

from jaxrnn.cells import Carry
from jaxrnn.engines import Implementation
from jaxrnn.modules.batched import State
from jaxrnn.modules.independence import NotByRow
from jaxrnn.modules.rnn import RNNCall


class RNN(linen.RNN):
    """Flax's `RNN` with jaxrnn's loop. It has the same variables, so checkpoints load unchanged.

    It takes any Linen cell, and the attributes of `flax.linen.RNN` with their defaults. A cell that
    mixes rows or updates its variables runs in Flax's own loop.

    Attributes:
        checkpoint_every: As for `jaxrnn.scan`.
        implementation: As for `jaxrnn.scan`.

    Examples:
        >>> rnn, inputs = RNN(linen.MGUCell(64)), jax.numpy.ones((3, 20, 12))
        >>> rnn.apply(rnn.init(jax.random.key(0), inputs), inputs, seq_lengths=[20, 7, 0]).shape
        (3, 20, 64)
    """

    _: KW_ONLY
    checkpoint_every: int | None = None
    implementation: Implementation = "auto"

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Carry | None = None,
        init_key: Array | None = None,
        seq_lengths: Integer[ArrayLike, "*batch"] | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        mask: Bool[ArrayLike, "*batch time"] | None = None,
        reset: Bool[ArrayLike, "*batch time"] | None = None,
        reset_to: Carry | None = None,
    ) -> Any:
        """As in Flax, with `mask`, `reset` and `reset_to` as for `jaxrnn.scan`.

        By default a reset returns to what the cell's `initialize_carry` gives.
        """
        call = RNNCall.of(
            self,
            inputs,
            seq_lengths,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
            mask=mask,
            reset=reset,
            reset_to=reset_to,
        )

        def initialize() -> Carry:
            key = jax.random.key(0) if init_key is None else init_key
            return self.cell.initialize_carry(key, call.frame.shape)

        carry, reset_to = call.carries(initial_carry, initialize)
        try:
            return lift_transform(_lifted_scan, _advance, call)(self.cell, carry, reset_to)
        except NotByRow as error:
            reason = error
        # Not through Linen's wrapper, which would record this call's result a second time.
        return call.by_flax(
            reason, functools.partial(inspect.unwrap(linen.RNN.__call__), self), carry
        )


def _advance(cell: linen.RNNCellBase, carry: Carry, frame: Array) -> tuple[Carry, Any]:
    return cell(carry, frame)


def _lifted_scan(advance: Callable[..., Any], call: RNNCall) -> Callable[..., Any]:
    """`call.by_scan` as a transform of Linen's scopes, which it treats as Flax's `scan` does.

    That traces the cell twice. The first trace makes the broadcast variables, and the second is the
    loop's body. Both count their uses of the random streams, so our traces repeat the second.
    """
    rnn: RNN = call.module
    collections = rnn.variable_broadcast, rnn.variable_carry, *rnn.variable_axes
    splits = list(rnn.split_rngs.values())

    def run(
        scope_fn: Any, repack_fn: Any, groups: Any, rngs: Any, carry: Any, reset_to: Any
    ) -> Any:
        if jax.tree.leaves(groups[2:]):
            raise NotByRow("`variable_axes` gives it variables for each step")

        def split(key: Array) -> Array:
            return jax.random.split(jax.random.clone(key), call.steps)

        keys = [jax.tree.map(split, g) if s else None for g, s in zip(rngs, splits, strict=True)]
        fixed = [None if s else group for group, s in zip(rngs, splits, strict=True)]

        def stepped(state: State, carry: Carry, frame: Array) -> tuple[Any, Carry, Any]:
            streams = zip(state.variables["rngs"], state.keys, strict=True)
            held = state.variables["variable_broadcast"], state.variables["variable_carry"]
            scopes = scope_fn((*held, *groups[2:]), [a if b is None else b for a, b in streams])
            carry, output = advance(scopes, carry, frame)
            return repack_fn(scopes), carry, output

        variables = {"variable_broadcast": groups[0], "variable_carry": groups[1], "rngs": fixed}
        state, scopes = State(variables, keys=keys), scope_fn(groups, rngs)
        made: Any = [{}] * len(groups[0])
        if jax.tree.leaves(rngs) or any(scope.mutable for scope in scopes):
            types = jax.tree.map(_type, (carry, call.frame))
            first = functools.partial(stepped, state.for_one_step())
            try:
                made = partial_eval.lazy_init(lambda *row: first(*row)[0][0])(*types)
            except errors.LazyInitError:
                raise NotByRow("it updates its variables, in `variable_broadcast`") from None
            pairs = zip(groups[0], made, strict=True)
            variables["variable_broadcast"] = tuple({**old, **new} for old, new in pairs)
        rewind = _bookmark(scopes)

        def step(state: State, carry: Carry, frame: Array) -> tuple[State, Carry, Any]:
            rewind()
            (_, carried, *stacked), carry, output = stepped(state, carry, frame)
            pairs = zip(state.variables["variable_carry"], carried, strict=True)
            written = {"variable_carry": tuple({**old, **new} for old, new in pairs)}
            return State(written | {"variable_axes": stacked}), carry, output

        return call.by_scan(step, state, carry, reset_to)[0], (made,)

    def rewinding(scopes: Any, *args: Any) -> Any:
        rewind = _bookmark(scopes)
        try:
            return lift.pack(run, collections, collections, list(rnn.split_rngs))(scopes, *args)
        except NotByRow:
            rewind()
            raise

    return rewinding


def _bookmark(scopes: Any) -> Callable[[], None]:
    """Returns a function that puts the scopes' counts of random keys back as they are now."""
    counters = [scope.rng_counters for scope in scopes]

    def copy(counts: dict[Any, Any]) -> dict[Any, Any]:
        return {name: copy(n) if isinstance(n, dict) else n for name, n in counts.items()}

    def restore(counts: dict[Any, Any], saved: dict[Any, Any]) -> None:
        for name, count in counts.items():
            if isinstance(count, dict):  # A child's, which may hold on to it.
                restore(count, saved.get(name, {}))
            else:
                counts[name] = saved.get(name, 0)

    tree = dict(enumerate(counters))
    return functools.partial(restore, tree, copy(tree))


def _type(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
