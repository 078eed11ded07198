"""Learns an audio effect, exports it to C, and runs it there as an audio callback would.

The effect is an overdrive: a filter, a soft clipper and another filter. The model is an LSTM that
reads one sample at a time, under a dense layer. This needs a C compiler, `cc`.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxrnn
from jaxrnn import native

RATE, HIDDEN, CLIPS, CLIP_SAMPLES = 48_000, 16, 16, 512

PROGRAM = r"""
#include <stdio.h>
#include <time.h>
#include "overdrive.h"

enum { BLOCK = 64, MOST_SAMPLES = 1 << 20 };
static float dry[MOST_SAMPLES], wet[MOST_SAMPLES];

int main(void) {
    if (!overdrive_supported()) return 1;
    size_t samples = fread(dry, sizeof *dry, MOST_SAMPLES, stdin);
    overdrive_state state;
    overdrive_reset(&state);

    clock_t start = clock();
    for (size_t t = 0; t < samples; t += BLOCK)  /* Each turn is an audio callback. */
        overdrive_run(&state, dry + t, wet + t, samples - t < BLOCK ? samples - t : BLOCK);
    fprintf(stderr, "%g", (double)(clock() - start) / CLOCKS_PER_SEC);

    return fwrite(wet, sizeof *wet, samples, stdout) != samples;
}
"""


def play(rng: np.random.Generator, clips: int, samples: int) -> np.ndarray:
    """Chords of three notes that swell and fade, as `[clips, samples, 1]`."""
    seconds = np.arange(samples)[:, None] / RATE
    pitch, swell, phase = rng.uniform([80, 2, 0], [1500, 30, 7], (clips, 1, 3, 3)).transpose(
        3, 0, 1, 2
    )
    notes = np.sin(2 * np.pi * pitch * seconds + phase) * np.sin(swell * seconds + 5 * phase)
    return (notes.sum(-1, keepdims=True) / 3).astype(np.float32)


def overdrive(dry: Any) -> Array:
    """What the model is to learn. It is a recurrence too."""

    def step_fn(_: None, carry: tuple[Array, Array], x: Array) -> tuple[Any, Array]:
        bass, tone = carry
        bass += 0.05 * (x - bass)
        tone += 0.3 * (0.5 * jnp.tanh(8 * (x - 0.7 * bass)) - tone)
        return (bass, tone), tone

    silence = np.zeros(1, np.float32)
    return jaxrnn.scan(jaxrnn.FunctionCell(step_fn, lambda _: (silence,) * 2, None, silence), dry)[
        1
    ]


def make_model(key: Array) -> jaxrnn.Stack:
    def dense(params: dict[str, Array], carry: tuple[()], h: Array) -> tuple[Any, Array]:
        return carry, h @ params["w"] + params["b"]

    params = {"w": jnp.zeros((HIDDEN, 1)), "b": jnp.zeros(1)}
    head = jaxrnn.FunctionCell(dense, lambda _: (), params, jnp.zeros(HIDDEN))
    return jaxrnn.Stack([jaxrnn.LSTMCell.init(key, 1, HIDDEN), head])


def error_to_signal(got: Any, wanted: Any) -> Any:
    return ((got - wanted) ** 2).mean() / (wanted**2).mean()


def train(rng: np.random.Generator, updates: int) -> jaxrnn.Stack:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, updates))

    @jax.jit
    def update(model: Any, state: Any, dry: Array) -> tuple[Any, Any]:
        gradient = jax.grad(lambda m: error_to_signal(jaxrnn.scan(m, dry)[1], overdrive(dry)))(
            model
        )
        steps, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, steps), state

    model = make_model(jax.random.key(0))
    state = optimizer.init(model)
    for _ in range(updates):
        model, state = update(model, state, play(rng, CLIPS, CLIP_SAMPLES))
    return model


def run_in_c(model: jaxrnn.Stack, dry: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the C program's output, and the seconds that it took."""
    with tempfile.TemporaryDirectory() as folder:
        native.export(model, Path(folder, "overdrive"))
        Path(folder, "main.c").write_text(PROGRAM)
        subprocess.run(["cc", "main.c", "overdrive.o", "-lm", "-o", "main"], cwd=folder, check=True)
        program = Path(folder, "main")
        done = subprocess.run(program, input=dry.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.float32)[:, None], float(done.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=500)
    options = parser.parse_args()
    if options.updates < 1:
        parser.error("--updates must be at least 1")
    if not shutil.which("cc"):
        parser.error("there is no C compiler called `cc` on the path")

    rng = np.random.default_rng(0)
    model = train(rng, options.updates)
    dry = play(rng, 10, RATE // 2).reshape(-1, 1)
    wet, seconds = run_in_c(model, dry)
    difference = np.abs(wet - np.asarray(jaxrnn.scan(model, dry)[1])).max()
    print(f"error-to-signal ratio on new sound: {error_to_signal(wet, overdrive(dry)):.2%}")
    print(f"largest difference between C and scan: {difference:.1e}")
    print(f"{len(dry) / RATE / seconds:.0f} times faster than real time, at {RATE} Hz on one core")
    if not difference < 1e-5:
        raise SystemExit("The C program and `scan` disagree.")


if __name__ == "__main__":
    main()
