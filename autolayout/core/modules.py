"""Tell the user's modules, classes and code from what autolayout, torch and Python put around them."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx, nn

from autolayout import private

T = TypeVar("T")
ORIGINAL = "_autolayout_original"  # on an optimized model's class: the model that it shares its state with
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {private.REPLICATE}


class Replacement:
    """Base of whatever autolayout puts among a module's attributes, such as a ``forward``. Guards look through it."""

    own_forward: Callable[..., Any] | None  # the instance's own attribute of that name, where it had one


def own_method(module: nn.Module, name: str = "forward") -> Callable[..., Any] | None:
    """Return the function that the user set on the instance in place of a method, if any."""
    found = vars(module).get(name)
    return found.own_forward if isinstance(found, Replacement) else found


def original_of(value: T) -> T:
    """Return the model that an optimized one shares its state with, and any other value as it is."""
    return getattr(type(value), ORIGINAL, value) if issubclass(type(value), nn.Module) else value


def base_class(module: nn.Module) -> type:
    """Return the class that the user wrote, under the subclasses that autolayout and FSDP put over it."""
    kind = type(original_of(module))
    bases = kind.__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else kind


def is_ours(module_name: object) -> bool:
    """Return whether code belongs to autolayout. Its built-in model is a user's model like any other."""
    return str(module_name).partition(".")[0] == "autolayout" and module_name != "autolayout.demo"


def is_library(module_name: object) -> bool:
    """Return whether code belongs to Python, torch, NumPy or autolayout."""
    top = str(module_name).partition(".")[0]
    return is_ours(module_name) or top in ("torch", "numpy") or (top in sys.stdlib_module_names and _is_standard(top))


@functools.cache
def _is_standard(name: str) -> bool:
    """Return False for a user's file that merely shares its name with a standard module."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is None or file.startswith(sys.base_prefix)


def is_installed(function: types.FunctionType) -> bool:
    """Return whether a function belongs to Python or to an installed package, rather than to the user's project."""
    file = function.__code__.co_filename
    return "site-packages" in file or "dist-packages" in file or is_library(function.__globals__.get("__name__"))


def tensors_by_path(root: nn.Module) -> Iterator[tuple[tuple, torch.Tensor]]:
    """Yield every tensor that a graph can reach from ``root``: a dotted name, then any list or dict keys."""

    def walk(path: tuple, value: Any) -> Iterator[tuple[tuple, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            yield path, value
        elif type(value) in (list, tuple, dict) and len(path) < 4:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) in (int, str):
                    yield from walk((*path, key), item)

    for prefix, module in root.named_modules(remove_duplicate=False):
        plain = [(key, item) for key, item in vars(module).items() if key not in MODULE_INTERNALS]
        for key, item in (*module._parameters.items(), *module._buffers.items(), *plain):
            yield from walk((f"{prefix}.{key}" if prefix else key,), item)


def is_generated(kind: type) -> bool:
    """Return whether a class was made for one GraphModule, and holds the ``forward`` generated from its graph."""
    return issubclass(kind, fx.GraphModule) and private.WRAPPED_CALL in vars(kind)
