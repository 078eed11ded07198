"""A Linen module around a layer, whose weights it keeps as nested dicts."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen, traverse_util
from flax.core import meta
from jax import Array
from jax.typing import DTypeLike

from jaxrnn import checks
from jaxrnn.engines import Implementation
from jaxrnn.layers import Layer
from jaxrnn.modules.weights import is_trained


class LayerModule(linen.Module):
    """Owns the parameter `weights`, which mirrors a layer.

    Attributes:
        dtype: What inputs are cast to, and so the dtype of the products and the outputs. By
            default, as in Flax, the wider of the dtypes of the inputs and the weights; a
            `FunctionCell` gets its inputs as they are.
        deterministic: Whether to turn noise off, unless a call says. Noise needs a `dropout` key.
        implementation: As for `jaxrnn.scan`.
    """

    _: KW_ONLY
    dtype: DTypeLike | None = None
    deterministic: bool = False
    implementation: Implementation = "auto"

    @linen.nowrap
    def _first_layer(self, key: Array, inputs: Any) -> Layer:
        """The layer at initialisation, for these inputs. Its weights may be boxed."""
        raise NotImplementedError

    @linen.nowrap
    def _form_for(self, input_shape: tuple[int, ...]) -> Layer:
        """That layer, unboxed. A `Cell` may have a shape and a dtype in place of each weight."""
        raise NotImplementedError

    @linen.nowrap
    def _form(self, stored: Mapping[tuple[str, ...], Any]) -> Layer | None:
        """The same for some stored weights, unless they say too little of the inputs."""
        raise NotImplementedError

    @linen.nowrap
    def layer_from(self, params: Any) -> Layer:
        """A plain layer for `jaxrnn.scan` and `jaxrnn.step`, given this module's `params`."""
        weights = meta.unbox(params.get("weights")) if isinstance(params, Mapping) else None
        stored: Any = traverse_util.flatten_dict(weights) if isinstance(weights, Mapping) else {}
        form = self._form(stored)
        expected = {path: jnp.shape(weight) for path, weight in _trained(form).items()}
        if form is None or (expected and not stored):
            got = f"the keys {list(params)}" if isinstance(params, Mapping) else checks.show(params)
            raise ValueError(
                f"`params` must be this module's own, with dicts under `weights`, got {got}. "
                'Pass `variables["params"]`, or `variables["params"][name]` for a submodule.'
            )
        shapes = {path: jnp.shape(weight) for path, weight in stored.items()}
        if wrong := sorted(p for p in expected | shapes if expected.get(p) != shapes.get(p)):
            wanted, got = (side.get(wrong[0], "absent") for side in (expected, shapes))
            raise ValueError(
                f"This {type(self).__name__} needs the parameter `weights/{'/'.join(wrong[0])}` to "
                f"be {wanted}, but it is {got}. Make the module with the options it was saved with."
            )
        return jax.tree.map_with_path(lambda path, leaf: stored.get(_names(path), leaf), form)

    @linen.nowrap
    def _layer(self, inputs: Any) -> Layer:
        """The current layer. Only a compact method may call this."""
        if self.has_variable("params", "weights"):
            return self.layer_from(self.variables["params"])
        if (form := self._form({})) is not None and not _trained(form):
            return form

        def draw(key: Array) -> dict[str, Any]:
            weights = _trained(self._first_layer(key, inputs))
            return traverse_util.unflatten_dict(jax.tree.map(jnp.asarray, weights))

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


def unboxed(layer: Layer) -> Layer:
    """Unlike `meta.unbox`, this shards nothing."""
    return jax.tree.unflatten(jax.tree.structure(layer, _is_boxed), jax.tree.leaves(layer))


def _trained(layer: Layer | None) -> dict[tuple[str, ...], Any]:
    """The leaves that become parameters, by their paths. The others stay in the module."""
    named = jax.tree.leaves_with_path(layer, _is_boxed)
    return {_names(path): leaf for path, leaf in named if _is_boxed(leaf) or is_trained(leaf)}


def _is_boxed(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
