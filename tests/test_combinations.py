"""Whatever program runs with "autodiff" runs with "auto" and "xla", and gives the same."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from benchmarks.step_functions import FEATURES, FUNCTIONS
from tests.cases import Case, assert_close, normal
from tests.functions.oracle import inexact_leaves, with_inexact_leaves
from tests.functions.problems import Problem, built_in, layer_of, named
from tests.matrices import matrix, seeds
from tests.test_own_cells import MinimalGRU, OwnProduct, every_kind

RNG = np.random.default_rng(0)
X, W_X = normal(RNG, 3, 6, 4), normal(RNG, 4, 10, scale=0.5)


def as_autodiff(program, *arguments, implementations=("auto",), tolerance=1e-5):
    """`program` takes an implementation, then the arguments."""
    expected, *others = (
        jax.jit(functools.partial(program, name))(*arguments)
        for name in ("autodiff", *implementations)
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    for got in others:
        assert_close(got, expected, tolerance, least=0.1)


def outputs_of(implementation, layer, inputs=X):
    return jaxrnn.scan(layer, inputs, implementation=implementation)[1]


def gradient_of(implementation, layer):
    return jax.grad(lambda layer: jnp.sin(outputs_of(implementation, layer)).sum())(layer)


def small(form):
    return Case(form, features=4, hidden=5).layer


PARTS = {
    "outputs": lambda carry, outputs: outputs,
    "half of the carry": lambda carry, outputs: carry.c,
}


@pytest.mark.parametrize(
    ("part", "implementation"), matrix(PARTS, ["auto", "xla"], quick=[("outputs", "auto")])
)
def test_an_ensemble_whose_loss_skips_some_results(part, implementation):
    def program(implementation, members):
        def member(cell):
            return PARTS[part](*jaxrnn.scan(cell, X, implementation=implementation))

        return jax.grad(lambda members: jnp.sin(jax.vmap(member)(members)).sum())(members)

    members = jax.tree.map(lambda w: np.stack([w, -np.asarray(w)]), small("lstm"))
    as_autodiff(program, members, implementations=[implementation])


@pytest.mark.parametrize("implementation", matrix(["auto", "xla"]))
def test_learning_to_adapt_to_each_task(implementation):
    def program(implementation, cell):
        def loss(cell, inputs):
            return jnp.sin(outputs_of(implementation, cell, inputs)).mean()

        def adapted_loss(cell, inputs):
            return loss(
                jax.tree.map(operator.sub, cell, jax.grad(loss)(cell, inputs)), inputs[::-1]
            )

        return jax.grad(lambda cell: jax.vmap(adapted_loss, (None, 0))(cell, X).sum())(cell)

    as_autodiff(program, small("gru"), implementations=[implementation])


@pytest.mark.parametrize("implementation", matrix(["auto", "xla"], quick=["auto"]))
def test_the_weights_gradient_alone_of_a_cell_without_recurrent_weights(implementation):
    as_autodiff(gradient_of, MinimalGRU(W_X), implementations=[implementation])


@pytest.mark.parametrize(
    ("kind", "implementation"),
    matrix(["subclass", "function"], ["auto", "xla"], quick=[("subclass", "auto")]),
)
def test_a_debug_callback_is_called(kind, implementation):
    seen = []

    def watched_sigmoid(a):
        jax.debug.callback(lambda value: seen.append(np.asarray(value)), a)
        return jax.nn.sigmoid(a)

    def step(w_x, h, x):
        z, candidate = jnp.split(x @ w_x, 2)
        h = h + watched_sigmoid(z) * (candidate - h)
        return h, 2 * h

    cell = MinimalGRU(W_X, squash=watched_sigmoid)
    if kind == "function":
        cell = jaxrnn.FunctionCell(step, lambda _: jnp.zeros(5), W_X, X[0, 0])
    gradient = jax.jit(gradient_of, static_argnums=0)
    assert_close(gradient(implementation, cell), gradient("autodiff", MinimalGRU(W_X)))
    jax.effects_barrier()
    for gates in (X @ W_X)[..., :5].reshape(-1, 5):
        assert any(np.allclose(value, gates, atol=1e-5) for value in seen)


@pytest.mark.parametrize("implementation", matrix(["auto", "xla"], quick=["auto"]))
def test_the_transpose_of_a_pullback(implementation):
    def program(implementation, cell):
        outputs, pull_back = jax.vjp(functools.partial(outputs_of, implementation), cell)
        return jax.linear_transpose(pull_back, outputs)((cell,))

    as_autodiff(program, small("elman"), implementations=[implementation])


class Balanced(jaxrnn.Cell):
    """Each normalisation reads the last one twice: as a tree, they have a million nodes."""

    num_gates = 1

    shares: jax.Array

    def forward(self, weights, carry, from_x):
        shares = jnp.exp(self.shares)
        for axis in [1, 0] * 10:
            shares = shares / shares.sum(axis, keepdims=True)
        candidate = jnp.tanh(from_x[0] + weights.dot(self.recurrent_product, carry)[0])
        h = shares[0] * carry + shares[1] * candidate
        return h, h


@pytest.mark.parametrize("program", matrix([outputs_of, gradient_of], quick=[outputs_of]))
def test_much_math_on_weights_alone(program):
    case = Case(Balanced, features=4, hidden=5, cell_options={"extra_shapes": {"shares": (2, 5)}})
    as_autodiff(program, case.layer, implementations=["kernel"])


# Random programs. A *loss* maps a dict of the layer, the inputs and the carry to a scalar. Each
# transform takes a loss and the names of some arguments, and returns another loss.


def built_in_or_subclass(case):
    return {"layer": case.layer, "inputs": case.inputs, "initial_carry": case.carry}, case.options


def of_functions(form):
    problem = Problem(form, batch=(3,), time=5)
    params, inputs, carry, _ = problem.operands
    return {
        "layer": layer_of(form, params),
        "inputs": inputs,
        "initial_carry": carry,
    }, problem.given


def of_form(form, **options):
    return built_in_or_subclass(Case(form, batch=(3,), time=5, hidden=4, **options))


def without_recurrent_weights():
    arguments, flags = of_form("elman")
    return arguments | {"layer": MinimalGRU(W_X[:3, :8])}, flags


def with_every_option():
    shapes = {"peephole": (3, 4), "w_proj": (4, 3)}
    arguments, flags = of_form("lstm", cell_options={"extra_shapes": shapes, "zoneout": 0.2})
    return arguments, flags | {"key": jax.random.key(0)}


CELLS = {
    **{form: functools.partial(of_form, form) for form in ["lstm", "gru", "gru_before", "elman"]},
    "layers": lambda: of_form(("stack", ("bidirectional", "elman", "gru"), "elman")),
    "every option": with_every_option,
    "no recurrent weights": without_recurrent_weights,
    "every kind of weight": lambda: built_in_or_subclass(every_kind(4)),
    "own product": lambda: of_form(OwnProduct),
    "mixed stack": lambda: of_functions(("stack", named("dense", FEATURES), built_in("gru"))),
    **{
        name: lambda name=name: of_functions(named(name, 8))
        for name in ["learned_start", "token_gru", "spiking", "computed_matrix", "branching"]
    },
}


def on_some(loss, names, arguments):
    """`loss` as a function of the named arguments' inexact leaves, and those leaves."""
    some = {name: arguments[name] for name in names}
    return lambda leaves: loss(arguments | with_inexact_leaves(some, leaves)), inexact_leaves(some)


