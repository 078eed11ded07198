"""The equations and the sequence contract in float64 PyTorch, on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, sigmoid, tanh


def _step(cell: str, weights: list[Tensor], carry: list[Tensor], x: Tensor) -> list[Tensor]:
    w_x, w_h, b_x, b_h = weights
    from_x, from_h = x @ w_x + b_x, carry[-1] @ w_h + b_h
    if cell == "lstm":
        i, f, g, o = (from_x + from_h).chunk(4, 1)
        c = sigmoid(f) * carry[0] + sigmoid(i) * tanh(g)
        return [c, sigmoid(o) * tanh(c)]
    (x_r, x_z, x_n), (h_r, h_z, h_n), (h,) = from_x.chunk(3, 1), from_h.chunk(3, 1), carry
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    reset_h = r * h_n if cell == "gru" else ((r * h) @ w_h + b_h).chunk(3, 1)[2]
    return [z * h + (1 - z) * tanh(x_n + reset_h)]


def both_passes(
    cell: str,
    primals: list[np.ndarray],
    cotangents: list[np.ndarray],
    live: np.ndarray,
    reset: np.ndarray,
    *,
    reverse: bool,
) -> list[np.ndarray]:
    """The final carry and the outputs, then the gradient of each primal.

    `primals` are `w_x`, `w_h`, `b_x`, `b_h`, the parts of the carry and the inputs.
    """

    def tensor(array: Any) -> Tensor:  # NaN stands only at steps that are not live.
        return torch.from_numpy(np.nan_to_num(array.astype(np.float64)))

    leaves = [tensor(primal).requires_grad_() for primal in primals]
    weights, carry, frames = leaves[:4], leaves[4:-1], leaves[-1].unbind(1)
    runs, keeps = tensor(live.T[..., None]), tensor(~reset.T[..., None])
    outputs = list(frames)
    for t in range(len(frames))[:: -1 if reverse else 1]:
        if not reverse:
            carry = [keeps[t] * part for part in carry]
        stepped = _step(cell, weights, carry, frames[t])
        outputs[t] = runs[t] * stepped[-1]
        carry = [old.lerp(new, runs[t]) for old, new in zip(carry, stepped, strict=True)]
        if reverse:
            carry = [keeps[t] * part for part in carry]
    results = [*carry, torch.stack(outputs, 1)]
    gradients = torch.autograd.grad(results, leaves, list(map(tensor, cotangents)))
    return [array.detach().numpy() for array in [*results, *gradients]]
