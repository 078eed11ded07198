"""Turns a whole layer into one kernel for one row, with its weights packed."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxrnn import arguments, checks, sequence
from jaxrnn.cells import Carry, FunctionCell
from jaxrnn.composing import run_layer
from jaxrnn.engines import Settings, dispatch
from jaxrnn.engines.cpu import engine
from jaxrnn.engines.cpu.row import RowKernel
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.passes import grouped
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.tracing import trace
from jaxrnn.graphs.vocabulary import Unsupported
from jaxrnn.layers import Layer, first_cell, reads_backward
from jaxrnn.native import int8
from jaxrnn.plain import plain, restored
from jaxrnn.resets import Flags
from jaxrnn.running import Call

WeightDtype = Literal["float32", "int8"]

# As `step` would do inside a step function, but for its `jit`, which hides the user's lines.
_ONE_STEP = Call(Settings("auto", time_major=True, inline=True), drop_states=False)

_kernel = functools.lru_cache(maxsize=64)(RowKernel)


class Lowered(NamedTuple):
    """A layer, ready to run.

    Attributes:
        weights: The kernel's block of them.
        start: One row's start, as `plain` holds it.
        frame: The types of one frame. In memory, a complex number is two floats side by side.
        output: Those of one output.
    """

    kernel: RowKernel
    weights: np.ndarray
    start: Carry
    frame: Any
    output: Any

    @property
    def sequences(self) -> int:
        """How many arrays a call reads or writes."""
        return len(jax.tree.leaves((self.frame, self.output)))

    def carry_bytes(self, carry: Carry) -> np.ndarray:
        """The start of a state that holds this `plain` carry."""
        arrays = map(np.asarray, jax.tree.leaves(carry))
        return self.kernel.carry.filled(dict(zip(self.kernel.parts, arrays, strict=True)))


def as_one_way_layer(layer: Layer) -> Layer:
    layer = arguments.as_layer(layer)
    if reads_backward(layer):
        raise ValueError(
            "`jaxrnn.native` cannot run a `layer` that reads backward (`Reversed` or "
            "`Bidirectional`): it needs frames that have not come yet. Use `jaxrnn.scan`."
        )
    return layer


def lower(layer: Layer, weights: WeightDtype, target: Target) -> Lowered:
    """Takes a layer from `as_one_way_layer`. Raises `Unsupported` if the kernel cannot run it."""
    _check_concrete(layer)
    if weights == "int8":
        int8.check_finite(layer)
    with jax.enable_x64(False):
        layer = jax.tree.map(jnp.asarray, layer)
        frame, start = _frame_of(layer), plain(sequence.initialize_carry(layer))
        program, arrays, output = _trace(layer, start, frame)
        _check_concrete((arrays, start))
        form, vectors, sources = engine.form_of(dispatch.tidied(program), False, target)
        arrays = [np.asarray(array) for array in vectors.compute(sources, arrays)]
    if weights == "int8":
        form, arrays = int8.quantised(form, arrays)
    kernel = _kernel(form)
    return Lowered(kernel, kernel.pack(arrays), start, frame, output)


def refusal(reason: Unsupported) -> NotImplementedError:
    return NotImplementedError(
        f"`jaxrnn.native` cannot run this layer: {reason}. `jaxrnn.step` and `jax.export` can."
    )


def _trace(layer: Layer, start: Carry, frame: Any) -> tuple[Program, list[Array], Any]:
    """The program of one step, the arrays of its weights, and the types of its output."""
    output_types = []

    def step(layer: Layer, carry: Carry, pairs: Any) -> tuple[Carry, Any]:
        inputs = jax.tree.map(lambda *leaves: _from_pairs(*leaves)[None], frame, pairs)
        starts, flags = (restored(carry), None), Flags(jnp.ones(1, bool), None)
        carry, outputs, _ = run_layer("layer", layer, starts, inputs, flags, None, _ONE_STEP)
        y = jax.tree.map(lambda output: output[0], outputs)
        output_types.append(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), y))
        return plain(carry), jax.tree.map(_as_pairs, y)

    pairs = jax.eval_shape(functools.partial(jax.tree.map, _as_pairs), frame)
    traced = trace(step, layer, start, pairs)
    if traced.has_effects:
        raise Unsupported("the step has a side effect, such as a callback")
    given = [*traced.closure, *jax.tree.leaves(layer)], *map(jax.tree.leaves, (start, pairs))
    results = grouped(traced.graph.outputs, map(jax.tree.leaves, traced.results))
    program = Program._make([*grouped(traced.graph.inputs, given), (), *results, (), ()])
    return program, given[0], output_types[0]


def _frame_of(layer: Layer) -> Any:
    cell = first_cell(layer)
    if isinstance(cell, FunctionCell):
        return jax.eval_shape(lambda frame: frame, cell.frame)  # Which narrows 64-bit types.
    return jax.ShapeDtypeStruct((cell.in_features,), np.float32)


def _as_pairs(array: Array) -> Array:
    return jnp.stack([array.real, array.imag], -1) if jnp.iscomplexobj(array) else array


def _from_pairs(kind: jax.ShapeDtypeStruct, array: Array) -> Array:
    return lax.complex(array[..., 0], array[..., 1]) if jnp.iscomplexobj(kind) else array


def _check_concrete(weights: Any) -> None:
    for leaf in jax.tree.leaves(weights):
        if isinstance(leaf, Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"`jaxrnn.native` needs the values of the weights, got {checks.describe(leaf)} "
                "that has none. Call it outside `jax.jit` and other transforms."
            )
