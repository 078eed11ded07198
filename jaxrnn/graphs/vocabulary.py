"""The operations that a CPU kernel can do to values that vary. JAX does all others."""

import jax.numpy as jnp

from jaxrnn.graphs.nodes import Node, dependents, inputs, ordered
from jaxrnn.graphs.rules import CUSTOM_CALLS, inlined
from jaxrnn.graphs.simplifying import rebuilt
from jaxrnn.graphs.tracing import line_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PLACEMENTS = _names("pvary reshard sharding_constraint")
"""They only say which device holds what."""

MOVES = PLACEMENTS | _names(
    "broadcast_in_dim concatenate copy pad reshape rev slice split squeeze stack tile "
    "transpose unstack"
)
"""They only say which value goes where."""

_COMPARISONS = _names("eq ge gt le lt ne")
_ARITHMETIC = _COMPARISONS | _names("abs add add_any clamp max min mul neg sign square sub")
ELEMENTWISE = {
    "bool": _names("and eq ne not or xor"),
    "int32": _ARITHMETIC | _names("and div not or rem xor"),
    "float32": _ARITHMETIC
    | _names(
        "acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh div erf erfc exp exp2 expm1 "
        "floor integer_pow is_finite log log1p log2 logistic one_minus_square polynomial pow rem "
        "round rsqrt sin sinh sqrt tan tanh"
    ),
}
"""By the dtype of their operands. Floats of 16 bits are computed as float32, and then rounded."""

COPIES = _names("bitcast_convert_type name stop_gradient")  # To a kernel, which keeps only bits.
_ON_ANY_DTYPE = MOVES | COPIES | _names("convert_element_type select_n")
_DERIVED = {  # `elementary` writes these in terms of the others.
    "bool": _names("max min"),
    "int32": _names("integer_pow"),
    "float32": _names("dot_general"),
}
FOLDS = {
    "cummax": "max",
    "cummin": "min",
    "cumprod": "mul",
    "cumsum": "add",
    "reduce_and": "min",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_prod": "mul",
    "reduce_sum": "add",
}
"""Each combines the values along some axes, by this operation."""

SCATTERS = {"scatter": "set"} | {f"scatter-{how}": how for how in _names("add max min mul sub")}
"""What each does to a value of the table."""

_FLOATS = ("float32", "bfloat16", "float16")


class Unsupported(Exception):
    """A kernel cannot run this call, for the reason given. The scan can."""

    @classmethod
    def using(cls, one: Node, why: str = "which the kernel lacks") -> "Unsupported":
        return cls(f"the step uses `{one.op}`{line_of(one)}, {why}")

    def for_caller(self) -> NotImplementedError:
        """The error for a caller who insists on the kernel."""
        return NotImplementedError(
            f'`implementation="kernel"` cannot run this call: {self}. '
            'With `implementation="auto"` it runs as a `lax.scan`.'
        )


def is_floating(one: Node) -> bool:
    return jnp.issubdtype(one.dtype, jnp.floating)


def is_inexact(one: Node) -> bool:
    return jnp.issubdtype(one.dtype, jnp.inexact)


def lane_dtype(one: Node) -> str:
    """How a kernel holds a node's values."""
    return "float32" if one.dtype.name in _FLOATS else one.dtype.name


def is_cheap(one: Node) -> bool:
    """Whether it is elementwise, so that computing it again is no dearer than saving it."""
    if one.op in CUSTOM_CALLS:
        return all(map(is_cheap, body(one)))
    return one.op in _ON_ANY_DTYPE or any(one.op in names for names in ELEMENTWISE.values())


def body(one: Node) -> list[Node]:
    """The operations that a custom call does to its operands."""
    arguments = inputs("argument", (operand.type for operand in one.operands))
    nodes = ordered(inlined([rebuilt(one, arguments)]))
    varying = dependents(nodes, arguments)
    return [inner for inner in nodes if inner in varying and inner.operands]


def objection(one: Node) -> Unsupported | None:
    """Why a kernel cannot compute a node from its operands, if it cannot."""
    if one.op in CUSTOM_CALLS:
        return next(filter(None, map(objection, body(one))), None)
    if strange := [n.dtype for n in (*one.operands, one) if lane_dtype(n) not in ELEMENTWISE]:
        is_float = jnp.issubdtype(strange[0], jnp.floating)
        taken = f"{', '.join(_FLOATS)}, not {strange[0]}" if is_float else f"no {strange[0]}"
        return Unsupported.using(one, f"and the kernel takes {taken}")
    return None if _is_known(one) else Unsupported.using(one)


def precisions(dot: Node) -> list[str]:
    """The names of a `dot_general`'s precisions, or of its algorithm."""
    given = dot.params["precision"] or ()
    return [
        getattr(each, "name", str(each)) for each in (given if type(given) is tuple else [given])
    ]


def _is_known(one: Node) -> bool:
    op, dtypes = one.op, {lane_dtype(operand) for operand in one.operands}
    if op == "gather" or (op == "scatter" and one.params["update_jaxpr"] is None):
        return True
    if op in SCATTERS:
        return SCATTERS[op] in ELEMENTWISE[lane_dtype(one)]
    if op == "bitcast_convert_type":
        return one.dtype.itemsize == one.operands[0].dtype.itemsize == 4
    if op in _ON_ANY_DTYPE or op in FOLDS or op in ("argmax", "argmin", "pow"):
        return True
    return len(dtypes) == 1 and any(op in ELEMENTWISE[d] | _DERIVED[d] for d in dtypes)
