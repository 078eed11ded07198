"""One JAX primitive, under which a kernel is only a faster lowering of a scan.

The primitive carries an `Op`. Its type, its derivatives and its value on every platform come from
`Op.scan`. Only lowering looks at `Op.lowerings`, so no transform can meet a kernel that it does
not understand.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from jaxrnn.engines import sharding
from jaxrnn.engines.choices import ASKED_FOR, EngineChoice
from jaxrnn.engines.common import Unsupported

BatchAxes = tuple[int | None, ...]
PyTreeDef = Any


class Lowering(NamedTuple):
    """How one platform runs an op. Both are the same function as `Op.scan`.

    Attributes:
        scan: In plain JAX, arranged for this platform.
        kernel: For one device. It may raise `Unsupported`.
        reason: Why there is no kernel, if there is none.
    """

    scan: Callable[..., Any]
    kernel: Callable[..., Any] | None = None
    reason: str = ASKED_FOR


@dataclasses.dataclass(frozen=True, repr=False)
class Op:
    """A function of a cell and other pytrees, whose rows are independent.

    Attributes:
        name: What a jaxpr shows.
        scan: The definition, in plain JAX. It returns a tuple.
        in_axes: Per argument, the first batch axis of its arrays, or `None` for weights.
        out_axes: The same per result. A result without batch axes is a sum over the batch.
        lowerings: Takes the name of a platform. Without it, all of them run `scan`.
        insist: Whether it is an error for no kernel to run.
        transpose: For an op that is linear in its last arguments: takes the other arguments and
            the cotangents of the results, and returns the cotangents of the last arguments. The
            cotangent of a result that nothing uses is an `ad.Zero`.
    """

    name: str
    scan: Callable[..., Any]
    in_axes: BatchAxes
    out_axes: BatchAxes
    lowerings: Callable[[str], Lowering] | None = None
    insist: bool = False
    transpose: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        results = _op_p.bind(*leaves, op=self, tree=tree)
        return _trace(self, tree, *map(jax.typeof, leaves)).tree.unflatten(results)

    def hides_operands(self, *args: Any) -> bool:
        """Whether the scan closes over traced values, which the primitive's rules would miss."""
        leaves, tree = jax.tree.flatten(args)
        return _trace(self, tree, *map(jax.typeof, leaves)).closes_over_tracers

    def lowering(self, platform: str) -> Lowering:
        if self.lowerings is None:
            return Lowering(self.scan, reason="no kernel does this work")
        return self.lowerings(platform)

    def __repr__(self) -> str:
        return self.name


def _flat(function: Callable[..., Any], tree: PyTreeDef) -> Callable[..., list[Array]]:
    return lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves)))


class _Results(NamedTuple):
    types: list[Any]
    tree: PyTreeDef
    closes_over_tracers: bool


@functools.lru_cache(maxsize=256)
def _trace(op: Op, tree: PyTreeDef, *types: Any) -> _Results:
    jaxpr, shapes = jax.make_jaxpr(op.scan, return_shape=True)(*tree.unflatten(types))
    tracers = any(isinstance(constant, Tracer) for constant in jaxpr.consts)
    return _Results(jaxpr.out_avals, jax.tree.structure(shapes), tracers)


def _per_leaf(axes: BatchAxes, trees: Sequence[Any]) -> list[int | None]:
    return [axis for axis, tree in zip(axes, trees, strict=True) for _ in jax.tree.leaves(tree)]


# Derivatives


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, op: Op, tree: PyTreeDef) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def scan(moved: dict[int, Array]) -> list[Array]:
        return _flat(op.scan, tree)(*(dict(enumerate(primals)) | moved).values())

    return jax.jvp(scan, ({i: primals[i] for i in moving},), ({i: tangents[i] for i in moving},))


def _transpose(cotangents: Sequence[Any], *leaves: Any, op: Op, tree: PyTreeDef) -> list[Any]:
    assert op.transpose is not None
    types = [leaf.aval if ad.is_undefined_primal(leaf) else jax.typeof(leaf) for leaf in leaves]
    d_results = _trace(op, tree, *types).tree.unflatten(cotangents)
    known = [None if ad.is_undefined_primal(leaf) else leaf for leaf in leaves]
    d_linear = jax.tree.leaves(op.transpose(tree.unflatten(known), d_results))
    d_leaves = [None] * (len(leaves) - len(d_linear)) + d_linear
    return [d if value is None else None for d, value in zip(d_leaves, known, strict=True)]


