"""Runs a long backward pass without a residual that `graphs/retiming.py` can spare."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.engines import sums
from jaxrnn.engines.common import Implementation, Results, where
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.retiming import Retimed

FEWEST_VALUES = 2**22
"""Of the residual. Sparing it takes a percent or two more time, and more for a tiny cell."""


def pays(retimed: Retimed, implementation: Implementation, live: Array) -> bool:
    """Only the CPU kernel sums as it goes. A scan stores every term, and gains nothing."""
    on_kernel = implementation in ("auto", "kernel") and jax.default_backend() == "cpu"
    large = isinstance(live.size, int) and live.size * retimed.part.size >= FEWEST_VALUES
    return on_kernel and large and retimed.part.dtype == jnp.float32


def run(
    run_pass: Callable[[Program, dict[Node, Array]], Results],
    retimed: Retimed,
    start: Array,
    for_models: Callable[[Any], Any],
) -> Results:
    """The results of the pass that was retimed.

    Args:
        run_pass: Runs a program, given arrays for those of its inputs that are new.
        start: The spared part of the forward's initial carry.
    """
    program, part, total, place = retimed
    rows, added = start.shape[: start.ndim - len(part.shape)], program.carry[-2:]
    zeros = {one: jnp.zeros_like(start, one.dtype, shape=rows + one.shape) for one in added}
    results = run_pass(program, zeros)

    def last_term(start: Array, d: Array, is_set: Array) -> Array:
        tokens = {n: where(is_set > 0, start) if n is part else d for n in total.operands}
        return sums.total(total, total.operands, {n: array[None] for n, array in tokens.items()})

    totals = list(results.sums)
    totals[place] += for_models(last_term)(start, *results.carry[-2:])
    return results._replace(carry=results.carry[:-2], sums=tuple(totals))
