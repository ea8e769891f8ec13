"""Take a snapshot, as plain data, of all the Python state that a call's code could have read, and compare two.

The walk starts at a module. It enters every container, every attribute whose name the code loaded, every class, and
the globals, closure variables, imports and defaults of every function that ran, to any depth. A snapshot holds no
identities, so one that was taken of a throwaway copy applies to the model itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from autolayout.core.modules import is_library, original_of
from autolayout.guards.inspection import ORDER, Inspector
from autolayout.guards.object_info import ObjectInfo, atom_text
from autolayout.guards.sources import BY_KEY, COMPARES_IDENTITY, Reads

_LONGEST_VALUE = 60  # characters, in a message
_CLASS_AS_KEY = re.compile(r"""\["<class '([\w.<>]+)\.(\w+)'>"\]""")  # the step to the item under str(a class)


class Node(NamedTuple):
    """One object. Each edge leads by a step to the index of another Node, or to an atom's text."""

    label: str
    edges: dict[str, int | str]
    unique: bool = False
    grows: bool = False  # as in ObjectInfo


def _joined(path: str, step: str) -> str:
    return path + step if step[0] in ".[(" else step.rstrip("'").removesuffix(BY_KEY)


class Walk:
    """The snapshot of what can be reached from some roots, with the live objects behind it."""

    def __init__(self, inspector: Inspector, roots: dict[str, Any]) -> None:
        self.nodes: list[Node] = []
        self.objects: list[Any] = [roots]
        self.infos: list[ObjectInfo] = []
        self.indices: dict[int, int] = {}  # by the id of each object
        self._arrivals: list[tuple[int, str]] = [(0, "")]
        for index, value in enumerate(self.objects):  # the list grows meanwhile
            info = inspector.inspect(value) if index else ObjectInfo("the roots", roots)
            edges = {step: self._edge(index, step, part) for step, part in info.followed(inspector.reads.names).items()}
            self.infos.append(info)
            self.nodes.append(Node(info.label, edges, info.unique, info.grows))

    def _edge(self, origin: int, step: str, value: Any) -> int | str:
        text = atom_text(value)
        if text is not None:
            return text
        value = original_of(value)
        if id(value) not in self.indices:
            self.indices[id(value)] = len(self.objects)
            self.objects.append(value)
            self._arrivals.append((origin, step))
        return self.indices[id(value)]

    def last_function_before(self, index: int) -> FunctionType | None:
        """Return the function through whose globals or closure an object is reached, which may be the object itself."""
        while index and type(self.objects[index]) is not FunctionType:
            index = self._arrivals[index][0]
        return self.objects[index] if index else None

    def steps_to(self, index: int) -> list[str]:
        """Return the shortest way from the roots to an object."""
        steps = []
        while index:
            index, step = self._arrivals[index]
            steps.append(step)
        return steps[::-1]


def path_of(steps: Iterable[str]) -> str:
    """Return steps as a user would write them, such as ``self.config.sizes[0]``."""
    path = ""
    for step in filter(None, steps):
        path = _joined(path, step)
    return path


class Difference(NamedTuple):
    """What a comparison found."""

    change: str | None  # the first change, in words
    restrided: bool = False  # some tensor has its dimensions in another order, which is no change by itself
    atom: tuple[tuple[str, ...], str] | None = None  # if a plain value changed: the steps to it, and its earlier text


def _changed(path: str, then: str, now: str) -> Difference:
    then, now = (text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..." for text in (then, now))
    return Difference(f"{path} changed since it was optimized, from {then} to {now}")


def _shown(nodes: list[Node], edge: int | str | None) -> str:
    if edge is None:
        return "not set"
    return edge if isinstance(edge, str) else nodes[edge].label


def _is_for_another_class(step: str, nodes: list[Node]) -> bool:
    """Return whether a dict's key is the text of a class that the code cannot reach, and so could not have looked up.

    transformers adds such a key to a registry for each kind of model that a program builds.
    """
    found = _CLASS_AS_KEY.fullmatch(step)
    if found is None or is_library(found[1]):
        return False
    return all(node.label != f"the class {found[2]}" for node in nodes)


def compare(then: list[Node], now: list[Node], reads: Reads) -> Difference:
    """Walk two snapshots side by side, and return where code with these Reads could tell them apart.

    Equal objects count as the same, since copying a model splits and merges them. Modules, tensors, functions and
    classes must also be shared in the same way, and so must everything if the code compares identities.
    """
    strict, restrided = COMPARES_IDENTITY in reads.features, False
    pairs: list[tuple[int, int, bool, str, tuple[str, ...]]] = [(0, 0, False, "", ())]
    seen = {(0, 0, False)}
    partners: tuple[dict[int, tuple[int, str]], dict[int, tuple[int, str]]] = {}, {}
    for old_index, new_index, by_key, path, steps in pairs:  # the list grows meanwhile
        old, new = then[old_index], now[new_index]
        if old.label != new.label:
            return _changed(path, old.label, new.label)
        if old.unique or strict:
            partner, first_path = partners[0].setdefault(old_index, (new_index, path))
            if partner != new_index:
                return _changed(path, f"the same object as {first_path}", "another one")
            partner, first_path = partners[1].setdefault(new_index, (old_index, path))
            if partner != old_index:
                return _changed(path, "an object of its own", f"the same as {first_path}")
        for step in old.edges if old.grows else old.edges | new.edges:
            before, after = old.edges.get(step), new.edges.get(step)
            if isinstance(before, int) and isinstance(after, int):
                pair = before, after, step.endswith(BY_KEY)
                if pair not in seen:
                    seen.add(pair)
                    pairs.append((*pair, _joined(path, step), (*steps, step)))
            elif before != after and step == ORDER and before and after:
                restrided = True
            elif before != after and not (by_key and _is_for_another_class(step, then)):
                found = _changed(_joined(path, step), _shown(then, before), _shown(now, after))
                return found._replace(atom=((*steps, step), before)) if isinstance(before, str) else found
        if not (old.grows or by_key) and list(old.edges) != list(new.edges):
            return _changed(f"the order of {path}", " ".join(old.edges), " ".join(new.edges))
    return Difference(None, restrided)


def compare_atom(inspector: Inspector, roots: dict[str, Any], atom: tuple[tuple[str, ...], str]) -> Difference | None:
    """Return how the plain value that an earlier comparison found changed differs now, or None if it may not."""
    (first, *steps), before = atom
    value = roots[first]
    for step in steps:
        reached = (
            inspector.inspect(original_of(value)).followed(inspector.reads.names) if atom_text(value) is None else {}
        )
        if step not in reached:
            return None
        value = reached[step]
    now = atom_text(value)
    return None if now in (None, before) else _changed(path_of(atom[0]), before, str(now))._replace(atom=atom)
