"""The work that every library is given."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

Task = Literal["forward", "training", "ragged"]
GATES = {"lstm": 4, "gru": 3}


class Shape(NamedTuple):
    batch: int
    time: int
    features: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SHAPES = [
    Shape(1, 200, 32, 32),
    Shape(1, 200, 128, 128),
    Shape(8, 200, 32, 32),
    Shape(32, 100, 64, 64),
    Shape(32, 100, 128, 128),
    Shape(64, 100, 256, 256),
    Shape(64, 50, 512, 512),
    Shape(16, 1000, 16, 64),
]


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Shapes that nobody has tuned for, log-uniform, up to 2e9 multiply-adds a gate."""
    rng, shapes = np.random.default_rng(seed), []
    while len(shapes) < count:
        sizes = np.exp(rng.uniform(np.log([1, 10, 8, 8]), np.log([256, 4000, 1024, 1024])))
        shape = Shape(*map(round, sizes))
        if shape.batch * shape.time * shape.hidden * (shape.features + shape.hidden) < 2e9:
            shapes.append(shape)
    return shapes


@dataclasses.dataclass(frozen=True)
class Work:
    """Weights in jaxrnn's layout, and batch-major sequences.

    "forward" asks for the outputs. "training" also asks for the gradients of the weights and the
    inputs, given `cotangent`. "ragged" is training with lengths uniform from 1 to the time steps.
    """

    cell: str
    task: Task
    w_x: np.ndarray
    w_h: np.ndarray
    b_x: np.ndarray
    b_h: np.ndarray
    inputs: np.ndarray
    cotangent: np.ndarray
    lengths: np.ndarray | None
    live: np.ndarray

    @classmethod
    def draw(cls, cell: str, task: Task, shape: Shape) -> "Work":
        rng = np.random.default_rng(0)
        batch, time, features, hidden = shape
        columns = GATES[cell] * hidden

        def normal(*size: int, scale: float = 1) -> np.ndarray:
            return (scale * rng.standard_normal(size)).astype(np.float32)

        b_h = np.zeros(columns, np.float32)
        if cell == "gru":  # The one part of b_h that Flax has.
            b_h[2 * hidden :] = normal(hidden, scale=0.1)
        lengths = rng.integers(1, time + 1, batch, np.int32) if task == "ragged" else None
        live = np.arange(time) < (np.full(batch, time) if lengths is None else lengths)[:, None]
        return cls(
            cell,
            task,
            w_x=normal(features, columns, scale=features**-0.5),
            w_h=normal(hidden, columns, scale=hidden**-0.5),
            b_x=normal(columns, scale=0.1),
            b_h=b_h,
            inputs=normal(batch, time, features),
            cotangent=normal(batch, time, hidden) * live[..., None],
            lengths=lengths,
            live=live[..., None],
        )
