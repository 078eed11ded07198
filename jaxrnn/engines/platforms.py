"""Which engines each platform has."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxrnn.engines import parallel, xla
from jaxrnn.engines.choices import ASKED_FOR
from jaxrnn.engines.common import Implementation, Loop, Operands, Results
from jaxrnn.graphs.vocabulary import Unsupported

Engine = Callable[[Loop, Operands], Results]


class Engines(NamedTuple):
    """How one platform runs a loop.

    Attributes:
        scan: In plain JAX, arranged for this platform.
        kernel: For one device. It may raise `Unsupported`. It also takes `stacked`, the number of
            first axes of all arrays along which they hold several models.
        reason: Why there is no kernel, if there is none.
    """

    scan: Engine
    kernel: Callable[..., Results] | None = None
    reason: str = ASKED_FOR


def engines(implementation: Implementation, platform: str) -> Engines:
    """For "cpu", "cuda" or any "other" platform."""
    on_gpu = xla.ON_ACCELERATOR._replace(walk=parallel.walk)
    arrangement = {"cpu": xla.ON_CPU, "cuda": on_gpu}.get(platform, xla.ON_ACCELERATOR)
    scan = functools.partial(xla.run, arrangement=arrangement)
    if implementation == "xla":
        return Engines(scan)
    if implementation == "auto" and platform == "cuda":
        return Engines(scan, reason='"auto" takes no kernel that has yet to run on real hardware')
    return Engines(scan, lambda *args, stacked: _kernel(platform)(*args, stacked=stacked))


def _kernel(platform: str) -> Callable[..., Results]:
    # One loads LLVM and the other Pallas, so neither is imported before its kernel is wanted.
    if platform == "cpu":
        from jaxrnn.engines import cpu

        return cpu.run
    if platform != "cuda":
        raise Unsupported("there are kernels only for CPUs and NVIDIA GPUs")
    from jaxrnn.engines import gpu

    return gpu.run
