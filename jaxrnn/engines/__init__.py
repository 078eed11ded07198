"""Time loops: products, masking and memory. No engine knows a particular cell."""

from jaxrnn.engines.common import Flags, Implementation, Settings, carry_dtype
from jaxrnn.engines.dispatch import run

__all__ = ["Flags", "Implementation", "Settings", "carry_dtype", "run"]
