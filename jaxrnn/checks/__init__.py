"""Checks that several public functions share. `name` is always the user's name for a value.

arrays      data, weights, lengths and ids
options     sizes, rates, switches, dtypes and keys
functions   activations and initialisers
words       how an error speaks of a value
"""

from jaxrnn.checks.arrays import (
    Numbers,
    as_array,
    as_floats,
    as_int32,
    as_integers,
    as_numbers,
    check_shape,
    first_outside,
    readable,
)
from jaxrnn.checks.functions import check_activation, check_function, draw
from jaxrnn.checks.options import (
    as_generator,
    boolean,
    check_floating_dtype,
    check_key,
    check_known_options,
    dropout_rate,
    finite_number,
    int_at_least,
    not_negative,
    one_of,
    positive_int,
    switches,
)
from jaxrnn.checks.trees import as_arrays, as_leaf, kind_of, map_like
from jaxrnn.checks.words import describe, is_key, show

__all__ = [
    "Numbers",
    "as_array",
    "as_arrays",
    "as_floats",
    "as_generator",
    "as_int32",
    "as_integers",
    "as_leaf",
    "as_numbers",
    "boolean",
    "check_activation",
    "check_floating_dtype",
    "check_function",
    "check_key",
    "check_known_options",
    "check_shape",
    "describe",
    "draw",
    "dropout_rate",
    "finite_number",
    "first_outside",
    "int_at_least",
    "is_key",
    "kind_of",
    "map_like",
    "not_negative",
    "one_of",
    "positive_int",
    "readable",
    "show",
    "switches",
]
