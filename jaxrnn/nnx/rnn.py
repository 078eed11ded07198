"""Flax's `RNN`, around any NNX cell."""

from typing import Any

from flax import nnx
from jaxtyping import ArrayLike, Bool, Integer

from jaxrnn.cells import Carry
from jaxrnn.engines import Implementation
from jaxrnn.modules.batched import State
from jaxrnn.modules.independence import NotByRow
from jaxrnn.modules.rnn import RNNCall, check_options


class RNN(nnx.RNN):
    """Flax's `RNN` with jaxrnn's loop. It has the same state, so checkpoints load unchanged.

    Args:
        cell: Any NNX cell. One that mixes rows or updates its variables runs in Flax's own loop.
        checkpoint_every: As for `jaxrnn.scan`.
        implementation: As for `jaxrnn.scan`.
        **options: Those of `flax.nnx.RNN`, with its defaults.

    Examples:
        >>> import jax.numpy as jnp
        >>> rnn = RNN(nnx.GRUCell(12, 64, rngs=nnx.Rngs(0)))
        >>> rnn(jnp.ones((3, 20, 12)), seq_lengths=[20, 7, 0]).shape
        (3, 20, 64)
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        checkpoint_every: int | None = None,
        implementation: Implementation = "auto",
        **options: Any,
    ) -> None:
        check_options(cell, checkpoint_every, implementation)
        super().__init__(cell, **options)
        self.checkpoint_every, self.implementation = checkpoint_every, implementation

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Carry | None = None,
        seq_lengths: Integer[ArrayLike, "*batch"] | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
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
        stream = self.rngs if rngs is None else rngs
        stream = stream.carry.fork() if isinstance(stream, nnx.Rngs) else stream
        carry, reset_to = call.carries(
            initial_carry, lambda: self.cell.initialize_carry(call.frame.shape, stream)
        )
        try:
            return self._by_scan(call, carry, reset_to)
        except NotByRow as error:
            reason = error
        return call.by_flax(reason, super().__call__, carry)

    def _by_scan(self, call: RNNCall, carry: Carry, reset_to: Carry | None) -> Any:
        """Works on a copy of the cell, so that Flax's loop finds it as it was."""
        cell = nnx.clone(self.cell)
        # As in Flax, a broadcast stream gives one new key, which then serves for all steps.
        backups = nnx.split_rngs(cell, splits=1, only=self.broadcast_rngs, squeeze=True)
        axes = nnx.StateAxes({nnx.All(nnx.RngState, self.broadcast_rngs): None, **self.state_axes})
        graph, state = nnx.split(cell)
        roles = {path: (axes.map_prefix(path, v), v) for path, v in nnx.to_flat_state(state)}
        if any(isinstance(axis, int) for axis, _ in roles.values()):
            raise NotByRow("`state_axes` gives it variables for each step")
        counted = [
            p for p, (a, v) in roles.items() if a is nnx.Carry and isinstance(v, nnx.RngCount)
        ]
        frozen = [p for p, (a, v) in roles.items() if a is None and isinstance(v, nnx.RngState)]

        def parted(values: dict[Any, Any]) -> State:
            variables = {_name(p): v for p, v in values.items() if p not in counted}
            return State(variables, [values[path] for path in counted])

        def step(given: State, carry: Carry, frame: Any) -> tuple[State, Carry, Any]:
            counts = dict(zip(counted, given.counts, strict=True))
            values = {p: counts[p] if p in counts else given.variables[_name(p)] for p in roles}
            cell = nnx.merge(graph, nnx.from_flat_state(values), copy=True)
            carry, output = cell(carry, frame)
            made = dict(nnx.to_flat_state(nnx.state(cell)))
            return parted({p: v for p, v in made.items() if p not in frozen}), carry, output

        start = parted({path: variable for path, (_, variable) in roles.items()})
        result, counts = call.by_scan(step, start, carry, reset_to)
        nnx.update(cell, nnx.from_flat_state(dict(zip(counted, counts, strict=True))))
        nnx.restore_rngs(backups)
        if frozen or any(new is not old for new, old in zip(counts, start.counts, strict=True)):
            nnx.update(self.cell, nnx.state(cell, nnx.RngCount))
        return result


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))
