"""Time loops: masking, memory and machine code. No engine knows a particular cell."""

from jaxrnn.engines.choices import EngineChoice, which_engines
from jaxrnn.engines.common import Implementation, Settings
from jaxrnn.engines.dispatch import run

__all__ = ["EngineChoice", "Implementation", "Settings", "run", "which_engines"]
