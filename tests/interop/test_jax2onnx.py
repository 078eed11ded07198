"""With `implementation="autodiff"`, a whole model is plain JAX, which jax2onnx can export."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.programs import python


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs jax2onnx")
def test_a_whole_model_runs_in_onnx_runtime():
    """In a process of its own, because jax2onnx patches JAX."""
    assert "the same" in python("-m", "tests.interop.test_jax2onnx").stdout


def main():
    import jax2onnx
    import onnxruntime

    keys, rng = jax.random.split(jax.random.key(0), 3), np.random.default_rng(0)
    table, head = (jnp.float32(rng.standard_normal(shape)) for shape in [(11, 5), (6, 3)])
    both = jaxrnn.Bidirectional(
        jaxrnn.LSTMCell.init(keys[0], 5, 7), jaxrnn.GRUCell.init(keys[1], 5, 4)
    )
    layer = jaxrnn.Stack([both, jaxrnn.GRUCell.init(keys[2], 11, 6)])

    def model(tokens, lengths, implementation="autodiff"):
        options = {"seq_lengths": lengths, "implementation": implementation}
        carry, outputs = jaxrnn.scan(layer, table[tokens], **options)
        return outputs @ head, carry[1] @ head

    inputs = rng.integers(11, size=(3, 9), dtype=np.int32), np.int32([9, 0, 4])
    expected = model(*inputs, "auto")
    exported = jax2onnx.to_onnx(model, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in inputs])
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    got = session.run(None, dict(zip(names, inputs, strict=True)))
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
    print("the same")


if __name__ == "__main__":
    main()
