"""Cells as users of Flax write them, each in both frameworks, and how to compare two `RNN`s."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from tests.cases import assert_close, assert_same_bits, normal
from tests.modules.frameworks import FEATURES, NNX

HIDDEN = 5
INPUTS = normal(np.random.default_rng(0), 4, 6, FEATURES)
LENGTHS = np.array([6, 1, 3, 5])


class LinenOwn(linen.RNNCellBase):
    """`after(cell, h)` is applied to an Elman cell's next state."""

    after: object

    @linen.compact
    def __call__(self, h, x):
        h = self.after(self, jnp.tanh(linen.Dense(HIDDEN)(jnp.concatenate([x, h], -1))))
        return h, {"state": h, "sum": h.sum(-1)}

    def drop(self, h, **options):
        return linen.Dropout(0.4, deterministic=False, **options)(h)

    def norm(self, h, *, training):
        return linen.BatchNorm(use_running_average=not training)(h)

    @linen.nowrap
    def initialize_carry(self, rng, input_shape):
        return jax.random.normal(rng, (*input_shape[:-1], HIDDEN))

    num_feature_axes = 1


class NNXOwn(nnx.RNNCellBase):
    def __init__(self, after):
        rngs = nnx.Rngs(params=0, dropout=1)
        self.dense, self.after = nnx.Linear(FEATURES + HIDDEN, HIDDEN, rngs=rngs), after
        self.batch_norm, self.noise = nnx.BatchNorm(HIDDEN, rngs=rngs), rngs.dropout.fork()

    def __call__(self, h, x):
        h = self.after(self, jnp.tanh(self.dense(jnp.concatenate([x, h], -1))))
        return h, {"state": h, "sum": h.sum(-1)}

    def drop(self, h, **options):
        return nnx.Dropout(0.4, deterministic=False, **options)(h, rngs=self.noise)

    def norm(self, h, *, training):
        return self.batch_norm(h, use_running_average=not training)

    def initialize_carry(self, input_shape, rngs=None):
        return jax.random.normal(rngs(), (*input_shape[:-1], HIDDEN))

    num_feature_axes = 1


def own(framework, after=lambda cell, h: h):
    return (NNXOwn if framework is NNX else LinenOwn)(after)


def built_in(framework, name, **options):
    if framework is NNX:
        return getattr(nnx, name)(FEATURES, HIDDEN, rngs=nnx.Rngs(0), **options)
    return getattr(linen, name)(HIDDEN, **options)


def as_function(module, inputs):
    """Its parameters, its other variables, and a pure call that returns the latter updated too."""
    if isinstance(module, nnx.Module):
        graph, params, rest = nnx.split(module, nnx.Param, ...)

        def call(params, rest, inputs, **options):
            merged = nnx.merge(graph, params, rest, copy=True)
            return merged(inputs, **options), nnx.state(merged, nnx.Not(nnx.Param))

        return params, rest, call

    def apply(params, rest, inputs, **options):
        rngs = {"dropout": jax.random.key(1)}
        return module.apply(
            rest | {"params": params}, inputs, rngs=rngs, mutable=[*rest], **options
        )

    rest = jax.jit(module.init)({"params": jax.random.key(0), "dropout": jax.random.key(2)}, inputs)
    return rest.pop("params"), rest, apply


def as_numbers(tree):
    def convert(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return jax.tree.map(convert, tree)


def assert_like_flax(framework, make, inputs=INPUTS, tolerance=2e-5, padding=np.nan, **options):
    """`make(RNN)` has the same variables, results and gradients with our `RNN` as with Flax's.

    Ours gets `padding` beyond each row's length. Returns the engines that ran it.
    """
    (params, rest, theirs), (*own_variables, ours) = (
        as_function(make(kind), inputs) for kind in (framework.flax.RNN, framework.ours.RNN)
    )
    assert jax.tree.structure([params, rest]) == jax.tree.structure(own_variables)
    assert_same_bits(as_numbers([params, rest]), as_numbers(own_variables))
    rng, live, padded = np.random.default_rng(1), None, inputs
    params = jax.tree.map(lambda w: w + normal(rng, *w.shape, scale=0.2).astype(w.dtype), params)
    if (lengths := options.get("seq_lengths")) is not None:
        time_axis = 0 if options.get("time_major") else lengths.ndim
        live = np.moveaxis(np.arange(inputs.shape[time_axis]) < lengths[..., None], -1, time_axis)
        if padding is not None:
            padded = np.where(
                np.expand_dims(live, tuple(range(live.ndim, inputs.ndim))), inputs, padding
            )

    def train(call, live):
        def loss(params, inputs):
            results, updated = call(params, rest, inputs, **options)
            carry, outputs = results if options.get("return_carry") else ((), results)
            if live is not None:
                outputs = jax.tree.map(lambda y: (y.T * live.T).T, outputs)
            leaves, rng = jax.tree.leaves((carry, outputs)), np.random.default_rng(2)
            total = sum(jnp.vdot(normal(rng, *leaf.shape), leaf) for leaf in leaves)
            return total, ((carry, outputs), as_numbers(updated))

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))

    lowered = train(ours, None).lower(params, padded)
    got, expected = lowered.compile()(params, padded), train(theirs, live)(params, inputs)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    assert [a.dtype for a in jax.tree.leaves(got)] == [a.dtype for a in jax.tree.leaves(expected)]
    assert_close(got, expected, tolerance)
    return "kernel" if "jaxrnn_backward_" in lowered.as_text() else "scan"
