"""Holds hand-derived gradients against autodiff and against finite differences."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import ArrayLike

from jaxrnn import checks
from jaxrnn.layers import Layer
from jaxrnn.sequence import scan

# By the width of the narrowest float, as a share of a gradient's largest value.
_TOLERANCES = {2: 5e-2, 4: 1e-4, 8: 1e-9}
_DIFFERENCE_TOLERANCE = 1e-5
_DIRECTIONS = 2
_STEPS = (1e-6, 1e-8, 1e-4)  # The next is tried if one is spoilt by a kink, or by rounding.
_JITTER = 1e-3  # Moves off the kinks that zeros sit on, such as relu's at a zero carry.


class GradientRow(NamedTuple):
    """The relative errors of one array's gradient. NaN is a mismatch."""

    name: str
    shape: tuple[int, ...]
    against_autodiff: float
    against_differences: float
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
            lines.append([name, str(shape), *(f"{e:.1e}" for e in errors), "ok" if ok else "WRONG"])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def check_gradients(
    layer: Layer,
    inputs: ArrayLike,
    *,
    seed: int = 0,
    tolerance: float | None = None,
    **scan_options: Any,
) -> GradientReport:
    """Checks the gradients of `scan(layer, inputs, **scan_options)`, with random cotangents.

    They are held against `jax.grad` of `implementation="autodiff"`, and against finite differences.
    The second catches what autodiff gets wrong too, such as an activation with a faulty
    `custom_jvp`. It runs in float64, and so on the scan. Keep the inputs small: among millions of
    values, rounding may put one on the other side of a kink.

    Args:
        layer: A cell, `Reversed`, `Bidirectional` or `Stack`.
        inputs: As for `scan`.
        seed: For the cotangents and the directions of the differences.
        tolerance: The error allowed against autodiff, as a share of a gradient's largest value. By
            default 1e-4 for float32, 1e-9 for float64 and 0.05 for 16 bits.
        **scan_options: For `scan`. Pass `implementation="kernel"` to be sure of checking that.

    Returns:
        A report that prints a row per weight, input and carry.

    Raises:
        AssertionError: With that table, if a gradient does not match.

    Examples:
        >>> import jaxrnn
        >>> cell = jaxrnn.GRUCell.init(jax.random.key(0), 3, 4)
        >>> [row.name for row in check_gradients(cell, jnp.ones((2, 5, 3))).rows]
        ['layer.w_x', 'layer.w_h', 'layer.b_x', 'layer.b_h', 'inputs', 'initial_carry']
    """
    checks.check_known_options(
        "`check_gradients`", scan_options, inspect.signature(scan).parameters
    )
    final, _ = jax.eval_shape(lambda: scan(layer, inputs, **scan_options))  # It checks them, too.
    carry = scan_options.pop("initial_carry", None)

    def as_given(final: Any, given: Any) -> Any:
        return checks.as_floats("initial_carry", given)

    def run(layer: Layer, inputs: Any, initial_carry: Any, **options: Any) -> Any:
        return scan(layer, inputs, initial_carry=initial_carry, **scan_options | options)

    operands = {
        "layer": layer,
        "inputs": checks.as_floats("inputs", inputs),
        "initial_carry": jax.tree.map(jnp.zeros_like, final)
        if carry is None
        else jax.tree.map(as_given, final, carry),
    }
    wide = {"implementation": "xla"} if scan_options.get("implementation") == "kernel" else {}
    return compare_gradients(
        run,
        functools.partial(run, implementation="autodiff"),
        operands,
        in_float64=functools.partial(run, **wide),
        seed=seed,
        tolerance=tolerance,
    )


def compare_gradients(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    operands: dict[str, Any],
    *,
    in_float64: Callable[..., Any] | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> GradientReport:
    """As `check_gradients`, for any function with a hand-derived gradient.

    Args:
        function: Takes `operands` by name, and returns a pytree of floating arrays.
        reference: The same function in plain JAX.
        operands: Pytrees of floating arrays.
        in_float64: What finite differences call, if `function` takes no float64.
    """
    named, structure = jax.tree.flatten_with_path(tuple(operands.values()))
    names = [list(operands)[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in named]
    primals = [checks.as_floats(name, leaf) for name, (_, leaf) in zip(names, named, strict=True)]
    if traced := [n for n, p in zip(names, primals, strict=True) if isinstance(p, Tracer)]:
        raise TypeError(
            f"`{traced[0]}` is traced, and gradients are compared on the host. Check them outside "
            "`jit`, `grad` and `vmap`."
        )
    if tolerance is None:
        tolerance = _TOLERANCES[max(2, min(primal.dtype.itemsize for primal in primals))]
    tolerance = checks.not_negative("tolerance", tolerance)

    def flat(function: Callable[..., Any]) -> Callable[..., list[Any]]:
        def call(arrays: list[Any]) -> list[Any]:
            arguments = dict(zip(operands, structure.unflatten(arrays), strict=True))
            return jax.tree.leaves(function(**arguments))

        return jax.jit(call)

    rng = checks.as_generator(seed)
    with jax.default_matmul_precision("highest"):
        cotangents = [rng.standard_normal(r.shape) for r in jax.eval_shape(flat(function), primals)]
        got, expected = (_gradients(flat(f), primals, cotangents) for f in (function, reference))
        with jax.enable_x64():
            wide = flat(in_float64 or function)
            differences = list(_difference_errors(wide, primals, cotangents, rng))

    errors = zip(names, primals, _errors(got, expected), differences, strict=True)
    report = GradientReport(
        [
            GradientRow(name, primal.shape, a, b, a <= tolerance and b <= _DIFFERENCE_TOLERANCE)
            for name, primal, a, b in errors
        ]
    )
    if not report.ok:
        raise AssertionError(
            f"Gradients do not match (allowed: {tolerance:.0e} against jax.grad, "
            f"{_DIFFERENCE_TOLERANCE:.0e} against differences).\n{report}"
        )
    return report


def _gradients(function: Any, primals: list[Any], cotangents: list[Any]) -> list[np.ndarray]:
    @jax.jit
    def gradients(primals: list[Any], cotangents: list[Any]) -> list[Any]:
        results, pull_back = jax.vjp(function, primals)
        return pull_back([d.astype(r.dtype) for d, r in zip(cotangents, results, strict=True)])[0]

    return [np.asarray(gradient, np.float64) for gradient in gradients(primals, cotangents)]


def _errors(got: list[np.ndarray], expected: list[np.ndarray]) -> Iterator[float]:
    sizes = [np.abs(gradient).max(initial=0) for gradient in expected]
    # A gradient that cancels to nothing is left with the rounding of the large ones.
    floor = 1e-2 * max(filter(np.isfinite, sizes), default=0) + np.finfo(float).tiny
    for one, other, size in zip(got, expected, sizes, strict=True):
        with np.errstate(invalid="ignore"):
            yield float(np.abs(one - other).max(initial=0) / max(size, floor))


def _difference_errors(
    function: Any, primals: list[Any], cotangents: list[Any], rng: np.random.Generator
) -> Iterator[float]:
    """For each primal, the worst error of the slope along some random directions."""
    point = [np.asarray(p, np.float64) + _JITTER * rng.standard_normal(p.shape) for p in primals]
    gradients = _gradients(function, point, cotangents)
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
        for step in _STEPS:
            with np.errstate(invalid="ignore"):
                errors.append(error(index, direction, step))
            if errors[-1] <= _DIFFERENCE_TOLERANCE:
                break
        return min(errors)

    for index in range(len(point)):
        yield float(np.max([least_error(index) for _ in range(_DIRECTIONS)]))
