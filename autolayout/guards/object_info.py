"""What one object looks like from the outside, and the helpers that tell kinds of object apart."""

from __future__ import annotations

import datetime
import decimal
import gc
import operator
import re
import types
import typing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from autolayout.core.modules import MODULE_INTERNALS, is_generated
from autolayout.core.objects import MISSING

_ATOMS = frozenset({
    type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), type(MISSING),
    torch.dtype, torch.device, torch.memory_format, torch.layout, torch.finfo, torch.iinfo, re.Pattern,
    decimal.Decimal, datetime.timedelta, datetime.date, operator.itemgetter, types.GenericAlias, types.UnionType,
    typing.TypeVar,
})  # fmt: skip


def atom_text(value: Any) -> str | None:
    """Return an immutable value that leads nowhere as text, and None for any other object."""
    kind = type(value)
    if kind in _ATOMS:
        return "'__main__'" if kind is str and value == "__mp_main__" else repr(value)  # its name in a spawned worker
    if kind in (tuple, torch.Size, slice):
        items = (value.start, value.stop, value.step) if kind is slice else value
        return repr(value) if all(atom_text(item) is not None for item in items) else None
    if issubclass(kind, (np.number, np.bool_, np.dtype)):
        return f"{kind.__name__}({value})"
    return None


def class_name(kind: type) -> str:
    """Return the name that a class has in every copy of a model. torch renames those that it generates."""
    return "GraphModule" if is_generated(kind) else kind.__name__


def namespace_of(kind: type) -> dict[str, Any]:
    """Return the real dict behind a class's read-only ``__dict__``, since only a dict has a version."""
    return gc.get_referents(type.__dict__["__dict__"].__get__(kind))[0]


def is_special(name: str) -> bool:
    """Return whether a name is one of those that Python itself looks up, such as ``__len__``."""
    return name.startswith("__") and name.endswith("__")


@dataclass
class ObjectInfo:
    """One object, seen from the outside.

    A step is the text that leads from an object to another: ``.name``, ``[key]``, or words that stand alone.
    """

    label: str
    parts: dict[str, Any] = field(default_factory=dict)  # by step: what code can reach without naming it
    named: dict[str, Any] = field(default_factory=dict)  # by name: attributes, which matter if the code loads them
    whole: bool = False  # every attribute matters
    unique: bool = False  # it is told from an equal object, even by code that does not use ``is``
    selective: bool = False  # the parts are only those that the code asked for
    grows: bool = False  # parts that are added later do not matter, as in a cache
    is_module: bool = False
    codes: tuple[str, ...] = ()  # the digests of the code that a function accounts for
    problem: str | None = None  # why the object cannot be watched

    def followed(self, names: set[str]) -> dict[str, Any]:
        """Return by step the objects that code which loads these attribute names can get to."""
        wanted = self.named.keys() & names
        if self.whole:
            wanted.update(name for name in self.named if type(name) is str and not is_special(name))
            wanted -= MODULE_INTERNALS - names
        return self.parts | {f".{name}": self.named[name] for name in sorted(wanted)}
