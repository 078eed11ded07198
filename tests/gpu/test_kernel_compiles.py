"""The GPU kernel behind `scan`: when it is chosen, why it is refused, and its code for an H100."""

import itertools
import math
import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType

import jaxrnn
from jaxrnn import ElmanCell, GRUCell, LSTMCell
from tests.gpu import h100
from tests.programs import python

KERNEL = "mosaic_gpu"


class Wide(jaxrnn.Cell):
    num_gates = 8

    def forward(self, weights, carry, from_x):
        h = jnp.tanh(sum(from_x + weights.dot(self.recurrent_product, carry)))
        return h, h


def problem(kind=GRUCell, hidden=20, dtype=jnp.bfloat16, **options):
    """The types of a cell, of its inputs and of their mask."""
    cell = jax.eval_shape(lambda: kind.init(jax.random.key(0), 24, hidden, **options))
    return cell, jax.ShapeDtypeStruct((12, 9, 24), dtype), jax.ShapeDtypeStruct((12, 9), bool)


def training(implementation="kernel"):
    def loss(cell, inputs, mask):
        options = {"key": jax.random.key(0), "implementation": implementation}
        return jnp.sin(jaxrnn.scan(cell, inputs, mask=mask, reset=~mask, **options)[1]).sum()

    return jax.grad(loss, (0, 1))


def lowered(function, *args):
    return h100.lowered(function, *args).as_text()


def refused(words):
    return pytest.raises(NotImplementedError, match=f'`implementation="kernel"`.*{words}')


def test_the_default_on_a_gpu_is_the_scan():
    assert "custom_call" not in lowered(training("auto"), *problem())


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("up to 256 hidden units, not 257", {"hidden": 257}),
        ("256 hidden units in float32 do not fit", {"kind": Wide, "hidden": 256, "dtype": "f"}),
        ("one has 7 values", {"kind": LSTMCell, "proj_features": 7}),
        ("uses `log1p`", {"activation_fn": jnp.log1p}),
        ("uses `reduce_sum`", {"activation_fn": lambda a: a / a.sum()}),
    ],
)
def test_a_cell_that_the_kernel_cannot_run_is_refused(words, options):
    with refused(words):
        lowered(training(), *problem(**options))


def test_a_call_that_the_kernel_cannot_run_is_refused(monkeypatch):
    with refused("precision highest for float32"), jax.default_matmul_precision("highest"):
        lowered(training(), *problem(dtype=jnp.float32))
    with refused("not float64"), jax.enable_x64():
        lowered(training(), *problem(dtype=jnp.float64))
    with refused("exported program"):
        jax.export.export(jax.jit(training()), platforms=["cuda"])(*problem())
    with refused(r"under 2\*\*31 values"):
        cell, *sequences = problem()
        long = [jax.ShapeDtypeStruct((12, 2**20, *a.shape[2:]), a.dtype) for a in sequences]
        lowered(training(), cell, *long)
    ampere = types.SimpleNamespace(compute_capability="8.0", device_kind="NVIDIA A100")
    monkeypatch.setattr(jax, "devices", lambda: [ampere])
    with refused("for Hopper .* not NVIDIA A100"):
        lowered(training(), *problem())


@pytest.mark.sample(1)
@pytest.mark.parametrize("mapped", ["rows", "cells"])
def test_both_passes_are_kernels_under_vmap(mapped):
    axes = (None, 0, 0) if mapped == "rows" else (0, None, None)
    args = [
        arg
        if axis is None
        else jax.eval_shape(jax.vmap(lambda _, a: a, (0, None)), jnp.ones(2), arg)
        for arg, axis in zip(problem(ElmanCell), axes, strict=True)
    ]
    with jax.enable_x64(mapped == "rows"):  # Which must not widen the kernel's indices.
        assert lowered(jax.vmap(training(), axes), *args).count(f"@{KERNEL}") == 2


