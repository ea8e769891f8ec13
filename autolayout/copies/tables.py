"""Keep two modules on one set of weights, while each has tables of its own.

Pruning, parametrizing and offloading take a tensor out of a module's table and add a hook or a property that supplies
it. With one table, the module without that hook would break. But ``.to()``, ``load_state_dict(assign=True)`` and plain
assignment put a new tensor under an old name, and both modules have to follow that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.guards import fast_check


def _holds_values(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta


class SharedTable(dict):
    """The parameters or buffers of a module, linked to those of the module that it was copied from.

    Where both hold one tensor under a name, a tensor that replaces it on either side replaces it on both. Adding or
    removing a name, or replacing its tensor by None or by a meta tensor, affects one side only. The other side is an
    ordinary dict, so its changes are fetched when this one is read.
    """

    __slots__ = ("_common", "source")

    def __init__(self, source: Any = ()) -> None:
        source = source if isinstance(source, dict) else dict(source)
        super().__init__(source.items())
        self.source = source
        self._common = dict(source.items())  # under each name, the last tensor that both sides held

    def fetch(self) -> None:
        """Take over the tensors that were replaced on the other side."""
        for name, theirs in list(self.source.items()):
            common = self._common.get(name)
            replaced = theirs is not common and _holds_values(theirs) and _holds_values(common)
            if replaced and dict.get(self, name) is common:
                dict.__setitem__(self, name, theirs)
                self._common[name] = theirs

    def __getitem__(self, name: str) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self.source.get(name) is not self._common.get(name):
            self.fetch()
        return dict.__getitem__(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.fetch()
        common = self._common.get(name)
        if _holds_values(value) and _holds_values(common) and dict.get(self, name) is common is self.source.get(name):
            self.source[name] = self._common[name] = value
        dict.__setitem__(self, name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.fetch()
        return dict.items(self)

    def values(self) -> Any:
        return dict(self.items()).values()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return dict, (), None, None, iter(self.items())


class Sources:
    """Tells cheaply that no tensor was replaced on the other side of a module tree's tables."""

    def __init__(self, root: nn.Module) -> None:
        tables = (vars(module).get(name) for module in root.modules() for name in private.WEIGHT_TABLES)
        self._tables = [table for table in tables if isinstance(table, SharedTable)]
        self._sources: list[dict] = []
        for table in self._tables:
            while isinstance(table, SharedTable):  # a copy of a copy
                table = table.source
                self._sources.append(table)
        self.unchanged: Callable[[], bool] = lambda: not self._tables

    def fetch(self) -> None:
        """Bring every table up to date. ``unchanged()`` is then true until a source changes again."""
        unchanged = _unchanged(self._sources)
        for table in self._tables:
            table.fetch()
        self.unchanged = unchanged


def _unchanged(tables: list[dict]) -> Callable[[], bool]:
    if fast_check.is_supported():
        read = fast_check.stamp_reader(tables)
        stamp = read()
        return lambda: read() == stamp
    version = private.dict_version
    if version is not None:
        versions = list(map(version, tables))
        return lambda: list(map(version, tables)) == versions
    tensors = list(chain.from_iterable(map(dict.values, tables)))
    return lambda: all(map(operator.is_, chain.from_iterable(map(dict.values, tables)), tensors))
