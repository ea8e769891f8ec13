"""Describe, as plain data, the Python state that a traced graph took for granted.

A description holds no identities, so it survives deepcopy and pickle. Only attributes whose names the traced code
mentions are described: attaching an unrelated attribute to a model costs it nothing.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import logging
import pickle
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.runtime.layout import order_of

Names = frozenset[str]
EVERY_NAME = "*"
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {"_autolayout", "_replicate_for_data_parallel"}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_TORCH_ATOMS = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_MAX_DEPTH = 8
_MISSING = object()


class Replacement:
    """Base of the callables that autolayout installs as a module's ``forward``."""

    own_forward: Callable[..., Any] | None  # the instance's own forward, where it had one


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    forward = vars(module).get("forward")
    return forward.own_forward if isinstance(forward, Replacement) else forward


def base_class(module: nn.Module) -> type:
    """The class that the user wrote, under the subclasses that autolayout and FSDP put over it."""
    for kind in type(module).__mro__:
        if "_autolayout_base" in vars(kind):
            return vars(kind)["_autolayout_base"]
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


def is_library(module_name: object) -> bool:
    """Whether code belongs to Python, torch, NumPy or autolayout, whose globals are not the user's state."""
    top = str(module_name).partition(".")[0]
    if top == "autolayout":
        return module_name != "autolayout.demo"  # the built-in model is a user's model like any other
    return top in ("torch", "numpy") or (top in sys.stdlib_module_names and _is_standard(top))


@functools.cache
def _is_standard(name: str) -> bool:
    """False for a user's file that merely shares its name with a standard module."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is None or file.startswith(sys.base_prefix)


@dataclass
class Trail:
    """The mutable things that a description was read from, for a watch to check cheaply."""

    dicts: list[dict] = field(default_factory=list)
    empties: list[Any] = field(default_factory=list)
    lists: list[Any] = field(default_factory=list)
    slots: list[tuple[Any, str]] = field(default_factory=list)  # a mapping, and the one key of it that matters
    probes: list[Callable[[], object]] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType) -> str:
    constants = [
        _code_digest(c) if isinstance(c, types.CodeType) else sorted(map(repr, c)) if isinstance(c, frozenset) else c
        for c in code.co_consts
    ]
    return hashlib.sha1(code.co_code + repr((code.co_names, constants)).encode()).hexdigest()[:16]


def _digest(value: object) -> str:
    try:
        return hashlib.sha1(pickle.dumps(value, protocol=4)).hexdigest()
    except Exception:
        frame = getattr(value, "gi_frame", None)  # a generator: its position is its state
        return repr(value) if frame is None else repr((frame.f_lasti, frame.f_locals))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class Describer:
    """Turns values into fingerprints, leaving a trail of where it looked."""

    def __init__(self, names: Names, paths: dict[int, str]) -> None:
        self.names, self.paths, self.trail = names, paths, Trail()
        self._open: set[int] = set()

    def wanted(self, name: object) -> bool:
        return name in self.names or EVERY_NAME in self.names

    def value(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind in _ATOMS or kind in _TORCH_ATOMS or isinstance(value, enum.Enum):
            return repr(value)
        if isinstance(value, torch.Tensor):
            if nn.parameter.is_lazy(value):
                return "lazy"
            self.trail.tensors.append(value)
            strided = value.layout == torch.strided and not value.is_nested
            order = order_of(value.shape, value.stride()) if strided else None
            family = "Tensor" if kind is nn.Parameter else kind.__name__
            return family, tuple(value.shape), str(value.dtype), str(value.device), order
        if id(value) in self.paths:
            return "module", self.paths[id(value)]
        if isinstance(value, (type, logging.Logger, types.BuiltinFunctionType, torch.SymInt, torch.SymFloat)):
            return getattr(value, "__qualname__", kind.__name__)
        if depth > _MAX_DEPTH or id(value) in self._open:
            return kind.__qualname__
        self._open.add(id(value))
        try:
            return kind.__qualname__, self._inside(value, depth + 1)
        finally:
            self._open.discard(id(value))

    def _inside(self, value: Any, depth: int) -> object:
        if isinstance(value, (list, tuple, set, frozenset, deque)):
            if not isinstance(value, (tuple, frozenset)):
                self.trail.lists.append(value)
            items = [self.value(item, depth) for item in value]
            return sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items
        if isinstance(value, dict):
            self.trail.dicts.append(value)
            return [(self.value(key, depth), self.value(item, depth)) for key, item in dict.items(value)]
        if isinstance(value, types.FunctionType):
            if is_library(value.__globals__.get("__name__")):
                return value.__qualname__
            cells = value.__closure__ or ()
            self.trail.probes += [functools.partial(lambda cell: id(_contents(cell)), cell) for cell in cells]
            return _code_digest(value.__code__), [self.value(_contents(cell), depth) for cell in cells]
        if isinstance(value, types.MethodType):
            return self.value(value.__func__, depth), self.value(value.__self__, depth)
        if isinstance(value, functools.partial):
            return [self.value(part, depth) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, (property, staticmethod, classmethod)):
            return self.value(value.fget if isinstance(value, property) else value.__func__, depth)
        if isinstance(value, types.ModuleType):
            return value.__name__ if is_library(value.__name__) else self.slots(vars(value), data_only=True)
        if isinstance(value, nn.Module):  # one that is not in the tree
            return self.module(value, depth=depth), [self.value(child, depth) for child in value._modules.values()]
        if private.is_custom_operator(value):
            return str(value)
        if isinstance(getattr(value, "__dict__", None), dict):
            self.trail.dicts.append(vars(value))
            return {key: self.value(item, depth) for key, item in vars(value).items() if self.wanted(key)}
        self.trail.probes.append(functools.partial(_digest, value))
        return _digest(value)

    def slots(self, mapping: Any, keys: Any = None, data_only: bool = False) -> dict[str, object]:
        """Describe the wanted entries of a class's or a Python module's namespace."""
        described = {}
        for key in [key for key in mapping if key in self.names] if keys is None else keys:
            item = mapping.get(key, _MISSING)
            if key.startswith("__") or item is _MISSING:
                continue
            if data_only and (callable(item) or isinstance(item, types.ModuleType)):
                continue
            self.trail.slots.append((mapping, key))
            described[key] = self.value(item, _MAX_DEPTH - 3)
        return described

    def module(self, module: nn.Module, root: bool = False, depth: int = 0) -> dict[str, object]:
        """Describe one module, without the insides of its children. The root's hooks run outside its graph."""
        state, trail = vars(module), self.trail
        trail.modules.append(module)
        trail.dicts.append(state)
        described: dict[str, object] = {"class": base_class(module).__qualname__}
        hooks = [] if root else [state[name] for name in private.MODULE_HOOKS]
        for table in (module._parameters, module._buffers, module._modules, *hooks):
            tables: list[Any] = trail.dicts if table else trail.empties
            tables.append(table)
        if not root:
            described["hooks"] = [len(table) for table in hooks], state.get("_compiled_call_impl") is not None
            described["forward"] = self.value(own_forward(module), depth)
        described["submodules"] = [(name, self.paths.get(id(child))) for name, child in module._modules.items()]
        for key, item in state.items():
            if self.wanted(key) and key not in _MODULE_INTERNALS and key not in ("forward", "_call_impl"):
                described[f"attribute {key!r}"] = self.value(item, depth)
        for key, item in (*module._parameters.items(), *module._buffers.items()):
            described[f"tensor {key!r}"] = self.value(item, depth)
        return described


