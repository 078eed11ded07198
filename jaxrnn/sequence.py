"""`scan` and `step`: check the arguments, and settle which steps are live."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Integer, PyTree

from jaxrnn import arguments, checks
from jaxrnn.arguments import Shape
from jaxrnn.cells import Carry, Cell, FunctionCell
from jaxrnn.cells.function import inside_step_fn
from jaxrnn.composing import run_layer
from jaxrnn.engines import Implementation, Settings, sharding
from jaxrnn.layers import Layer, Residual, Reversed, parts_of, reads_backward
from jaxrnn.plain import plain
from jaxrnn.resets import Flags
from jaxrnn.running import Call, Ran, start_of

_FRAME_AXES = ("*batch", "features")


def scan(
    layer: Layer,
    inputs: PyTree[ArrayLike] = None,
    *,
    length: int | None = None,
    initial_carry: Carry | None = None,
    seq_lengths: Integer[ArrayLike, "*batch"] | None = None,
    mask: Bool[ArrayLike, "*batch time"] | None = None,
    reset: Bool[ArrayLike, "*batch time"] | None = None,
    reset_to: Carry | None = None,
    reverse: bool = False,
    time_major: bool = False,
    drop_states: bool = False,
    return_carries: bool = False,
    key: Array | None = None,
    deterministic: bool = False,
    checkpoint_every: int | None = None,
    implementation: Implementation = "auto",
) -> tuple[Any, ...]:
    """Runs a layer over sequences.

    A step is *live* if it lies inside its row's length and its mask is true. Any other step
    outputs zero and leaves the carry alone, and nothing stored there, NaN included, reaches a
    result or a gradient.

    Args:
        layer: A cell, `Reversed`, `Residual`, `Bidirectional` or `Stack`.
        inputs: Sequences, with any number of batch axes: floats `[*batch, time, features]`, or
            for a `FunctionCell`, its `frame` with `[*batch, time]` before each array's axes.
        length: The number of steps if there are no inputs. The batch axes are then the carry's.
        initial_carry: The carry before the first step that is read. By default the layer's *start*:
            zeros, or what a `FunctionCell`'s `carry_fn` returns.
        seq_lengths: Each row's length. A value outside `[0, time]` is an error if it can be read,
            and acts as clipped if it is traced.
        mask: True at the steps to run. It may have holes.
        reset: True at the first step of each new episode or packed sequence. The carry is reset
            between that step and the one before it, whichever way the layer reads.
        reset_to: The carry after a reset, for one row or for each. By default the layer's start.
        reverse: Whether to read from the end. Outputs stay in input order.
        time_major: Whether time is the first axis of `inputs`, `mask`, `reset` and the outputs.
        drop_states: Whether a step that is not live zeroes the carry.
        return_carries: Whether to return the carry that each live step made, too.
        key: A random key, for a layer with dropout or zoneout.
        deterministic: Whether to turn that noise off.
        checkpoint_every: Saves memory in training: each cell keeps one carry per this many steps,
            and computes the steps between them again in the backward pass.
        implementation: "auto" takes the fastest that can run. "kernel" is the platform's kernel,
            or an error that says why it cannot run. "xla" is `lax.scan` with jaxrnn's backward
            pass, and "autodiff" is `lax.scan` alone.

    Returns:
        The final carry and the outputs. A `Cell`'s carry is at least float32, and its outputs have
        the dtype of `inputs`. With `return_carries`, the carries come third, laid out like the
        outputs, and with zeros where a step is not live.

    Examples:
        This cell keeps a running sum. The second row has two steps, then padding.

        >>> import jaxrnn
        >>> cell = jaxrnn.ElmanCell([[1.0]], [[1.0]], activation_fn=lambda a: a)
        >>> inputs = jnp.array([[1, 2, 3], [4, 5, jnp.nan]])[..., None]
        >>> carry, outputs = jaxrnn.scan(cell, inputs, seq_lengths=[3, 2])
        >>> carry[..., 0].tolist(), outputs[..., 0].tolist()
        ([6.0, 9.0], [[1.0, 3.0, 6.0], [4.0, 9.0, 0.0]])
    """
    layer = arguments.as_layer(layer)
    inputs, frames = arguments.as_inputs(
        "inputs", inputs, layer, arguments.sequence_axes(time_major)
    )
    settings = _settings(implementation, reverse, time_major, checkpoint_every)
    if frames is None:
        rows = batch_of(layer, initial_carry, seq_lengths)
        steps = arguments.as_length(length)
        frames = (steps, *rows) if time_major else (*rows, steps)
    batch = list(frames)
    steps, batch = batch.pop(settings.time_axis(len(frames) - 1)), tuple(batch)
    if length is not None and arguments.as_length(length) != steps:
        raise ValueError(
            f"`length` is {length}, but `inputs` has {steps} time steps. It is for a cell without "
            "inputs; pass each row's length as `seq_lengths`."
        )

    call = Call(
        settings,
        checks.boolean("drop_states", drop_states),
        checks.boolean("return_carries", return_carries),
    )
    carry, outputs, carries = _scan(
        layer,
        arguments.as_carry("initial_carry", initial_carry, layer, batch),
        arguments.as_carry("reset_to", reset_to, layer, batch, ()),
        inputs,
        arguments.as_lengths(seq_lengths, batch, steps),
        arguments.as_flags("mask", mask, frames),
        arguments.as_flags("reset", reset, frames),
        arguments.as_key(key, layer, deterministic),
        frames=frames,
        call=call,
    )
    carry, carries = (arguments.like_given(part, initial_carry) for part in (carry, carries))
    return (carry, outputs, carries) if call.return_carries else (carry, outputs)


def step(
    layer: Layer,
    carry: Carry | None,
    inputs: PyTree[ArrayLike] = None,
    *,
    mask: Bool[ArrayLike, "*batch"] | None = None,
    reset: Bool[ArrayLike, "*batch"] | None = None,
    reset_to: Carry | None = None,
    drop_states: bool = False,
    key: Array | None = None,
    deterministic: bool = False,
    implementation: Implementation = "auto",
) -> tuple[Carry, Any]:
    """Advances a layer by one frame. In a loop, it equals `scan`, which describes the options.

    Inside a `FunctionCell`'s step function it becomes a part of that, and so of its kernel.

    Args:
        layer: A cell, `Residual` or `Stack` in which nothing reads backward.
        carry: The carry from the last step, or `None` for the layer's start.
        inputs: One frame per row.
        mask: True for the rows to advance.
        reset: True for the rows whose carry is reset before this frame.

    Returns:
        The next carry and this frame's output.
    """
    layer = arguments.as_layer(layer)
    if reads_backward(layer):
        raise ValueError(
            "`step` cannot run a `layer` that reads backward (`Reversed` or `Bidirectional`): it "
            "needs frames that have not come yet. Use `scan` on the whole sequence."
        )
    inputs, batch = arguments.as_inputs("inputs", inputs, layer, _FRAME_AXES)
    batch = batch_of(layer, carry, reset if mask is None else mask) if batch is None else batch
    settings = _settings(implementation, reverse=False, time_major=True, checkpoint_every=None)
    settings = settings._replace(inline=inside_step_fn.value)
    next_carry, output = _step(
        layer,
        arguments.as_carry("carry", carry, layer, batch),
        arguments.as_carry("reset_to", reset_to, layer, batch, ()),
        inputs,
        arguments.as_flags("mask", mask, batch),
        arguments.as_flags("reset", reset, batch),
        arguments.as_key(key, layer, deterministic),
        frames=(1, *batch),
        call=Call(settings, checks.boolean("drop_states", drop_states)),
    )
    return arguments.like_given(next_carry, carry), output


def initialize_carry(layer: Layer, frame: PyTree[ArrayLike] = None) -> Carry:
    """Returns the layer's start, with the batch shape, dtype and sharding that suit `frame`.

    That is zeros, or what a `FunctionCell`'s `carry_fn` returns. Without a frame it is one row's.
    """
    layer = arguments.as_layer(layer)
    frame, batch = (
        (None, None) if frame is None else arguments.as_inputs("frame", frame, layer, _FRAME_AXES)
    )

    def start(layer: Layer) -> Carry:
        if isinstance(layer, Cell | FunctionCell):
            return start_of(layer, frame)
        parts = tuple(map(start, parts_of(layer)))
        return parts[0] if isinstance(layer, Reversed | Residual) else parts

    if batch is None:
        return start(layer)
    like = jax.tree.leaves(plain(frame))[0]
    return jax.tree.map(lambda row: sharding.for_each_row(row, like, len(batch)), start(layer))


def _settings(
    implementation: Implementation, reverse: bool, time_major: bool, checkpoint_every: int | None
) -> Settings:
    if checkpoint_every is not None:
        checkpoint_every = checks.positive_int("checkpoint_every", checkpoint_every)
    checks.one_of(Implementation, "implementation", implementation)
    reverse = checks.boolean("reverse", reverse)
    return Settings(implementation, reverse, bool(time_major), checkpoint_every)


def batch_of(layer: Layer, carry: Carry | None, per_row: Any) -> Shape:
    """Without inputs, the batch axes are the carry's, or else those of `per_row`."""
    shapes: dict[Shape, str] = {}

    def note(name: str, value: Any, row: Any) -> None:
        shape = checks.as_leaf(name, value).shape
        shapes.setdefault(shape[: max(0, len(shape) - getattr(row, "ndim", 1))], name)

    if carry is None:
        return () if per_row is None else checks.as_numbers("seq_lengths", per_row).shape
    checks.map_like("carry", carry, layer.carry_features, note, "")
    return arguments.agreed(shapes, "*batch") or ()


