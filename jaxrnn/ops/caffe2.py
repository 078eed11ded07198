"""Caffe2's `GRUUnit`."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float, Integer

from jaxrnn import checks
from jaxrnn.cells import GRUCell
from jaxrnn.ops.common import math_of, operator

_GRU = math_of(GRUCell)


def gru_unit(
    hidden_prev: Float[ArrayLike, "batch hidden"],
    gates: Float[ArrayLike, "batch 3*hidden"],
    seq_lengths: Integer[ArrayLike, " batch"] | None = None,
    timestep: Integer[ArrayLike, ""] = 0,
    *,
    drop_states: bool = False,
) -> Float[Array, "batch hidden"]:
    """Caffe2's `GRUUnit`: the pointwise end of a GRU step.

        a_r, a_u, a_o = gates
        hidden = σ(a_u) ⊙ hidden_prev + (1 − σ(a_u)) ⊙ tanh(a_o)

    The caller has already applied the reset gate, so `a_r` is never read and its gradient is zero.

    Args:
        hidden_prev: The old state. It may have Caffe2's leading axis of size 1.
        gates: Pre-activations in the order reset, update, output. They may have that axis too.
        seq_lengths: Any integers. A row is live if `timestep < length`; by default all are.
        timestep: This step's number, from 0. It may be traced.
        drop_states: Whether a row that is not live gives zeros, and not its old state.

    Returns:
        The new state, shaped like `hidden_prev`.

    Examples:
        Zero gates halve the state. The second row has ended.

        >>> gru_unit([[2.0], [2.0]], jnp.zeros((2, 3)), seq_lengths=[4, 3], timestep=3).tolist()
        [[1.0], [2.0]]
    """
    hidden_prev = checks.as_floats("hidden_prev", hidden_prev)
    gates = checks.as_floats("gates", gates)
    *batch, hidden = _shape_of_rows("hidden_prev", hidden_prev)
    if _shape_of_rows("gates", gates) != (expected := (*batch, 3 * hidden)):
        raise ValueError(
            f"`gates` must have shape (batch, 3*hidden) = {expected}, got {gates.shape}. Join the "
            "reset, update and output blocks along the last axis."
        )
    timestep = checks.as_integers("timestep", timestep)
    if timestep.size != 1:
        raise ValueError(f"`timestep` must be one integer, got shape {timestep.shape}.")
    if seq_lengths is not None:
        lengths = checks.as_integers("seq_lengths", seq_lengths)
        checks.check_shape("seq_lengths", lengths, "(batch,)", tuple(batch), "Give one per row.")
        seq_lengths = checks.as_int32(lengths)
    if gates.ndim != hidden_prev.ndim:
        gates = gates.reshape(*hidden_prev.shape[:-1], 3 * hidden)
    drop_states = checks.boolean("drop_states", drop_states)
    return _unit(drop_states, hidden_prev, gates, seq_lengths, checks.as_int32(timestep))


def _shape_of_rows(name: str, array: Array) -> tuple[int, ...]:
    shape = array.shape[1:] if array.ndim == 3 and len(array) == 1 else array.shape
    if len(shape) not in (1, 2):
        raise ValueError(
            f"`{name}` must be [batch, width] or [1, batch, width], got shape {array.shape}. Pass "
            "one step at a time, and use `jax.vmap` for more batch axes."
        )
    return shape


def _gru_unit(
    drop_states: bool, h: Array, gates: Array, lengths: Array | None, timestep: Array
) -> tuple[Array, Any]:
    live = True if lengths is None else timestep.reshape(()) < lengths.reshape(*h.shape[:-1], 1)
    _, a_u, a_o = jnp.split(gates, 3, axis=-1)
    h_next, u, o = _GRU.blend(h, a_u, a_o)
    return jnp.where(live, h_next, 0 if drop_states else h), (live, h, u, o)


def _gru_unit_backward(drop_states: bool, residuals: Any, d_h_next: Array) -> tuple[Any, ...]:
    live, h, u, o = residuals
    d_h, d_a_u, d_a_o = _GRU.blend_backward(h, u, o, d_h_next)
    d_gates = jnp.concatenate([jnp.zeros_like(d_a_u), d_a_u, d_a_o], axis=-1)
    return (
        jnp.where(live, d_h, 0 if drop_states else d_h_next),
        jnp.where(live, d_gates, 0),
        None,
        None,
    )


_unit = operator(_gru_unit, _gru_unit_backward, options=1)
