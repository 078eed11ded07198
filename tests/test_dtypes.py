"""Rule 7 of the contract, and input as users bring it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import CELLS, Case, assert_close, assert_same_bits


def dtypes(tree):
    return {leaf.dtype for leaf in jax.tree.leaves(tree)}


@pytest.mark.sample(1)
@pytest.mark.parametrize("form", CELLS)
def test_float64_pins_the_hand_derived_backward(form):
    case = Case(form)
    with jax.enable_x64():
        got = case.run(dtype=np.float64)
    assert dtypes(got) == {np.dtype(np.float64)}
    assert_close(got, case.expected(), tolerance=1e-12)


def test_float32_stays_float32_under_x64():
    case = Case("elman", cell_options={"activation_fn": lambda a: jnp.where(a > 0, a, 0.0)})
    expected = case.run(implementation="autodiff")
    with jax.enable_x64():
        got = case.run(implementation="kernel")
    assert dtypes(got) == {np.dtype(np.float32)}
    assert_close(got, expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", ["auto", "autodiff"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_inputs_keep_a_float32_carry(dtype, implementation):
    case = Case("lstm")
    (carry, outputs), pull_back = jax.vjp(
        lambda *args: case.scan(*args, implementation=implementation),
        *(case.layer, case.carry, case.inputs.astype(dtype)),
    )
    d_layer, d_carry, d_inputs = pull_back((case.d_carry, case.d_outputs.astype(dtype)))
    assert dtypes((outputs, d_inputs)) == {np.dtype(dtype)}
    assert dtypes((carry, d_layer, d_carry)) == {np.dtype(np.float32)}
    got = carry, outputs, d_layer, d_carry, d_inputs
    assert_close(got, case.expected(), tolerance=4 * float(jnp.finfo(dtype).eps))


def test_a_float32_carry_keeps_what_bfloat16_would_lose():
    cell = jaxrnn.LSTMCell(np.zeros((1, 4)), np.zeros((1, 4)), [30, 30, 1e-3, 0])  # c += 0.001
    carry, _ = jaxrnn.scan(cell, jnp.zeros((100, 1), jnp.bfloat16), initial_carry=([1], [0]))
    np.testing.assert_allclose(carry[0], [1.1], rtol=1e-5)


def test_bfloat16_weights_and_carry_meet_float32_inputs_on_the_kernel():
    case = Case("gru")
    narrow = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (case.layer, case.carry))
    widened = jax.tree.map(lambda array: array.astype(np.float32), narrow)
    results, pull_back = jax.vjp(lambda *args: case.scan(*args, implementation="kernel"), *narrow)
    assert_same_bits(results, case.scan(*widened, implementation="kernel"))
    assert dtypes(pull_back((case.d_carry, case.d_outputs))) == {np.dtype(jnp.bfloat16)}


def test_matmul_precision_reaches_every_product():
    case = Case("gru_before")

    def loss(layer):
        with jax.default_matmul_precision("highest"):
            return case.scan(layer, implementation="xla")[1].sum()

    text = jax.jit(jax.grad(loss)).lower(case.layer).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)


def test_strict_promotion_rules_are_kept():
    case = Case("lstm")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        case.check("xla")
        case.check("kernel")


def test_lists_and_float64_arrays_give_the_same_bits():
    case = Case("lstm")
    for convert in (lambda array: array.tolist(), np.float64):
        flags = {name: flag.tolist() for name, flag in case.options.items()}
        layer = jaxrnn.LSTMCell(**{name: convert(w) for name, w in case.weights.items()})
        got = case.scan(layer, tuple(map(convert, case.carry)), convert(case.inputs), **flags)
        assert_same_bits(got, case.scan())


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64])
def test_lengths_of_any_integer_type(dtype):
    case = Case("lstm")
    assert_same_bits(case.scan(seq_lengths=case.options["seq_lengths"].astype(dtype)), case.scan())


def test_a_list_of_traced_lengths():
    case = Case("lstm")
    lengths = case.options["seq_lengths"].tolist()
    assert_same_bits(jax.jit(lambda lengths: case.scan(seq_lengths=lengths))(lengths), case.scan())


def test_integer_weights_become_floats():
    cell = jaxrnn.ElmanCell([[1]], np.array([[2]], np.int8))
    assert_same_bits(cell, jaxrnn.ElmanCell([[1.0]], [[2.0]]))
    assert not jax.typeof(cell.w_x).weak_type
