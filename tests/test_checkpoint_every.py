"""`checkpoint_every` changes the memory of a training step, and no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxrnn
from tests.cases import IMPLEMENTATIONS, Case, assert_close, assert_refused
from tests.modules.frameworks import each_framework


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_every_engine_matches_the_oracle(implementation):
    case = Case(("stack", ("bidirectional", "lstm", "gru"), "elman"), batch=(2, 3), hidden=4)
    assert_close(case.run(implementation=implementation, checkpoint_every=3), case.expected())


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("time", "every", "flags", "options"),
    [
        (7, 3, (), {"reverse": True}),
        (6, 3, ("reset",), {}),
        (7, 1, ("mask",), {"drop_states": True}),
        (7, np.int8(5), ("seq_lengths", "reset"), {"reverse": True, "drop_states": True}),
        (7, 10**12, ("seq_lengths",), {}),
        (0, 3, (), {}),
    ],
)
def test_any_length(time, every, flags, options):
    case = Case("gru", time=time, hidden=4, flags=flags)
    got = case.run(checkpoint_every=every, time_major=time == 7, **options)
    assert_close(got, case.expected(**options))


@pytest.mark.slow
def test_the_noise_is_the_same():
    case = Case("lstm", hidden=4, cell_options={"zoneout": 0.3, "recurrent_dropout": 0.3})
    assert_close(*(case.run(key=jax.random.key(0), checkpoint_every=n) for n in (3, None)))


CASE = Case("gru", batch=(4,), hidden=4, flags=())


def gradient(inputs, every=3):
    def loss(cell):
        return jnp.sin(jaxrnn.scan(cell, inputs, checkpoint_every=every)[1]).sum()

    return jax.grad(loss)(CASE.layer)


@pytest.mark.slow
def test_a_sharded_batch_is_not_gathered():
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        inputs = jax.device_put(CASE.inputs, P("data"))
        compiled = jax.jit(gradient).lower(inputs).compile()
        got = compiled(inputs)
    assert_close(got, gradient(CASE.inputs, None))
    assert "all-gather" not in compiled.as_text()


def test_an_export_of_any_length():
    inputs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, time, 3"), np.float32)
    exported = jax.export.export(jax.jit(gradient))(inputs)
    assert_close(exported.call(CASE.inputs), gradient(CASE.inputs, None))


def memory(loss, *args):
    return jax.jit(jax.grad(loss)).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.sample(1)
@pytest.mark.parametrize(("every", "floats"), [(None, 5.2), (64, 1.1)])
def test_a_long_lstm_keeps_few_floats_for_each_unit_of_each_step(every, floats):
    inputs = jax.ShapeDtypeStruct((16, 4000, 64), np.float32)
    cell = jax.eval_shape(lambda: jaxrnn.LSTMCell.init(jax.random.key(0), 64, 128))
    used = memory(lambda *args: jaxrnn.scan(*args, checkpoint_every=every)[0].h.sum(), cell, inputs)
    assert used < floats * 4 * 16 * 4000 * 128


@each_framework
def test_a_module_passes_it_on(framework):
    def training(every):
        bound = framework(framework.ours.Recurrent(CASE.layer, checkpoint_every=every))
        inputs = jax.ShapeDtypeStruct((4, 5000, 3), np.float32)
        return memory(lambda *args: bound.apply(*args).sum(), bound.params, inputs)

    assert training(50) < 0.7 * training(None)


@pytest.mark.parametrize(("every", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_it_must_be_a_positive_integer(every, error):
    assert_refused(lambda: CASE.scan(checkpoint_every=every), error, "`checkpoint_every`")
