"""Step functions as their users would write them, for the tests and the benchmark to share.

Each factory takes a key and a number of units, which must be a multiple of `HEADS`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp, sigmoid, softplus

import jaxrnn

FEATURES, HEADS, TOKENS = 12, 4, 37
VECTOR = jax.ShapeDtypeStruct((FEATURES,), np.float32)
SCALAR = jax.ShapeDtypeStruct((), np.float32)
OBSERVED = jax.ShapeDtypeStruct((FEATURES,), bool)

Step = Callable[[Any, Any, Any], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class StepFunction:
    """The four arguments of a `FunctionCell`, and what is known about them.

    Attributes:
        on_kernel: Whether the CPU kernel should run it.
        by_hand: The same step in plain JAX, if `step_fn` calls jaxrnn.
    """

    step_fn: Step
    carry_fn: Callable[[Any], Any]
    params: Any
    frame: Any
    on_kernel: bool = True
    by_hand: Step | None = None

    @property
    def plain_step_fn(self) -> Step:
        return self.by_hand or self.step_fn

    def cell(self) -> "jaxrnn.FunctionCell":
        return jaxrnn.FunctionCell(self.step_fn, self.carry_fn, self.params, self.frame)

    def draw_inputs(self, rng: np.random.Generator, axes: tuple[int, ...]) -> Any:
        """Frames along `axes`. Integers are token ids, and floating scalars are gaps in time."""

        def draw(leaf: jax.ShapeDtypeStruct) -> Any:
            shape = (*axes, *leaf.shape)
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(rng.integers(2**32, size=(*shape, 2), dtype="u4"))
            if leaf.dtype == bool:
                return rng.random(shape) < 0.6
            if jnp.issubdtype(leaf.dtype, jnp.integer):
                return rng.integers(TOKENS, size=shape, dtype=leaf.dtype)
            values = rng.standard_normal(shape) if leaf.shape else rng.uniform(0.1, 1, shape)
            return np.asarray(values, leaf.dtype)

        return jax.tree.map(draw, self.frame)


FUNCTIONS: dict[str, Callable[[Array, int], StepFunction]] = {}


def _listed(factory: Callable[[Array, int], StepFunction]) -> Callable[[Array, int], StepFunction]:
    FUNCTIONS[factory.__name__] = factory
    return factory


def draw_weights(key: Array, **shapes: tuple[int, ...]) -> dict[str, Array]:
    """Matrices keep a value's size, and nothing is zero. Drawn in NumPy, which compiles nothing."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def draw(shape: tuple[int, ...]) -> Array:
        scale = 0.8 * shape[-2] ** -0.5 if len(shape) > 1 else 0.3
        return jax.device_put(np.asarray(scale * rng.standard_normal(shape), np.float32))

    return {name: draw(shape) for name, shape in shapes.items()}


def _zeros(*shape: int) -> Callable[[Any], Array]:
    return lambda _: jnp.zeros(shape)


def _norm(a: Array) -> Array:
    return (a - a.mean()) * lax.rsqrt(a.var() + 1e-3)


# Gated cells.


