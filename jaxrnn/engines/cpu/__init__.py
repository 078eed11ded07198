"""The CPU engine: the whole time loop as one call of machine code, generated from the cell.

    engine          the JAX side: packs weights, splits the work, calls a kernel
    forward_loop    the two kernels
    backward_loop
    walk            their way through rows and steps
    plan            a step's graph, from `engines/symbolic`, as stages over tables
    layout          those tables in memory
    pointwise       code for a stage's elementwise math,
    vector_math     for each operation in it,
    tiles           and for the products
    handler, job    XLA's call of a kernel, and its threads
    xla_structs     the C structs at that boundary
    code, compiler  writing LLVM IR, and loading it as machine code
    targets         the instruction sets

`docs/architecture.md` follows a call through them.
"""

from jaxrnn.engines.cpu.engine import backward, forward

__all__ = ["backward", "forward"]
