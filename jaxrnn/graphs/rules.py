"""A function with a backward written by hand, as one operation.

`jax.custom_vjp` would run the backward's Python long after the call, and refuse forward mode. Here
both halves are traced at once. Only `derivatives` uses the backward: to every transform of JAX's,
the operation is its forward.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn.graphs import evaluation
from jaxrnn.graphs.evaluation import call
from jaxrnn.graphs.nodes import Graph, Node
from jaxrnn.graphs.simplifying import rewritten
from jaxrnn.graphs.tracing import Traced, splice, trace

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call", "rule")
"""The operations that wrap a body in a derivative of its own."""


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """A forward and its backward.

    Attributes:
        forward: From the arguments to the results, then the residuals.
        results: How many results there are.
        backward: From the arguments, the residuals and the results' cotangents, to the cotangents
            of the first arguments. Or the error that tracing it raised, for a derivative to meet.
    """

    forward: Graph
    results: int
    backward: Graph | Exception

    @property
    def definition(self) -> Graph:
        return self.forward._replace(outputs=self.forward.outputs[: self.results])

    def __repr__(self) -> str:
        return "by hand"


def with_backward(forward: Traced, backward: Callable[..., Any], *args: Any) -> Any:
    """The results of a traced `forward(*args) -> (results, residuals)`.

    `backward(args, residuals, d_results)` returns the cotangents of the first arguments. It could
    give none to a traced value that either half closes over, so then it is not used.
    """
    results, residuals = forward.unflatten([output.type for output in forward.graph.outputs])
    try:
        back = trace(backward, args, residuals, results)
    except Exception as error:
        back = error
    halves = [half for half in (forward, back) if isinstance(half, Traced)]
    if any(h.has_effects or any(isinstance(a, Tracer) for a in h.closure) for h in halves):
        return forward(*args)[0]
    structure = jax.tree.structure(results)
    pulled = back.closed() if isinstance(back, Traced) else back
    rule = Rule(forward.closed(), structure.num_leaves, pulled)
    return structure.unflatten(_rule_p.bind(*jax.tree.leaves(args), rule=rule))


def compute_by_hand(one: Node, operands: list[Any]) -> Any:
    """As `evaluation.compute`, but reverse mode gets each rule's backward."""
    if one.op != "rule":
        return evaluation.compute(one, operands)
    rule: Rule = one.params["rule"]
    count = len(operands)  # `backward` outlives them.

    def forward(*args: Any) -> Any:
        outputs = call(rule.forward, *args)
        return outputs[: rule.results], (*args, *outputs[rule.results :])

    def backward(saved: Any, d_results: Any) -> Any:
        if isinstance(rule.backward, Exception):
            raise rule.backward
        d_args = call(rule.backward, *saved, *d_results)
        return *d_args, *[None] * (count - len(d_args))

    function = jax.custom_vjp(functools.partial(_define, rule))
    function.defvjp(forward, backward)
    return function(*operands)


def inlined(results: Sequence[Node], ops: Collection[str] = CUSTOM_CALLS) -> tuple[Node, ...]:
    """Puts each custom call's body in its place, which loses its derivative."""
    bodies: dict[Any, Sequence[Node]] = {}

    def inline(one: Node, _: Node) -> Node | None:
        if one.op not in ops or one.index is None:
            return None
        if (key := one.call) not in bodies:
            if one.op == "rule":
                arguments, outputs = one.params["rule"].definition
                given = dict(zip(arguments, one.operands, strict=True))
                bodies[key] = rewritten(outputs, inline, given)
            else:
                outputs = splice(one.params["call_jaxpr"], one.operands, one.source)
                bodies[key] = rewritten(outputs, inline, {o: o for o in one.operands})
        return bodies[key][one.index]

    return rewritten(results, inline)


def _define(rule: Rule, *args: Any) -> list[Any]:
    return list(map(jnp.asarray, call(rule.definition, *args)))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rule: Rule) -> Any:
    return evaluation.jvp(functools.partial(_define, rule), primals, tangents)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, rule: Rule) -> Any:
    return jax.vmap(functools.partial(_define, rule), tuple(axes))(*arrays), [0] * rule.results


_rule_p = Primitive("rule")
_rule_p.multiple_results = True
_rule_p.def_impl(lambda *args, rule: _define(rule, *args))
_rule_p.def_abstract_eval(lambda *_, rule: [output.type for output in rule.definition.outputs])
ad.primitive_jvps[_rule_p] = _jvp
batching.primitive_batchers[_rule_p] = _batch
mlir.register_lowering(_rule_p, mlir.lower_fun(_rule_p.impl))
