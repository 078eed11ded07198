"""What every cell has: weights, options, and the checks of both."""

import abc
import inspect
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxrnn import checks
from jaxrnn.cells.activations import Activation
from jaxrnn.cells.protocol import Carry, Gates, Product, Weights
from jaxrnn.pytree import Pytree, field_names, option

Shapes = dict[str, tuple[int, ...]]

_LECUN_NORMAL = initializers.lecun_normal()
_ORTHOGONAL = initializers.orthogonal()


class Cell(Pytree, abc.ABC):
    """A recurrent cell: an immutable pytree whose leaves are its weights.

    For a cell of your own, subclass this, set `num_gates` and write `forward`. Each further field
    is a weight, unless it is declared with `jaxrnn.option`. What a subclass overrides (`forward`,
    `backward`, `carry_features`, `out_features`) is provisional.

    Attributes:
        w_x: Input weights, one block of columns per gate.
        w_h: Recurrent weights, in the same order.
        b_x: Bias of the input product, or `None`.
        b_h: Bias of the recurrent product, or `None`.
        activation_fn: Any elementwise function.
        recurrent_dropout: The rate of dropout on what is multiplied by `w_h`. Each row has one
            mask for the whole call.
        zoneout: The probability that a value of the carry keeps its old value in a step: one
            number, or one for each array of the carry. A deterministic call mixes old and new in
            that proportion. An output that is part of the carry is the part after zoneout.

    Examples:
        >>> import jaxrnn
        >>> class Leaky(jaxrnn.Cell):
        ...     num_gates = 1
        ...     def forward(self, weights, carry, from_x):
        ...         (x,), (h,) = from_x, weights.dot(self.recurrent_product, carry)
        ...         carry = 0.5 * carry + jax.nn.relu(x + h)
        ...         return carry, carry
        >>> jaxrnn.scan(Leaky([[1.0]], [[0.0]]), [[4.0], [1.0]])[1].tolist()
        [[4.0], [3.0]]
    """

    num_gates: ClassVar[int]
    _reads_input: ClassVar[bool] = False  # Whether `from_x` ends with the input itself.

    w_x: Float[Array, "features gates*hidden"]
    w_h: Float[Array, "hidden gates*hidden"]
    b_x: Float[Array, " gates*hidden"] | None = None
    b_h: Float[Array, " gates*hidden"] | None = None
    activation_fn: Activation = option(default=jnp.tanh)
    recurrent_dropout: float = option(default=0.0)
    zoneout: float | tuple[float, ...] = option(default=0.0)

    def __post_init__(self) -> None:
        for name in field_names(self, static=False):
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = _as_weight(name, value)
        self.check()
        self._check_functions()
        vars(self).update(
            recurrent_dropout=checks.dropout_rate("recurrent_dropout", self.recurrent_dropout),
            zoneout=_as_zoneout(self.zoneout, len(jax.tree.leaves(self.carry_features))),
        )

    @classmethod
    def init(
        cls,
        key: Array,
        in_features: int,
        hidden_features: int,
        *,
        kernel_init: initializers.Initializer = _LECUN_NORMAL,
        recurrent_kernel_init: initializers.Initializer = _ORTHOGONAL,
        bias_init: initializers.Initializer = initializers.zeros,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        **options: Any,
    ) -> Self:
        """Makes a cell with fresh weights.

        Args:
            key: A JAX random key.
            in_features: Width of an input frame.
            hidden_features: Width of the state.
            kernel_init: Draws `w_x`, and any other matrix but `w_h`, in one piece.
            recurrent_kernel_init: Draws `w_h`, one block per gate.
            bias_init: Draws the biases.
            use_bias: Whether the cell has `b_x`, and `b_h` where it adds something to `b_x`.
            param_dtype: The dtype of the weights.
            **options: The cell's options, such as `activation_fn`, and any weight to take as given.
        """
        cls._check_class()
        checks.check_key(key)
        checks.check_floating_dtype("param_dtype", param_dtype)
        features = checks.positive_int("in_features", in_features)
        hidden = checks.positive_int("hidden_features", hidden_features)
        use_bias = checks.boolean("use_bias", use_bias)
        shapes, given = cls._weights_to_draw(features, hidden, options)
        known = [*inspect.signature(cls).parameters, *inspect.signature(Cell.init).parameters]
        checks.check_known_options(cls.__name__, given, set(known) - {"options"})
        dtype = jnp.promote_types(param_dtype, jnp.float32)  # QR has no 16-bit form.
        key_w_x, key_b_x, key_b_h, *gate_keys = jax.random.split(key, 3 + cls.num_gates)

        weights = {}
        for index, (name, shape) in enumerate(shapes.items()):
            if name == "w_h":
                block = shape[0], hidden
                blocks = [
                    checks.draw("recurrent_kernel_init", recurrent_kernel_init, k, block, dtype)
                    for k in gate_keys
                ]
                weights[name] = jnp.concatenate(blocks, axis=1)
            elif name not in ("b_x", "b_h"):
                own_key = key_w_x if name == "w_x" else jax.random.fold_in(key_w_x, index)
                weights[name] = checks.draw("kernel_init", kernel_init, own_key, shape, dtype)
            elif use_bias:
                own_key = key_b_x if name == "b_x" else key_b_h
                weights[name] = checks.draw("bias_init", bias_init, own_key, shape, dtype)
        cell = cls(**weights | given)
        return jax.tree.map(lambda weight: weight.astype(param_dtype), cell)

    @classmethod
    def _weights_to_draw(
        cls, features: int, hidden: int, options: dict[str, Any]
    ) -> tuple[Shapes, dict[str, Any]]:
        """The shapes that `init` draws, and the constructor's other arguments."""
        columns = cls.num_gates * hidden
        shapes = {"w_x": (features, columns), "w_h": (hidden, columns), "b_x": (columns,)}
        if not cls._has_recurrent_weights():
            del shapes["w_h"]
        return shapes, options

    @classmethod
    def _has_recurrent_weights(cls) -> bool:
        return getattr(cls, "w_h", ...) is not None  # A subclass may declare `w_h: None = None`.

    @property
    def in_features(self) -> int:
        """Width of an input frame."""
        return self.w_x.shape[-2]

    @property
    def hidden_features(self) -> int:
        """Width of one gate."""
        return self.w_x.shape[-1] // self.num_gates

    @property
    def out_features(self) -> int:
        """Width of an output frame."""
        return self.hidden_features

    @property
    def carry_features(self) -> Any:
        """A pytree like the carry, holding the width of each of its arrays."""
        return self.hidden_features

    @property
    def input_product(self) -> Product:
        """`x @ w_x + b_x`. It needs no carry, so engines compute it for many steps at once."""
        return Product("w_x", "b_x", range(self.num_gates), of=self.num_gates)

    @property
    def recurrent_product(self) -> Product:
        """`h @ w_h + b_h`."""
        return Product("w_h", "b_h", range(self.num_gates), of=self.num_gates)

    @abc.abstractmethod
    def forward(self, weights: Weights, carry: Carry, from_x: Gates) -> tuple[Any, ...]:
        """Advances one row by one step, given the input product. No array has a batch axis.

        Returns:
            `(carry, output)`, and then the residuals if the class has a `backward`.
        """

    def backward(
        self, weights: Weights, residuals: Any, d_carry: Carry, d_output: Array
    ) -> tuple[Carry, Gates]:
        """Pulls cotangents back through `forward`. Returns `(d_carry, d_from_x)`.

        A class that writes a `forward` and not this gets `jax.vjp` of its `forward`.
        """
        raise NotImplementedError

    def check(self) -> None:
        """Raises unless the weights fit one another."""
        self._check_class()
        for name in ("w_x", "w_h") if self._has_recurrent_weights() else ("w_x",):
            check_matrix(self, name)
        self._check_shapes()

    def _check_functions(self) -> None:
        # A user's own `forward` may use its functions in any way.
        built_in = (self.forward.__module__ or "").startswith("jaxrnn.")
        for name in field_names(self, static=True):
            value = getattr(self, name)
            if built_in and name in ("activation_fn", "gate_fn"):
                checks.check_activation(name, value, self.hidden_features)
            elif name.endswith("_fn"):
                checks.check_function(name, value)

    @classmethod
    def _check_class(cls) -> None:
        if not hasattr(cls, "num_gates"):
            raise TypeError(
                f"{cls.__name__} must set `num_gates`, the number of blocks of columns in `w_x`."
            )

    def _check_shapes(self) -> None:
        hidden = self.hidden_features if self.w_h is None else min(self.w_h.shape)
        self._check_gate_weights("hidden", hidden, hidden)

    def _check_gate_weights(self, rows_name: str, rows: int, hidden: int) -> None:
        gates, columns = f"{self.num_gates}*hidden", self.num_gates * hidden
        fix = f"{type(self).__name__} joins {self.num_gates} gate(s) along the last axis."
        checks.check_shape("w_h", self.w_h, f"({rows_name}, {gates})", (rows, columns), fix)
        checks.check_shape(
            "w_x", self.w_x, f"(features, {gates})", (self.in_features, columns), fix
        )
        checks.check_shape("b_x", self.b_x, f"({gates},)", (columns,), fix)
        checks.check_shape("b_h", self.b_h, f"({gates},)", (columns,), fix)


