"""The guard on a model's Python state: is it still what a graph was traced under?"""

from __future__ import annotations

import operator
import sys
import threading
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from autolayout import private
from autolayout.runtime.state import Describer, Names, Trail, describe_classes, tied

_SHARED = "<shared>"


@dataclass(frozen=True)
class Assumptions:
    """The description of a module tree, and of the globals its code reads, at the time it was traced."""

    names: Names
    global_names: tuple[tuple[str, tuple[str, ...]], ...]  # a Python module, and the globals read from it
    description: dict[str, dict[str, object]]


# The globals of files that were run without being put in sys.modules.
_namespaces: dict[str, dict[str, Any]] = {}


def remember_namespace(home: str, namespace: dict[str, Any]) -> None:
    if getattr(sys.modules.get(home), "__dict__", None) is not namespace:
        _namespaces[home] = namespace


def _describe(root: nn.Module, names: Names, global_names: Any) -> tuple[dict[str, dict[str, object]], Trail]:
    modules = dict(root.named_modules())
    describer = Describer(names, {id(module): path for path, module in modules.items()})
    description = {path: describer.module(module, root=not path) for path, module in modules.items()}
    shared = describe_classes(describer, list(modules.values()))
    shared["the tying of weights"] = tied(describer.trail.tensors)
    describer.paths = {}
    for home, keys in global_names:
        namespace = _namespaces.get(home) or getattr(sys.modules.get(home), "__dict__", {})
        for key in keys:
            if isinstance(namespace.get(key), nn.Module):  # such as the original model, in a script
                continue
            shared[f"the global {home}.{key}"] = describer.slots(namespace, [key])
    return {**description, _SHARED: shared}, describer.trail


def assume(root: nn.Module, names: Names, global_names: Any = ()) -> Assumptions:
    return Assumptions(names, global_names, _describe(root, names, global_names)[0])


def _first_difference(now: dict[str, dict[str, object]], then: dict[str, dict[str, object]]) -> str | None:
    if now == then:
        return None
    for path, old in then.items():
        new = now.get(path, {})
        for key in {**old, **new}:
            if old.get(key) != new.get(key):
                where = "" if path == _SHARED else f" of {path!r}" if path else " of the model"
                return f"{key}{where} changed since it was optimized"
    return "the submodules changed since it was optimized"


def _items(table: dict) -> list[int]:
    return [*map(id, table), *map(id, table.values())]


class _Snapshot:
    """Tells, in a few passes of C code, that nothing on a trail was touched."""

    def __init__(self, trail: Trail) -> None:
        self.trail = trail
        self.version: Any = private.dict_version or _items
        # Whatever is compared by id is kept alive, or its id could be reused.
        self.alive = [list(table.values()) for table in trail.dicts] if private.dict_version is None else []
        self.versions = list(map(self.version, trail.dicts))
        self.types = list(map(type, trail.modules))
        self.lengths = list(map(len, trail.lists))
        self.items = list(chain.from_iterable(trail.lists))
        slots = list({(id(mapping), key): (mapping, key) for mapping, key in trail.slots}.values())
        self.mappings, self.keys = [mapping for mapping, _ in slots], [key for _, key in slots]
        self.values = list(map(operator.getitem, self.mappings, self.keys))
        self.readings = [probe() for probe in trail.probes]
        self.tensors_unchanged = private.metadata_check(trail.tensors)

    def holds(self) -> bool:
        trail = self.trail
        try:
            return (
                list(map(self.version, trail.dicts)) == self.versions
                and not any(trail.empties)
                and list(map(type, trail.modules)) == self.types
                and list(map(len, trail.lists)) == self.lengths
                and all(map(operator.is_, chain.from_iterable(trail.lists), self.items))
                and all(map(operator.is_, map(operator.getitem, self.mappings, self.keys), self.values))
                and [probe() for probe in trail.probes] == self.readings
                and self.tensors_unchanged()
            )
        except KeyError:  # a global or a method was deleted
            return False


class Watch:
    """Compares a live module with its assumptions, in full only after something was touched."""

    def __init__(self, module: nn.Module, assumptions: Assumptions) -> None:
        self._module, self._assumptions = module, assumptions
        self._snapshot: _Snapshot | None = None
        self._problem: str | None = None
        self._identities: list[tuple] = []
        self._lock = threading.Lock()
        self.revision = 0  # counts the times that a tensor or a module was replaced, or a tensor restrided
        self.needs_grad = True

    def problem(self) -> str | None:
        """None while the assumptions hold; otherwise what changed."""
        snapshot = self._snapshot
        if snapshot is None or not snapshot.holds():
            with self._lock:
                self._review()
        return self._problem

    def _review(self) -> None:
        assumed = self._assumptions
        description, trail = _describe(self._module, assumed.names, assumed.global_names)
        self._problem = _first_difference(description, assumed.description)
        self.needs_grad = any(tensor.requires_grad for tensor in trail.tensors)
        if self._problem is None:
            identities: list[tuple] = [(id(t), t.stride() if not t.is_sparse else ()) for t in trail.tensors]
            identities += [(id(module),) for module in trail.modules]
            self.revision += identities != self._identities
            self._identities, self._identified = identities, trail  # the trail keeps those ids from being reused
        self._snapshot = _Snapshot(trail)
