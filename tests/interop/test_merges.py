"""`merge` and `Residual` in each converter, and what none of them can hold."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrnn
from jaxrnn import Bidirectional, Residual, interop
from tests.interop.common import FEATURES, INPUTS, LENGTHS, LIVE, Draw, assert_close, run
from tests.modern.test_making import NAMES, cell_of

each_merge = pytest.mark.parametrize("merge", ["sum", "mean", "mul"])


def both_ways(merge):
    draw = Draw()
    return Bidirectional(*(draw.cell("Elman", hidden=FEATURES, biases=1) for _ in range(2)), merge)


@each_merge
def test_keras_merges_alike(merge):
    pytest.importorskip("keras")
    theirs = interop.to_keras(both_ways(merge))
    assert_close(theirs(INPUTS), run(both_ways(merge), lengths=None)[1])
    assert interop.from_keras(theirs).merge == merge


@each_merge
def test_flax_merges_alike(merge):
    module, variables = interop.to_flax(both_ways(merge), linen=True)
    assert_close(module.apply(variables, INPUTS), run(both_ways(merge), lengths=None)[1])
    assert interop.from_flax(module, variables).merge == merge


@pytest.mark.parametrize(
    ("merge_fn", "merge"),
    [
        (jnp.add, "sum"),
        (operator.mul, "mul"),
        (lambda a, b: b + a, "sum"),
        (lambda a, b: 0.5 * (a + b), "mean"),
        (lambda a, b: (a + b) / 2.0, "mean"),
        (lambda a, b: jnp.concatenate((a, b), -1), "concat"),
        (lambda a, b: jnp.concatenate((b, a), -1), None),
        (lambda a, b: (a + b) / 3, None),
        (lambda a, b: (a + b).clip(-1e6, 1e6), None),
    ],
)
def test_a_merge_fn_is_known_by_what_it_computes(merge_fn, merge):
    rnn = interop.to_flax(Draw().cell("Elman"))
    module = nnx.Bidirectional(rnn, rnn, merge_fn=merge_fn)
    if merge is None:
        with pytest.raises(ValueError, match="`merge_fn`"):
            interop.from_flax(module)
    else:
        assert interop.from_flax(module).merge == merge


@each_merge
@pytest.mark.parametrize("ragged", [True, False])
def test_onnx_runtime_runs_a_residual_around_a_merge(merge, ragged):
    runtime, layer = pytest.importorskip("onnxruntime"), Residual(both_ways(merge))
    model = interop.to_onnx(layer, sequence_lens=ragged).SerializeToString()
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feeds = {"inputs": INPUTS}
    if ragged:
        feeds = {"inputs": np.where(LIVE[..., None], INPUTS, np.nan), "sequence_lens": LENGTHS}
    assert_close(session.run(None, feeds), run(layer, lengths=LENGTHS if ragged else None)[::-1])


def test_pytorch_refuses_a_merge():
    with pytest.raises(ValueError, match="cannot hold `merge='sum'`"):
        interop.to_torch_state_dict(both_ways("sum"))


CONVERTERS = {
    "torch": interop.to_torch_state_dict,
    "keras": interop.to_keras,
    "flax": interop.to_flax,
    "onnx": interop.to_onnx,
}


@pytest.mark.parametrize("package", CONVERTERS)
@pytest.mark.parametrize("name", [*NAMES, "FunctionCell"])
def test_no_converter_takes_another_cell(name, package):
    if package in ("keras", "onnx"):
        pytest.importorskip(package)
    function = jaxrnn.FunctionCell(lambda p, h, x: (h, x), lambda p: 0, [0.5, jax.nn.relu], 0.0)
    cell = function if name == "FunctionCell" else cell_of(name)
    for layer in cell, Bidirectional(cell, cell):
        with pytest.raises(ValueError, match=f"no counterpart of `{name}`"):
            CONVERTERS[package](layer)
        for of_carry in interop.carry_to_keras, interop.carry_from_torch:
            with pytest.raises(ValueError, match=f"no counterpart of `{name}`"):
                of_carry(layer, None)


@pytest.mark.parametrize("package", ["torch", "keras", "flax"])
def test_only_onnx_takes_a_residual(package):
    if package == "keras":
        pytest.importorskip(package)
    with pytest.raises(ValueError, match="no counterpart of `Residual`"):
        CONVERTERS[package](Residual(Draw().cell("GRU", hidden=FEATURES)))
