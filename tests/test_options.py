"""Cell options, alone and where they meet."""

import functools
import itertools

import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autograd.scipy.special import erf

import jaxrnn
from jaxrnn.cells import noise
from tests import oracle
from tests.cases import IMPLEMENTATIONS, Case, assert_close, assert_same_bits
from tests.matrices import matrix

KEY = jax.random.key(3)
HIDDEN, PROJECTED = 19, 6
OPTIONS = (
    *("activations", "recurrent_dropout", "zoneout", "reverse"),
    *("peephole", "w_proj", "forget_bias", "cell_clip"),
)


def softplus(a):
    return anp.logaddexp(a, 0)


def elu(a):
    return anp.where(a > 0, a, anp.expm1(a))


def hard_sigmoid(a):
    return anp.clip(a / 6 + 0.5, 0, 1)


def combination(form, chosen, deterministic=False):
    """A case with the chosen options, the options of its `run`, and those of its `expected`."""
    shapes = {"peephole": (3, HIDDEN), "w_proj": (HIDDEN, PROJECTED)}
    numbers = {n: v for n, v in [("forget_bias", 0.7), ("cell_clip", 0.4)] if n in chosen}
    options = {"extra_shapes": {n: s for n, s in shapes.items() if n in chosen}, **numbers}
    expected = {"reverse": "reverse" in chosen, "noise": {}, **numbers}
    if "activations" in chosen:
        options |= {"activation_fn": jax.nn.elu}
        options |= {} if form == "elman" else {"gate_fn": jax.nn.hard_sigmoid}
        expected |= {"act": elu, "gate": hard_sigmoid}
    rates = (0.5, 0.2) if form == "lstm" else (0.3,)
    options["zoneout"] = rates if "zoneout" in chosen else 0
    options["recurrent_dropout"] = 0.25 * ("recurrent_dropout" in chosen)
    case = Case(form, hidden=HIDDEN, cell_options=options)

    masks = jax.tree.map(np.asarray, noise.draw_noise(case.layer, KEY, case.live.shape, 1))
    if "recurrent_dropout" in chosen and not deterministic:
        expected["noise"]["keep"] = masks.recurrent[:, 0] / 0.75
    if "zoneout" in chosen:
        shares = [np.full(case.live.shape, rate) for rate in rates]
        expected["noise"]["zoned"] = shares if deterministic else [1.0 * m for m in masks.zoned]
    run = {"reverse": "reverse" in chosen, "key": KEY, "deterministic": deterministic}
    return case, run, expected


def check_combination(form, chosen, deterministic=False):
    case, options, for_oracle = combination(form, chosen, deterministic)
    expected = case.expected(**for_oracle)
    assert_close(case.run(implementation="kernel", **options), expected)
    with jax.enable_x64():
        derived, automatic = (
            case.run(implementation=name, dtype=np.float64, **options)
            for name in ("xla", "autodiff")
        )
    assert_close(derived, automatic, 1e-12)
    assert_close(derived, expected, 1e-12)


# The 16 words of the extended Hamming code. Any three options meet in them in all eight ways.
EVERY_THREE = [
    [name for n, name in enumerate(OPTIONS) if ((n & pattern).bit_count() + flip) % 2]
    for pattern, flip in itertools.product(range(8), range(2))
]


NAMED = ["+".join(chosen) for chosen in EVERY_THREE if chosen]


@pytest.mark.slow
@pytest.mark.parametrize("chosen", matrix(NAMED, quick=NAMED[-1:]))
def test_lstm_options_in_every_three_way_combination(chosen):
    check_combination("lstm", chosen.split("+"))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gru", "gru_before", "elman"])
def test_all_options_of_the_other_cells(form):
    check_combination(form, OPTIONS[:4])


@pytest.mark.slow
@pytest.mark.parametrize(("form", "chosen"), [("lstm", OPTIONS), ("gru_before", OPTIONS[:3])])
def test_a_deterministic_call_drops_nothing_and_mixes_old_with_new(form, chosen):
    check_combination(form, chosen, deterministic=True)


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_noise_does_not_depend_on_the_layout(implementation):
    case, options, for_oracle = combination("lstm", OPTIONS)
    got = case.run(implementation=implementation, time_major=True, **options)
    assert_close(got, case.expected(**for_oracle))


def gelu_tanh(a):
    return a * (1 + anp.tanh((2 / np.pi) ** 0.5 * (a + 0.044715 * a**3))) / 2


ACTIVATIONS = {
    "relu": (jax.nn.relu, lambda a: anp.maximum(a, 0)),
    "relu6": (jax.nn.relu6, lambda a: anp.clip(a, 0, 6)),
    "hard_tanh": (jax.nn.hard_tanh, lambda a: anp.clip(a, -1, 1)),
    "hard_swish": (jax.nn.hard_swish, lambda a: a * hard_sigmoid(a)),
    "softplus": (jax.nn.softplus, softplus),
    "soft_sign": (jax.nn.soft_sign, lambda a: a / (1 + anp.abs(a))),
    "swish": (jax.nn.swish, lambda a: a * oracle.sigmoid(a)),
    "mish": (jax.nn.mish, lambda a: a * anp.tanh(softplus(a))),
    "gelu": (jax.nn.gelu, gelu_tanh),
    "exact gelu": (
        functools.partial(jax.nn.gelu, approximate=False),
        lambda a: a * (1 + erf(a / 2**0.5)) / 2,
    ),
    "sin": (jnp.sin, anp.sin),
    "a slope per unit": (
        lambda a: jnp.where(a > 0, a, np.linspace(0, 1, HIDDEN) * a),
        lambda a: anp.where(a > 0, a, np.linspace(0, 1, HIDDEN) * a),
    ),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_on_the_kernel(name):
    function, reference = ACTIVATIONS[name]
    case = Case("elman", cell_options={"activation_fn": function})
    assert_close(case.run(implementation="kernel"), case.expected(act=reference))


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", ["kernel", "xla"])
def test_a_surrogate_gradient_is_honoured(implementation):
    spike = jax.custom_vjp(lambda a: (a > 0).astype(a.dtype))
    spike.defvjp(lambda a: (spike(a), a), lambda a, d: (d / (1 + a * a),))
    case = Case("gru", cell_options={"activation_fn": spike})
    assert_close(case.run(implementation=implementation), case.run(implementation="autodiff"))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_the_gradient_passes_a_memory_that_is_exactly_at_its_clip(implementation):
    cell = jaxrnn.LSTMCell(np.zeros((1, 4)), np.zeros((1, 4)), cell_clip=1)  # It halves c.

    def final_c(c):
        carry = c[:, None], jnp.zeros((4, 1))
        options = {"initial_carry": carry, "implementation": implementation}
        return jaxrnn.scan(cell, jnp.zeros((4, 1, 1)), **options)[0][0].sum()

    assert jax.grad(final_c)(jnp.array([-3.0, -2, 2, 3])).tolist() == [0, 0.5, 0.5, 0]


def test_options_may_be_any_kind_of_number():
    make = functools.partial(jaxrnn.LSTMCell.init, KEY, 3, 4)
    plain = make(forget_bias=1.0, cell_clip=2.0, zoneout=(0.5, 0.25), recurrent_dropout=0.5)
    mixed = make(
        forget_bias=np.array(1),
        cell_clip=2,
        zoneout=np.float32([0.5, 0.25]),
        recurrent_dropout=jnp.float32(0.5),
    )
    assert hash(jax.tree.structure(mixed)) == hash(jax.tree.structure(plain))
    assert_same_bits(mixed, plain)
