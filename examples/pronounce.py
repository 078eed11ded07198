"""Pronounces English words with a pretrained GRU encoder and decoder that have PyTorch's layout.

The weights are those of g2p-en 2.1.0, by Kyubyong Park and Jongseok Kim (Apache-2.0). They are read
from its wheel, which is neither installed nor imported:

    pip download --no-deps g2p-en==2.1.0
    python examples/pronounce.py recurrent jax activationist
"""

import argparse
import io
import string
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn

WHEEL, CHECKPOINT = "g2p_en-2.1.0-py3-none-any.whl", "g2p_en/checkpoint20.npz"
WORDS = ["a", "cat", "speech", "recurrent", "activationist"]
MOST_PHONEMES = 20
UNREADABLE = OSError, KeyError, ValueError, zipfile.BadZipFile

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
STRESSED = [vowel + stress for vowel in VOWELS.split() for stress in "012"]
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted([*STRESSED, "UW", *CONSONANTS.split()])]
START, END = PHONEMES.index("<s>"), PHONEMES.index("</s>")


class Model(NamedTuple):
    letter_vectors: jax.Array
    encoder: jaxrnn.Layer
    phoneme_vectors: jax.Array
    decoder: jaxrnn.Layer
    weight: jax.Array
    bias: jax.Array


def read_checkpoint(wheel: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(wheel) as archive, np.load(io.BytesIO(archive.read(CHECKPOINT))) as file:
        return dict(file)


def make_model(arrays: Mapping[str, np.ndarray]) -> Model:
    # With PyTorch's names back, "enc_w_ih" as "enc.weight_ih", the arrays are a state dict.
    state = {k.replace("_w_", ".weight_").replace("_b_", ".bias_"): v for k, v in arrays.items()}
    return Model(
        jnp.asarray(arrays["enc_emb"]),
        jaxrnn.interop.from_torch(state, prefix="enc"),
        jnp.asarray(arrays["dec_emb"]),
        jaxrnn.interop.from_torch(state, prefix="dec"),
        jnp.asarray(arrays["fc_w"].T),
        jnp.asarray(arrays["fc_b"]),
    )


def spell(words: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The padded ids of each word's letters and its end mark, and how many there are."""
    ids = {letter: index for index, letter in enumerate(LETTERS)}
    spelled = [[ids.get(x, ids["<unk>"]) for x in [*word.lower(), "</s>"]] for word in words]
    return jaxrnn.ragged.pad([np.array(word) for word in spelled])


@jax.jit
def predict(model: Model, letters: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The final states of the encoder, and the logits of each step of greedy decoding."""
    encoded, _ = jaxrnn.scan(model.encoder, model.letter_vectors[letters], seq_lengths=lengths)

    def decode(carry: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, jax.Array]:
        state, previous = carry
        state, output = jaxrnn.step(model.decoder, state, model.phoneme_vectors[previous])
        logits = output @ model.weight + model.bias
        return (state, logits.argmax(-1)), logits

    _, logits = jax.lax.scan(decode, (encoded, jnp.full(len(letters), START)), length=MOST_PHONEMES)
    return encoded, logits.swapaxes(0, 1)


def pronounce(model: Model, words: list[str]) -> list[str]:
    _, logits = predict(model, *spell(words))
    rows = [[*row, END] for row in np.argmax(logits, axis=-1).tolist()]
    return [" ".join(PHONEMES[index] for index in row[: row.index(END)]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=WORDS)
    parser.add_argument("--wheel", type=Path, default=WHEEL, help="where the wheel is")
    options = parser.parse_args()
    try:
        arrays = read_checkpoint(options.wheel)
    except UNREADABLE as error:
        parser.error(
            f"cannot read {CHECKPOINT} in {options.wheel}: {error}\n"
            "Get the wheel with `pip download --no-deps g2p-en==2.1.0`."
        )
    width = max(map(len, options.words))
    for word, sounds in zip(
        options.words, pronounce(make_model(arrays), options.words), strict=True
    ):
        print(f"{word:{width}}  {sounds}")


if __name__ == "__main__":
    main()
