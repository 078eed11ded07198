"""Where a Linen module gets its first weights: drawn afresh from its fields, or a given layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import meta
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxrnn import cells, checks
from jaxrnn.cells.activations import Activation
from jaxrnn.layers import Layer, check_layer
from jaxrnn.linen.base import LayerModule, unboxed
from jaxrnn.modules import weights


def _for_cell(default: Any = None) -> Any:
    """Declares an argument of the cell's `init`. `None` leaves it at the default there."""
    return dataclasses.field(default=default, kw_only=True, metadata={"for_cell": True})


class Fresh(LayerModule):
    """`features` is the width of the state. The other fields are as for the cell's `init`."""

    _cell_type: ClassVar[type[cells.Cell]]

    features: int
    kernel_init: Initializer | None = _for_cell()
    recurrent_kernel_init: Initializer | None = _for_cell()
    bias_init: Initializer | None = _for_cell()
    use_bias: bool = _for_cell(True)
    param_dtype: DTypeLike = _for_cell(jnp.float32)
    activation_fn: Activation | None = _for_cell()
    recurrent_dropout: float = _for_cell(0.0)
    zoneout: float | tuple[float, ...] = _for_cell(0.0)

    def __post_init__(self) -> None:
        checks.positive_int("features", self.features)
        if isinstance(self.parent, int):  # Linen's second positional argument.
            raise TypeError(
                f"A Linen {type(self).__name__} takes one size, `features`, which is the width of "
                f"its state; got {self.features} and {self.parent}. The inputs give their own."
            )
        super().__post_init__()

    @linen.nowrap
    def _first_layer(self, key: Array, inputs: Any) -> Layer:
        if not (shape := checks.as_array("inputs", inputs).shape):
            raise ValueError("`inputs` must have an axis of features, got one number.")
        return self._draw(key, shape[-1])

    @linen.nowrap
    def _form(self, stored: Mapping[tuple[str, ...], Any]) -> Layer | None:
        # The first path in order is in the bottom layer, which reads the inputs.
        bottom = min((path for path in stored if path[-1] == "w_x"), default=None)
        return None if bottom is None else self._form_for(stored[bottom].shape[:1])

    @linen.nowrap
    def _form_for(self, input_shape: tuple[int, ...]) -> Layer:
        return unboxed(jax.eval_shape(lambda: self._draw(jax.random.key(0), input_shape[-1])))

    @linen.nowrap
    def _draw(self, key: Array, in_features: int, **form: Any) -> Layer:
        names = [field.name for field in dataclasses.fields(self) if "for_cell" in field.metadata]
        options = {name: value for name in names if (value := getattr(self, name)) is not None}
        return weights.draw_layer(
            self._cell_type, key, in_features, self.features, _unbox, options, **form
        )


class FreshElman(Fresh):
    _cell_type = cells.ElmanCell


class FreshGRU(Fresh):
    _cell_type = cells.GRUCell

    gate_fn: Activation | None = _for_cell()
    reset_after: bool = _for_cell(True)


class FreshLSTM(Fresh):
    _cell_type = cells.LSTMCell

    gate_fn: Activation | None = _for_cell()
    peephole: bool = _for_cell(False)
    proj_features: int | None = _for_cell()
    forget_bias: float = _for_cell(0.0)
    cell_clip: float | None = _for_cell()


class Given(LayerModule):
    """`layer` holds the weights that `init` starts from."""

    layer: Layer

    @linen.nowrap
    def _first_layer(self, key: Array, inputs: Any) -> Layer:
        return self.layer

    @linen.nowrap
    def _form(self, stored: Mapping[tuple[str, ...], Any]) -> Layer:
        return self._form_for(())

    @linen.nowrap
    def _form_for(self, input_shape: tuple[int, ...]) -> Layer:
        check_layer("layer", self.layer)
        return unboxed(self.layer)


def _unbox(value: Any) -> tuple[Array, weights.Box]:
    if isinstance(value, meta.AxisMetadata):
        (array,) = jax.tree.leaves(value)  # `unbox` would shard one gate as if it were all.
        return array, value.replace_boxed
    return value, lambda array: array
