"""Prints each hand-derived gradient's error against `jax.grad` and against finite differences.

Cells go through `jaxrnn.check_gradients`. An operator is held against its equations, which are
written out here in plain `jax.numpy`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import sigmoid

import jaxrnn
from jaxrnn import ops, ragged
from jaxrnn.gradcheck import compare_gradients

BATCH, TIME, FEATURES, HIDDEN = 3, 11, 5, 7
LENGTHS = TIME, 4, 6


def cells() -> Iterator[tuple[str, jaxrnn.Cell]]:
    def init(kind: type[jaxrnn.Cell], **options: Any) -> jaxrnn.Cell:
        biases = jax.nn.initializers.normal(0.5)
        return kind.init(jax.random.key(0), FEATURES, HIDDEN, bias_init=biases, **options)

    yield "ElmanCell", init(jaxrnn.ElmanCell)
    yield "GRUCell", init(jaxrnn.GRUCell)
    yield "GRUCell, reset before", init(jaxrnn.GRUCell, reset_after=False)
    yield "LSTMCell", init(jaxrnn.LSTMCell)
    every_option = init(
        jaxrnn.LSTMCell,
        peephole=np.linspace(-1, 1, 3 * HIDDEN).reshape(3, HIDDEN),
        proj_features=4,
        forget_bias=1.0,
        cell_clip=0.5,
        activation_fn=jax.nn.elu,
        recurrent_dropout=0.2,
        zoneout=(0.3, 0.1),
    )
    yield "LSTMCell, with every option", every_option


def gru_unit(hidden_prev: Array, gates: Array, live: np.ndarray) -> Array:
    _, u, o = jnp.split(gates, 3, -1)
    hidden = sigmoid(u) * hidden_prev + (1 - sigmoid(u)) * jnp.tanh(o)
    return jnp.where(live[:, None], hidden, hidden_prev)


def gru_block_cell(
    x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array
) -> Any:
    r, u = jnp.split(sigmoid(jnp.hstack([x, h_prev]) @ w_ru + b_ru), 2, -1)
    c = jnp.tanh(jnp.hstack([x, r * h_prev]) @ w_c + b_c)
    return r, u, c, u * h_prev + (1 - u) * c


def singa_gru_step(src: Array, context: Array, **w: Array) -> Array:
    z = sigmoid(src @ w["w_z_hx"].T + context @ w["w_z_hh"].T + w["b_z"])
    r = sigmoid(src @ w["w_r_hx"].T + context @ w["w_r_hh"].T + w["b_r"])
    c = jnp.tanh(src @ w["w_c_hx"].T + r * (context @ w["w_c_hh"].T) + w["b_c"])
    return z * context + (1 - z) * c


def lstm_cell(x: Array, h_prev: Array, c_prev: Array, **w: Array) -> Any:
    gates = x @ w["weight_ih"] + w["bias_ih"] + h_prev @ w["weight_hh"] + w["bias_hh"]
    i, f, g, o = jnp.split(gates, 4, -1)
    c = sigmoid(f) * c_prev + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


class Operator(NamedTuple):
    function: Callable[..., Any]
    equations: Callable[..., Any]
    shapes: dict[str, tuple[int, ...]]

    def draw(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {n: rng.normal(0, 0.5, shape).astype(np.float32) for n, shape in self.shapes.items()}


def operators(batch: int, features: int, hidden: int) -> dict[str, Operator]:
    frame, state, joined = (batch, features), (batch, hidden), features + hidden
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 2 * hidden, batch)
    ids, offsets = rng.integers(0, hidden, lengths.sum()), np.cumsum([0, *lengths])
    live, rows = np.arange(batch) % 3 != 1, np.repeat(np.arange(batch), lengths)
    return {
        "ops.gru_unit": Operator(
            lambda hidden_prev, gates: ops.gru_unit(hidden_prev, gates, 4 + live, timestep=4),
            lambda hidden_prev, gates: gru_unit(hidden_prev, gates, live),
            {"hidden_prev": state, "gates": (batch, 3 * hidden)},
        ),
        "ops.gru_block_cell": Operator(
            ops.gru_block_cell,
            gru_block_cell,
            {"x": frame, "h_prev": state, "w_ru": (joined, 2 * hidden), "w_c": (joined, hidden)}
            | {"b_ru": (2 * hidden,), "b_c": (hidden,)},
        ),
        "ops.singa_gru_step": Operator(
            ops.singa_gru_step,
            singa_gru_step,
            {"src": frame, "context": state}
            | {f"w_{gate}_hx": (hidden, features) for gate in "zrc"}
            | {f"w_{gate}_hh": (hidden, hidden) for gate in "zrc"}
            | {f"b_{gate}": (hidden,) for gate in "zrc"},
        ),
        "ops.lstm_cell": Operator(
            ops.lstm_cell,
            lstm_cell,
            {"x": frame, "h_prev": state, "c_prev": state}
            | {"weight_ih": (features, 4 * hidden), "weight_hh": (hidden, 4 * hidden)}
            | {"bias_ih": (4 * hidden,), "bias_hh": (4 * hidden,)},
        ),
        "ragged.sequence_scatter": Operator(
            lambda x, updates: ragged.sequence_scatter(x, ids, updates, offsets),
            lambda x, updates: x.at[rows, ids].add(updates),
            {"x": state, "updates": ids.shape},
        ),
    }


def main() -> None:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((BATCH, TIME, FEATURES), np.float32)
    for name, cell in cells():
        report = jaxrnn.check_gradients(cell, inputs, seq_lengths=LENGTHS, key=jax.random.key(1))
        print(f"{name}\n{report}\n")
    for name, operator in operators(BATCH, FEATURES, HIDDEN).items():
        report = compare_gradients(operator.function, operator.equations, operator.draw(rng))
        print(f"{name}\n{report}\n")
    print("All gradients match.")


if __name__ == "__main__":
    main()
