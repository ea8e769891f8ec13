"""Copy a module tree or a sample, more forgivingly than ``copy.deepcopy``: what cannot be copied is shared."""

from __future__ import annotations

import copy
import functools
import logging
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from autolayout.runtime.arguments import blank_record, fill_record, is_record
from autolayout.runtime.state import base_class, own_forward

T = TypeVar("T")
_HOOK_TABLES = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_SHARED_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_INSTALLED = ("forward", "_autolayout", "_replicate_for_data_parallel", "_compiled_call_impl")
_MAX_OBJECT_DEPTH = 4


def clone_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A leaf with the same values, strides and requires_grad, in memory of its own."""
    source = tensor.detach()
    if type(source) is not torch.Tensor or source.layout != torch.strided or source.is_nested or not source.numel():
        clone = source.clone()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
        clone = source.as_strided((span,), (1,)).clone().as_strided(source.shape, source.stride()).detach()
    if isinstance(tensor, nn.Parameter):
        clone = nn.Parameter(clone, tensor.requires_grad)
    vars(clone).update(vars(tensor))
    return clone.requires_grad_(tensor.requires_grad)


class _Copier:
    def __init__(self, isolate: bool) -> None:
        self.isolate = isolate
        self.memo: dict[int, Any] = {}
        self.modules: set[int] = set()

    def tree(self, root: nn.Module) -> nn.Module:
        modules = list(root.modules())
        for module in modules:
            self.memo[id(module)] = object.__new__(base_class(module))
        self.modules = set(self.memo)
        # Data first, so that functions can then be pointed at the copies of whatever they close over.
        for functions in (False, True):
            for module in modules:
                state = vars(self.memo[id(module)])
                for key, value in vars(module).items():
                    if key in _INSTALLED or (key in _HOOK_TABLES or callable(value)) != functions:
                        continue
                    if key in _SHARED_TABLES and not self.isolate:
                        state[key] = value  # the dicts themselves, because .to() rebinds their entries
                    elif key in _HOOK_TABLES and isinstance(value, dict):
                        table = self.memo.setdefault(id(value), type(value)())
                        table.update((number, self.copy(hook, _MAX_OBJECT_DEPTH)) for number, hook in value.items())
                        state[key] = table
                    else:
                        state[key] = self.copy(value)
                if functions and own_forward(module) is not None:
                    state["forward"] = self.copy(own_forward(module))
        return self.memo[id(root)]

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self.memo:
            self.memo[id(value)] = self._copy(value, depth)
            self.memo.setdefault(id(self.memo), []).append(value)  # kept alive, so that its id stays its own
        return self.memo[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return clone_tensor(value) if self.isolate else value
        if kind in (list, deque, set, dict, OrderedDict, defaultdict):
            twin = self.memo[id(value)] = copy.copy(value)
            if kind is not set:
                for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                    twin[key] = self.copy(item, depth)
            return twin
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return tuple.__new__(kind, [self.copy(item, depth) for item in value])
        if isinstance(value, (types.FunctionType, types.MethodType, functools.partial, weakref.ref)):
            self.memo[id(value)] = value  # a function may close over itself
            return self._rebind(value)
        if self.isolate and isinstance(value, (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)):
            return value if isinstance(value, random.SystemRandom) else copy.deepcopy(value)
        if self.isolate and isinstance(value, torch.Generator):
            return value.clone_state()
        if self._is_own_object(value, depth):
            twin = self.memo[id(value)] = blank_record(kind)
            items = (
                [(key, self.copy(item, depth + 1)) for key, item in value.items()] if isinstance(value, dict) else []
            )
            return fill_record(twin, items, {key: self.copy(item, depth + 1) for key, item in vars(value).items()})
        return value

    def _is_own_object(self, value: Any, depth: int) -> bool:
        if isinstance(value, nn.Module):  # held outside the tree, such as a teacher in a list
            return self.isolate
        if isinstance(value, (type, logging.Logger)) or not is_record(value, callables=True):
            return False
        holds_module = any(id(item) in self.modules for item in vars(value).values())
        return (holds_module or self.isolate) and depth < _MAX_OBJECT_DEPTH

    def _known(self, value: Any) -> Any:
        if isinstance(value, (types.FunctionType, types.MethodType, functools.partial)):
            return self.copy(value)
        return self.memo.get(id(value), value)

    def _rebind(self, value: Any) -> Any:
        """Point a function at the copies of the modules it refers to. Whatever else it refers to stays shared."""
        if isinstance(value, weakref.ref):
            target = self.memo.get(id(value()))
            return value if target is None or target is value() else weakref.ref(target)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._known(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {key: self._known(item) for key, item in value.keywords.items()}
            twin: Any = functools.partial(self._known(value.func), *map(self._known, value.args), **keywords)
        else:
            cells = [self._cell(cell) for cell in value.__closure__ or ()]
            defaults = [self._known(item) for item in value.__defaults__ or ()]
            before = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
            if all(a is b for a, b in zip(cells + defaults, before, strict=True)):
                return value
            twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, tuple(defaults), tuple(cells))
            twin.__kwdefaults__, twin.__qualname__ = value.__kwdefaults__, value.__qualname__
        vars(twin).update(vars(value))
        return twin

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:
            return cell
        twin = self._known(contents)
        return cell if twin is contents else types.CellType(twin)


def share_weights(model: nn.Module) -> nn.Module:
    """A new, unoptimized module tree over the same Parameter and buffer objects."""
    return _Copier(isolate=False).tree(model)


def isolated(value: T) -> T:
    """A copy of a model or of a sample that can be run and written to without touching the original."""
    copier = _Copier(isolate=True)
    return copier.tree(value) if isinstance(value, nn.Module) else copier.copy(value)  # type: ignore[return-value]
