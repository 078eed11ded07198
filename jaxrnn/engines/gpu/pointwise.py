"""A step's elementwise math, on tiles."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.graphs.elementary import bare
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.products import value_side
from jaxrnn.graphs.program import Program, Rate
from jaxrnn.graphs.vocabulary import MOVES, Unsupported, lane_dtype, precisions

_AS_IN_LAX = """
    abs add clamp cos div eq exp ge gt le log logistic lt max min mul ne neg rsqrt select_n
    sign sin sqrt square sub tanh
"""

_ALLOW_TF32 = ("DEFAULT", "HIGH")
_PRECISIONS = {
    "bfloat16": (*_ALLOW_TF32, "HIGHEST", "BF16_BF16_F32"),
    "float16": (*_ALLOW_TF32, "HIGHEST", "F16_F16_F32"),
    "float32": (*_ALLOW_TF32, "TF32_TF32_F32"),
}


def _convert(x: Array) -> Array:
    """From truth values to floats, or the other way."""
    return x.astype(jnp.float32) if x.dtype == bool else x != 0


def _integer_pow(x: Array, power: int) -> Array:
    """Mosaic has only the powers above 1."""
    if power < 0:
        return 1 / _integer_pow(x, -power)
    return jnp.ones_like(x) if power == 0 else x if power == 1 else lax.integer_pow(x, power)


OPERATIONS: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "convert": _convert,
    "integer_pow": _integer_pow,
    "not": lambda x: _convert(x) == 0,  # Mosaic cannot invert single bits.
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
} | {name: getattr(lax, name) for name in _AS_IN_LAX.split()}
"""By the name of the primitive: those that Mosaic GPU compiles."""

_WITHOUT_CODE = {*MOVES, "convert_element_type", "stop_gradient"}


def check_operations(program: Program) -> None:
    """Raises `Unsupported`, naming the user's own operation, unless the kernel has them all."""
    rates = bare(program).rates()
    for one in (one for one, rate in rates.items() if rate is not Rate.CALL and one.operands):
        if value_side(one, rates) is not None:
            dtype = one.operands[0].dtype.name
            if wrong := [name for name in precisions(one) if name not in _PRECISIONS[dtype]]:
                raise Unsupported(
                    f"the GPU kernel has no matmul precision {wrong[0].lower()} for {dtype}"
                )
        elif one.op not in {*OPERATIONS, *_WITHOUT_CODE} or lane_dtype(one) == "int32":
            raise Unsupported.using(one, "which the GPU kernel lacks")


def compute(
    one: Node, operands: list[list[Array]], hidden: int, shape: tuple[int, int]
) -> list[Array]:
    """A node's tiles, one for each `hidden` of its values. A scalar fills one."""
    count = max(1, one.size // hidden)
    match one.op:
        case "constant":
            filled = jnp.full(shape, one.value, jnp.float32)
            return [filled != 0 if one.dtype == bool else filled] * count
        case "join":
            return [tile for operand in operands for tile in operand]
        case "part":
            return operands[0][one.params["start"] // hidden :][:count]
        case "splat":
            return operands[0] * count
    return [OPERATIONS[one.op](*tiles, **one.params) for tiles in zip(*operands, strict=True)]
