"""A `FunctionCell` under JAX's transforms and on meshes, against the oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from benchmarks.step_functions import FUNCTIONS
from jaxrnn.engines import sums
from tests.cases import IMPLEMENTATIONS
from tests.functions import oracle
from tests.functions.oracle import inexact_leaves, with_inexact_leaves
from tests.functions.problems import Operands, Problem, assert_matches, named
from tests.matrices import matrix

NAMES = ["learned_start", "sampler", "spectral", "branching"]


@functools.cache
def problem_of(name):
    """With the default carry, which must follow the rows of the inputs."""
    options = {"initial_carry": False, "reset_to": "per row", "return_carries": True}
    return Problem(named(name), batch=(8,), **options)


def each_function(*axes, quick=None):
    return matrix(NAMES, *axes, quick=[] if quick is None else [("learned_start", *quick)])


@pytest.mark.parametrize(
    ("name", "implementation"), each_function(["auto", "xla", "autodiff"], quick=["auto"])
)
def test_traced_arrays_that_are_closed_over_act_as_weights(name, implementation):
    def closing_over(function, params):
        def step(_, carry, x):
            return function.step_fn(params, carry, x)

        return jaxrnn.FunctionCell(step, lambda _: function.carry_fn(params), (), function.frame)

    if implementation == "auto" and named(name).on_kernel:
        implementation = "kernel"
    problem_of(name).check(layer_of=closing_over, implementation=implementation)


@pytest.mark.parametrize("name", each_function(quick=[]))
def test_vmap_over_rows(name):
    problem = problem_of(name)
    mapped = jax.vmap(problem.scan, (Operands(None, 0, 0, 0), 0))
    problem.check(lambda operands, given: mapped(operands, given))


@pytest.mark.parametrize("name", matrix(FUNCTIONS, quick=["token_gru"]))
def test_per_example_gradients_with_the_sums_apart(name, monkeypatch):
    asked = []
    monkeypatch.setattr(sums, "pay_apart", lambda *args: not asked.append(args))
    problem = Problem(function := named(name), batch=(3,))
    both_passes = problem.both_passes(implementation="kernel" if function.on_kernel else "auto")
    mapped = jax.jit(jax.vmap(both_passes, (Operands(None, 0, 0, None), 0, 0)))
    _, gradients = mapped(problem.operands, problem.given, problem.cotangents)
    assert asked or not function.on_kernel

    # An example's gradients are the batch's, if no other example has a cotangent.
    count, row = len(inexact_leaves(function.params)), 1
    _, pull_back = oracle.scan(function, problem.operands, problem.live, problem.reset)
    alone = [np.zeros_like(d) for d in problem.cotangents]
    for zeros, cotangent in zip(alone, problem.cotangents, strict=True):
        zeros[row] = cotangent[row]
    parts = len(inexact_leaves(problem.operands.initial_carry))
    expected = pull_back([alone[:parts], alone[parts:]])
    assert_matches([d[row] for d in gradients[:count]], expected[:count])
    assert_matches([d.sum(0) for d in gradients[:count]], problem.expected[1][:count])


@pytest.mark.parametrize("name", each_function())
def test_checkpoint(name):
    problem = problem_of(name)
    problem.check(jax.checkpoint(problem.scan))


@pytest.mark.parametrize("name", each_function())
def test_an_ensemble_of_cells(name):
    first = problem_of(name)
    halved = jax.tree.map(lambda weight: weight / 2, first.form.params)
    members = first, dataclasses.replace(first, form=dataclasses.replace(first.form, params=halved))

    def member(cell, cotangents):
        def scan(cell):
            return first.scan(first.operands, first.given, layer_of=lambda *_: cell)

        return oracle.vjp(scan, (cell,), cotangents)

    def stacked(trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    cells = stacked([problem.form.cell() for problem in members])
    got = jax.jit(jax.vmap(member))(cells, stacked([problem.cotangents for problem in members]))
    results, gradients = stacked([problem.expected for problem in members])
    assert_matches(got, (results, gradients[: len(halved)]))


@pytest.mark.parametrize("name", each_function(quick=[]))
def test_forward_mode_is_the_transpose_of_the_oracles_backward(name):
    problem = problem_of(name)
    directions = list(map(problem.draw_like, inexact_leaves(problem.operands)))

    def scan(leaves):
        operands = with_inexact_leaves(problem.operands, leaves)
        return inexact_leaves(problem.scan(operands, problem.given))

    primals = inexact_leaves(problem.operands)
    _, tangents = jax.jit(functools.partial(jax.jvp, scan))((primals,), (directions,))
    cotangents = [np.nan_to_num(d, posinf=1, neginf=1, nan=1) for d in problem.cotangents]
    terms = [np.float64(t) * d for t, d in zip(tangents, cotangents, strict=True)]
    expected = sum(map(np.vdot, problem.expected[1], directions))
    assert abs(sum(map(np.sum, terms)) - expected) < 1e-6 * sum(abs(t).sum() for t in terms)


@pytest.mark.parametrize(
    ("name", "way"), each_function(["explicit", "auto", "shard_map"], quick=["explicit"])
)
def test_rows_on_a_mesh(name, way):
    problem, rows = problem_of(name), P("data")
    specs = Operands(P(), rows, rows, rows), rows, rows
    axis_type = AxisType.Auto if way == "auto" else AxisType.Explicit
    arguments = problem.operands, problem.given, problem.cotangents
    mapped = jax.shard_map(problem.scan, in_specs=specs[:2], out_specs=rows)
    scan = (lambda operands, given: mapped(operands, given)) if way == "shard_map" else None
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        arguments = jax.device_put(arguments, jax.tree.broadcast(specs, arguments))
        compiled = problem.both_passes(scan).lower(*arguments).compile()
        got = compiled(*arguments)
    problem.assert_expected(got)
    if name == "learned_start":  # XLA gathers the operands of some operations, such as an FFT.
        assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("name", each_function())
def test_an_export_for_every_platform_and_any_size(name):
    problem = problem_of(name)
    rows, time = jax.export.symbolic_shape("rows, time")

    def scan(inputs, reset_to, given):
        return problem.scan(problem.operands._replace(inputs=inputs, reset_to=reset_to), given)

    def symbolic(tree, *axes):
        def leaf(array):
            return jax.ShapeDtypeStruct(
                (*axes[: array.ndim], *array.shape[len(axes) :]), array.dtype
            )

        return jax.tree.map(leaf, tree)

    inputs, reset_to, given = problem.operands.inputs, problem.operands.reset_to, problem.given
    types = symbolic(inputs, rows, time), symbolic(reset_to, rows), symbolic(given, rows, time)
    exported = jax.export.export(jax.jit(scan), platforms=("cpu", "cuda", "tpu"))(*types)
    assert "custom_call @jaxrnn_" not in exported.mlir_module()
    assert_matches(exported.call(inputs, reset_to, given), problem.expected[0])


@pytest.mark.parametrize("implementation", matrix(IMPLEMENTATIONS))
def test_check_gradients_passes_over_what_has_none(implementation):
    problem = problem_of("learned_start")
    cell, inputs = problem.form.cell(), problem.operands.inputs
    report = jaxrnn.check_gradients(cell, inputs, implementation=implementation, **problem.given)
    assert len(report.rows) == 6  # Three weights, two inputs, and the carry without its count.


def test_a_cell_is_a_pytree_of_its_params():
    function = named("learned_start")
    doubled = jax.tree.map(lambda weight: 2 * np.asarray(weight), function.cell())
    assert isinstance(doubled, jaxrnn.FunctionCell)
    expected = [2 * np.asarray(weight) for weight in jax.tree.leaves(function.params)]
    assert_matches(jax.tree.leaves(doubled), expected)


@pytest.mark.slow
def test_float64():
    problem = problem_of("learned_start")
    cotangents, expected = problem.cotangents, problem.expected

    def widen(array):
        return np.asarray(array, np.float64) if jnp.issubdtype(array.dtype, np.floating) else array

    operands, cotangents = jax.tree.map(widen, (problem.operands, cotangents))
    with jax.enable_x64():
        assert_matches(problem.both_passes()(operands, problem.given, cotangents), expected, 1e-12)
