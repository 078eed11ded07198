"""The many ways to index, update, count and fold, each of which keeps the kernel in both passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jaxrnn
from benchmarks.step_functions import VECTOR, StepFunction, draw_weights
from tests.functions import oracle
from tests.functions.problems import Problem, assert_matches
from tests.matrices import matrix

ORDER = np.int32([0, 0, 3, 5, 11, 11, 2, 2, 2, 7, 1, -1])


def grid(h):
    return h.reshape(3, 4)


def complex_square(h):
    z = lax.complex(h[:6], h[6:]) ** 2
    return jnp.concatenate([z.real, z.imag])


# Each takes the weights, 12 values, and an index that is often out of range on either side.
IDIOMS = {
    "index": lambda p, h, i: h * h[i] + p["w"][:, h.argmax()] + jnp.roll(h, i),
    "reorder": lambda p, h, i: h[ORDER] + grid(h)[:, ORDER[:4] % 4].ravel(),
    "take": lambda p, h, i: (
        jnp.take(p["w"], h.argmax() + i, 0, fill_value=0.5) + jnp.take(h, i + ORDER, mode="clip")
    ),
    "take_along_axis": lambda p, h, i: (
        grid(h) - 2 * jnp.take_along_axis(grid(h), grid(h).argmin(1)[:, None], 1)
    ).ravel(),
    "set": lambda p, h, i: h.at[i].set(h[0]).at[::2].set(h[1::2]),
    "combine": lambda p, h, i: h.at[ORDER + i].add(h / 4).at[3:6].mul(0.5).at[i].max(h[0] + 0.1),
    "rows": lambda p, h, i: grid(h).at[i % 3].set(h[:4]).at[:, i].add(h[:3]).ravel(),
    "windows": lambda p, h, i: lax.dynamic_update_slice(
        grid(h), lax.dynamic_slice(grid(h), (i, i // 2), (2, 2)) / 2, (i % 2, i)
    ).ravel(),
    "small_index": lambda p, h, i: h * h[i.astype(np.int8)] + h[i.astype(np.uint32)],
    "segments": lambda p, h, i: h - jax.ops.segment_sum(h, ORDER, 12) / 2,
    "running": lambda p, h, i: (
        jnp.cumsum(nn.softmax(h))
        + lax.cumsum(grid(h), 1, reverse=True).ravel() / 4
        + lax.stop_gradient(lax.cummax(h) - jnp.cumprod(nn.sigmoid(h)) + grid(h).prod(0).sum())
    ),
    "counts": lambda p, h, i: (
        h + ((h > 0).sum() - grid(h).argmax(1).max() + jnp.argmax(h > 1) - jnp.cumsum(h < 0)) / 9
    ),
    "integer_table": lambda p, h, i: h + (h > 0).astype(int).at[ORDER].add(i)[h.argmax()] ** 3 % 2,
    "truth_table": lambda p, h, i: jnp.where(
        jnp.maximum((h > 0).at[i].set(True)[ORDER], h < -1), h, 0
    ),
    "select": lambda p, h, i: jnp.select([h > 1, h > 0], [h / 2, h * h], -h) + h ** (i % 3) / 4,
    "spikes": lambda p, h, i: (h > 0) @ p["w"] + h @ (p["w"] > 0) / 4,
    "plastic": lambda p, h, i: h @ (p["w"] + jnp.outer(h, h) / 9),
    "heads": lambda p, h, i: jnp.einsum("ni,nji->jn", grid(h), p["heads"]).ravel(),
    "complex_square": lambda p, h, i: complex_square(h) / 2,
    "empty": lambda p, h, i: jnp.concatenate([h[:0], h]) + h[:0].sum() + h[:0] @ p["w"][:0],
    "saturation": lambda p, h, i: h + jnp.full(12, -3.0).astype(np.uint8),
}
PARAMS = draw_weights(jax.random.key(0), w=(12, 12), heads=(3, 4, 4))
TOKEN = jax.ShapeDtypeStruct((), np.int32)


def function_of(*names):
    def step(p, h, frame):
        x, token = frame
        h = jnp.tanh(sum(IDIOMS[name](p, h + x, token - 18) for name in names) / (1 + len(names)))
        return h, h

    return StepFunction(step, lambda _: jnp.zeros(12), PARAMS, (VECTOR, TOKEN))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", matrix(IDIOMS, quick=["combine", "counts", "spikes", "windows"]))
def test_on_the_kernel(name):
    Problem(function_of(name)).check(implementation="kernel")


def test_a_gradient_that_a_weight_and_the_carry_share():
    def step(p, carry, x):
        h = jnp.tanh(carry[0] @ (p["w"] + carry[1]) + x)
        return (h, 0.9 * carry[1] + 0.1 * jnp.outer(carry[0], x)), h

    start = jnp.zeros(12), jnp.zeros((12, 12))
    Problem(StepFunction(step, lambda _: start, PARAMS, VECTOR)).check(implementation="kernel")


def _split(key):
    return tuple(jax.random.split(key))


def _count(count):
    return count + 1, jax.random.fold_in(jax.random.key(3), count)


CHAINS = {
    "key": (_split, lambda: jax.random.split(jax.random.key(1))),
    "legacy key": (_split, lambda: jax.random.split(jax.random.PRNGKey(1))),
    "counter": (_count, lambda: jnp.int32([0, 5])),
}


@pytest.mark.parametrize("name", matrix(CHAINS, quick=["key"]))
def test_noise_that_is_drawn_from_the_carry_keeps_the_kernel(name):
    (advance, draw), lengths, rng = CHAINS[name], [4, 2], np.random.default_rng(0)
    x, d_y = np.float32(rng.standard_normal((2, 2, 4, 12)))
    start = jnp.zeros((2, 12)), draw()

    def step(w, carry, x):
        chain, key = advance(carry[1])
        h = jnp.tanh(carry[0] @ w + x + jax.random.normal(key, (12,)))
        return (h, chain), h

    def by_hand(w, x):
        rows = [
            lax.scan(lambda *args: step(w, *args), (start[0][row], start[1][row]), x[row, :n])
            for row, n in enumerate(lengths)
        ]
        outputs = [jnp.pad(y, [(0, 4 - len(y)), (0, 0)]) for _, y in rows]
        return jnp.stack([carry[1] for carry, _ in rows]), jnp.stack(outputs)

    def ours(w, x):
        cell = jaxrnn.FunctionCell(step, lambda _: (start[0][0], start[1][0]), w, VECTOR)
        options = {"initial_carry": start, "seq_lengths": lengths, "implementation": "kernel"}
        carry, outputs = jaxrnn.scan(cell, x, **options)
        return carry[1], outputs

    got, expected = (
        jax.tree.map(
            lambda a: jax.random.key_data(a) if oracle.is_key(a) else a,
            jax.jit(oracle.vjp, static_argnums=0)(function, (PARAMS["w"], x), [d_y]),
        )
        for function in (ours, by_hand)
    )
    assert_matches(got, expected)


def test_a_complex_function_that_misses_is_named():
    def step(_, z, x):
        return jnp.tanh(z + x), z

    cell = jaxrnn.FunctionCell(step, lambda _: 0j, None, 0.0)
    with pytest.raises(NotImplementedError, match=r"`tanh` at .*test_idioms\.py"):
        jaxrnn.scan(cell, np.ones((2, 3), np.float32), implementation="kernel")


@pytest.mark.slow
def test_a_graph_past_the_limit_runs_on_the_scan():
    def chain(length):
        def step(_, h, x):
            for _ in range(length):
                h = lax.abs(h - x)
            return h, h

        return jaxrnn.FunctionCell(step, lambda _: 0.0, None, 0.0)

    x = np.float32([[1, 2, 3]])
    (short,), (long,) = (jaxrnn.which_engines(jaxrnn.scan, chain(n), x) for n in (100, 1001))
    assert (short.engine, long.engine) == ("kernel", "xla")
    assert "larger than the kernel's 2000 operations" in long.reason
    np.testing.assert_array_equal(jaxrnn.scan(chain(1001), x)[1], [[1, 1, 2]])
