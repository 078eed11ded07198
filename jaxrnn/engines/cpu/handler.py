"""The boundary between XLA and a kernel: the handler that XLA calls, and the call from JAX."""

import ctypes
import dataclasses
import functools
import math
import mmap
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from jaxrnn.engines import sharding
from jaxrnn.engines.cpu import compiler, job, pointwise, xla_structs
from jaxrnn.engines.cpu.code import ENTRY, Function, Struct
from jaxrnn.engines.cpu.relay import Relay
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.team import SLOT_FLOATS, Team
from jaxrnn.engines.cpu.values import BYTE, ELEMENTS, INT32, POINTER, Int, Pointer
from jaxrnn.engines.cpu.xla_structs import CONSTANTS, DATA_TYPES
from jaxrnn.graphs.vocabulary import Unsupported

LARGE_RESULT_BYTES = 2**20


class Sizes(NamedTuple):
    """The sizes that a kernel learns when it runs, so that new ones need no new code.

    Attributes:
        time: The number of steps.
        batch: The number of rows.
        tasks: Into how many ranges the rows are split.
        members: How many workers share each task.
        packs: 1 to pack the weights, or 0 to read in place those that can be.
        folds: 1 if the totals have so many terms that each needs a second part, or else 0.
        threads: The most that are to run workers at a time.
        runners: As many as `members` if those take the chunks in turn, or 1 if they share each.
        masks: 1 if any step may not be live, or else 0.
        down: 1 to go from the last step to the first, or else 0.
    """

    time: Any
    batch: Any
    tasks: Any
    members: Any
    packs: Any = 1
    folds: Any = 0
    threads: Any = 1024
    runners: Any = 1
    masks: Any = 0
    down: Any = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """An operand or a result of a kernel. A dimension is a number, or a field of `Sizes`."""

    shape: tuple[int | str, ...]
    dtype: str = "float32"

    def dimensions(self, sizes: Sizes) -> list[Any]:
        return [getattr(sizes, d) if isinstance(d, str) else d for d in self.shape]

    @property
    def floats_per_part(self) -> int:
        """For a buffer with a part for each task or each worker."""
        return math.prod(size for size in self.shape if isinstance(size, int))


# Where workers agree on who does what: the whole crew, then each task's team, then its relay.
SLOTS = Buffer((3, "tasks", "members", SLOT_FLOATS))


class Worker(NamedTuple):
    """What the code of one worker is written with."""

    code: Function
    target: Target
    sizes: Sizes
    addresses: dict[Buffer, Pointer]
    task: Int
    team: Team  # The workers that share a chunk.
    task_crew: Team  # The workers of this task.
    crew: Team  # All workers.
    relay: Relay

    def own_part(self, buffer: Buffer) -> Pointer:
        """Of a buffer that has a part for each worker, each runner or each task."""
        number = self.crew.member if "members" in buffer.shape else self.task
        if "runners" in buffer.shape:
            number = self.task * self.sizes.runners + self.task_crew.member % self.sizes.runners
        return self.addresses[buffer] + number * buffer.floats_per_part


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A function of arrays that runs on several workers.

    Under `vmap`, every array gets further first axes. Each *model* there has its own workers.

    Attributes:
        name: Begins the name of the custom call.
        target: What to compile for.
        operands: A pytree of `Buffer`s.
        results: Another.
        write_worker: Writes the code of one worker.
    """

    name: str
    target: Target
    operands: Any
    results: Any
    write_worker: Callable[[Worker], None]

    def __call__(self, operands: Any, sizes: Sizes) -> Any:
        """Calls the kernel from JAX."""
        buffers, tree = jax.tree.flatten((self.results, SLOTS))
        types = [jax.ShapeDtypeStruct(b.dimensions(sizes), jnp.dtype(b.dtype)) for b in buffers]
        arrays = sharding.vary_together(jax.tree.leaves(operands))
        call = jax.ffi.ffi_call(self.registered_name, types, vmap_method="broadcast_all")
        return tree.unflatten(call(*arrays))[0]

    @functools.cached_property
    def registered_name(self) -> str:
        name, address = compiler.load(self.module(), self.target)
        _register(name, address)
        return name

    def module(self) -> Any:
        """The LLVM module. Its entry takes XLA's call frame, and returns an error or null."""
        code = Function(ir.Module(self.name), ENTRY, POINTER, [POINTER])
        frame = Struct(xla_structs.CallFrame, *code.parameters)
        _answer_version_query(frame)

        operands = _buffers(frame, frame.args.size, frame.args.args, self.operands)
        results = _buffers(frame, frame.rets.size, frame.rets.rets, (self.results, SLOTS))
        given = operands + results
        sizes, models = _check_types(frame, given)
        for expected, buffer in results:
            count = models * math.prod(expected.dimensions(sizes))
            _advise_huge_pages(buffer.data, jnp.dtype(expected.dtype).itemsize * count)
        workers = models * sizes.tasks * sizes.members
        with code.range(0, 3 * workers) as slot:
            pointwise.zero(results[-1][1].data + slot * SLOT_FLOATS, SLOT_FLOATS)

        layout = job.layout(len(sizes), len(given))
        record = Struct(layout, Pointer(code, code.call("malloc", POINTER, ctypes.sizeof(layout))))
        _fail_if(frame, record.address.is_null(), "RESOURCE_EXHAUSTED", "is out of memory")
        record.workers = workers
        for index, size in enumerate(sizes):
            (record.sizes + index).store(size)
        for index, (_, buffer) in enumerate(given):
            (record.buffers + index).store(buffer.data)
        job.run(frame, record, sizes.threads, self._run_worker)
        code.finish(code.null())
        return code.module

    def _run_worker(self, code: Function, record: Struct, number: Int) -> None:
        sizes = Sizes(*((record.sizes + index).load() for index in range(len(Sizes._fields))))
        workers = sizes.tasks * sizes.members
        model, number = number // workers, number % workers
        addresses = {
            buffer: (record.buffers + index).load_pointer(ELEMENTS[buffer.dtype])
            + model * math.prod(buffer.dimensions(sizes))
            for index, buffer in enumerate(jax.tree.leaves((self.operands, self.results, SLOTS)))
        }
        task, member = number // sizes.members, number % sizes.members
        crew = Team(addresses[SLOTS], workers, number)
        slots = addresses[SLOTS] + (workers + task * sizes.members) * SLOT_FLOATS
        task_crew = Team(slots, sizes.members, member)
        team = task_crew.alone_if(sizes.runners > 1)
        relay = Relay(slots + workers * SLOT_FLOATS, sizes.runners)
        groups = team, task_crew, crew, relay
        self.write_worker(Worker(code, self.target, sizes, addresses, task, *groups))


