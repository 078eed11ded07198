"""Cells written by a user, with a forward alone or with a backward too."""

import pickle

import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import IMPLEMENTATIONS, Case, assert_close, uses_kernel
from tests.oracle import sigmoid

KEY, X = jax.random.key(0), np.ones((2, 5, 3), np.float32)
each_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


class ExponentialLSTM(jaxrnn.Cell):
    """An LSTM whose input gate is an exponential, after the sLSTM of xLSTM (Beck et al., 2024).

    `n` sums the gates, so `c / n` is a weighted mean. Both are kept divided by eᵐ, which stops
    them from overflowing.
    """

    num_gates = 4

    @property
    def carry_features(self):
        return (self.hidden_features,) * 4

    def forward(self, weights, carry, from_x):
        c, n, m, h = carry
        log_i, a_f, a_g, a_o = map(jnp.add, from_x, weights.dot(self.recurrent_product, h))
        # An empty memory has no scale to keep.
        log_f = jnp.where(n == 0, log_i - 1, jax.nn.log_sigmoid(a_f) + m)
        m = jnp.maximum(log_f, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(log_f - m)
        c, n = f * c + i * jnp.tanh(a_g), f * n + i
        h = jax.nn.sigmoid(a_o) * c / n
        return (c, n, m, h), h


class LayerNormLSTM(jaxrnn.Cell):
    """An LSTM that normalises each gate and its memory (after Ba, Kiros and Hinton, 2016)."""

    num_gates = 4

    gain: jax.Array  # [5, hidden]: for i, f, g, o and c.
    shift: jax.Array
    epsilon: float = jaxrnn.option(default=1e-5)

    @property
    def carry_features(self):
        return jaxrnn.LSTMCarry(c=self.hidden_features, h=self.hidden_features)

    def forward(self, weights, carry, from_x):
        def norm(index, a):
            standard = (a - a.mean()) * jax.lax.rsqrt(a.var() + self.epsilon)
            return self.gain[index] * standard + self.shift[index]

        c, h = carry
        gates = map(jnp.add, from_x, weights.dot(self.recurrent_product, h))
        i, f, g, o = (norm(index, gate) for index, gate in enumerate(gates))
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(norm(4, c))
        return (c, h), h


def gates(w, h, x, count):
    return anp.reshape(x @ w["w_x"] + w["b_x"] + h @ w["w_h"] + w["b_h"], (count, -1))


def exponential_step(_, w, carry, x, keep):
    c, n, m, h = carry
    log_i, a_f, a_g, a_o = gates(w, h, x, 4)
    log_f = anp.where(n == 0, log_i - 1, anp.log(sigmoid(a_f)) + m)
    m = anp.maximum(log_f, log_i)
    c = anp.exp(log_f - m) * c + anp.exp(log_i - m) * anp.tanh(a_g)
    n = anp.exp(log_f - m) * n + anp.exp(log_i - m)
    return c, n, m, sigmoid(a_o) * c / n


def layer_norm_step(_, w, carry, x, keep):
    def norm(a, rows):
        a = a - anp.mean(a, -1, keepdims=True)
        a = a / anp.sqrt(anp.mean(a * a, -1, keepdims=True) + 1e-5)
        return w["gain"][rows] * a + w["shift"][rows]

    i, f, g, o = norm(gates(w, carry[1], x, 4), slice(4))
    c = sigmoid(f) * carry[0] + sigmoid(i) * anp.tanh(g)
    return c, sigmoid(o) * anp.tanh(norm(c, 4))


@pytest.mark.sample(1)
@each_implementation
def test_exponential_gating(implementation):
    case = Case(("reversed", ExponentialLSTM))
    c, n, m, h = case.carry
    case.carry = c, 1 + abs(n), m, h  # A sum of gates is positive.
    assert_close(case.run(implementation=implementation), case.expected(step=exponential_step))


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", ["auto", "autodiff"])
def test_layer_norm(implementation):
    shapes = {"gain": (5, 19), "shift": (5, 19)}
    case = Case(LayerNormLSTM, batch=(2, 3), cell_options={"extra_shapes": shapes})
    assert_close(case.run(implementation=implementation), case.expected(step=layer_norm_step))


def test_a_norm_gets_the_kernel():
    cell = LayerNormLSTM.init(KEY, 3, 4, gain=np.ones((5, 4)), shift=np.zeros((5, 4)))
    assert uses_kernel(jaxrnn.scan, cell, X)


class EveryKindOfWeight(jaxrnn.Cell):
    """Two products in a row, and small weights that are sliced, transformed or left unused."""

    num_gates = 2

    w_out: jax.Array
    rows: jax.Array
    joined: jax.Array
    log_scale: jax.Array
    unused: jax.Array

    def forward(self, weights, carry, from_x):
        a, b = map(jnp.add, from_x, weights.dot(self.recurrent_product, carry))
        (first, _, third), (left, right) = self.rows, jnp.split(self.joined, 2)
        mixed = jnp.tanh(first * a + self.rows[1]) * jnp.exp(self.log_scale) + third * carry
        (h,) = weights.dot(jaxrnn.Product("w_out"), mixed * jax.nn.softplus(left))
        (learned,) = weights.dot(jaxrnn.Product("w_out"), jnp.ones_like(h))
        h = jnp.tanh(h + right * b + learned + self.b_h[: len(h)]) / (2 + abs(self.log_scale))
        return h, h


def every_kind_step(_, w, carry, x, keep):
    a, b = gates(w, keep * carry, x, 2)
    (first, second, third), (left, right) = w["rows"], anp.reshape(w["joined"], (2, -1))
    mixed = anp.tanh(first * a + second) * anp.exp(w["log_scale"]) + third * carry
    h = (mixed * anp.log1p(anp.exp(left)) + 1) @ w["w_out"] + right * b + w["b_h"][: len(a)]
    return anp.tanh(h) / (2 + anp.abs(w["log_scale"]))


def every_kind(hidden, **options):
    shapes = {"w_out": (hidden, hidden), "rows": (3, hidden), "joined": (2 * hidden,)}
    shapes |= {"log_scale": (), "unused": (7,)}
    return Case(EveryKindOfWeight, hidden=hidden, cell_options={"extra_shapes": shapes, **options})


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("implementation", "hidden"), [("autodiff", 5), ("xla", 5), ("kernel", 1), ("kernel", 35)]
)
def test_every_kind_of_weight(implementation, hidden):
    case = every_kind(hidden)
    assert_close(case.run(implementation=implementation), case.expected(step=every_kind_step))


