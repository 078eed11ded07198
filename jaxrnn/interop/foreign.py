"""Other frameworks' packages, classes and tensors, none of which jaxrnn depends on."""

import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import checks


def package(name: str) -> Any:
    """Imports a framework, or a part of one."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == (top := name.partition(".")[0]):
            error.add_note(f"This converter needs it: `pip install {top}`.")
        raise


def class_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def known_class(value: Any, home: Any, names: Iterable[str], *methods: str) -> str | None:
    """The first of the classes in `home` that `value` is, provided that it computes the same."""
    for name in names:
        if isinstance(value, known := getattr(home, name)):
            for method in methods:
                if _overrides(value, known, method):
                    raise ValueError(
                        f"{class_name(value)} overrides `{name}.{method}`, so what it computes is "
                        f"not known. If it is the same, copy its weights into a plain `{name}`."
                    )
            return name
    return None


def _overrides(value: Any, known: type, method: str) -> bool:
    """Whether a subclass has replaced a method, or an assignment to the instance has."""
    usual = getattr(known, method, None)
    if method in vars(value):
        return usual is None or vars(value)[method] != types.MethodType(usual, value)
    return getattr(type(value), method, None) is not usual


def check_no_hooks(module: Any, fix: str) -> None:
    """Raises if PyTorch runs a hook around a module, which a Keras layer can be too."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        return
    for kind in "forward_pre_hooks", "forward_hooks":
        if getattr(module, f"_{kind}") or getattr(torch.nn.modules.module, f"_global_{kind}", None):
            raise ValueError(
                f"{class_name(module)} has a forward hook, its own or one for all modules, which "
                f"may change what it computes. {fix}"
            )


def to_numpy(name: str, value: Any) -> np.ndarray:
    """A floating tensor as a copy, which training in the other framework cannot then change."""
    dtype = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if any(mark in dtype for mark in ("int", "bool", "float8", "float4")):
        raise ValueError(
            f"`{name}` is {dtype}, and quantised tensors are not supported. Convert the model as "
            "it was before quantisation."
        )
    if getattr(value, "is_meta", False) or isinstance(value, jax.ShapeDtypeStruct):
        raise ValueError(f"`{name}` has a shape but no values. Load the model's weights first.")
    if hasattr(value, "detach"):  # PyTorch's, which cannot hand bfloat16 to NumPy.
        value = value.detach().cpu()
        value = value.float().numpy().astype(jnp.bfloat16) if dtype == "bfloat16" else value.numpy()
    return np.array(checks.as_numbers(name, value))
