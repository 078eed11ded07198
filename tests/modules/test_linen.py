import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, linen, serialization, traverse_util
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxrnn.linen import GRU, LSTM, Elman, GRUCell
from tests.cases import Case, assert_close, assert_same_bits

KEY, INPUTS = jax.random.key(0), Case("gru", batch=(4,), flags=()).inputs


def test_the_names_and_shapes_that_are_documented():
    variables = Elman(4, num_layers=2, bidirectional=True).init(KEY, INPUTS)
    assert traverse_util.flatten_dict(jax.tree.map(jnp.shape, variables), sep="/") == {
        f"params/weights/layers/{index}/{direction}/{name}": shape
        for index, features in enumerate([3, 8])
        for direction in ("forward", "backward")
        for name, shape in [("w_x", (features, 4)), ("w_h", (4, 4)), ("b_x", (4,))]
    }
    restored = serialization.from_bytes(variables, serialization.to_bytes(variables))
    assert_same_bits(restored, variables)


def test_it_replaces_flax_rnn():
    theirs = linen.RNN(linen.GRUCell(6, bias_init=linen.initializers.normal(1)))
    variables = theirs.init(KEY, INPUTS)
    cell = variables["params"]["cell"]
    weights = {
        "w_x": np.hstack([cell[f"i{gate}"]["kernel"] for gate in "rzn"]),
        "w_h": np.hstack([cell[f"h{gate}"]["kernel"] for gate in "rzn"]),
        "b_x": np.hstack([cell[f"i{gate}"]["bias"] for gate in "rzn"]),
        "b_h": np.hstack([np.zeros(12, np.float32), cell["hn"]["bias"]]),
    }
    got = GRU(6).apply({"params": {"weights": weights}}, INPUTS)
    assert_close(got, theirs.apply(variables, INPUTS))


def test_parameters_of_another_form_are_refused():
    variables = GRU(4).init(KEY, INPUTS)
    with pytest.raises(ValueError, match=r"`weights/b_h` to be absent, but it is \(12,\)"):
        GRU(4, reset_after=False).apply(variables, INPUTS)
    with pytest.raises(ValueError, match=r"`weights/b_h` to be \(15,\), but it is \(12,\)"):
        GRU(5).apply(variables, INPUTS)
    with pytest.raises(ValueError, match="the layer's 3 features"):
        GRU(4).apply(variables, INPUTS[..., :2])


def test_noise_needs_a_dropout_key_unless_deterministic():
    module = GRU(4, zoneout=0.5)
    variables = module.init(KEY, INPUTS)
    with pytest.raises(errors.InvalidRngError, match=r'needs `rngs={"dropout": key}`'):
        module.apply(variables, INPUTS)
    quiet = module.clone(deterministic=True).apply(variables, INPUTS)
    assert_same_bits(quiet, module.apply(variables, INPUTS, deterministic=True))


def test_a_cell_is_shared_between_the_steps_of_a_decoder():
    class Decoder(linen.Module):
        @linen.compact
        def __call__(self, inputs):
            cell = GRUCell(4, name="cell")
            carry = cell.initialize_carry(KEY, inputs[:, 0].shape)
            for frame in inputs.swapaxes(0, 1):
                carry, _ = cell(carry, frame)
            return carry

    carry, variables = Decoder().init_with_output(KEY, INPUTS)
    assert_close(carry, GRU(4).apply({"params": variables["params"]["cell"]}, INPUTS)[:, -1])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_partitioning_metadata(axis_type):
    inits = {
        "kernel_init": (linen.initializers.lecun_normal(), (None, "model")),
        "recurrent_kernel_init": (linen.initializers.orthogonal(), (None, "model")),
        "bias_init": (linen.initializers.normal(1), ("model",)),
    }
    module = LSTM(3, peephole=True, **{n: linen.with_partitioning(*i) for n, i in inits.items()})
    variables = module.init(KEY, INPUTS)
    specs = linen.get_partition_spec(variables)
    columns = P(None, "model")
    expected = {"w_x": columns, "w_h": columns, "b_x": P("model"), "peephole": P()}
    assert specs["params"]["weights"] == expected

    plain = LSTM(3, peephole=True, **{name: init for name, (init, _) in inits.items()})
    assert_same_bits(variables, plain.init(KEY, INPUTS))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        placed = jax.tree.unflatten(
            jax.tree.structure(variables),
            map(jax.device_put, jax.tree.leaves(variables), jax.tree.leaves(specs)),
        )
        got = jax.jit(module.apply)(placed, jax.device_put(INPUTS, P("data")))
    assert_close(got, module.apply(variables, INPUTS))
