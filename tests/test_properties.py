"""The kernel, the scan and autodiff agree on random programs, each with several sets of data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, example, given, note, seed, settings
from hypothesis import strategies as st

from jaxrnn import scan
from jaxrnn.engines.cpu import blocks, layout, loop, splitting, targets
from tests.cases import CELLS, IMPLEMENTATIONS, Case, assert_close

DATA_SETS = 10


def around(*boundaries):
    return st.sampled_from(sorted({n + d for n in boundaries for d in (-1, 0, 1)} - {0}))


WIDTHS = around(1, 4, 8, targets.PANEL, blocks.LANES, 48, 64, 128) | st.integers(1, 140)
ROWS = around(1, 4, 6, 12, layout.GROUP_ROWS) | st.integers(1, 20)
STEPS = st.integers(1, 12) | around(loop.CHUNK_TOKENS, 2 * loop.CHUNK_TOKENS)
RATES = st.sampled_from([0, 0.3])
# These are smooth: at a kink, the last bit of rounding may change a gradient.
ACTIVATIONS = st.sampled_from([jnp.tanh, jax.nn.soft_sign, jax.nn.sigmoid, jnp.sin])


@st.composite
def cases(draw):
    """A `Case` that lacks its seed."""
    form, hidden, rows = draw(st.sampled_from(list(CELLS))), draw(WIDTHS), draw(ROWS)
    options = {"activation_fn": ACTIVATIONS, "zoneout": RATES, "recurrent_dropout": RATES}
    if form == "lstm":
        shapes = {"peephole": st.just((3, hidden)), "w_proj": st.tuples(st.just(hidden), WIDTHS)}
        options["extra_shapes"] = st.fixed_dictionaries({}, optional=shapes)
        options["forget_bias"] = st.sampled_from([0, -1])
    return functools.partial(
        Case,
        form,
        batch=draw(st.sampled_from([(rows,), (rows,), (2, -(-rows // 2)), ()])),
        time=draw(STEPS),
        features=draw(WIDTHS),
        hidden=hidden,
        flags=sorted(draw(st.sets(st.sampled_from(["seq_lengths", "mask", "reset"])))),
        biases=draw(st.sampled_from([("b_x", "b_h"), ("b_x",), ("b_h",), ()])),
        cell_options=draw(st.fixed_dictionaries(options)),
    )


def one_unit(form, activation_fn, dtype):
    """A long row of a single unit, where rounding adds up the most."""
    options = {"activation_fn": activation_fn}
    make_case = functools.partial(Case, form, (2, 1), 97, 1, 1, flags=(), cell_options=options)
    return example(make_case=make_case, dtype=dtype, options={"time_major": False}, cores=1)


@pytest.mark.slow
@seed(0)
# Each example compiles, so shrinking would take hours.
@settings(
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    make_case=cases(),
    dtype=st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16]),
    options=st.fixed_dictionaries(
        dict.fromkeys(["reverse", "time_major", "drop_states", "deterministic"], st.booleans())
        | {"checkpoint_every": st.sampled_from([None, None, None, 5])}
    ),
    cores=st.sampled_from([1, 2, 7]),
)
@one_unit("elman", jnp.sin, jnp.bfloat16)
@one_unit("gru_before", jnp.tanh, jnp.float32)
def test_the_engines_agree(monkeypatch, make_case, dtype, options, cores):
    jax.clear_caches()
    monkeypatch.setattr(splitting, "count_cores", lambda: cores)
    for overhead in "WAKING", "TOTAL", "BATON":  # So that even a small call is split.
        monkeypatch.setattr(splitting, overhead, 0)

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(implementation, primals, cotangents, flags):
        def run(layer, carry, inputs):
            given = flags | options | {"initial_carry": carry, "key": jax.random.key(0)}
            return scan(layer, inputs, implementation=implementation, **given)

        results, pull_back = jax.vjp(run, *primals)
        return results, pull_back(cotangents)

    for number in range(DATA_SETS):
        note(f"data set {number}")
        case = make_case(seed=number)
        axes = len(case.batch), 0 if options["time_major"] else len(case.batch)
        inputs, d_outputs = (np.moveaxis(a, *axes) for a in (case.inputs, case.d_outputs))
        flags = {
            n: np.moveaxis(f, *axes) if f.dtype == bool else f for n, f in case.options.items()
        }
        layer = jax.tree.map(_damped, case.layer)
        operands = (
            (layer, case.carry, inputs.astype(dtype)),
            (case.d_carry, d_outputs.astype(dtype)),
        )
        expected, *others = (both_passes(name, *operands, flags) for name in IMPLEMENTATIONS)
        tolerance = 1e-5 if dtype == jnp.float32 else 4 * float(jnp.finfo(dtype).eps)
        for results, (d_layer, *d_rest) in others:
            # A small array may cancel to nothing, but keeps the rounding of the terms in its sums.
            assert_close((results, d_rest), (expected[0], expected[1][1:]), tolerance, least=1)
            assert_close(d_layer, expected[1][0], tolerance, least=case.live.sum() ** 0.5)


def _damped(weight):
    """With a gain above 1, a cell can be chaotic, and blow up the rounding of every engine."""
    gain = np.linalg.norm(weight, 2) if weight.ndim == 2 else 0
    return np.asarray(weight) * np.float32(0.8 / max(gain, 0.8))
