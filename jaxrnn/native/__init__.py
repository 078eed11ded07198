"""Serves a trained layer without JAX: from Python with `Stream`, and from C with `export`.

Both run the CPU kernel's code for one row on the calling thread.
[Deployment](../deployment.md) shows how to use them.
"""

from jaxrnn.native.exporting import export
from jaxrnn.native.stream import Stream

__all__ = ["Stream", "export"]
