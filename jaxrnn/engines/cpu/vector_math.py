"""Vector code for JAX's elementwise primitives. NaN passes through, as it does in XLA."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxrnn.engines.cpu.code import Vector

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**12) / 2**12  # Few bits, so its product with an exponent is exact.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127

# (eʳ − 1 − r) / r² for |r| ≤ ½ ln 2: the Taylor series, economised to degree 4.
_SERIES = Polynomial([1 / math.factorial(k + 2) for k in range(12)])
_FIT = Chebyshev.interpolate(_SERIES, 4, domain=[-_LN2 / 2, _LN2 / 2])
_COEFFICIENTS = _FIT.convert(kind=Polynomial).coef.astype(np.float32).tolist()


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _split_exp(x: Vector, *, shift: int = 0) -> tuple[Vector, Vector]:
    """Returns `2ⁿ⁺ˢʰⁱᶠᵗ` and `q` such that `eˣ = 2ⁿ (1 + q)`, for n + shift in [−127, 128].

    At the two ends of that range the power is exactly 0 and infinity.
    """
    # Adding 1.5 × 2²³ rounds to an integer, and leaves it in the low bits of the mantissa. From
    # there, with the bias added too, one shift makes it an exponent.
    rounder = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS + shift
    rounded = x * (1 / _LN2) + rounder
    n = rounded - rounder
    r = x - n * _LN2_HIGH - n * (_LN2 - _LN2_HIGH)
    tail: Any = functools.reduce(lambda total, c: total * r + c, reversed(_COEFFICIENTS))
    return rounded.shift_bits_left(_MANTISSA_BITS), r * r * tail + r


def exp(x: Vector) -> Vector:
    half_power, q = _split_exp(_clamp(x, -87.5, 89), shift=-1)  # 2¹²⁸ overflows before eˣ does.
    return half_power * (2 * q + 2)


def logistic(x: Vector) -> Vector:
    """1 / (1 + e⁻ˣ). The form with tanh is faster, but is exactly 0 from x = −16 on."""
    power, q = _split_exp(_clamp(-x, -88, 89))
    return 1 / (power * (q + 1) + 1)


def tanh(x: Vector) -> Vector:
    """m / (m + 2) with m = e²ˣ − 1, which keeps its precision near 0."""
    power, q = _split_exp(_clamp(x + x, -20, 20))
    m = power * q + (power - 1)
    return m / (m + 2)


def _integer_pow(x: Vector, y: int) -> Vector:
    power = functools.reduce(operator.mul, [x] * abs(y), x.code.splat(1, x.lanes))
    return power if y >= 0 else 1 / power


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "abs": lambda x: x.intrinsic("fabs"),
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "copy": lambda x: x,
    "div": operator.truediv,
    "eq": Vector.equals,
    "exp": exp,
    "ge": operator.ge,
    "gt": operator.gt,
    "integer_pow": _integer_pow,
    "le": operator.le,
    "logistic": logistic,
    "lt": operator.lt,
    "max": lambda x, y: x.intrinsic("maximum", y),
    "min": lambda x, y: x.intrinsic("minimum", y),
    "mul": operator.mul,
    "ne": Vector.differs,
    "neg": Vector.__neg__,
    "not": Vector.__invert__,
    "or": operator.or_,
    "select_n": lambda which, if_false, if_true: which.select(if_true, if_false),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "square": lambda x: x * x,
    "sub": operator.sub,
    "tanh": tanh,
}
"""By the name of the primitive. A cell that uses any other runs on the scan."""