@pytest.mark.slow
def test_an_own_cell_gets_dropout_and_zoneout():
    case = every_kind(5, recurrent_dropout=0.3, zoneout=0.3)
    got = case.run(key=KEY, implementation="kernel")
    assert_close(got, case.run(key=KEY, implementation="autodiff"))
    shares = {"zoned": [np.full(case.live.shape, 0.3)]}
    assert_close(case.run(deterministic=True), case.expected(step=every_kind_step, noise=shares))


class OwnProduct(jaxrnn.Cell):
    num_gates = 1

    def forward(self, weights, carry, from_x):
        h = jnp.tanh(from_x[0] + carry @ self.w_h + self.b_h)
        return h, h


@pytest.mark.parametrize("hidden", [3, 19])
def test_a_cell_may_do_its_own_products(hidden):
    case = Case(OwnProduct, hidden=hidden)
    expected = case.expected(step=lambda _, w, h, x, keep: anp.tanh(gates(w, h, x, 1)[0]))
    assert_close(case.run(implementation="kernel"), expected)


class OnTheSphere(jaxrnn.Cell):
    """It gives NaN for zeros, which is what a row that is not live is stepped with."""

    num_gates = 1

    gain: jax.Array

    def forward(self, weights, carry, from_x):
        a = self.gain * (from_x[0] + weights.dot(self.recurrent_product, carry)[0])
        (h,) = weights.dot(self.recurrent_product, a / jnp.linalg.norm(a))
        return h, h


@each_implementation
def test_math_that_fails_on_padding_spoils_no_gradient(implementation):
    def step(_, w, h, x, keep):
        a = w["gain"] * (x @ w["w_x"] + h @ w["w_h"])
        return a / anp.linalg.norm(a) @ w["w_h"]

    case = Case(OnTheSphere, biases=(), cell_options={"extra_shapes": {"gain": (19,)}})
    assert_close(case.run(implementation=implementation), case.expected(step=step))


