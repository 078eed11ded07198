"""What cell options and a user's own cells cost, beside a plain LSTM."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from benchmarks.timing import Run, best_times, jitted, print_heading, print_row, training
from benchmarks.work import Shape
from examples.own_cells import exponential_lstm, layer_norm_lstm

SHAPES = [Shape(1, 300, 40, 50), Shape(24, 120, 39, 100), Shape(48, 80, 100, 200)]


class ForwardAlone(jaxrnn.LSTMCell):
    """An LSTM whose backward is derived."""

    def forward(self, *args: Any) -> Any:
        return super().forward(*args)


def lstm(**options: Any) -> Callable[..., jaxrnn.Cell]:
    return functools.partial(jaxrnn.LSTMCell.init, **options)


CELLS: dict[str, Callable[..., jaxrnn.Layer]] = {
    "peepholes, `forget_bias`, `cell_clip`": lstm(peephole=True, forget_bias=1, cell_clip=3),
    "projection to half": lambda key, i, h: lstm(proj_features=h // 2)(key, i, h),
    "`recurrent_dropout`": lstm(recurrent_dropout=0.1),
    "`zoneout`": lstm(zoneout=0.1),
    "gelu": lstm(activation_fn=jax.nn.gelu),
    "softplus": lstm(activation_fn=jax.nn.softplus),
    "sin, from the C library": lstm(activation_fn=jnp.sin),
    "an LSTM with a forward alone": ForwardAlone.init,
    "exponential gating": exponential_lstm,
    "layer norm": layer_norm_lstm,
}


def outputs(cell: jaxrnn.Layer, inputs: jax.Array, key: jax.Array) -> jax.Array:
    return jaxrnn.scan(cell, inputs, key=key)[1]


def print_table(run: Run) -> None:
    title = "time as a multiple of a plain LSTM's, forward / training"
    print_heading(title, ["batch, time, features, hidden"], map(str, run.some(SHAPES)))
    key = jax.random.key(0)
    for name, make in CELLS.items():
        figures = []
        for batch, time, features, hidden in run.some(SHAPES):
            inputs, calls = jax.random.normal(key, (batch, time, features)), []
            for cell in make(key, features, hidden), lstm()(key, features, hidden):
                calls += [
                    jitted(outputs, cell, inputs, key),
                    training(outputs, (cell, inputs), key),
                ]
            times = list(best_times(enumerate(calls), run.rounds).values())
            figures.append(f"{times[0] / times[2]:.2f} / {times[1] / times[3]:.2f}")
        print_row(name, *figures)
