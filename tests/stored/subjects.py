"""The cells, layers and modules that are stored, and how each kind is saved and run.

An archive names its subjects, so never change or remove one. For a new option, add a new subject.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxrnn
import jaxrnn.linen
import jaxrnn.nnx
from jaxrnn.interop import OnnxLSTMCell
from jaxrnn.interop.activations import Clipped, Formula

INPUTS = np.sin(np.arange(24, dtype=np.float32)).reshape(2, 4, 3)
LENGTHS = np.array([4, 3])
KEY = jax.random.key(0)

# Initialisers that are quick, and that pickle. `filled` replaces what they draw.
ZEROS = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], jax.nn.initializers.zeros)
NOISE = {"recurrent_dropout": 0.25, "zoneout": 0.125}
LSTM = {"peephole": True, "proj_features": 2, "forget_bias": 0.5, "cell_clip": 0.25}
FUNCTIONS = {"activation_fn": jax.nn.soft_sign, "gate_fn": jax.nn.hard_sigmoid}
DEEP = {"num_layers": 2, "bidirectional": True, "dropout": 0.25}
CALLS = {"return_carry": True, "reverse": True, "keep_order": False, "checkpoint_every": 2}


@dataclasses.dataclass
class Plain:
    """`value` is what a user pickles, and `state` what they give to Orbax."""

    value: Any

    @property
    def state(self):
        return self.value

    def with_state(self, state):
        return Plain(state)

    def run(self, deterministic):
        noise = {"key": KEY, "deterministic": deterministic}
        return jaxrnn.scan(self.value, INPUTS, seq_lengths=LENGTHS, **noise)


class NNX(Plain):
    @property
    def state(self):
        return nnx.state(self.value)

    def with_state(self, state):
        return NNX(nnx.merge(nnx.graphdef(self.value), state))

    def run(self, deterministic):
        module = nnx.clone(self.value)  # A call advances its stream of keys.
        if isinstance(module, nnx.RNNCellBase):
            carry = module.initialize_carry(INPUTS[:, 0].shape, nnx.Rngs(0))
            return module(carry, INPUTS[:, 0], deterministic=deterministic)
        return module(INPUTS, deterministic=deterministic)


class Linen(Plain):
    """`value` is a module and its variables."""

    @classmethod
    def of(cls, module):
        return cls((module, module.init(KEY, *cls._arguments(module), deterministic=True)))

    @staticmethod
    def _arguments(module):
        if hasattr(module, "initialize_carry"):
            return module.initialize_carry(KEY, INPUTS[:, 0].shape), INPUTS[:, 0]
        return (INPUTS,)

    @property
    def state(self):
        return self.value[1]

    def with_state(self, state):
        return Linen((self.value[0], state))

    def run(self, deterministic):
        (module, variables), noise = self.value, {"deterministic": deterministic}
        return module.apply(variables, *self._arguments(module), rngs={"dropout": KEY}, **noise)


def filled(subject, seed):
    """The subject with random weights, its biases and peepholes included."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.asarray(rng.normal(0, 0.5, leaf.shape).astype(leaf.dtype))

    return subject.with_state(jax.tree.map(draw, subject.state))


def cell(kind, features=3, **options):
    return kind.init(KEY, features, 3, **ZEROS, **options)


def with_both_biases(cell):
    return dataclasses.replace(cell, b_h=cell.b_x)


def forward_stack():
    return jaxrnn.Stack([cell(jaxrnn.GRUCell), cell(jaxrnn.LSTMCell)], dropout=0.25)


def nested():
    both = jaxrnn.Bidirectional(cell(jaxrnn.GRUCell), cell(jaxrnn.LSTMCell))
    return jaxrnn.Stack([both, jaxrnn.Reversed(cell(jaxrnn.ElmanCell, 6))], dropout=0.25)


def imported():
    """What `from_onnx` makes of an LSTM with a `clip` and activations that have parameters."""
    return cell(
        OnnxLSTMCell,
        peephole=True,
        gate_fn=Clipped(Formula("HardSigmoid", (0.2, 0.5)), 0.75),
        activation_fn=Clipped(jnp.tanh, 0.75),
        output_fn=Formula("ScaledTanh", (1.5, 0.5)),
    )


LAYERS = {
    "elman": lambda: cell(jaxrnn.ElmanCell),
    "gru": lambda: cell(jaxrnn.GRUCell),
    "lstm": lambda: cell(jaxrnn.LSTMCell),
    "lstm_without_bias": lambda: cell(jaxrnn.LSTMCell, use_bias=False, param_dtype=jnp.bfloat16),
    "elman_with_options": lambda: with_both_biases(
        cell(jaxrnn.ElmanCell, activation_fn=jax.nn.relu, **NOISE)
    ),
    "gru_with_options": lambda: with_both_biases(
        cell(jaxrnn.GRUCell, reset_after=False, **FUNCTIONS, **NOISE)
    ),
    "lstm_with_options": lambda: with_both_biases(
        cell(jaxrnn.LSTMCell, **LSTM, **FUNCTIONS, **NOISE | {"zoneout": (0.125, 0.25)})
    ),
    "onnx_lstm": imported,
    "reversed": lambda: jaxrnn.Reversed(cell(jaxrnn.GRUCell)),
    "bidirectional": lambda: jaxrnn.Bidirectional(cell(jaxrnn.GRUCell), cell(jaxrnn.LSTMCell)),
    "stack": nested,
}
# Each is a class that both frameworks have, its layer if it takes one, and its options.
MODULES = {
    "elman": ("Elman", None, {"use_bias": False, "time_major": True, "implementation": "xla"}),
    "gru": ("GRU", None, DEEP),
    "lstm": ("LSTM", None, LSTM | NOISE | CALLS),
    "elman_cell": ("ElmanCell", None, {"dtype": jnp.float32}),
    "gru_cell": ("GRUCell", None, {"reset_after": False, **NOISE}),
    "lstm_cell": ("LSTMCell", None, {"carry_init": jax.nn.initializers.ones}),
    "recurrent": ("Recurrent", nested, {}),
    "recurrent_cell": ("RecurrentCell", forward_stack, {}),
}
NAMES = [*LAYERS, *(f"{framework}.{name}" for framework in ("nnx", "linen") for name in MODULES)]


def make(name):
    """The subject as today's code makes it, with weights that mean nothing."""
    if name in LAYERS:
        return Plain(LAYERS[name]())
    framework, _, name = name.partition(".")
    kind, layer, options = MODULES[name]
    options = options if layer else options | ZEROS
    if framework == "linen":
        return Linen.of(getattr(jaxrnn.linen, kind)(layer() if layer else 3, **options))
    arguments = (layer(),) if layer else (3, 3)
    return NNX(getattr(jaxrnn.nnx, kind)(*arguments, rngs=nnx.Rngs(0), **options))
