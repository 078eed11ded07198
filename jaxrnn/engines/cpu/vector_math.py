"""Vector code for JAX's elementwise primitives. NaN passes through, as it does in XLA."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxrnn.engines.cpu.values import ELEMENTS, Vector

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**12) / 2**12  # Few bits, so its product with an exponent is exact.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_SMALLEST = 2.0**-126  # XLA takes anything smaller for zero.


def _fit(function: Callable[[Any], Any], degree: int, low: float, high: float) -> list[float]:
    """The coefficients, lowest first, of a polynomial close to the best one on an interval."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return series.convert(kind=Polynomial).coef.astype(np.float32).tolist()


def _polynomial(x: Vector, coefficients: Sequence[Any]) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _abs(x: Vector) -> Vector:
    return x.intrinsic("fabs")


# Exponentials

# (eʳ − 1 − r) / r² for |r| ≤ ½ ln 2, from its Taylor series.
_EXP = _fit(Polynomial([1 / math.factorial(k + 2) for k in range(12)]), 4, -_LN2 / 2, _LN2 / 2)


def _reduced(x: Vector, *parts: float, shift: int = 0) -> tuple[Vector, Vector]:
    """Returns `2ⁿ⁺ˢʰⁱᶠᵗ` and a small `r` such that `x = n sum(parts) + r`.

    n + shift must lie in [−127, 128]. At its two ends the power is exactly 0 and infinity.
    """
    # Adding 1.5 × 2²³ rounds to an integer, and leaves it in the low bits of the mantissa. From
    # there, with the bias added too, one shift makes it an exponent.
    rounder = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS + shift
    rounded = x * (1 / sum(parts)) + rounder
    n = rounded - rounder
    r = functools.reduce(lambda rest, part: rest - n * part, parts, x)
    return rounded.on_bits("shl", _MANTISSA_BITS), r


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """Returns `2ⁿ⁻¹` and `q` such that `eˣ = 2ⁿ (1 + q)`. 2¹²⁸ overflows before eˣ does."""
    half_power, r = _reduced(x, _LN2_HIGH, _LN2 - _LN2_HIGH, shift=-1)
    # A step waits for this, so the terms are joined in a tree (Estrin's scheme), not in a chain.
    square, (a, b, c, d, e) = r * r, _EXP
    high = square * e + (r * d + c)
    return half_power, square * (square * high + (r * b + a)) + r


def exp(x: Vector) -> Vector:
    half_power, q = _split_exp(_clamp(x, -87.5, 89))
    return half_power * (2 * q + 2)


def expm1(x: Vector) -> Vector:
    half_power, q = _split_exp(_clamp(x, -20, 89))
    return half_power * (2 * q) + (half_power - 0.5) + (half_power - 0.5)


# σ and tanh divide anyway, so they take eʳ as (c + r) / (c − r). Here c = r coth(r / 2), which is
# even and needs few terms.
_COTH = [2, *_fit(Polynomial([1 / 6, -1 / 360, 1 / 15120]), 1, 0, (_LN2 / 2) ** 2)]


def logistic(x: Vector) -> Vector:
    """1 / (1 + e⁻ˣ). The form with tanh is faster, but is exactly 0 from x = −16 on."""
    power, r = _reduced(_clamp(x, -89, 88), -_LN2_HIGH, _LN2_HIGH - _LN2)
    c = _polynomial(r * r, _COTH)
    return (c + r) / (power * (c - r) + (c + r))


def tanh(x: Vector) -> Vector:
    """(e²ˣ − 1) / (e²ˣ + 1), arranged to keep its precision near 0 and never to pass 1."""
    # Where n is large, tanh is flat, so ln 2 need not come in two parts. This r is half of σ's.
    half_power, r = _reduced(((size := _abs(x)) > 10).select(10, size), _LN2 / 2, shift=-1)
    c = _polynomial(r * r, [term * 4**power / 2 for power, term in enumerate(_COTH)])
    above, below = ((half_power - 0.5).intrinsic("fma", c + r, term) for term in (r, c))
    return (above / below).on_bits("or_", x.on_bits("and_", -(2**31)))


# Logarithms

_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_LOG = _fit(lambda f: (math.log1p(f) - f) / f**2, 8, math.sqrt(0.5) - 1, math.sqrt(2) - 1)


