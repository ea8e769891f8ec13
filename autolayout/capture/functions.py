"""Trace a custom autograd Function as one node, so that its own backward still runs."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

import torch

from autolayout import private
from autolayout.capture.tracer import Pending, Tracer, is_plain


def call_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Graphs call this, because a bound ``apply`` has no importable name."""
    return function.apply(*args, **kwargs)


def is_apply(builtin: Any) -> bool:
    owner = builtin.__self__
    return builtin.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


class FunctionCall:
    """One ``apply`` in progress. It is C code, so its arguments are caught on their way into ``forward``."""

    def __init__(self, tracer: Tracer, function: Any, caller: FrameType) -> None:
        self.tracer, self.function, self.caller = tracer, function, caller
        self.pending: Pending | None = None
        self.result: Any = None
        self._own, self._patched = vars(function).get("forward"), True
        forward = function.forward
        function.forward = staticmethod(
            functools.wraps(forward)(lambda *args, **kwargs: self._run(forward, args, kwargs))
        )

    def restore(self) -> None:
        if self._patched:
            self._patched = False
            delattr(self.function, "forward") if self._own is None else setattr(self.function, "forward", self._own)

    def _run(self, forward: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.restore()
        given = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
        if any(map(callable, given)):  # such as reentrant checkpointing: the modules inside get graphs of their own
            return forward(*args, **kwargs)
        with self.tracer.paused():
            pending = self.pending = Pending(self.tracer, given, kwargs)
            result = forward(*args, **kwargs)
            # torch would wrap an input that is returned as it came in a view that cannot be seen from here.
            pairs = zip(pending.tensors, pending.versions, strict=True)
            unchanged = {id(tensor) for tensor, version in pairs if private.version(tensor) == version}
            parts = [p.view_as(p) if id(p) in unchanged else p for p in (result if type(result) is tuple else [result])]
            self.result = tuple(parts) if type(result) is tuple else parts[0]
            return self.result

    def finish(self, succeeded: bool) -> None:
        self.restore()
        tracer, pending, name = self.tracer, self.pending, self.function.__name__
        tracer.pauses += 1
        if succeeded and pending and all(map(is_plain, self.result if type(self.result) is tuple else [self.result])):
            pending.args = (self.function, *pending.args)
            tracer.finish(pending, "call_function", call_function, self.result, name, opaque=True, effect=True)
        else:
            tracer.block(f"applies {name}, which takes or returns more than tensors", contained=True, effect=True)
        tracer.pauses -= 1
