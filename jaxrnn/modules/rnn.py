"""A call of Flax's `RNN`, run by `scan` if the cell allows, and else by Flax's own loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import arguments, checks
from jaxrnn.engines import EngineChoice, Implementation
from jaxrnn.engines.common import where
from jaxrnn.modules import calls
from jaxrnn.modules.batched import State, Step
from jaxrnn.modules.by_row import by_row, frame_of
from jaxrnn.modules.independence import NotByRow
from jaxrnn.sequence import scan


@dataclasses.dataclass(frozen=True)
class RNNCall:
    """The checked arguments of a call.

    Attributes:
        module: Has the `cell`, `checkpoint_every` and `implementation`.
        rank: How many batch axes `inputs` has.
        options: The call's `mask`, `reset` and `reset_to`.
    """

    module: Any
    inputs: Array
    rank: int
    seq_lengths: Any
    options: dict[str, Any]
    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool

    @classmethod
    def of(cls, module: Any, inputs: Any, seq_lengths: Any, **given: Any) -> "RNNCall":
        """`None` stands for the module's own default."""
        check_options(module.cell, module.checkpoint_every, module.implementation)
        inputs, features = checks.as_leaf("inputs", inputs), module.cell.num_feature_axes
        if inputs.ndim <= features:
            raise ValueError(
                f"`inputs` must have a time axis and the cell's {features} feature axes, got shape "
                f"{inputs.shape}. Run a single frame by calling the cell."
            )
        switches = calls.switches(module, given)
        options = {name: value for name, value in given.items() if name not in switches}
        call = cls(module, inputs, inputs.ndim - features - 1, None, options, **switches)
        lengths = arguments.as_lengths(seq_lengths, call.frame.shape[: call.rank], call.steps)
        return dataclasses.replace(call, seq_lengths=lengths)

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.rank

    @property
    def steps(self) -> int:
        return self.inputs.shape[self.time_axis]

    @property
    def frame(self) -> jax.ShapeDtypeStruct:
        return frame_of(self.inputs, self.time_axis)

    def carries(self, given: Any, initialize: Callable[[], Any]) -> tuple[Any, Any]:
        """The initial carry and the one after a reset. Both default to the cell's own."""
        carry = checks.as_arrays("initial_carry", initialize() if given is None else given)
        reset_to = self.options["reset_to"]
        if self.options["reset"] is not None and reset_to is None:
            reset_to = carry if given is None else initialize()
        return carry, reset_to

    def by_scan(self, step: Step, state: State, carry: Any, reset_to: Any) -> tuple[Any, Any]:
        """Returns the call's result and the state's last counts, or raises `NotByRow`."""
        cell, noise, counts = by_row(step, state, carry, self.inputs, self.rank, self.time_axis)
        if self.reverse:  # Flax's first draw goes to the first step that is read.
            noise = calls.turned(noise, self.seq_lengths, self.time_axis)
        carry, outputs = scan(
            cell,
            (self.inputs, noise),
            initial_carry=carry,
            seq_lengths=self.seq_lengths,
            reverse=self.reverse,
            time_major=self.time_major,
            checkpoint_every=self.module.checkpoint_every,
            implementation=self.module.implementation,
            **self.options | {"reset_to": reset_to},
        )
        if self.reverse and not self.keep_order:
            outputs = calls.turned(outputs, self.seq_lengths, self.time_axis)
        return (carry, outputs) if self.return_carry else outputs, counts

    def by_flax(self, reason: NotByRow, flaxs_call: Callable[..., Any], carry: Any) -> Any:
        """Flax's answer, with zeros at the padding. What only `scan` can do is an error."""
        name, module = type(self.module.cell).__name__, self.module
        asked = self.options | {"checkpoint_every": module.checkpoint_every}
        asked['implementation="kernel"'] = module.implementation == "kernel" or None
        if refused := [option for option, value in asked.items() if value is not None]:
            raise NotImplementedError(
                f"`{refused[0]}` needs a cell that can run on each row by itself, and this {name} "
                f"cannot: {reason}. Without that option it runs in Flax's own loop."
            )
        choice = EngineChoice(name, "forward", "autodiff", str(reason).partition("\n")[0])
        names = "return_carry", "time_major", "reverse", "keep_order"
        lengths = None if self.seq_lengths is None else jnp.asarray(self.seq_lengths)
        results = choice.mark(flaxs_call)(
            self.inputs,
            initial_carry=carry,
            seq_lengths=lengths,
            **{name: getattr(self, name) for name in names},
        )
        if lengths is None:
            return results
        live = jnp.moveaxis(jnp.arange(self.steps) < lengths[..., None], -1, self.time_axis)
        if not self.return_carry:
            return where(live, results)
        return where(lengths > 0, results[0], carry), where(live, results[1])


def check_options(cell: Any, checkpoint_every: Any, implementation: Any) -> None:
    """Checks the cell, and what we add to the arguments of Flax's constructor."""
    if isinstance(cell, type) or not hasattr(cell, "num_feature_axes"):
        raise TypeError(
            f"`cell` must be a Flax cell, with `num_feature_axes`, got {checks.describe(cell)}. "
            "Put a jaxrnn layer in `Recurrent`."
        )
    checks.one_of(Implementation, "implementation", implementation)
    if checkpoint_every is not None:
        checks.positive_int("checkpoint_every", checkpoint_every)
