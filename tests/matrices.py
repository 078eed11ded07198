"""Which of many cases run by default. `pytest -m slow` runs the others."""

import itertools

import hypothesis
import pytest


def matrix(*axes, quick=()):
    """Every combination of the axes. All but those in `quick` are slow."""
    combinations = list(itertools.product(*axes))
    quick = [case if isinstance(case, tuple) else (case,) for case in quick]
    assert all(case in combinations for case in quick)
    return [pytest.param(*c, marks=() if c in quick else pytest.mark.slow) for c in combinations]


def seeds(quick):
    """Four seeds for each example of the Hypothesis profile, and a share of them by default.

    Each case compiles, so there is no time to shrink one. A test for each seed can be run alone.
    """
    count = 4 * hypothesis.settings().max_examples
    return matrix(range(count), quick=range(round(quick * count)))
