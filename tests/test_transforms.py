"""The default engine under JAX's transforms, against plain autodiff."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import Case, assert_close, uses_kernel

CASE = Case(("bidirectional", "lstm", "gru_before"), batch=(4,), hidden=3, flags=("seq_lengths",))
LENGTHS = CASE.options["seq_lengths"]
ARGS = CASE.layer, CASE.inputs, LENGTHS
ENSEMBLE = jax.tree.map(lambda w: jnp.stack([w, -w, 0.5 * w]), CASE.layer)


def loss_with(implementation, layer, inputs, lengths):
    carry, outputs = jaxrnn.scan(layer, inputs, seq_lengths=lengths, implementation=implementation)
    return jnp.sin(outputs).sum() + sum(jnp.cos(part + 1).sum() for part in jax.tree.leaves(carry))


def gradients(function):
    return jax.value_and_grad(function, (0, 1))


def summed(function):
    return lambda *args: (function(*args) ** 2).sum()


def penalty(loss):
    return summed(jax.grad(loss, 1))


def forward_mode(loss):
    def tangent(layer, inputs, lengths):
        moved = jax.tree.map(jnp.cos, ARGS[:2])
        return jax.jvp(lambda *args: loss(*args, lengths), (layer, inputs), moved)[1]

    return tangent


def in_cond(loss):
    return lambda *args: jax.lax.cond(args[2][0] > 0, loss, lambda *_: 0.0, *args)


BY_ROW, BY_MEMBER = (None, 0, 0), (0, None, None)
TRANSFORMS = {
    "jvp": lambda f: forward_mode(f)(*ARGS),
    "grad of jvp": lambda f: gradients(forward_mode(f))(*ARGS),
    "jacfwd": lambda f: jax.jacfwd(f)(*ARGS),
    "hessian": lambda f: jax.hessian(f, 1)(*ARGS),
    "gradient penalty": lambda f: gradients(penalty(f))(*ARGS),
    "grad of vmap": lambda f: gradients(summed(jax.vmap(f, BY_ROW)))(*ARGS),
    "per-example gradients": lambda f: jax.vmap(gradients(f), BY_ROW)(*ARGS),
    "vmap over lengths alone": lambda f: jax.vmap(f, (None, None, 0))(
        *ARGS[:2], jnp.stack([LENGTHS, LENGTHS // 2])
    ),
    "ensemble": lambda f: gradients(summed(jax.vmap(f, BY_MEMBER)))(ENSEMBLE, *ARGS[1:]),
    "vmap of an ensemble": lambda f: gradients(summed(jax.vmap(jax.vmap(f, BY_MEMBER), BY_ROW)))(
        ENSEMBLE, *ARGS[1:]
    ),
    "checkpoint": lambda f: gradients(jax.checkpoint(f))(*ARGS),
    "cond": lambda f: gradients(in_cond(f))(*ARGS),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_matches_autodiff(name):
    got, expected = (
        jax.jit(lambda i=i: TRANSFORMS[name](functools.partial(loss_with, i)))()
        for i in ("kernel", "autodiff")
    )
    assert_close(got, expected)


def test_vmap_over_rows_is_one_call_of_each_kernel():
    loss = functools.partial(loss_with, "auto")
    text = jax.jit(gradients(summed(jax.vmap(loss, BY_ROW)))).lower(*ARGS).as_text()
    assert text.count("@jaxrnn_backward_") == 2  # One for each direction.
    assert "stablehlo.while" not in text


def test_with_jit_disabled():
    case = Case("gru", batch=(2,), time=3)
    with jax.disable_jit():
        case.check("auto")


def test_no_tracer_leaks():
    with jax.checking_leaks():
        Case("gru_before", hidden=2).check("xla")


def test_debug_nans_finds_a_nan_and_invents_none():
    case = Case("gru")
    clean, d_outputs = (np.where(case.live[..., None], a, 0) for a in (case.inputs, case.d_outputs))
    with jax.debug_nans():
        _, pull_back = jax.vjp(lambda layer: case.scan(layer, inputs=clean), case.layer)
        assert_close(pull_back((case.d_carry, d_outputs)), case.expected()[2])
        with pytest.raises(FloatingPointError):
            case.scan(inputs=np.full_like(clean, np.nan))


def test_an_export_for_every_platform_holds_the_scan():
    loss = functools.partial(loss_with, "auto")
    train = jax.jit(lambda *args: jax.tree.leaves(gradients(loss)(CASE.layer, *args)))
    rows, time = jax.export.symbolic_shape("rows, time")
    types = (
        jax.ShapeDtypeStruct((rows, time, 3), np.float32),
        jax.ShapeDtypeStruct((rows,), np.int32),
    )
    exported = jax.export.export(train, platforms=("cpu", "cuda", "tpu"))(*types)
    assert "jaxrnn_forward_" not in exported.mlir_module()
    assert uses_kernel(train, *ARGS[1:])
    assert_close(exported.call(CASE.inputs, np.int32(LENGTHS)), train(*ARGS[1:]))
