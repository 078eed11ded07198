"""Trains each built-in cell on MNIST-1D, and plots its test accuracy against training time.

MNIST-1D (Greydanus and Kobak, "Scaling Down Deep Learning with MNIST-1D") has ten digits as
signals of 40 steps. The `mnist1d` package generates it, so nothing is downloaded. Every cell stands
in the same network: a short convolution, residual blocks of the cell and a dense layer, and then a
mean over time.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from mnist1d.data import make_dataset
from tqdm import trange

import jaxrnn

DIGITS, WIDTH, BLOCKS, BATCH, WINDOW = 10, 32, 2, 100, 4
CELLS = {
    "Elman": jaxrnn.ElmanCell.init,
    "GRU": jaxrnn.GRUCell.init,
    "LSTM": jaxrnn.LSTMCell.init,
    "LayerNormGRU": jaxrnn.LayerNormGRUCell.init,
    "LayerNormLSTM": jaxrnn.LayerNormLSTMCell.init,
    "SLSTM": functools.partial(jaxrnn.SLSTMCell.init, num_heads=2),
    "MinGRU": jaxrnn.MinGRUCell.init,
    "MinLSTM": jaxrnn.MinLSTMCell.init,
    "LRU": jaxrnn.LRUCell.init,
    "RGLRU": functools.partial(jaxrnn.RGLRUCell.init, num_heads=2),
}


class Dense(NamedTuple):
    weight: jax.Array
    bias: jax.Array

    @classmethod
    def init(cls, key: jax.Array, rows: int, columns: int) -> "Dense":
        return cls(jax.random.normal(key, (rows, columns)) / rows**0.5, jnp.zeros(columns))

    def apply(self, x: jax.Array) -> jax.Array:
        return x @ self.weight + self.bias


class Model(NamedTuple):
    embed: Dense
    blocks: jaxrnn.Stack
    head: Dense


def mix(dense: Dense, carry: tuple[()], x: jax.Array) -> tuple[tuple[()], jax.Array]:
    """A step with no carry. The linear cells need such a nonlinearity between them."""
    return carry, jax.nn.relu(dense.apply(x))


def no_carry(_: Dense) -> tuple[()]:
    return ()


def init_model(name: str, key: jax.Array) -> Model:
    keys = iter(jax.random.split(key, 2 * BLOCKS + 2))

    def block() -> jaxrnn.Residual:
        cell, dense = CELLS[name](next(keys), WIDTH, WIDTH), Dense.init(next(keys), WIDTH, WIDTH)
        mixer = jaxrnn.FunctionCell(mix, no_carry, dense, frame=np.zeros(WIDTH))
        return jaxrnn.Residual(jaxrnn.Stack([cell, mixer]))

    blocks = jaxrnn.Stack([block() for _ in range(BLOCKS)])
    return Model(
        Dense.init(next(keys), WINDOW, WIDTH), blocks, Dense.init(next(keys), WIDTH, DIGITS)
    )


@jax.jit
def predict(model: Model, signals: jax.Array) -> jax.Array:
    padded, steps = jnp.pad(signals, [(0, 0), (WINDOW - 1, 0)]), signals.shape[1]
    windows = jnp.stack([padded[:, start : start + steps] for start in range(WINDOW)], axis=-1)
    _, outputs = jaxrnn.scan(model.blocks, model.embed.apply(windows))
    return model.head.apply(outputs.mean(axis=1))


def loss_of(model: Model, signals: jax.Array, digits: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(model, signals), digits).mean()


def train(name: str, data: dict[str, Any], epochs: int, seed: int) -> np.ndarray:
    """After each epoch, the seconds of training so far, and the test accuracy in per cent."""
    signals, digits = np.float32(data["x"]), np.int32(data["y"])
    shuffler, batches = np.random.default_rng(seed), len(digits) // BATCH
    schedule = optax.cosine_decay_schedule(1e-2, epochs * batches)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def update(both: Any, rows: jax.Array) -> tuple[Any, None]:
        model, state = both
        gradients = jax.grad(loss_of)(model, jnp.asarray(signals)[rows], jnp.asarray(digits)[rows])
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(model, updates), state), None

    model = init_model(name, jax.random.key(seed))
    both, order = (model, optimizer.init(model)), np.arange(len(digits)).reshape(batches, BATCH)
    # Compiled ahead, so that the clock sees only training.
    epoch = jax.jit(functools.partial(jax.lax.scan, update)).lower(both, order).compile()
    seconds, history = 0.0, []
    for _ in (progress := trange(epochs, desc=f"{name:13}", unit="epoch")):
        order, start = shuffler.permuted(order), time.perf_counter()
        both, _ = jax.block_until_ready(epoch(both, order))
        seconds += time.perf_counter() - start
        guesses = np.argmax(predict(both[0], data["x_test"]), axis=-1)
        history.append((seconds, 100 * np.mean(guesses == data["y_test"])))
        progress.set_postfix(accuracy=f"{history[-1][1]:.1f}%")
    return np.array(history)


def plot(histories: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, history in histories.items():
        axes.plot(*history.T, ".-", label=name)
    axes.set(title="MNIST-1D", xlabel="seconds of training", ylabel="test accuracy (%)")
    axes.legend(ncols=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=list(CELLS), default=list(CELLS))
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="compare_cells.png", help="where to save it")
    options = parser.parse_args()
    if options.epochs < 1 or options.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")

    data = make_dataset()
    histories = {name: train(name, data, options.epochs, options.seed) for name in options.cells}
    plot(histories, options.plot)
    print("| cell | test accuracy | seconds of training |\n| --- | ---: | ---: |")
    for name, (*_, (seconds, accuracy)) in histories.items():
        print(f"| `{name}Cell` | {accuracy:.1f}% | {seconds:.1f} |")
    print(f"\nsaved the plot to {options.plot}")


if __name__ == "__main__":
    main()
