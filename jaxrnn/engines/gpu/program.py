"""What one pass asks of the time loop. The forward and the backward differ only in this."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxrnn.engines.symbolic.nodes import Multiplication, Node, Operation, Shared

Columns = tuple[Node, ...]
"""The nodes that lie side by side in an array `[time, rows, nodes*hidden]`."""


class Program(NamedTuple):
    """A step, and where its values come from and go.

    Attributes:
        carry: The arrays of the carry before the step.
        next_carry: The same after it.
        reads: What each step takes from memory.
        writes: What it leaves there, in float32. A step that is not live leaves zeros.
        totals: The nodes to sum over each row's live steps.
        products: The step's products, in order.
        shared: The vectors that are the same for all steps and rows.
    """

    carry: list[Node]
    next_carry: list[Node]
    reads: list[Columns]
    writes: list[Columns]
    totals: list[Node]
    products: list[Multiplication]
    shared: list[Shared]

    def nodes(self) -> set[Node]:
        """Every node that a step computes or uses."""
        found: set[Node] = set()

        def visit(nodes: Iterable[Node]) -> None:
            for node in nodes:
                if node not in found:
                    found.add(node)
                    visit(node.operands if isinstance(node, Operation) else ())

        visit([*self.carry, *self.next_carry, *self.totals])
        visit(node for write in self.writes for node in write)
        visit(node for product in self.products for node in product.operands + product.results)
        return found
