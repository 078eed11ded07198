"""One JAX primitive, under which a kernel is only a faster lowering of a scan.

It carries an `Op`, whose type, derivatives and batching do not depend on the platform. Only
lowering looks for a kernel, so no transform can meet one that it does not understand.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import ManualAxisType

from jaxrnn.engines.choices import EngineChoice
from jaxrnn.graphs import evaluation
from jaxrnn.graphs.vocabulary import Unsupported

OnArrays = Callable[..., Sequence[Array]]
BatchAxes = list[int | None]


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Op(abc.ABC):
    """A function of arrays whose rows are independent. Its last operand is the live steps.

    Attributes:
        cell: The name that `which_engines` gives it, or `None` to leave it out.
        insist: Whether it is an error for no kernel to run.
        x64: Whether 64-bit types were on at the call. By the time a rule runs, they may not be.
        stacked: Over how many first axes of all arrays it is mapped, as for an ensemble's models.
    """

    cell: str | None
    insist: bool = False
    x64: bool
    stacked: int = 0

    @property
    @abc.abstractmethod
    def work(self) -> str:
        """What `which_engines` says that it does."""

    @abc.abstractmethod
    def batch_axes(self) -> tuple[BatchAxes, BatchAxes]:
        """The first batch axis of each operand and each result. `None` for a weight or a sum."""

    @abc.abstractmethod
    def types(self, live: Any) -> list[Any]:
        """Those of the results, given that of the live steps."""

    @abc.abstractmethod
    def define(self, *arrays: Array) -> Sequence[Array]:
        """One model's results in plain JAX, which JAX may differentiate."""

    def lowerings(self, platform: str) -> tuple[OnArrays, OnArrays | None, str]:
        """The scan for one model, and the kernel for all, or else the reason why there is none."""
        return self.define, None, "no kernel does this work"

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        return evaluation.jvp(self.for_models(self.define), primals, tangents)

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        """A linear function's transpose is its pullback, at any point."""
        linear = {i: ad.zeros_like_aval(o.aval) for i, o in enumerate(operands) if _is_linear(o)}

        def run(arrays: dict[int, Array]) -> list[Array]:
            return list(
                self.for_models(self.define)(*(dict(enumerate(operands)) | arrays).values())
            )

        (found,) = jax.vjp(run, linear)[1](list(map(ad.instantiate_zeros, cotangents)))
        return [found.get(index) for index in range(len(operands))]

    def pruned(self, used: list[bool]) -> tuple[Self, list[bool], list[bool]] | None:
        """An op with fewer results, and which operands and results it has kept."""
        return None

    def summed_apart(self, tokens: Any) -> OnArrays | None:
        """The same function with its sums left to JAX, if that pays for so many tokens a model."""
        return None

    def for_models(self, function: OnArrays) -> OnArrays:
        for _ in range(self.stacked):
            function = jax.vmap(function)
        return function

    def __call__(self, *arrays: Any) -> list[Array]:
        return _op_p.bind(*arrays, op=self)

    def __repr__(self) -> str:
        return self.work


def _is_linear(operand: Any) -> bool:
    return ad.is_undefined_primal(operand)


def _as_at_the_call(rule: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, op: Op, **options: Any) -> Any:
        with jax.enable_x64(op.x64):
            return rule(op, *args, **options)

    return run


def _batch(op: Op, axis: Any, arrays: Sequence[Array], mapped: BatchAxes) -> tuple[Any, BatchAxes]:
    if all(dim is None for dim in mapped):
        return (results := op(*arrays)), [None] * len(results)
    in_axes, out_axes = ([a if a is None else a + op.stacked for a in s] for s in op.batch_axes())
    weights = [dim for to, dim in zip(in_axes, mapped, strict=True) if to is None]
    shared, live = all(dim is None for dim in weights), list(arrays[-1].shape)
    if mapped[-1] is not None:
        del live[mapped[-1]]
    if shared and None in out_axes and (apart := op.summed_apart(math.prod(live[op.stacked :]))):
        return jax.vmap(apart, tuple(mapped))(*arrays), [0] * len(out_axes)
    if None in out_axes or not shared:
        op = dataclasses.replace(op, stacked=op.stacked + 1)
        in_axes, out_axes = [0] * len(in_axes), [0] * len(out_axes)
    # Otherwise the mapped axis is just one more batch axis.

    def move(array: Array, dim: int | None, to: int | None) -> Array:
        if to is None:
            return array
        front = batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        return jnp.moveaxis(front, 0, to)

    return op(*map(move, arrays, mapped, in_axes)), list(out_axes)


def _prune(used: list[bool], *args: Any) -> tuple[list[bool], Any]:
    """So that a kernel writes no output, and takes no gradient, that nothing reads."""
    equation = args[-1]  # Later versions of JAX pass more before it.
    if not any(used):
        return [False] * len(equation.invars), None
    if all(used) or (found := equation.params["op"].pruned(used)) is None:
        return [True] * len(equation.invars), equation
    op, operands, results = found
    invars = [atom for atom, kept in zip(equation.invars, operands, strict=True) if kept]
    outvars = [atom for atom, kept in zip(equation.outvars, results, strict=True) if kept]
    return operands, equation.replace(invars=invars, outvars=outvars, params={"op": op})


def _lower(op: Op, context: Any, *operands: Any, platform: str) -> Any:
    scan, kernel, reason = op.lowerings(platform)

    def lower(function: OnArrays, context: Any, engine: Any, reason: str = "") -> Any:
        if op.cell is not None:
            function = EngineChoice(op.cell, op.work, engine, reason).mark(function)
        return mlir.lower_fun(function)(context, *operands)

    if kernel is not None:
        try:
            _check_one_device(context)
            # Under `shard_map`, types say which axes they vary over, and Pallas trips over that.
            types = [aval.update(manual_axis_type=ManualAxisType()) for aval in context.avals_in]
            return lower(kernel, context.replace(avals_in=types), "kernel")
        except Unsupported as unsupported:
            if op.insist:
                raise unsupported.for_caller() from None
            reason = str(unsupported)
    return lower(op.for_models(scan), context, "xla", reason)


def _check_one_device(context: Any) -> None:
    """The kernel must see one device's rows. XLA would gather the batch for it."""
    if context.module_context.lowering_parameters.for_export:
        raise Unsupported("an exported program cannot hold code made for this process")
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # Inside `shard_map` or `pmap`.
        local = all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        local = axes.num_devices == 1
    if not local:
        raise Unsupported(
            "XLA cannot split it over Auto mesh axes; use Explicit axes or `shard_map`"
        )


_op_p = Primitive("jaxrnn")
_op_p.multiple_results = True
# Callers are jitted, so this runs only under `disable_jit` and while `debug_nans` looks for a NaN.
_op_p.def_impl(_as_at_the_call(lambda op, *arrays: op.for_models(op.define)(*arrays)))
_op_p.def_abstract_eval(lambda *types, op: op.types(types[-1]))
ad.primitive_jvps[_op_p] = _as_at_the_call(lambda op, *args: op.jvp(*args))
ad.primitive_transposes[_op_p] = _as_at_the_call(lambda op, d, *args: op.transpose(d, args))
batching.fancy_primitive_batchers[_op_p] = _as_at_the_call(_batch)
pe.dce_rules[_op_p] = _prune
for _platform in ("cpu", "cuda", None):
    _rule = functools.partial(_as_at_the_call(_lower), platform=_platform or "other")
    mlir.register_lowering(_op_p, _rule, _platform)
