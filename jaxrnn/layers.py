"""Layers made of other layers. `scan` and `step` run them."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from jaxrnn import checks
from jaxrnn.cells import Cell, FunctionCell
from jaxrnn.cells.noise import noise_options
from jaxrnn.merging import Merge
from jaxrnn.pytree import Pytree, option


class _Wrapper(Pytree):
    """Has the widths and the carry of the one layer that it holds."""

    layer: "Layer"

    def __post_init__(self) -> None:
        self.check()

    @property
    def in_features(self) -> int | None:
        return self.layer.in_features

    @property
    def out_features(self) -> int | None:
        return self.layer.out_features

    @property
    def carry_features(self) -> Any:
        return self.layer.carry_features

    def check(self) -> None:
        """Raises unless this is a well-formed layer."""
        check_layer("layer", self.layer)


class Reversed(_Wrapper):
    """Reads each sequence from its end. Outputs stay in input order; the carry is `layer`'s."""


class Residual(_Wrapper):
    """Adds `layer`'s input to its output at each live step. The carry is `layer`'s.

    Examples:
        >>> import jaxrnn
        >>> running_sum = jaxrnn.ElmanCell([[1.0]], [[1.0]], activation_fn=lambda a: a)
        >>> jaxrnn.scan(Residual(running_sum), [[1.0], [2.0], [3.0]], seq_lengths=2)[1].tolist()
        [[2.0], [5.0], [0.0]]
    """

    def check(self) -> None:
        """Raises unless this is a well-formed layer."""
        super().check()
        if _disagree(self.in_features, _known_width(self.layer)):
            raise ValueError(
                "`Residual` adds a layer's input to its output, so their widths must agree, but "
                f"`layer` takes {self.in_features} features and outputs {self.out_features}. "
                "Project the inputs first; a `Bidirectional` keeps its width with `merge='sum'`."
            )


class Bidirectional(Pytree):
    """Runs `forward` from the start and `backward` from the end, and merges their outputs.

    The carry is `(forward, backward)`. Pass an ordinary layer as `backward`: it is reversed here.

    Attributes:
        merge: "concat" joins the features, forward half first. "sum", "mean" and "mul" act value
            by value, on outputs of one width.
    """

    forward: "Layer"
    backward: "Layer"
    merge: Merge = option(default="concat", kw_only=False)

    def __post_init__(self) -> None:
        self.check()

    @property
    def in_features(self) -> int | None:
        return self.forward.in_features

    @property
    def out_features(self) -> int | None:
        forward, backward = self.forward.out_features, self.backward.out_features
        return forward and backward and (forward + backward if self.merge == "concat" else forward)

    @property
    def carry_features(self) -> Any:
        return self.forward.carry_features, self.backward.carry_features

    def check(self) -> None:
        """Raises unless this is a well-formed layer."""
        check_layer("forward", self.forward)
        check_layer("backward", self.backward)
        if _disagree(self.forward.in_features, self.backward.in_features):
            raise ValueError(
                "`forward` and `backward` read the same inputs, so they must take the same number "
                f"of features, got {self.forward.in_features} and {self.backward.in_features}."
            )
        widths = _known_width(self.forward), _known_width(self.backward)
        if checks.one_of(Merge, "merge", self.merge) != "concat" and _disagree(*widths):
            raise ValueError(
                f"The directions cannot be merged with `merge={self.merge!r}`, which needs outputs "
                f"of one width, got {widths[0]} and {widths[1]}. Only 'concat' takes any two."
            )


