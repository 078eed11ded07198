"""Says which engine a call gets, and why.

That is settled in part while tracing and in part while lowering, and JAX caches both. So each
choice is written into the program, as the name of a scope, where a profiler shows it too.
"""

import functools
import html
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from jaxrnn import checks

ASKED_FOR = "the call asks for this implementation"


class EngineChoice(NamedTuple):
    """How one pass of one kind of cell runs.

    Attributes:
        cell: The name of the cell's class.
        work: "forward", "backward", or "tangent" in forward mode. "autodiff" has only the first.
        engine: Named as for `implementation`.
        reason: Why it is not the kernel. Empty if it is.
    """

    cell: str
    work: str
    engine: Literal["kernel", "xla", "autodiff"]
    reason: str = ""

    def mark(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with this choice written on whatever it computes."""
        text = html.escape("|".join(self), quote=False)  # A reason may name the file "<stdin>".
        return jax.named_call(function, name=f"jaxrnn<{text}>")


def which_engines(
    function: Callable[..., Any], /, *args: Any, **options: Any
) -> list[EngineChoice]:
    """Tells which engines `function(*args, **options)` gets under `jax.jit`, without running it.

    Args:
        function: `scan`, `step`, a module, or anything that calls them, such as a training step.
        *args: Arrays or pytrees of them, sharded as in the real call. A `jax.ShapeDtypeStruct`
            can stand for an array.
        **options: Passed as they are, without being traced.

    Returns:
        Each distinct choice once.

    Examples:
        >>> import jaxrnn
        >>> cell = jaxrnn.GRUCell.init(jax.random.key(0), 4, 8)
        >>> inputs = jax.numpy.ones((2, 30, 4))
        >>> (choice,) = which_engines(jaxrnn.scan, cell, inputs, implementation="xla")
        >>> choice.engine, choice.reason
        ('xla', 'the call asks for this implementation')
    """
    if not callable(function):
        raise TypeError(
            f"`function` must be callable, got {checks.describe(function)}. "
            "For one layer, call `which_engines(jaxrnn.scan, layer, inputs)`."
        )
    program = jax.jit(functools.partial(function, **options)).lower(*args).as_text(debug_info=True)
    marks = dict.fromkeys(re.findall(r"jaxrnn<(.*?)>", program))
    return [EngineChoice._make(html.unescape(_unescape(mark)).split("|", 3)) for mark in marks]


def _unescape(text: str) -> str:
    """MLIR prints a quote, and each byte beyond ASCII, as a backslash and two hex digits."""
    return re.sub(
        r"(\\[0-9A-F]{2})+", lambda m: bytes.fromhex(m[0].replace("\\", "")).decode(), text
    )
