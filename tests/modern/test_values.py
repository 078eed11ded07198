"""The modern cells against their reference packages, and against their equations."""

import dataclasses

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests import vectors
from tests.cases import IMPLEMENTATIONS, assert_close, normal
from tests.matrices import matrix
from tests.modern import equations

NAMES = list(equations.EQUATIONS)


def weights_of(cell):
    return {path[0].name: weight for path, weight in jax.tree.leaves_with_path(cell)}


def random_cell(name, rng, **options):
    """Of 21 units, in three heads if it has any, with no weight at zero or one."""
    options |= {"num_heads": 3} if name in ("SLSTMCell", "RGLRUCell") else {}
    sizes = 21 if name == "RGLRUCell" else 5, 21
    form = jax.eval_shape(lambda: getattr(jaxrnn, name).init(jax.random.key(0), *sizes, **options))
    return jax.tree.map(lambda weight: normal(rng, *weight.shape, scale=0.5), form)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "implementation"),
    matrix(NAMES, IMPLEMENTATIONS, quick=[(name, "kernel") for name in NAMES]),
)
def test_the_reference_vectors_match(name, implementation):
    case = vectors.load("modern", name)
    weights = {key: case[key] for key in case if not key.startswith(("inputs", "outputs", "d_"))}

    @jax.jit
    def both_passes(cell, inputs, d_outputs):
        run = lambda *args: jaxrnn.scan(*args, implementation=implementation)[1]  # noqa: E731
        outputs, pull_back = jax.vjp(run, cell, inputs)
        return outputs, *pull_back(d_outputs)

    outputs, d_cell, d_inputs = both_passes(
        getattr(jaxrnn, name)(**weights), case["inputs"], case["d_outputs"]
    )
    got = {"outputs": outputs, "d_inputs": d_inputs}
    got |= {f"d_{key}": gradient for key, gradient in weights_of(d_cell).items()}
    assert got.keys() == case.keys() - {"inputs", "d_outputs", *weights}
    assert_close(got, {key: case[key] for key in got})


def hold_to_equations(cell, rng, implementation, dtype=np.float32, tolerance=2e-5):
    """With holes, resets and a carry, and NaN wherever a step is not live."""
    name, frames = type(cell).__name__, (4, 7)
    live, reset = rng.random(frames) < 0.8, rng.random(frames) < 0.2
    inputs, d_outputs = (
        np.where(live[..., None], normal(rng, *frames, width), np.nan).astype(dtype)
        for width in (cell.in_features, cell.out_features)
    )
    carry, d_carry = (
        jax.tree.map(lambda width: 0.6 + rng.random((4, width), np.float32), cell.carry_features)
        for _ in range(2)
    )

    @jax.jit
    def both_passes(*primals):
        def run(cell, carry, inputs):
            options = {"mask": live, "reset": reset, "implementation": implementation}
            return jaxrnn.scan(cell, inputs, initial_carry=carry, **options)

        results, pull_back = jax.vjp(run, *primals)
        return *results, *pull_back((d_carry, d_outputs))

    finals, expected_outputs = [], np.zeros(d_outputs.shape)

    def loss(primals):
        (weights, carry, inputs), total = primals, 0
        for row in range(4):
            start = [part[row] for part in carry]
            final, ys = equations.scan_row(name, weights, start, inputs[row], live[row], reset[row])
            finals.append([autograd.tracer.getval(part) for part in final])
            expected_outputs[row, live[row]] = [autograd.tracer.getval(y) for y in ys]
            cotangents = *(d[row] for d in jax.tree.leaves(d_carry)), *d_outputs[row, live[row]]
            total += sum(map(anp.dot, [*final, *ys], map(np.float64, cotangents)))
        return total

    primals = weights_of(cell), jax.tree.leaves(carry), inputs
    gradients = autograd.grad(loss)(jax.tree.map(np.float64, primals))
    final, outputs, d_cell, d_start, d_inputs = both_passes(cell, carry, inputs)
    assert outputs.dtype == d_inputs.dtype == dtype
    assert {part.dtype for part in jax.tree.leaves((final, d_cell))} == {np.dtype(np.float32)}
    expected = [np.stack(parts) for parts in zip(*finals, strict=True)], expected_outputs, gradients
    assert_close((final, outputs, weights_of(d_cell), d_start, d_inputs), expected, tolerance, 1e-2)


@pytest.mark.parametrize(
    ("name", "implementation"), matrix(NAMES, ["xla", "kernel"], quick=[("RGLRUCell", "kernel")])
)
def test_the_sequence_contract_holds(name, implementation):
    rng = np.random.default_rng(0)
    hold_to_equations(random_cell(name, rng), rng, implementation)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_inputs_keep_a_float32_carry(name):
    rng = np.random.default_rng(1)
    hold_to_equations(random_cell(name, rng), rng, "kernel", jnp.bfloat16, 5e-2)


def saturated(name, rng):
    """Each gate is open or shut in many units, beyond the range of a float32's exponential."""
    cell = random_cell(name, rng)
    shift = next(key for key in ("b_x", "b_norm", "nu_log") if key in weights_of(cell))
    changed = {
        key: weight + rng.choice(np.float32([-120, -20, 0, 20, 120]), weight.shape) / scale
        for key, weight in weights_of(cell).items()
        if key in (shift, "a_param") and (scale := 4 if key == "nu_log" else 1)
    }
    return dataclasses.replace(cell, **changed)


@pytest.mark.parametrize("name", matrix(NAMES, quick=["MinLSTMCell"]))
def test_saturated_gates_have_the_true_values_and_gradients(name):
    rng = np.random.default_rng(2)
    cell = saturated(name, rng)
    hold_to_equations(cell, rng, "kernel", tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_saturated_gates_pass_check_gradients(name):
    rng = np.random.default_rng(3)
    cell = saturated(name, rng)
    inputs = normal(rng, 3, 6, cell.in_features)
    assert jaxrnn.check_gradients(cell, inputs, seq_lengths=[6, 2, 0], implementation="kernel").ok


def test_the_slstm_has_the_true_gradient_where_its_gates_tie():
    """With the forget gate open and no input to `i`, `h` is a mean, and `i = l` in every step."""
    w_x, w_h = np.float32([[0, 0, 1, 0]]), np.zeros((1, 1, 4))
    cell = jaxrnn.SLSTMCell(w_x, w_h, [0, 200, 0, 200], activation_fn=jax.nn.identity)
    gradient = jax.jit(jax.grad(lambda cell: jaxrnn.scan(cell, [[2.0], [4.0]])[0].h[0]))(cell)
    assert_close(gradient.w_x, np.float32([[1, 0, 3, 0]]))  # The variance of x, and its mean.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SLSTMCell", "LayerNormGRUCell", "LayerNormLSTMCell"])
def test_recurrent_dropout_acts_on_what_reaches_w_h(name):
    rng, key = np.random.default_rng(4), jax.random.key(0)
    cell, inputs = random_cell(name, rng, recurrent_dropout=0.5), normal(rng, 3, 5)
    # An identity with the same key and width shows the mask.
    probe = jaxrnn.ElmanCell(np.zeros((1, 21)), np.eye(21), recurrent_dropout=0.5)
    keep = 2.0 * (np.asarray(jaxrnn.step(probe, np.ones(21), [0.0], key=key)[0]) != 0)
    start = [np.zeros(21)] * len(jax.tree.leaves(cell.carry_features))
    _, expected = equations.scan_row(name, weights_of(cell), start, inputs, [1] * 3, [0] * 3, keep)
    assert_close(jaxrnn.scan(cell, inputs, key=key)[1], np.array(expected))
