"""The kernel has exactly the vocabulary's operations, and its integers wrap and divide as XLA's."""

import itertools

import jax
import numpy as np
from jax import lax

import jaxrnn
from jaxrnn.engines.cpu import integer_math, vector_math
from jaxrnn.graphs.vocabulary import ELEMENTWISE

LEAST, MOST = -(2**31), 2**31 - 1
INTEGERS = [LEAST, LEAST + 1, -(2**24) - 1, -7, -1, 0, 1, 2, 7, 46341, 2**24 + 1, 0x7F800001, MOST]
FLOATS = [np.nan, np.inf, -np.inf, 2.0**31, -(2.0**31), 3e9, -3e9, 2.0**31 - 128, 1.9, -1.9, -0.0]


def on_the_kernel(function, *vectors):
    """They come as the carry, so that all math on them is the loop's."""
    cell = jaxrnn.FunctionCell(lambda _, c, x: (c, function(*c)), lambda _: vectors, None, None)
    outputs = jaxrnn.scan(cell, length=2, implementation="kernel")[1]
    return jax.tree.map(lambda output: np.asarray(output)[1], outputs)


def test_the_kernel_has_the_vocabulary_and_no_more():
    assert set(integer_math.OPERATIONS) == ELEMENTWISE["int32"]
    made_by_passes = {"bitcast", "narrow", "select_n"}
    assert set(vector_math.OPERATIONS) == {
        *ELEMENTWISE["float32"],
        *ELEMENTWISE["bool"],
        *made_by_passes,
    }


def test_every_operation_at_the_extremes():
    a, b = np.int32(list(itertools.product(INTEGERS, repeat=2))).T
    named = {name: f"bitwise_{name}" for name in ("and", "not", "or", "xor")} | {"add_any": "add"}

    def everything(a, b):
        arguments = dict.fromkeys(["abs", "neg", "not", "sign", "square"], (a,))
        arguments["clamp"] = b, a, b[::-1]
        return {
            name: getattr(lax, named.get(name, name))(*arguments.get(name, (a, b)))
            for name in ELEMENTWISE["int32"]
        } | {"float": a.astype(np.float32), "truth": a.astype(bool), "power": a**5}

    got = on_the_kernel(everything, a, b)
    for name, expected in jax.jit(everything)(a, b).items():
        np.testing.assert_array_equal(got[name], expected, name, strict=True)
    np.testing.assert_array_equal(got["mul"], a * b)


def test_folds_are_exact_beyond_what_a_float_holds():
    a = np.int32(INTEGERS[::-1] + INTEGERS[2:])

    def folds(a):
        return a.sum(dtype="i4"), a.max(), a[:-1].min(), a.argmin(), a.cumsum(dtype="i4")

    for got, expected in zip(on_the_kernel(folds, a), folds(a), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_floats_saturate():
    got = on_the_kernel(lambda x: x.astype(np.int32), np.float32(FLOATS))
    assert got.tolist() == [0, MOST, LEAST, MOST, LEAST, MOST, LEAST, MOST - 127, 1, -1, 0]
