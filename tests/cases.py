"""Random problems, and the comparison of jaxrnn with the oracle on them."""

import dataclasses
import functools
import operator
from pathlib import Path

import autograd
import autograd.numpy as anp
import jax
import numpy as np
import pytest

import jaxrnn
from tests import oracle

IMPLEMENTATIONS = ["autodiff", "xla", "kernel"]
CELLS = {
    "lstm": jaxrnn.LSTMCell,
    "gru": jaxrnn.GRUCell,
    "gru_before": functools.partial(jaxrnn.GRUCell, reset_after=False),
    "elman": jaxrnn.ElmanCell,
}
GATES = {"lstm": 4, "gru": 3, "gru_before": 3, "elman": 1}


def assert_close(got, expected, tolerance=1e-5, least=0):
    """Holds each array to a share of its largest value, or of `least`. NaN never passes."""
    got, expected = jax.tree.leaves(got), jax.tree.leaves(expected)
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert one.shape == other.shape
        bound = tolerance * np.abs(other).max(initial=least)
        np.testing.assert_allclose(one, other, 0, bound, equal_nan=False, err_msg=f"array {index}")


def assert_same_bits(got, expected):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), strict=True)


def assert_refused(mistake, error, words):
    """The error must be raised by jaxrnn itself, and not by something that it calls."""
    with pytest.raises(error, match=words) as caught:
        mistake()
    assert Path(jaxrnn.__file__).parent in caught.traceback[-1].path.parents


def uses_kernel(function, *args):
    return "jaxrnn_forward_" in jax.jit(function).lower(*args).as_text()


def normal(rng, *shape, scale=1.0):
    return np.asarray(scale * rng.standard_normal(shape), np.float32)


def draw_cell(rng, form, features, hidden, biases, extra_shapes=(), **options):
    """`form` is a key of `CELLS`, or a class. `extra_shapes` are those of further weights."""
    make, gates = (CELLS[form], GATES[form]) if form in CELLS else (form, form.num_gates)
    extra_shapes, columns = dict(extra_shapes), gates * hidden
    width = extra_shapes.get("w_proj", [hidden])[-1]
    weights = {
        "w_x": normal(rng, features, columns, scale=features**-0.5),
        "w_h": normal(rng, width, columns, scale=0.7 * width**-0.5),
    } | {name: normal(rng, columns, scale=0.5) for name in biases}
    for name, shape in extra_shapes.items():
        weights[name] = normal(rng, *shape, scale=0.4)
    cell = make(**weights, **options)
    carry = cell.carry_features
    return cell, weights, tuple(carry) if isinstance(carry, tuple) else carry, width


def draw_layer(rng, form, features, hidden, biases, **options):
    """Returns a layer, its weights for the oracle, and the widths of its carry and its output."""
    if not isinstance(form, tuple):
        return draw_cell(rng, form, features, hidden, biases, **options)

    name, *forms = form
    parts = []
    for inner in forms:
        width = parts[-1][3] if parts and name == "stack" else features
        units = hidden if name in ("sum", "mean", "mul") else hidden + len(parts)
        units = features if name == "residual" else units
        parts.append(draw_layer(rng, inner, width, units, biases, **options))
    layers, weights, carries, widths = zip(*parts, strict=True)
    if name == "reversed":
        return jaxrnn.Reversed(*layers), weights, carries[0], widths[0]
    if name == "residual":
        return jaxrnn.Residual(*layers), weights, carries[0], widths[0]
    if name in ("sum", "mean", "mul"):
        return jaxrnn.Bidirectional(*layers, merge=name), weights, carries, widths[0]
    if name == "bidirectional":
        return jaxrnn.Bidirectional(*layers), weights, carries, sum(widths)
    return jaxrnn.Stack(layers), weights, carries, widths[-1]


