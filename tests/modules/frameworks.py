"""NNX and Linen behind one interface, so that a test can be written once for both."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

import jaxrnn.linen
import jaxrnn.nnx

FEATURES = 3


class NNX:
    flax, ours = nnx, jaxrnn.nnx

    @staticmethod
    def make(name, hidden, **options):
        return getattr(jaxrnn.nnx, name)(FEATURES, hidden, rngs=nnx.Rngs(0), **options)

    def __init__(self, module, *example):
        self.graph, self.params, self.rest = nnx.split(module, nnx.Param, ...)

    def apply(self, params, *args, **options):
        return nnx.merge(self.graph, params, self.rest, copy=True)(*args, **options)

    def layer(self, params):
        return nnx.merge(self.graph, params, self.rest).layer


class Linen:
    flax, ours = linen, jaxrnn.linen

    @staticmethod
    def make(name, hidden, **options):
        return getattr(jaxrnn.linen, name)(hidden, **options)

    def __init__(self, module, *example):
        self.module = module
        example = example or [np.ones((1, 1, FEATURES), np.float32)]
        types = jax.eval_shape(lambda: example)  # So nothing is compiled but the initialisers.
        self.params = module.lazy_init(jax.random.key(0), *types)["params"]

    def apply(self, params, *args, **options):
        rngs = {"dropout": jax.random.key(1)}
        return self.module.apply({"params": params}, *args, rngs=rngs, **options)

    def layer(self, params):
        return self.module.layer_from(params)


each_framework = pytest.mark.parametrize("framework", [NNX, Linen], ids=["nnx", "linen"])
