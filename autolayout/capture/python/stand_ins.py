"""Stand-ins for the builtins whose arguments capture has to see, or whose results have to stay traced.

A stand-in is put among a function's globals for the one instruction that loads it. Python's builtins are never
changed, and a stand-in that another thread happens to load behaves as the real thing.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from autolayout.capture.numbers import TracedNumber, concrete, is_number
from autolayout.capture.operators import names
from autolayout.capture.python.bytecode import Load
from autolayout.capture.tracer import Tracer
from autolayout.core.objects import MISSING

# The functions of math that take numbers and return one.
_MATH = names(
    "sqrt exp expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh erf fabs fmod hypot "
    "radians degrees gcd"
)


class StandIns:
    """The stand-ins of one traced run.

    Args:
        tracer: The run's tracer.
        on_name: Called with an object and the name of the attribute that is about to be read or written.
        on_whole: Called with an object whose attributes are all about to be read.
    """

    def __init__(self, tracer: Tracer, on_name: Callable[[Any, str], None], on_whole: Callable[[Any], None]) -> None:
        self._tracer, self._on_name, self._on_whole = tracer, on_name, on_whole
        self._thread = threading.get_ident()
        self.placed: tuple[dict[str, Any], str, Any, Any] | None = None
        maths = {name: self._arithmetic(getattr(math, name)) for name in _MATH}
        self._math = SimpleNamespace(**vars(math) | maths)
        # By id, because most globals cannot be hashed.
        self._anywhere = {
            **{id(function): self._by_name(function) for function in (getattr, hasattr, setattr, delattr)},
            **{id(function): self._whole(function) for function in (vars, dir)},
            **{id(function): self._arithmetic(function, least=2) for function in (max, min)},
            **{id(getattr(math, name)): stand_in for name, stand_in in maths.items()},
            id(len): self._length,
        }
        self._when_called = {id(int): self._arithmetic(int), id(float): self._arithmetic(float), id(type): _type}

    def place(self, frame: FrameType, load: Load) -> None:
        """Shadow the global that the frame is about to load, if it has a stand-in."""
        namespace, name = frame.f_globals, load.global_name
        own = namespace.get(name, MISSING)
        value = frame.f_builtins.get(name) if own is MISSING else own
        stand_in: Any = None if load.attribute else self._anywhere.get(id(value))
        if load.called:
            stand_in = stand_in or self._when_called.get(id(value))
        if value is math and load.attribute in _MATH and getattr(math, load.attribute).__module__ == "math":
            stand_in = self._math
        elif value is isinstance and {"SymInt", "SymFloat"} & set(frame.f_code.co_names):
            stand_in = _isinstance
        if stand_in is not None:
            namespace[name] = stand_in
            self.placed = namespace, name, own, stand_in

    def lift(self) -> None:
        """Undo ``place``."""
        if self.placed is None:
            return
        (namespace, name, own, stand_in), self.placed = self.placed, None
        if namespace.get(name) is not stand_in:
            return
        if own is MISSING:
            del namespace[name]
        else:
            namespace[name] = own

    def _is_tracing(self) -> bool:
        return threading.get_ident() == self._thread and not (self._tracer.pauses or self._tracer.finished)

    def _by_name(self, function: Any) -> Callable[..., Any]:
        def stand_in(*args: Any) -> Any:
            if self._is_tracing() and args[1:] and isinstance(args[1], str):
                self._on_name(args[0], str.__str__(args[1]))
            return function(*args)

        return stand_in

    def _whole(self, function: Any) -> Callable[..., Any]:
        def stand_in(*args: Any) -> Any:
            if not args:
                variables = sys._getframe(1).f_locals
                return variables if function is vars else sorted(variables)
            if self._is_tracing():
                self._on_whole(args[0])
            return function(*args)

        return stand_in

    def _arithmetic(self, function: Any, least: int = 1) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            traced = len(args) >= least and not kwargs and any(issubclass(type(value), TracedNumber) for value in args)
            if traced and self._is_tracing() and all(map(is_number, args)):
                return self._tracer.compute(function, *args)
            return function(*args, **kwargs)

        return stand_in

    def _length(self, value: Any, /) -> Any:
        if type(value) is torch.Tensor and self._is_tracing() and value.dim():
            return value.size(0)
        return len(value)


def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) == 1 and issubclass(type(args[0]), TracedNumber):
        return args[0].__class__
    return type(*args, **kwargs)


def _isinstance(value: Any, kinds: Any, /) -> bool:
    return isinstance(concrete(value) if issubclass(type(value), TracedNumber) else value, kinds)
