"""An NNX module around a layer."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxrnn import arguments, checks
from jaxrnn.cells import Cell, FunctionCell
from jaxrnn.engines import Implementation
from jaxrnn.layers import Layer, check_layer_type, noise_sources
from jaxrnn.modules import weights


class LayerModule(nnx.Module):
    """Holds a layer's weights as parameters, and the stream for its noise."""

    def __init__(
        self,
        layer: Layer,
        *,
        dtype: DTypeLike | None = None,
        deterministic: bool = False,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if dtype is not None:
            checks.check_floating_dtype("dtype", dtype)
        check_layer_type("layer", layer)
        layer = _map_functions(FunctionCell.traceable, layer)
        self.weights = nnx.data(jax.tree.map(_as_param, layer, is_leaf=_is_param))
        layer = arguments.as_layer(self.layer)
        # A module without noise holds no stream, so calling it changes nothing.
        noisy = rngs is not None and noise_sources(layer)
        self.rngs = stream_of(rngs, "dropout").fork() if noisy else None
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.dtype, self.deterministic = dtype, checks.boolean("deterministic", deterministic)
        self.implementation = checks.one_of(Implementation, "implementation", implementation)

    @property
    def layer(self) -> Layer:
        """The current weights as a plain layer, for `jaxrnn.scan` and `jaxrnn.step`."""
        layer = jax.tree.map(lambda param: param[...], self.weights, is_leaf=_is_param)
        return _map_functions(FunctionCell.as_given, layer)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` turn noise on and off.

        Args:
            deterministic: Whether to turn dropout and zoneout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _noise_keys(self, rngs: nnx.Rngs | nnx.RngStream | None) -> Callable[[], Array]:
        def next_key() -> Array:
            # Flax's `Bidirectional` passes a stream of its own, which is for carries.
            own = rngs is None or isinstance(rngs, nnx.RngStream)
            stream = self.rngs if own else stream_of(rngs, "dropout")
            if stream is None:
                raise ValueError(
                    f"The module holds {noise_sources(self.layer)[0]}, so it needs `rngs` for "
                    "training, or `.eval()`."
                )
            return stream()

        return next_key


def stream_of(rngs: Any, name: str) -> nnx.RngStream:
    """The named stream of the argument `rngs`."""
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(
            f"`rngs` must be an `nnx.Rngs`, got {checks.describe(rngs)}. Pass `nnx.Rngs(seed)`."
        )
    if not hasattr(rngs, name):
        raise ValueError(
            f"`rngs` needs a `{name}` stream or a default one. Pass `nnx.Rngs(seed)`, or add "
            f"`{name}=seed`."
        )
    return getattr(rngs, name)


def split_options(module_type: type, options: dict[str, Any]) -> dict[str, Any]:
    """Takes the arguments of a module's constructor out of `options`."""
    names = inspect.signature(module_type.__init__).parameters
    return {name: options.pop(name) for name in names if name in options}


def draw_layer(
    cell_type: type[Cell],
    rngs: nnx.Rngs,
    in_features: int,
    hidden_features: int,
    options: dict[str, Any],
    **form: Any,
) -> Layer:
    """A fresh layer whose weights are parameters, with their metadata."""
    metadata = {
        name: _pop_metadata(options, name.replace("_init", "_metadata"))
        for name in dict.fromkeys(weights.INITIALISERS.values())
    }

    def as_param(path: Any, boxed: Any) -> nnx.Param:
        return nnx.Param(boxed, **metadata.get(weights.INITIALISERS.get(path[-1].name, ""), {}))

    key = stream_of(rngs, "params")()
    layer = weights.draw_layer(
        cell_type, key, in_features, hidden_features, _unbox, options, **form
    )
    return jax.tree.map_with_path(as_param, layer)


def _pop_metadata(options: dict[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(metadata := options.pop(name, {}), Mapping):
        raise TypeError(
            f"`{name}` must be a dict of arguments for `nnx.Param`, got {checks.show(metadata)}. "
            "For names of mesh axes alone, wrap the initialiser in `nnx.with_partitioning`."
        )
    return metadata


def _unbox(value: Any) -> tuple[Array, weights.Box]:
    if isinstance(value, nnx.VariableMetadata):
        return value.raw_value, lambda array: dataclasses.replace(value, raw_value=array)
    return value, lambda array: array


def _is_param(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _as_param(weight: Any) -> nnx.Variable:
    if _is_param(weight):
        return weight
    kind = nnx.Param if weights.is_trained(weight) else nnx.Variable
    return kind(jnp.asarray(weight))


def _map_functions(change: Callable[[FunctionCell], FunctionCell], layer: Layer) -> Layer:
    def is_part(node: Any) -> bool:
        return isinstance(node, FunctionCell | nnx.Variable)

    return jax.tree.map(
        lambda node: change(node) if isinstance(node, FunctionCell) else node,
        layer,
        is_leaf=is_part,
    )
