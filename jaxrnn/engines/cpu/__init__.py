"""The CPU engine: the whole time loop as one call of machine code, generated from a program.

    engine          the JAX side: calls a kernel,
    splitting       with its work split over the cores
    loop            the kernel; start reading here
    plan            a step's graph as stages over
    tables          lines of values, and
    layout          those in memory
    tokens          the live steps, listed chunk by chunk
    walk            the work on them:
    pointwise       a stage's sweeps, lookups and reductions,
    blocks          so many lanes at a time,
    vector_math     each operation on floats
    integer_math    and on integers,
    products        the products with the weights,
    totals          and the sums over all tokens
    tiles, packing  the one matrix product, the form of its operands,
    dots            its innermost step,
    bands           its way through a large matrix that is not packed,
    matrices        and the views that it takes
    team, relay     how workers share all that
    handler, job    XLA's call of a kernel, and its threads
    row             the kernel for one row without XLA, which `jaxrnn.native` serves:
    row_loop        its way through the steps,
    strips          its packed weights,
    float_mode      and the flushing of denormal numbers
    xla_structs     the C structs at that boundary
    code, values    writing LLVM IR,
    compiler        and loading it as machine code
    targets         the instruction sets

`docs/architecture.md` follows one step through them.
"""

from jaxrnn.engines.cpu.engine import run

__all__ = ["run"]
