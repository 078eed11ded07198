"""The CPU engine: the whole time loop as one call of machine code, generated from the cell.

    engine          the JAX side: calls a kernel,
    splitting       with its work split over the cores
    forward_loop    the two kernels
    backward_loop
    plan            a step's graph as stages over tables
    layout          those tables in memory
    tokens          the live steps, listed chunk by chunk
    walk            the work on them:
    pointwise       a stage's elementwise math,
    vector_math     each operation in it,
    products        the products with the weights,
    totals          and the gradients of the weights
    tiles, packing  the one matrix product, and the form of its operands
    team            how workers share all that
    handler, job    XLA's call of a kernel, and its threads
    xla_structs     the C structs at that boundary
    code, values    writing LLVM IR,
    compiler        and loading it as machine code
    targets         the instruction sets

`docs/architecture.md` follows a call through them.
"""

from jaxrnn.engines.cpu.engine import backward, forward

__all__ = ["backward", "forward"]
