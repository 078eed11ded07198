"""How a call is shared among warpgroups, blocks and clusters, if it fits the chip at all.

A warpgroup owns a *tile*: a *part* of 64 hidden units, for a *group* of 8 rows. It keeps those
units' weights in shared memory. The parts of a group make one block if they fit one, and
otherwise a cluster with a block for each part.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxrnn.engines.common import Unsupported
from jaxrnn.engines.gpu.pointwise import OPERATIONS
from jaxrnn.engines.gpu.program import Program
from jaxrnn.engines.symbolic.nodes import Operation

UNITS = 64  # The tensor cores multiply this many rows of a matrix at a time,
ROWS = 8  # by no fewer than this many columns.
SHAPE = UNITS, ROWS
MAX_HIDDEN = 256

_SHARED_MEMORY = 224 * 1024  # A block may have 227 KiB. The rest is for barriers and alignment.
_WARPGROUPS = 2  # With more in a block, a thread may no longer have 255 registers.


class Plan(NamedTuple):
    """The geometry of a call.

    Attributes:
        hidden: The number of hidden units, before padding.
        dtype: That of the products' operands.
        clustered: Whether each part has a block of its own.
    """

    hidden: int
    dtype: Any
    clustered: bool

    @property
    def parts(self) -> int:
        return pl.cdiv(self.hidden, UNITS)

    @property
    def width(self) -> int:
        """The number of hidden units, after padding."""
        return self.parts * UNITS

    @property
    def warpgroups(self) -> int:
        """Of one block."""
        return 1 if self.clustered else self.parts

    @property
    def blocks(self) -> int:
        """Of one cluster."""
        return self.parts // self.warpgroups

    def fits(self, program: Program) -> bool:
        """Whether a block can hold each product's weights, and two copies of its operands."""
        size = jnp.dtype(self.dtype).itemsize * sum(
            (self.warpgroups * len(p.results) * UNITS + 2 * ROWS) * (len(p.operands) * self.width)
            for p in program.products
        )
        return size <= _SHARED_MEMORY and self.warpgroups <= _WARPGROUPS


def choose(program: Program, hidden: int, dtype: Any) -> Plan:
    """Raises `Unsupported` if the kernel cannot run the program."""
    _check_device()
    _check_nodes(program, hidden)
    plans = [Plan(hidden, dtype, clustered) for clustered in (False, True)]
    plan = next((plan for plan in plans if plan.fits(program)), None)
    if plan is None:
        raise Unsupported(
            f"the recurrent weights of {hidden} hidden units in {dtype} do not fit the GPU's "
            "shared memory"
        )
    return plan


def _check_device() -> None:
    # With no GPU present, this is a compilation for later, and Mosaic assumes Hopper too.
    device = jax.devices()[0]
    if getattr(device, "compute_capability", "9.0") != "9.0":
        raise Unsupported(f"the GPU kernel is for Hopper (H100, H200), not {device.device_kind}")


def _check_nodes(program: Program, hidden: int) -> None:
    if hidden > MAX_HIDDEN:
        raise Unsupported(f"the GPU kernel takes up to {MAX_HIDDEN} hidden units, not {hidden}")
    for node in program.nodes():
        if node.width != hidden:
            raise Unsupported(
                f"the GPU kernel needs every vector of a step to have the hidden size, {hidden}, "
                f"and one has {node.width} values"
            )
        if isinstance(node, Operation) and node.name not in OPERATIONS:
            raise Unsupported(f"the cell's math uses `{node.name}`, which the GPU kernel lacks")