def test_a_loss_on_the_carry_alone_is_trained_in_pieces_by_kernels():
    def loss(cell, inputs, mask):
        options = {"checkpoint_every": 3, "implementation": "kernel"}
        return jaxrnn.scan(cell, inputs, mask=mask, **options)[0].sum()

    assert lowered(jax.grad(loss), *problem(ElmanCell)).count(f"@{KERNEL}") == 3


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", [LSTMCell, GRUCell])
def test_every_hidden_size_is_launched_within_the_limits_of_hopper(kind, monkeypatch):
    launches = []

    def record(_, *, out_type, **launch):
        launches.append(launch)
        return lambda *_: [jnp.zeros(array.shape) for array in out_type]

    monkeypatch.setattr(plgpu, "kernel", record)
    # Only the padded size reaches a launch, and float16 takes the room of bfloat16.
    for hidden, dtype in itertools.product([64, 65, 192, 256], [jnp.bfloat16, jnp.float32]):
        lowered(training(), *problem(kind, hidden, dtype))
    assert len(launches) == 16
    for launch in launches:
        size = sum(  # Each allocation may be rounded up to the 1 KiB that swizzling needs.
            1024 + (0 if isinstance(a, plgpu.Barrier) else math.prod(a.shape) * a.dtype.itemsize)
            for a in jax.tree.leaves(launch["scratch_types"])
        )
        assert size <= 227 << 10
        assert math.prod(launch["cluster"]) <= 8
        assert launch["num_threads"] * 128 * 256 <= 64 << 10  # All the registers of a thread.


@pytest.mark.slow
def test_the_kernel_needs_no_llvmlite():
    program = """if True:
        import sys
        sys.modules["llvmlite"] = None
        from tests.gpu.test_kernel_compiles import *
        assert KERNEL in lowered(training(), *problem(ElmanCell))
    """
    python("-c", program, JAX_PLATFORMS="cpu")


def every_operation(a):
    smooth = jnp.sin(a) * jnp.cos(a) + jnp.tanh(-a) + jnp.log(1 + jnp.exp(a)) / jnp.sqrt(a**-2)
    bounded = jax.lax.clamp(-1.0, a, 1.0) + jnp.sign(a) * jax.lax.rsqrt(abs(a)) + jnp.square(a)
    truths = (~(a > 0) | (a <= 1)) & ((a < 2) ^ (a != 3))
    return jnp.where(truths, smooth, bounded) + jnp.maximum(a, 0) + jnp.minimum(a, 1) * (a >= 4)


@h100.needs_compiler
@pytest.mark.parametrize(
    "options",
    [
        {"kind": LSTMCell, "hidden": 128, "peephole": True, "zoneout": 0.1, "cell_clip": 3},
        {"kind": LSTMCell, "hidden": 256, "dtype": jnp.float16},
        {"kind": LSTMCell, "hidden": 256, "dtype": jnp.float32, "peephole": True, "zoneout": 0.1},
        {"hidden": 100, "dtype": jnp.float32, "recurrent_dropout": 0.1},
        {"hidden": 250, "dtype": jnp.float32},
        {"hidden": 150, "reset_after": False, "use_bias": False},
        {"kind": ElmanCell, "activation_fn": every_operation},
    ],
    ids=lambda options: "-".join(getattr(v, "__name__", str(v)) for v in options.values()),
)
def test_both_passes_compile_for_an_h100_without_spills(options, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    text = h100.compiled_text(training(), *problem(**options))
    report = "".join(capfd.readouterr())
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0", "0"]
    assert "Performance Loss" not in report  # As when products cannot overlap other work.
    assert " while(" not in text

    threads = [int(count) for count in re.findall(r"\.maxntid (\d+), 1, 1", report)]
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", report)]
    assert max(threads) * max(registers) <= 64 << 10
    # After threads store an operand: a fence, an arrival and a wait. In a cluster, a second fence.
    steps = {"st.async": "R", "st.shared": "S", "stmatrix": "S", "fence.proxy.async": "F"}
    steps |= {"mbarrier.arrive.release.cta": "A", "mbarrier.try_wait": "W", "wgmma.commit": "M"}
    order = "".join(map(steps.get, re.findall("|".join(map(re.escape, steps)), report)))
    assert len(re.findall("(?:R+S+FAWF|(?<![RS])S+FAW)M", order)) == order.count("M") >= 2


@h100.needs_compiler
@pytest.mark.parametrize("way", ["explicit", "shard_map", "auto"])
def test_two_gpus_gather_nothing(way):
    mesh = h100.mesh(2, AxisType.Auto if way == "auto" else AxisType.Explicit)
    cell, *sequences = problem()
    train = training("auto" if way == "auto" else "kernel")
    if way == "shard_map":
        specs = jax.P(), jax.P("data"), jax.P("data")
        train = jax.shard_map(train, mesh=mesh, in_specs=specs, out_specs=specs[:2])
    args = h100.placed(cell, mesh), *h100.placed(sequences, mesh, "data")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = h100.lowered(train, *args).compile().as_text()
    assert text.count(f'custom_call_target="{KERNEL}') == (0 if way == "auto" else 2)
    assert "all-reduce" in text
    assert "all-gather" not in text