_jit = functools.partial(jax.jit, static_argnames=["frames", "call"])


@_jit
def _step(
    layer: Layer,
    carry: Carry | None,
    reset_to: Carry | None,
    frame: Any,
    mask: Array | None,
    reset: Array | None,
    key: Array | None,
    *,
    frames: Shape,
    call: Call,
) -> tuple[Carry, Any]:
    inputs, mask, reset = jax.tree.map(lambda array: array[None], (frame, mask, reset))
    ran = _scan(layer, carry, reset_to, inputs, None, mask, reset, key, frames=frames, call=call)
    return ran.carry, jax.tree.map(lambda outputs: outputs[0], ran.outputs)


@_jit
def _scan(
    layer: Layer,
    carry: Carry | None,
    reset_to: Carry | None,
    inputs: Any,
    lengths: Array | None,
    mask: Array | None,
    reset: Array | None,
    key: Array | None,
    *,
    frames: Shape,
    call: Call,
) -> Ran:
    time_axis = call.settings.time_axis(len(frames) - 1)
    live = mask
    if lengths is not None:
        times = jnp.expand_dims(jnp.arange(frames[time_axis]), range(lengths.ndim))
        inside = jnp.moveaxis(times.astype(lengths.dtype) < lengths[..., None], -1, time_axis)
        live = inside if mask is None else inside & mask
        reset = None if reset is None else inside & reset

    # The rows are sharded as the inputs are, or without any, as the carry is.
    sharded = [None] * (len(frames) - 1)
    if given := jax.tree.leaves(inputs):
        sharded = sharding.batch_spec(given[0], range(len(frames)))
        del sharded[time_axis]
    elif given := jax.tree.leaves(carry):
        sharded = sharding.batch_spec(given[0], range(len(sharded)))
    call = call._replace(masked=live is not None, holes=mask is not None, sharded=tuple(sharded))
    flags = Flags(jnp.ones(frames, bool) if live is None else live, reset)
    return run_layer("layer", layer, (carry, reset_to), inputs, flags, key, call)
