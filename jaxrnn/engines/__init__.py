"""Time loops: products, masking and memory. No engine knows a particular cell."""

from jaxrnn.engines.choices import EngineChoice, which_engines
from jaxrnn.engines.common import Flags, Implementation, Settings, carry_dtype
from jaxrnn.engines.dispatch import run

__all__ = [
    "EngineChoice",
    "Flags",
    "Implementation",
    "Settings",
    "carry_dtype",
    "run",
    "which_engines",
]
