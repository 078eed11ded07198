"""Trains a bidirectional GRU to name the speaker of a recording, and plots how it went.

The recordings are the Japanese Vowels set (see data/README.md): nine speakers, and utterances of 7
to 29 frames. They are padded to one length, and `seq_lengths` keeps the padding out of the model.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import jaxrnn

DATA = Path(__file__).parent / "data" / "japanese_vowels.npz"
SPEAKERS, FEATURES, HIDDEN, BATCH = 9, 12, 64, 30
OPTIMIZER = optax.adamw(3e-3, weight_decay=0.01)


class Recordings(NamedTuple):
    frames: np.ndarray  # [recordings, time, features], padded
    lengths: np.ndarray
    speakers: np.ndarray


class Model(NamedTuple):
    encoder: jaxrnn.Bidirectional
    weight: jax.Array
    bias: jax.Array


def load(split: str) -> Recordings:
    """Reads "train" or "test", standardised with the statistics of "train"."""
    with np.load(DATA) as data:
        seen = data["train_frames"]
        frames = (data[f"{split}_frames"] - seen.mean(0)) / seen.std(0)
        offsets, speakers = data[f"{split}_offsets"], data[f"{split}_labels"]
    return Recordings(*jaxrnn.ragged.pad(jaxrnn.ragged.to_list(frames, offsets)), speakers)


def init_model(key: jax.Array) -> Model:
    cells = [jaxrnn.GRUCell.init(key, FEATURES, HIDDEN) for key in jax.random.split(key)]
    return Model(
        jaxrnn.Bidirectional(*cells), jnp.zeros((2 * HIDDEN, SPEAKERS)), jnp.zeros(SPEAKERS)
    )


@jax.jit
def predict(model: Model, recordings: Recordings) -> jax.Array:
    """Scores each speaker, from the final state of each direction."""
    states, _ = jaxrnn.scan(model.encoder, recordings.frames, seq_lengths=recordings.lengths)
    return jnp.concatenate(states, axis=-1) @ model.weight + model.bias


def loss_of(model: Model, recordings: Recordings) -> jax.Array:
    logits = predict(model, recordings)
    return optax.softmax_cross_entropy_with_integer_labels(logits, recordings.speakers).mean()


@jax.jit
def train_step(
    model: Model, state: optax.OptState, batch: Recordings
) -> tuple[Model, optax.OptState, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(model, batch)
    updates, state = OPTIMIZER.update(gradients, state, model)
    return optax.apply_updates(model, updates), state, loss


def plot(losses: np.ndarray, confusion: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    curve, matrix = figure.subplots(1, 2)
    curve.semilogy(np.arange(len(losses)) + 1, losses, ".-", label=["training", "test"])
    curve.set(title="Learning curve", xlabel="epoch", ylabel="cross-entropy")
    curve.legend()

    shares = confusion / confusion.sum(axis=1, keepdims=True)
    matrix.imshow(shares, cmap="Blues")
    for row, column in np.argwhere(confusion):
        color = "white" if shares[row, column] > 0.5 else "black"
        matrix.text(column, row, confusion[row, column], ha="center", va="center", color=color)
    matrix.set(title="Test recordings", xlabel="predicted speaker", ylabel="true speaker")
    matrix.set(xticks=range(SPEAKERS), yticks=range(SPEAKERS))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="speaker_id.png", help="where to save it")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    train, test = load("train"), load("test")
    model = init_model(jax.random.key(options.seed))
    state = OPTIMIZER.init(model)
    shuffler, losses = np.random.default_rng(options.seed), []
    for _ in (progress := trange(options.epochs, desc="training", unit="epoch")):
        batch_losses = []
        for rows in shuffler.permutation(len(train.lengths)).reshape(-1, BATCH):
            model, state, loss = train_step(model, state, Recordings(*(a[rows] for a in train)))
            batch_losses.append(loss)
        losses.append([np.mean(batch_losses), jax.jit(loss_of)(model, test)])
        progress.set_postfix(loss=f"{losses[-1][0]:.4f}")

    confusion = np.zeros((SPEAKERS, SPEAKERS), int)
    np.add.at(confusion, (test.speakers, np.argmax(predict(model, test), axis=-1)), 1)
    plot(np.array(losses), confusion, options.plot)
    print(f"saved the learning curve and the confusion matrix to {options.plot}")
    print(f"test accuracy: {confusion.trace() / confusion.sum():.1%}")


if __name__ == "__main__":
    main()
