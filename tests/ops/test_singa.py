import jax
import numpy as np

from jaxrnn.ops import singa_gru_step
from tests import vectors
from tests.oracle import sigmoid

PARAMETERS = [f"weight_{gate}_{side}" for side in ("hx", "hh") for gate in "zrc"]
PARAMETERS += [f"bias_{gate}" for gate in "zrc"]


def parameters_of(file):
    return [key for key in PARAMETERS if key in file]


def singas_error(file, src, context, grad):
    """What SINGA's gradient of `context` has too much."""
    z = sigmoid(src @ file["weight_z_hx"].T + context @ file["weight_z_hh"].T + file["bias_z"])
    return z - grad * z


@vectors.each_file("singa", "gru_step*")
def test_a_step(name):
    file = vectors.load("singa", name)
    file["data_grad"] = file["grad"]

    def step(src, *parameters):
        return singa_gru_step(src, file.get("context"), *parameters)

    vectors.check(step, file, ["src", *parameters_of(file)], ["data"], "{}_grad")


def context_gradient(file):
    parameters = [file[key] for key in parameters_of(file)]
    _, pull_back = jax.vjp(lambda h: singa_gru_step(file["src"], h, *parameters), file["context"])
    return pull_back(file["grad"])[0]


def test_singa_adds_z_to_the_context_gradient_where_grad_times_z_belongs():
    file = vectors.load("singa", "gru_step")
    error = singas_error(file, file["src"], file["context"], file["grad"])
    assert np.abs(error).max() > 0.5
    vectors.assert_matches(context_gradient(file), file["context_grad_as_computed"] - error)


def test_the_two_agree_for_a_cotangent_of_ones():
    file = vectors.load("singa", "gru_step_no_bias_unit_grad")
    vectors.assert_matches(context_gradient(file), file["context_grad_as_computed"])


@vectors.each_file("singa", "gru_chain*")
def test_a_chain(name):
    file = vectors.load("singa", name)
    data = [file.get("context")]
    for src in file["src"]:
        data.append(singa_gru_step(src, data[-1], *map(file.get, PARAMETERS)))
    vectors.assert_matches(np.stack(data[1:]), file["data"])


def test_that_one_error_explains_every_gradient_of_a_chain():
    file = vectors.load("singa", "gru_chain")
    parameters, contexts = [file[key] for key in PARAMETERS], [file["context"], *file["data"]]
    d_context, d_srcs, totals = 0, [], 0
    for t in reversed(range(len(file["src"]))):
        operands, grad = (file["src"][t], contexts[t]), file["grad"][t] + d_context
        d_src, d_context, *d_parameters = jax.vjp(singa_gru_step, *operands, *parameters)[1](grad)
        d_context += singas_error(file, *operands, grad)
        d_srcs.insert(0, d_src)
        totals = jax.tree.map(np.add, totals, d_parameters) if totals else d_parameters
    expected = [file[f"{key}_grad_as_computed"] for key in ["src", "context", *PARAMETERS]]
    vectors.assert_matches([np.stack(d_srcs), d_context, *totals], expected)
