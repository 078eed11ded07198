"""Keras's masked layers, as `scan`."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests import vectors


def ours(weight):
    z, r, n = jnp.split(weight, 3, axis=-1)
    return jnp.concatenate([r, z, n], axis=-1)


def cell_and_carry(file, kernel, recurrent_kernel, bias, h, c=None):
    if c is not None:
        return jaxrnn.LSTMCell(kernel, recurrent_kernel, bias), (c, h)
    weights = map(ours, [kernel, recurrent_kernel, *jnp.atleast_2d(bias)])
    return jaxrnn.GRUCell(*weights, reset_after=bool(file["reset_after"])), h


@pytest.mark.sample(2)
@pytest.mark.parametrize("implementation", ["xla", "kernel"])
@vectors.each_file("keras", "*")
def test_a_masked_layer(name, implementation):
    file = vectors.load("keras", name)
    sides = ["forward_", "backward_"] if "bidirectional" in name else [""]
    states, mask = "hc" if "lstm" in name else "h", file["mask"]
    own = ["kernel", "recurrent_kernel", "bias", *(f"initial_{state}" for state in states)]

    def layer(inputs, *arrays):
        parts = [
            cell_and_carry(file, *arrays[i : i + len(own)]) for i in (0, len(own))[: len(sides)]
        ]
        cells, carries = zip(*parts, strict=True)
        options = {"mask": mask, "implementation": implementation}
        if len(sides) == 2:
            both = jaxrnn.Bidirectional(*cells)
            return jaxrnn.scan(both, inputs, initial_carry=carries, **options)
        carry, outputs = jaxrnn.scan(cells[0], inputs, initial_carry=carries[0], **options)
        # At a masked step, a one-way Keras layer repeats its latest output.
        latest = np.maximum.accumulate(mask * np.arange(mask.shape[1]), axis=1)
        return carry, jnp.take_along_axis(outputs, latest[..., None], axis=1)

    operands = ["inputs", *(side + key for side in sides for key in own)]
    results = [f"{side}final_{state}" for side in sides for state in states[::-1]]
    vectors.check(layer, file, operands, [*results, "outputs"], "d_{}")
