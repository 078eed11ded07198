"""Runs layers that are made of other layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn import arguments, pairing
from jaxrnn.cells import Carry, Cell, FunctionCell, noise
from jaxrnn.engines.common import where
from jaxrnn.layers import Bidirectional, Layer, Residual, Reversed, Stack
from jaxrnn.merging import merged
from jaxrnn.resets import Flags
from jaxrnn.running import Call, Ran, run_cell


def run_layer(
    name: str,
    layer: Layer,
    starts: tuple[Carry | None, ...],
    inputs: Any,
    flags: Flags,
    key: Array | None,
    call: Call,
) -> Ran:
    """Runs a layer, with noise if there is a key.

    Args:
        name: What an error calls it.
        starts: The initial carry, and that after a reset.
    """

    def run(field: str, inner: Layer, inputs: Any, index: int | None, turn: bool = False) -> Ran:
        own = starts if index is None else tuple(s if s is None else s[index] for s in starts)
        subkey = None if key is None else jax.random.fold_in(key, index or 0)
        settings = call.settings._replace(reverse=call.settings.reverse != turn)
        directed = call._replace(settings=settings)
        return run_layer(f"{name}.{field}", inner, own, inputs, flags, subkey, directed)

    def run_one(cell: Layer, carry: Carry | None, inputs: Any, flags: Flags) -> Ran:
        return run_layer(f"{name}.forward", cell, (carry, None), inputs, flags, None, call)

    def together(parts: list[Ran], outputs: Any) -> Ran:
        carry, _, carries = zip(*parts, strict=True)
        return Ran(carry, outputs, carries if call.return_carries else None)

    match layer:
        case Cell() | FunctionCell():
            inputs = arguments.handed_on(name, inputs, layer, flags.live.shape)
            return run_cell(layer, starts[0], starts[1], inputs, flags, key, call)
        case Reversed():
            return run("layer", layer.layer, inputs, None, turn=True)
        case Residual():
            ran = run("layer", layer.layer, inputs, None)
            doing = f"`{name}` is a `Residual`, which adds its inputs to its outputs"
            outputs = merged("sum", inputs, ran.outputs, flags.live.ndim, doing)
            return ran._replace(outputs=where(flags.live if call.masked else None, outputs))
        case Bidirectional():
            if pairing.can_pair(layer, starts[0], flags, key, call):
                axis = call.settings.time_axis(flags.live.ndim - 1)
                forward, backward = pairing.run_pair(run_one, layer, starts[0], inputs, flags, axis)
            else:
                forward = run("forward", layer.forward, inputs, 0)
                backward = run("backward", layer.backward, inputs, 1, turn=True)
            doing = f"`{name}` merges its directions' outputs with `merge={layer.merge!r}`"
            outputs = merged(layer.merge, forward.outputs, backward.outputs, flags.live.ndim, doing)
            return together([forward, backward], outputs)
        case Stack():
            parts = []
            for index, inner in enumerate(layer.layers):
                if index and layer.dropout and key is not None:
                    own_key = jax.random.fold_in(key, len(layer.layers) + index)
                    inputs = _dropped(inputs, layer.dropout, own_key, flags.live.shape, call)
                parts.append(run(f"layers[{index}]", inner, inputs, index))
                inputs = parts[-1].outputs
            return together(parts, inputs)


def _dropped(inputs: Any, rate: float, key: Array, frames: tuple[int, ...], call: Call) -> Any:
    """Dropout on each floating array."""
    arrays, structure = jax.tree.flatten(inputs)
    time_axis = call.settings.time_axis(len(frames) - 1)
    wanted = [
        noise.Mask(1 - rate, frames[time_axis], math.prod(array.shape[len(frames) :]))
        if jnp.issubdtype(array.dtype, jnp.inexact)
        else None
        for array in arrays
    ]
    return structure.unflatten(
        array if keep is None else noise.drop(array, keep.reshape(array.shape), rate)
        for array, keep in zip(
            arrays, noise.draw_masks(key, wanted, frames, time_axis), strict=True
        )
    )
