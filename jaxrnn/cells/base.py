"""What every cell has, and the protocol between a cell and the engines that run it."""

import abc
import pkgutil
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxrnn.cells.activations import Activation
from jaxrnn.checks import check_key, positive_int
from jaxrnn.pytree import Pytree, option

Carry = Any
"""A pytree of arrays, each `[*batch, width]`."""

Gates = tuple[Array, ...]
"""One array per block of a product's columns. Never joined, so engines choose their layout."""

_LECUN_NORMAL = initializers.lecun_normal()
_ORTHOGONAL = initializers.orthogonal()


class Product(NamedTuple):
    """Names the product `value @ weight + bias`, for some blocks of the weight's columns.

    Attributes:
        weight: The name of the cell's matrix.
        bias: The name of the cell's bias, which may hold `None`.
        blocks: The blocks that take part.
        of: How many blocks of equal width the matrix has.
    """

    weight: str
    bias: str
    blocks: range
    of: int

    def block_width(self, cell: "Cell") -> int:
        """The number of columns in one block."""
        return getattr(cell, self.weight).shape[-1] // self.of

    def columns(self, cell: "Cell") -> slice:
        """The columns of the weight and of the bias that take part."""
        width = self.block_width(cell)
        return slice(self.blocks.start * width, self.blocks.stop * width)

    def parameters(self, cell: "Cell") -> tuple[Array, Array | None]:
        """The weight and the bias, cut to those columns."""
        weight, bias = getattr(cell, self.weight), getattr(cell, self.bias)
        columns = self.columns(cell)
        return weight[:, columns], None if bias is None else bias[columns]


class Weights(Protocol):
    """How a cell reaches its weights. The engine provides this, and so owns every product."""

    def dot(self, product: Product, value: Array) -> Gates:
        """Returns `value @ weight + bias`."""
        ...

    def dot_t(self, product: Product, value: Array, d_result: Gates) -> Array:
        """The backward of `dot`: returns `d_value`, and notes the gradients of weight and bias."""
        ...


