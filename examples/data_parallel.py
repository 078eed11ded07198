"""Trains the model of speaker_id.py on one device, and then with each way of splitting the batch.

All reach the same loss. To run as two processes, start this twice, with the ids 0 and 1:

    python examples/data_parallel.py --coordinator 127.0.0.1:8476 --processes 2 --process-id 0
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from speaker_id import OPTIMIZER, Model, Recordings, init_model, load, loss_of

BATCH = 32


class Way(NamedTuple):
    """A training step, and how to place whole arrays from the host for it."""

    step: Callable[..., Any]
    place_state: Callable[[np.ndarray], Any] = lambda array: array
    place_batch: Callable[[np.ndarray], Any] = lambda array: array


def train_step(gradient: Callable[..., Model]) -> Callable[..., Any]:
    def step(state: tuple[Model, optax.OptState], batch: Recordings) -> Any:
        model, optimizer_state = state
        updates, optimizer_state = OPTIMIZER.update(gradient(model, batch), optimizer_state, model)
        return optax.apply_updates(model, updates), optimizer_state

    return step


def single() -> Way:
    return Way(jax.jit(train_step(jax.grad(loss_of))))


def with_pmap() -> Way:
    def gradient(model: Model, batch: Recordings) -> Model:
        return jax.lax.pmean(jax.grad(loss_of)(model, batch), "data")

    def local_shards(array: np.ndarray) -> np.ndarray:
        shards = array.reshape(jax.process_count(), jax.local_device_count(), -1, *array.shape[1:])
        return shards[jax.process_index()]

    step = jax.pmap(train_step(gradient), "data", in_axes=(None, 0), out_axes=None)
    return Way(step, place_batch=local_shards)


def on_mesh(axis_type: AxisType, *, manual: bool = False) -> Way:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (axis_type,))

    def placing(spec: P) -> Callable[[np.ndarray], jax.Array]:
        # Each process hands over only the parts that its own devices hold.
        sharding = NamedSharding(mesh, spec)
        return lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss_by_shard(model: Model, batch: Recordings) -> jax.Array:
        return jax.lax.pmean(loss_of(model, batch), "data")

    compiled = jax.jit(train_step(jax.grad(loss_by_shard if manual else loss_of)))

    def step(state: Any, batch: Recordings) -> Any:
        with jax.set_mesh(mesh):
            return compiled(state, batch)

    return Way(step, placing(P()), placing(P("data")))


WAYS = {
    "single": single,
    "pmap": with_pmap,
    "shard_map": lambda: on_mesh(AxisType.Explicit, manual=True),
    "auto": lambda: on_mesh(AxisType.Auto),
    "explicit": lambda: on_mesh(AxisType.Explicit),
}


def train(way: Way, recordings: Recordings, epochs: int) -> float:
    """Returns the final loss on all the recordings. Every process draws the same batches."""
    model = init_model(jax.random.key(0))
    state = jax.tree.map(way.place_state, jax.device_get((model, OPTIMIZER.init(model))))
    shuffler, count = np.random.default_rng(0), len(recordings.lengths)
    for _ in range(epochs):
        for rows in shuffler.permutation(count)[: count - count % BATCH].reshape(-1, BATCH):
            batch = Recordings(*(way.place_batch(array[rows]) for array in recordings))
            state = jax.block_until_ready(way.step(state, batch))
    return float(jax.jit(loss_of)(jax.device_get(state[0]), recordings))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--cpu-devices", type=int, default=4, help="in each process")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    options = parser.parse_args()
    cluster = options.coordinator, options.processes, options.process_id
    if 0 < cluster.count(None) < 3:
        parser.error("--coordinator, --processes and --process-id go together")

    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    if options.coordinator:
        jax.distributed.initialize(
            *cluster,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    if BATCH % jax.device_count():
        parser.error(f"the {jax.device_count()} devices must divide a batch of {BATCH}")
    print(f"{jax.device_count()} devices in {jax.process_count()} processes")

    recordings = load("train")
    for name in options.ways:
        print(f"{name + ':':10} loss {train(WAYS[name](), recordings, options.epochs):.6f}")


if __name__ == "__main__":
    main()