class Stack(Pytree):
    """Feeds each layer's outputs to the next. The carry is a tuple, bottom layer first.

    Attributes:
        layers: The layers, bottom first.
        dropout: The rate of dropout between layers; there is none after the last.
    """

    layers: Sequence["Layer"]
    dropout: float = option(default=0.0, kw_only=False)

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Iterable):
            raise TypeError(
                f"`layers` must be a list of layers, got {checks.describe(self.layers)}. Write "
                "`Stack([first, second])`."
            )
        dropout = checks.dropout_rate("dropout", self.dropout)
        vars(self).update(layers=tuple(self.layers), dropout=dropout)
        self.check()

    @property
    def in_features(self) -> int | None:
        return self.layers[0].in_features

    @property
    def out_features(self) -> int | None:
        return self.layers[-1].out_features

    @property
    def carry_features(self) -> Any:
        return tuple(layer.carry_features for layer in self.layers)

    def check(self) -> None:
        """Raises unless this is a well-formed layer."""
        if not self.layers:
            raise ValueError("`layers` must hold at least one layer, got none.")
        for index, layer in enumerate(self.layers):
            check_layer(f"layers[{index}]", layer)
        for index, (below, above) in enumerate(pairwise(self.layers), start=1):
            if _disagree(above.in_features, _known_width(below)):
                raise ValueError(
                    f"`layers[{index}]` must take the {below.out_features} features that "
                    f"`layers[{index - 1}]` outputs, but it takes {above.in_features}. A "
                    "bidirectional layer outputs the features of both its directions, by default."
                )


Layer = Cell | FunctionCell | Reversed | Residual | Bidirectional | Stack
"""What `scan` and `step` run."""


def check_layer(name: str, layer: Any) -> None:
    """Raises unless the argument called `name` is a well-formed layer."""
    check_layer_type(name, layer)
    layer.check()


def check_layer_type(name: str, layer: Any) -> None:
    """As `check_layer`, whatever the layer holds in place of its weights."""
    if isinstance(layer, Layer):
        return
    got, library = checks.describe(layer), type(layer).__module__.partition(".")[0]
    if library in ("flax", "keras", "torch") and callable(layer):
        got, fix = f"{got} of {library}", f"Convert it with `jaxrnn.interop.from_{library}`."
    elif hasattr(type(layer), "layer") or hasattr(type(layer), "layer_from"):
        fix = "Call a module itself, or pass its `layer` (NNX) or `layer_from(params)` (Linen)."
    elif isinstance(layer, list | tuple):
        fix = "Join layers with `jaxrnn.Stack([...])`."
    else:
        fix = "Make a cell with, say, `jaxrnn.GRUCell.init(key, in_features, hidden_features)`."
    raise TypeError(
        f"`{name}` must be a jaxrnn cell, `Reversed`, `Residual`, `Bidirectional` or `Stack`, got "
        f"{got}. {fix}"
    )


def parts_of(layer: Layer) -> Sequence[Layer]:
    """The layers directly inside a layer."""
    match layer:
        case Cell() | FunctionCell():
            return ()
        case Reversed() | Residual():
            return (layer.layer,)
        case Bidirectional():
            return layer.forward, layer.backward
        case Stack():
            return layer.layers


def first_cell(layer: Layer) -> Cell | FunctionCell:
    """One that reads the layer's inputs."""
    return layer if isinstance(layer, Cell | FunctionCell) else first_cell(parts_of(layer)[0])


def has_function(layer: Layer) -> bool:
    return isinstance(layer, FunctionCell) or any(map(has_function, parts_of(layer)))


def noise_sources(layer: Layer) -> list[str]:
    """Describes each option that makes `layer` random."""
    own = noise_options(layer) if isinstance(layer, Cell) else []
    if isinstance(layer, Stack) and layer.dropout and layer.layers[1:]:
        own = ["dropout"]
    described = [f"a `{type(layer).__name__}` with `{n}={getattr(layer, n)}`" for n in own]
    return described + [source for part in parts_of(layer) for source in noise_sources(part)]


def reads_backward(layer: Layer, reverse: bool = False) -> bool:
    """Whether any cell in `layer` reads its sequence from the end."""
    match layer:
        case Cell() | FunctionCell():
            return reverse
        case Reversed():
            return reads_backward(layer.layer, not reverse)
        case Bidirectional():
            directions = (layer.forward, reverse), (layer.backward, not reverse)
            return any(reads_backward(*direction) for direction in directions)
        case Residual() | Stack():
            return any(reads_backward(inner, reverse) for inner in parts_of(layer))


def _known_width(layer: Layer) -> int | None:
    """A step function is not traced for this. Its outputs are checked when it has been."""
    return None if has_function(layer) else layer.out_features


def _disagree(one: int | None, other: int | None) -> bool:
    """`None` is the width of what is not one vector."""
    return None not in (one, other) and one != other
