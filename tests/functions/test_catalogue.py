"""Each function of the catalogue keeps the contract, in values and all gradients."""

import pytest

from benchmarks.step_functions import FUNCTIONS
from tests.functions.problems import Problem, named
from tests.matrices import matrix

# Options of the problem, then of the call.
SETTINGS = {
    "padded": ({}, {}),
    "plain": ({"flags": (), "initial_carry": False, "batch": ()}, {}),
    "reversed": (
        {"reverse": True, "initial_carry": False, "reset_to": "one row", "return_carries": True},
        {"time_major": True},
    ),
    "dropped": (
        {"drop_states": True, "reset_to": "per row", "return_carries": True, "batch": (2, 3)},
        {"checkpoint_every": 3},
    ),
}
# By default, the main kinds of operation run on the kernel once, and a few on the scan.
QUICK = [
    ("block_gru", "padded", "best"),
    ("token_gru", "padded", "best"),
    ("spiking", "reversed", "best"),
    ("hmm", "padded", "best"),
    ("sampler", "padded", "best"),
    ("complex_dense", "padded", "best"),
    ("computed_matrix", "padded", "best"),
    ("linear_attention", "padded", "best"),
    ("spherical", "padded", "best"),
    ("spherical", "padded", "xla"),
    ("branching", "padded", "best"),
]


def best(function):
    """Asking for the kernel makes a miss an error."""
    return "kernel" if function.on_kernel else "auto"


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "setting", "implementation"),
    matrix(FUNCTIONS, SETTINGS, ["best", "xla", "autodiff"], quick=QUICK),
)
def test_values_and_gradients(name, setting, implementation):
    function, (problem, options) = named(name), SETTINGS[setting]
    implementation = best(function) if implementation == "best" else implementation
    Problem(function, **problem).check(implementation=implementation, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_many_rows_steps_and_units(name):
    function = named(name, hidden=68)
    problem = Problem(function, batch=(19,), time=70, reset_to="per row")
    problem.check(implementation=best(function), tolerance=1e-4)
