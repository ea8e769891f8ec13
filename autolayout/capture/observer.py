"""Watch the Python side of a traced run, which no torch function mode can see.

A profile hook finds custom autograd Functions, side effects, Python randomness and the globals that the code reads.
"""

from __future__ import annotations

import builtins
import io
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from autolayout.capture.functions import FunctionCall, is_apply
from autolayout.capture.numbers import Traced, is_number
from autolayout.capture.tracer import Tracer
from autolayout.runtime.state import EVERY_NAME, Describer, is_library

_CLOCKS_AND_FILES = ("time", "posix", "nt", "_io", "io", "_socket")
_GRAD_MODE = ("is_grad_enabled", "_set_grad_enabled", "is_inference_mode_enabled")
_SWITCHES = ("_set_", "set_", "_push_", "_cuda_set", "_record_function")
_LOCK = threading.RLock()  # builtins are patched for the whole process


@dataclass
class Reading:
    """The globals and closure variables of one function, as they were when it was first called."""

    home: str
    namespace: dict[str, Any]
    keys: tuple[str, ...]
    closed_over: list[Any]
    before: object = None

    def describe(self, code: CodeType, paths: dict[int, str]) -> object:
        describer = Describer(frozenset(code.co_names), paths)
        values = [self.namespace.get(key) for key in self.keys] + self.closed_over
        data = [value for value in values if not isinstance(value, torch.nn.Module)]
        return [describer.value(value, 4) for value in data], list(map(id, describer.trail.tensors))


class Observer:
    def __init__(self, tracer: Tracer, paths: dict[int, str]) -> None:
        self.tracer, self.paths = tracer, paths
        self.names: set[str] = {"forward"}
        self.readings: dict[CodeType, Reading | None] = {}
        self._function: FunctionCall | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _LOCK:
            previous: Any = sys.getprofile()
            originals = {name: getattr(builtins, name) for name in ("getattr", "hasattr", "len", "max", "min")}
            try:
                for name, original in originals.items():
                    setattr(builtins, name, self._stand_in(name, original))
                sys.setprofile(self._event)
                yield
            finally:
                sys.setprofile(None)
                if self._function is not None:
                    self._function.restore()
                for name, original in originals.items():
                    setattr(builtins, name, original)
                if previous is not None:  # cProfile installs an object that only its own enable() can put back
                    sys.setprofile(previous) if callable(previous) else previous.enable()

    def _stand_in(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        """A builtin that notes computed attribute names, or that keeps a size traced instead of fixing it."""
        tracer, thread, names = self.tracer, threading.get_ident(), self.names

        def attribute(*args: Any) -> Any:
            if not tracer.pauses and args[1:] and isinstance(args[1], str):
                names.add(args[1])
            return original(*args)

        def length(value: Any, /) -> Any:
            if type(value) is torch.Tensor and not tracer.pauses and threading.get_ident() == thread and value.dim():
                return value.size(0)
            return original(value)

        def extreme(*args: Any, **kwargs: Any) -> Any:
            if args[1:] and not kwargs and any(isinstance(a, Traced) for a in args) and all(map(is_number, args)):
                return tracer.compute(original, *args)
            return original(*args, **kwargs)

        return attribute if name.endswith("attr") else length if name == "len" else extreme

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        tracer = self.tracer
        if self._function is not None and event in ("c_return", "c_exception") and frame is self._function.caller:
            self._function.finish(event == "c_return")
            self._function = None
        elif tracer.pauses or event not in ("call", "c_call"):
            return
        elif event == "c_call" and is_apply(arg):
            self._function = self._function or FunctionCall(tracer, arg.__self__, frame)
        elif event == "c_call":
            if not str(frame.f_globals.get("__name__")).startswith("autolayout.capture"):
                tracer.pauses += 1
                self._builtin(arg, frame)
                tracer.pauses -= 1
        elif frame.f_code not in tracer.frame.codes:
            tracer.frame.codes.add(frame.f_code)
            if frame.f_code not in self.readings:
                tracer.pauses += 1
                self.readings[frame.f_code] = self._read(frame)
                tracer.pauses -= 1

    def _read(self, frame: FrameType) -> Reading | None:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        if home.startswith("autolayout.capture"):
            return None
        self.names.update(code.co_names)
        if is_library(home):
            return None
        # __getattr__ and its kin are handed a name that their caller already mentions.
        if {"vars", "__dict__", "attrgetter"} & set(code.co_names) and not code.co_name.startswith("__"):
            self.names.add(EVERY_NAME)
        keys = tuple(key for key in code.co_names if key in frame.f_globals)
        # A nested function's closure is made during the run; only one that outlives the run is state.
        nested = frame.f_back is not None and any(code in outer.co_consts for outer in self.tracer.frame.codes)
        closed_over = [] if nested else [frame.f_locals.get(name) for name in code.co_freevars]
        reading = Reading(home, frame.f_globals, keys, closed_over)
        reading.before = reading.describe(code, self.paths)
        return reading

    def mutated(self) -> set[CodeType]:
        """The functions whose globals or closures changed during the run."""
        return {code for code, r in self.readings.items() if r and r.describe(code, self.paths) != r.before}

    def _builtin(self, function: Any, caller: FrameType) -> None:
        name, home = function.__name__, getattr(function, "__module__", None) or ""
        owner, tracer = getattr(function, "__self__", None), self.tracer
        housekeeping = str(caller.f_globals.get("__name__")).startswith(("importlib", "_frozen", "logging", "warnings"))
        if caller.f_back is not None and caller.f_back.f_code.co_name == "_pop_mode_temporarily":
            return  # torch's Python functions reach the tracer this way
        if name in _GRAD_MODE:
            tracer.frame.grad_sensitive = True
        elif isinstance(owner, (random.Random, torch.Generator)) or home.startswith("numpy.random"):
            tracer.block("draws from, or seeds, a random generator in Python", "Draw with torch.rand instead.")
        elif name == "print" or (not is_library(caller.f_globals.get("__name__")) and isinstance(owner, io.IOBase)):
            tracer.block("prints or writes to a file", "Remove the output from forward.", contained=True, effect=True)
        elif home in _CLOCKS_AND_FILES and not housekeeping and not is_library(caller.f_globals.get("__name__")):
            tracer.block(f"calls {home}.{name}", "Move the call out of forward.")
        elif home.startswith("torch") and name.startswith(_SWITCHES) and "autocast" not in name:
            checkpointed = "saved_tensors" in name
            what = "uses activation checkpointing or saved-tensor hooks" if checkpointed else f"calls {home}.{name}"
            tracer.block(what, contained=True)
