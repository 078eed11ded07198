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

from jaxrnn.engines.gpu.pointwise import OPERATIONS
from jaxrnn.graphs.flat import is_elementwise
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import Program
from jaxrnn.graphs.vocabulary import Unsupported

UNITS = 64  # The tensor cores multiply this many rows of a matrix at a time,
ROWS = 8  # by no fewer than this many columns.
SHAPE = UNITS, ROWS
MAX_HIDDEN = 256  # With twins that takes 8 blocks, and no portable cluster has more.

_SHARED_MEMORY = 224 * 1024  # A block may have 227 KiB. The rest is for barriers and alignment.
_WARPGROUPS = 2  # With more in a block, a thread may no longer have 255 registers.


class Geometry(NamedTuple):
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

    def blocks_of(self, product: Node) -> tuple[int, int]:
        """A product's results and operands: how many times it gives and takes the hidden size."""
        return product.size // self.hidden, product.operands[0].size // self.hidden

    def share(self, product: Node) -> tuple[int, int]:
        """How many of a product's results a warpgroup makes, and from how many of its operands."""
        results, operands = self.blocks_of(product)
        if not self.twins:
            return results, operands
        return (pl.cdiv(results, 2), operands) if results > 1 else (1, pl.cdiv(operands, 2))

    def shared_memory(self, program: Program) -> int:
        """A block's bytes: each product's weights, and two buffers for whatever it exchanges."""
        values = sum(
            (self.warpgroups * results * UNITS + 2 * ROWS) * operands * self.width
            for results, operands in map(self.share, products_of(program))
        )
        sums = sum(2 * ROWS * self.share(p)[0] * UNITS for p in products_of(program) if self.twins)
        return values * jnp.dtype(self.dtype).itemsize + sums * 4


def products_of(program: Program) -> list[Node]:
    return [one for one in program.nodes() if one.op == "product"]


def choose(program: Program) -> Geometry:
    """The plan with the fewest blocks. Raises `Unsupported` if there is none."""
    _check_device()
    hidden = program.carry[0].size
    _check_nodes(program, hidden)
    dtype, *others = {one.params["rounding"] for one in products_of(program)} or ["float32"]
    if others:
        raise Unsupported("the GPU kernel needs all products of a step to have one dtype")
    for spread in [(False, False), (True, False), (True, True)]:
        plan = Geometry(hidden, jnp.dtype(dtype), *spread)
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
    nodes, matrices = program.nodes(), {product.operands[1] for product in products_of(program)}
    # A scalar, such as the flag of a reset, may be read and spread over the units.
    whole = {
        *program.results,
        *(o for n in nodes if n.op in ("join", "product") for o in n.operands),
    }
    for one in (one for one in nodes if one not in matrices):
        scalar = one.size == 1 and one not in whole and one.op not in ("part", "product")
        if not scalar and (one.size % hidden or one.params.get("start", 0) % hidden):
            raise Unsupported(
                f"the GPU kernel needs every vector of a step to have the hidden size, {hidden}, "
                f"or a multiple, and one has {one.size} values"
            )
        if one.op in ("lookup", "reduce", "update") or (
            is_elementwise(one) and one.op not in OPERATIONS
        ):
            raise Unsupported(f"the step needs a `{one.op}`, which the GPU kernel lacks")
        if one.dtype == "int32" or (one.dtype == bool and one in whole):
            raise Unsupported(f"the GPU kernel can neither carry nor write {one.dtype}")