class MinimalGRU(jaxrnn.Cell):
    """It has no recurrent weights, and its output is not its carry."""

    num_gates = 2

    w_h: None = None
    squash: object = jaxrnn.option(default=jax.nn.sigmoid)

    def forward(self, weights, carry, from_x):
        z = self.squash(from_x[0])
        h = (1 - z) * carry + z * from_x[1]
        return h, 2 * h


@pytest.mark.slow
def test_a_cell_without_recurrent_weights():
    cell = pickle.loads(pickle.dumps(MinimalGRU.init(KEY, 3, 4)))
    a, candidate = np.split(X[0, 0] @ np.asarray(cell.w_x), 2)
    expected = 2 * candidate * (1 - (1 - sigmoid(a)) ** np.arange(1, 6)[:, None])
    assert_close(jaxrnn.scan(cell, X[0], implementation="kernel")[1], expected)
    jaxrnn.check_gradients(cell, X, implementation="kernel")


def test_a_new_forward_does_not_inherit_the_backward_of_the_old_one():
    class Doubled(jaxrnn.ElmanCell):
        def forward(self, weights, carry, from_x):
            return super().forward(weights, carry, (2 * from_x[0],))

    def step(_, w, h, x, keep):
        return anp.tanh(2 * (x @ w["w_x"] + w["b_x"]) + h @ w["w_h"] + w["b_h"])

    case = Case(Doubled)
    assert_close(case.run(implementation="kernel"), case.expected(step=step))


def test_a_weight_that_a_written_backward_misses_is_an_error():
    class Scaled(jaxrnn.ElmanCell):
        gain: jax.Array

        def forward(self, weights, carry, from_x):
            return super().forward(weights, carry, (self.gain * from_x[0],))

        def backward(self, weights, residuals, d_carry, d_output):
            d_carry, (d_scaled,) = super().backward(weights, residuals, d_carry, d_output)
            return d_carry, (self.gain * d_scaled,)

    with pytest.raises(NotImplementedError, match=r"Scaled has weights .* no gradient: \['gain'\]"):
        jax.grad(lambda cell: jaxrnn.scan(cell, X)[1].sum())(Scaled.init(KEY, 3, 4, gain=2))


@pytest.mark.parametrize(
    ("forward", "options", "words"),
    [
        (lambda cell, w, h, x: h, {}, r"must return \(carry, output\), got an array"),
        (lambda cell, w, h, x: ((h, h), h), {}, "widths of `carry_features`, 4, got"),
        (lambda cell, w, h, x: (h, h[:2]), {}, r"\(out_features,\) = \(4,\), got .* \(2,\)"),
        (lambda cell, w, h, x: w.dot(h, cell.w_h), {}, "takes a `Product`"),
        (lambda cell, w, h, x: w.dot(jaxrnn.Product("w_o"), h), {}, "from `w_o`"),
        (lambda cell, w, h, x: w.dot(cell.recurrent_product, h[None]), {}, "one row at a time"),
        (lambda cell, w, h, x: (h, h), {"recurrent_dropout": 0.5}, "has no such product"),
    ],
)
def test_a_mistake_in_a_forward_is_named(forward, options, words):
    kind = type("Mine", (jaxrnn.Cell,), {"num_gates": 1, "forward": forward})
    with pytest.raises((TypeError, ValueError), match=rf"(?=.*Mine\.forward).*{words}"):
        jaxrnn.scan(kind.init(KEY, 3, 4, **options), X, key=KEY)


def test_a_mistake_in_a_class_is_named():
    class NoGates(jaxrnn.Cell):
        forward = OwnProduct.forward

    class Undeclared(OwnProduct):
        mode: str = "fast"

    with pytest.raises(TypeError, match="NoGates must set `num_gates`"):
        NoGates.init(KEY, 3, 4)
    with pytest.raises(TypeError, match=r"`mode` is a weight.*jaxrnn\.option"):
        Undeclared.init(KEY, 3, 4)
