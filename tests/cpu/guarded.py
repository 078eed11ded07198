"""Calls kernels without XLA, on buffers between guard pages. A stray access kills the process.

`python -m tests.cpu.guarded TARGET [FAULT]` runs some cases that way, with a fault planted if one
is named. "step functions" in its place runs lookups, updates and folds.
"""

import concurrent.futures
import ctypes
import mmap
import resource
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.engines.cpu import (
    compiler,
    engine,
    handler,
    pointwise,
    products,
    splitting,
    targets,
    walk,
)
from jaxrnn.engines.cpu import xla_structs as xla
from tests.cases import Case, assert_same_bits
from tests.functions.problems import Problem
from tests.functions.test_idioms import function_of

GUARD_BYTES, STACK_BYTES = 2**20, 2**17
_libc = ctypes.CDLL(None)
_FAILS = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: 1)


def call(kernel, operands, results):
    """Runs a kernel on NumPy arrays. It is refused a thread pool, so it works alone."""
    arrays = [*operands, *results]
    buffers = [
        xla.Buffer(
            dtype=xla.CONSTANTS[f"DataType_{xla.DATA_TYPES[array.dtype.name]}"],
            data=array.ctypes.data,
            rank=array.ndim,
            dims=(ctypes.c_int64 * array.ndim)(*array.shape),
        )
        for array in arrays
    ]
    args, rets = (
        (ctypes.c_void_p * len(some))(*map(ctypes.addressof, some))
        for some in (buffers[: len(operands)], buffers[len(operands) :])
    )
    api = xla.Api(**{f"XLA_FFI_{n}": ctypes.cast(_FAILS, ctypes.c_void_p) for n in xla.ARGUMENTS})
    frame = xla.CallFrame(
        api=ctypes.pointer(api),
        args=xla.Args(size=len(args), args=args),
        rets=xla.Rets(size=len(rets), rets=rets),
    )
    entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    assert entry(compiler._addresses[kernel.registered_name])(ctypes.addressof(frame)) is None


