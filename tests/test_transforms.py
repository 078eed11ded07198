"""The default engine under JAX's transforms, against plain autodiff."""

import functools
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from tests.cases import Case, assert_close, uses_kernel
from tests.matrices import matrix
from tests.programs import python
from tests.test_options import OPTIONS, combination

FORM = ("stack", ("bidirectional", "lstm", "gru_before"), ("bidirectional", "gru", "elman"))
CASE = Case(FORM, batch=(4,), hidden=3, flags=("seq_lengths",))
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


def in_scan(loss):
    def looped(layer, inputs, lengths):
        def body(total, scale):
            return total + loss(jax.tree.map(lambda w: scale * w, layer), inputs, lengths), None

        return jax.lax.scan(body, 0.0, jnp.array([1.0, -0.5]))[0]

    return looped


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
    "lax.scan": lambda f: gradients(in_scan(f))(*ARGS),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", matrix(TRANSFORMS, quick=["grad of vmap", "ensemble"]))
def test_a_transform_matches_autodiff(name):
    got, expected = (
        jax.jit(lambda i=i: TRANSFORMS[name](functools.partial(loss_with, i)))()
        for i in ("kernel", "autodiff")
    )
    assert_close(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(BY_MEMBER, BY_ROW), (BY_ROW, BY_MEMBER)])
def test_per_example_gradients_of_an_ensemble_of_large_cells(axes):
    cell = Case("lstm", hidden=100, features=CASE.inputs.shape[-1]).layer
    ensemble = jax.tree.map(lambda w: jnp.stack([w, -w]), cell)

    def run(implementation):
        train = gradients(functools.partial(loss_with, implementation))
        return jax.jit(functools.reduce(jax.vmap, axes, train))(ensemble, *ARGS[1:])

    assert_close(run("kernel"), run("autodiff"))


def test_vmap_over_rows_is_one_call_of_each_kernel():
    loss = functools.partial(loss_with, "auto")
    text = jax.jit(gradients(summed(jax.vmap(loss, BY_ROW)))).lower(*ARGS).as_text()
    assert text.count("@jaxrnn_backward_") == 4  # One for each cell.
    assert "stablehlo.while" not in text


@pytest.mark.sample(1)
@pytest.mark.parametrize(("time", "copies"), [(5, False), (500, True)])
def test_short_examples_of_a_large_cell_need_no_copy_of_its_weights(time, copies):
    cell = jaxrnn.GRUCell.init(jax.random.key(0), 7, 120)
    per_example = jax.vmap(jax.grad(functools.partial(loss_with, "auto")), BY_ROW)
    text = jax.jit(per_example).lower(cell, np.ones((3, time, 7)), np.ones(3, int)).as_text()
    (call,) = (line for line in text.splitlines() if "@jaxrnn_backward_" in line)
    assert (f"tensor<3x{cell.w_h.size}xf32>" in call) == copies


@pytest.fixture(scope="module")
def expected():
    return jax.jit(gradients(functools.partial(loss_with, "autodiff")))(*ARGS)


train = gradients(functools.partial(loss_with, "auto"))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jax.checkpoint, in_cond], ids=["checkpoint", "cond"])
def test_a_wrapper_changes_no_gradient(wrap, expected):
    assert_close(jax.jit(gradients(wrap(functools.partial(loss_with, "kernel"))))(*ARGS), expected)


@pytest.mark.slow
def test_with_jit_disabled(expected):
    with jax.disable_jit():
        assert_close(train(*ARGS), expected)


@pytest.mark.slow
def test_x64(expected):
    with jax.enable_x64():
        assert_close(jax.jit(train)(*ARGS), expected)
        wide = *jax.tree.map(np.float64, ARGS[:2]), LENGTHS
        exact = jax.jit(gradients(functools.partial(loss_with, "autodiff")))(*wide)
        assert_close(jax.jit(train)(*wide), exact, 1e-12)


