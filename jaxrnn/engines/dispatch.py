"""Runs a step function over sequences: traces it once, and gives each part of it to an engine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn.engines import checkpointing, common_carry, rows
from jaxrnn.engines.choices import ASKED_FOR, EngineChoice
from jaxrnn.engines.common import Loop, Settings, where
from jaxrnn.engines.passes import Pass, grouped
from jaxrnn.graphs import lookups, products, reals
from jaxrnn.graphs.evaluation import evaluate
from jaxrnn.graphs.program import VIEWS, Program, Rate, hoisted, peeled, standalone, unchained
from jaxrnn.graphs.tracing import line_of, trace
from jaxrnn.graphs.vocabulary import Unsupported, is_inexact, objection

StepFunction = Callable[[Any, Any, Any], tuple[Any, Any]]
"""From the weights, and one row's carry and frame, to its next carry and its outputs."""


def run(
    settings: Settings,
    cell: str,
    step: StepFunction,
    weights: Any,
    carry: Any,
    frames: Any,
    live: Array,
    masked: bool,
    *,
    alike: bool = False,
) -> tuple[Any, Any]:
    """Returns the final carry and the outputs, which are zero where a step is not live.

    All are pytrees. Unless it is `masked`, `live` is true everywhere and only gives the axes.
    `alike` says that every row has the same carry.
    """
    if settings.inline:
        return _once(step, weights, carry, frames, live, masked)
    traced = trace(step, weights, _row(carry, live.ndim - 1), _row(frames, live.ndim))
    arrays = [*traced.closure, *jax.tree.leaves(weights)], *map(jax.tree.leaves, (carry, frames))
    stepped, written = grouped(traced.graph.outputs, map(jax.tree.leaves, traced.results))
    program = Program(*grouped(traced.graph.inputs, arrays), next_carry=stepped, outputs=written)

    reason = ""
    if settings.implementation == "autodiff":
        reason = ASKED_FOR
    elif traced.has_effects:
        reason = "the step has a side effect, such as a callback"
    else:
        program = tidied(program, one_step=live.shape[settings.time_axis(live.ndim - 1)] == 1)
    parts = _parts(program, whole=bool(reason))
    hoists = [one for part in parts for one in part.weights]
    known = dict(zip(program.weights, arrays[0], strict=True))
    known |= zip(hoists, evaluate(hoists, known), strict=True)

    def run_parts(carry: Any, frames: Any, live: Array, masked: bool) -> tuple[Any, Any]:
        tokens = dict(zip(program.frames, frames, strict=True))
        carried = dict(zip(program.carry, carry, strict=True))
        for part, name in zip(parts, (None, None, cell, None), strict=True):
            if part.results:
                given = [known[one] for one in part.weights]
                run_part = _runner(settings, name, part, given, reason, alike and not masked)
                read = [carried[one] for one in part.carry], [tokens[one] for one in part.frames]
                stepped, written = run_part(*read, live, masked)
                carried |= zip(part.carry, stepped, strict=True)
                tokens |= zip(part.outputs, written, strict=True)
        return list(carried.values()), [tokens[one] for one in program.outputs]

    run_all = checkpointing.checkpointed(run_parts, settings)
    final, outputs = run_all(arrays[1], arrays[2], live, masked)
    return traced.unflatten([*final, *outputs])


def tidied(program: Program, *, one_step: bool = False) -> Program:
    """The passes before differentiation. For one step, copying the matrices would not pay."""
    program = products.promoted(lookups.as_gathers(reals.as_reals(program)))
    return program if one_step else products.joined(products.parted(program))


