"""What all engines are given.

An engine is a function `run(loop, operands) -> Results`. One engine's forward can meet another's
backward, so all lay their arrays out alike, and write zeros at the steps that are not live.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program

Implementation = Literal["auto", "kernel", "xla", "autodiff"]


class Settings(NamedTuple):
    """The static part of a call.

    Attributes:
        inline: Whether this is one step inside a step function, which needs no loop of its own.
    """

    implementation: Implementation
    reverse: bool = False
    time_major: bool = False
    checkpoint_every: int | None = None
    inline: bool = False

    def time_axis(self, batch_axes: int) -> int:
        return 0 if self.time_major else batch_axes


class Loop(NamedTuple):
    """A program, and how to run it over time.

    Attributes:
        work: "forward" or "backward". Engines use it only as a name.
        down: Whether to go from the last step to the first.
        masked: Whether any step may not be live.
    """

    program: Program
    work: str
    implementation: Implementation
    down: bool
    time_major: bool
    masked: bool


class Operands(NamedTuple):
    """An array for each input of a program. Its node's axes come after the ones named here.

    Attributes:
        carry: `[*batch]`.
        frames: `[*batch, time]`, or `[time, *batch]` if the loop is time-major.
        residuals: `[time, *batch]`.
        live: Booleans like `frames`: the steps to run. Any other leaves the carry alone.
    """

    weights: tuple[Any, ...]
    carry: tuple[Any, ...]
    frames: tuple[Any, ...]
    residuals: tuple[Any, ...]
    live: Any


class Results(NamedTuple):
    """An array for each result of a program, laid out like the same field of `Operands`."""

    carry: tuple[Any, ...]
    outputs: tuple[Any, ...]
    saves: tuple[Any, ...]
    sums: tuple[Any, ...]


def where(flag: Array | None, values: Any, others: Any = None) -> Any:
    """Takes `values` where `flag` is true or `None`, and `others` or zero elsewhere.

    The flag has the first axes of the values.
    """
    if flag is None:
        return values

    def choose(value: Array, other: Any = None) -> Array:
        other = jnp.zeros((), value.dtype) if other is None else other
        flags = jnp.expand_dims(flag, range(flag.ndim, value.ndim))
        return jnp.where(flags, value, jnp.expand_dims(other, range(value.ndim - other.ndim)))

    return jax.tree.map(choose, values, *([] if others is None else [others]))


def in_turn(run: Callable[[Operands], Results], operands: Operands, stacked: int) -> Results:
    """Runs one after another the models that lie along some first axes of all arrays."""
    if not stacked:
        return run(operands)
    return jax.lax.map(lambda model: in_turn(run, model, stacked - 1), operands)


def shaped(
    arrays: Iterable[Array], nodes: Iterable[Node], axes: Sequence[int]
) -> tuple[Array, ...]:
    """A kernel's flat results, with these first axes and then the nodes' shapes and dtypes."""
    pairs = zip(arrays, nodes, strict=True)
    return tuple(array.reshape((*axes, *one.shape)).astype(one.dtype) for array, one in pairs)
