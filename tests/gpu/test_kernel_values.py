"""The GPU kernel's values and gradients, in the interpreter."""

import contextlib

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines import gpu, passes, xla
from jaxrnn.engines.gpu import launch
from jaxrnn.graphs import evaluation, tracing
from tests.cases import Case, assert_close, assert_same_bits
from tests.gpu.interpreter import interpreting
from tests.programs import python
from tests.test_own_cells import every_kind, every_kind_step

# Rows that are not live take their infinities through the products.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")

# The interpreter multiplies float32 exactly, and the others round their operands.
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


@pytest.fixture(autouse=True)
def no_races(capsys):
    yield
    assert "RACE" not in capsys.readouterr().out


def in_tf32(case):
    """Rounds the recurrent weights as the kernel will."""
    for name in {"w_h", "w_out"} & set(case.weights):
        case.weights[name] = np.asarray(jax.lax.reduce_precision(case.weights[name], 8, 10))
    case.layer = jax.tree.map_with_path(lambda path, _: case.weights[path[0].name], case.layer)
    return case


@contextlib.contextmanager
def engines(forward, backward):
    """Gives each pass to an engine's module, in plain JAX.

    The interpreter's callbacks cannot pass through jaxrnn's primitive, so what is traced inside
    this context has none: every pass is run where it stands.
    """

    def in_place(op, *arrays):
        if isinstance(op, passes.Pass):
            return op._run((forward if op.work == "forward" else backward).run, *arrays)
        return op.define(*arrays)

    def run_jaxpr(closed, *arrays):
        traced = tracing.trace(jax.extend.core.jaxpr_as_fun(closed), *arrays)

        def compute(one, operands):
            if one.op == "jaxrnn":
                return in_place(one.params["op"], *operands)
            return evaluation.compute(one, operands)

        known = dict(zip(traced.graph.inputs, (*traced.closure, *arrays), strict=True))
        return evaluation.evaluate(traced.graph.outputs, known, compute)

    def call(function):
        closed, results = jax.make_jaxpr(function, return_shape=True)()
        arrays = jax.jit(lambda: run_jaxpr(closed))()
        return jax.tree.structure(results).unflatten(jax.device_get(arrays))

    with interpreting():
        yield call


def run(case, first, second, dtype="float32", *, time_major=False, **options):
    """As `Case.run`, with the forward of one engine and the backward of another."""
    with engines(first, second) as call:
        results = call(lambda: case.run(time_major=time_major, inputs_dtype=dtype, **options))
    for array in results[1], results[4]:
        assert array.dtype == dtype
        assert not array[~case.live].any()
    return results


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("form", "hidden", "dtype", "sizes", "options"),
    [
        ("lstm", 19, "float32", {"batch": (3, 4), "time": 4}, {"time_major": True}),
        ("gru", 100, "float32", {}, {"reverse": True}),  # Two warpgroups.
        ("lstm", 128, "bfloat16", {"batch": (8,), "flags": (), "time": 3}, {}),  # No padding.
        ("gru_before", 130, "float16", {"time": 3, "biases": ()}, {}),  # Two products; a cluster.
    ],
    ids=str,
)
def test_the_kernel_matches_the_oracle_and_the_scan(form, hidden, dtype, sizes, options):
    case = in_tf32(Case(form, hidden=hidden, **sizes))
    got = run(case, gpu, gpu, dtype, **options)
    assert_close(got, case.expected(reverse=options.get("reverse", False)), TOLERANCES[dtype])
    assert_close(got, run(case, xla, xla, dtype, **options), TOLERANCES[dtype] / 2)


@pytest.mark.slow
def test_the_largest_clusters():
    """The interpreter needs a thread of XLA's for each block, and so a process with 8 of those."""
    program = """if True:
        from tests.gpu.test_kernel_values import *
        for form, hidden in [("gru", 256), ("lstm", 200)]:  # Twins backward, then in both passes.
            case = in_tf32(Case(form, hidden=hidden, time=4))
            assert_close(run(case, gpu, gpu), case.expected())
    """
    assert "RACE" not in python("-c", program, JAX_PLATFORMS="cpu", PJRT_NPROC="8").stdout


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_each_group_of_rows_skips_its_padding_but_no_reset_in_it(reverse):
    case = in_tf32(Case("elman", batch=(24,), time=6, hidden=3, flags=()))
    case.reset = np.zeros((24, 6), bool)
    case.options = {"mask": case.live, "reset": case.reset}
    case.live[:8, :2] = case.live[:8, 4:] = case.live[8:16] = case.live[16:, 1:] = False
    case.reset[[0, 1, 2, 3, 4, 8, 16, 17], [0, 1, 2, 4, 5, 3, 0, 1]] = True
    got = run(case, gpu, gpu, reverse=reverse)
    assert_close(got, case.expected(reverse=reverse))
    assert_same_bits((got[0][9], got[3][9]), (case.carry[9], case.d_carry[9]))
    spans = launch.live_spans(case.live.T, 6, 24)
    np.testing.assert_array_equal(spans, [[2, 4], [0, 0], [0, 1]])


@pytest.mark.slow
def test_options_and_noise_with_either_engine_in_either_pass():
    options = {"forget_bias": 1, "cell_clip": 0.8, "recurrent_dropout": 0.3, "zoneout": 0.2}
    options["extra_shapes"] = {"peephole": (3, 19)}
    case, key = in_tf32(Case("lstm", time=4, cell_options=options)), jax.random.key(0)
    expected = run(case, xla, xla, key=key)
    assert_close(run(case, gpu, xla, key=key), expected)
    assert_close(run(case, xla, gpu, key=key), expected)


@pytest.mark.slow
def test_an_own_cell_whose_padded_units_are_nan():
    class Normalised(jaxrnn.Cell):
        num_gates = 2

        def forward(self, weights, carry, from_x):
            a, b = map(jnp.add, from_x, weights.dot(self.recurrent_product, carry))
            h = jax.nn.relu(a) / jnp.sqrt(a * a + b * b)
            return h, h

    case = in_tf32(Case(Normalised, time=3))
    assert_close(run(case, gpu, gpu), run(case, xla, xla))


@pytest.mark.slow
def test_every_kind_of_weight():
    case = in_tf32(every_kind(5))
    assert_close(run(case, gpu, gpu), case.expected(step=every_kind_step))


def test_nan_in_a_live_input_stays_in_its_row_and_episode():
    case = in_tf32(Case("gru", time=4, flags=()))
    reset = np.zeros((5, 4), bool)
    reset[:, 3] = True
    with engines(gpu, gpu) as call:
        clean = np.array(call(lambda: case.scan(reset=reset))[1])
        case.inputs[2, 1, 0] = clean[2, 1:3] = np.nan
        assert_same_bits(call(lambda: case.scan(reset=reset))[1], clean)


@pytest.mark.parametrize(("rows", "time"), [(3, 0), (0, 4)])
def test_no_steps_or_no_rows(rows, time):
    case = Case("elman", batch=(rows,), time=time)
    assert_same_bits(run(case, gpu, gpu), run(case, xla, xla))


def test_a_loss_on_the_final_carry_alone():
    case = in_tf32(Case("gru"))
    case.d_outputs = np.zeros_like(case.d_outputs)

    def gradients():
        primals = case.layer, case.carry, case.inputs
        return jax.vjp(lambda *args: case.scan(*args)[0], *primals)[1](case.d_carry)

    with engines(xla, gpu) as call:
        assert_close(call(gradients), case.expected()[2:])
