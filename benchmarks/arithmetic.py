"""Large cells, which arithmetic bounds: beside the machine's peak, and in bfloat16."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import torch
from llvmlite import ir

import jaxrnn
from benchmarks.timing import Call, Run, best_times, jitted, print_heading, print_row, training
from benchmarks.work import Shape
from jaxrnn.engines.cpu import compiler, targets
from jaxrnn.engines.cpu.code import ENTRY, Function
from jaxrnn.engines.cpu.targets import PANEL
from jaxrnn.engines.cpu.values import POINTER, VOID

SHAPES = [Shape(64, 100, 256, 256), Shape(40, 120, 200, 400), Shape(128, 30, 500, 1000)]
CELLS = {"LSTM": (jaxrnn.LSTMCell, torch.nn.LSTM), "GRU": (jaxrnn.GRUCell, torch.nn.GRU)}
TURNS = 3_000_000


def peak_work() -> tuple[Call, int]:
    """Multiply-adds on registers alone, on every core. Returns the call and its operations."""
    target, cores = targets.host(), os.cpu_count() or 1
    lanes = PANEL * len(target.tile_panels) * target.tile_panels[-1]  # The tallest tile's.
    code = Function(ir.Module("peak"), ENTRY, VOID, [POINTER])
    (memory,) = code.parameters
    places, factor = [memory + lane for lane in range(0, lanes, PANEL)], memory.broadcast(PANEL)
    sums = [code.variable(place.load_vector(PANEL)) for place in places]
    with code.range(0, TURNS):
        for total in sums:
            total.value += factor * total.value
    for place, total in zip(places, sums, strict=True):
        place.store(total.value)
    code.finish()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.load(code.module, target)[1])
    pool, zeros = ThreadPoolExecutor(cores), [(ctypes.c_float * lanes)() for _ in range(cores)]
    return lambda: list(pool.map(loop, zeros)), 2 * lanes * TURNS * cores


def our_calls(name: str, shape: Shape, dtype: jnp.dtype) -> list[Call]:
    """Forward, and training."""
    cell = CELLS[name][0].init(jax.random.key(0), shape.features, shape.hidden)
    operands = cell, jax.random.normal(jax.random.key(1), shape[:3], dtype)

    def outputs(cell: jaxrnn.Cell, inputs: jax.Array) -> jax.Array:
        return jaxrnn.scan(cell, inputs)[1]

    return [jitted(outputs, *operands), training(outputs, operands)]


def pytorch_calls(name: str, shape: Shape) -> list[Call]:
    layer = CELLS[name][1](shape.features, shape.hidden, dtype=torch.bfloat16)
    inputs, cotangent = (
        torch.randn(shape.time, shape.batch, width, dtype=torch.bfloat16) for width in shape[2:]
    )
    primals = [inputs.requires_grad_(), *layer.parameters()]
    return [
        torch.inference_mode()(lambda: layer(inputs)),
        lambda: torch.autograd.grad(layer(inputs)[0], primals, cotangent),
    ]


def print_peak(run: Run) -> None:
    peak, operations = peak_work()
    figures = ["peak GFLOP/s", "forward", "training"]
    print_heading("share of the float32 peak", ["cell", "batch, time, features, hidden"], figures)
    for name in CELLS:
        for shape in run.some(SHAPES):
            calls = [peak, *our_calls(name, shape, jnp.float32)]
            best, *times = best_times(enumerate(calls), run.rounds, libraries=True).values()
            columns = CELLS[name][0].num_gates * shape.hidden
            work = 2 * shape.batch * shape.time * (shape.features + shape.hidden) * columns
            shares = (n * work / t * best / operations for n, t in zip((1, 3), times, strict=True))
            print_row(name, shape, round(operations / best / 1e6), *(f"{s:.0%}" for s in shares))


def print_bfloat16(run: Run) -> None:
    title = "speed-up of bfloat16 inputs, forward / training"
    figures = ["over our float32", "over PyTorch's bfloat16"]
    print_heading(title, ["cell", "batch, time, features, hidden"], figures)
    for name in CELLS:
        for shape in run.some(SHAPES):
            calls = our_calls(name, shape, jnp.bfloat16) + our_calls(name, shape, jnp.float32)
            t = best_times(
                enumerate(calls + pytorch_calls(name, shape)), run.rounds, libraries=True
            )
            print_row(name, shape, *(f"{t[n] / t[0]:.2f} / {t[n + 1] / t[1]:.2f}" for n in (2, 4)))
