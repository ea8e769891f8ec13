"""Make a second module tree over the same weights: the body of an optimized model.

The new tree has its own modules, containers, tables and graphs, so that a change of mode, attribute or structure
affects one tree only. Helpers and functions that refer to those are pointed at the new ones. Everything else is shared,
so that a hook still reports to the list or the object that its author reads.
"""

from __future__ import annotations

import copy
import functools
import types
import weakref
from typing import Any

import torch
from torch import fx, nn
from torch.utils.hooks import RemovableHandle

from autolayout import private
from autolayout.copies.copier import METHODS, PROXIES, Copier, referent
from autolayout.copies.handles import extend_handles
from autolayout.copies.tables import SharedTable
from autolayout.core import objects
from autolayout.core.modules import Replacement

_HELPER_DEPTH = 2  # how many objects may lie between a helper and a submodule; more suggests a trainer


def _is_object(value: Any) -> bool:
    kind = type(value)
    if kind in objects.CONTAINERS or kind in objects.ATOMS or objects.is_service(kind) or issubclass(kind, Replacement):
        return False
    return objects.allocator(kind) is not None


def _references(value: Any) -> list[Any]:
    """Return what a container, a function or a weak reference refers to. Other objects have nothing."""
    kind = type(value)
    if kind is types.FunctionType:
        if objects.is_importable(value):
            return []
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if issubclass(kind, Replacement):
        return [getattr(value, "__wrapped__", None)]
    if kind is types.CellType:
        return [objects.contents(value)]
    if kind in METHODS:
        return [value.__self__, getattr(value, "__func__", None)]
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if kind in PROXIES or issubclass(kind, weakref.ref):
        return [referent(value)]
    if kind not in objects.CONTAINERS and not issubclass(kind, (tuple, frozenset)):
        return []
    pairs = objects.items(value)
    # A table of names or numbers by module has to be translated. One of outputs by module is read by its author.
    if all(type(item) in objects.ATOMS for _, item in pairs):
        return [key for key, _ in pairs]
    return [item for _, item in pairs]


class _Sharer(Copier):
    independent = True

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self.modules = [module for module in self.modules if not isinstance(module, torch.jit.ScriptModule)]
        self.owned = set(map(id, self.modules + self.hook_tables))
        self._tree = set(map(id, self.modules))
        self._graphs: list[tuple[fx.Graph, fx.Graph]] = []
        pending = [item for module in self.modules for item in objects.attributes(module).values()]
        # Hooks belong to their authors, except for the wrappers through which torch passes them their module.
        hooks = [hook for table in self.hook_tables for hook in table.values()]
        pending += [hook for hook in hooks if type(hook).__module__.startswith("torch.")]
        seen = set(self.owned)
        while pending:
            value = pending.pop()
            if type(value) not in objects.ATOMS and id(value) not in seen:
                seen.add(id(value))
                pending += self._claim(value)

    def _claim(self, value: Any) -> list[Any]:
        """Note an attribute that the new tree needs its own copy of, and return what that holds."""
        kind = type(value)
        held = [item for _, item in objects.items(value)]
        if kind in objects.CONTAINERS or kind is SharedTable or kind is fx.Graph or self._is_helper(value):
            self.owned.add(id(value))
            return held + list(objects.attributes(value).values()) if _is_object(value) else held
        return held if issubclass(kind, tuple) else []

    def _is_helper(self, value: Any) -> bool:
        """Return whether an object holds the root directly, or reaches one of its submodules."""
        if not _is_object(value) or type(value) is RemovableHandle:
            return False
        direct = [referent(i) if type(i) in (*PROXIES, weakref.ref) else i for i in objects.attributes(value).values()]
        if any(item is self.root for item in direct):
            return True
        return self._reaches(value, self._tree - {id(self.root)}, _HELPER_DEPTH)

    def _reaches(self, start: Any, targets: set[int], objects_left: int) -> bool:
        pending, seen = [(start, objects_left)], {id(self.root)}
        while pending:
            value, left = pending.pop()
            if id(value) in targets:
                return True
            if type(value) in objects.ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            pending += [(item, left) for item in _references(value)]
            if left and _is_object(value):
                inside = [*objects.attributes(value).values(), *(item for _, item in objects.items(value))]
                pending += [(item, left - 1) for item in inside]
        return False

    def wants(self, value: Any) -> bool:
        return id(value) in self.owned or self._reaches(value, self.owned, 0)

    def build(self, value: Any) -> Any:
        if type(value) is fx.Graph:
            self._graphs.append((value, copy.deepcopy(value)))
            return self._graphs[-1][1]
        return super().build(value)

    def fill_module(self, module: nn.Module, twin: nn.Module) -> None:
        for table in (vars(module).get(name) for name in private.WEIGHT_TABLES):
            if isinstance(table, dict):
                self.remember(table, SharedTable(table) if table else {})
        super().fill_module(module, twin)

    def run(self) -> Any:
        twin = super().run()
        for graph, copied in self._graphs:
            copied.owning_module = self.copy(graph.owning_module)
        extend_handles(self.hook_tables, self.memo)
        return twin


def share_weights(model: nn.Module) -> nn.Module:
    """Return a new, unoptimized module tree over the same Parameter and buffer objects."""
    return _Sharer(model).run()