def _parts(program: Program, *, whole: bool) -> Sequence[Program]:
    """Leaves what no kernel has to JAX, if that saves the kernel.

    The parts are a loop for keys and counters that go their own way, what comes before the main
    loop, that loop, and what comes after it.
    """
    rates = program.rates()
    strange = {n for n in rates if rates[n] is not Rate.CALL and n.operands and objection(n)}
    first, rest = unchained(program, [one for one in strange if rates[one] is Rate.STEP])
    parts = Program(), Program(), program, Program()
    apart = not first.carry or (rest.carry and not any(map(is_inexact, first.carry)))
    if strange and not whole and apart:
        before, loop, after = peeled(rest, strange.__contains__)
        # Only a loop writes zeros in the padding, so an input that is an output goes through one.
        passed = tuple(dict.fromkeys(one for one in rest.outputs if one in rest.frames))
        frames = tuple(dict.fromkeys(after.frames + passed))
        parts = first, before, loop, after._replace(frames=frames, outputs=after.outputs + passed)
    return [hoisted(part, stay=VIEWS) for part in parts]


def _runner(
    settings: Settings,
    cell: str | None,
    part: Program,
    weights: list[Array],
    reason: str,
    alike: bool,
) -> checkpointing.Run:
    """Binds the primitive, unless only JAX's autodiff can take the part's gradients."""
    program, reason = standalone(part), reason or _needs_autodiff(part)
    implementation = settings.implementation if cell else "xla"
    common, lacking = common_carry.find(program) if alike else ((), None)
    reason = reason or str(lacking or "")

    def run(carry: Any, frames: Any, live: Array, masked: bool) -> tuple[Any, Any]:
        loop = Loop(
            program, "forward", implementation, settings.reverse, settings.time_major, masked
        )
        x64 = jax.dtypes.canonicalize_dtype(float).itemsize == 8
        op = Pass(cell=cell, loop=loop, insist=implementation == "kernel", x64=x64)
        if lacking and not masked and live.size != 0:
            return common_carry.run(loop, common, weights, carry, frames, live)
        results = (op.define if reason else op)(*weights, *carry, *frames, live)
        return list(results[: len(carry)]), list(results[len(carry) :])

    if not reason:
        return run
    if implementation == "kernel":
        raise Unsupported(reason).for_caller()
    nested = checkpointing.with_short_sums(run, settings)
    return EngineChoice(cell, "forward", "autodiff", reason).mark(nested) if cell else nested


def _needs_autodiff(part: Program) -> str:
    """A backward pass has one row's gradient of each weight, unless that is a product's."""
    rates = part.rates()
    varying = [one for one in rates if rates[one] is not Rate.CALL]
    for one in (one for one in varying if one not in part.inputs):
        weights = [o for o in one.operands if rates[o] is Rate.CALL and is_inexact(o)]
        large = any(rows.is_large(weight, varying) for weight in weights if weight.op != "constant")
        if weights and one.op == "conv_general_dilated":
            return str(Unsupported.using(one))
        if large and one.op not in ("dot_general", "rule") and objection(one):
            return (
                f"the step hands a large weight to `{one.op}`{line_of(one)}, which the kernel lacks"
            )
    return ""


def _row(tree: Any, axes: int) -> Any:
    """The types of one row of the arrays."""

    def of(array: Array) -> Any:
        kind = jax.typeof(array)
        sharding = kind.sharding.update(spec=jax.P(*kind.sharding.spec[axes:]))
        return kind.update(shape=kind.shape[axes:], sharding=sharding, weak_type=False)

    return jax.tree.map(of, tree)


def _once(
    step: StepFunction, weights: Any, carry: Any, frames: Any, live: Array, masked: bool
) -> Any:
    """One step of a time-major sequence, in plain JAX."""
    flag = live[0] if masked else None
    step_rows = functools.partial(step, weights)
    for _ in live.shape[1:]:
        step_rows = jax.vmap(step_rows)
    stepped, outputs = step_rows(carry, where(flag, jax.tree.map(lambda frame: frame[0], frames)))
    outputs = jax.tree.map(lambda output: jnp.expand_dims(output, 0), where(flag, outputs))
    return where(flag, stepped, carry), outputs