def _register(name: str, address: int) -> None:
    """Hands XLA a handler. XLA refuses it if it does not support the version in its answer."""
    jax.devices()  # Until the backend has started, a refusal is put off, and then fails that start.
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(address))
    try:
        jax.ffi.register_ffi_target(name, capsule, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).replace(name, "a kernel")
        _warn_once(f"jaxlib refuses jaxrnn's CPU kernel, so the slower scan runs. {reason}")
        raise Unsupported("this jaxlib refuses the CPU kernel; upgrade jaxrnn") from error


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message} Upgrade jaxrnn.", RuntimeWarning, stacklevel=1)


def _answer_version_query(frame: Struct) -> None:
    """When a handler is registered, XLA calls it once to ask which interface it was built for."""
    code, query = frame.address.code, Struct(xla_structs.MetadataExtension, frame.extension_start)
    with (
        code.when(~query.address.is_null()),
        code.when(query.extension_base.type.equals(CONSTANTS["Extension_Metadata"])),
    ):
        version = query.metadata.api_version
        version.major_version, version.minor_version = xla_structs.VERSION
        query.metadata.traits = 0
        code.finish(code.null())


def _buffers(frame: Struct, count: Int, table: Pointer, tree: Any) -> list[tuple[Buffer, Struct]]:
    """Pairs the buffers that we expect with those that XLA gives."""
    expected = jax.tree.leaves(tree)
    _fail_if(
        frame, count.differs(len(expected)), "INVALID_ARGUMENT", "got the wrong number of arrays"
    )
    return [
        (buffer, Struct(xla_structs.Buffer, (table + index).load_pointer()))
        for index, buffer in enumerate(expected)
    ]


def _check_types(frame: Struct, given: list[tuple[Buffer, Struct]]) -> tuple[Sizes, Int]:
    """Refuses any buffer that the kernel would misread or overrun. Returns the sizes and models."""
    code, (slots, last) = frame.address.code, given[-1]
    mapped = last.rank - len(slots.shape)
    faults = [mapped < 0]
    for expected, buffer in given:
        dtype = CONSTANTS[f"DataType_{DATA_TYPES[expected.dtype]}"]
        faults += [buffer.dtype.differs(dtype), buffer.rank.differs(mapped + len(expected.shape))]
    _fail_if(frame, _any(faults), "INVALID_ARGUMENT", "got an array of the wrong dtype or rank")

    models = code.variable(1)
    with code.range(0, mapped) as axis:
        models.value *= (size := (last.dims + axis).load())
        faults = [(buffer.dims + axis).load().differs(size) for _, buffer in given]
        _fail_if(frame, _any(faults), "INVALID_ARGUMENT", "got an array of the wrong shape")
    found: dict[str, Int] = {}
    faults = []
    for expected, buffer in given:
        for axis, size in enumerate(expected.shape):
            actual = (buffer.dims + (mapped + axis)).load()
            wanted = found.setdefault(size, actual) if isinstance(size, str) else size
            faults.append(actual.differs(wanted))
    faults += [found["tasks"] < 1, found["members"] < 1]
    faults.append(found["runners"].differs(1) & found["runners"].differs(found["members"]))
    _fail_if(frame, _any(faults), "INVALID_ARGUMENT", "got an array of the wrong shape")
    return Sizes(*map(code.integer, Sizes(**found))), models.value


def _any(conditions: list[Int]) -> Int:
    return functools.reduce(Int.__or__, conditions)


def _fail_if(frame: Struct, condition: Int, status: str, message: str) -> None:
    code = frame.address.code
    with code.when(condition):
        text = code.constant(f"A jaxrnn kernel {message}.\0".encode())
        errc = CONSTANTS[f"Error_Code_{status}"]
        code.finish(job.call_xla(frame.api, "Error_Create", message=text, errc=errc)[0])


def _advise_huge_pages(data: Pointer, size: Int) -> None:
    """Asks Linux to back a large result with huge pages, as NumPy does for its arrays.

    XLA takes fresh memory for each call, and touching that 4 KiB at a time costs more than the
    arithmetic of a small cell. XLA lays results end to end, so several smaller than a huge page
    can share one.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        code, into_page = data.code, data.as_int() % mmap.PAGESIZE
        with code.when(size >= LARGE_RESULT_BYTES):
            page, advice = data.to(BYTE) + (0 - into_page), Int(code, INT32(mmap.MADV_HUGEPAGE))
            code.call("madvise", INT32, page, into_page + size, advice)
