"""Find what a traced run wrote to Python objects that outlive it.

The tracker holds every object that the code so far could have got at. It grows just before each load runs, so it sees
an object before any write to it. Between module calls it looks for changes, and notes when each happened.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from autolayout.core.modules import original_of
from autolayout.core.objects import MISSING
from autolayout.guards.fast_check import FastCheck, version_of
from autolayout.guards.inspection import Inspector
from autolayout.guards.object_info import ObjectInfo, atom_text
from autolayout.guards.snapshot import Walk
from autolayout.guards.sources import ASKS_TENSORS, ATTRIBUTE, CODE, FEATURE, Read, Reads

_LABEL = ""  # the step under which an object's label is kept


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    text = atom_text(first)
    return text is not None and text == atom_text(second)


def _contents(info: ObjectInfo) -> dict[str, Any]:
    contents = {_LABEL: info.label} | info.parts | {f".{name}": item for name, item in info.named.items()}
    if not info.selective:
        contents[".keys()"] = tuple(info.parts)  # their order
    return contents


@dataclass(eq=False)
class _Entry:
    value: Any
    info: ObjectInfo
    contents: dict[str, Any]


@dataclass
class _History:
    """The values that one step of one object had: the first, then each new one with the time it was found."""

    first: Any
    needs_name: bool  # code gets there only by a load that names it
    later: list[tuple[int, Any]] = field(default_factory=list)

    def at(self, time: float) -> Any:
        return next((value for found, value in reversed(self.later) if found <= time), self.first)


@dataclass(frozen=True)
class Change:
    """A place that a call can reach, and that does not hold one value before it, after it and at the end of the run."""

    index: int  # of the object, in the call's Walk
    step: str
    by_the_call: bool


class MutationTracker:
    """Watches the objects that a run can reach. Its methods run torch functions, so the tracer must be paused."""

    def __init__(self) -> None:
        self.reads = Reads(features={ASKS_TENSORS})
        self.time = 0
        self.may_have_changed = False
        self._inspector = Inspector(self.reads)
        self._noted: set[Read] = set()
        self._entries: dict[int, _Entry] = {}
        self._by_name: dict[str, list[_Entry]] = defaultdict(list)  # who has an attribute that was not loaded yet
        self._by_code: dict[str, list[_Entry]] = defaultdict(list)
        self._tables: list[dict] = []
        self._versions: list[object] = []
        self._owners: list[_Entry] = []
        self._known_tables: set[tuple[int, int]] = set()
        self._restless: dict[int, _Entry] = {}  # those whose changes show in no dict's version
        self._histories: dict[int, dict[str, _History]] = defaultdict(dict)

    def __contains__(self, value: object) -> bool:
        return id(original_of(value)) in self._entries

    def has_noted(self, read: Read) -> bool:
        """Return whether ``note`` has had this Read."""
        return read in self._noted

    def note(self, read: Read) -> None:
        """Take in the objects that a load is about to make reachable."""
        self._noted.add(read)
        self.reads.add(read)
        if read.kind == ATTRIBUTE:
            self.reach(*[entry.info.named.get(read.key) for entry in self._by_name.pop(read.key, ())])
        elif read.kind != FEATURE:
            for entry in list(self._by_code[read.key] if read.kind == CODE else self._entries.values()):
                self._update(entry)
                self.reach(*entry.info.followed(self.reads.names).values())

    def reach(self, *values: Any) -> None:
        """Take in some objects, and all that the loads so far lead to from them."""
        stack, names = list(values), self.reads.names
        while stack:
            value = original_of(stack.pop())
            if id(value) in self._entries or atom_text(value) is not None:
                continue
            info, fast_check = self._inspect(value)
            entry = self._entries[id(value)] = _Entry(value, info, _contents(info))
            self._watch(entry, fast_check)
            for name in info.named.keys() - names:
                self._by_name[name].append(entry)
            for code in info.codes:
                self._by_code[code].append(entry)
            stack += info.followed(names).values()

    def _inspect(self, value: Any) -> tuple[ObjectInfo, FastCheck]:
        fast_check = self._inspector.fast_check = FastCheck()
        return self._inspector.inspect(value), fast_check

    def _watch(self, entry: _Entry, fast_check: FastCheck) -> None:
        if fast_check.has_more_than_tables() and not entry.info.is_module:
            self._restless[id(entry)] = entry
        for table, version in zip(fast_check.tables, fast_check.versions, strict=True):
            if (id(entry), id(table)) not in self._known_tables:
                self._known_tables.add((id(entry), id(table)))
                self._tables.append(table)
                self._versions.append(version)
                self._owners.append(entry)

    def _update(self, entry: _Entry) -> None:
        info, fast_check = self._inspect(entry.value)
        before, now = entry.contents, _contents(info)
        for step in before.keys() | now.keys():
            if info.selective and (step not in before or step == _LABEL) and step[1:] not in info.named:
                continue  # first seen now, because more code has run
            old, new = before.get(step, MISSING), now.get(step, MISSING)
            if old is not new and not _same(old, new):
                needs_name = info.selective or step[1:] in info.named or step[1:] in entry.info.named
                history = self._histories[id(entry.value)].setdefault(step, _History(old, needs_name))
                history.later.append((self.time + 1, new))
        entry.info, entry.contents = info, now
        self._watch(entry, fast_check)

    def check(self, everything: bool = False) -> int:
        """Look for changes, and return the time, which counts these checks.

        Without ``everything``, only changes that are undone later can be missed, and only if compiled code made them.
        """
        if everything:
            suspects = list(self._entries.values())
        elif self.may_have_changed:
            versions = list(map(version_of, self._tables))
            suspects = list(self._restless.values())
            if versions != self._versions:
                rows = zip(self._owners, versions, self._versions, strict=True)
                suspects += {id(owner): owner for owner, new, old in rows if new != old}.values()
                self._versions = versions
        else:
            return self.time
        for entry in suspects:
            self._update(entry)
        self.may_have_changed = False
        self.time += 1
        return self.time

    def may_outlast(self, model: nn.Module, own: Collection[object] = ()) -> bool:
        """Return whether the run may have changed anything but attributes of the model's modules, and ``own``."""
        changed = self._histories.keys() - {*(id(original_of(module)) for module in model.modules()), *map(id, own)}
        return any(map(self._histories.get, changed)) or any(entry.info.problem for entry in self._entries.values())

    def changes_in(self, walk: Walk, names: set[str], entered: int, left: int, undone: bool = False) -> list[Change]:
        """Return each change that concerns the call between two times, whose state ``walk`` describes as it is now.

        With ``undone``, those that the call itself undoes count too.
        """
        changes = []
        for key in self._histories.keys() & walk.indices.keys():
            index = walk.indices[key]
            info, edges = walk.infos[index], walk.nodes[index].edges
            for step, history in self._histories[key].items():
                if history.needs_name and not (step in edges or step[1:] in names or info.whole):
                    continue
                values = [history.at(time) for time in (entered, left, float("inf"))]
                values += [value for time, value in history.later if undone and entered < time <= left]
                if not all(_same(value, history.first) for value in values):
                    changes.append(Change(index, step, not _same(values[0], values[1])))
        return sorted(changes, key=_how_telling)


def _how_telling(change: Change) -> tuple:
    return not change.by_the_call, change.index, change.step == ".keys()", change.step
