"""`Residual`, and the `merge` of a `Bidirectional`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import Bidirectional, FunctionCell, Residual, exporting
from tests.cases import IMPLEMENTATIONS, Case, assert_close, assert_refused
from tests.matrices import matrix

FORMS = {
    "mul": ("residual", ("mul", "elman", "gru")),
    "mean": ("stack", ("mean", "lstm", "gru"), ("residual", ("reversed", "elman"))),
    "sum": ("sum", ("residual", "lstm"), ("residual", "elman")),
}


def elman(features, hidden):
    return jaxrnn.ElmanCell(np.ones((features, hidden)), np.eye(hidden))


def function(of_x, frame):
    return FunctionCell(lambda _, carry, x: (carry, of_x(x)), lambda _: (), None, frame)


@pytest.mark.parametrize(
    ("form", "implementation"), matrix(FORMS, IMPLEMENTATIONS, quick=[("mul", "kernel")])
)
def test_values_and_gradients_match_the_oracle(form, implementation):
    options = {"time_major": form == "mean", "reverse": form == "sum"}
    Case(FORMS[form], hidden=5).check(implementation, **options)


def test_a_residual_steps_as_it_scans():
    case = Case(("residual", "lstm"), time=3, flags=("mask", "reset"))
    carry, frames = jaxrnn.initialize_carry(case.layer, case.inputs[:, 0]), []
    assert isinstance(carry, jaxrnn.LSTMCarry)
    for t in range(case.time):
        flags = {name: flag[:, t] for name, flag in case.options.items()}
        carry, output = jaxrnn.step(case.layer, carry, case.inputs[:, t], **flags)
        frames.append(output)
    assert_close((carry, np.stack(frames, 1)), jaxrnn.scan(case.layer, case.inputs, **case.options))


@pytest.mark.parametrize(("merge", "formula"), [("sum", np.add), ("mul", np.multiply)])
def test_pytrees_are_merged_leaf_by_leaf(merge, formula):
    def total(_, carry, x):
        carry = jax.tree.map(jnp.add, carry, x)
        return carry, carry

    frame = {"count": np.int32(0), "image": np.zeros((2, 3), np.complex64)}
    cell, rng = FunctionCell(total, lambda _: frame, None, frame), np.random.default_rng(0)
    inputs = {"count": rng.integers(1, 9, 5), "image": rng.random((5, 2, 3)) + 1j}
    inputs["image"][4] = np.nan
    _, outputs = jaxrnn.scan(Residual(Bidirectional(cell, cell, merge)), inputs, seq_lengths=4)
    for name, x in inputs.items():
        expected = x[:4] + formula(x[:4].cumsum(0), x[3::-1].cumsum(0)[::-1])
        np.testing.assert_allclose(outputs[name], [*expected, 0 * x[0]], 1e-5)
        assert outputs[name].dtype == frame[name].dtype


def test_they_survive_serialisation():
    layer = Residual(Bidirectional(elman(2, 2), elman(2, 2), "mean"))
    exported = jax.export.export(jax.jit(lambda layer: layer))(layer)
    assert jax.export.deserialize(exported.serialize()).out_tree == jax.tree.structure(layer)


def test_an_export_from_before_merge_existed_joins_the_directions():
    assert exporting._read_options(Bidirectional, b"[]") == ("concat",)


SAME, X = function(lambda x: x, np.zeros(2)), np.ones((3, 2))
COUNTS, SIGNS = function(jnp.int32, np.zeros(2)), function(lambda x: x > 0, np.zeros(2))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Residual(elman(2, 3)), "widths must agree.*takes 2 features and outputs 3"),
        (lambda: Residual(Bidirectional(elman(2, 2), elman(2, 2))), "outputs 4.*merge='sum'"),
        (lambda: Bidirectional(elman(2, 2), elman(2, 1), "sum"), "cannot be merged.*got 2 and 1"),
        (lambda: Bidirectional(SAME, SAME, "ave"), "`merge` must be one of.*'mean'.*got 'ave'"),
        (lambda: Bidirectional(SAME, SAME, jnp.add), "`merge` must be one of"),
        (
            lambda: jaxrnn.scan(Residual(function(lambda x: x[:1], np.zeros(2))), X),
            r"`Residual`.*same widths.*float32\[2\] and float32\[1\]",
        ),
        (
            lambda: jaxrnn.scan(Residual(function(lambda x: (x, x), np.zeros(2))), X),
            "`Residual`.*one structure",
        ),
        (lambda: jaxrnn.scan(Bidirectional(SAME, elman(2, 1), "mul"), X), "'mul'.*same widths"),
        (lambda: jaxrnn.scan(Bidirectional(COUNTS, COUNTS, "mean"), X), "both be floating"),
        (lambda: jaxrnn.scan(Bidirectional(SIGNS, SIGNS, "sum"), X), r"both be integer.*bool\[2\]"),
        (lambda: jaxrnn.step(Residual(jaxrnn.Reversed(SAME)), None, X), "reads backward"),
    ],
)
def test_what_cannot_be_merged_is_refused(mistake, words):
    assert_refused(mistake, ValueError, words)