@_listed
def lstm(key: Array, hidden: int) -> StepFunction:
    """One product, of a concatenation."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        c, h = carry
        i, f, g, o = jnp.split(jnp.concatenate([x, h]) @ p["w"] + p["b"], 4)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    params = draw_weights(key, w=(FEATURES + hidden, 4 * hidden), b=(4 * hidden,))
    return StepFunction(step, lambda _: (jnp.zeros(hidden),) * 2, params, VECTOR)


def _of_flax(key: Array, module: nn.RNNCellBase, carry_fn: Callable[[Any], Any]) -> StepFunction:
    types = jax.eval_shape(lambda x: module.init(key, carry_fn(None), x), VECTOR)
    leaves, structure = jax.tree.flatten(types)
    weights = draw_weights(key, **{str(index): leaf.shape for index, leaf in enumerate(leaves)})
    return StepFunction(module.apply, carry_fn, structure.unflatten(weights.values()), VECTOR)


@_listed
def flax_gru(key: Array, hidden: int) -> StepFunction:
    return _of_flax(key, nn.GRUCell(hidden), _zeros(hidden))


@_listed
def flax_lstm(key: Array, hidden: int) -> StepFunction:
    """It joins its matrices anew in each step."""
    return _of_flax(key, nn.OptimizedLSTMCell(hidden), lambda _: (jnp.zeros(hidden),) * 2)


@_listed
def normed_gru(key: Array, hidden: int) -> StepFunction:
    """A world model's GRU, with one layer norm over all three gates."""

    def step(p: Any, h: Array, x: Array) -> Any:
        r, z, n = jnp.split(_norm(x @ p["w_x"] + h @ p["w_h"]) * (1 + p["gain"]) + p["shift"], 3)
        u = sigmoid(z - 1)
        h = (1 - u) * h + u * jnp.tanh(sigmoid(r) * n)
        return h, h

    wide = 3 * hidden
    params = draw_weights(
        key, w_x=(FEATURES, wide), w_h=(hidden, wide), gain=(wide,), shift=(wide,)
    )
    return StepFunction(step, _zeros(hidden), params, VECTOR)


@_listed
def block_gru(key: Array, hidden: int) -> StepFunction:
    """Each head has a recurrent matrix and a norm of its own."""
    width = hidden // HEADS

    def step(p: Any, h: Array, x: Array) -> Any:
        heads = h.reshape(HEADS, width)
        a = (x @ p["w_x"]).reshape(HEADS, -1) + jnp.einsum("nd,nde->ne", heads, p["w_h"])
        a = a * lax.rsqrt(jnp.mean(a * a, -1, keepdims=True) + 1e-3)
        r, z, n = (gate.reshape(-1) for gate in jnp.split(a, 3, axis=-1))
        h = h + sigmoid(z) * (jnp.tanh(sigmoid(r) * n) - h)
        return h, h

    params = draw_weights(key, w_x=(FEATURES, 3 * hidden), w_h=(HEADS, width, 3 * width))
    return StepFunction(step, _zeros(hidden), params, VECTOR)


@_listed
def gru_d(key: Array, hidden: int) -> StepFunction:
    """Missing values and the state decay over the gap since the last frame."""

    def step(p: Any, carry: Any, frame: Any) -> Any:
        gap, observed = frame["gap"], frame["observed"]
        trust = jnp.exp(-jax.nn.relu(gap * p["fade_x"]))
        x = jnp.where(observed, frame["x"], trust * carry["x"] + (1 - trust) * p["mean"])
        h = jnp.exp(-gap * softplus(p["fade_h"])) * carry["h"]
        r, z = jnp.split(sigmoid(jnp.concatenate([x, observed, h]) @ p["gates"]), 2)
        h = h + z * (jnp.tanh(jnp.concatenate([x, observed, r * h]) @ p["candidate"]) - h)
        return {"h": h, "x": jnp.where(observed, frame["x"], carry["x"])}, h

    def start(p: Any) -> Any:
        return {"h": jnp.zeros(hidden), "x": p["mean"]}

    rows, vectors = 2 * FEATURES + hidden, {"fade_x": (FEATURES,), "mean": (FEATURES,)}
    params = draw_weights(
        key, gates=(rows, 2 * hidden), candidate=(rows, hidden), fade_h=(hidden,), **vectors
    )
    return StepFunction(step, start, params, {"x": VECTOR, "observed": OBSERVED, "gap": SCALAR})


@_listed
def token_gru(key: Array, hidden: int) -> StepFunction:
    """Token ids go in, and log-probabilities come out of the same embedding."""

    def step(p: Any, h: Array, token: Array) -> Any:
        z, n = jnp.split(p["embedding"][token] @ p["w_x"] + h @ p["w_h"], 2)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        return h, jax.nn.log_softmax(p["embedding"] @ h)

    gates = (hidden, 2 * hidden)
    params = draw_weights(key, embedding=(TOKENS, hidden), w_x=gates, w_h=gates)
    return StepFunction(step, _zeros(hidden), params, jax.ShapeDtypeStruct((), np.int32))


# Continuous time, and spikes.


