"""A backward pass that does without a residual, here at sizes at which that would not pay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.engines import cpu, sparing
from jaxrnn.graphs.vocabulary import Unsupported
from tests.cases import Case, assert_close
from tests.matrices import matrix
from tests.test_transforms import ARGS, TRANSFORMS, loss_with, summed

RAGGED = "seq_lengths", "mask"


@pytest.fixture(autouse=True)
def spared(monkeypatch):
    """Lists the passes that have spared one."""
    calls, run = [], sparing.run
    monkeypatch.setattr(sparing, "FEWEST_VALUES", 0)
    monkeypatch.setattr(sparing, "run", lambda *args: calls.append(args) or run(*args))
    jax.clear_caches()
    yield calls
    jax.clear_caches()


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("form", "sizes", "options"),
    [
        ("lstm", {"flags": RAGGED}, {}),
        ("lstm", {"flags": RAGGED, "batch": (2, 3)}, {"reverse": True, "time_major": True}),
        ("lstm", {"flags": (), "batch": (), "time": 1}, {}),
        ("lstm", {"flags": RAGGED, "cell_options": {"extra_shapes": {"peephole": (3, 19)}}}, {}),
    ],
    ids=str,
)
def test_it_matches_the_oracle(form, sizes, options, spared):
    Case(form, **sizes).check("kernel", **options)
    assert spared


@pytest.fixture
def no_kernel(monkeypatch):
    """As on Auto mesh axes, "auto" finds out only after it has spared the residual."""

    def refuse(*_, **__):
        raise Unsupported("this is a test")

    monkeypatch.setattr(cpu, "run", refuse)


@pytest.mark.sample(1)
@pytest.mark.usefixtures("no_kernel")
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"flags": RAGGED}, {}),
        ({"flags": RAGGED, "batch": (2, 3)}, {"reverse": True, "time_major": True}),
        ({"flags": (), "batch": (), "time": 1}, {}),
    ],
    ids=str,
)
def test_the_scan_that_stands_in_matches_the_oracle(sizes, options, spared):
    Case("lstm", **sizes).check("auto", **options)
    assert spared


@pytest.mark.usefixtures("no_kernel")
def test_the_scan_that_stands_in_needs_hardly_more_memory(spared):
    cell, inputs = jaxrnn.LSTMCell.init(jax.random.key(0), 16, 32), np.ones((8, 500, 16), "f")

    def memory(way):
        loss = jax.grad(lambda cell, x: jaxrnn.scan(cell, x, implementation=way)[0][0].sum())
        return jax.jit(loss).lower(cell, inputs).compile().memory_analysis().temp_size_in_bytes

    assert memory("auto") < 1.1 * memory("xla")
    assert spared


@pytest.mark.parametrize(("form", "flags"), [("gru", ()), ("lstm", ("reset",))])
def test_a_carry_that_other_math_reads_is_kept(form, flags, spared):
    Case(form, flags=flags).check("kernel")
    assert not spared


def test_no_carry_that_no_step_reads_reaches_a_gradient(spared):
    """Row 1 has no steps, and row 0 overflows in its last, whose outputs the loss ignores."""

    def step(w, h, x):
        g = x + h @ w
        return g * g, g

    w, inputs = np.float32([[0.5, 0.25], [0.125, 1]]), np.float32([[[1, 2], [3e19, 1]]] * 2)
    cell = jaxrnn.FunctionCell(step, lambda _: jnp.zeros(2), w, frame=jnp.zeros(2))
    options = {"seq_lengths": [2, 0], "initial_carry": np.float32([[1, 3], [np.nan, np.inf]])}
    grads = jax.grad(lambda cell: jaxrnn.scan(cell, inputs, **options)[1][:, 0].sum())(cell)
    np.testing.assert_array_equal(grads.params, [[1, 1], [3, 3]])
    assert spared


CHAINS = TRANSFORMS | {
    "second derivative": lambda f: jax.grad(
        summed(lambda *args: jax.grad(f)(*args).layers[0].forward.w_h)
    )(*ARGS)
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", matrix(["ensemble", "second derivative", "per-example gradients"], quick=["ensemble"])
)
def test_a_transform_matches_autodiff(name, spared):
    got, expected = (
        jax.jit(lambda way=way: CHAINS[name](functools.partial(loss_with, way)))()
        for way in ("auto", "autodiff")
    )
    assert_close(got, expected, 1e-4)
    assert spared


def test_rows_on_several_devices(spared):
    case = Case("lstm", batch=(8,), flags=())
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    inputs = jax.device_put(case.inputs, jax.NamedSharding(mesh, jax.P("data")))

    def gradient(inputs, implementation):
        def loss(cell):
            return jnp.sin(jaxrnn.scan(cell, inputs, implementation=implementation)[1]).sum()

        return jax.jit(jax.grad(loss))(case.layer)

    with jax.set_mesh(mesh):
        got = gradient(inputs, "auto")
    assert_close(got, gradient(case.inputs, "autodiff"))
    assert spared