@dataclasses.dataclass
class Case:
    """A batch-major problem with NaN and infinity wherever a step is not live."""

    form: str | type | tuple
    batch: tuple = (5,)
    time: int = 7
    features: int = 3
    hidden: int = 19
    flags: tuple = ("seq_lengths", "mask", "reset")
    biases: tuple = ("b_x", "b_h")
    cell_options: dict = dataclasses.field(default_factory=dict)
    seed: int = 0

    def __post_init__(self):
        rng, frames = np.random.default_rng(self.seed), (*self.batch, self.time)
        self.layer, self.weights, carry_widths, width = draw_layer(
            rng, self.form, self.features, self.hidden, self.biases, **self.cell_options
        )
        lengths = rng.integers(0, self.time + 1, self.batch)
        lengths.reshape(-1)[:2] = [self.time, 0][: lengths.size]
        drawn = {
            "seq_lengths": lengths,
            "mask": rng.random(frames) < 0.8,
            "reset": rng.random(frames) < 0.15,
        }
        self.options = {name: drawn[name] for name in self.flags}
        lengths = self.options.get("seq_lengths", np.full(self.batch, self.time))
        inside = np.arange(self.time) < lengths[..., None]
        self.live = inside & self.options.get("mask", True)
        self.reset = inside & self.options.get("reset", False)

        def sequence(width):
            junk = rng.choice(np.float32([np.nan, np.inf, -np.inf]), (*frames, width))
            return np.where(self.live[..., None], normal(rng, *frames, width), junk)

        self.inputs, self.d_outputs = sequence(self.features), sequence(width)
        self.carry, self.d_carry = (
            jax.tree.map(lambda width: normal(rng, *self.batch, width), carry_widths)
            for _ in range(2)
        )

    def scan(self, layer=None, carry=None, inputs=None, **options):
        return jaxrnn.scan(
            self.layer if layer is None else layer,
            self.inputs if inputs is None else inputs,
            initial_carry=self.carry if carry is None else carry,
            **self.options | options,
        )

    def run(self, *, time_major=False, dtype=np.float32, inputs_dtype=None, **options):
        """jaxrnn's carry and outputs, then its gradients of the layer, the carry and the inputs."""
        axis = len(self.batch)

        def scan(layer, carry, inputs):
            if not time_major:
                return self.scan(layer, carry, inputs, **options)
            flags = {n: np.moveaxis(f, axis, 0) for n, f in self.options.items() if f.dtype == bool}
            inputs = jax.numpy.moveaxis(inputs, axis, 0)
            carry, outputs = self.scan(layer, carry, inputs, time_major=True, **flags, **options)
            return carry, jax.numpy.moveaxis(outputs, 0, axis)

        @jax.jit
        def both_passes(primals, cotangents):
            results, pull_back = jax.vjp(scan, *primals)
            return *results, *pull_back(cotangents)

        operands = (self.layer, self.carry, self.inputs), (self.d_carry, self.d_outputs)
        primals, cotangents = jax.tree.map(lambda array: array.astype(dtype), operands)
        inputs, d_outputs = (a.astype(inputs_dtype or dtype) for a in (primals[2], cotangents[1]))
        return both_passes((*primals[:2], inputs), (cotangents[0], d_outputs))

    def expected(self, *, reverse=False, drop_states=False, noise=None, **functions):
        """The oracle's answer to `run`. `noise` has more of its arguments, for every row."""
        rows = list(np.ndindex(self.batch))
        carry, outputs = jax.tree.map(
            lambda array: np.zeros(array.shape), (self.carry, self.d_outputs)
        )
        weights, weight_tree = jax.tree.flatten(self.weights)
        carries, carry_tree = jax.tree.flatten(self.carry)

        def loss(primals):
            weights, carries, inputs = primals
            total = 0.0
            for row in rows:
                final, frames = oracle.scan_row(
                    self.form,
                    weight_tree.unflatten(list(weights)),
                    carry_tree.unflatten([part[row] for part in carries]),
                    inputs[row],
                    self.live[row],
                    self.reset[row],
                    reverse=reverse,
                    drop_states=drop_states,
                    **functions | jax.tree.map(operator.itemgetter(row), noise or {}),
                )
                for part, d_part, out in zip(
                    *map(jax.tree.leaves, (final, self.d_carry, carry)), strict=True
                ):
                    out[row] = autograd.tracer.getval(part)
                    total = total + anp.dot(part, d_part[row])
                for t in np.flatnonzero(self.live[row]):
                    outputs[row][t] = autograd.tracer.getval(frames[t])
                    total = total + anp.dot(frames[t], self.d_outputs[row][t])
            return total

        primals = jax.tree.map(np.float64, (weights, carries, self.inputs))
        d_weights, d_carries, d_inputs = autograd.grad(loss)(primals)
        # In the order of a cell's leaves.
        names = ("w_x", "w_h", *self.biases, *self.cell_options.get("extra_shapes", ()))
        d_layer = jax.tree.map(
            lambda cell: [cell[name] for name in names],
            weight_tree.unflatten(d_weights),
            is_leaf=lambda node: isinstance(node, dict),
        )
        return carry, outputs, d_layer, d_carries, d_inputs

    def check(self, implementation, *, time_major=False, **options):
        """Holds the values and every gradient against the oracle."""
        got = self.run(implementation=implementation, time_major=time_major, **options)
        assert_close(got, self.expected(**options))
        _, outputs, _, _, d_inputs = got
        assert not np.asarray(outputs)[~self.live].any()
        assert not np.asarray(d_inputs)[~self.live].any()
