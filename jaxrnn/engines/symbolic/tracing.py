"""Turns a JAX function into nodes, and into what JAX is left to compute outside the kernel."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jaxrnn.cells import Gates, Product
from jaxrnn.engines.common import Unsupported
from jaxrnn.engines.symbolic.nodes import (
    Constant,
    Filled,
    Literal,
    Multiplication,
    Node,
    Operation,
    Outside,
    Result,
    Shared,
    Total,
)

Value = Node | Outside

# Where each primitive that only wraps a jaxpr keeps it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "stop_gradient"}
_ON_TRUTH_VALUES = {*_COPIES, "and", "eq", "ne", "not", "or", "select_n", "xor"}

# The operands in which a primitive is linear, taken together. `mul` is linear in either.
_LINEAR = dict.fromkeys(
    [*_COPIES, "add", "add_any", "concatenate", "neg", "pad", "reduce_sum", "stack", "sub"],
    slice(None),
) | {"div": slice(1), "dynamic_update_slice": slice(2), "select_n": slice(1, None)}

_product_p = core.Primitive("product")  # Takes a `Multiplication`'s value, then its operands.
_product_p.multiple_results = True
_product_p.def_abstract_eval(
    lambda *_, product, widths: [ShapedArray((n,), np.float32) for n in widths]
)


class SymbolicWeights:
    """Stands in for the weights, and leaves each product in the jaxpr as one opaque equation."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell
        self.gradients: list[tuple[str, Array]] = []

    def dot(self, product: Product, value: Array) -> Gates:
        widths = product.block_widths(self._cell)
        return tuple(_product_p.bind(value, value, product=product, widths=widths))

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        return _product_p.bind(value, *d_result, product=product, widths=value.shape)[0]

    def add_gradient(self, name: str, d_weight: Array) -> None:
        self.gradients.append((name, d_weight))