@_listed
def liquid(key: Array, hidden: int) -> StepFunction:
    """Three semi-implicit Euler steps for each frame, all with one matrix."""

    def step(p: Any, h: Array, frame: Any) -> Any:
        x, gap = frame
        drive, dt = x @ p["w_x"] + p["b"], gap / 3
        for _ in range(3):
            f = sigmoid(drive + h @ p["w_h"])
            h = (h + dt * f * p["rest"]) / (1 + dt * (jnp.exp(-p["log_tau"]) + f))
        return h, h

    vectors = dict.fromkeys(["b", "rest", "log_tau"], (hidden,))
    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), **vectors)
    return StepFunction(step, _zeros(hidden), params, (VECTOR, SCALAR))


@_listed
def learned_start(key: Array, hidden: int) -> StepFunction:
    """It starts from a weight, counts its steps, and has several outputs."""

    def step(p: Any, carry: Any, frame: Any) -> Any:
        (h, count), (x, gap) = carry, frame
        h = h + gap * (jnp.tanh(jnp.concatenate([x, h]) @ p["w"]) - h)
        return (h, count + 1), {"state": h, "guess": h @ p["head"] / (count + 1)}

    params = draw_weights(key, w=(FEATURES + hidden, hidden), head=(hidden,), h0=(hidden,))
    return StepFunction(step, lambda p: (p["h0"], jnp.int32(0)), params, (VECTOR, SCALAR))


@jax.custom_jvp
def _spike(v: Array) -> Array:
    return (v > 0).astype(v.dtype)


_spike.defjvp(lambda v, d_v: (_spike(*v), d_v[0] / (1 + 2 * jnp.abs(*v)) ** 2))


@_listed
def spiking(key: Array, hidden: int) -> StepFunction:
    """Leaky neurons with a `custom_jvp` surrogate. One that has fired rests for a step."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        v, spikes, resting = carry
        v = sigmoid(2 + p["leak"]) * v * (1 - lax.stop_gradient(spikes))
        v = jnp.where(resting, 0, v + x @ p["w_x"] + spikes @ p["w_h"])
        spikes = _spike(v - 0.5)
        return (v, spikes, spikes > 0), spikes

    def start(_: Any) -> Any:
        return jnp.zeros(hidden), jnp.zeros(hidden), jnp.zeros(hidden, bool)

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), leak=(hidden,))
    return StepFunction(step, start, params, VECTOR)


@jax.custom_vjp
def _clipped_spike(v: Array) -> Array:
    return (v > 0).astype(v.dtype)


_clipped_spike.defvjp(
    lambda v: (_clipped_spike(v), v),
    lambda v, d_spike: (jnp.clip(d_spike, -1, 1) * jnp.maximum(0, 1 - jnp.abs(v)),),
)


@_listed
def adaptive_spiking(key: Array, hidden: int) -> StepFunction:
    """Its `custom_vjp` surrogate clips the cotangent, so it is the transpose of nothing."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        v, fatigue = carry
        spikes = _clipped_spike(v - 0.5 - softplus(p["adaptation"]) * fatigue)
        v = 0.8 * v + x @ p["w_x"] + spikes @ p["w_h"] - 0.5 * spikes
        return (v, 0.9 * fatigue + 0.1 * spikes), (spikes, spikes.mean())

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), adaptation=())
    return StepFunction(step, lambda _: (jnp.zeros(hidden),) * 2, params, VECTOR)


# Filters, and cells that feed themselves.


