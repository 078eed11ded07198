"""Compares the gradients of any function with those of a reference, and with its slopes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxrnn import checks
from jaxrnn.gradcheck.differences import gradients_of, slope_errors

# By the width of the narrowest float, as a share of a gradient's largest value.
_TOLERANCES = {2: 5e-2, 4: 1e-4, 8: 1e-9}


class GradientRow(NamedTuple):
    """The relative errors of one array's gradient. NaN is a mismatch."""

    name: str
    shape: tuple[int, ...]
    against_autodiff: float
    against_differences: float | None
    ok: bool


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport:
    """A row for each weight, input and carry. It prints as a table."""

    rows: Sequence[GradientRow]

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    def __repr__(self) -> str:
        lines = [["gradient of", "shape", "vs jax.grad", "vs differences", ""]]
        for name, shape, *errors, ok in self.rows:
            shown = ("-" if error is None else f"{error:.1e}" for error in errors)
            lines.append([name, str(shape), *shown, "ok" if ok else "WRONG"])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def compare_gradients(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    operands: dict[str, Any],
    *,
    in_float64: Sequence[Callable[..., Any]] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    differences: bool = True,
) -> GradientReport:
    """As `check_gradients`, for any function with a hand-derived gradient.

    Args:
        function: Takes `operands` by name, and returns a pytree of arrays.
        reference: The same function in plain JAX.
        operands: Pytrees of arrays. Those that are neither floating nor complex are held fixed.
        in_float64: Stand-ins for those two, if they take no float64.
    """
    named, structure = jax.tree.flatten_with_path(tuple(operands.values()))
    names = [list(operands)[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in named]
    leaves = [checks.as_leaf(name, leaf) for name, (_, leaf) in zip(names, named, strict=True)]
    if traced := [n for n, leaf in zip(names, leaves, strict=True) if isinstance(leaf, Tracer)]:
        raise TypeError(
            f"`{traced[0]}` is traced, and gradients are compared on the host. Check them outside "
            "`jit`, `grad` and `vmap`."
        )
    if not (moving := [index for index, leaf in enumerate(leaves) if _is_inexact(leaf)]):
        raise ValueError(f"There is no gradient to check: none of {list(operands)} holds a float.")
    primals = [_as_real(leaves[index]) for index in moving]
    if tolerance is None:
        tolerance = _TOLERANCES[max(2, min(primal.dtype.itemsize for primal in primals))]
    tolerance = checks.not_negative("tolerance", tolerance)

    def flat(function: Callable[..., Any]) -> Callable[..., list[Any]]:
        def call(arrays: list[Any]) -> list[Any]:
            given = list(leaves)
            for index, array in zip(moving, arrays, strict=True):
                given[index] = lax.complex(*array) if jnp.iscomplexobj(leaves[index]) else array
            results = function(**dict(zip(operands, structure.unflatten(given), strict=True)))
            return [_as_real(result) for result in jax.tree.leaves(results) if _is_inexact(result)]

        return jax.jit(call)

    rng, slopes, allowed = checks.as_generator(seed), [None] * len(primals), 0.0
    with jax.default_matmul_precision("highest"):
        cotangents = [rng.standard_normal(r.shape) for r in jax.eval_shape(flat(function), primals)]
        got, expected = (gradients_of(flat(f), primals, cotangents) for f in (function, reference))
        if checks.boolean("differences", differences):
            wide, plain = map(flat, in_float64 or (function, reference))
            slopes, allowed = slope_errors(wide, plain, primals, cotangents, rng)

    rows = []
    for index, error, slope in zip(moving, _errors(got, expected), slopes, strict=True):
        ok = error <= tolerance and (slope is None or slope <= allowed)
        rows.append(GradientRow(names[index], leaves[index].shape, error, slope, ok))
    if not (report := GradientReport(rows)).ok:
        limits = f"{tolerance:.0e} against jax.grad"
        limits += f", {allowed:.0e} against differences" if differences else ""
        raise AssertionError(f"Gradients do not match (allowed: {limits}).\n{report}")
    return report


def _is_inexact(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _as_real(array: Array) -> Array:
    return jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else array


def _errors(got: list[np.ndarray], expected: list[np.ndarray]) -> Iterator[float]:
    sizes = [np.abs(gradient).max(initial=0) for gradient in expected]
    # A gradient that cancels to nothing is left with the rounding of the large ones.
    floor = 1e-2 * max(filter(np.isfinite, sizes), default=0) + np.finfo(float).tiny
    for one, other, size in zip(got, expected, sizes, strict=True):
        with np.errstate(invalid="ignore"):
            yield float(np.abs(one - other).max(initial=0) / max(size, floor))
