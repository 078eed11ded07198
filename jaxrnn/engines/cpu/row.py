"""The kernel for one row on the calling thread, as a function that needs neither XLA nor a team.

Every size is a constant, but for the number of steps. Its buffers lie in two blocks: the *weights*,
which are packed once and then only read, and the *state*, which is the carry and scratch memory.
"""

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxrnn.engines.cpu import compiler, float_mode, targets
from jaxrnn.engines.cpu.code import ENTRY, Function
from jaxrnn.engines.cpu.handler import Buffer, Sizes, Worker
from jaxrnn.engines.cpu.loop import Form
from jaxrnn.engines.cpu.relay import Relay
from jaxrnn.engines.cpu.row_loop import RowLoop, RowWalk
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.team import Alone
from jaxrnn.engines.cpu.values import (
    BYTE,
    ELEMENTS,
    INT32,
    INT64,
    POINTER,
    VOID,
    Index,
    Int,
    Pointer,
)

LINE_BYTES = 64

_SIZES = Sizes(time=0, batch=1, tasks=1, members=1)
_CALLS = Buffer((1,), "int32")


class Block:
    """Buffers end to end, each from the start of a cache line."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        for buffer in buffers:
            self.offsets[buffer] = self.size
            self.size += -(-_count(buffer) * _dtype(buffer).itemsize // LINE_BYTES) * LINE_BYTES

    def addresses(self, start: Pointer) -> dict[Buffer, Pointer]:
        return {b: (start.to(BYTE) + at).to(ELEMENTS[b.dtype]) for b, at in self.offsets.items()}

    def views(self, memory: np.ndarray) -> list[np.ndarray]:
        return [np.ndarray(_count(b), _dtype(b), memory, at) for b, at in self.offsets.items()]

    def filled(self, arrays: Mapping[Buffer, np.ndarray]) -> np.ndarray:
        """New memory with these arrays at the starts of their buffers, and zeros elsewhere."""
        memory = aligned_zeros(self.size)
        for buffer, view in zip(self.offsets, self.views(memory), strict=True):
            if buffer in arrays:
                view[: arrays[buffer].size] = arrays[buffer].ravel()
        return memory


class RowKernel:
    """The code of a form for one row.

    Attributes:
        carry: The start of the state, which is all that lasts from call to call.
        parts: The buffers in it that hold the program's carry.
        state_bytes: The size of the state, which may lie at any address.
    """

    def __init__(self, form: Form) -> None:
        self.target, self._generated = form.target, RowLoop(form)
        layout, scratch = self._generated.layout, self._generated.products.scratch
        arrays: Any = layout.plan.arrays
        self._given = layout.of(arrays.weights)
        self._sequences = layout.of(arrays.frames + arrays.outputs)

        # Only the packed copy of a matrix is kept.
        pairs = list(zip(self._given, form.views, strict=True))
        self._matrices = Block(buffer for buffer, view in pairs if view)
        vectors = [buffer for buffer, view in pairs if not view]
        self._weights = Block(vectors + [b for b in scratch if "tasks" not in b.shape])
        self._scratch = Block([*layout.scratch, *(b for b in scratch if "tasks" in b.shape)])
        # As scratch memory would hold it: in 32 bits, with truth as 1.0.
        self.parts = [
            Buffer((table.width,), "int32" if table.dtype == "int32" else "float32")
            for table in arrays.carry
        ]
        self.carry = Block([*self.parts, _CALLS])
        self.state_bytes = self.carry.size + LINE_BYTES + self._scratch.size

    def pack(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """The block of weights, from an array for each of the form's. This processor does it."""
        arrays = dict(zip(self._given, weights, strict=True))
        source, packed = self._matrices.filled(arrays), self._weights.filled(arrays)
        code = Function(ir.Module("prepare"), ENTRY, VOID, [POINTER, POINTER])
        addresses = self._matrices.addresses(code.parameters[0])
        addresses |= self._weights.addresses(code.parameters[1])
        self._generated.products.pack(_worker(code, targets.host(), 0, addresses))
        code.finish()
        _, address = compiler.load(code.module, targets.host())
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(address)(source.ctypes, packed.ctypes)
        return packed

    def run(self, weights: Pointer, state: Pointer, steps: Int, *sequences: Pointer) -> None:
        """Emits a call that runs some steps. `sequences` are the frames, and then the outputs."""
        caller, layout = state.code, self._generated.layout
        kinds = [POINTER, POINTER, INT64, *[POINTER] * len(sequences)]
        code = Function(caller.module, "steps", VOID, kinds)
        own_weights, own_state, time, *arrays = code.parameters

        scratch = own_state.to(BYTE) + self.carry.size
        scratch += (0 - scratch.as_int()) % LINE_BYTES
        addresses = self._weights.addresses(own_weights) | self._scratch.addresses(scratch)
        addresses |= dict.fromkeys(self._matrices.offsets, code.null())
        for buffer, array in zip(self._sequences, arrays, strict=True):
            addresses[buffer] = array.to(ELEMENTS[buffer.dtype])
        worker = _worker(code, self.target, time, addresses)
        *carry, counter = self.carry.addresses(own_state).values()
        calls = counter.to(INT32).load()
        counter.to(INT32).store(calls + 1)
        self._generated.write_loop(RowWalk(worker, layout, carry, calls))
        code.finish()

        with float_mode.flushing(caller, self.target):
            caller.call("steps", VOID, weights, state, steps, *sequences)


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that begin with a cache line."""
    memory = np.zeros(size + LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % LINE_BYTES :][:size]


def _count(buffer: Buffer) -> int:
    return math.prod(buffer.dimensions(_SIZES))


def _dtype(buffer: Buffer) -> np.dtype:
    return jnp.dtype(buffer.dtype)


def _worker(code: Function, target: Target, time: Index, addresses: Any) -> Worker:
    sizes = Sizes(*map(code.integer, _SIZES._replace(time=time)))
    alone, relay = Alone(code), Relay(code.null(), sizes.runners)
    return Worker(code, target, sizes, addresses, code.integer(0), alone, alone, alone, relay)
