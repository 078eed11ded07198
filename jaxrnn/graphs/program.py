"""What a time loop is asked to do. The forward and the backward pass are both such a program."""

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxrnn.graphs.nodes import Node, dependents, inputs, ordered, show
from jaxrnn.graphs.simplifying import Rewrite, rewritten

Nodes = tuple[Node, ...]

VIEWS = ("reshape", "slice", "transpose")
"""The operations that a kernel can do to a matrix by reading it in another order."""


class Rate(enum.IntEnum):
    """How often a value has to be computed, and when."""

    CALL = 0  # It depends on the weights alone.
    BEFORE = 1  # It depends on no carry, so it can be had for many steps at once, before the loop.
    STEP = 2  # It lies on the way from one carry to the next.
    AFTER = 3  # It feeds no carry, so it can be had for many steps at once, after the loop.


class Program(NamedTuple):
    """One step of one row, and where its values come from and go. A *token* is a live step.

    Attributes:
        weights: Given once for the call.
        carry: Given for each row, and then by the step before.
        frames: Read for each token, from arrays laid out like the caller's inputs.
        residuals: Read for each token, from arrays with time first.
        next_carry: Takes the place of `carry`.
        outputs: Written for each token, laid out like `frames`. Other steps get zeros.
        saves: The same, laid out like `residuals`.
        sums: Summed over all tokens.
    """

    weights: Nodes = ()
    carry: Nodes = ()
    frames: Nodes = ()
    residuals: Nodes = ()
    next_carry: Nodes = ()
    outputs: Nodes = ()
    saves: Nodes = ()
    sums: Nodes = ()

    @property
    def inputs(self) -> Nodes:
        return self.weights + self.carry + self.frames + self.residuals

    @property
    def results(self) -> Nodes:
        return self.next_carry + self.outputs + self.saves + self.sums

    def nodes(self) -> list[Node]:
        """Those that the results need, each after its operands."""
        return ordered(self.results, set(self.inputs))

    def rates(self) -> dict[Node, Rate]:
        """The rate of every input and of every node, in order."""
        given = set(self.inputs)
        computed = [one for one in self.nodes() if one not in given]
        varying = dependents(computed, self.carry + self.frames + self.residuals)
        carried = dependents(computed, self.carry)
        feeding = {*ordered(self.next_carry, given), *self.carry}

        def rate(one: Node) -> Rate:
            if one in carried:
                return Rate.STEP if one in feeding else Rate.AFTER
            return Rate.BEFORE if one in varying else Rate.CALL

        return {one: rate(one) for one in (*self.inputs, *computed)}

    def with_inputs(self, groups: Iterable[Nodes]) -> "Program":
        return Program._make([*groups, *self[4:]])

    def with_results(self, results: Iterable[Node]) -> "Program":
        flat = iter(results)
        return Program(*self[:4], *(tuple(itertools.islice(flat, len(old))) for old in self[4:]))

    def rewritten(self, rule: Rewrite) -> "Program":
        return self.with_results(rewritten(self.results, rule, {i: i for i in self.inputs}))

    def __str__(self) -> str:
        rates = self.rates()
        lines, names = show(self.results, lambda one: f"{rates[one].name.lower():8}")
        ends = [
            f"{field} = {', '.join(names[one] for one in nodes)}"
            for field, nodes in zip(self._fields[4:], self[4:], strict=True)
            if nodes
        ]
        return "\n".join([lines, *ends])


def standalone(program: Program) -> Program:
    """Any nodes may be a program's inputs. This puts plain ones in their place, named in order."""
    roles = ("weight", "carry", "frame", "residual")
    new = [inputs(r, (n.type for n in old)) for r, old in zip(roles, program[:4], strict=True)]
    given = dict(zip(program.inputs, itertools.chain(*new), strict=True))
    results = rewritten(program.results, given=given)
    return program.with_inputs(new).with_results(results)


def trimmed(program: Program) -> Program:
    """Leaves out the weights, frames and residuals that nothing reads."""
    used = set(program.nodes())
    kept = {
        field: tuple(one for one in dict.fromkeys(getattr(program, field)) if one in used)
        for field in ("weights", "frames", "residuals")
    }
    return program._replace(**kept)


def pruned(program: Program, wanted: Sequence[bool]) -> tuple[Program, list[bool]]:
    """Keeps the wanted results, and the part of the carry that they need. Also says which stay."""
    kept, given = list(wanted), set(program.inputs)
    while True:
        used = set(ordered(itertools.compress(program.results, kept), given))
        more = [
            index for index, part in enumerate(program.carry) if part in used and not kept[index]
        ]
        if not more:
            break
        for index in more:
            kept[index] = True
    flags = iter(kept)
    results = [tuple(one for one in group if next(flags)) for group in program[4:]]
    carry = tuple(itertools.compress(program.carry, kept))
    return trimmed(Program(program.weights, carry, *program[2:4], *results)), kept


def hoisted(program: Program, stay: Sequence[str] = ()) -> Program:
    """Takes what is computed from the weights alone as the weights, but for the ops that `stay`."""
    rates, given = program.rates(), set(program.weights)
    outside = {
        one
        for one, rate in rates.items()
        if rate is Rate.CALL and (one in given or one.op not in ("constant", *stay))
    }
    return trimmed(program._replace(weights=tuple(one for one in rates if one in outside)))


def unchained(program: Program, nodes: Iterable[Node]) -> tuple[Program, Program]:
    """Gives the part of the carry that `nodes` need a loop of its own, which runs first.

    It writes that part as each step finds it, and the other loop reads it as frames.
    """
    needed = set(ordered(nodes, set(program.inputs)))
    chain = program._replace(outputs=(), saves=(), sums=())
    first, own = pruned(chain, [part in needed for part in program.carry])
    others = [not flag for flag in own]
    return first._replace(outputs=first.carry), program._replace(
        carry=tuple(itertools.compress(program.carry, others)),
        frames=program.frames + first.carry,
        next_carry=tuple(itertools.compress(program.next_carry, others)),
    )


def peeled(program: Program, outside: Callable[[Node], bool]) -> tuple[Program, Program, Program]:
    """Moves the nodes off the carry's cycle that are `outside` before the loop, or after it.

    Whatever the first need goes with them, and whatever needs the last. The three programs share
    their nodes: each reads, as frames, those that an earlier one has written.
    """
    rates, given = program.rates(), set(program.inputs)
    computed = [one for one in rates if one not in given]

    def moved(rate: Rate) -> list[Node]:
        return [one for one in computed if rates[one] is rate and outside(one)]

    early = {n for n in ordered(moved(Rate.BEFORE), given) if rates[n] is Rate.BEFORE} - given
    late = dependents(computed, moved(Rate.AFTER))
    reads = program.frames + program.residuals
    written = dict.fromkeys(program.outputs + program.saves)

    def part(among: Iterable[Node], wanted: Iterable[Node], **fields: Nodes) -> Program:
        outputs = tuple(dict.fromkeys(wanted))
        return trimmed(Program(program.weights, frames=tuple(among), outputs=outputs, **fields))

    ready = (*reads, *(one for one in computed if one in early))
    varying = (one for one in rates if rates[one] is not Rate.CALL and one not in late)
    after = part(varying, (one for one in written if one in late))
    wanted = [one for one in (*written, *after.frames) if one not in late]
    inside = (one for one in wanted if one not in early and one not in reads)
    loop = part(ready, inside, carry=program.carry, next_carry=program.next_carry)
    return part(reads, (one for one in (*wanted, *loop.frames) if one in early)), loop, after