@pytest.mark.slow
def test_noise_and_every_option_under_higher_derivatives_and_vmap():
    case, options, _ = combination("lstm", OPTIONS)
    clean = np.where(case.live[..., None], case.inputs, 0)

    def per_example(implementation):
        def loss(layer, inputs, lengths):
            given = {"seq_lengths": lengths, "implementation": implementation, **options}
            return jnp.sin(jaxrnn.scan(layer, inputs, **given)[1]).sum()

        mapped = jax.jit(jax.vmap(gradients(penalty(loss)), BY_ROW))
        return mapped(case.layer, clean, case.options["seq_lengths"])

    assert_close(per_example("kernel"), per_example("autodiff"))


def test_no_tracer_leaks(request):
    gc.freeze()  # The check searches the heap many times. It need not see earlier tests' objects.
    request.addfinalizer(gc.unfreeze)
    with jax.checking_leaks():
        Case("gru_before", hidden=2).check("xla")


def test_debug_nans_finds_a_nan_and_invents_none():
    case = CASE
    clean, d_outputs = (np.where(case.live[..., None], a, 0) for a in (case.inputs, case.d_outputs))
    with jax.debug_nans():
        _, pull_back = jax.vjp(lambda layer: case.scan(layer, inputs=clean), case.layer)
        assert_close(pull_back((case.d_carry, d_outputs)), case.expected()[2])
        with pytest.raises(FloatingPointError):
            case.scan(inputs=np.full_like(clean, np.nan))


@pytest.mark.slow
def test_an_export_for_every_platform_holds_the_scan():
    step = jax.jit(functools.partial(train, CASE.layer))
    rows, time = jax.export.symbolic_shape("rows, time")
    types = (
        jax.ShapeDtypeStruct((rows, time, 3), np.float32),
        jax.ShapeDtypeStruct((rows,), np.int32),
    )
    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(*types)
    assert "jaxrnn_forward_" not in exported.mlir_module()
    assert uses_kernel(step, *ARGS[1:])
    assert_close(exported.call(CASE.inputs, np.int32(LENGTHS)), step(*ARGS[1:]))


RELOAD = """
import pathlib, pickle, sys, jax, jaxrnn
folder = pathlib.Path(sys.argv[1])
exported = jax.export.deserialize(bytearray((folder / "exported").read_bytes()))
results = exported.call(*pickle.loads((folder / "args").read_bytes()))
(folder / "results").write_bytes(pickle.dumps(results))
"""


@pytest.mark.slow
def test_an_export_is_reloaded_in_a_fresh_process(expected, tmp_path):
    def both(*args):
        return train(*args), jaxrnn.scan(*args[:2], seq_lengths=args[2])

    args = *ARGS[:2], np.int32(LENGTHS)
    (tmp_path / "exported").write_bytes(jax.export.export(jax.jit(both))(*args).serialize())
    (tmp_path / "args").write_bytes(pickle.dumps(args))
    python("-c", RELOAD, tmp_path)
    trained, scanned = pickle.loads((tmp_path / "results").read_bytes())
    assert_close(trained, expected)
    assert jax.tree.structure(trained) == jax.tree.structure(expected)
    assert isinstance(scanned[0][0][0], jaxrnn.LSTMCarry)


def test_options_survive_serialisation_or_are_refused():
    def round_trip(**options):
        cell = jaxrnn.LSTMCell.init(jax.random.key(0), 2, 2, **options)
        exported = jax.export.export(jax.jit(lambda cell: cell))(cell)
        assert jax.export.deserialize(exported.serialize()).out_tree == jax.tree.structure(cell)

    round_trip(zoneout=(0.1, 0.2), cell_clip=3, activation_fn=jax.nn.gelu, gate_fn=jnp.sin)
    with pytest.raises(ValueError, match=r"only those in `jax\.nn` and `jax\.numpy` have"):
        round_trip(activation_fn=lambda a: a)


CACHED = """
import pathlib, pickle, sys, jax
from tests.test_transforms import ARGS, train
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_log_compiles", True)
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(jax.jit(train)(*ARGS)))
"""


@pytest.mark.slow
def test_a_training_step_comes_from_the_persistent_cache(expected, tmp_path):
    results, cache = tmp_path / "results", str(tmp_path / "cache")
    logs = [python("-c", CACHED, results, JAX_COMPILATION_CACHE_DIR=cache).stderr for _ in range(2)]
    assert ["cache hit for 'jit_" in log for log in logs] == [False, True]
    assert_close(pickle.loads(results.read_bytes()), expected)
