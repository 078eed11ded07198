"""A Linen module around a layer, whose weights it keeps as nested dicts."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import errors, linen, traverse_util
from flax.core import meta
from jax import Array
from jax.typing import DTypeLike

from jaxrnn import checks
from jaxrnn.engines import Implementation
from jaxrnn.layers import Layer


class LayerModule(linen.Module):
    """Owns the parameter `weights`, which mirrors a layer.

    Attributes:
        dtype: What inputs are cast to, and so the dtype of the products and the outputs. By
            default, as in Flax, the wider of the dtypes of the inputs and the weights.
        deterministic: Whether to turn noise off, unless a call says. Noise needs a `dropout` key.
        implementation: As for `jaxrnn.scan`.
    """

    _: KW_ONLY
    dtype: DTypeLike | None = None
    deterministic: bool = False
    implementation: Implementation = "auto"

    @linen.nowrap
    def _first_layer(self, key: Array, in_features: int) -> Layer:
        """The layer at initialisation. Its weights may be boxed."""
        raise NotImplementedError

    @linen.nowrap
    def _form(self, in_features: int) -> Layer:
        """That layer, with a shape and a dtype in place of each weight."""
        boxed = jax.eval_shape(lambda: self._first_layer(jax.random.key(0), in_features))
        return jax.tree.unflatten(jax.tree.structure(boxed, _is_boxed), jax.tree.leaves(boxed))

    @linen.nowrap
    def layer_from(self, params: Any) -> Layer:
        """A plain layer for `jaxrnn.scan` and `jaxrnn.step`, given this module's `params`."""
        weights = meta.unbox(params.get("weights")) if isinstance(params, Mapping) else None
        stored: Any = traverse_util.flatten_dict(weights) if isinstance(weights, Mapping) else {}
        # The first path in order is in the bottom layer, which reads the inputs.
        bottom = min((path for path in stored if path[-1] == "w_x"), default=None)
        if bottom is None:
            got = f"the keys {list(params)}" if isinstance(params, Mapping) else checks.show(params)
            raise ValueError(
                "`params` must be this module's own, with its `w_x` in nested dicts under "
                f"`weights`, got {got}. "
                'Pass `variables["params"]`, or `variables["params"][name]` for a submodule.'
            )
        named, structure = jax.tree.flatten_with_path(self._form(stored[bottom].shape[0]))
        expected = {_names(path): leaf.shape for path, leaf in named}
        shapes = {path: weight.shape for path, weight in stored.items()}
        if wrong := sorted(p for p in expected | shapes if expected.get(p) != shapes.get(p)):
            wanted, got = (side.get(wrong[0], "absent") for side in (expected, shapes))
            raise ValueError(
                f"This {type(self).__name__} needs the parameter `weights/{'/'.join(wrong[0])}` to "
                f"be {wanted}, but it is {got}. Make the module with the options it was saved with."
            )
        return structure.unflatten(map(stored.get, expected))

    @linen.nowrap
    def _layer(self, inputs: Any) -> Layer:
        """The current layer. Only a compact method may call this."""
        in_features = checks.as_array("inputs", inputs).shape[-1:]
        if not in_features:
            raise ValueError("`inputs` must have an axis of features, got one number.")
        if self.has_variable("params", "weights"):
            return self.layer_from(self.variables["params"])

        def draw(key: Array) -> dict[str, Any]:
            named = jax.tree.leaves_with_path(self._first_layer(key, *in_features), _is_boxed)
            return traverse_util.unflatten_dict({_names(path): leaf for path, leaf in named})

        return self.layer_from({"weights": self.param("weights", draw)})

    @linen.nowrap
    def _next_key(self) -> Array:
        try:
            return self.make_rng("dropout")
        except errors.InvalidRngError:
            raise errors.InvalidRngError(
                f"This {type(self).__name__} has dropout or zoneout, so it needs "
                '`rngs={"dropout": key}` for training, or `deterministic=True` for evaluation.'
            ) from None


def _is_boxed(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
