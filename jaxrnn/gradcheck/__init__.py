"""Holds gradients against autodiff and against finite differences.

calls         what to compare for a call of `scan`
comparing     the comparison of any function's gradients, and its report
differences   slopes measured in float64
"""

from jaxrnn.gradcheck.calls import check_gradients
from jaxrnn.gradcheck.comparing import GradientReport, GradientRow, compare_gradients

__all__ = ["GradientReport", "GradientRow", "check_gradients", "compare_gradients"]