class Trace:
    """The trace of one function of a cell, for a kernel that has the named `operations`.

    Attributes:
        products: The function's products, in order.
        shared: The vectors that it needs JAX to compute beforehand.
    """

    def __init__(self, cell: Any, operations: Collection[str]) -> None:
        self._cell, self._operations = cell, operations
        self._weights = [Outside() for _ in jax.tree.leaves(cell)]
        self.products: list[Multiplication] = []
        self.shared: list[Shared] = []

    def apply(self, function: Callable[..., Any], *inputs: Any) -> tuple[Any, Any]:
        """Applies `function(cell, *inputs)` to pytrees of nodes. It returns two pytrees.

        The first comes back as nodes. The second, gradients to sum over steps, as `Outside`s.
        """
        types = jax.tree.map(
            lambda node: jax.ShapeDtypeStruct((node.width,), bool if node.boolean else np.float32),
            inputs,
        )
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(self._cell, *types)
        results = self._evaluate(jaxpr, [*self._weights, *jax.tree.leaves(inputs)])
        vectors, gradients = jax.tree.structure(shapes).unflatten(results)
        return jax.tree.map(self._as_stored, vectors, shapes[0]), jax.tree.map(_summed, gradients)

    def known(self, cell: Any) -> dict[Any, Array]:
        """What `Outside.compute` needs to know of a cell like the one that was traced."""
        return dict(zip(self._weights, jax.tree.leaves(cell), strict=True))

    def shared_line(self, cell: Any) -> Array | None:
        """The shared vectors of such a cell, side by side."""
        known = self.known(cell)
        parts = [jnp.broadcast_to(node.source.compute(known), node.width) for node in self.shared]
        return jnp.concatenate(parts, dtype=np.float32) if parts else None

    def _evaluate(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            values[variable] = _literal(constant, variable.aval)

        def read(atom: Any) -> Value:
            return _literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, operands: list[Any]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._evaluate(params[_CALLS[name]], operands)
        if equation.primitive is _product_p:
            value, *nodes = map(self._as_stored, operands, [a.aval for a in equation.invars])
            results = tuple(map(Node, params["widths"]))
            self.products.append(Multiplication(params["product"], value, tuple(nodes), results))
            return results
        if name in _COPIES and isinstance(operands[0], Filled):
            result = equation.outvars[0].aval
            return [Filled(np.asarray(operands[0].value).astype(result.dtype), result)]

        if any(map(_varies, operands)):
            if _is_elementwise(equation, operands, self._operations):
                return [self._operation(equation, operands)]
            if not _is_linear(equation, operands):
                raise _unsupported(next((o.cause for o in operands if _is_total(o)), name))
            operands = [Total(o) if isinstance(o, Node) else o for o in operands]
        return [Result(equation, operands, index) for index in range(len(equation.outvars))]

    def _operation(self, equation: Any, operands: list[Any]) -> Node:
        name, result = equation.primitive.name, equation.outvars[0].aval
        types = [atom.aval for atom in equation.invars]
        options: tuple[Any, ...] = ()
        if (name in _COPIES and types[0].dtype == result.dtype) or name == "bitcast_convert_type":
            return operands[0]
        if name == "integer_pow":
            options = (equation.params["y"],)
        elif name == "round":
            options = (
                equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN,
            )
        elif name == "and" and result.dtype == np.int32:
            name, options, operands = "mask_bits", (int(operands[1].value),), operands[:1]
        nodes = [self._as_node(o, t, result.size) for o, t in zip(operands, types, strict=False)]
        return Operation(result.size, name, tuple(nodes), options, boolean=result.dtype == bool)

    def _as_node(self, value: Value, kind: Any, width: int) -> Node:
        if isinstance(value, Node):
            return value
        if value.totals:
            raise _unsupported(value.cause)
        if isinstance(value, Filled):
            node = Constant(width, float(value.value))
        else:
            self.shared.append(node := Shared(width, value))
        if kind.dtype == bool:
            return Operation(width, "ne", (node, Constant(width, 0)), boolean=True)
        return node

    def _as_stored(self, value: Value, kind: Any) -> Node:
        node = self._as_node(value, kind, kind.size)
        if kind.ndim != 1 or kind.dtype != np.float32:
            raise Unsupported(
                f"the cell saves or multiplies a {kind.dtype}{list(kind.shape)}, which is not a "
                "vector of float32"
            )
        return node


def _literal(value: Any, kind: Any) -> Outside:
    return Literal(value) if kind.ndim else Filled(value, kind)


def _is_total(value: Value) -> bool:
    return isinstance(value, Outside) and bool(value.totals)


def _varies(value: Value) -> bool:
    """Whether it differs from step to step."""
    return isinstance(value, Node) or _is_total(value)


def _is_zero(value: Value) -> bool:
    return isinstance(value, Filled) and not value.value


def _is_elementwise(equation: Any, operands: list[Any], operations: Collection[str]) -> bool:
    name, results = equation.primitive.name, [atom.aval for atom in equation.outvars]
    if len(results) != 1 or results[0].ndim != 1 or any(map(_is_total, operands)):
        return False
    types = [atom.aval for atom in equation.invars] + results
    if any(isinstance(o, Node) and o.width != results[0].size for o in operands):
        return False
    # A float's bits may pass as an int32 through `and` with a number, and no other operation.
    if name == "bitcast_convert_type":
        return {kind.dtype.name for kind in types} == {"float32", "int32"}
    if name == "and" and results[0].dtype == np.int32:
        return isinstance(operands[1], Filled)
    dtypes = {kind.dtype.name for kind in types}
    if types[0].dtype == bool and name not in _ON_TRUTH_VALUES:
        return False
    return name in {*operations, *_COPIES} and dtypes <= {"float32", "bool"}


def _is_linear(equation: Any, operands: list[Any]) -> bool:
    """Whether the sum of its results over steps is its result for the sums of its operands."""
    name, varying = equation.primitive.name, {i for i, o in enumerate(operands) if _varies(o)}
    dtypes = [equation.invars[i].aval.dtype for i in varying] + [equation.outvars[0].aval.dtype]
    if any(dtype != np.float32 for dtype in dtypes):
        return False
    if name == "mul":
        return len(varying) == 1
    linear = set(range(len(operands))[_LINEAR.get(name, slice(0))])
    return varying <= linear and all(_is_zero(operands[i]) for i in linear - varying)


def _summed(gradient: Value) -> Outside:
    if isinstance(gradient, Node):
        return Total(gradient)
    if not (gradient.totals or _is_zero(gradient)):
        raise Unsupported("the cell's backward gives a gradient that ignores the cotangents")
    return gradient


def _unsupported(name: str) -> Unsupported:
    return Unsupported(
        f"the cell's math uses `{name}`, which is not among the elementwise operations on float32 "
        "that this platform's kernel has"
    )
