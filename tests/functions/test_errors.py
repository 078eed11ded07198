"""Bad input is refused at the call, by the name of the leaf or the argument."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import assert_refused


def ones(*shape):
    return np.ones(shape, np.float32)


FRAME = {"angles": ones(3), "speed": ones()}
INPUTS = {"angles": ones(2, 5, 3), "speed": ones(2, 5)}
CARRY = {"count": ones(2), "memory": ones(2, 3)}
GRU, X = jaxrnn.GRUCell(ones(3, 12), ones(4, 12)), ones(2, 5, 3)


def cell(change=lambda carry: carry, frame=FRAME):
    def step(_, carry, x):
        return change(carry), carry["memory"]

    def start(_):
        return {"count": jnp.zeros(()), "memory": jnp.zeros(3)}

    return jaxrnn.FunctionCell(step, start, (), frame)


def scan(inputs=INPUTS, frame=FRAME, **options):
    return jaxrnn.scan(cell(frame=frame), inputs, **options)


def scan_changing(function):
    return jaxrnn.scan(cell(lambda carry: carry | {"memory": function(carry["memory"])}), INPUTS)


def scan_returning(function):
    return jaxrnn.scan(jaxrnn.FunctionCell(function, lambda _: jnp.zeros(3), (), X[0, 0]), X)


MISTAKES = {
    "a carry that grows": (lambda: scan_changing(lambda m: jnp.tile(m, 2)), "memory"),
    "a carry that gains an axis": (lambda: scan_changing(lambda m: m[None]), "memory"),
    "a carry that would broadcast": (lambda: scan_changing(jnp.sum), "memory"),
    "a carry that narrows": (lambda: scan_changing(lambda m: m.astype("bfloat16")), "memory"),
    "a carry that becomes boolean": (lambda: scan_changing(lambda m: m > 0), "memory"),
    "a carry that becomes a pair": (lambda: scan_changing(lambda m: (m, m)), "memory"),
    "a carry that gains a leaf": (
        lambda: jaxrnn.scan(cell(lambda carry: carry | {"spare": carry["count"]}), INPUTS),
        "spare",
    ),
    "a carry that loses a leaf": (
        lambda: jaxrnn.scan(cell(lambda carry: {"count": carry["count"]}), INPUTS),
        "memory",
    ),
    "a carry that changes in `step`": (
        lambda: jaxrnn.step(cell(lambda carry: carry | {"count": carry["memory"]}), None, FRAME),
        "count",
    ),
    "no output": (lambda: scan_returning(lambda _, h, x: h), "carry"),
    "three results": (lambda: scan_returning(lambda _, h, x: (h, h, h)), "carry"),
    "inputs of another width": (lambda: scan(INPUTS | {"angles": ones(2, 5, 4)}), "angles"),
    "inputs that would broadcast": (lambda: scan(INPUTS | {"angles": ones(2, 5, 1)}), "angles"),
    "a scalar input with an axis": (lambda: scan(INPUTS | {"speed": ones(2, 5, 1)}), "speed"),
    "inputs that lack a leaf": (lambda: scan({"angles": X}), "speed"),
    "inputs with a further leaf": (lambda: scan(INPUTS | {"spare": X}), "spare"),
    "an array for a dict": (lambda: scan(X), "inputs"),
    "leaves of two batches": (lambda: scan(INPUTS | {"speed": ones(3, 5)}), "speed"),
    "leaves of two lengths": (lambda: scan(INPUTS | {"speed": ones(2, 6)}), "speed"),
    "a leaf without the batch": (lambda: scan(INPUTS | {"speed": ones(5)}), "speed"),
    "leaves of two batches in `step`": (
        lambda: jaxrnn.step(cell(), None, {"angles": ones(2, 3), "speed": ones(3)}),
        "speed",
    ),
    "no time axis": (lambda: scan(FRAME), "time"),
    "a tuple for a function of one array": (lambda: scan((X, X), frame=ones(3)), "tuple"),
    "a tuple for a built-in cell": (lambda: jaxrnn.scan(GRU, (X, X)), "tuple"),
    "a tuple in `step`": (lambda: jaxrnn.step(GRU, None, (X[0], X[0])), "tuple"),
    "no inputs for a frame": (lambda: scan(None, length=5), "inputs"),
    "no inputs for a built-in cell": (lambda: jaxrnn.scan(GRU, None, length=5), "inputs"),
    "inputs without a frame": (lambda: scan(X, frame=None), "inputs"),
    "neither inputs nor a length": (lambda: scan(None, frame=None), "length"),
    "a negative length": (lambda: scan(None, frame=None, length=-1), "length"),
    "a fractional length": (lambda: scan(None, frame=None, length=2.5), "length"),
    "a length that the inputs lack": (lambda: scan(length=6), "length"),
    "an initial carry of another width": (
        lambda: scan(initial_carry=CARRY | {"memory": ones(2, 4)}),
        "initial_carry.*memory",
    ),
    "an initial carry of two batches": (
        lambda: scan(None, frame=None, length=5, initial_carry=CARRY | {"memory": ones(4, 3)}),
        "memory",
    ),
    "`reset_to` of another batch": (
        lambda: scan(reset=ones(2, 5) > 0, reset_to=CARRY | {"memory": ones(4, 3)}),
        "reset_to.*memory",
    ),
    "`reset_to` that lacks a leaf": (
        lambda: scan(reset=ones(2, 5) > 0, reset_to={"count": ones(2)}),
        "reset_to",
    ),
    "`reset_to` of another width": (
        lambda: jaxrnn.scan(GRU, X, reset=ones(2, 5) > 0, reset_to=ones(5)),
        "reset_to",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(name):
    mistake, words = MISTAKES[name]
    assert_refused(mistake, (TypeError, ValueError), f"(?s){words}")
