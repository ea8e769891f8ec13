"""Saved-tensor hooks around a call: a user's own, and those of activation checkpointing.

A graph saves other tensors for backward than the module's code does, and in other layouts. A user's hooks must see the
original's. A checkpoint accepts either, but its recomputation has to save exactly what its forward pass did, although
a guard may answer differently by then. So the forward pass notes the graphs that it ran, and the recomputation repeats
them without asking the guards.
"""

from __future__ import annotations

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from autolayout import private


class _Region:
    """The calls that one checkpointed function made, each with its notes."""

    def __init__(self) -> None:
        self.calls: defaultdict[Hashable, list[list[Any]]] = defaultdict(list)
        self.recomputing: weakref.ref | None = None  # the hook, which is new for each recomputation
        self.repeated: Counter[Hashable] = Counter()


_regions: weakref.WeakKeyDictionary[Any, _Region] = weakref.WeakKeyDictionary()


class Checkpoint(NamedTuple):
    """The activation checkpoint that is running."""

    region: _Region
    is_recomputing: bool

    def notes(self, caller: Hashable) -> tuple[Hashable, list[Any]]:
        """Return the place of a caller's next call in the checkpoint, and that call's notes.

        In the forward pass the list is new, for the caller to fill. Each recomputation of that call gets the same list.
        """
        calls = self.region.calls[caller]
        if not self.is_recomputing:
            calls.append([])
            return (caller, len(calls) - 1), calls[-1]
        index = self.region.repeated[caller]
        self.region.repeated[caller] += 1
        return (caller, index), calls[index] if index < len(calls) else []


def checkpoint_of(hook: Callable[..., Any]) -> Checkpoint | None:
    """Return the checkpoint that a pack hook belongs to, or None if it is the user's own."""
    function = inspect.unwrap(hook)
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return None
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if private.CHECKPOINT_IN_FORWARD in closure:
        return Checkpoint(_regions.setdefault(closure[private.CHECKPOINT_IN_FORWARD].cell_contents, _Region()), False)
    if private.CHECKPOINT_IN_RECOMPUTATION not in closure:
        return None
    region = _regions.setdefault(closure[private.CHECKPOINT_IN_RECOMPUTATION].cell_contents(), _Region())
    if region.recomputing is None or region.recomputing() is not hook:
        region.recomputing, region.repeated = weakref.ref(hook), Counter()
    return Checkpoint(region, True)
