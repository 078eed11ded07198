"""Random problems for step functions, and the comparison of jaxrnn with the oracle on them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

import jaxrnn
from benchmarks.step_functions import FEATURES, FUNCTIONS, StepFunction, draw_weights
from tests.functions import oracle
from tests.functions.oracle import inexact_leaves, is_inexact, is_key, per_cell


@functools.cache
def named(name, hidden=20):
    """A function of the catalogue. With `FEATURES` units, it can stand anywhere in a stack."""
    return FUNCTIONS[name](jax.random.key(0), hidden)


def _gru(p, h, x):
    x_r, x_z, x_n = jnp.split(x @ p["w_x"] + p["b_x"], 3)
    h_r, h_z, h_n = jnp.split(h @ p["w_h"] + p["b_h"], 3)
    z = sigmoid(x_z + h_z)
    h = z * h + (1 - z) * jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
    return h, h


def _lstm(p, carry, x):
    i, f, g, o = jnp.split(x @ p["w_x"] + p["b_x"] + carry[1] @ p["w_h"] + p["b_h"], 4)
    c = sigmoid(f) * carry[0] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return jaxrnn.LSTMCarry(c, h), h


def _elman(p, h, x):
    h = jnp.tanh(x @ p["w_x"] + p["b_x"] + h @ p["w_h"] + p["b_h"])
    return h, h


_BUILT_IN = {_gru: jaxrnn.GRUCell, _lstm: jaxrnn.LSTMCell, _elman: jaxrnn.ElmanCell}


@functools.cache
def built_in(kind, features=FEATURES, hidden=FEATURES):
    """A built-in cell for jaxrnn, and its documented equations for the oracle."""
    step = {"gru": _gru, "lstm": _lstm, "elman": _elman}[kind]
    wide = _BUILT_IN[step].num_gates * hidden
    shapes = {"w_x": (features, wide), "w_h": (hidden, wide), "b_x": (wide,), "b_h": (wide,)}

    def start(_):
        zeros = jnp.zeros(hidden)
        return jaxrnn.LSTMCarry(zeros, zeros) if kind == "lstm" else zeros

    frame = jax.ShapeDtypeStruct((features,), np.float32)
    return StepFunction(step, start, draw_weights(jax.random.key(1), **shapes), frame)


def layer_of(form, params):
    match form:
        case ("reversed", inner):
            return jaxrnn.Reversed(layer_of(inner, params))
        case ("bidirectional", *forms):
            return jaxrnn.Bidirectional(*map(layer_of, forms, params))
        case ("stack", *forms):
            return jaxrnn.Stack(list(map(layer_of, forms, params)))
    if form.step_fn in _BUILT_IN:
        return _BUILT_IN[form.step_fn](**params)
    return jaxrnn.FunctionCell(form.step_fn, form.carry_fn, params, form.frame)


def assert_matches(got, expected, tolerance=2e-5):
    """The same structure, shapes and kinds of dtype, and values to a share of the largest, or 1."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, one), other in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True
    ):
        one, other, name = np.asarray(one), np.asarray(other), jax.tree_util.keystr(path)
        dtype = jax.dtypes.canonicalize_dtype(other.dtype)
        assert (one.shape, one.dtype) == (other.shape, dtype), name
        if is_inexact(other):
            assert np.isfinite(other).all(), name
            bound = tolerance * np.abs(other).max(initial=1)
            np.testing.assert_allclose(one, other, 0, bound, equal_nan=False, err_msg=name)
        else:
            np.testing.assert_array_equal(one, other, err_msg=name)


class Operands(NamedTuple):
    params: Any
    inputs: Any
    initial_carry: Any
    reset_to: Any


