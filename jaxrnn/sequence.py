"""`scan` and `step`: check the arguments, settle the masks, and compose the layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Integer

from jaxrnn import arguments, checks, engines
from jaxrnn.cells import Carry, Cell, noise
from jaxrnn.engines import Flags, Implementation, Settings
from jaxrnn.layers import Bidirectional, Layer, Reversed, Stack, check_layer, reads_backward


def scan(
    layer: Layer,
    inputs: Float[ArrayLike, "*batch time features"],
    *,
    initial_carry: Carry | None = None,
    seq_lengths: Integer[ArrayLike, "*batch"] | None = None,
    mask: Bool[ArrayLike, "*batch time"] | None = None,
    reset: Bool[ArrayLike, "*batch time"] | None = None,
    reverse: bool = False,
    time_major: bool = False,
    drop_states: bool = False,
    key: Array | None = None,
    deterministic: bool = False,
    checkpoint_every: int | None = None,
    implementation: Implementation = "auto",
) -> tuple[Carry, Float[Array, "*batch time out_features"]]:
    """Runs a layer over sequences.

    A step is *live* if it lies inside its row's length and its mask is true. Any other step
    outputs zero and leaves the carry alone, and nothing stored there, NaN included, reaches a
    result or a gradient.

    Args:
        layer: A cell, `Reversed`, `Bidirectional` or `Stack`.
        inputs: Floating sequences, with any number of batch axes.
        initial_carry: The carry before the first step that is read. Zeros by default.
        seq_lengths: Each row's length. A value outside `[0, time]` is an error if it can be read,
            and acts as clipped if it is traced.
        mask: True at the steps to run. It may have holes.
        reset: True at the first step of each new episode or packed sequence. The carry is zeroed
            between that step and the one before it, whichever way the layer reads.
        reverse: Whether to read from the end. Outputs stay in input order.
        time_major: Whether time is the first axis of `inputs`, `mask`, `reset` and the outputs.
        drop_states: Whether a step that is not live zeroes the carry.
        key: A random key, for a layer with dropout or zoneout.
        deterministic: Whether to turn that noise off.
        checkpoint_every: Saves memory in training: each cell keeps one carry per this many steps,
            and computes the steps between them again in the backward pass.
        implementation: "auto" takes the fastest that can run. "kernel" is the platform's kernel,
            or an error that says why it cannot run. "xla" is `lax.scan` with the hand-derived
            backward, and "autodiff" is `lax.scan` alone.

    Returns:
        The final carry, in at least float32, and the outputs, in the dtype of `inputs`.

    Examples:
        This cell keeps a running sum. The second row has two steps, then padding.

        >>> import jaxrnn
        >>> cell = jaxrnn.ElmanCell([[1.0]], [[1.0]], activation_fn=lambda a: a)
        >>> inputs = jnp.array([[1, 2, 3], [4, 5, jnp.nan]])[..., None]
        >>> carry, outputs = jaxrnn.scan(cell, inputs, seq_lengths=[3, 2])
        >>> carry[..., 0].tolist(), outputs[..., 0].tolist()
        ([6.0, 9.0], [[1.0, 3.0, 6.0], [4.0, 9.0, 0.0]])
    """
    check_layer("layer", layer)
    inputs = arguments.as_inputs("inputs", inputs, layer, arguments.sequence_axes(time_major))
    settings = _settings(implementation, reverse, time_major, checkpoint_every)
    *batch, _ = inputs.shape
    steps = batch.pop(settings.time_axis(inputs))

    carry, outputs = _scan(
        layer,
        _as_carry("initial_carry", initial_carry, layer, tuple(batch)),
        inputs,
        arguments.as_lengths(seq_lengths, tuple(batch), steps),
        arguments.as_flags("mask", mask, inputs),
        arguments.as_flags("reset", reset, inputs),
        arguments.as_key(key, layer, deterministic),
        settings=settings,
        drop_states=checks.boolean("drop_states", drop_states),
    )
    return arguments.like_given(carry, initial_carry), outputs


def step(
    layer: Layer,
    carry: Carry | None,
    inputs: Float[ArrayLike, "*batch features"],
    *,
    mask: Bool[ArrayLike, "*batch"] | None = None,
    reset: Bool[ArrayLike, "*batch"] | None = None,
    drop_states: bool = False,
    key: Array | None = None,
    deterministic: bool = False,
    implementation: Implementation = "auto",
) -> tuple[Carry, Float[Array, "*batch out_features"]]:
    """Advances a layer by one frame. In a loop, it equals `scan`, which describes the options.

    Args:
        layer: A cell or `Stack` in which nothing reads backward.
        carry: The carry from the last step, or `None` for zeros.
        inputs: One frame per row.
        mask: True for the rows to advance.
        reset: True for the rows whose carry is zeroed before this frame.

    Returns:
        The next carry and this frame's output.
    """
    check_layer("layer", layer)
    if reads_backward(layer):
        raise ValueError(
            "`step` cannot run a `layer` that reads backward (`Reversed` or `Bidirectional`): it "
            "needs frames that have not come yet. Use `scan` on the whole sequence."
        )
    inputs = arguments.as_inputs("inputs", inputs, layer, ("*batch", "features"))
    next_carry, output = _step(
        layer,
        _as_carry("carry", carry, layer, inputs.shape[:-1]),
        inputs,
        arguments.as_flags("mask", mask, inputs),
        arguments.as_flags("reset", reset, inputs),
        arguments.as_key(key, layer, deterministic),
        settings=_settings(implementation, reverse=False, time_major=True, checkpoint_every=None),
        drop_states=checks.boolean("drop_states", drop_states),
    )
    return arguments.like_given(next_carry, carry), output


def initialize_carry(layer: Layer, frame: Float[ArrayLike, "*batch features"]) -> Carry:
    """Returns a carry of zeros, with the batch shape, dtype and sharding that suit `frame`."""
    check_layer("layer", layer)
    return _zero_carry(layer, arguments.as_inputs("frame", frame, layer, ("*batch", "features")))


def _settings(
    implementation: Implementation, reverse: bool, time_major: bool, checkpoint_every: int | None
) -> Settings:
    if checkpoint_every is not None:
        checkpoint_every = checks.positive_int("checkpoint_every", checkpoint_every)
    checks.one_of(Implementation, "implementation", implementation)
    # Engines are traced when the program is lowered, by when the caller's context has ended.
    precision = jax.config.jax_default_matmul_precision or "default"  # pyright: ignore[reportAttributeAccessIssue]
    reverse = checks.boolean("reverse", reverse)
    return Settings(implementation, reverse, bool(time_major), precision, checkpoint_every)


def _as_carry(name: str, carry: Carry | None, layer: Layer, batch: tuple[int, ...]) -> Carry | None:
    return None if carry is None else arguments.as_carry(name, carry, layer.carry_features, batch)


def _zero_carry(layer: Layer, frame: Array) -> Carry:
    # Zeros made from the frame take on its sharding, and the axes it varies over in `shard_map`.
    zero = jnp.zeros_like(frame.sum(-1, keepdims=True), engines.carry_dtype(frame))
    return jax.tree.map(lambda width: jnp.repeat(zero, width, -1), layer.carry_features)


_jit = functools.partial(jax.jit, static_argnames=["settings", "drop_states"])


@_jit
def _step(
    layer: Layer,
    carry: Carry | None,
    frame: Array,
    mask: Array | None,
    reset: Array | None,
    key: Array | None,
    *,
    settings: Settings,
    drop_states: bool,
) -> tuple[Carry, Array]:
    inputs, mask, reset = jax.tree.map(lambda array: array[None], (frame, mask, reset))
    options = {"settings": settings, "drop_states": drop_states}
    carry, outputs = _scan(layer, carry, inputs, None, mask, reset, key, **options)
    return carry, outputs[0]


@_jit
def _scan(
    layer: Layer,
    carry: Carry | None,
    inputs: Array,
    lengths: Array | None,
    mask: Array | None,
    reset: Array | None,
    key: Array | None,
    *,
    settings: Settings,
    drop_states: bool,
) -> tuple[Carry, Array]:
    time_axis = settings.time_axis(inputs)
    if carry is None:
        carry = _zero_carry(layer, inputs.sum(time_axis))

    live = mask
    if lengths is not None:
        times = jnp.expand_dims(jnp.arange(inputs.shape[time_axis]), range(lengths.ndim))
        inside = jnp.moveaxis(times.astype(lengths.dtype) < lengths[..., None], -1, time_axis)
        live = inside if mask is None else inside & mask
        reset = None if reset is None else inside & reset
    if drop_states and live is not None:
        # A step that is not live does nothing, so zeroing at it equals zeroing next to it.
        reset = ~live if reset is None else reset | ~live
    return _run(layer, carry, inputs, Flags(live, reset), key, settings)


def _run(
    layer: Layer,
    carry: Carry,
    inputs: Array,
    flags: Flags,
    key: Array | None,
    settings: Settings,
) -> tuple[Carry, Array]:
    """Runs a layer, with noise if there is a key."""
    frames, time_axis = inputs.shape[:-1], settings.time_axis(inputs)

    def subkey(index: int) -> Array | None:
        return None if key is None else jax.random.fold_in(key, index)

    def run(inner: Layer, carry: Carry, inputs: Array, index: int, turn: bool = False) -> Any:
        directed = settings._replace(reverse=settings.reverse != turn)
        return _run(inner, carry, inputs, flags, subkey(index), directed)

    match layer:
        case Cell():
            if key is not None and noise.noise_options(layer):
                flags = flags._replace(noise=noise.draw_noise(layer, key, frames, time_axis))
            return engines.run(settings, layer, carry, inputs, flags)
        case Reversed():
            return run(layer.layer, carry, inputs, 0, turn=True)
        case Bidirectional():
            forward_carry, forward = run(layer.forward, carry[0], inputs, 0)
            backward_carry, backward = run(layer.backward, carry[1], inputs, 1, turn=True)
            return (forward_carry, backward_carry), jnp.concatenate([forward, backward], axis=-1)
        case Stack():
            carries = []
            for index, inner in enumerate(layer.layers):
                if index and layer.dropout and key is not None:
                    own_key = jax.random.fold_in(key, len(layer.layers) + index)
                    mask = noise.Mask(1 - layer.dropout, frames[time_axis], inner.in_features)
                    (keep,) = noise.draw_masks(own_key, [mask], frames, time_axis)
                    inputs = noise.drop(inputs, keep, layer.dropout)
                inner_carry, inputs = run(inner, carry[index], inputs, index)
                carries.append(inner_carry)
            return tuple(carries), inputs
