"""Data parallelism with the default carry: one device's answer, and no gathering of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.cases import Case, assert_close

CASE = Case(("bidirectional", "lstm", "gru"), batch=(16,), hidden=4, flags=("seq_lengths",))
ARGS = CASE.layer, CASE.inputs, np.int32(CASE.options["seq_lengths"])


def training(**options):
    def loss(layer, inputs, lengths):
        carry, outputs = jaxrnn.scan(layer, inputs, seq_lengths=lengths, **options)
        return jnp.sin(outputs).sum() + jnp.cos(carry[1]).sum()

    return jax.value_and_grad(loss, (0, 1))


@pytest.fixture(scope="module")
def expected():
    return training(implementation="autodiff")(*ARGS)


def placed(mesh, *specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(ARGS, specs, strict=True)]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("axis_type", "implementation"),
    [(AxisType.Auto, "auto"), (AxisType.Explicit, "kernel"), (AxisType.Explicit, "xla")],
)
def test_jit_on_a_mesh(axis_type, implementation, expected):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    args = placed(mesh, P(), P("data"), P("data"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(training(implementation=implementation)).lower(*args).compile()
        got = compiled(*args)
    assert_close(got, expected)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_weights_sharded_over_a_model_axis(axis_type, expected):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    layer, *data = placed(mesh, P(), P("data"), P())
    lstm = jax.tree.map(
        lambda w: jax.device_put(w, NamedSharding(mesh, P(*[None] * (w.ndim - 1), "model"))),
        layer.forward,
    )
    with jax.set_mesh(mesh):
        got = jax.jit(training())(jaxrnn.Bidirectional(lstm, layer.backward), *data)
    assert_close(got, expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_per_example_gradients_of_a_large_cell(axis_type):
    case = Case("gru", batch=(8,), hidden=110, flags=("seq_lengths",))
    args = case.layer, case.inputs, np.int32(case.options["seq_lengths"])
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))

    def per_example(**options):
        return jax.jit(jax.vmap(training(**options), (None, 0, 0)))

    expected = per_example(implementation="autodiff")(*args)
    with jax.set_mesh(mesh):
        got = per_example()(*map(jax.device_put, args, (P(), P("data"), P("data"))))
    assert_close(got, expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", ["kernel", "xla", "autodiff"])
def test_shard_map(implementation, expected):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    specs = P(), P("data"), P("data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=(P(), specs[:2]))
    def train(*args):
        loss, gradients = training(implementation=implementation)(*args)
        return jax.lax.psum(loss, "data"), gradients

    compiled = train.lower(*placed(mesh, *specs)).compile()
    assert_close(compiled(*placed(mesh, *specs)), expected)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", ["kernel", "xla"])
def test_a_loss_on_the_final_carry_alone(implementation):
    def loss(layer, inputs, lengths):
        carry, _ = jaxrnn.scan(layer, inputs, seq_lengths=lengths, implementation=implementation)
        return jnp.cos(carry[0].h).sum()

    expected, specs = jax.jit(jax.grad(loss))(*ARGS), (P(), P("data"), P("data"))
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        for train in jax.grad(loss), jax.shard_map(jax.grad(loss), in_specs=specs, out_specs=P()):
            assert_close(jax.jit(train)(*placed(mesh, *specs)), expected)


def test_pmap(expected):
    shards = [array.reshape(4, 4, *array.shape[1:]) for array in ARGS[1:]]
    train = jax.pmap(training(implementation="kernel"), in_axes=(None, 0, 0))
    assert "all-gather" not in train.lower(CASE.layer, *shards).compile().as_text()
    loss, (d_layer, d_inputs) = jax.device_get(train(CASE.layer, *shards))
    totals = jax.tree.map(lambda array: array.sum(0), (loss, d_layer))
    assert_close((totals, d_inputs.reshape(CASE.inputs.shape)), expected)


def test_initialize_carry_is_sharded_like_the_frame():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    frame = jax.device_put(CASE.inputs[:, 0], NamedSharding(mesh, P("data")))
    for part in jax.tree.leaves(jaxrnn.initialize_carry(CASE.layer, frame)):
        assert part.sharding.is_equivalent_to(frame.sharding, part.ndim)


@pytest.mark.parametrize("on_mesh", ["layer", "initial_carry", "seq_lengths"])
def test_inputs_from_the_host_meet_a_sharded_operand(on_mesh):
    operands = {"layer": CASE.layer, "initial_carry": CASE.carry, "seq_lengths": ARGS[2]}
    expected = jaxrnn.scan(inputs=CASE.inputs, **operands)
    with jax.set_mesh(jax.make_mesh((2,), ("any",), (AxisType.Explicit,))):
        operands[on_mesh] = jax.tree.map(
            lambda a: jax.device_put(a, P() if len(a) % 2 else P("any")), operands[on_mesh]
        )
        assert_close(jaxrnn.scan(inputs=CASE.inputs, **operands), expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_options_and_noise_on_a_mesh(axis_type):
    shapes = {"peephole": (3, 4), "w_proj": (4, 3)}
    options = {"extra_shapes": shapes, "zoneout": 0.2, "recurrent_dropout": 0.2}
    cell = Case("lstm", hidden=4, cell_options=options).layer
    stack = jaxrnn.Stack([cell, cell], dropout=0.2)

    def loss(layer, inputs, lengths):
        outputs = jaxrnn.scan(layer, inputs, seq_lengths=lengths, key=jax.random.key(0))[1]
        return jnp.sin(outputs).sum()

    train = jax.jit(jax.grad(loss, (0, 1)))
    expected = train(stack, *ARGS[1:])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        args = jax.device_put(stack, P()), *jax.device_put(ARGS[1:], P("data"))
        compiled = train.lower(*args).compile()
        assert_close(compiled(*args), expected)
    assert "all-gather" not in compiled.as_text()
