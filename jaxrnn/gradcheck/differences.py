"""Holds a function's gradients against central differences. It takes and returns real arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

_DIRECTIONS = 2
_JITTER = 1e-3  # Moves off the kinks that zeros sit on, such as relu's at a zero carry.


class _Precision(NamedTuple):
    steps: tuple[float, ...]  # The next is tried if one is spoilt by a kink, or by rounding.
    tolerance: float


# By the width of the narrowest float to which the function rounds what it is given.
_PRECISIONS = {
    8: _Precision((1e-6, 1e-8, 1e-4), 1e-5),
    4: _Precision((1e-3, 1e-4, 1e-2), 5e-3),
    2: _Precision((3e-2, 1e-2, 1e-1), 0.25),
}


def gradients_of(function: Any, primals: list[Any], cotangents: list[Any]) -> list[np.ndarray]:
    @jax.jit
    def gradients(primals: list[Any], cotangents: list[Any]) -> list[Any]:
        results, pull_back = jax.vjp(function, primals)
        return pull_back([d.astype(r.dtype) for d, r in zip(cotangents, results, strict=True)])[0]

    return [np.asarray(gradient, np.float64) for gradient in gradients(primals, cotangents)]


def slope_errors(
    function: Any, plain: Any, primals: list[Any], cotangents: list[Any], rng: np.random.Generator
) -> tuple[list[float], float]:
    """For each primal, the worst error of the slope along some random directions; and its limit.

    `plain` is the function in plain JAX, which shows whether it rounds to a narrower float.
    """

    def jittered(primal: np.ndarray) -> np.ndarray:
        noise = _JITTER * rng.standard_normal(primal.shape)
        return primal + np.where(primal == 0, abs(noise), noise)  # A count may not be negative.

    with jax.enable_x64():
        point = [jittered(np.asarray(primal, np.float64)) for primal in primals]
        width = min(_roundings(jax.make_jaxpr(plain)(point).jaxpr), default=8)
        precision = _PRECISIONS[max(2, width)]
        return list(_errors(function, point, cotangents, rng, precision)), precision.tolerance


def _roundings(jaxpr: Jaxpr) -> Iterator[int]:
    """The width of each float that is made from a float64."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "convert_element_type":
            before: Any = equation.invars[0].aval
            after = equation.params["new_dtype"]
            wide = before.dtype in (np.float64, np.complex128) and not before.weak_type
            if wide and jnp.issubdtype(after, jnp.inexact):
                yield jnp.finfo(after).bits // 8
    for inner in subjaxprs(jaxpr):
        yield from _roundings(inner)


def _errors(
    function: Any,
    point: list[np.ndarray],
    cotangents: list[Any],
    rng: np.random.Generator,
    precision: _Precision,
) -> Iterator[float]:
    gradients = gradients_of(function, point, cotangents)
    norms = [float(np.linalg.norm(gradient)) for gradient in gradients]
    floor = 1e-3 * max(filter(np.isfinite, norms), default=0) + np.finfo(float).tiny

    def error(index: int, direction: np.ndarray, step: float) -> float:
        above, below = (
            jax.device_get(function([*point[:index], moved, *point[index + 1 :]]))
            for moved in (point[index] + step * direction, point[index] - step * direction)
        )
        rise = sum(np.vdot(a - b, d) for a, b, d in zip(above, below, cotangents, strict=True))
        # The norm of a gradient is the typical size of its slope along a random direction.
        slope = np.vdot(gradients[index], direction)
        return float(abs(rise / (2 * step) - slope) / max(norms[index], floor))

    def least_error(index: int) -> float:
        direction, errors = rng.standard_normal(point[index].shape), []
        for step in precision.steps:
            with np.errstate(invalid="ignore"):
                errors.append(error(index, direction, step))
            if errors[-1] <= precision.tolerance:
                break
        return min(errors)

    for index in range(len(point)):
        yield float(np.max([least_error(index) for _ in range(_DIRECTIONS)]))