def log(x: Vector) -> Vector:
    """n ln 2 + log(1 + f), where x = 2ⁿ (1 + f) and 1 + f lies between √½ and √2."""
    moved = x.on_bits("add", (_EXPONENT_BIAS << _MANTISSA_BITS) - _ROOT_HALF_BITS)
    f = moved.on_bits("and_", 2**_MANTISSA_BITS - 1).on_bits("add", _ROOT_HALF_BITS) - 1
    # In the low bits of 2²³, the exponent reads as a float.
    rounder = (_EXPONENT_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS
    n = moved.on_bits("lshr", _MANTISSA_BITS).on_bits("or_", rounder)
    n -= 2**_MANTISSA_BITS + _EXPONENT_BIAS
    y = f * f * _polynomial(f, _LOG) + n * (_LN2 - _LN2_HIGH) + f + n * _LN2_HIGH
    special = (x < 0).select(math.nan, (x < _SMALLEST).select(-math.inf, x))
    return ((x >= _SMALLEST) & (x < math.inf)).select(y, special)


def log1p(x: Vector) -> Vector:
    """The logarithm of 1 + x as rounded, plus the first-order effect of that rounding."""
    u = x + 1
    return log(u) + ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)


# The error function

_ERFC_LIMIT = 10  # From here on erfc is below the smallest float.


def _scaled_erfc(s: float) -> float:
    """erfc(x) eˣ² (x + 2), as a function of s = x / (x + 2). It is smooth, and lies near 1."""
    x = 2 * s / (1 - s)
    return math.erfc(x) * math.exp(x * x) * (x + 2)


_ERFC = _fit(lambda t: _scaled_erfc(t + 0.5), 10, -0.5, _ERFC_LIMIT / (_ERFC_LIMIT + 2) - 0.5)
_ERF = _fit(lambda square: math.erf(math.sqrt(square)) / math.sqrt(square), 6, 0, 1)


def erfc(x: Vector) -> Vector:
    size = _clamp(_abs(x), 0, _ERFC_LIMIT)
    # Rounding x² would spoil e⁻ˣ², so square the leading 12 bits exactly, and then the rest.
    high = size.on_bits("and_", -(2**12))
    gaussian = exp(-(high * high)) * exp((high - size) * (high + size))
    inverse = 1 / (size + 2)
    tail = gaussian * inverse * _polynomial(size * inverse - 0.5, _ERFC)
    return (x < 0).select(2 - tail, tail)


def erf(x: Vector) -> Vector:
    return (_abs(x) < 1).select(x * _polynomial(x * x, _ERF), 1 - erfc(x))


# The rest


def _integer_pow(x: Vector, power: int) -> Vector:
    product = functools.reduce(operator.mul, [x] * abs(power), x.code.splat(1, x.lanes))
    return product if power >= 0 else 1 / product


def _from_c(function: str) -> Callable[..., Vector]:
    return lambda x, *others: x.lane_by_lane(f"{function}f", *others)


# Rare in activations, so they are left to the C library, a value at a time.
_IN_C = "acos acosh asin asinh atan atan2 atanh cbrt cos cosh exp2 log2 pow sin sinh tan"

OPERATIONS: dict[str, Callable[..., Vector]] = {
    "abs": _abs,
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "bitcast": lambda x: x,
    "ceil": lambda x: x.intrinsic("ceil"),
    "clamp": lambda low, x, high: x.intrinsic("maximum", low).intrinsic("minimum", high),
    "div": operator.truediv,
    "eq": lambda x, y: ~(x ^ y) if x.boolean else x.equals(y),
    "erf": erf,
    "erfc": erfc,
    "exp": exp,
    "expm1": expm1,
    "floor": lambda x: x.intrinsic("floor"),
    "ge": operator.ge,
    "gt": operator.gt,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: _abs(x) < math.inf,
    "le": operator.le,
    "log": log,
    "log1p": log1p,
    "logistic": logistic,
    "lt": operator.lt,
    "max": lambda x, y: x.intrinsic("maximum", y),
    "min": lambda x, y: x.intrinsic("minimum", y),
    "mul": operator.mul,
    "narrow": lambda x, to: Vector.widen(x.code, x.narrow(ELEMENTS[to])),
    "ne": lambda x, y: x ^ y if x.boolean else x.differs(y),
    "neg": Vector.__neg__,
    "not": Vector.__invert__,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": operator.or_,
    "polynomial": lambda x, constant, *others: _polynomial(x, [constant, *others]),
    "rem": _from_c("fmod"),
    "round": lambda x, to_even: x.intrinsic("roundeven" if to_even else "round"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "select_n": lambda which, if_false, if_true: which.select(if_true, if_false),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "square": lambda x: x * x,
    "sub": operator.sub,
    "tanh": tanh,
    "xor": operator.xor,
} | {name: _from_c(name) for name in _IN_C.split()}
"""By the name of the primitive. They are those of the vocabulary, on floats and truth values."""
