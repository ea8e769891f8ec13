"""Tell the user's modules, classes and code from what autolayout, torch and Python put around them."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from autolayout import private

ATTACHMENT = "_autolayout"  # on an optimized model: its report and its count of fallbacks
BASE_CLASS = "_autolayout_base"  # on an optimized model's class: the class that the user wrote
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {ATTACHMENT, "_replicate_for_data_parallel"}


class Replacement:
    """Base of whatever autolayout puts among a module's attributes, such as a ``forward``. Guards look through it."""

    own_forward: Callable[..., Any] | None  # the instance's own attribute of that name, where it had one


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the ``forward`` that the user set on the instance, if any."""
    forward = vars(module).get("forward")
    return forward.own_forward if isinstance(forward, Replacement) else forward


def added_class(module: nn.Module) -> type | None:
    """Return the subclass that autolayout put over the module's own class, if any."""
    return next((kind for kind in type(module).__mro__ if BASE_CLASS in vars(kind)), None)


def base_class(module: nn.Module) -> type:
    """Return the class that the user wrote, under the subclasses that autolayout and FSDP put over it."""
    if (added := added_class(module)) is not None:
        return vars(added)[BASE_CLASS]
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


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


def is_parametrized(kind: type) -> bool:
    """Return whether a class was made for one module by ``torch.nn.utils.parametrize``."""
    return kind.__module__ == parametrize.__name__ and kind.__name__.startswith("Parametrized")


def twin_class(kind: type, bases: tuple[type, ...] | None = None, **members: Any) -> type:
    """Return a new class with the name and members of ``kind``, and its bases unless others are given."""
    namespace = {key: item for key, item in vars(kind).items() if key not in ("__dict__", "__weakref__")}
    namespace.update(members, __qualname__=kind.__qualname__)
    twin = type(kind)(kind.__name__, bases or kind.__bases__, namespace)  # type: ignore[call-overload]
    if is_generated(kind):
        own_call(twin, kind)
    return twin


def own_call(kind: type, generated: type) -> None:
    """Let ``kind``, a twin or a subclass of a generated class, be called and recompiled apart from that class."""
    wrapped = vars(generated)[private.WRAPPED_CALL]
    inner = wrapped.cls_call
    if inner is None and issubclass(kind, generated):

        def inner(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return super(generated, module).__call__(*args, **kwargs)  # type: ignore[arg-type]

    setattr(kind, private.WRAPPED_CALL, type(wrapped)(kind, inner))


def plain_class(module: nn.Module, independent: bool) -> type:
    """Return the class for an unoptimized copy of a module.

    Args:
        module: The module, optimized or not.
        independent: Whether the copy will outlive ``optimize``, and so must not share a class that torch edits.
    """
    actual, base = type(module), base_class(module)
    if is_parametrized(actual) and not is_parametrized(base):  # it was parametrized after it was optimized
        return twin_class(actual, (base,))
    if is_generated(base) and (independent or actual.forward is not vars(base).get("forward")):
        return twin_class(base, forward=actual.forward)
    if is_parametrized(base) and independent:
        return twin_class(base)
    return base