def direction(leaf):
    return np.cos(np.arange(leaf.size, dtype=np.float32)).reshape(leaf.shape) / 3


def grad(function, leaves):
    return sum(jnp.vdot(d, direction(d)) for d in jax.grad(function)(leaves))


def jvp(function, leaves):
    return jax.jvp(function, (leaves,), (list(map(direction, leaves)),))[1]


def vmap(function, leaves):
    return jax.vmap(function)([jnp.stack([leaf, -leaf / 2]) for leaf in leaves]) @ np.array(
        [1, 0.7]
    )


def loop(function, leaves):
    return jax.lax.map(function, [jnp.stack([leaf, leaf / 2]) for leaf in leaves]).sum()


def jit(function, leaves):
    return jax.jit(function)(leaves)


def checkpoint(function, leaves):
    return jax.checkpoint(function)(leaves)


def cond(function, leaves):
    return jax.lax.cond(jnp.cos(0.0) > 0, function, lambda _: 0.0, leaves)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(quick=1 / 48))
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    def some_of(options):
        chosen = rng.permutation(len(options))[: pick([1, 1, 2, len(options)])]
        return [options[index] for index in sorted(chosen)]

    cell = pick(list(CELLS))
    arguments, flags = CELLS[cell]()
    options = {name: flag for name, flag in flags.items() if name == "key" or rng.random() < 0.6}
    if not {"seq_lengths", "mask"} <= set(options):
        clean = functools.partial(np.nan_to_num, posinf=1, neginf=-1)
        arguments["inputs"] = jax.tree.map(clean, arguments["inputs"])
    options |= {name: pick([False, True]) for name in ("reverse", "drop_states", "return_carries")}
    options["checkpoint_every"] = pick([None, None, None, 2])
    results = jax.eval_shape(lambda arguments: jaxrnn.scan(**arguments, **options), arguments)
    used = some_of(range(len(inexact_leaves(results))))

    # With the gradient at the end, a program takes two derivatives at most.
    names = [name for name, argument in arguments.items() if inexact_leaves(argument)]
    transforms = [pick([vmap, vmap, loop, jit, checkpoint, cond]) for _ in range(pick([1, 1, 2]))]
    transforms += pick([[], [], [grad], [jvp]])
    chain = [(transforms[index], some_of(names)) for index in rng.permutation(len(transforms))]
    wanted = some_of(names)
    print(cell, options, f"results {used}", [(t.__name__, n) for t, n in chain], wanted, sep="\n")

    def transformed(loss, link):
        transform, names = link
        return lambda arguments: transform(*on_some(loss, names, arguments))

    def program(implementation, arguments):
        def loss(arguments):
            results = jaxrnn.scan(**arguments, **options, implementation=implementation)
            return sum(jnp.sin(inexact_leaves(results)[index] + 1).sum() for index in used)

        function, leaves = on_some(functools.reduce(transformed, chain, loss), wanted, arguments)
        return jax.value_and_grad(function)(leaves)

    as_autodiff(program, arguments, implementations=["auto", "xla"], tolerance=1e-4)


def test_a_second_derivative_keeps_a_surrogate_as_a_python_loop_does():
    function = FUNCTIONS["spiking"](jax.random.key(0), 8)
    inputs = function.draw_inputs(np.random.default_rng(0), (3,))

    def in_python(cell):
        carry = function.carry_fn(cell.params)
        for x in inputs:
            carry, _ = function.step_fn(cell.params, carry, x)
        return carry

    def twice(final_carry):
        gradient = jax.grad(lambda cell: jnp.sin(final_carry(cell)[0]).sum())
        return jax.jit(jax.grad(lambda cell: jnp.sin(gradient(cell).params["w_h"]).sum()))

    ours, expected = twice(lambda cell: jaxrnn.scan(cell, inputs)[0]), twice(in_python)
    assert_close(ours(function.cell()), expected(function.cell()))
