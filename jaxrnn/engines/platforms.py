"""Which engines each platform has."""

import functools
from types import ModuleType
from typing import Any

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
    return Lowering(scan, None if settings.implementation == "xla" else kernel)


def _kernel_engine(platform: str) -> ModuleType:
    if platform != "cpu":
        raise Unsupported("there is a kernel only for CPU")
    from jaxrnn.engines import cpu  # Loads LLVM, so not before a kernel is wanted.

    return cpu
