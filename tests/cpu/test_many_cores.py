"""The memory that a gradient takes does not grow with the cores."""

import pytest

from tests.matrices import matrix
from tests.programs import python

# Nothing runs, so the cores need not exist.
PROGRAM = """
import os, sys
os.sched_getaffinity = lambda _: set(range(int(sys.argv[1])))
import jax, jax.numpy as jnp, jaxrnn

features, hidden = 20_000, 64
def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)

def step(weights, h, x):
    z, n = jnp.split(x @ weights[0] + h @ weights[1], 2)
    h += jax.nn.sigmoid(z) * (jnp.tanh(n) - h)
    return h, h

def function(*weights):
    return jaxrnn.FunctionCell(step, lambda _: jnp.zeros(hidden), weights, array(features))

make, gates = {"built-in": (jaxrnn.LSTMCell, 4), "function": (function, 2)}[sys.argv[2]]
weights = array(features, gates * hidden), array(hidden, gates * hidden)
for implementation in sys.argv[3:]:
    def loss(weights, inputs):
        return jaxrnn.scan(make(*weights), inputs, implementation=implementation)[1].sum()
    compiled = jax.jit(jax.grad(loss)).lower(weights, array(64, 50, features)).compile()
    print(compiled.memory_analysis().temp_size_in_bytes)
"""


def temporary_bytes(kind, *implementations, cores, pool):
    printed = python("-c", PROGRAM, cores, kind, *implementations, PJRT_NPROC=str(pool)).stdout
    return list(map(int, printed.split()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", matrix(["built-in", "function"], quick=["built-in"]))
def test_on_64_cores_the_kernel_takes_no_more_than_the_scan(kind):
    kernel, scan = temporary_bytes(kind, "kernel", "xla", cores=64, pool=64)
    assert kernel <= scan


@pytest.mark.slow
def test_a_small_pool_of_threads_counts_as_few_cores():
    limited, few = (temporary_bytes("built-in", "kernel", cores=n, pool=1) for n in (64, 1))
    assert limited == few
