"""Random step graphs keep the contract on the kernel and on the scan, with random options."""

import numpy as np
import pytest

from tests.functions.graphs import draw_function
from tests.functions.problems import Problem
from tests.matrices import seeds


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(quick=1 / 48))
def test_a_random_graph(seed):
    function, lines = draw_function(seed)
    print(*lines, sep="\n")
    rng = np.random.default_rng([seed, 1])

    def pick(*options):
        return options[rng.integers(len(options))]

    switches = "initial_carry", "reverse", "drop_states", "return_carries"
    problem = Problem(
        function,
        batch=pick((), (1,), (4,), (7,), (13,), (2, 3)),
        time=pick(4, 5, 9, 12),
        flags=[name for name in ("seq_lengths", "mask", "reset") if rng.random() < 0.7],
        reset_to=pick(None, "one row", "per row"),
        seed=seed,
        **{name: pick(False, True) for name in switches},
    )
    options = {"time_major": pick(False, True), "checkpoint_every": pick(None, None, None, 3)}
    for implementation in "kernel", pick("xla", "xla", "autodiff"):
        problem.check(implementation=implementation, tolerance=1e-4, **options)
