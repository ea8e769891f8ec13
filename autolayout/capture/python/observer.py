"""Watch the Python side of a traced run, which no torch function mode can see.

A trace function follows every instruction, and notes what it loads. A profile function sees every call of compiled
code, and blocks the module unless that code is known to be pure or turns up at the tracer.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from autolayout.capture.functions import FunctionCall, is_apply
from autolayout.capture.operators import names
from autolayout.capture.python.bytecode import EVERYTHING, Load, caught_offsets, loads
from autolayout.capture.python.stand_ins import StandIns
from autolayout.capture.tracer import Tracer
from autolayout.core.modules import base_class, is_library, is_ours
from autolayout.guards import purity
from autolayout.guards.object_info import class_name
from autolayout.guards.sources import ASKS_TENSORS, ATTRIBUTE, CODE, ENVIRONMENT, FEATURE, WHOLE, Read, digest

# These modules, and the library code that they call, have no effect and read nothing that a program changes. Those of
# autocast change its state, which the tracer checks for itself.
_TRUSTED = names(
    "abc copyreg typing re importlib._bootstrap numpy._core numpy.core numpy.lib._function_base_impl torch.overrides "
    "torch._ops torch.autograd.function torch.utils._pytree torch.fx._pytree torch.amp torch.cpu.amp torch.cuda.amp"
)
# What these do would be found anyway. They are named to give a better reason, and to save following them.
_REFUSED = {
    "logging": ("logs a message", "Log outside forward."),
    "warnings": ("issues or filters a warning", "Warn outside forward."),
    "random": ("draws from, or seeds, a random generator in Python", "Draw with torch.rand instead."),
    "numpy.random": ("draws from NumPy's random generator", "Draw with torch.rand instead."),
    **dict.fromkeys(("numpy._core.memmap", "numpy.core.memmap"), ("maps a file", "Load it outside forward.")),
    "torch.utils.checkpoint": ("uses activation checkpointing", ""),
    "torch._compile": ("uses activation checkpointing, or another function that torch.compile leaves out", ""),
}
_ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__
_UNSEEN = {
    importlib.import_module.__code__: "imports a module by a computed name",
    **{
        function.__code__: "reads or changes NumPy's settings"
        for function in (np.geterr, np.seterr, np.get_printoptions, np.set_printoptions)
    },
    contextlib.suppress.__exit__.__code__: "suppresses exceptions",
    **{
        getattr(type(os.environ), name).__code__: "lists or changes the environment variables"
        for name in ("__iter__", "__len__", "__setitem__", "__delitem__", "__repr__")
    },
}
# How nn.Module calls forward and finds attributes. A snapshot covers the tables that these read.
_MODULE_MACHINERY = ("_wrapped_call_impl", "_call_impl", "inner", "__getattr__")
_MODULE_WRITERS = ("__init__", "__setattr__", "__delattr__")
_DYNAMO_INIT = "torch._dynamo.mutation_guard"  # from the first torch.compile on, it wraps Module.__init__
# These run whenever an object dies, as the tracer's own do for each tensor.
_WEAK_CALLBACKS = {("torch.utils.weak", "remove"), ("weakref", "remove"), ("_weakrefset", "_remove")}
_SIGNATURES = {inspect.signature.__code__} | {
    member.fget.__code__
    for kind in (inspect.Signature, inspect.Parameter)
    for member in vars(kind).values()
    if isinstance(member, property) and member.fget is not None
}
_FIELD_ATTRIBUTE = re.compile(r"\.(\w+)")  # as in "{config.size}"
_SUGGESTIONS = {"print": "Remove the output from forward.", "warnings.warn": "Warn outside forward."}


def _package_in(home: str, packages: Any) -> str | None:
    """Return the innermost of these packages that a Python module lies in."""
    while home and home not in packages:
        home = home.rpartition(".")[0]
    return home or None


class Observer:
    """Notes on the tracer's current frame what Python code reads, and blocks it for what a graph could not repeat."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.mutations = tracer, tracer.mutations
        self.stand_ins = StandIns(tracer, self._on_name, self._on_whole)
        self.error: Exception | None = None  # our own, kept from the model's code, which might catch it
        self._unfollowed: set[FrameType] = set()  # the running frames of trusted and refused code
        self._functions: list[FunctionCall] = []
        self._awaited: list[tuple[FrameType, int]] = []  # calls of torch functions that the tracer has yet to see
        self._last: FrameType | None = None  # the frame of the latest instruction

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Observe the calling thread, and then give it back its debugger, coverage tool or profiler."""
        profiler: Any = sys.getprofile()
        debugger, hook = sys.gettrace(), self._on_call
        try:
            sys._getframe().f_trace_opcodes = True  # 3.12 sends no such events unless some frame asked beforehand
            self.tracer.hook = hook
            sys.setprofile(self._on_compiled_call)
            sys.settrace(hook)
            yield
        finally:
            sys.settrace(None)
            sys.setprofile(None)
            self.tracer.hook = self._last = None
            self._unfollowed.clear()
            self._awaited.clear()
            self.stand_ins.lift()
            while self._functions:
                self._functions.pop().restore()
            sys.settrace(debugger)
            if callable(profiler):
                sys.setprofile(profiler)
            elif profiler is not None:  # cProfile installs an object that only its own enable() can put back
                profiler.enable()
        if self.error is not None:
            raise self.error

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
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return follower

    def _enter(self, frame: FrameType) -> Callable[..., Any] | None:
        """Decide what to do about a Python function that starts or resumes. Return its trace function, if any."""
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        library = is_library(home)
        if library and is_ours(home):
            return None
        if library and (self._serves_unfollowed(frame, home) or (home, code.co_name) in _WEAK_CALLBACKS):
            self._unfollowed.add(frame)
            return None
        self._note(Read(CODE, digest(code)), frame)
        if library and self._is_known(frame, home):
            self._unfollowed.add(frame)
        elif not (home == nn.Module.__module__ and code.co_name in _MODULE_MACHINERY):
            self.tracer.frame.followed.add(digest(code))
            return self._follower(code, library)
        return None

    def _serves_unfollowed(self, frame: FrameType, home: str) -> bool:
        """Return whether a library function works for trusted code. One that ``tree_map`` was handed does not."""
        caller = frame.f_back
        if caller is None or caller not in self._unfollowed:
            return False
        return not (str(caller.f_globals.get("__name__")).endswith("._pytree") and home.startswith("torch"))

    def _is_known(self, frame: FrameType, home: str) -> bool:
        """Deal with library code that is not followed instruction by instruction, and return whether this is such."""
        code = frame.f_code
        if code is _ENVIRONMENT_LOOKUP:
            self._note(Read(ENVIRONMENT, str(frame.f_locals["key"])), frame)
        elif home == _DYNAMO_INIT or (home == nn.Module.__module__ and code.co_name in _MODULE_WRITERS):
            self.mutations.may_have_changed = True
        elif code in _UNSEEN:
            self.tracer.block(_UNSEEN[code])
        elif (package := _package_in(home, _REFUSED)) is not None:
            self.tracer.block(*_REFUSED[package])
            self.mutations.may_have_changed = True
        elif (package := _package_in(home, _TRUSTED)) is not None:
            self.mutations.may_have_changed |= package.endswith("amp")
            if code.co_name == "handle_torch_function":
                self._note_insides(frame.f_back)
        else:
            return code in _SIGNATURES
        return True

    def _note_insides(self, caller: FrameType | None) -> None:
        """Note the compiled functions under one of torch's Python functions, such as ``torch.relu`` under ``F.relu``.

        They run unobserved, and a kernel may replace them, so a patch of one has to be seen.
        """
        if caller is None or not caller.f_trace_opcodes:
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
        if self.tracer.pauses or event == "call":
            return
        try:
            if event == "return":
                self._unfollowed.discard(frame)
            elif event != "c_call":
                self._after_compiled(frame, function, event == "c_return")
            elif is_apply(function):
                self._functions.append(FunctionCall(self.tracer, function.__self__, frame))
            elif frame.f_trace_opcodes and frame.f_trace is not None:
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
