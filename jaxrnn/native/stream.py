"""`Stream`: a layer and one row's carry, run from Python without JAX."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxrnn import arguments, checks
from jaxrnn.cells import Carry
from jaxrnn.engines.cpu import compiler
from jaxrnn.engines.cpu.code import ENTRY, Function
from jaxrnn.engines.cpu.row import RowKernel, aligned_zeros
from jaxrnn.engines.cpu.values import INT64, POINTER, VOID
from jaxrnn.graphs.vocabulary import Unsupported
from jaxrnn.layers import Layer
from jaxrnn.native import lowering, systems
from jaxrnn.native.frames import Frames
from jaxrnn.native.lowering import WeightDtype
from jaxrnn.plain import plain, restored


class Stream:
    """Runs a layer on one sequence as its frames arrive, with NumPy arrays in and out.

    The weights are copied and packed once. After that a call goes straight to machine code, on the
    calling thread and without the GIL. Give each thread a stream of its own, from `copy`.

    Args:
        layer: Any layer that reads forward and that the CPU kernel can run whole. Dropout and
            zoneout act as they do with `deterministic=True`.
        weights: "int8" rounds each product's matrix and vector to 8 bits, which is faster for
            large layers and less accurate.

    Examples:
        This cell keeps a running sum.

        >>> import jaxrnn
        >>> stream = Stream(jaxrnn.ElmanCell([[1.0]], [[1.0]], activation_fn=lambda a: a))
        >>> stream.step([2.0]).tolist(), stream.scan([[3.0], [4.0]]).tolist()
        ([2.0], [[5.0], [9.0]])
    """

    def __init__(self, layer: Layer, weights: WeightDtype = "float32") -> None:
        self._layer = lowering.as_one_way_layer(layer)
        checks.one_of(WeightDtype, "weights", weights)
        try:
            self._lowered = lowered = lowering.lower(self._layer, weights, systems.here(weights))
            self._run = _load(lowered.kernel, lowered.sequences)
        except Unsupported as reason:
            raise lowering.refusal(reason) from None
        self._frames, self._output_tree = Frames(lowered.frame), jax.tree.structure(lowered.output)
        self._allocate(lowered.carry_bytes(lowered.start))
        self._start = self._carry.copy()

    def step(self, frame: Any = None) -> Any:
        """Advances by one frame, which has no batch or time axis, and returns its output."""
        if type(frame) is np.ndarray and (frame.shape, frame.dtype) in self._frames.whole_arrays:
            self._inputs[0][...] = frame
        else:
            given = self._frames.as_arrays("frame", frame, timed=False)
            for buffer, array in zip(self._inputs, given, strict=True):
                buffer[...] = array
        self._run(self._one_step)
        if self._only_output is not None:
            return self._only_output.copy()
        return self._output_tree.unflatten([output.copy() for output in self._outputs])

    def scan(self, frames: Any = None, *, length: int | None = None) -> Any:
        """Advances by several frames, and returns their outputs. It equals a loop over `step`.

        Args:
            frames: They have time as their first axis, and no batch axis.
            length: The number of steps, for a layer without inputs.
        """
        inputs = self._frames.as_arrays("frames", frames, timed=True)
        steps = len(inputs[0]) if inputs else arguments.as_length(length)
        if length is not None and arguments.as_length(length) != steps:
            raise ValueError(f"`length` is {length}, but `frames` has {steps} time steps.")
        outputs = [np.empty((steps, *one.shape), one.dtype) for one in self._outputs]
        self._run(self._call(steps, inputs + outputs))
        return self._output_tree.unflatten(outputs)

    def reset(self, carry: Carry | None = None) -> None:
        """Goes back to the layer's start, or to one row's `carry` if that is given."""
        if carry is None:
            self._carry[...] = self._start
        else:
            given = arguments.as_carry("carry", carry, self._layer, ())
            self._carry[...] = self._lowered.carry_bytes(plain(given))

    @property
    def carry(self) -> Carry:
        """A copy of the carry, as `jaxrnn.step` would have it for one row."""
        rows, structure = jax.tree.flatten(self._lowered.start)
        pairs = zip(self._lowered.kernel.carry.views(self._carry), rows, strict=False)
        parts = [array.reshape(row.shape).astype(row.dtype) for array, row in pairs]
        return jax.tree.map(np.asarray, restored(structure.unflatten(parts)))

    def copy(self) -> "Stream":
        """Another stream that goes on from this carry. The two share only their packed weights."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._allocate(self._carry)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "Stream":
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError(
            "A `Stream` holds machine code, and cannot be pickled. Pickle its layer and `carry`."
        )

    def _allocate(self, carry: np.ndarray) -> None:
        """Makes the state, and buffers at fixed addresses so that `step` need not look any up."""
        self._state = aligned_zeros(self._lowered.kernel.state_bytes)
        self._carry = self._state[: carry.size]
        self._carry[...] = carry
        self._blocks = self._lowered.weights.ctypes.data, self._state.ctypes.data
        inputs, outputs = (
            jax.tree.map(lambda kind: np.zeros(kind.shape, kind.dtype), types)
            for types in (self._lowered.frame, self._lowered.output)
        )
        self._inputs, self._outputs = jax.tree.leaves(inputs), jax.tree.leaves(outputs)
        self._only_output = outputs if isinstance(outputs, np.ndarray) else None
        self._one_step = self._call(1, self._inputs + self._outputs)

    def _call(self, steps: int, arrays: Sequence[np.ndarray]) -> Any:
        """The arguments of `RowKernel.run`, in one array."""
        words = *self._blocks, steps, *(array.ctypes.data for array in arrays)
        return ctypes.byref((ctypes.c_uint64 * len(words))(*words))


@functools.lru_cache(maxsize=64)
def _load(kernel: RowKernel, sequences: int) -> Callable[[Any], None]:
    """The weights are an argument, so layers of one form share code, and free their memory."""
    code = Function(ir.Module("stream"), ENTRY, VOID, [POINTER])
    words = [code.parameters[0].to(INT64) + index for index in range(3 + sequences)]
    weights, state, *arrays = (word.load_pointer() for word in words[:2] + words[3:])
    kernel.run(weights, state, words[2].load(), *arrays)
    code.finish()
    # With no types declared, ctypes converts nothing.
    return ctypes.CFUNCTYPE(None)(compiler.load(code.module, kernel.target, thorough=True)[1])
