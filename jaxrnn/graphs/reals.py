"""Turns complex numbers into pairs of real ones, so that no later pass need know them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.graphs.nodes import Node, constant
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.simplifying import rebuilt
from jaxrnn.graphs.tracing import apply
from jaxrnn.graphs.vocabulary import MOVES

Pair = tuple[Any, Any]

_PART_BY_PART = {*MOVES, "add", "add_any", "neg", "reduce_sum", "select_n", "stop_gradient", "sub"}
_PART_BY_PART |= {"cumsum", "dynamic_slice", "dynamic_update_slice"}


def _divide(x: Pair, y: Pair) -> Array:
    scale = lax.stop_gradient(jnp.maximum(abs(y[0]), abs(y[1])))  # So that no square overflows.
    c, d = y[0] / scale, y[1] / scale
    size = y[0] * c + y[1] * d
    return lax.complex((x[0] * c + x[1] * d) / size, (x[1] * c - x[0] * d) / size)


def _size(x: Pair) -> Array:
    """At zero its gradient is zero, as JAX's is."""
    scale = lax.stop_gradient(jnp.maximum(abs(x[0]), abs(x[1])))
    plain = (scale > 0) & (scale < jnp.inf)
    a, b = (jnp.where(plain, part / jnp.where(plain, scale, 1), 1) for part in x)
    return scale * jnp.sqrt(a * a + b * b)


_FORMULAS: dict[str, Callable[..., Array]] = {
    "abs": _size,
    "conj": lambda x: lax.complex(x[0], -x[1]),
    "div": _divide,
    "exp": lambda x: lax.complex(jnp.exp(x[0]) * jnp.cos(x[1]), jnp.exp(x[0]) * jnp.sin(x[1])),
}


def as_reals(program: Program) -> Program:
    """Each complex node that has a rule here becomes `complex(real, imaginary)`.

    Its users take the two from there, so unless one of them has no rule, the node itself is unused.
    """
    return program.rewritten(_as_pair)


def _as_pair(one: Node, _: Node) -> Node | None:
    if one.op == "convert_element_type" and _is_complex(one):
        real = jnp.finfo(one.dtype).dtype
        return apply(lambda x: lax.complex(*(p.astype(real) for p in x)), _parts(one.operands[0]))
    if not any(map(_is_complex, one.operands)):
        return None
    if one.op == "square" or (one.op == "integer_pow" and one.params["y"] == 2):
        one = apply(lax.mul, *one.operands * 2, source=one.source)
    if one.op in _FORMULAS:
        return apply(_FORMULAS[one.op], *map(_parts, one.operands), source=one.source)
    if one.op not in (*_PART_BY_PART, "dot_general", "mul"):
        return None

    real = one.type.update(dtype=jnp.finfo(one.dtype).dtype)
    if one.op in _PART_BY_PART:
        parts = [_parts(o) if _is_complex(o) else (o, o) for o in one.operands]
        return apply(lax.complex, *(rebuilt(one, side, real) for side in zip(*parts, strict=True)))

    def times(x: Node, y: Node) -> Node:
        if x.is_constant(0) or y.is_constant(0):
            return constant(0, real)
        dtypes = {
            n: real.dtype for n in ("out_dtype", "preferred_element_type") if one.params.get(n)
        }
        return rebuilt(one, [x, y], real, **dtypes)

    (a, b), (c, d) = map(_parts, one.operands)
    terms = times(a, c), times(b, d), times(a, d), times(b, c)
    return apply(lambda ac, bd, ad, bc: lax.complex(ac - bd, ad + bc), *terms)


def _parts(one: Node) -> Pair:
    if one.op == "constant" or not _is_complex(one):
        real = one.type.update(dtype=jnp.finfo(one.dtype).dtype) if _is_complex(one) else one.type
        if one.op != "constant":
            return one, constant(0, real)
        return constant(one.value.real, real), constant(one.value.imag, real)
    return apply(lambda z: (lax.real(z), lax.imag(z)), one)


def _is_complex(one: Node) -> bool:
    return jnp.issubdtype(one.dtype, jnp.complexfloating)
