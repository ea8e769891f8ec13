"""The live objects that an interruption reads and writes, and whether a graph can tell."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from autolayout.core.arguments import PLAIN_TENSORS
from autolayout.core.modules import Replacement, base_class, original_of
from autolayout.core.objects import MISSING, contents
from autolayout.guards.fast_check import FastCheck
from autolayout.guards.object_info import atom_text

_MOST_ITEMS = 256  # of a container whose items are read, since each call looks at all of them
_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN_SETTERS = (object.__setattr__, nn.Module.__setattr__, types.SimpleNamespace.__setattr__)


class NotPassive(Exception):
    """Some code cannot be shown to leave alone what a graph relies on. The message completes "it ..."."""


class Place(NamedTuple):
    """An entry of a dict, the contents of a closure cell, or with no key, every item of a container."""

    owner: Any
    key: str | None = None

    def overlaps(self, other: Place) -> bool:
        return self.owner is other.owner and (self.key == other.key or None in (self.key, other.key))


@dataclass
class Footprint:
    """What some code may do, on any of its branches, with the objects as they are now.

    Attributes:
        facts: Each lookup that this rests on, with the objects other than data that it found.
        reads: Each place that it reads, and whether it matters what kind of object is there.
        writes: Each place that it writes, and what it puts there: "empty", "data" or "object".
        kept: The places whose values the graph goes on using after the code has stored them.
        tensor_attributes: The ``__dict__`` of each tensor that it was given. A graph would set none of those.
        has_output: Whether it prints, warns or logs at an enabled level.
        reads_values: Whether it looks at more of a tensor than its shape and type.
    """

    facts: list[tuple[Callable[..., Sequence[Any]], tuple, Sequence[Any]]] = field(default_factory=list)
    reads: list[tuple[Place, bool]] = field(default_factory=list)
    writes: list[tuple[Place, str]] = field(default_factory=list)
    kept: list[Place] = field(default_factory=list)
    tensor_attributes: list[dict[str, Any]] = field(default_factory=list)
    has_output: bool = False
    reads_values: bool = False

    def look(self, lookup: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
        """Return the result of a lookup, and remember to make it again before each call."""
        found = lookup(*args)
        self.facts.append((lookup, args, found))
        return found

    def holds(self) -> bool:
        """Return whether every lookup still finds the same objects."""
        try:
            for lookup, args, then in self.facts:
                now = lookup(*args)
                if len(now) != len(then) or not all(map(_same, now, then)):
                    return False
        except NotPassive:
            return False
        return True


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is types.MethodType and first == second)


def is_data(value: Any) -> bool:
    """Return whether a value is a tensor, a number, a text or the like, none of whose methods is the user's code."""
    if type(value) is tuple:
        return all(map(is_data, value))
    return type(value) in (*PLAIN_TENSORS, int, float, str) or atom_text(value) is not None


def objects_among(values: Iterable[Any]) -> list[Any]:
    """Return those of some values that are more than data."""
    return [original_of(value) for value in values if not is_data(value)]


def held_at(place: Place) -> list[Any]:
    """Return the values in a place."""
    owner, key = place
    if type(owner) is types.CellType:
        return [contents(owner)]
    if key is not None:
        return [owner.get(key, MISSING)]
    if len(owner) > _MOST_ITEMS:
        raise NotPassive(f"reads a container of more than {_MOST_ITEMS} items")
    return list(owner.values() if isinstance(owner, dict) else owner)


def objects_at(place: Place) -> list[Any]:
    """Return the values in a place that are more than data."""
    return objects_among(held_at(place))


def items_at(place: Place) -> list[Any]:
    """Return a container's items that are more than data, and then None if it holds data too."""
    values = held_at(place)
    objects = objects_among(values)
    return objects + [None] * (len(objects) < len(values))


def require_numbers(place: Place) -> list[Any]:
    """Raise NotPassive if ``+=`` on a place could write to a tensor or to another object."""
    if not all(type(value) in (int, float) for value in held_at(place)):
        raise NotPassive("updates in place something other than a number")
    return []


def global_value(function: types.FunctionType, name: str) -> list[Any]:
    """Return the object that a global or builtin name stands for, unless it is data."""
    value = function.__globals__.get(name, MISSING)
    return objects_among([function.__builtins__.get(name) if value is MISSING else value])  # type: ignore[attr-defined]


def class_member(kind: type, name: str) -> Any:
    """Return what a class or one of its bases defines under a name, or MISSING."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _class_of(owner: Any) -> type:
    return base_class(owner) if issubclass(type(owner), nn.Module) else type(owner)


def _state(owner: Any, name: str) -> dict[str, Any]:
    """Return an object's ``__dict__``, if that is where reading and writing an attribute would simply go."""
    kind = _class_of(owner)
    is_plain = kind.__dictoffset__ and type(kind.__getattribute__) is types.WrapperDescriptorType
    if not is_plain or issubclass(kind, (type, torch.Tensor)) or hasattr(type(class_member(kind, name)), "__set__"):
        raise NotPassive(f"uses {kind.__name__}.{name}, which is no ordinary attribute")
    return vars(owner)


def attribute(owner: Any, name: str) -> list[Any]:
    """Return the object that an attribute holds, unless it is data. None of the owner's code runs."""
    state, kind = _state(owner, name), _class_of(owner)
    value = state.get(name, MISSING)
    if issubclass(type(value), Replacement):
        value = value.own_forward or MISSING
    if value is MISSING:
        value = class_member(kind, name)
        if type(value) is types.FunctionType:
            return [types.MethodType(value, owner)]
        if hasattr(type(value), "__get__"):
            raise NotPassive(f"uses {kind.__name__}.{name}, which is no ordinary attribute")
    if value is MISSING and class_member(kind, "__getattr__") is nn.Module.__getattr__:
        value = next((state[table][name] for table in _TABLES if name in state[table]), None)
    elif value is MISSING and (hasattr(kind, "__getattr__") or "__getattr__" in state):
        raise NotPassive(f"uses {kind.__name__}.{name}, which is computed")
    return objects_among([value])


def attribute_table(owner: Any, name: str) -> list[dict[str, Any]]:
    """Return the dict that a store to an attribute writes to, if it does nothing else."""
    state, kind = _state(owner, name), _class_of(owner)
    is_registered = issubclass(kind, nn.Module) and any(name in state[table] for table in _TABLES)
    if kind.__setattr__ not in _PLAIN_SETTERS or is_registered or name in _TABLES or "_hooks" in name:
        raise NotPassive(f"sets {kind.__name__}.{name}, which is no ordinary attribute")
    return [state]


def is_noticed(footprints: Sequence[Footprint], assumed: FastCheck) -> bool:
    """Return whether some interruptions may write to what their graph assumed, or to what another one rests on."""
    reads: dict[int, list[tuple[Place, bool]]] = {}
    for footprint in footprints:
        for place, matters in footprint.reads:
            reads.setdefault(id(place.owner), []).append((place, matters))
    for footprint in footprints:
        for place, stored in footprint.writes:
            if assumed.watches(*place):
                return True
            for other, matters in reads.get(id(place.owner), ()):
                if place.overlaps(other) and (stored == "object" or (matters and stored == "data")):
                    return True
    kept = {(id(place.owner), place.key) for footprint in footprints for place in footprint.kept}
    others = (place for footprint in footprints if not footprint.kept for place, _ in footprint.writes)
    return any((id(place.owner), place.key) in kept for place in others)