# Batching


def _batch(
    axis: Any, leaves: Sequence[Array], mapped: Sequence[int | None], *, op: Op, tree: PyTreeDef
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in mapped):
        results = _op_p.bind(*leaves, op=op, tree=tree)
        return results, [None] * len(results)

    in_axes = _per_leaf(op.in_axes, tree.unflatten(leaves))
    weights_mapped = any(
        a is None and dim is not None for a, dim in zip(in_axes, mapped, strict=True)
    )
    if weights_mapped or None in op.out_axes:
        op = _stacked(op)
        in_axes, out_axes = [0] * len(leaves), (0,) * len(op.out_axes)
    else:  # The mapped axis is just one more batch axis.
        out_axes = op.out_axes

    def move(leaf: Array, dim: int | None, to: int | None) -> Array:
        if to is None:
            return leaf
        return jnp.moveaxis(
            batching.bdim_at_front(leaf, dim, axis.size, axis.explicit_mesh_axis), 0, to
        )

    results = op(*tree.unflatten(map(move, leaves, mapped, in_axes)))
    return jax.tree.leaves(results), _per_leaf(out_axes, results)


@functools.cache
def _stacked(op: Op) -> Op:
    """`op` over a new first axis of everything: the scan is vectorised and the kernel looped."""

    def shift(axes: BatchAxes) -> BatchAxes:
        return tuple(None if axis is None else axis + 1 for axis in axes)

    def lowerings(platform: str) -> Lowering:
        scan, kernel, reason = op.lowering(platform)
        looped = kernel and (lambda *args: lax.map(lambda one: kernel(*one), args))
        return Lowering(jax.vmap(scan), looped, reason)

    return dataclasses.replace(
        op,
        scan=jax.vmap(op.scan),
        in_axes=shift(op.in_axes),
        out_axes=shift(op.out_axes),
        lowerings=lowerings,
        transpose=op.transpose and jax.vmap(op.transpose),
    )


# Lowering


def _lower(context: Any, *operands: Any, op: Op, tree: PyTreeDef, platform: str) -> Any:
    scan, kernel, reason = op.lowering(platform)
    cell = type(tree.unflatten(operands)[0]).__name__

    def lower(function: Callable[..., Any], context: Any, engine: Any, reason: str = "") -> Any:
        marked = EngineChoice(cell, op.name, engine, reason).mark(function)
        return mlir.lower_fun(marked)(context, *operands)

    if kernel is not None:
        try:
            local = _on_each_device(context, _flat(kernel, tree))
            # Under `shard_map`, types say which axes they vary over, and Pallas trips over that.
            types = [aval.update(manual_axis_type=ManualAxisType()) for aval in context.avals_in]
            return lower(local, context.replace(avals_in=types), "kernel")
        except Unsupported as unsupported:
            if op.insist:
                raise unsupported.for_caller() from None
            reason = str(unsupported)
    return lower(_flat(scan, tree), context, "xla", reason)


def _on_each_device(context: Any, kernel: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Makes sure that the kernel sees one device's rows. XLA would gather the batch for it."""
    if context.module_context.lowering_parameters.for_export:
        raise Unsupported("an exported program cannot hold code made for this process")
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # Inside `shard_map` or `pmap`.
        local = all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        local = axes.num_devices == 1
    if local:
        return kernel
    if all(operand.sharding.mesh.are_all_axes_explicit for operand in context.avals_in):
        return sharding.per_shard(kernel, context.avals_in, context.avals_out)
    raise Unsupported("XLA cannot split it over Auto mesh axes; use Explicit axes or `shard_map`")


_op_p = Primitive("jaxrnn")
_op_p.multiple_results = True
# Callers are jitted, so this runs only under `disable_jit` and while `debug_nans` looks for a NaN.
_op_p.def_impl(lambda *leaves, op, tree: _flat(op.scan, tree)(*leaves))
_op_p.def_abstract_eval(lambda *types, op, tree: _trace(op, tree, *types).types)
ad.primitive_jvps[_op_p] = _jvp
ad.primitive_transposes[_op_p] = _transpose
batching.fancy_primitive_batchers[_op_p] = _batch
mlir.register_lowering(_op_p, functools.partial(_lower, platform="other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_op_p, functools.partial(_lower, platform=_platform), _platform)
