"""Which engines each platform has."""

import functools
from types import ModuleType
from typing import Any

import jax

from jaxrnn.engines import accelerator, xla
from jaxrnn.engines.common import Settings, Unsupported
from jaxrnn.engines.primitive import Lowering


def lowering(name: str, settings: Settings, options: dict[str, bool], platform: str) -> Lowering:
    """The engines' function called `name`, for "cpu", "cuda" or any "other" platform."""

    def kernel(*args: Any) -> Any:
        return getattr(_kernel_engine(platform), name)(settings, *args, **options)

    scan = functools.partial(getattr(xla, name), settings, **options)
    if platform != "cpu":
        scan = functools.partial(scan, arrangement=accelerator.ARRANGEMENT)
    if settings.implementation == "xla":
        return Lowering(scan)
    if settings.implementation == "auto" and platform == "cuda":
        return Lowering(scan, reason='"auto" takes no kernel that has yet to run on real hardware')
    return Lowering(scan, kernel)


def _kernel_engine(platform: str) -> ModuleType:
    # One loads LLVM and the other Pallas, so neither is imported before its kernel is wanted.
    if platform == "cpu":
        from jaxrnn.engines import cpu

        return cpu
    if platform != "cuda":
        raise Unsupported("there are kernels only for CPUs and NVIDIA GPUs")
    if jax.__version_info__ < (0, 11, 2):
        raise Unsupported(f"the GPU kernel needs JAX 0.11.2 or later, not {jax.__version__}")
    from jaxrnn.engines import gpu

    return gpu
