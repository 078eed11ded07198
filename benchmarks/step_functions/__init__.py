"""Step functions as their users would write them, for the tests and the benchmark to share.

Each factory takes a key and a number of units, which must be a multiple of `HEADS`.
"""

from benchmarks.step_functions import filters, gated, misses, products, spiking
from benchmarks.step_functions.common import (
    FEATURES,
    FUNCTIONS,
    HEADS,
    VECTOR,
    StepFunction,
    draw_weights,
)

__all__ = [
    "FEATURES",
    "FUNCTIONS",
    "HEADS",
    "VECTOR",
    "StepFunction",
    "draw_weights",
    "filters",
    "gated",
    "misses",
    "products",
    "spiking",
]
