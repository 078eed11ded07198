"""Infinities, NaN, saturated gates and vanishing gradients behave as on the scan."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.cases import CELLS, Case, assert_close

each_form = pytest.mark.parametrize("form", CELLS)


def runner(case):
    @jax.jit
    def run(primals, cotangents):
        def both_passes(name):
            results, pull_back = jax.vjp(lambda *a: case.scan(*a, implementation=name), *primals)
            return jax.tree.leaves((results, pull_back(cotangents)))

        return both_passes("kernel"), both_passes("xla")

    return lambda *operands: jax.device_get(run(*operands))


@pytest.mark.sample(1)
@each_form
def test_one_bad_value_anywhere_spreads_as_on_the_scan(form):
    case = Case(form, flags=())
    run, operands = (
        runner(case),
        ((case.layer, case.carry, case.inputs), (case.d_carry, case.d_outputs)),
    )
    arrays, structure = jax.tree.flatten(operands)
    for index in range(len(arrays)):
        for bad in np.nan, np.inf, -np.inf:
            spoilt = [np.array(array) for array in arrays]
            spoilt[index].flat[spoilt[index].size // 2] = bad
            for got, expected in zip(*run(*structure.unflatten(spoilt)), strict=True):
                finite, where = np.isfinite(expected), f"{bad} in operand {index}"
                np.testing.assert_array_equal(got[~finite], expected[~finite], where)
                assert_close(got[finite], expected[finite])


@pytest.mark.sample(1)
@each_form
@pytest.mark.parametrize("scale", [1e4, 1e30])
def test_saturated_gates(form, scale):
    case = Case(form, features=1)
    layer = dataclasses.replace(case.layer, w_x=np.sign(case.layer.w_x))
    primals = layer, case.carry, np.sign(case.inputs) * np.float32(scale)
    assert_close(*runner(case)(primals, (case.d_carry, case.d_outputs)))


@pytest.mark.sample(1)
@each_form
def test_a_vanishing_gradient_is_flushed_to_zero(form, split):
    split(tasks=3)  # On the pool's threads too.
    case = Case(form, time=600, flags=())
    layer = jax.tree.map(lambda weight: weight / 10, case.layer)
    cotangents = case.d_carry, np.zeros_like(case.d_outputs)
    got, expected = (r[-1] for r in runner(case)((layer, case.carry, case.inputs), cotangents))
    sizes = np.abs(expected).max(-1, keepdims=True)
    assert sizes[:, -1].all()
    assert not sizes[:, 0].any()
    assert not got[:, 0].any()
    assert np.abs(got[got != 0]).min() >= np.finfo(np.float32).tiny
    assert (np.abs(got - expected) <= 1e-3 * sizes + 1e-33).all()
