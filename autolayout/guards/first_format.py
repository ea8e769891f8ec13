"""Check the state that graphs in pickles of autolayout's first release assume.

Such a pickle holds a description in this form, and only the same walk can be compared with it. It finds attributes by
name and to a fixed depth, so it misses changes that ``description`` sees. Nothing is captured in this form.
"""

from __future__ import annotations

import enum
import functools
import gc
import hashlib
import logging
import pickle
import sys
import types
from collections import deque
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.core.layout import order_of
from autolayout.core.modules import MODULE_INTERNALS, Replacement, base_class, is_library, own_forward
from autolayout.guards.fast_check import FastCheck

Description = dict[str, dict[str, object]]
_EVERY_NAME = "*"
_SHARED = "<shared>"
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_TORCH_ATOMS = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_MAX_DEPTH = 8
_MISSING = object()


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
    except Exception:  # pickling runs the object's own code, which may raise anything
        frame = getattr(value, "gi_frame", None)  # a generator: its position is its state
        return repr(value) if frame is None else repr((frame.f_lasti, frame.f_locals))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class _Describer:
    """Turns values into fingerprints, leaving a trail of where it looked."""

    def __init__(self, names: frozenset[str], paths: dict[int, str]) -> None:
        self.names, self.paths, self.fast_check = names, paths, FastCheck()
        self.modules: list[nn.Module] = []
        self._open: set[int] = set()

    def wanted(self, name: object) -> bool:
        return name in self.names or _EVERY_NAME in self.names

    def value(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind in _ATOMS or kind in _TORCH_ATOMS or isinstance(value, enum.Enum):
            return repr(value)
        if isinstance(value, torch.Tensor):
            if nn.parameter.is_lazy(value):
                return "lazy"
            self.fast_check.tensors.append(value)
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
                self.fast_check.sequence(value)
            items = [self.value(item, depth) for item in value]
            return sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items
        if isinstance(value, dict):
            self.fast_check.table(value)
            return [(self.value(key, depth), self.value(item, depth)) for key, item in dict.items(value)]
        if isinstance(value, types.FunctionType):
            if is_library(value.__globals__.get("__name__")):
                return value.__qualname__
            cells = value.__closure__ or ()
            if cells:
                self.fast_check.probe(lambda: [_contents(cell) for cell in cells])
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
            self.fast_check.table(vars(value))
            return {key: self.value(item, depth) for key, item in vars(value).items() if self.wanted(key)}
        return self.fast_check.probe(lambda: [_digest(value)])[0]

    def slots(self, mapping: Any, keys: Any = None, data_only: bool = False) -> dict[str, object]:
        """Describe the wanted entries of a class's or a Python module's namespace."""
        described = {}
        for key in [key for key in mapping if key in self.names] if keys is None else keys:
            item = mapping.get(key, _MISSING)
            if key.startswith("__") or item is _MISSING:
                continue
            if data_only and (callable(item) or isinstance(item, types.ModuleType)):
                continue
            self.fast_check.table(mapping if isinstance(mapping, dict) else gc.get_referents(mapping)[0], {key})
            described[key] = self.value(item, _MAX_DEPTH - 3)
        return described

    def module(self, module: nn.Module, root: bool = False, depth: int = 0) -> dict[str, object]:
        """Describe one module, without the insides of its children. The root's hooks run outside its graph."""
        state, fast_check = vars(module), self.fast_check
        self.modules.append(module)
        fast_check.type_of(module)
        fast_check.table(state)
        described: dict[str, object] = {"class": base_class(module).__qualname__}
        hooks = [] if root else [state[name] for name in private.MODULE_HOOKS]
        table: Any
        for table in (module._parameters, module._buffers, module._modules, *hooks):
            fast_check.table_or_empty(table)
        if not root:
            described["hooks"] = [len(table) for table in hooks], state.get("_compiled_call_impl") is not None
            described["forward"] = self.value(own_forward(module), depth)
        described["submodules"] = [(name, self.paths.get(id(child))) for name, child in module._modules.items()]
        for key, item in state.items():
            if isinstance(item, Replacement) or key in MODULE_INTERNALS or key in ("forward", "_call_impl"):
                continue
            if self.wanted(key):
                described[f"attribute {key!r}"] = self.value(item, depth)
        for key, item in (*module._parameters.items(), *module._buffers.items()):
            described[f"tensor {key!r}"] = self.value(item, depth)
        return described


def _describe_classes(describer: _Describer, modules: list[nn.Module]) -> dict[str, object]:
    """Describe the methods and class attributes of the user's own module classes."""
    kinds = {kind: None for module in modules for kind in base_class(module).__mro__}
    described: dict[str, object] = {}
    for kind in kinds:
        if not is_library(kind.__module__):
            for key, item in describer.slots(vars(kind)).items():
                described[f"{kind.__qualname__}.{key}"] = item
        elif "forward" in vars(kind):
            described[f"{kind.__qualname__}.forward"] = describer.slots(vars(kind), ["forward"])
    return described


def _tied(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """Return which positions hold the same tensor object."""
    first: dict[int, int] = {}
    return [(first[id(t)], i) for i, t in enumerate(tensors) if first.setdefault(id(t), i) != i]


def review(root: nn.Module, assumed: Any) -> tuple[str | None, FastCheck, list[nn.Module]]:
    """Compare a module with a stored ``watch.Assumptions``. Return what changed, the trail, and the modules seen."""
    modules = dict(root.named_modules())
    describer = _Describer(assumed.names, {id(module): path for path, module in modules.items()})
    now = {path: describer.module(module, root=not path) for path, module in modules.items()}
    shared = now[_SHARED] = _describe_classes(describer, list(modules.values()))
    shared["the tying of weights"] = _tied(describer.fast_check.tensors)
    describer.paths = {}
    for home, keys in assumed.global_names:
        namespace = getattr(sys.modules.get(home), "__dict__", {})
        for key in keys:
            if not isinstance(namespace.get(key), nn.Module):  # such as the original model, in a script
                shared[f"the global {home}.{key}"] = describer.slots(namespace, [key])
    return _first_difference(now, assumed.description), describer.fast_check, describer.modules


def _first_difference(now: Description, then: Description) -> str | None:
    if now == then:
        return None
    for path, old in then.items():
        new = now.get(path, {})
        for key in old | new:
            if old.get(key) != new.get(key):
                where = "" if path == _SHARED else f" of {path or 'the model'!r}"
                before, after = (str(side.get(key, "not set"))[:60] for side in (old, new))
                return f"{key}{where} changed since it was optimized, from {before} to {after}"
    return "the submodules changed since it was optimized"
