"""The sequence contract for any step function, as a Python loop over rows and steps.

It shares no code with jaxrnn. JAX evaluates and differentiates single live steps, and a tape chains
them in NumPy. A *form* is a `StepFunction`, or ("reversed" | "bidirectional" | "stack", *forms).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def is_key(array):
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array):
    return jnp.issubdtype(array.dtype, jnp.inexact)


def inexact_leaves(tree):
    return list(filter(is_inexact, jax.tree.leaves(tree)))


def with_inexact_leaves(tree, leaves):
    leaves = iter(leaves)
    return jax.tree.map(lambda old: next(leaves) if is_inexact(old) else old, tree)


def vjp(function, arguments, cotangents):
    """The results and the gradients. Only inexact leaves have cotangents and gradients."""

    def flat(leaves):
        results = function(*with_inexact_leaves(arguments, leaves))
        return inexact_leaves(results), results

    _, pull_back, results = jax.vjp(flat, inexact_leaves(arguments), has_aux=True)
    return results, *pull_back(cotangents)


class Value:
    """An array and its gradient so far. A part of one adds to the gradient of the whole."""

    def __init__(self, array, gradient=None):
        self.array = array if is_key(array) else np.asarray(array)
        self.dtype = array.dtype
        self.gradient = gradient
        if gradient is None and is_inexact(array):
            self.gradient = np.zeros_like(self.array)

    def part(self, index):
        index = (*index, ...)
        return Value(self.array[index], None if self.gradient is None else self.gradient[index])


def _arrays(values):
    return jax.tree.map(lambda value: value.array, values)


def _part(values, *index):
    return jax.tree.map(lambda value: value.part(index), values)


@functools.partial(jax.jit, static_argnums=0)
def _forward(function, arguments):
    return function(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _backward(function, arguments, cotangents):
    return vjp(function, arguments, cotangents)[1]


class Tape(list):
    def call(self, function, *arguments):
        results = jax.tree.map(Value, _forward(function, _arrays(arguments)))
        self.append((function, arguments, results))
        return results

    def rewind(self):
        for function, arguments, results in reversed(self):
            cotangents = [value.gradient for value in inexact_leaves(results)]
            gradients = _backward(function, _arrays(arguments), cotangents)
            for value, gradient in zip(inexact_leaves(arguments), gradients, strict=True):
                value.gradient += np.asarray(gradient)


def per_cell(function, form, *trees):
    """Maps over the cells of a form, and nests the results as a carry is nested."""
    match form:
        case ("reversed", inner):
            return per_cell(function, inner, *trees)
        case (_, *inners):
            return tuple(per_cell(function, *each) for each in zip(inners, *trees, strict=True))
    return function(form, *trees)


def _join(ahead, back):
    return jnp.concatenate([ahead, back], axis=-1)


def scan_row(tape, form, params, carry, reset_to, frames, reset, reverse, drop_states):
    """`frames` is a dict with the live steps as keys, and so are the outputs and the carries."""

    def inner(index, frames, turn=False):
        parts = form[1 + index], params[index], carry[index], reset_to[index]
        return scan_row(tape, *parts, frames, reset, reverse != turn, drop_states)

    def together(parts, outputs):
        finals, _, carries = zip(*parts, strict=True)
        return finals, outputs, {t: tuple(each[t] for each in carries) for t in frames}

    match form:
        case ("reversed", turned):
            rest = frames, reset, not reverse, drop_states
            return scan_row(tape, turned, params, carry, reset_to, *rest)
        case ("bidirectional", _, _):
            ahead, back = inner(0, frames), inner(1, frames, turn=True)
            joined = {t: tape.call(_join, ahead[1][t], back[1][t]) for t in frames}
            return together([ahead, back], joined)
        case ("stack", *forms):
            parts, outputs = [], frames
            for index in range(len(forms)):
                parts.append(inner(index, outputs))
                outputs = parts[-1][1]
            return together(parts, outputs)

    outputs, carries = {}, {}
    for t in reversed(range(len(reset))) if reverse else range(len(reset)):
        if reset[t] and not reverse:
            carry = reset_to
        if t in frames:
            carry, outputs[t] = tape.call(form.plain_step_fn, params, carry, frames[t])
            carries[t] = carry
        elif drop_states:
            carry = jax.tree.map(lambda value: Value(np.zeros_like(value.array)), carry)
        if reset[t] and reverse:
            carry = reset_to
    return carry, outputs, carries


def scan(form, operands, live, reset, *, reverse=False, drop_states=False):
    """Returns `(carry, outputs, carries)`, and a function from cotangents to gradients.

    `operands` are the params, the batch-major inputs, the initial carry and `reset_to`. The last
    two may be `None`. Some step must be live. It runs in float64, unless the inputs hold keys,
    from which float64 would draw other numbers.
    """
    x64 = not any(map(is_key, jax.tree.leaves(operands[1])))

    def widen(array):
        if x64 and is_inexact(array):
            return Value(np.asarray(array).astype(np.promote_types(array.dtype, np.float64)))
        return Value(array)

    tape, operands = Tape(), jax.tree.map(widen, operands)
    params, inputs, initial_carry, reset_to = operands
    places = {}, {}, {}  # For each result, its values by their index.
    with jax.enable_x64(x64):
        start = per_cell(lambda cell, params: tape.call(cell.carry_fn, params), form, params)

        def of_row(carry, row):
            def leaf(value, one_row):
                return value if value.array.ndim == one_row.array.ndim else value.part(row)

            return start if carry is None else jax.tree.map(leaf, carry, start)

        for row in np.ndindex(live.shape[:-1]):
            frames = {t: _part(inputs, *row, t) for t in np.flatnonzero(live[row]).tolist()}
            starts = of_row(initial_carry, row), of_row(reset_to, row)
            places[0][row], *sequences = scan_row(
                tape, form, params, *starts, frames, reset[row], reverse, drop_states
            )
            for place, sequence in zip(places[1:], sequences, strict=True):
                place.update({(*row, t): values for t, values in sequence.items()})

    def assemble(place, axes):
        def leaf(*values):
            whole = np.zeros((*axes, *values[0].array.shape), values[0].dtype)
            for index, value in zip(place, values, strict=True):
                whole[index] = value.array
            return whole

        return jax.tree.map(leaf, *place.values())

    def pull_back(cotangents):
        """Takes a list of the inexact leaves for each result, and may be called once."""
        for place, leaves in zip(places, cotangents, strict=False):
            for index, values in place.items():
                for value, cotangent in zip(inexact_leaves(values), leaves, strict=True):
                    value.gradient += cotangent[index]
        with jax.enable_x64(x64):
            tape.rewind()
        return [value.gradient for value in inexact_leaves(operands)]

    return tuple(map(assemble, places, [live.shape[:-1], live.shape, live.shape])), pull_back
