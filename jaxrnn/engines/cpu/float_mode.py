"""The thread's floating-point mode, for code that XLA does not call.

A carry that decays in silence ends among the denormal numbers, which many processors take a hundred
times as long over. XLA has them flushed to zero, and so do we. `vector_math` also needs rounding to
nearest, and passes through infinities that must not trap.
"""

import contextlib
from collections.abc import Iterator

from jaxrnn.engines.cpu.code import Function
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.engines.cpu.values import INT32, INT64, VOID, Int

# x86's MXCSR: flush results (bit 15) and operands (6), and mask every exception (7 to 12). Below
# those it records which exceptions there have been, which is no part of the mode.
_MXCSR, _MXCSR_RECORD = 0x9FC0, 0x3F
_FPCR = 1 << 24  # Arm's: flush, and nothing else.


@contextlib.contextmanager
def flushing(code: Function, target: Target) -> Iterator[None]:
    """Sets our mode for the calls inside, and then the caller's again.

    LLVM may move arithmetic across the change, so that must be in the functions that are called.
    """
    slot = code.allocate(INT32)
    if target.is_arm:
        old, new = Int(code, code.call("llvm.aarch64.get.fpcr", INT64)), code.integer(_FPCR)
    else:
        code.call("llvm.x86.sse.stmxcsr", VOID, slot)
        old = slot.load()
        new = old & _MXCSR_RECORD | _MXCSR

    def change_to(mode: Int) -> None:
        with code.when(old.differs(new)):
            if target.is_arm:
                code.call("llvm.aarch64.set.fpcr", VOID, mode)
            else:
                slot.store(mode)
                code.call("llvm.x86.sse.ldmxcsr", VOID, slot)

    change_to(new)
    yield
    change_to(old)
