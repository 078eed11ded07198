"""The JAX side of the CPU engine: flattens the arrays, splits the work, and calls a kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.engines import sums
from jaxrnn.engines.common import Loop, Operands, Results
from jaxrnn.engines.cpu import targets
from jaxrnn.engines.cpu.handler import Buffer, Sizes
from jaxrnn.engines.cpu.layout import Route
from jaxrnn.engines.cpu.loop import Form, Generated
from jaxrnn.engines.cpu.products import View
from jaxrnn.engines.cpu.splitting import choose_sizes
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.graphs.elementary import bare
from jaxrnn.graphs.lanes import moved
from jaxrnn.graphs.linearity import is_scatter
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.program import VIEWS, Program
from jaxrnn.graphs.vectors import Vectorised, vectorised
from jaxrnn.graphs.vocabulary import Unsupported, precisions

# On a CPU these all mean float32. The others name an algorithm that rounds its operands.
_PRECISIONS = {"DEFAULT", "HIGH", "HIGHEST", "F32_F32_F32"}

generate = functools.lru_cache(maxsize=256)(Generated)


def run(loop: Loop, operands: Operands) -> Results:
    """The engine. It leaves to JAX the gradient of a table, from the rows that were looked up."""
    program = loop.program
    needed = {one: terms for one, terms in sums.terms(program).items() if is_scatter(one)}
    terms = tuple(term for of_sum in needed.values() for term in of_sum)
    own = tuple(one for one in program.sums if one not in needed)
    results = _run(
        loop._replace(program=program._replace(saves=program.saves + terms, sums=own)), operands
    )
    tokens = dict(zip(program.saves + terms, results.saves, strict=True))
    totals = dict(zip(own, results.sums, strict=True))
    totals |= {one: sums.total(one, needed[one], tokens) for one in needed}
    saves = results.saves[: len(program.saves)]
    return results._replace(saves=saves, sums=tuple(totals[one] for one in program.sums))


def form_of(
    program: Program, time_major: bool, target: Target
) -> tuple[Form, Vectorised, list[Node]]:
    """Also returns, for each weight of the form's program, the node of the array that holds it."""
    vectors = vectorised(program)
    dots = [one for one in bare(program).nodes() if one.op == "dot_general"]
    if wrong := {name for dot in dots for name in precisions(dot)} - _PRECISIONS:
        raise Unsupported(f"the CPU kernel has no matmul precision {min(wrong)}")
    matrices = {one.operands[1] for one in vectors.program.nodes() if one.op == "product"}
    pairs = zip(vectors.program.weights, vectors.sources, strict=True)
    found = [_view(source) if weight in matrices else (source, None) for weight, source in pairs]
    groups = vectors.program.weights, *program[1:]
    dtypes = tuple(tuple(one.dtype.name for one in group) for group in groups)
    form = Form(vectors.program, dtypes, tuple(view for _, view in found), time_major, target)
    return form, vectors, [source for source, _ in found]


def as_buffers(
    arrays: Sequence[Array], buffers: Sequence[Buffer], sizes: Sizes
) -> tuple[Array, ...]:
    """Flattens each row. A bias is also padded."""

    def fit(array: Array, buffer: Buffer) -> Array:
        shape = buffer.dimensions(sizes)
        missing = math.prod(shape) - array.size
        return jnp.pad(array, (0, missing)) if missing else array.reshape(shape)

    return tuple(map(fit, arrays, buffers))


def _run(loop: Loop, operands: Operands) -> Results:
    program, live = loop.program, operands.live
    form, vectors, sources = form_of(program, loop.time_major, targets.host())
    batch = list(live.shape)
    time, rows = batch.pop(0 if loop.time_major else -1), math.prod(batch)
    if loop.implementation == "auto" and time * rows < (fewest := _fewest_frames(form)):
        raise Unsupported(f"with fewer than {fewest} frames, copying the weights would not pay")

    generated = generate(form._replace(name=loop.work))
    kernel, sizes = generated.kernel, choose_sizes(time, rows, generated.cost)
    given = vectors.compute(sources, operands.weights), *operands[1:4]
    arrays = [as_buffers(*pair, sizes) for pair in zip(given, kernel.operands, strict=False)]
    written = kernel(Operands(*arrays, _route(loop, live, sizes)), sizes).results

    def shaped(arrays: Sequence[Array], nodes: Sequence[Node], *axes: int) -> tuple[Array, ...]:
        pairs = zip(arrays, nodes, strict=True)
        return tuple(array.reshape(axes + one.shape).astype(one.dtype) for array, one in pairs)

    return Results(
        shaped(written.carry, program.carry, *batch),
        shaped(written.outputs, program.outputs, *live.shape),
        shaped(written.saves, program.saves, time, *batch),
        shaped(vectors.gather(generated.totals.gather(written.sums)), program.sums),
    )


def _fewest_frames(form: Form) -> int:
    """A kernel copies the weights to round or transpose them. In a loop, XLA does that once."""
    if any(one.params.get("rounding", "float32") != "float32" for one in form.program.nodes()):
        return 8
    return 2 if any(view and view.transposed for view in form.views) else 0


def _view(matrix: Node) -> tuple[Node, View]:
    """The array that a matrix is a part or a transpose of, so that JAX need not copy it out."""
    chain = [matrix]
    while chain[0].op in VIEWS:
        chain.insert(0, chain[0].operands[0])
    whole = np.empty(chain[0].shape, np.uint8)  # Only its strides are of interest.
    part: Any = functools.reduce(lambda array, one: moved(one, array), chain[1:], whole)
    if not (np.may_share_memory(part, whole) and 1 in part.strides):
        return matrix, View(matrix.size, 0, matrix.shape[1], transposed=False)
    offset, transposed = part.ctypes.data - whole.ctypes.data, part.strides[1] != 1
    return chain[0], View(whole.size, offset, part.strides[transposed], transposed)


def _route(loop: Loop, live: Array, sizes: Sizes) -> Route:
    live = live.reshape((sizes.time, sizes.batch)[:: 1 if loop.time_major else -1])
    tokens = np.ones(sizes.batch, np.int32)
    if loop.masked and sizes.tasks > 1:
        tokens = live.sum(0 if loop.time_major else 1, jnp.int32)
    return Route(np.asarray(loop.down), live, tokens)
