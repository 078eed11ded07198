"""The GPU engine: the whole time loop as one Mosaic GPU kernel, for Hopper chips.

    engine      the JAX side: flattens a program and its arrays
    plan        how a program is shared among warpgroups, blocks and clusters
    launch      pads and packs the operands, and calls the kernel
    loop        the kernel: one warpgroup's way through the steps
    multiplier  its products, and the exchange with other warpgroups that they need
    pointwise   its elementwise math
    tiles       its loads and stores

`docs/gpu.md` says what the kernel takes, and how it shares the work.
"""

from jaxrnn.engines.gpu.engine import run

__all__ = ["run"]
