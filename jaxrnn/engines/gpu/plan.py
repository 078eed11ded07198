"""How a call is shared among warpgroups, blocks and clusters, if it fits the chip at all.

A warpgroup owns a *tile*: a *part* of 64 hidden units, for a *group* of 8 rows. It keeps those
units' weights in shared memory. The parts of a group make one block if they fit one, and
otherwise a cluster with a block for each part. If even one part's weights are too much for a block,
each part has two: *twins*, which do half of each product and all of the other math.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxrnn.graphs.vocabulary import Unsupported
from jaxrnn.engines.gpu.pointwise import OPERATIONS
from jaxrnn.engines.gpu.program import Program
from jaxrnn.engines.symbolic.nodes import Multiplication, Operation

UNITS = 64  # The tensor cores multiply this many rows of a matrix at a time,
ROWS = 8  # by no fewer than this many columns.
SHAPE = UNITS, ROWS
MAX_HIDDEN = 256  # With twins that takes 8 blocks, and no portable cluster has more.

_SHARED_MEMORY = 224 * 1024  # A block may have 227 KiB. The rest is for barriers and alignment.
_WARPGROUPS = 2  # With more in a block, a thread may no longer have 255 registers.


class Plan(NamedTuple):
    """The geometry of a call.

    Attributes:
        hidden: The number of hidden units, before padding.
        dtype: That of the products' operands.
        clustered: Whether each warpgroup has a block of its own.
        twins: Whether each part has two warpgroups.
    """

    hidden: int
    dtype: Any
    clustered: bool = False
    twins: bool = False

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
        return self.parts * (1 + self.twins) if self.clustered else 1

    def share(self, product: Multiplication) -> tuple[int, int]:
        """How many of a product's results a warpgroup makes, and from how many of its operands."""
        results, operands = len(product.results), len(product.operands)
        if not self.twins:
            return results, operands
        return (pl.cdiv(results, 2), operands) if results > 1 else (1, pl.cdiv(operands, 2))

    def shared_memory(self, program: Program) -> int:
        """A block's bytes: each product's weights, and two buffers for whatever it exchanges."""
        values = sum(
            (self.warpgroups * results * UNITS + 2 * ROWS) * operands * self.width
            for results, operands in map(self.share, program.products)
        )
        sums = sum(2 * ROWS * self.share(p)[0] * UNITS for p in program.products if self.twins)
        return values * jnp.dtype(self.dtype).itemsize + sums * 4


def choose(program: Program, hidden: int, dtype: Any) -> Plan:
    """The plan with the fewest blocks. Raises `Unsupported` if there is none."""
    _check_device()
    _check_nodes(program, hidden)
    for spread in [(False, False), (True, False), (True, True)]:
        plan = Plan(hidden, dtype, *spread)
        if plan.shared_memory(program) <= _SHARED_MEMORY and plan.warpgroups <= _WARPGROUPS:
            return plan
    raise Unsupported(
        f"the recurrent weights of {hidden} hidden units in {dtype} do not fit the GPU's "
        "shared memory"
    )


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
