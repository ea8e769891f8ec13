"""Decide whether the Python state that a call read can be guarded, and take a snapshot of it if so."""

from __future__ import annotations

from types import CodeType, SimpleNamespace
from typing import Any

from autolayout.capture.frames import Frame, GraphBreak, source_of
from autolayout.capture.interruptions.places import is_noticed
from autolayout.capture.program import SourceLine
from autolayout.capture.python.mutation_tracker import Change, MutationTracker
from autolayout.core.modules import Replacement, is_installed
from autolayout.guards.object_info import class_name
from autolayout.guards.snapshot import Walk, path_of
from autolayout.guards.sources import ATTRIBUTE, CODE, COMPARES_OBJECTS, MAKES_TEXT, Read, Reads, is_rewritten
from autolayout.guards.state_guard import AssumedState, walk_from


class Unguardable(Exception):
    """A call reads or writes Python state that no guard could cover."""

    def __init__(self, graph_break: GraphBreak, culprit: object) -> None:
        super().__init__(graph_break.reason)
        self.graph_break = graph_break
        self.culprit = culprit  # the same for a call and for a caller that fails only because of it


def _is_about(read: Read, step: str) -> bool:
    if read.kind == ATTRIBUTE:
        return step == f".{read.key}"
    return bool(read.source) and step.split(" ")[-1].replace("[", ".").split(".")[0] == read.source[0][1]


def _line_of(frame: Frame, steps: list[str]) -> SourceLine | None:
    """Return the line of the user's code that loaded the last of these steps."""
    places = [(read, code, line) for read, (code, line, library) in frame.reads.items() if not library]
    for step in reversed(steps):
        for read, code, line in places:
            if _is_about(read, step):
                return source_of(code, line)
    return None


def _may_be_set_up(walk: Walk, change: Change) -> bool:
    """Return whether a change is of a kind that only a first call makes: an import, or a package's cache."""
    function = walk.last_function_before(change.index)
    return change.step.startswith("the import ") or (function is not None and is_installed(function))


def _check_objects(frame: Frame, walk: Walk, reads: Reads, mutations: MutationTracker, is_first: bool) -> None:
    # A graph leaves out a change that is undone later, but an interruption in between could have seen it.
    for change in mutations.changes_in(walk, reads.names, frame.entered, frame.left, bool(frame.interruptions)):
        if is_first and _may_be_set_up(walk, change):
            continue
        steps = [*walk.steps_to(change.index), change.step]
        reason = f"changes {path_of(steps)}"
        if not change.by_the_call:
            reason = f"reads {path_of(steps)}, which changes while the model runs"
        suggestion = "Return the value, pass it as an argument, or keep it in a buffer that is updated in place."
        graph_break = GraphBreak(reason, _line_of(frame, steps), suggestion=suggestion)
        raise Unguardable(graph_break, (id(walk.objects[change.index]), change.step))
    for index, info in enumerate(walk.infos):
        if info.problem is not None:
            steps = walk.steps_to(index)
            reason = f"uses {path_of(steps)}, {info.problem}, whose state cannot be watched"
            graph_break = GraphBreak(
                reason, _line_of(frame, steps), suggestion="Use it outside forward, and pass the result."
            )
            raise Unguardable(graph_break, id(walk.objects[index]))


def _check_code(frame: Frame, walk: Walk) -> None:
    """Require a way to every function that ran. Otherwise the code read something that the walk did not find."""
    unreached = frame.followed - {code for info in walk.infos for code in info.codes}
    for read, (code, _, _) in frame.reads.items():
        if read.kind == CODE and read.key in unreached:
            reason = (
                f"runs {getattr(code, 'co_qualname', code.co_name)}, which it found in a way that cannot be watched"
            )
            raise Unguardable(GraphBreak(reason, source_of(code)), read.key)


def _namespaces_read_whole(walk: Walk, reads: Reads) -> set[str]:
    """Return the classes of the SimpleNamespaces that the call may have turned into text, or compared with another.

    Compiled code does both. It reads every attribute, and no instruction shows that.
    """
    kinds = [type(value) for value in walk.objects if issubclass(type(value), SimpleNamespace)]
    has_another = len(kinds) > 1 or any(value is SimpleNamespace for value in walk.objects)
    if MAKES_TEXT in reads.features or (COMPARES_OBJECTS in reads.features and has_another):
        return set(map(class_name, kinds))
    return set()


def _users_names(frame: Frame) -> frozenset[str]:
    codes: set[CodeType] = {code for code, _, library in frame.reads.values() if not library}
    computed = [read.key for read, (_, _, library) in frame.reads.items() if read.kind == ATTRIBUTE and not library]
    return frozenset(computed).union(*(code.co_names for code in codes))


def assumed_state(frame: Frame, mutations: MutationTracker, is_first: bool = False) -> AssumedState:
    """Take a snapshot of the state that a finished call depends on.

    With ``is_first``, the call is excused the changes that a second one is not expected to make.

    Raises:
        Unguardable: If the call changed some of that state, or if some of it cannot be watched.
    """
    reads = Reads()
    for read in frame.reads:
        reads.add(read)
    entry: Any = vars(frame.module).get(frame.method)
    own = entry.own_forward if isinstance(entry, Replacement) else entry
    hidden = frame.method if own is None or is_rewritten(own) else ""
    outside = {name: value for value, name in frame.outside.items()}
    walk, places = walk_from(frame.module, reads, outside, hidden)
    while more := _namespaces_read_whole(walk, reads) - reads.whole:
        reads.whole |= more
        walk, places = walk_from(frame.module, reads, outside, hidden)
    _check_objects(frame, walk, reads, mutations, is_first)
    _check_code(frame, walk)
    if any(any(footprint.tensor_attributes) for footprint in frame.interruptions):
        reason = "gives a hook or a store a tensor with Python attributes"
        raise Unguardable(GraphBreak(reason), reason)
    if is_noticed(frame.interruptions, places):
        reason = "has a hook or a store that may change something that it reads"
        raise Unguardable(GraphBreak(reason, suggestion="Store under a name that forward does not read."), reason)
    return AssumedState(reads, walk.nodes, outside, hidden, _users_names(frame))
