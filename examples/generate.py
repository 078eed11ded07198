"""Trains a small character model on a text file, and samples from it.

To sample, a `FunctionCell` steps the trained stack, draws a character and looks up its embedding
for the next step. On a CPU that whole loop is one call of the kernel.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxrnn

BATCH, STEPS, EMBEDDING = 32, 64, 32
FREE = -1  # In place of a character of the prompt: the model chooses.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-2))


class Model(NamedTuple):
    embedding: Array
    stack: jaxrnn.Stack
    head: Array


def init_model(key: Array, characters: int, hidden: int) -> Model:
    keys = jax.random.split(key, 3)
    lower = jaxrnn.GRUCell.init(keys[0], EMBEDDING, hidden)
    upper = jaxrnn.GRUCell.init(keys[1], hidden, hidden)
    embedding = jax.random.normal(keys[2], (characters, EMBEDDING))
    return Model(embedding, jaxrnn.Stack([lower, upper]), jnp.zeros((hidden, characters)))


def bits_per_character(model: Model, windows: Array) -> Array:
    _, outputs = jaxrnn.scan(model.stack, model.embedding[windows[:, :-1]])
    nats = optax.softmax_cross_entropy_with_integer_labels(outputs @ model.head, windows[:, 1:])
    return nats.mean() / np.log(2)


@jax.jit
def train_step(model: Model, state: optax.OptState, windows: Array) -> tuple[Any, Any, Array]:
    loss, gradients = jax.value_and_grad(bits_per_character)(model, windows)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(model, updates), state, loss


@jax.jit
def sample(model: Model, key: Array, script: Array, temperature: float) -> Array:
    """Fills in the places of `script` that are `FREE`. The first must not be."""

    def step(model: Model, carry: Any, frame: Any) -> tuple[Any, Array]:
        (state, last), (key, given) = carry, frame
        state, output = jaxrnn.step(model.stack, state, model.embedding[last])
        drawn = jax.random.categorical(key, output @ model.head / temperature)
        character = jnp.where(given == FREE, drawn, given)
        return (state, character), character

    def start(model: Model) -> Any:
        return jaxrnn.initialize_carry(model.stack, model.embedding[0]), script[0]

    cell = jaxrnn.FunctionCell(step, start, model, frame=(key, script[0]))
    _, characters = jaxrnn.scan(cell, (jax.random.split(key, len(script) - 1), script[1:]))
    return jnp.concatenate([script[:1], characters])


def default_text() -> str:
    """Python's help topics, without the rules and the indentation that lay them out."""
    words = " ".join(topics.values()).split()
    return " ".join(word for word in words if any(map(str.isalnum, word)))


def parse_arguments() -> tuple[argparse.Namespace, str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="by default, Python's help topics")
    parser.add_argument("--updates", type=int, default=400)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--prompt", help="by default, the first character of the text")
    parser.add_argument("--length", type=int, default=600, help="characters to sample")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for name in "updates", "hidden", "length", "temperature":
        if not getattr(given, name) > 0:
            parser.error(f"--{name} must be positive")
    try:
        text = given.file.read_text("utf-8", "replace") if given.file else default_text()
    except OSError as error:
        parser.error(f"cannot read {given.file}: {error.strerror}")
    if len(text) <= STEPS:
        parser.error(f"the text must have more than {STEPS} characters, but it has {len(text)}")
    given.prompt = given.prompt or text[0]
    if unknown := sorted(set(given.prompt) - set(text)):
        parser.error(f"--prompt has characters that the text lacks: {unknown}")
    return given, text


def main() -> None:
    given, text = parse_arguments()
    alphabet = sorted(set(text))
    ids = {character: index for index, character in enumerate(alphabet)}
    corpus = np.array([ids[character] for character in text], np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(corpus, STEPS + 1)

    init_key, sample_key = jax.random.split(jax.random.key(given.seed))
    model = jax.jit(init_model, static_argnums=(1, 2))(init_key, len(alphabet), given.hidden)
    rng, state, losses = np.random.default_rng(given.seed), OPTIMIZER.init(model), []
    for _ in range(given.updates):
        batch = windows[rng.integers(len(windows), size=BATCH)]
        model, state, loss = train_step(model, state, batch)
        losses.append(loss)
    print(f"Bits per character: {losses[0]:.2f} at first, {np.mean(losses[-10:]):.2f} at last.")

    script = np.array([ids[c] for c in given.prompt] + [FREE] * given.length, np.int32)
    arguments = model, sample_key, script, given.temperature
    (choice,) = jaxrnn.which_engines(sample, *arguments)
    engine = f"the scan, because {choice.reason}" if choice.reason else "the kernel"
    print(f"Sampling runs on {engine}.\n")
    print("".join(alphabet[index] for index in sample(*arguments).tolist()))


if __name__ == "__main__":
    main()
