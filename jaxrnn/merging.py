"""Makes one output of two: those of a layer's directions, or a layer's input and output."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import checks

Merge = Literal["concat", "sum", "mean", "mul"]


def concatenate(one: Array, other: Array) -> Array:
    return jnp.concatenate([one, other], axis=-1)


def add(one: Array, other: Array) -> Array:
    return one + other


def average(one: Array, other: Array) -> Array:
    return (one + other) / 2


def multiply(one: Array, other: Array) -> Array:
    return one * other


MERGES: dict[Merge, Callable[[Array, Array], Array]] = {
    "concat": concatenate,
    "sum": add,
    "mean": average,
    "mul": multiply,
}


def merged(merge: Merge, one: Any, other: Any, axes: int, doing: str) -> Any:
    """Merges two pytrees leaf by leaf.

    Args:
        axes: How many batch and time axes each array has.
        doing: How an error begins.
    """
    (ones, structure), (others, same) = map(jax.tree.flatten, (one, other))
    needs = [_unmet(merge, a, b, axes) for a, b in zip(ones, others, strict=False)]
    if need := "have one structure" if structure != same else next(filter(None, needs), None):
        first, second = (
            str(jax.tree.map(lambda a: f"{a.dtype}{list(a.shape[axes:])}", tree)).replace("'", "")
            for tree in (one, other)
        )
        raise ValueError(
            f"{doing}, so they must {need}. In one step they are {first} and {second}."
        )
    return jax.tree.map(MERGES[merge], one, other)


def _unmet(merge: Merge, one: Array, other: Array, axes: int) -> str | None:
    if merge == "concat":
        if one.ndim == axes or one.shape[:-1] != other.shape[:-1]:
            return "have a last axis to join along, and agree in all else"
        return None
    if one.shape != other.shape:
        return "have the same widths and shapes"
    allowed = ["floating", "complex"] if merge == "mean" else ["integer", "floating", "complex"]
    kind, other_kind = checks.kind_of(one.dtype), checks.kind_of(other.dtype)
    return None if kind == other_kind in allowed else f"both be {' or both '.join(allowed)}"