def describe_classes(describer: Describer, modules: list[nn.Module]) -> dict[str, object]:
    """The methods and class attributes of the user's own module classes."""
    kinds = {kind: None for module in modules for kind in base_class(module).__mro__}
    described: dict[str, object] = {}
    for kind in kinds:
        if not is_library(kind.__module__):
            for key, item in describer.slots(vars(kind)).items():
                described[f"{kind.__qualname__}.{key}"] = item
        elif "forward" in vars(kind):
            described[f"{kind.__qualname__}.forward"] = describer.slots(vars(kind), ["forward"])
    return described


def tied(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """Which positions hold the same tensor object."""
    first: dict[int, int] = {}
    return [(first[id(t)], i) for i, t in enumerate(tensors) if first.setdefault(id(t), i) != i]


def tensors_by_path(root: nn.Module) -> Iterator[tuple[tuple, torch.Tensor]]:
    """Every tensor that a graph can reach from ``root``: a dotted name, then any list or dict keys."""

    def walk(path: tuple, value: Any) -> Iterator[tuple[tuple, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            yield path, value
        elif type(value) in (list, tuple, dict) and len(path) < 4:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(key) in (int, str):
                    yield from walk((*path, key), item)

    for prefix, module in root.named_modules(remove_duplicate=False):
        plain = [(key, item) for key, item in vars(module).items() if key not in _MODULE_INTERNALS]
        for key, item in (*module._parameters.items(), *module._buffers.items(), *plain):
            yield from walk((f"{prefix}.{key}" if prefix else key,), item)