@_listed
def hmm(key: Array, hidden: int) -> StepFunction:
    """A filter over discrete states, which also carries the log-likelihood so far."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        log_belief, total = carry
        prior = jnp.exp(log_belief) @ jax.nn.softmax(p["transitions"])
        joint = jnp.log(prior) + x @ p["means"] - 0.5 * jnp.sum(p["means"] ** 2, 0)
        evidence = logsumexp(joint)
        return (joint - evidence, total + evidence), evidence

    def start(p: Any) -> Any:
        return jax.nn.log_softmax(p["first"]), jnp.zeros(())

    params = draw_weights(
        key, transitions=(hidden, hidden), means=(FEATURES, hidden), first=(hidden,)
    )
    return StepFunction(step, start, params, VECTOR)


@_listed
def crf(key: Array, hidden: int) -> StepFunction:
    """The forward algorithm in log space, which broadcasts the carry against a matrix."""
    tags = hidden // HEADS

    def step(p: Any, scores: Array, x: Array) -> Any:
        scores = logsumexp(scores[:, None] + p["transitions"], axis=0) + x @ p["w_x"]
        return scores - scores.max(), scores.max()

    params = draw_weights(key, transitions=(tags, tags), w_x=(FEATURES, tags))
    return StepFunction(step, _zeros(tags), params, VECTOR)


@_listed
def forecaster(key: Array, hidden: int) -> StepFunction:
    """Where there is no observation, it reads its own last forecast."""

    def step(p: Any, carry: Any, frame: Any) -> Any:
        (h, forecast), (x, observed) = carry, frame
        z, n = jnp.split(jnp.where(observed, x, forecast) @ p["w_x"] + h @ p["w_h"], 2)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        out = h @ p["head"]
        mean, scale = out[:FEATURES], softplus(out[FEATURES:])
        return (h, mean), {"mean": mean, "scale": scale}

    params = draw_weights(
        key, w_x=(FEATURES, 2 * hidden), w_h=(hidden, 2 * hidden), head=(hidden, 2 * FEATURES)
    )
    frame = VECTOR, jax.ShapeDtypeStruct((), bool)
    return StepFunction(step, lambda _: (jnp.zeros(hidden), jnp.zeros(FEATURES)), params, frame)


@_listed
def rollout(key: Array, hidden: int) -> StepFunction:
    """A latent model that runs on without inputs."""

    def step(p: Any, z: Array, _: None) -> Any:
        z = 0.8 * z + 0.3 * jax.nn.gelu(z @ p["up"] + p["b"]) @ p["down"]
        return z, z[:3]

    params = draw_weights(
        key, up=(hidden, 2 * hidden), b=(2 * hidden,), down=(2 * hidden, hidden), z0=(hidden,)
    )
    return StepFunction(step, lambda p: p["z0"], params, None)


@_listed
def sampler(key: Array, hidden: int) -> StepFunction:
    """Two GRUs and a head, which draws the next input. Each frame is a key."""

    def sample(p: Any, h: Any, top: Array, key: Array) -> Any:
        logits = top @ p["head"]
        token = jax.random.categorical(key, logits)
        return (h, token), {"token": token, "log_p": jax.nn.log_softmax(logits)[token]}

    def step(p: Any, carry: Any, key: Array) -> Any:
        h, token = carry
        stack = jaxrnn.Stack([jaxrnn.GRUCell(p[f"w_x{n}"], p[f"w_h{n}"]) for n in range(2)])
        return sample(p, *jaxrnn.step(stack, h, p["embedding"][token]), key)

    def by_hand(p: Any, carry: Any, key: Array) -> Any:
        x, states = p["embedding"][carry[1]], []
        for n, h in enumerate(carry[0]):
            x_r, x_z, x_n = jnp.split(x @ p[f"w_x{n}"], 3)
            h_r, h_z, h_n = jnp.split(h @ p[f"w_h{n}"], 3)
            z = sigmoid(x_z + h_z)
            x = z * h + (1 - z) * jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
            states.append(x)
        return sample(p, tuple(states), x, key)

    def start(_: Any) -> Any:
        return (jnp.zeros(hidden),) * 2, jnp.int32(0)

    matrices = dict.fromkeys(["w_x0", "w_h0", "w_x1", "w_h1"], (hidden, 3 * hidden))
    params = draw_weights(key, embedding=(TOKENS, hidden), head=(hidden, TOKENS), **matrices)
    params["embedding"] = jax.device_put(8 * np.asarray(params["embedding"]))  # Tokens matter.
    return StepFunction(step, start, params, jax.ShapeDtypeStruct((), key.dtype), by_hand=by_hand)


# Other kinds of product, and of carry.


@_listed
def complex_diagonal(key: Array, hidden: int) -> StepFunction:
    """A linear recurrence between complex products."""

    def step(p: Any, s: Array, x: Array) -> Any:
        pole = jnp.exp(-jnp.exp(p["nu"] - 1) + 1j * p["theta"])
        s = pole * s + x @ (p["in_real"] + 1j * p["in_imag"])
        return s, (s @ (p["out_real"] + 1j * p["out_imag"])).real + x

    shapes = dict.fromkeys(["in_real", "in_imag"], (FEATURES, hidden))
    shapes |= dict.fromkeys(["out_real", "out_imag"], (hidden, FEATURES))
    params = draw_weights(key, nu=(hidden,), theta=(hidden,), **shapes)
    return StepFunction(step, lambda _: jnp.zeros(hidden, complex), params, VECTOR)


@_listed
def complex_dense(key: Array, hidden: int) -> StepFunction:
    """A complex weight on the carry's cycle, an activation of the modulus, and complex outputs."""

    def step(p: Any, s: Array, x: Array) -> Any:
        s = s @ p["w_h"] + x @ p["w_x"]
        s = s / (1 + jnp.abs(s))
        return s, s.conj()

    parts = draw_weights(key, w_x=(FEATURES, hidden), w_h=(2, hidden, hidden))
    real, imag = np.asarray(parts["w_h"])
    params = parts | {"w_h": jax.device_put(real + 1j * imag)}
    return StepFunction(step, lambda _: jnp.zeros(hidden, complex), params, VECTOR)