class Cell(Pytree, abc.ABC):
    """A recurrent cell: an immutable pytree whose leaves are its weights.

    The methods that engines call (`forward`, `backward`, `carry_features`) are provisional.

    Attributes:
        w_x: Input weights, one block of columns per gate.
        w_h: Recurrent weights, in the same order.
        b_x: Bias of the input product, or `None`.
        b_h: Bias of the recurrent product, or `None`.
        activation_fn: Any elementwise function.
    """

    num_gates: ClassVar[int]

    w_x: Float[Array, "features gates*hidden"]
    w_h: Float[Array, "hidden gates*hidden"]
    b_x: Float[Array, " gates*hidden"] | None = None
    b_h: Float[Array, " gates*hidden"] | None = None
    activation_fn: Activation = option(default=jnp.tanh)

    def __post_init__(self) -> None:
        for name in ("w_x", "w_h", "b_x", "b_h"):
            if (value := getattr(self, name)) is not None:
                weight = jnp.asarray(value)
                if not jnp.issubdtype(weight.dtype, jnp.inexact):
                    weight = weight.astype(jnp.float32)
                vars(self)[name] = weight
        self.check()

    # JAX's own functions neither pickle nor survive `deepcopy` as themselves, so they go by name.

    def __getstate__(self) -> dict[str, Any]:
        return {name: _public_name(value) or value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            by_name = name.endswith("_fn") and isinstance(value, str)
            vars(self)[name] = pkgutil.resolve_name(value) if by_name else value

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
            kernel_init: Draws `w_x`, as one matrix.
            recurrent_kernel_init: Draws `w_h`, one square block per gate.
            bias_init: Draws the biases.
            use_bias: Whether the cell has `b_x`, and `b_h` where it adds something to `b_x`.
            param_dtype: The dtype of the weights.
            **options: The cell's options, such as `activation_fn`.
        """
        check_key(key)
        features = positive_int("in_features", in_features)
        hidden = positive_int("hidden_features", hidden_features)
        if not jnp.issubdtype(param_dtype, jnp.floating):
            raise TypeError(f"`param_dtype` must be floating, got {jnp.dtype(param_dtype)}.")
        columns = cls.num_gates * hidden
        dtype = jnp.promote_types(param_dtype, jnp.float32)  # QR has no 16-bit form.
        key_w_x, key_b_x, key_b_h, *gate_keys = jax.random.split(key, 3 + cls.num_gates)

        blocks = [recurrent_kernel_init(k, (hidden, hidden), dtype) for k in gate_keys]
        weights = {
            "w_x": kernel_init(key_w_x, (features, columns), dtype),
            "w_h": jnp.concatenate(blocks, axis=1),
        }
        if use_bias:
            weights["b_x"] = bias_init(key_b_x, (columns,), dtype)
        if use_bias and cls._needs_recurrent_bias(options):
            weights["b_h"] = bias_init(key_b_h, (columns,), dtype)
        return cls(**{name: w.astype(param_dtype) for name, w in weights.items()}, **options)

    @classmethod
    def _needs_recurrent_bias(cls, options: dict[str, Any]) -> bool:
        return False

    @property
    def in_features(self) -> int:
        """Width of an input frame."""
        return self.w_x.shape[-2]

    @property
    def hidden_features(self) -> int:
        """Width of one gate."""
        return self.w_h.shape[-1] // self.num_gates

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

    @abc.abstractmethod
    def forward(self, weights: Weights, carry: Carry, from_x: Gates) -> tuple[Carry, Array, Any]:
        """Advances one step, given the input product. Returns `(carry, output, residuals)`."""

    @abc.abstractmethod
    def backward(
        self, weights: Weights, residuals: Any, d_carry: Carry, d_output: Array
    ) -> tuple[Carry, Gates]:
        """Pulls cotangents back through `forward`. Returns `(d_carry, d_from_x)`."""

    def check(self) -> None:
        """Raises unless the weights fit one another and the options make sense."""
        for name, value in vars(self).items():
            if name.endswith("_fn") and not callable(value):
                raise TypeError(f"`{name}` must be a function such as `jnp.tanh`, got {value!r}.")
        for name in ("w_x", "w_h"):
            if jnp.ndim(getattr(self, name)) != 2 or not jnp.size(getattr(self, name)):
                raise ValueError(
                    f"`{name}` must be a matrix, got shape {jnp.shape(getattr(self, name))}. Join "
                    "the gates along axis 1; run a stack of cells with `jax.vmap`."
                )

        hidden, gates = min(self.w_h.shape), self.num_gates
        columns = gates * hidden
        self._check_weight("w_h", f"(hidden, {gates}*hidden)", (hidden, columns))
        self._check_weight("w_x", f"(features, {gates}*hidden)", (self.in_features, columns))
        self._check_weight("b_x", f"({gates}*hidden,)", (columns,))
        self._check_weight("b_h", f"({gates}*hidden,)", (columns,))

    def _check_weight(self, name: str, layout: str, expected: tuple[int, ...]) -> None:
        weight = getattr(self, name)
        if weight is None:
            return
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            raise TypeError(f"`{name}` must be real and floating, got {weight.dtype}.")
        if weight.shape == expected:
            return
        if weight.ndim == len(expected) == 2 and weight.shape[0] == expected[1]:
            fix = f"This looks like PyTorch's layout: pass `{name}.T`."
        else:
            fix = f"{type(self).__name__} joins {self.num_gates} gate(s) along the last axis."
        raise ValueError(
            f"`{name}` must have shape {layout} = {expected}, got {weight.shape}. {fix}"
        )


def _public_name(value: Any) -> str | None:
    name = getattr(value, "__name__", "")
    homes = [module for module in (jax.nn, jnp) if name and getattr(module, name, None) is value]
    return f"{homes[0].__name__}:{name}" if homes else None
