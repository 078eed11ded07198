"""A `FunctionCell` in `Recurrent` and `RecurrentCell`, against its step function in a loop."""

import pickle
from typing import NamedTuple

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxrnn
from tests.cases import assert_close, assert_same_bits, normal
from tests.matrices import matrix
from tests.modules.frameworks import NNX, Linen, each_framework

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
LENGTHS = np.array([4, 2, 0])


class Head(NamedTuple):
    w: np.ndarray
    gain: float


PARAMS = {
    "w": [normal(RNG, 3, 5), normal(RNG, 5, 5, scale=0.4)],
    "start": normal(RNG, 5),
    "head": Head(normal(RNG, 5, 2), 0.5),
    "order": np.array([1, 0]),
    "squash": jnp.tanh,
    "unused": None,
}
INPUTS = {"x": normal(RNG, 3, 4, 3), "gap": RNG.integers(1, 4, (3, 4), np.int32)}


def step_fn(params, carry, frame):
    h = params["squash"](frame["x"] @ params["w"][0] + carry["h"] @ params["w"][1] / frame["gap"])
    guess = params["head"].gain * (h @ params["head"].w)[params["order"]]
    return {"h": h, "time": carry["time"] + frame["gap"]}, (guess, carry["time"])


def carry_fn(params):
    return {"h": params["start"], "time": 0}


CELL = jaxrnn.FunctionCell(step_fn, carry_fn, PARAMS, {"x": np.zeros(3, np.float32), "gap": 0})


