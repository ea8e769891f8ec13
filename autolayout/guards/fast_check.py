"""Remember where a snapshot was read from, and tell in a few passes of C code that none of it was touched.

``FastCheck`` holds the places. It first reads their stamps, and skips those places whose stamp has stayed the same.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence, Set
from itertools import chain
from typing import Any

import torch

from autolayout import private
from autolayout.core.objects import slot_value
from autolayout.core.prefetch import prefetcher
from autolayout.guards import stamps

_COMPARED_BY_VALUE = (int, float, str, bytes, torch.dtype, torch.device)


def _identities(table: dict) -> list[int]:
    return [*map(id, dict.keys(table)), *map(id, dict.values(table))]


# A value that differs after any write to the dict.
version_of: Callable[[dict], object] = private.dict_version or _identities


def _same_items(now: Sequence[Any], then: Sequence[Any]) -> bool:
    if len(now) != len(then):
        return False
    return all(
        a is b or (type(a) is type(b) and type(a) in _COMPARED_BY_VALUE and a == b)
        for a, b in zip(now, then, strict=True)
    )


def _entries(table: dict, keys: Set[Any]) -> dict:
    return {key: dict.get(table, key) for key in dict.keys(table) & keys}


class FastCheck:
    """The mutable places that a snapshot was read from, each with what it held at that moment.

    ``holds()`` may say no although nothing of importance changed. It never says yes after a change.
    """

    def __init__(self) -> None:
        self.tables: list[dict] = []
        self.versions: list[object] = []
        self.tensors: list[torch.Tensor] = []
        self._positions: dict[int, int] = {}
        self._keys: list[Set[Any] | None] = []
        self._copies: list[dict] = []  # these also keep ids from being reused
        self._empties: list[Any] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._sequences: list[Any] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._fields: list[tuple[Callable[[], Any], Any]] = []  # how to read each, and what it held
        self._bodies: dict[int, Any] = {}  # the objects in whose own memory those lie
        self._probes: list[tuple[Callable[[], Sequence[Any]], Sequence[Any]]] = []
        self.has_slots = False  # of which it watches only those that the code has loaded so far
        self._tensors_unchanged: Callable[[], bool] | None = None
        self._prefetch: Callable[[], object] = object
        self._read_stamp: Callable[[], object] = object
        self._read_bodies: Callable[[], object] = object
        self._last_bodies: object = None
        self._stamp: object = None  # of the tables and the classes, when they were last found to hold

    def table(self, table: dict, keys: Set[Any] | None = None) -> None:
        """Watch a dict: all of it, or only the entries under ``keys``, whether they exist or not."""
        position = self._positions.setdefault(id(table), len(self.tables))
        if position == len(self.tables):
            self.tables.append(table)
            self.versions.append(version_of(table))
            self._keys.append(keys)
            whole = keys is None or private.dict_version is None
            self._copies.append(dict(dict.items(table)) if whole else _entries(table, keys or set()))
        elif (known := self._keys[position]) is not None:
            self._keys[position] = None if keys is None else known | keys
            self._copies[position] = _entries(table, keys or set()) | self._copies[position]

    def table_or_empty(self, table: dict) -> None:
        """Watch all of a dict. An empty one, as most of a module's are, is cheaper to check by its truth value."""
        if table:
            self.table(table)
        else:
            self._empties.append(table)

    def type_of(self, value: Any) -> None:
        """Watch an object's class."""
        self._objects.append(value)
        self._types.append(type(value))

    def sequence(self, sequence: Any) -> None:
        """Watch the items of a built-in container, whose iteration runs no Python code."""
        items = list(sequence)
        self._sequences.append(sequence)
        self._lengths.append(len(items))
        self._items += items

    def attribute(self, owner: Any, name: str) -> Any:
        """Watch an attribute that C code stores, and return it."""
        value = getattr(owner, name)
        if type(owner) in (types.FunctionType, types.CellType):
            return self._field(owner, functools.partial(getattr, owner, name), value)
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(value)
        return value

    def slot(self, owner: Any, slot: types.MemberDescriptorType) -> Any:
        """Watch one of an object's ``__slots__``, and return what it holds, or MISSING."""
        return self._field(owner, functools.partial(slot_value, owner, slot), slot_value(owner, slot))

    def _field(self, owner: Any, read: Callable[[], Any], value: Any) -> Any:
        self._fields.append((read, value))
        self._bodies[id(owner)] = owner
        return value

    def probe(self, read: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """Watch the values that a function returns on the calling thread, and return them."""
        values = read()
        self._probes.append((read, values))
        return values

    def watches(self, owner: Any, key: str | None = None) -> bool:
        """Return whether a write to one entry of a dict, or with no key any write to a container or a cell, counts."""
        if (position := self._positions.get(id(owner))) is not None:
            keys = self._keys[position]
            return keys is None or key is None or key in keys
        cells = (body for body in self._bodies.values() if type(body) is types.CellType)
        return key is None and any(
            owner is other for other in chain(self._empties, self._sequences, self._owners, cells)
        )

    def has_more_than_tables(self) -> bool:
        """Return whether any data, as opposed to code and classes, can change while every dict stays as it is."""
        places = self._sequences, self._probes, self._empties
        return any(places) or self.has_slots or types.CellType in map(type, self._bodies.values())

    def close(self) -> None:
        """Note the tensors' metadata. Call it once, before ``holds``."""
        self._tensors_unchanged = stamps.tensor_check(self.tensors, (), private.metadata_check(self.tensors))
        self._read_stamp = stamps.stamp_reader([*self.tables, *self._empties], self._objects)
        unstamped = [] if stamps.is_supported() else [*self.tables, *self._empties, *self._objects]
        self._prefetch = prefetcher([*unstamped, *self._owners, *self._values])
        self._read_bodies = stamps.body_reader(list(self._bodies.values()))

    def holds(self) -> bool:
        """Return whether every watched place holds what it did."""
        assert self._tensors_unchanged is not None
        self._prefetch()
        stamp = self._read_stamp()  # first, so that a write during the comparison shows at the next call
        if stamp != self._stamp:
            if not self._tables_and_classes_hold():
                return False
            self._stamp = stamp
        try:
            if (bodies := self._read_bodies()) != self._last_bodies:
                if not all(read() is value for read, value in self._fields):
                    return False
                self._last_bodies = bodies
            return (
                all(map(operator.is_, map(getattr, self._owners, self._names), self._values))
                and list(map(len, self._sequences)) == self._lengths
                and all(map(operator.is_, chain.from_iterable(self._sequences), self._items))
                and all(_same_items(read(), values) for read, values in self._probes)
                and self._tensors_unchanged()
            )
        except (ValueError, RuntimeError):  # a cell was emptied, or another thread resized a container just now
            return False

    def _tables_and_classes_hold(self) -> bool:
        versions = list(map(version_of, self.tables))
        if versions != self.versions and not self._forgive(versions):
            return False
        return not any(self._empties) and list(map(type, self._objects)) == self._types

    def _forgive(self, versions: list[object]) -> bool:
        """Accept the new versions if only entries that nobody read were written, as a script's globals always are."""
        known = self.versions
        for position in [index for index, differs in enumerate(map(operator.ne, versions, known)) if differs]:
            keys, then = self._keys[position], self._copies[position]
            if keys is None:
                return False
            table = self.tables[position]
            if private.dict_version is None:  # the version is a list of ids, which a new copy has to keep in use
                table = dict(dict.items(table))
                then, versions[position] = _entries(then, keys), version_of(table)
            now = _entries(table, keys)
            if now.keys() != then.keys() or any(now[key] is not then[key] for key in now):
                return False
            if private.dict_version is None:
                self._copies[position], known[position] = table, versions[position]
        self.versions = versions
        return True
