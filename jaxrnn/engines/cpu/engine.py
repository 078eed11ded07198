"""The JAX side of the CPU engine: flattens the arrays, splits the work, and calls a kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn.engines import sums
from jaxrnn.engines.common import Loop, Operands, Results, in_turn, shaped
from jaxrnn.engines.cpu import splitting, targets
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
from jaxrnn.graphs.program import VIEWS, Program, Rate
from jaxrnn.graphs.vectors import Vectorised, vectorised
from jaxrnn.graphs.vocabulary import Unsupported, precisions

# On a CPU these all mean float32. The others name an algorithm that rounds its operands.
_PRECISIONS = {"DEFAULT", "HIGH", "HIGHEST", "F32_F32_F32"}

# In multiply-adds. Below this, XLA's own code is faster, and it can fuse a caller's loop around it.
# One row only streams the weights, as XLA does, until they are enough for a second core.
_LEAST_STEP, _LEAST_STEP_OF_ONE_ROW = 40_000, 400_000
_CACHED_WEIGHTS = 400_000  # A kernel copies so many faster than XLA multiplies two rows by them.
_MANY_ROWS = 32

generate = functools.lru_cache(maxsize=256)(Generated)


def run(loop: Loop, operands: Operands, stacked: int = 0) -> Results:
    """The engine. It leaves to JAX the gradient of a table, from the rows that were looked up."""
    program, shape = loop.program, operands.live.shape
    needed = {one: terms for one, terms in sums.terms(program).items() if is_scatter(one)}
    terms = tuple(term for of_sum in needed.values() for term in of_sum)
    own = tuple(one for one in program.sums if one not in needed)
    models, batch = math.prod(shape[:stacked]), list(shape[stacked:])
    time, rows = batch.pop(0 if loop.time_major else -1), math.prod(batch)
    for_kernel = program._replace(saves=program.saves + terms, sums=own)
    call = _Call(loop._replace(program=for_kernel), time, rows)

    def run_model(sizes: Sizes, operands: Operands) -> Results:
        results = call.run(operands, sizes)
        tokens = dict(zip(program.saves + terms, results.saves, strict=True))
        totals = dict(zip(own, results.sums, strict=True))
        totals |= {one: sums.total(one, needed[one], tokens) for one in needed}
        saves = results.saves[: len(program.saves)]
        return results._replace(saves=saves, sums=tuple(totals[one] for one in program.sums))

    cost = call.generated.cost
    least = _LEAST_STEP if models * rows > 1 else _LEAST_STEP_OF_ONE_ROW
    if loop.implementation == "auto" and time == 1 and models * rows * cost.token < least:
        raise Unsupported("calling a kernel would not pay for a single step this small")
    choose = functools.partial(choose_sizes, time, rows, cost, masked=loop.masked)
    if not splitting.fit_side_by_side(time, rows, cost, models):
        return in_turn(functools.partial(run_model, choose()), operands, stacked)
    run_all = functools.partial(run_model, choose(models))
    for _ in range(stacked):
        run_all = jax.vmap(run_all)
    return run_all(operands)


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


class _Call:
    """A loop, and its kernel."""

    def __init__(self, loop: Loop, time: int, rows: int) -> None:
        form, self._vectors, self._sources = form_of(loop.program, loop.time_major, targets.host())
        if loop.implementation == "auto" and time * rows < (fewest := _fewest_frames(form, time)):
            raise Unsupported(f"with fewer than {fewest} frames, copying the weights would not pay")
        if loop.implementation == "auto" and rows >= _MANY_ROWS and _is_scalar(loop.program):
            raise Unsupported("every value is a single number, and XLA takes many rows at once")
        self._loop, self.generated = loop, generate(form._replace(name=loop.work))

    def run(self, operands: Operands, sizes: Sizes) -> Results:
        loop, live, kernel = self._loop, operands.live, self.generated.kernel
        sizes = sizes._replace(masks=int(loop.masked), down=int(loop.down))
        given = self._vectors.compute(self._sources, operands.weights), *operands[1:4]
        arrays = [as_buffers(*pair, sizes) for pair in zip(given, kernel.operands, strict=False)]
        written = kernel(Operands(*arrays, live=_route(loop, live, sizes)), sizes).results
        totals = self._vectors.gather(self.generated.totals.gather(written.sums))
        batch = live.shape[1:] if loop.time_major else live.shape[:-1]
        return Results(
            shaped(written.carry, loop.program.carry, batch),
            shaped(written.outputs, loop.program.outputs, live.shape),
            shaped(written.saves, loop.program.saves, (sizes.time, *batch)),
            shaped(totals, loop.program.sums, ()),
        )


def _fewest_frames(form: Form, time: int) -> int:
    """A kernel copies the weights to round or transpose them. In a loop, XLA does that once."""
    if time == 1 and any(view and view.transposed for view in form.views):
        return 2 if form.count_weights() <= _CACHED_WEIGHTS else 32
    rounds = any(one.params.get("rounding", "float32") != "float32" for one in form.program.nodes())
    return 8 if rounds else 0


def _is_scalar(program: Program) -> bool:
    """A kernel takes one row at a time, so then it would use one lane of each register."""
    varying = {one for one, rate in program.rates().items() if rate is not Rate.CALL}
    return all(one.size == 1 for one in varying.difference(program.sums))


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
    frames = (sizes.time, sizes.batch)[:: 1 if loop.time_major else -1]
    live = live.reshape(1, *frames)[: sizes.masks]
    tokens = np.ones((sizes.masks, sizes.batch), np.int32)
    if loop.masked and sizes.tasks > 1:
        tokens = live.sum(1 if loop.time_major else 2, jnp.int32)
    return Route(live, tokens)
