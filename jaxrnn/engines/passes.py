"""The ops of a time loop: a pass over the steps, and the tangent of one.

The backward pass is the transpose of the tangent. A `custom_vjp` would refuse forward mode, and
would make `grad(vmap(...))` compute a weight gradient for every row.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
from jax import Array
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jaxrnn.engines import platforms, sparing, sums, xla
from jaxrnn.engines.common import Loop, Operands, Results
from jaxrnn.engines.primitive import BatchAxes, OnArrays, Op
from jaxrnn.engines.sharding import vary_like
from jaxrnn.graphs import derivatives, retiming
from jaxrnn.graphs.derivatives import Derivative
from jaxrnn.graphs.evaluation import evaluate
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program, pruned, standalone


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Pass(Op):
    """Runs a loop. It takes the arrays of `Operands` in a row, and gives those of `Results`."""

    loop: Loop

    @property
    def work(self) -> str:
        return self.loop.work

    def batch_axes(self) -> tuple[BatchAxes, BatchAxes]:
        program, frames = self.loop.program, int(self.loop.time_major)
        operands = _each(program[:4], [None, 0, frames, 1])
        return [*operands, frames], _each(program[4:], [0, frames, 1, None])

    def types(self, live: Any) -> list[Any]:
        stacked, tokens = list(range(self.stacked)), list(range(self.stacked, live.ndim))
        time = tokens[0 if self.loop.time_major else -1]
        batch = [axis for axis in tokens if axis != time]

        def of(one: Node, axes: list[int]) -> Any:
            spec = [live.sharding.spec[axis] for axis in stacked + axes] + [None] * len(one.shape)
            return live.update(
                shape=(*(live.shape[axis] for axis in stacked + axes), *one.shape),
                dtype=one.dtype,
                sharding=live.sharding.update(spec=PartitionSpec(*spec)),
            )

        program = self.loop.program
        return list(
            map(of, program.results, _each(program[4:], [batch, tokens, [time, *batch], []]))
        )

    def define(self, *arrays: Array) -> list[Array]:
        return self._run(functools.partial(xla.run, arrangement=xla.FOR_AUTODIFF), *arrays)

    def lowerings(self, platform: str) -> tuple[OnArrays, OnArrays | None, str]:
        scan, kernel, reason = platforms.engines(self.loop.implementation, platform)
        return (
            functools.partial(self._run, scan),
            kernel
            and functools.partial(self._run, functools.partial(kernel, stacked=self.stacked)),
            reason,
        )

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        program = self.loop.program
        if self.work != "forward" or program.saves:  # A higher derivative.
            return super().jvp(primals, tangents)
        moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents[:-1])
        derivative = derivatives.differentiated(program, moving)
        results = self.of(derivative.forward)(*primals)
        results, saves = results[: len(program.results)], results[len(program.results) :]

        fields = {"cell": self.cell, "x64": self.x64, "stacked": self.stacked}
        op = Tangent(of=self, derivative=derivative, moving=moving, **fields)
        moved = iter(op(*itertools.compress(tangents, moving), *saves, *primals))
        return results, [
            next(moved) if cotangent else ad.Zero(jax.typeof(result).to_tangent_aval())
            for result, cotangent in zip(results, derivative.cotangents, strict=True)
        ]

    def pruned(self, used: list[bool]) -> tuple[Self, list[bool], list[bool]]:
        program, kept = pruned(self.loop.program, used)
        operands = [one in program.inputs for one in self.loop.program.inputs]
        return self.of(standalone(program)), [*operands, True], kept

    def summed_apart(self, tokens: Any) -> OnArrays | None:
        """Then examples can be rows of one batch, and need no copy of the weights each."""
        program, needed = self.loop.program, sums.terms(self.loop.program)
        terms = tuple(dict.fromkeys(term for of_sum in needed.values() for term in of_sum))
        if not sums.pay_apart(program.sums, terms, tokens):
            return None
        op = self.of(program._replace(saves=program.saves + terms, sums=()))

        def add_up(*arrays: Array) -> list[Array]:
            given = dict(zip(terms, arrays, strict=True))
            return [sums.total(one, needed[one], given) for one in program.sums]

        def run(*arrays: Array) -> list[Array]:
            results = op(*arrays)
            return [*results[: -len(terms)], *self.for_models(add_up)(*results[-len(terms) :])]

        return run

    def of(self, program: Program) -> Self:
        return dataclasses.replace(self, loop=self.loop._replace(program=program))

    def _run(self, engine: platforms.Engine, *arrays: Array) -> list[Array]:
        operands = Operands(*grouped(arrays, self.loop.program[:4]), live=arrays[-1])
        return vary_like(operands.live, [*itertools.chain(*engine(self.loop, operands))])


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Tangent(Op):
    """The linear part of a forward pass. Forward mode runs it, and reverse mode its transpose.

    It takes the tangents of the `moving` operands, what the pass has saved, and its operands. It
    gives the tangents of the results that have any.
    """

    of: Pass
    derivative: Derivative
    moving: tuple[bool, ...]

    @property
    def work(self) -> str:
        return "tangent"

    def batch_axes(self) -> tuple[BatchAxes, BatchAxes]:
        operands, results = self.of.batch_axes()
        saves = [1] * len(self.derivative.forward.saves)
        return [*itertools.compress(operands, self.moving), *saves, *operands], self._active(
            results
        )

    def types(self, live: Any) -> list[Any]:
        return self._active(dataclasses.replace(self.of, stacked=self.stacked).types(live))

    def define(self, *arrays: Array) -> list[Array]:
        tangents, _, primals = self._parts(arrays)
        places = list(itertools.compress(itertools.count(), self.moving))

        def run(*moved: Array) -> list[Array]:
            changed = dict(enumerate(primals)) | dict(zip(places, moved, strict=True))
            return self._active(self.of.define(*changed.values()))

        return jax.jvp(run, tuple(primals[place] for place in places), tuple(tangents))[1]

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        tangents, saves, (*primals, live) = self._parts(operands)
        forward, nodes = self.derivative.forward, self.derivative.cotangents
        known = dict(zip(forward.inputs + forward.saves, (*primals, *saves), strict=True))
        given = dict(zip(filter(None, nodes), cotangents, strict=True))
        linear = dict(zip(itertools.compress(forward.inputs, self.moving), tangents, strict=True))
        used = tuple(one in given and not isinstance(given[one], ad.Zero) for one in nodes)
        wanted = tuple(ad.is_undefined_primal(linear.get(one)) for one in forward.inputs)
        program, gradients = derivatives.backward(self.derivative, used, wanted)

        def run(program: Program, more: dict[Node, Array]) -> Results:
            loop = self.of.loop._replace(work="backward", down=not self.of.loop.down)
            loop = loop._replace(program=standalone(program))
            op = dataclasses.replace(self.of, loop=loop, stacked=self.stacked)
            arrays = [ad.instantiate_zeros((known | given | more)[one]) for one in program.inputs]
            return Results(*grouped(op(*arrays, live) if program.results else [], program[4:]))

        retimed = retiming.retimed(forward, program)
        if retimed and sparing.pays(retimed, self.of.loop.implementation, live):
            start = primals[forward.inputs.index(retimed.part)]
            results = sparing.run(run, retimed, start, self.for_models)
        else:
            results = run(program, {})

        def assemble(weights: Sequence[Array], sums: Sequence[Array]) -> list[Array]:
            totals = zip(forward.weights + program.sums, (*weights, *sums), strict=True)
            return evaluate(of_weights, dict(totals))

        of_weights, of_carry, of_frames, _ = (
            list(filter(None, group)) for group in grouped(gradients, forward[:4])
        )
        weights = [known[one] for one in forward.weights]
        found = list(self.for_models(assemble)(weights, results.sums)) if of_weights else []
        found += [results.carry[program.carry.index(one)] for one in of_carry]
        found += [results.outputs[program.outputs.index(one)] for one in of_frames]
        by_input = dict(zip(itertools.compress(forward.inputs, gradients), found, strict=True))
        return [*map(by_input.get, linear), *[None] * (len(operands) - len(linear))]

    def _active(self, results: Iterable[Any]) -> list[Any]:
        return list(itertools.compress(results, self.derivative.cotangents))

    def _parts(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        tangents, operands = sum(self.moving), len(self.moving) + 1
        return arrays[:tangents], arrays[tangents:-operands], arrays[-operands:]


def grouped(values: Iterable[Any], groups: Iterable[Sequence[Node]]) -> list[tuple[Any, ...]]:
    """Cuts values that stand in a row into groups as long as these."""
    flat = iter(values)
    return [tuple(itertools.islice(flat, len(group))) for group in groups]


def _each(groups: Iterable[Sequence[Node]], values: Iterable[Any]) -> list[Any]:
    return [value for group, value in zip(groups, values, strict=True) for _ in group]
