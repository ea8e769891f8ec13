"""Traced numbers: sizes that carry their real value, and record the arithmetic and the branches taken on them."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import fx


class Recorder(Protocol):
    def compute(self, function: Callable[..., Any], *operands: Any) -> Any: ...
    def decide(self, function: Callable[..., Any] | None, *operands: Any) -> Any: ...
    def guard_type(self, number: TracedNumber) -> None: ...


class _NoSuchAttribute(AttributeError):
    """Code took a traced number for a real SymInt. That is a limit of tracing, and no mistake of ours."""


class TracedNumber:
    """Stands in for an int or a float. Using it in a way that a graph cannot follow guards on its value."""

    def __init__(self, recorder: Recorder, source: fx.Node, value: Any) -> None:
        self.recorder, self.source, self.value = recorder, source, value
        self.type_varies = False  # other inputs could make it an int instead of a float, as in max(size, 1.5)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.type_varies:
            self.recorder.guard_type(self)
        return type(self.value)

    def fixed(self) -> Any:
        """Return the real value, and guard the graph on it."""
        return self.recorder.decide(None, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise _NoSuchAttribute(name)
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        return self.recorder.decide(operator.ne, self, 0)

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.fixed(), dtype=dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return type(self.value), (self.fixed(),)

    def __deepcopy__(self, memo: dict) -> TracedNumber:
        return self

    def __divmod__(self, other: Any) -> tuple:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> tuple:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return self.recorder.compute(round, self, *([] if digits is None else [digits]))

    def _text(self) -> Any:
        # torch._assert(cond, f"...") formats its message on every call, and nothing depends on it.
        return self.value if "_assert" in sys._getframe(2).f_code.co_names else self.fixed()

    def __format__(self, spec: str) -> str:
        return format(self._text(), spec)

    def __repr__(self) -> str:
        return repr(self._text())


def is_number(value: object) -> bool:
    return isinstance(value, (TracedNumber, numbers.Real))


def _binary(function: Callable[..., Any], verb: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, other: Any) -> Any:
        if not is_number(other):
            return NotImplemented
        return getattr(self.recorder, verb)(function, *((other, self) if reflected else (self, other)))

    return method


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: self.recorder.compute(function, self)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    setattr(TracedNumber, f"__{_name}__", _binary(_function, "compute"))
    setattr(TracedNumber, f"__r{_name}__", _binary(_function, "compute", reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(TracedNumber, f"__{_name}__", _binary(getattr(operator, _name), "decide"))
for _function in (operator.neg, operator.pos, operator.abs, math.ceil, math.floor, math.trunc):
    setattr(TracedNumber, f"__{_function.__name__}__", _unary(_function))


# torch's argument parser and torch.Size accept SymInt and SymFloat without asking for their values.
class TracedInt(TracedNumber, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return self.fixed()


class TracedFloat(TracedNumber, torch.SymFloat):  # type: ignore[misc]
    pass


def traced(recorder: Recorder, source: fx.Node, value: Any) -> Any:
    """Return a stand-in for the number that a node computes."""
    return (TracedInt if isinstance(value, int) else TracedFloat)(recorder, source, value)


def concrete(value: Any) -> Any:
    """Return ``value`` with every traced number replaced by its real one, and containers kept where nothing changes."""
    kind = type(value)
    if issubclass(kind, TracedNumber):
        return value.value
    if isinstance(value, (tuple, list)):
        items = [concrete(item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return kind(items) if kind in (list, torch.Size) else tuple(items)
    if kind is dict:
        return {key: concrete(item) for key, item in value.items()}
    if kind is slice:
        return slice(*concrete((value.start, value.stop, value.step)))
    return value
