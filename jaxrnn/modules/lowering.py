"""Writes the operations of a batch of one row in the ways that run fastest."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrnn.graphs.evaluation import compute
from jaxrnn.graphs.nodes import Node
from jaxrnn.graphs.products import Axes

_LARGEST_WINDOW = 25  # Training keeps this many shifted copies of a convolution's input.


def compute_row(one: Node, operands: list[Array]) -> Any:
    """As `evaluation.compute`."""
    if one.op == "dot_general" and _is_of_a_vector(one):
        # The compiler joins the products of one vector, as those of a Flax cell's gates are.
        numbers = ((0,), Axes.of(one, 1).summed), ((), ())
        params = one.params | {"dimension_numbers": numbers, "out_sharding": None}
        vector, matrix = operands[0].ravel(), operands[1]
        return compute(dataclasses.replace(one, params=params), [vector, matrix]).reshape(one.shape)
    if one.op == "conv_general_dilated" and _is_small_on_a_cpu(one):
        return _as_product(one, *operands)
    return compute(one, operands)


def _is_of_a_vector(dot: Node) -> bool:
    heads, kept, summed = Axes.of(dot, 0)
    return not heads and len(summed) == 1 and {dot.operands[0].shape[a] for a in kept} == {1}


def _is_small_on_a_cpu(convolution: Node) -> bool:
    params = convolution.params
    window = [convolution.operands[1].shape[a] for a in params["dimension_numbers"].rhs_spec[2:]]
    ones = {params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]}
    small = math.prod(window) <= _LARGEST_WINDOW and convolution.size > 0
    return ones == {1} and small and jax.default_backend() == "cpu"


def _as_product(convolution: Node, image: Array, kernel: Array) -> Array:
    """Multiplies shifted copies of the image. In a loop, XLA's CPU convolutions train slowly."""
    params = convolution.params
    (rows, channels, *space), (made, read, *window), out_spec = params["dimension_numbers"]
    image, kernel = image.transpose(rows, *space, channels), kernel.transpose(*window, read, made)
    padding = [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    image = lax.pad(image, jnp.zeros((), image.dtype), padding)
    sizes = [convolution.shape[axis] for axis in out_spec[2:]]

    def shifted(offsets: tuple[int, ...]) -> Array:
        part, steps = image, zip(params["rhs_dilation"], params["window_strides"], strict=True)
        for axis, (gap, stride) in enumerate(steps):
            start = offsets[axis] * gap
            part = lax.slice_in_dim(
                part, start, start + (sizes[axis] - 1) * stride + 1, stride, axis + 1
            )
        return part

    patches = jnp.concatenate(
        [*map(shifted, itertools.product(*map(range, kernel.shape[:-2])))], -1
    )
    product = lax.dot(
        patches.reshape(-1, patches.shape[-1]),
        kernel.reshape(-1, kernel.shape[-1]),
        precision=params["precision"],
        preferred_element_type=convolution.dtype,
    ).reshape(*patches.shape[:-1], kernel.shape[-1])
    return jnp.moveaxis(product, range(product.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))