@_listed
def computed_matrix(key: Array, hidden: int) -> StepFunction:
    """Weight norm, around a frozen matrix with a low-rank update."""

    def step(p: Any, h: Array, x: Array) -> Any:
        w = lax.stop_gradient(p["frozen"]) + p["down"] @ p["up"]
        w = w * sigmoid(p["gain"]) / jnp.linalg.norm(w, axis=0)
        h = jnp.tanh(x @ p["w_x"] + h @ w)
        return h, h

    shapes = {"frozen": (hidden, hidden), "down": (hidden, 3), "up": (3, hidden)}
    params = draw_weights(key, w_x=(FEATURES, hidden), gain=(hidden,), **shapes)
    return StepFunction(step, _zeros(hidden), params, VECTOR)


@_listed
def predictive_coding(key: Array, hidden: int) -> StepFunction:
    """One matrix is used both ways round, and another from the left."""

    def step(p: Any, h: Array, x: Array) -> Any:
        h = jnp.tanh(p["dynamics"] @ h)
        error = x - h @ p["decoder"]
        return h + 0.3 * error @ p["decoder"].T, error

    params = draw_weights(key, dynamics=(hidden, hidden), decoder=(hidden, FEATURES))
    return StepFunction(step, _zeros(hidden), params, VECTOR)


@_listed
def linear_attention(key: Array, hidden: int) -> StepFunction:
    """The carry is a matrix, which gains an outer product at each step."""
    width = hidden // HEADS

    def step(p: Any, memory: Array, x: Array) -> Any:
        q, k, v, keep = jnp.split(x @ p["w"], 4)
        memory = sigmoid(keep)[:, None] * memory + jnp.outer(k, v)
        return memory, q @ memory

    params = draw_weights(key, w=(FEATURES, 4 * width))
    return StepFunction(step, _zeros(width, width), params, VECTOR)


@_listed
def dense(key: Array, hidden: int) -> StepFunction:
    """No carry at all: a dense layer and a norm, for a `Stack`."""

    def step(p: Any, carry: Any, x: Array) -> Any:
        return carry, _norm(jax.nn.silu(x @ p["w"] + p["b"]))

    params = draw_weights(key, w=(FEATURES, hidden), b=(hidden,))
    return StepFunction(step, lambda _: (), params, VECTOR)


