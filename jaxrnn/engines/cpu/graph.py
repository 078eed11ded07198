"""Traces one step of a cell, for one row, into a graph of elementwise operations and products."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Literal, Primitive

from jaxrnn.cells import Cell, Gates, Product
from jaxrnn.engines.common import Unsupported
from jaxrnn.engines.cpu.vector_math import OPERATIONS


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A vector of `width` values. A plain `Node` is an input of the step."""

    width: int


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(Node):
    """One of `vector_math.OPERATIONS`, applied to nodes and then to Python `options`."""

    name: str
    operands: tuple[Node, ...]
    options: tuple[Any, ...] = ()
    boolean: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Multiplication:
    """`operands`, side by side, times a product's weight or its transpose, giving `results`.

    `value` is what the forward pass multiplies by the weight. Its gradient needs that again.
    """

    product: Product
    value: Node
    operands: tuple[Node, ...]
    results: tuple[Node, ...]


class ForwardStep(NamedTuple):
    """`Cell.forward`, in pytrees of nodes."""

    carry: Any
    from_x: tuple[Node, ...]
    products: list[Multiplication]
    next_carry: Any
    output: Node
    residuals: Any


class BackwardStep(NamedTuple):
    """`Cell.backward`, in pytrees of nodes."""

    d_next_carry: Any
    d_output: Node
    residuals: Any
    products: list[Multiplication]
    d_carry: Any
    d_from_x: tuple[Node, ...]


def forward_step(cell: Cell) -> ForwardStep:
    weights = _SymbolicWeights(cell)
    carry = jax.tree.map(Node, cell.carry_features)
    from_x = tuple(map(Node, weights.block_widths(cell.input_product)))
    results, products = _trace(functools.partial(cell.forward, weights), carry, from_x)
    return ForwardStep(carry, from_x, products, *results)


def backward_step(cell: Cell) -> BackwardStep:
    forward = forward_step(cell)
    residuals, d_next_carry, d_output = jax.tree.map(
        lambda node: Node(node.width), (forward.residuals, forward.next_carry, forward.output)
    )
    backward = functools.partial(cell.backward, _SymbolicWeights(cell))
    results, products = _trace(backward, residuals, d_next_carry, d_output)
    return BackwardStep(d_next_carry, d_output, residuals, products, *results)


class _SymbolicWeights:
    """Stands in for the weights, and leaves each product in the jaxpr as one opaque equation."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    def dot(self, product: Product, value: Array) -> Gates:
        widths = self.block_widths(product)
        return tuple(_product_p.bind(value, value, product=product, widths=widths))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        return _product_p.bind(value, *d_result, product=product, widths=value.shape)[0]

    def block_widths(self, product: Product) -> tuple[int, ...]:
        return (product.block_width(self._cell),) * len(product.blocks)


_product_p = Primitive("product")  # Takes a `Multiplication`'s value, then its operands.
_product_p.multiple_results = True
_product_p.def_abstract_eval(
    lambda *_, product, widths: [ShapedArray((n,), np.float32) for n in widths]
)


def _trace(function: Callable[..., Any], *inputs: Any) -> tuple[Any, list[Multiplication]]:
    """Applies a JAX function to pytrees of nodes. Returns its nodes, and its products in order."""
    types = jax.tree.map(lambda node: jax.ShapeDtypeStruct((node.width,), jnp.float32), inputs)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    products: list[Multiplication] = []
    results = _evaluate(jaxpr, jax.tree.leaves(inputs), products)
    return jax.tree.structure(shapes).unflatten(results), products


# Where each primitive that only wraps a jaxpr keeps it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
# The dtypes of the operands. All other operations take only float32.
_TAKES_TRUTH_VALUES = {
    "and": [np.bool_, np.bool_],
    "or": [np.bool_, np.bool_],
    "not": [np.bool_],
    "select_n": [np.bool_, np.float32, np.float32],
}


def _evaluate(closed: Any, inputs: Sequence[Node], found: list[Multiplication]) -> list[Node]:
    jaxpr = closed.jaxpr
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    nodes.update(zip(jaxpr.constvars, map(_constant, closed.consts), strict=True))

    def read(atom: Any) -> Node:
        return _constant(atom.val) if isinstance(atom, Literal) else nodes[atom]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = tuple(map(read, equation.invars))
        if name in _CALLS:
            results = _evaluate(params[_CALLS[name]], operands, found)
        elif equation.primitive is _product_p:
            results = tuple(map(Node, params["widths"]))
            found.append(Multiplication(params["product"], operands[0], operands[1:], results))
        else:
            results = [_elementwise(equation, operands)]
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(value: Any) -> Constant:
    if np.ndim(value) or jnp.result_type(value) == np.bool_:
        raise Unsupported("the cell's math holds a constant that is not a single number")
    return Constant(1, float(value))


def _elementwise(equation: Any, operands: tuple[Node, ...]) -> Node:
    name, result = equation.primitive.name, equation.outvars[0].aval
    if name in _COPIES and isinstance(operands[0], Constant) and result.dtype == np.float32:
        return Constant(result.size, operands[0].value)
    operation = "copy" if name in _COPIES else name
    if operation not in OPERATIONS:
        raise Unsupported(f"the cell's math uses `{name}`, for which there is no vector code")

    types = [atom.aval for atom in equation.invars]
    if result.ndim > 1 or any(operand.shape not in ((), result.shape) for operand in types):
        raise Unsupported(f"the cell's math uses `{name}` to mix features")
    dtypes = [operand.dtype for operand in types]
    expected = _TAKES_TRUTH_VALUES.get(name, [np.float32] * len(dtypes))
    if dtypes != expected or (operation == "copy" and result.dtype != np.float32):
        raise Unsupported(f"the cell's math uses `{name}` on a dtype other than float32")
    options = (equation.params["y"],) if name == "integer_pow" else ()
    return Operation(result.size, operation, operands, options, result.dtype == np.bool_)