@dataclasses.dataclass
class Problem:
    """A batch-major problem, with NaN, infinity and wild token ids wherever a step is not live.

    `reset_to` is `None`, "one row" or "per row". One row is empty, and at one step none is live.
    """

    form: Any
    batch: tuple = (5,)
    time: int = 8
    flags: tuple = ("seq_lengths", "mask", "reset")
    initial_carry: bool = True
    reset_to: str | None = None
    reverse: bool = False
    drop_states: bool = False
    return_carries: bool = False
    seed: int = 0

    def __post_init__(self):
        rng = self.rng = np.random.default_rng(self.seed)
        frames = (*self.batch, self.time)
        lengths = rng.integers(self.time // 2, self.time + 1, self.batch, np.int32)
        if lengths.size > 2:
            lengths.reshape(-1)[:2] = 0, self.time
        mask = (rng.random(frames) < 0.8) & (np.arange(self.time) != 2)
        mask[..., 1:2] = True
        drawn = {"seq_lengths": lengths, "mask": mask, "reset": rng.random(frames) < 0.25}
        self.given = {name: drawn[name] for name in self.flags}
        lengths = self.given.get("seq_lengths", np.full(self.batch, self.time))
        inside = np.arange(self.time) < lengths[..., None]
        self.live = inside & self.given.get("mask", True)
        self.reset = inside & self.given.get("reset", False)

        first = self.form
        while isinstance(first, tuple):
            first = first[1]
        inputs = jax.tree.map(self.spoil, first.draw_inputs(rng, frames))
        self.operands = Operands(
            per_cell(lambda cell: cell.params, self.form),
            inputs,
            self.draw_carry(self.batch) if self.initial_carry or inputs is None else None,
            self.reset_to
            and self.draw_carry({"one row": (), "per row": self.batch}[self.reset_to]),
        )

    def draw_like(self, array, batch=()):
        shape = (*batch, *array.shape)
        if not is_inexact(array):
            return self.rng.integers(2, size=shape).astype(array.dtype)
        real, imag = self.rng.standard_normal((2, *shape))
        values = real + 1j * imag if jnp.issubdtype(array.dtype, jnp.complexfloating) else real
        return np.asarray(values, jax.dtypes.canonicalize_dtype(array.dtype))

    def draw_carry(self, batch):
        def draw(leaf):
            values = self.draw_like(leaf, batch)
            return np.asarray(values / 3, leaf.dtype) if is_inexact(leaf) else values

        types = per_cell(lambda cell: jax.eval_shape(cell.carry_fn, cell.params), self.form)
        return jax.tree.map(draw, types)

    def spoil(self, sequences):
        if is_key(sequences) or sequences.dtype == bool:
            return sequences
        junk = [np.nan, np.inf, -np.inf] if is_inexact(sequences) else [2**31 - 1, -(2**30)]
        sequences = sequences.copy()
        sequences[~self.live] = self.rng.choice(junk, sequences[~self.live].shape)
        return sequences

    @functools.cached_property
    def _answer(self):
        options = {"reverse": self.reverse, "drop_states": self.drop_states}
        results, pull_back = oracle.scan(self.form, self.operands, self.live, self.reset, **options)
        results = results[: 2 + self.return_carries]
        d_carry, *d_sequences = (list(map(self.draw_like, inexact_leaves(r))) for r in results)
        cotangents = [d_carry, *jax.tree.map(self.spoil, d_sequences)]
        return jax.tree.leaves(cotangents), (results, pull_back(cotangents))

    @property
    def cotangents(self):
        """Of the inexact leaves of the results."""
        return self._answer[0]

    @property
    def expected(self):
        """The oracle's results, and its gradients of the inexact leaves of the operands."""
        return self._answer[1]

    def scan(self, operands, given, *, layer_of=layer_of, time_major=False, **options):
        """jaxrnn's results, batch-major whichever way it is called."""
        params, inputs, initial_carry, reset_to = operands
        axis = len(self.batch)

        def moved(tree, *axes):
            return jax.tree.map(lambda a: jnp.moveaxis(a, *axes), tree) if time_major else tree

        carry, *sequences = jaxrnn.scan(
            layer_of(self.form, params),
            moved(inputs, axis, 0),
            initial_carry=initial_carry,
            reset_to=reset_to,
            length=self.time if inputs is None else None,
            reverse=self.reverse,
            drop_states=self.drop_states,
            return_carries=self.return_carries,
            time_major=time_major,
            **{n: f if n == "seq_lengths" else moved(f, axis, 0) for n, f in given.items()},
            **options,
        )
        return carry, *moved(sequences, 0, axis)

    def both_passes(self, scan=None, **options):
        """A function of the operands, the flags and the cotangents, which gives `expected`."""

        def run(operands, given, cotangents):
            call = functools.partial(scan or self.scan, given=given, **options)
            return oracle.vjp(call, (operands,), cotangents)

        return jax.jit(run)

    def check(self, scan=None, *, tolerance=2e-5, **options):
        """Holds the values and every gradient against the oracle."""
        got = self.both_passes(scan, **options)(self.operands, self.given, self.cotangents)
        self.assert_expected(got, tolerance)

    def assert_expected(self, got, tolerance=2e-5):
        def with_names(results, gradients):
            leaves = jax.tree.leaves_with_path(self.operands)
            names = [jax.tree_util.keystr(path) for path, leaf in leaves if is_inexact(leaf)]
            return {"results": results, "gradients": dict(zip(names, gradients, strict=True))}

        got = with_names(*got)
        assert_matches(got, with_names(*self.expected), tolerance)
        d_inputs = [d for name, d in got["gradients"].items() if name.startswith(".inputs")]
        for sequences in jax.tree.leaves((got["results"][1:], d_inputs)):
            assert not np.asarray(sequences)[~self.live].any()