def stacked(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def by_hand(params):
    """Reads each row from its end. Returns the carry, and the outputs and carries as they came."""
    rows = []
    for row, length in enumerate(LENGTHS):
        carry, steps = carry_fn(params), []
        for time in reversed(range(4)):
            stepped, y = step_fn(params, carry, {k: v[row, time] for k, v in INPUTS.items()})
            if time < length:
                carry = stepped
                steps.append((y, carry))
        steps += [jax.tree.map(jnp.zeros_like, (y, stepped))] * (4 - length)
        rows.append((carry, *stacked(steps)))
    return stacked(rows)


def loss(results):
    return sum(jnp.sin(leaf + 1.0).sum() for leaf in jax.tree.leaves(results)), results


@pytest.mark.slow
@each_framework
def test_pytrees_a_learned_start_and_reading_order(framework):
    module = framework.ours.Recurrent(CELL, reverse=True, keep_order=False)
    bound, trained = framework(module, INPUTS), {k: PARAMS[k] for k in ("head", "start", "w")}

    def ours(params):
        return loss(bound.apply(params, INPUTS, seq_lengths=LENGTHS, return_carries=True))

    gradient, results = jax.jit(jax.grad(ours, has_aux=True))(bound.params)
    got = bound.layer(gradient).params
    expected = jax.jit(jax.grad(lambda some: loss(by_hand(PARAMS | some)), has_aux=True))(trained)
    assert_close(({name: got[name] for name in trained}, results), expected)
    assert got["squash"] is jnp.tanh
    assert results[0]["time"].dtype == np.int32


def count_up(params, carry, _):
    return carry + params, carry


@each_framework
def test_no_inputs(framework):
    cell = jaxrnn.FunctionCell(count_up, lambda params: 1.0, 2.0, None)
    module = framework.ours.Recurrent(cell, reverse=True, keep_order=False)
    if framework.flax is not nnx:
        variables = module.init(KEY, length=3)
        module = module.bind(variables)
    outputs = module(length=3, initial_carry=np.array([0.0, 10.0]))
    assert outputs.tolist() == [[0, 2, 4], [10, 12, 14]]
    reset = np.array([False, False, True])
    assert module(length=3, reset=reset, reset_to=7.0, reverse=False).tolist() == [1, 3, 7]


def table_step(params, h, token):
    h = jnp.tanh(params["table"][token] + h)
    return h, h.astype(jnp.bfloat16)


@pytest.mark.parametrize("framework", matrix([NNX, Linen], quick=[Linen]))
def test_a_stack_of_tokens_in_flaxs_rnn_starts_from_what_was_learned(framework):
    params = {"table": normal(RNG, 6, 3), "start": normal(RNG, 3)}
    bottom = jaxrnn.FunctionCell(table_step, lambda params: params["start"], params, 0)
    stack = jaxrnn.Stack([bottom, jaxrnn.ElmanCell(normal(RNG, 3, 2), normal(RNG, 2, 2))])
    tokens = jnp.asarray(RNG.integers(0, 6, (2, 4)))
    bound = framework(framework.flax.RNN(framework.ours.RecurrentCell(stack)), tokens)
    learned = jax.tree.map(lambda weight: 2 * weight, (bound.params, stack))
    got = jax.jit(jax.grad(lambda p: loss(bound.apply(p, tokens)), has_aux=True))(learned[0])
    expected = jax.grad(lambda s: loss(jaxrnn.scan(s, tokens)[1]), has_aux=True)(learned[1])
    assert got[1].dtype == jnp.bfloat16
    assert_close(got[1], expected[1], 2e-2)
    assert_close(jax.tree.leaves(got[0])[:2], expected[0].layers[0], 2e-2)


@each_framework
def test_a_cell_steps_a_pytree_and_resets_to_what_it_is_told(framework):
    frame = {name: array[:, 0] for name, array in INPUTS.items()}
    bound = framework(framework.ours.RecurrentCell(CELL), None, frame)
    target = {"h": normal(RNG, 5), "time": 9}
    got = bound.apply(bound.params, None, frame, reset=np.ones(3, bool), reset_to=target)
    assert_close(got, jax.vmap(lambda frame: step_fn(PARAMS, target, frame))(frame))


@each_framework
@pytest.mark.parametrize("dtype", [None, jnp.float16])
def test_a_function_without_weights_gets_its_inputs_in_the_dtype_asked_for(framework, dtype):
    echo = jaxrnn.FunctionCell(lambda _, carry, x: (carry, x), lambda _: (), None, (0.0, 0))
    module = framework.ours.Recurrent(echo, dtype=dtype)
    inputs = jnp.ones((2, 3), jnp.bfloat16), jnp.ones((2, 3), int)
    if framework.flax is not nnx:
        assert not module.init(KEY, inputs)
        module = module.bind({})
    assert [output.dtype for output in module(inputs)] == [dtype or jnp.bfloat16, jnp.int32]


def test_checkpoints_of_both_directions_hold_the_weights_by_their_paths():
    layer = jaxrnn.Bidirectional(CELL, jaxrnn.Reversed(CELL))
    module = jaxrnn.linen.Recurrent(jaxrnn.Reversed(CELL))
    variables = jax.tree.map(lambda a: a + 1, module.lazy_init(KEY, jax.eval_shape(lambda: INPUTS)))
    loaded = serialization.from_bytes(variables, serialization.to_bytes(variables))
    assert_same_bits(module.layer_from(loaded["params"]).layer.params["w"][1], PARAMS["w"][1] + 1)
    assert set(loaded["params"]["weights"]["layer"]["params"]) == {"head", "start", "w"}
    with pytest.raises(ValueError, match=r"`weights/backward/layer/params/head/gain` to be \(\)"):
        jaxrnn.linen.Recurrent(layer).layer_from(loaded["params"])

    module = jaxrnn.nnx.Recurrent(jaxrnn.Reversed(CELL))
    state = pickle.loads(pickle.dumps(jax.tree.map(lambda a: a + 1, nnx.state(module, nnx.Param))))
    nnx.update(module, state)
    assert_same_bits(module.layer.layer.params["w"][1], PARAMS["w"][1] + 1)
    assert_same_bits(module.layer.layer.params["order"], np.int32([1, 0]))


@pytest.mark.parametrize(
    "kind", matrix([equinox.nn.GRUCell, equinox.nn.LSTMCell], quick=[equinox.nn.LSTMCell])
)
def test_equinoxs_cells_under_nnx_jit_and_plain_jit(kind):
    def step_fn(modules, carry, x):
        carry = modules[0](x, carry)
        return carry, modules[1](jax.tree.leaves(carry)[0])

    modules = kind(3, 5, key=KEY), equinox.nn.MLP(5, 2, 4, 1, key=KEY)
    start = jnp.zeros(5) if kind is equinox.nn.GRUCell else (jnp.zeros(5),) * 2
    module = jaxrnn.nnx.Recurrent(
        jaxrnn.FunctionCell(step_fn, lambda _: start, modules, np.ones(3))
    )
    run = jax.vmap(lambda xs: jax.lax.scan(lambda c, x: step_fn(modules, c, x), start, xs)[1])
    for jit in nnx.jit, jax.jit:
        assert_close(jit(lambda module: module(INPUTS["x"]))(module), run(INPUTS["x"]))