@_listed
def spherical(key: Array, hidden: int) -> StepFunction:
    """Zeros would make NaN before the loop, in it and after it, each beside a weight."""

    def step(p: Any, h: Array, x: Array) -> Any:
        a = (x / jnp.linalg.norm(x)) @ p["w_x"] + h @ p["w_h"]
        h = (1 + p["gain"]) * a / jnp.linalg.norm(a)
        return h, jnp.log(jnp.sum(h * h)) * (h @ p["head"])

    params = draw_weights(
        key, w_x=(FEATURES, hidden), w_h=(hidden, hidden), gain=(hidden,), head=(hidden, 3)
    )
    return StepFunction(step, _zeros(hidden), params, VECTOR)


@_listed
def spectral(key: Array, hidden: int) -> StepFunction:
    """A Fourier transform before the carry's cycle, and a sort after it."""

    def step(p: Any, h: Array, x: Array) -> Any:
        spectrum = jnp.log1p(jnp.abs(jnp.fft.rfft(x * (1 + p["window"]))))
        h = jnp.tanh(spectrum @ p["w_x"] + h @ p["w_h"])
        return h, jnp.cumsum(jnp.sort(h @ p["head"]))

    shapes = {"w_x": (FEATURES // 2 + 1, hidden), "w_h": (hidden, hidden), "head": (hidden, 5)}
    params = draw_weights(key, window=(FEATURES,), **shapes)
    return StepFunction(step, _zeros(hidden), params, VECTOR)


# Beyond the kernel's vocabulary.


@_listed
def kalman(key: Array, hidden: int) -> StepFunction:
    """A solve."""
    states = hidden // HEADS

    def step(p: Any, carry: Any, x: Array) -> Any:
        a, c = p["dynamics"], p["sensor"]
        mean, covariance = carry[0] @ a, a.T @ carry[1] @ a + 0.5 * jnp.eye(states)
        spread = c.T @ covariance @ c + jnp.diag(jnp.exp(p["log_noise"]))
        gain = jnp.linalg.solve(spread, c.T @ covariance)
        mean = mean + (x - mean @ c) @ gain
        return (mean, covariance - covariance @ c @ gain), mean

    def start(_: Any) -> Any:
        return jnp.zeros(states), jnp.eye(states)

    params = draw_weights(
        key, dynamics=(states, states), sensor=(states, FEATURES), log_noise=(FEATURES,)
    )
    return StepFunction(step, start, params, VECTOR, on_kernel=False)


@_listed
def convolutional(key: Array, hidden: int) -> StepFunction:
    """A convolution: inputs and carry are images."""
    channels, image = hidden // HEADS, jax.ShapeDtypeStruct((4, 5, 2), np.float32)

    def step(p: Any, h: Array, x: Array) -> Any:
        both, axes = jnp.concatenate([x, h], axis=-1)[None], ("NHWC", "HWIO", "NHWC")
        (a,) = lax.conv_general_dilated(both, p["w"] / 3, (1, 1), "SAME", dimension_numbers=axes)
        z, n = jnp.split(a, 2, axis=-1)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        return h, h

    params = draw_weights(key, w=(3, 3, 2 + channels, 2 * channels))
    return StepFunction(step, _zeros(4, 5, channels), params, image, on_kernel=False)


@_listed
def branching(key: Array, hidden: int) -> StepFunction:
    """A branch on the carry, with a matrix inside. Zeros would make NaN there."""

    def step(p: Any, h: Array, x: Array) -> Any:
        a = h + x @ p["w_x"]
        h = lax.cond(a[0] >= 0, lambda: (a / jnp.linalg.norm(a)) @ p["w_h"], lambda: 0.5 * a)
        return h, h

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden))
    return StepFunction(step, _zeros(hidden), params, VECTOR, on_kernel=False)


@_listed
def equilibrium(key: Array, hidden: int) -> StepFunction:
    """An inner loop, with a matrix inside."""

    def step(p: Any, h: Array, x: Array) -> Any:
        drive = x @ p["w_x"] + 0.5 * h
        h = lax.fori_loop(0, 4, lambda _, h: jnp.tanh(drive + h @ p["w_h"] / 2), h)
        return h, h

    params = draw_weights(key, w_x=(FEATURES, hidden), w_h=(hidden, hidden))
    return StepFunction(step, _zeros(hidden), params, VECTOR, on_kernel=False)
