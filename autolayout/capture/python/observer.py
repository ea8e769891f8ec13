"""Watch the Python side of a traced run, which no torch function mode can see.

A trace function follows every instruction, and notes what it loads. A profile function sees every call of compiled
code, and blocks the module unless that code is known to be pure or turns up at the tracer.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from autolayout import private
from autolayout.capture.functions import FunctionCall, is_apply
from autolayout.capture.python import library_code
from autolayout.capture.python.bytecode import EVERYTHING, Load, caught_offsets, loads
from autolayout.capture.python.hooks import Hooks
from autolayout.capture.python.stand_ins import StandIns
from autolayout.capture.tracer import Tracer
from autolayout.core.modules import base_class, is_library, is_ours
from autolayout.guards import purity
from autolayout.guards.object_info import class_name
from autolayout.guards.sources import (
    ASKS_TENSORS,
    ATTRIBUTE,
    CODE,
    ENVIRONMENT,
    FEATURE,
    LOG_LEVEL,
    WHOLE,
    Read,
    digest,
)

_FIELD_ATTRIBUTE = re.compile(r"\.(\w+)")  # as in "{config.size}"
_SUGGESTIONS = {"print": "Remove the output from forward.", "warnings.warn": "Warn outside forward."}


class Observer:
    """Notes on the tracer's current frame what Python code reads, and blocks it for what a graph could not repeat."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.mutations = tracer, tracer.mutations
        self.stand_ins = StandIns(tracer, self._on_name, self._on_whole)
        self.error: Exception | None = None  # our own, kept from the model's code, which might catch it
        self._hooks = Hooks()
        self._unfollowed: set[FrameType] = set()  # the running frames of trusted and refused code
        self._functions: list[FunctionCall] = []
        self._awaited: list[tuple[FrameType, int]] = []  # calls of torch functions that the tracer has yet to see
        self._importing: FrameType | None = None
        self._last: FrameType | None = None  # the frame of the latest instruction

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Observe the calling thread."""
        hook = self.tracer.hook = self._on_call
        try:
            with self._hooks.installed(hook, self._on_compiled_call):
                yield
        finally:
            self.tracer.hook = self._last = None
            self._unfollowed.clear()
            self._awaited.clear()
            self.stand_ins.lift()
            while self._functions:
                self._functions.pop().restore()

    def _note(self, read: Read, frame: FrameType) -> None:
        reads = self.tracer.frame.reads
        if read not in reads:
            reads[read] = frame.f_code, frame.f_lineno, is_library(frame.f_globals.get("__name__"))
            self.tracer.note(read)

    def _on_name(self, owner: Any, name: str) -> None:
        frame = sys._getframe(2)
        with self.tracer.paused():
            self.mutations.may_have_changed |= "setattr" in frame.f_code.co_names or "delattr" in frame.f_code.co_names
            self._note(Read(ATTRIBUTE, name), frame)
            if issubclass(type(owner), torch.Tensor) and not hasattr(type(owner), name):
                self._note(Read(FEATURE, ASKS_TENSORS), frame)

    def _on_whole(self, owner: Any, frame: FrameType | None = None) -> None:
        frame = frame or sys._getframe(2)
        with self.tracer.paused():
            self.mutations.may_have_changed = True
            if issubclass(type(owner), torch.Tensor):
                self.tracer.block("reads all Python attributes of a tensor")
            elif owner in self.mutations:  # otherwise the call made it, or was passed it
                kind = base_class(owner) if issubclass(type(owner), nn.Module) else type(owner)
                self._note(Read(WHOLE, class_name(kind)), frame)

    # The trace function.

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Callable[..., Any] | None:
        if self.tracer.pauses or self.tracer.rewriting:
            return None
        try:
            frame.f_trace = follower = self._enter(frame)
        except Exception as error:
            self.error = self.error or error
            return None
        if follower is not None:
            self._hooks.follow(frame, follower)
        return follower

    def _enter(self, frame: FrameType) -> Callable[..., Any] | None:
        """Decide what to do about a Python function that starts or resumes. Return its trace function, if any."""
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        library = is_library(home)
        if library and is_ours(home):
            return None
        if code is library_code.IMPORT:  # which runs a Python module's code once, and so is no part of the call
            self._importing = frame
            self.tracer.pauses += 1
            return None
        if library:
            self._note_query(frame)
        if library and (self._serves_unfollowed(frame, home) or (home, code.co_name) in library_code.WEAK_CALLBACKS):
            self._unfollowed.add(frame)
            return None
        self._note(Read(CODE, digest(code)), frame)
        if library and self._is_known(frame, home):
            self._unfollowed.add(frame)
        elif not (home == nn.Module.__module__ and code.co_name in private.MODULE_MACHINERY):
            self.tracer.frame.followed.add(digest(code))
            return self._follower(code, library)
        return None

    def _note_query(self, frame: FrameType) -> None:
        """Guard on a lookup in a registry of classes, unless it is ours or a step of another such lookup."""
        query = library_code.query_of(frame)
        if query is None or query in self.tracer.frame.outside or frame.f_back is None:
            return
        caller = frame.f_back.f_globals.get("__name__")
        if caller != "abc" and not is_ours(caller):
            self.tracer.frame.rely_on(query)
            self.mutations.reach(query)

    def _serves_unfollowed(self, frame: FrameType, home: str) -> bool:
        """Return whether a library function works for trusted code. One that ``tree_map`` was handed does not."""
        caller = frame.f_back
        if caller is None or caller not in self._unfollowed:
            return False
        return not (caller.f_globals.get("__name__") in private.PYTREE_MODULES and home.startswith("torch"))

    def _is_known(self, frame: FrameType, home: str) -> bool:
        """Deal with library code that is not followed instruction by instruction, and return whether this is such."""
        code = frame.f_code
        if code is library_code.ENVIRONMENT_LOOKUP:
            self._note(Read(ENVIRONMENT, str(frame.f_locals["key"])), frame)
        elif code is library_code.LOG_LEVEL_TEST and type(level := frame.f_locals["level"]) is int:
            self._note(Read(LOG_LEVEL, str(level)), frame)
        elif code is library_code.PROTOCOL_TEST:
            for name in library_code.protocol_members(frame.f_locals["cls"]):
                self._note(Read(ATTRIBUTE, name), frame)
        elif code in library_code.LOG_FUNCTIONS:
            return False
        elif home == private.MUTATION_GUARD_MODULE or (
            home == nn.Module.__module__ and code.co_name in library_code.MODULE_WRITERS
        ):
            self.mutations.may_have_changed = True
        elif code in library_code.UNSEEN:
            self.tracer.block(library_code.UNSEEN[code])
        elif (package := library_code.package_in(home, library_code.REFUSED)) is not None:
            self.tracer.block(*library_code.REFUSED[package])
            self.mutations.may_have_changed = True
        elif (package := library_code.package_in(home, library_code.TRUSTED)) is not None:
            self.mutations.may_have_changed |= package.endswith("amp")
            if code.co_name == "handle_torch_function":
                self._note_insides(frame.f_back)
        else:
            return code in library_code.SIGNATURES
        return True

    def _note_insides(self, caller: FrameType | None) -> None:
        """Note the compiled functions under one of torch's Python functions, such as ``torch.relu`` under ``F.relu``.

        They run unobserved, and a kernel may replace them, so a patch of one has to be seen.
        """
        if caller is None or caller not in self._hooks.followers:
            return
        for load in loads(caller.f_code).values():
            if load.global_name != "torch":
                continue
            name = load.reads[0].source[-1][1]
            if isinstance(name, str) and name.strip("_") in caller.f_code.co_name:
                self._note(load.reads[0], caller)

    def _follower(self, code: CodeType, library: bool) -> Callable[..., Any]:
        tracer, stand_ins, table = self.tracer, self.stand_ins, loads(code)
        caught = frozenset() if library else caught_offsets(code)
        operations: int | None = None  # how many had run before the last instruction, if its errors are caught

        def follow(frame: FrameType, event: str, arg: Any) -> Callable[..., Any]:
            nonlocal operations
            try:
                if stand_ins.placed is not None:
                    stand_ins.lift()
                if caught:
                    if operations is not None and operations != tracer.operations:
                        tracer.block("runs torch functions inside try and except", "Test for the case beforehand.")
                    operations = tracer.operations if frame.f_lasti in caught else None
                if event == "opcode":
                    self._last = frame
                    if (load := table.get(frame.f_lasti)) is not None:
                        self._before(load, frame, library)
                elif event == "exception":
                    self._on_exception(arg[1], frame)
                elif arg is not None and self._last is not frame and not code.co_flags & inspect.CO_GENERATOR:
                    tracer.block("runs code that Python did not let autolayout follow")
            except Exception as error:
                self.error = self.error or error
            return follow

        return follow

    def _before(self, load: Load, frame: FrameType, library: bool) -> None:
        for read in load.reads:
            if read.kind != FEATURE or not library:
                self._note(read, frame)
        if load.global_name:
            self.stand_ins.place(frame, load)
        for variable in load.key_variables:
            value = frame.f_locals.get(variable)
            if issubclass(type(value), str):
                self._note(Read(ATTRIBUTE, str.__str__(value)), frame)
        if load.whole_variable:
            self._on_whole(frame.f_locals.get(load.whole_variable), frame)
        self.mutations.may_have_changed |= load.writes

    def _on_exception(self, error: object, frame: FrameType) -> None:
        if isinstance(error, AttributeError) and issubclass(type(error.obj), torch.Tensor):
            self._note(Read(FEATURE, ASKS_TENSORS), frame)

    # The profile function.

    def _on_compiled_call(self, frame: FrameType, event: str, function: Any) -> None:
        if frame is self._importing and event == "return":
            self._importing = None
            self.tracer.pauses -= 1
        if self.tracer.pauses or event == "call":
            return
        try:
            if event == "return":
                self._unfollowed.discard(frame)
                self._hooks.followers.pop(frame, None)
            elif event != "c_call":
                self._after_compiled(frame, function, event == "c_return")
            elif is_apply(function):
                self._functions.append(FunctionCall(self.tracer, function.__self__, frame))
            elif frame in self._hooks.followers:
                self._before_compiled(frame, function)
        except Exception as error:
            self.error = self.error or error

    def _before_compiled(self, frame: FrameType, function: Any) -> None:
        tracer, name = self.tracer, purity.name_of(function)
        if purity.is_pure(function):
            self.mutations.may_have_changed |= purity.is_method(function)
            if function.__name__ in ("format", "format_map") and issubclass(type(function.__self__), str):
                for attribute in _FIELD_ATTRIBUTE.findall(function.__self__):
                    self._note(Read(ATTRIBUTE, attribute), frame)
        elif function in purity.REFLECTIVE:  # reached under another name, so its arguments are not known
            self._note(EVERYTHING, frame)
            self.mutations.may_have_changed = True
        elif not purity.is_torch_function(function):
            tracer.block(f"calls {name}", _SUGGESTIONS.get(name, "Move the call out of forward."))
            self.mutations.may_have_changed = True
        elif function.__name__ in purity.GRAD_MODE:
            tracer.frame.grad_sensitive = True
        elif purity.flag_reader(function) is None:  # a snapshot repeats the read of a flag
            self._awaited.append((frame, tracer.calls))

    def _after_compiled(self, frame: FrameType, function: Any, succeeded: bool) -> None:
        if self._functions and self._functions[-1].caller is frame:
            self._functions.pop().finish(succeeded)
        elif self._awaited and self._awaited[-1][0] is frame and self._awaited.pop()[1] == self.tracer.calls:
            self.tracer.block(f"calls {purity.name_of(function)}, which cannot be traced")
            self.mutations.may_have_changed = True
