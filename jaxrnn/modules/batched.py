"""A Flax cell as a pure function of a whole batch, and the random bits that it draws."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.cells.function import inside_step_fn
from jaxrnn.graphs.evaluation import call, evaluate
from jaxrnn.graphs.nodes import Graph, Node, dependents, inputs, ordered
from jaxrnn.graphs.rules import CUSTOM_CALLS, inlined
from jaxrnn.graphs.tracing import Traced, apply, trace
from jaxrnn.graphs.vocabulary import is_inexact
from jaxrnn.modules.independence import NotByRow, check_same_constants, row_axes


class State(NamedTuple):
    """What a cell reads, other than its carry and its inputs.

    Attributes:
        variables: By a name for errors. A step must leave them as they are.
        counts: Those of NNX's random streams, which a step advances.
        keys: Linen's random keys for one step, or with a first axis for all.
    """

    variables: dict[str, Any]
    counts: Any = None
    keys: Any = None

    def for_one_step(self) -> "State":
        """With keys that only have the right types."""
        return self._replace(
            keys=jax.tree.map(lambda k: jnp.zeros(k.shape[1:], k.dtype), self.keys)
        )


Step = Callable[[State, Any, Array], tuple[State, Any, Any]]
"""From the state, the carry and a frame, to the next state, the next carry and the output."""


@dataclasses.dataclass(frozen=True)
class Traces:
    """A step's graph, with the nodes of its arguments and of its results in their pytrees."""

    traced: Traced
    given: tuple[State, Any, Node]
    made: tuple[State, Any, Any]

    @classmethod
    def of(cls, step: Step, state: State, carry: Any, frame: Any) -> "Traces":
        with inside_step_fn(True):
            traced = trace(step, state, carry, frame)
        given = jax.tree.structure((state, carry, frame)).unflatten(traced.arguments)
        return cls(traced, given, traced.unflatten(traced.graph.outputs))

    @property
    def results(self) -> list[Node]:
        """The carry and the output."""
        return jax.tree.leaves(self.made[1:])

    @functools.cached_property
    def varying(self) -> set[Node]:
        """What depends on the carry or the frame."""
        return dependents(ordered(self.traced.graph.outputs), jax.tree.leaves(self.given[1:]))

    @functools.cached_property
    def draws(self) -> list[Node]:
        """The random bits that can be drawn before any step is run."""
        return [n for n in ordered(self.results) if n.op == "random_bits" and n not in self.varying]

    def check_state(self) -> None:
        """Raises unless all that a step hands to the next is its carry, and its streams' counts."""
        (before, carry, _), (after, stepped, _) = self.given, self.made
        if self.traced.has_effects:
            raise NotByRow("it has a side effect, such as a callback")
        for name, nodes in after.variables.items():
            if jax.tree.leaves(nodes) != jax.tree.leaves(before.variables.get(name)):
                raise NotByRow(f"it updates its variables, in `{name}`")
        if _types(stepped) != _types(carry):
            raise NotByRow("it changes the structure, a shape or a dtype of its carry")
        random = set(jax.tree.leaves((before.counts, before.keys)))
        if random.intersection(ordered(self.results, self.draws)) or self.varying.intersection(
            jax.tree.leaves(after.counts)
        ):
            raise NotByRow("it uses random keys in a way that depends on its carry or its inputs")

    def row_axes(self, other: "Traces", sizes: tuple[int, int]) -> list[int | None]:
        """The row axis of each draw and each result, given traces for two sizes of the batch."""
        check_same_constants(self.traced.closure, other.traced.closure)
        if jax.tree.structure(self.made[1:]) != jax.tree.structure(other.made[1:]):
            raise NotByRow("what it returns depends on the size of the batch")
        nodes = self.draws + self.results
        axes = row_axes(self._both_passes(), other._both_passes(), sizes, self.draws)
        return [axes.get(one) for one in inlined(nodes)]

    def _both_passes(self) -> tuple[Node, ...]:
        graph = self.traced.graph._replace(outputs=tuple(self.results))
        return with_own_gradients(graph, jax.tree.leaves(self.given[1:]))

    def draw(self, state: State, steps: int) -> tuple[Any, list[Array]]:
        """The counts after all steps, and each step's draws, as Flax's loop makes them."""
        outputs = (*jax.tree.leaves(self.made[0].counts), *self.draws)
        if outputs == tuple(jax.tree.leaves(self.given[0].counts)):
            return state.counts, []
        shared = self.traced.graph.inputs[: -len(jax.tree.leaves(self.given[1:]))]
        return _draw(Graph(shared, outputs), self.traced.closure, state, steps)


def with_own_gradients(graph: Graph, of: Sequence[Node]) -> tuple[Node, ...]:
    """A graph's outputs and, if it has a derivative written by hand, some inputs' gradients."""
    if all(one.op not in CUSTOM_CALLS for one in ordered(graph.outputs)):
        return graph.outputs
    moving, ends = (list(filter(is_inexact, nodes)) for nodes in (of, graph.outputs))

    def pull_back(arrays: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        known = dict(zip(graph.inputs, arrays, strict=True))

        def forward(moved: list[Array]) -> list[Array]:
            return evaluate(ends, known | dict(zip(moving, moved, strict=True)))

        return jax.vjp(forward, [known[one] for one in moving])[1](list(cotangents))[0]

    cotangents = inputs("cotangent", [one.type for one in ends])
    try:
        return *graph.outputs, *apply(pull_back, graph.inputs, cotangents)
    except Exception:  # Then there is no gradient, and JAX will say why if one is asked for.
        return graph.outputs


@functools.partial(jax.jit, static_argnames=["graph", "steps"])
def _draw(graph: Graph, closure: list[Array], state: State, steps: int) -> tuple[Any, list[Array]]:
    structure = jax.tree.structure(state.counts)

    def step(counts: Any, keys: Any) -> tuple[Any, list[Array]]:
        made = call(graph, *closure, *jax.tree.leaves(state._replace(counts=counts, keys=keys)))
        return structure.unflatten(made[: structure.num_leaves]), made[structure.num_leaves :]

    return lax.scan(step, state.counts, state.keys, length=steps)


def _types(nodes: Any) -> Any:
    leaves, structure = jax.tree.flatten(nodes)
    return structure, [(one.shape, one.dtype) for one in leaves]