def guarded(array, *, at_end, writable):
    """A copy of an array whose first or last byte touches a guard."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD_BYTES), np.uint8)
    start = GUARD_BYTES + (room - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    access = mmap.PROT_READ | mmap.PROT_WRITE * writable
    for offset, size, allowed in [(0, len(memory), 0), (GUARD_BYTES, room, access)]:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert not size or _libc.mprotect(address, ctypes.c_size_t(size), allowed) == 0
    return copy


def call_guarded(kernel, operands, sizes):
    """In place of `Kernel.__call__`. Results start as NaN, then as 3e38, and must not show it."""
    buffers, tree = jax.tree.flatten((kernel.results, handler.SLOTS))
    types = [jax.ShapeDtypeStruct(b.dimensions(sizes), jnp.dtype(b.dtype)) for b in buffers]
    assert kernel.registered_name

    def run(operands, at_end, poison):
        operands = [guarded(np.asarray(a), at_end=at_end, writable=False) for a in operands]
        results = [guarded(np.empty(t.shape, t.dtype), at_end=at_end, writable=True) for t in types]
        for result in results:
            result.reshape(-1).view(np.uint8)[:] = poison
        previous = threading.stack_size(STACK_BYTES)
        with concurrent.futures.ThreadPoolExecutor(1) as small_stack:
            done = small_stack.submit(call, kernel, operands, results)
            threading.stack_size(previous)
        done.result()
        return [result.copy() for result in results]

    def both_ways(*operands):
        runs = run(operands, True, 0xFF), run(operands, False, 0x7F)
        kept = (tree.unflatten(results)[0]._replace(scratch=None) for results in runs)
        one, other = ([array.tobytes() for array in jax.tree.leaves(k)] for k in kept)
        assert one == other, "a result depends on what its memory held before"
        return runs[0]

    return tree.unflatten(jax.pure_callback(both_ways, types, *jax.tree.leaves(operands)))[0]


EVERY_OPTION = {
    "extra_shapes": {"peephole": (3, 33), "w_proj": (33, 7)},
    "zoneout": 0.2,
    "recurrent_dropout": 0.2,
}
# A case, the dtype of its inputs, its `Sizes` from the tasks on, and whether it is reversed and
# time-major.
CASES = [
    (Case("gru_before", (13,), 31, 5, 17), np.float32, (3, 2, 0), False),
    (Case("lstm", (67,), 9, 31, 33, cell_options=EVERY_OPTION), jnp.bfloat16, (1, 3, 1), True),
    (Case("elman", (1,), 3000, 1, 1), jnp.float16, (2, 1, 1), False),
    (Case("elman", (300,), 2, 3, 701), np.float32, (1, 1, 1), True),
    (Case("lstm", (3,), 70, 21, 37), np.float32, (2, 3, 1, 1, 64, 3), False),  # A relay.
    (Case("lstm", (2,), 9, 1801, 37), np.float32, (1, 2, 0), False),  # A large total.
    (Case("gru_before", (3,), 0, 5, 17), np.float32, (1, 1, 1), False),
    (Case("gru_before", (0,), 4, 5, 17), np.float32, (1, 1, 0), False),
]


def check(case, dtype, split, turned):
    engine.choose_sizes = lambda time, rows, *_, **__: handler.Sizes(time, rows, *split)

    def both_passes(primals, lengths):
        def scan(layer, carry, inputs):
            flags = {name: case.options[name] for name in ("mask", "reset")}
            if turned:
                inputs, flags = jax.tree.map(lambda a: a.swapaxes(0, 1), (inputs, flags))
            options = {"time_major": turned, "reverse": turned, "key": jax.random.key(0)}
            options |= {"seq_lengths": lengths, "implementation": "kernel"}
            return case.scan(layer, carry, inputs, **flags, **options)

        results, pull_back = jax.vjp(scan, *primals)
        return results, pull_back(results)

    run = jax.jit(both_passes)
    primals = (
        case.layer,
        case.carry,
        np.where(np.isfinite(case.inputs), case.inputs, 1).astype(dtype),
    )
    extremes = np.resize(np.int32([2**31 - 1, -(2**31), case.time + 1, -1, 1]), case.batch)
    got, clipped = (run(primals, n) for n in (extremes, extremes.clip(0, case.time)))
    assert_same_bits(got, clipped)
    assert all(np.isfinite(np.float32(array)).all() for array in jax.tree.leaves(got))


def check_step_function(*names):
    """Half of the tokens are as far out of range as can be."""
    engine.choose_sizes = lambda time, rows, *_, **__: handler.Sizes(time, rows, 2, 1, 0)
    problem = Problem(function_of(*names))
    tokens = problem.operands.inputs[1]
    tokens[:, ::2] = problem.rng.choice([2**31 - 1, 18 - 2**31, 2**20], tokens[:, ::2].shape)
    problem.check(implementation="kernel")


def plant(fault):
    blocks, copy = pointwise.blocks, pointwise.copy
    match fault:
        case "overrun":
            pointwise.blocks = lambda code, width, **options: blocks(code, width + 1, **options)
        case "underrun":
            pointwise.copy = lambda source, *rest: copy(source + -1, *rest)
        case "unwritten":
            walk.Walk._zero_padding = lambda *_: None


def main(target, fault=None):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    targets.host = lambda: getattr(targets, target)
    handler.Kernel.__call__ = call_guarded
    splitting.MEMBER_WEIGHTS = 1  # Teams share even a small cell's steps.
    products.LARGE_MATRIX = 2**17  # One case prefetches, and one is read in bands.
    if fault == "step functions":
        check_step_function("index", "take", "take_along_axis", "windows", "heads", "spikes")
        check_step_function("set", "rows", "segments", "running", "counts", "truth_table")
        print("step functions passed")
        return
    plant(fault)
    for arguments in CASES:
        check(*arguments)
    print(f"{len(CASES)} cases passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
