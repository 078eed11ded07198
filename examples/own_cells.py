"""Two cells written in plain JAX, trained to add two marked numbers in a sequence.

Each is a function of one row and one step. `FunctionCell` gives it masking, directions, resets and
gradients, and on a CPU it compiles it to a kernel.
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxrnn

HIDDEN, BATCH, STEPS = 32, 64, 20
OPTIMIZER = optax.adam(1e-2)

Params = dict[str, Array]
Carry = tuple[Array, ...]


def exponential_lstm(key: Array, features: int, hidden: int) -> jaxrnn.FunctionCell:
    """An LSTM whose input gate is an exponential, after the sLSTM of xLSTM (Beck et al., 2024).

    `n` sums the gates, so `c / n` is a weighted mean. Both are kept divided by eᵐ, which stops
    them from overflowing.
    """

    def step(params: Params, carry: Carry, x: Array) -> tuple[Carry, Array]:
        c, n, m, h = carry
        log_i, a_f, a_g, a_o = jnp.split(x @ params["w_x"] + h @ params["w_h"] + params["b"], 4)
        # An empty memory has no scale to keep.
        log_f = jnp.where(n == 0, log_i - 1, jax.nn.log_sigmoid(a_f) + m)
        m = jnp.maximum(log_f, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(log_f - m)
        c, n = f * c + i * jnp.tanh(a_g), f * n + i
        h = jax.nn.sigmoid(a_o) * c / n
        return (c, n, m, h), h

    params = draw_matrices(key, features, hidden) | {"b": jnp.zeros(4 * hidden)}
    frame = jnp.zeros(features)
    return jaxrnn.FunctionCell(step, lambda _: (jnp.zeros(hidden),) * 4, params, frame)


def layer_norm_lstm(key: Array, features: int, hidden: int) -> jaxrnn.FunctionCell:
    """An LSTM that normalises each gate and its memory (after Ba, Kiros and Hinton, 2016).

    It learns the carry that it starts from, too.
    """

    def step(params: Params, carry: Carry, x: Array) -> tuple[Carry, Array]:
        def norm(index: int, a: Array) -> Array:
            standard = (a - a.mean()) * jax.lax.rsqrt(a.var() + 1e-5)
            return params["gain"][index] * standard + params["shift"][index]

        c, h = carry
        gates = jnp.split(x @ params["w_x"] + h @ params["w_h"], 4)
        i, f, g, o = (norm(index, gate) for index, gate in enumerate(gates))
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(norm(4, c))
        return (c, h), h

    params = draw_matrices(key, features, hidden) | {
        "gain": jnp.ones((5, hidden)),  # For i, f, g, o and c.
        "shift": jnp.zeros((5, hidden)),
        "start": jnp.zeros((2, hidden)),
    }
    frame = jnp.zeros(features)
    return jaxrnn.FunctionCell(step, lambda params: tuple(params["start"]), params, frame)


def draw_matrices(key: Array, features: int, hidden: int) -> Params:
    w = jax.random.normal(key, (features + hidden, 4 * hidden))
    return {"w_x": w[:features] / features**0.5, "w_h": w[features:] / hidden**0.5}


class Problems(NamedTuple):
    inputs: np.ndarray  # [batch, time, 2]: a number, and 1 if it is to be added.
    lengths: np.ndarray
    sums: np.ndarray


def draw_problems(rng: np.random.Generator) -> Problems:
    lengths = rng.integers(STEPS // 2, STEPS + 1, BATCH)
    numbers, marks = rng.uniform(-1, 1, (BATCH, STEPS)), np.zeros((BATCH, STEPS))
    for row, length in enumerate(lengths):
        marks[row, rng.choice(length, 2, replace=False)] = 1
    return Problems(np.stack([numbers, marks], -1), lengths, (numbers * marks).sum(-1))


def loss_of(model: tuple[jaxrnn.FunctionCell, Array], problems: Problems) -> Array:
    cell, readout = model
    (*_, h), _ = jaxrnn.scan(cell, problems.inputs, seq_lengths=problems.lengths)
    return jnp.mean((h @ readout - problems.sums) ** 2)


@jax.jit
def train_step(model: Any, state: optax.OptState, problems: Problems) -> tuple[Any, Any, Array]:
    loss, gradients = jax.value_and_grad(loss_of)(model, problems)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(model, updates), state, loss


def engine_of(cell: jaxrnn.FunctionCell) -> str:
    (choice,) = jaxrnn.which_engines(jaxrnn.scan, cell, jnp.zeros((BATCH, STEPS, 2)))
    return f"the scan, because {choice.reason}" if choice.reason else "the kernel"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=300)
    updates = parser.parse_args().updates
    if updates < 1:
        parser.error("--updates must be at least 1")

    key, rng = jax.random.key(0), np.random.default_rng(0)
    for make_cell in exponential_lstm, layer_norm_lstm:
        cell = make_cell(key, 2, HIDDEN)
        print(f"{make_cell.__name__} runs on {engine_of(cell)}.")
        model, losses = (cell, jnp.zeros(HIDDEN)), []
        state = OPTIMIZER.init(model)
        for _ in range(updates):
            model, state, loss = train_step(model, state, draw_problems(rng))
            losses.append(loss)
        print(f"  squared error: {losses[0]:.3f} at first, {np.mean(losses[-10:]):.3f} at last")


if __name__ == "__main__":
    main()
