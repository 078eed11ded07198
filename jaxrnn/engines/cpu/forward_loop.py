"""The forward kernel. For each chunk: one large input product, then the steps."""

from typing import Any, NamedTuple

import jax

from jaxrnn.cells import Cell, Product
from jaxrnn.engines.cpu import graph
from jaxrnn.engines.cpu.code import Function, Int
from jaxrnn.engines.cpu.graph import Node
from jaxrnn.engines.cpu.handler import Buffer, Kernel, Sizes
from jaxrnn.engines.cpu.plan import Per, Planner, TableProduct
from jaxrnn.engines.cpu.targets import PANEL, Target
from jaxrnn.engines.cpu.tiles import count_panels
from jaxrnn.engines.cpu.walk import Layout, Packed, Route, Walk

CHUNK_TOKENS = 96  # Enough rows for the input product to run at full speed.


class Operands(NamedTuple):
    route: Route
    weights: list[Packed]
    carry: Any
    inputs: Any


class Results(NamedTuple):
    carry: Any
    outputs: Any
    residuals: Any
    scratch: Any


def trace_step(cell: Cell) -> tuple[Any, tuple[Node, ...], Any, list[graph.Multiplication]]:
    """The graph of `cell.forward`: its carry, its input product, its results and its products."""
    carry = jax.tree.map(Node, cell.carry_features)
    from_x = tuple(map(Node, graph.block_widths(cell, cell.input_product)))
    weights = graph.SymbolicWeights(cell)
    return carry, from_x, *graph.trace(lambda *args: cell.forward(weights, *args), carry, from_x)


def build(cell: Cell, target: Target, time_major: bool, save: bool) -> tuple[Kernel, list[Product]]:
    """The kernel for cells of this form, and the products whose weights it takes."""
    carry, from_x, (next_carry, output, saved), multiplications = trace_step(cell)

    planner = Planner()
    carry = jax.tree.map(lambda node: planner.read(Per.ROW, [node]), carry)
    inputs = planner.table(Per.FRAME, cell.in_features)
    x = planner.table(Per.CHUNK_TOKEN, cell.in_features)
    input_product = TableProduct(cell.input_product, x, planner.read(Per.CHUNK_TOKEN, from_x))
    products = [input_product, *(planner.multiply(m, Per.STEP_TOKEN) for m in multiplications)]
    outputs = planner.write(Per.FRAME, (output,))
    residuals = jax.tree.map(lambda n: planner.write(Per.RESIDUAL, (n,)), saved if save else None)
    leaves = jax.tree.leaves
    stages = planner.finish(leaves(carry), leaves(next_carry))
    layout = Layout(target, time_major, CHUNK_TOKENS, planner.tables, leaves(carry), stages)

    def task(code: Function, sizes: Sizes, index: Int, given: Operands, out: Results) -> None:
        written = leaves((outputs, residuals))
        pointers = leaves((given.inputs, out.outputs, out.residuals))
        arrays = dict(zip([inputs, *written], pointers, strict=True))
        weights = dict(zip(products, given.weights, strict=True))
        walk = Walk(code, layout, sizes, index, given.route, out.scratch, arrays, weights)

        with walk.groups(leaves(given.carry), leaves(out.carry)), walk.chunks() as chunk:
            walk.for_tokens(chunk, lambda token: walk.copy(inputs, x, token), zeroing=written)
            walk.multiply(input_product, chunk.tokens)
            walk.run_steps(chunk)

    def packed(planned: TableProduct) -> Packed:
        panels = count_panels(planned.result.width)
        return Packed(Buffer((panels, planned.operand.width, PANEL)), Buffer((panels, 1, PANEL)))

    operands = Operands(
        layout.route(), list(map(packed, products)), *jax.tree.map(layout.buffer, (carry, inputs))
    )
    scratch = Buffer(("tasks", layout.scratch()[1]))
    results = Results(*jax.tree.map(layout.buffer, (carry, outputs, residuals)), scratch)
    return Kernel("forward", target, operands, results, task), [p.product for p in products]