def check_matrix(cell: Cell, name: str) -> None:
    """Raises unless this weight has two axes, and neither is empty."""
    if len(shape := getattr(getattr(cell, name), "shape", ())) != 2 or 0 in shape:
        fix = "Join the gates along axis 1; run a stack of cells with `jax.vmap`."
        if not shape:
            fix = f"For fresh weights, call `{type(cell).__name__}.init(key, in_features, "
            fix += "hidden_features)`."
        raise ValueError(f"`{name}` must be a matrix, got shape {shape}. {fix}")


def _as_weight(name: str, value: Any) -> Array:
    if isinstance(value, bool | str) or callable(value) or checks.is_key(value):
        raise TypeError(
            f"`{name}` is a weight, so it must be an array, got {checks.show(value)}. Make fresh "
            "weights with `init`; in a cell of your own, declare a setting with "
            "`jaxrnn.option(default=...)`."
        )
    return checks.as_floats(name, value)


def _as_zoneout(value: Any, arrays: int) -> float | tuple[float, ...]:
    several = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
    rates = tuple(checks.finite_number("zoneout", rate) for rate in (value if several else [value]))
    if several and len(rates) != arrays:
        raise ValueError(
            f"`zoneout` must be one number, or one for each of the carry's {arrays} array(s), got "
            f"{value!r}."
        )
    if not all(0 <= rate <= 1 for rate in rates):
        raise ValueError(
            f"`zoneout` is the probability of keeping an old value, in [0, 1], got {value!r}."
        )
    return rates if several else rates[0]
