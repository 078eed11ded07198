"""Random step functions, made of the kernel's vocabulary.

Values are vectors. Each operation draws what it needs, and returns a function of the params and two
vectors, so any operation can follow any other. Operands come from inputs, weights and the carry
alike, so that each operation is met at every rate.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.step_functions import StepFunction

WIDTHS = [1, 2, 3, 6, 12, 15, 16, 17, 24, 33, 48]
SMOOTH = [jnp.tanh, jnp.sin, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, jax.nn.soft_sign]


class Graph:
    def __init__(self, seed):
        self.rng, self.params, self.nodes = np.random.default_rng(seed), {}, []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        """The name of a weight: at times, one that is already in use."""
        known = [name for name, weight in self.params.items() if weight.shape == shape]
        if known and self.rng.random() < 0.5:
            return self.pick(known)
        name, scale = f"w{len(self.params)}", max(shape[-2:]) ** -0.5 if len(shape) > 1 else 0.5
        self.params[name] = np.asarray(scale * self.rng.standard_normal(shape), np.float32)
        return name

    def heads(self, width):
        return self.pick([count for count in (1, 2, 3, 4) if width % count == 0])

    def fit(self, have, want):
        """A function from one width to another."""
        if have == want:
            return lambda p, a: a
        if have > want:
            start = int(self.rng.integers(have - want + 1))
            return lambda p, a: a[start : start + want]
        if have == 1:
            return lambda p, a: jnp.broadcast_to(a, (want,))
        w = self.weight(have, want)
        return lambda p, a: a @ p[w]


def unary(graph, m, n):
    function = graph.pick([*SMOOTH, lambda a: a * lax.stop_gradient(jnp.cos(a))])
    return lambda p, a, b: function(a)


def binary(graph, m, n):
    fit = graph.fit(n, m)
    function = graph.pick(
        [
            jnp.add,
            jnp.subtract,
            lambda a, b: a * jnp.tanh(b),
            lambda a, b: a / (1 + b * b),
            lambda a, b: jnp.maximum(a, b / 2 + 0.1),
            lambda a, b: jnp.where(b > 0.1, a, -b),
        ]
    )
    return lambda p, a, b: function(a, fit(p, b))


def scaled(graph, m, n):
    gain, shift = graph.weight(*graph.pick([(), (1,), (m,)])), graph.weight(m)
    return lambda p, a, b: a * jnp.exp(p[gain] / 2) + p[shift]


def product(graph, m, n):
    width = graph.pick(WIDTHS)
    w = graph.weight(m, width)
    matrix = graph.pick([lambda w: w, jnp.tanh, lambda w: jax.nn.softmax(w, 0), lambda w: w[::-1]])
    return lambda p, a, b: a @ matrix(p[w])


def transposed_product(graph, m, n):
    w = graph.weight(graph.pick([n, *WIDTHS]), m)
    return graph.pick([lambda p, a, b: p[w] @ a, lambda p, a, b: a @ p[w].T])


def joined_product(graph, m, n):
    w = graph.weight(m + n, graph.pick(WIDTHS))
    return lambda p, a, b: jnp.concatenate([a, b]) @ p[w]


def product_per_head(graph, m, n):
    heads, width = graph.heads(m), graph.pick([1, 5, 16])
    shapes = {
        "nd,nde->ne": (heads, m // heads, width),
        "nd,ned->ne": (heads, width, m // heads),
        "nd,de->ne": (m // heads, width),
    }
    formula = graph.pick(list(shapes))
    w = graph.weight(*shapes[formula])
    return lambda p, a, b: jnp.einsum(formula, a.reshape(heads, -1), p[w]).reshape(-1)


def complex_product(graph, m, n):
    fit, width = graph.fit(n, m), graph.pick(WIDTHS[:6])
    real, imag = graph.weight(m, width), graph.weight(m, width)

    def apply(p, a, b):
        z = lax.complex(a, fit(p, b)) @ lax.complex(p[real], p[imag])
        return jnp.concatenate([z.real, (z * (1 + 2j)).imag / 2])

    return apply


def inner_product(graph, m, n):
    fit = graph.fit(n, m)
    return lambda p, a, b: a * jnp.tanh(a @ fit(p, b) / m)


def piece(graph, m, n):
    parts = graph.heads(m)
    index, start = graph.pick(range(parts)), graph.pick(range(m))
    return graph.pick(
        [
            lambda p, a, b: jnp.split(a, parts)[index],
            lambda p, a, b: a[start:],
            lambda p, a, b: a.reshape(parts, -1)[index],
            lambda p, a, b: a[start] + b,
        ]
    )


def joined(graph, m, n):
    return graph.pick(
        [
            lambda p, a, b: jnp.concatenate([a, b]),
            lambda p, a, b: jnp.concatenate([b[-1:], a[:-1]]),
        ]
    )


def reduced(graph, m, n):
    heads, axis = graph.heads(m), graph.pick([0, 1])
    reduce = graph.pick([jnp.mean, jnp.max, jax.nn.logsumexp])

    def centred(p, a, b):
        a = a.reshape(heads, -1)
        return (a - reduce(a, axis, keepdims=True) / 2).reshape(-1)

    return graph.pick([centred, lambda p, a, b: reduce(a.reshape(heads, -1), axis)])


def normed(graph, m, n):
    function = graph.pick([jax.nn.softmax, lambda a: (a - a.mean()) * lax.rsqrt(a.var() + 0.1)])
    return lambda p, a, b: function(a)


def outer(graph, m, n):
    return lambda p, a, b: (a[:3, None] * jnp.tanh(b[:7])).reshape(-1)


def lookup(graph, m, n):
    table = graph.weight(m, graph.pick(WIDTHS))
    return lambda p, a, b: p[table][jnp.argmax(a)]


OPERATIONS = [
    *(unary, binary, binary, scaled, piece, joined, reduced, normed, outer, lookup),
    *(product, transposed_product, joined_product, product_per_head),
    *(complex_product, inner_product),
]


def draw_function(seed):
    """Returns a step function, and a line for each of its operations."""
    graph = Graph(seed)
    pick, rng = graph.pick, graph.rng
    inputs = [pick([(), *((w,) for w in WIDTHS)]) for _ in range(pick([0, 1, 1, 2, 3]))]
    starts = [graph.weight(*pick([(), *((w,) for w in WIDTHS)])) for _ in range(pick([1, 2, 3]))]
    sources = [*starts, graph.weight(pick(WIDTHS))]
    carry_shapes = [graph.params[name].shape for name in starts]
    widths = [graph.params[sources[-1]].size, *(int(np.prod(s)) for s in inputs + carry_shapes)]

    def recent():
        return max(rng.integers(len(widths), size=2))

    lines = [f"v0 is a weight, then come inputs {inputs} and the carry {carry_shapes}"]
    for _ in range(rng.integers(4, 14)):
        operation, a, b = pick(OPERATIONS), recent(), rng.integers(len(widths))
        apply = operation(graph, widths[a], widths[b])
        types = (jax.ShapeDtypeStruct((widths[index],), np.float32) for index in (a, b))
        graph.nodes.append((apply, a, b))
        widths.append(jax.eval_shape(apply, graph.params, *types).size)
        lines.append(f"v{len(widths) - 1}[{widths[-1]}] = {operation.__name__}(v{a}, v{b})")

    # Every value that nothing reads feeds a carry or is an output.
    read = {index for _, *operands in graph.nodes for index in operands}
    ends = [i for i in range(len(widths) - len(graph.nodes), len(widths)) if i not in read]
    feeds = [[] for _ in starts]
    outputs = [recent()]
    for end in reversed(ends):
        place = rng.integers(len(starts) + (end != ends[-1]))
        if place == len(starts):
            outputs.append(end)
        else:
            feeds[place].append((end, graph.fit(widths[end], graph.params[starts[place]].size)))
    lines.append(f"the carry takes {[[end for end, _ in feed] for feed in feeds]}, y is {outputs}")

    def step(p, carry, x):
        values = [a.reshape(-1) for a in (p[sources[-1]], *(x or ()), *carry)]
        for apply, a, b in graph.nodes:
            values.append(apply(p, values[a], values[b]))

        def updated(old, feed):
            terms = [fit(p, values[end]).reshape(old.shape) for end, fit in feed]
            return jnp.tanh(sum(terms) / len(terms)) + old / 4 if terms else old

        return tuple(map(updated, carry, feeds)), [values[index] for index in outputs]

    frame = tuple(jax.ShapeDtypeStruct(shape, np.float32) for shape in inputs) or None
    return StepFunction(step, lambda p: tuple(p[n] for n in starts), graph.params, frame), lines
