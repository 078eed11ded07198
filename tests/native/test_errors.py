"""Bad input gets an error that names the cause, and changes nothing."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn.native import Stream, export
from tests.cases import assert_refused, assert_same_bits
from tests.native.layers import dense

CELL = jaxrnn.ElmanCell(np.ones((3, 2)), np.eye(2), np.ones(2))


def function(step, params=None, frame=(0.0, 0.0)):
    return jaxrnn.FunctionCell(
        lambda p, c, x: (c, step(p, x)), lambda _: (), params, np.array(frame)
    )


def printing(_, x):
    jax.debug.print("{}", x)
    return x


LAYERS = {
    "reversed": (jaxrnn.Reversed(CELL), {}, ValueError, "reads backward"),
    "inside": (jaxrnn.Stack([jaxrnn.Bidirectional(CELL, CELL)]), {}, ValueError, "reads backward"),
    "no layer": ([CELL], {}, TypeError, "`layer` must be a jaxrnn cell"),
    "weights": (CELL, {"weights": "int4"}, ValueError, "`weights` must be one of.*'int4'"),
    "operation": (
        function(lambda _, x: jnp.sort(x)),
        {},
        NotImplementedError,
        r"uses `sort` at .*test_errors.py:\d+",
    ),
    "effect": (function(printing), {}, NotImplementedError, "side effect"),
    "shapes": (jax.eval_shape(lambda: CELL), {}, TypeError, "needs the values of the weights"),
    "nan": (
        jaxrnn.Stack([CELL, dense(np.array([[1, np.nan], [0, 1]], "f4"), np.ones(2, "f4"))]),
        {"weights": "int8"},
        ValueError,
        r"`layer.layers\[1\].params\[0\]` holds NaN or infinity",
    ),
    "computed": (
        function(lambda w, x: x @ (1 / w), np.eye(2)),
        {"weights": "int8"},
        ValueError,
        r"a matrix of shape \(2, 2\).* holds NaN or infinity",
    ),
}


@pytest.mark.parametrize(("layer", "options", "error", "words"), LAYERS.values(), ids=LAYERS)
def test_a_layer_is_refused(layer, options, error, words, tmp_path):
    assert_refused(lambda: Stream(layer, **options), error, words)
    assert_refused(lambda: export(layer, tmp_path / "out/net", **options), error, words)
    assert not list(tmp_path.iterdir())


def test_traced_weights_are_refused():
    for make in lambda w: function(jnp.multiply, w), lambda w: function(lambda _, x: x * w):
        with pytest.raises(TypeError, match=r"outside `jax\.jit`"):
            jax.jit(lambda w, make=make: Stream(make(w)))(np.ones(2))


@pytest.mark.parametrize("name", ["", "2nd", "my-net", "net.h", "naïve", "a b", "net\n", "*/", "."])
def test_a_name_that_is_no_c_identifier_is_refused(name, tmp_path):
    assert_refused(lambda: export(CELL, f"{tmp_path}/{name}"), ValueError, "C identifier")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["arm", "avx2-dos", "linux", "avx2-", 64])
def test_an_unknown_target_is_refused(target, tmp_path):
    assert_refused(lambda: export(CELL, tmp_path / "net", target=target), ValueError, "'neon-dot'")


def test_a_failed_export_leaves_the_earlier_one(tmp_path, monkeypatch):
    (tmp_path / "net.h").write_text("earlier")
    (tmp_path / "net.o").mkdir()
    assert_refused(lambda: export(CELL, tmp_path / "net"), IsADirectoryError, r"net\.o")
    (tmp_path / "net.o").rmdir()

    def write_bytes(path, data, write=Path.write_bytes):
        write(path, data[:10])
        if path.suffix == ".o":
            raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(OSError, match="No space"):
        export(CELL, tmp_path / "net")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"net.h": "earlier"}


def check_refusals(stream, mistakes):
    before = stream.carry
    for mistake, error, words in mistakes:
        assert_refused(mistake, error, words)
        assert_same_bits(stream.carry, before)


def test_a_refused_frame_leaves_the_carry():
    stream, ones = Stream(CELL), lambda *shape: np.ones(shape, np.float32)
    stream.step(ones(3))
    mistakes = [
        (lambda: stream.step(ones(1)), ValueError, r"`frame` must be \[3\], got shape \(1,\)"),
        (lambda: stream.step(1.0), ValueError, r"must be \[3\], got shape \(\)"),
        (lambda: stream.step(ones(1, 3)), ValueError, "no batch axis.*`scan`"),
        (lambda: stream.step(), ValueError, "`frame` must be .* numbers, got None"),
        (lambda: stream.step(np.ones(3, np.int16)), TypeError, "must be floating.*got int16"),
        (lambda: stream.step(ones(3) * 1j), TypeError, "must be floating.*got complex64"),
        (lambda: stream.step(np.ma.masked_equal(ones(3), 1)), TypeError, "masked array"),
        (lambda: stream.scan(ones(3)), ValueError, r"\[time, 3\].*single frame with `step`"),
        (lambda: stream.scan(ones(2, 5, 3)), ValueError, "no batch axis"),
        (lambda: stream.scan([[1.0, 2.0, 3.0], [1.0]]), ValueError, "rectangular"),
        (lambda: stream.scan(ones(4, 3), length=5), ValueError, "`length` is 5, but .* 4"),
        (lambda: stream.reset(ones(1, 2)), ValueError, "`carry` must be an array of shape"),
        (lambda: pickle.dumps(stream), TypeError, "Pickle its layer"),
    ]
    check_refusals(stream, mistakes)


def test_a_refused_pytree_leaves_the_carry():
    def step_fn(_, total, frame):
        return total + frame["x"] * frame["n"], total

    stream = Stream(jaxrnn.FunctionCell(step_fn, lambda _: 1.0, None, {"x": 0.0, "n": 0}))
    mistakes = [
        (lambda: stream.step({"x": 1.0}), ValueError, r"keys \['n', 'x'\]"),
        (lambda: stream.step({"x": 1.0, "n": 2**40}), ValueError, "does not fit the int32"),
        (lambda: stream.step({"x": 1.0, "n": 0.5}), TypeError, r"`frame\['n'\]` must be integer"),
        (lambda: stream.scan({"x": [1.0], "n": [1, 2]}), ValueError, r"agree on their axes \[time"),
    ]
    check_refusals(stream, mistakes)


def test_a_layer_without_inputs_needs_a_length():
    stream = Stream(jaxrnn.FunctionCell(lambda _, n, x: (n + 1, n), lambda _: 0, None, None))
    mistakes = [
        (lambda: stream.scan(), ValueError, "needs `length`"),
        (lambda: stream.scan(length=-1), ValueError, "`length`"),
        (lambda: stream.step(np.ones(3)), ValueError, "`frame` must be None"),
    ]
    check_refusals(stream, mistakes)
    assert (stream.step(), stream.scan(length=2).tolist()) == (0, [1, 2])
