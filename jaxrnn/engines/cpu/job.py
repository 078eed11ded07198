"""Runs a call's workers on XLA's thread pool.

The calling thread and its helpers claim workers from a shared record until none is left. XLA does
not promise that a helper starts soon, or beside the others, so a helper may first see the record
after the call is over. Hence it counts its references.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from jaxrnn.engines.cpu import xla_structs
from jaxrnn.engines.cpu.code import Function, Struct
from jaxrnn.engines.cpu.values import INT64, POINTER, VOID, Int, Pointer, Value

# How often the caller looks whether the helpers are done before it hands XLA a future: some 50 µs,
# about what resuming from the future costs. Any longer, and it could be starving a helper.
SPINS = 150_000


def layout(sizes: int, buffers: int) -> Any:
    """The record of a call with this many sizes and buffers."""

    class Job(ctypes.Structure):
        _fields_ = (
            ("workers", ctypes.c_int64),
            ("claimed", ctypes.c_int64),
            ("unfinished", ctypes.c_int64),  # Workers, and one more until there is a future.
            ("references", ctypes.c_int64),
            ("api", ctypes.POINTER(xla_structs.Api)),
            ("future", ctypes.c_void_p),
            ("sizes", ctypes.c_int64 * sizes),
            ("buffers", ctypes.c_void_p * buffers),
        )

    return Job


def call_xla(api: Struct, function: str, **fields: Value | int) -> tuple[Pointer, Struct]:
    """Calls one of XLA's functions. Returns its error, or null, and its arguments."""
    code, kind = api.address.code, xla_structs.ARGUMENTS[function]
    arguments = Struct.on_stack(
        code, kind, struct_size=ctypes.sizeof(kind), extension_start=code.null(), **fields
    )
    returns = VOID if function == "Error_Destroy" else POINTER
    error = code.call(getattr(api, f"XLA_FFI_{function}"), returns, arguments.address)
    return Pointer(code, error), arguments


def run(
    frame: Struct, job: Struct, threads: Int, worker: Callable[[Function, Struct, Int], None]
) -> None:
    """Runs every worker of a job made with `malloc`, and frees it after its last use."""
    code = job.address.code
    _define_work(code.module, job.layout, worker)
    helper = Function(code.module, "help", VOID, [POINTER])
    helper.call("work", VOID, *helper.parameters)
    _release(Struct(job.layout, *helper.parameters))
    helper.finish()

    threads = threads.at_most(job.workers)
    threads = code.choose(threads > 0, threads, 1)
    job.claimed, job.unfinished, job.references = 0, job.workers + 1, threads
    job.api = frame.api.address
    with code.range(1, threads):
        scheduled = {"ctx": frame.ctx, "task": code.address_of(helper), "data": job.address}
        error, _ = call_xla(frame.api, "ThreadPool_Schedule", **scheduled)
        with code.when(~error.is_null()):  # There is no pool, so this thread does the work.
            call_xla(frame.api, "Error_Destroy", error=error)
            _release(job)
    code.call("work", VOID, job.address)

    def helpers_busy() -> Int:
        return job.field("unfinished").atomic_load() > 1

    spins = code.variable(0)
    with code.while_(lambda: helpers_busy() & (spins.value < SPINS)):
        spins.value += 1
    with code.when(helpers_busy()):
        _, created = call_xla(frame.api, "Future_Create")
        frame.future = job.future = created.future
        _finish_one(job)
    _release(job)


def _define_work(module: Any, kind: Any, worker: Callable[[Function, Struct, Int], None]) -> None:
    one = Function(module, "worker", VOID, [POINTER, INT64])  # So that each has fresh locals.
    worker(one, Struct(kind, one.parameters[0]), one.parameters[1])
    one.finish()

    code = Function(module, "work", VOID, [POINTER])
    job = Struct(kind, *code.parameters)
    index = code.variable(0)

    def claim() -> Int:
        index.value = job.field("claimed").atomic("add", 1)
        return index.value < job.workers

    with code.while_(claim):
        code.call("worker", VOID, job.address, index.value)
        _finish_one(job)
    code.finish()


def _finish_one(job: Struct) -> None:
    with job.address.code.when(job.field("unfinished").atomic("add", -1).equals(1)):
        call_xla(job.api, "Future_SetAvailable", future=job.future)


def _release(job: Struct) -> None:
    code = job.address.code
    with code.when(job.field("references").atomic("add", -1).equals(1)):
        code.call("free", VOID, job.address)
