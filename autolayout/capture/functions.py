"""Trace a custom autograd Function as one node, so that its own backward still runs."""

from __future__ import annotations

import dataclasses
import functools
import threading
from types import FrameType
from typing import Any

import torch

from autolayout import private
from autolayout.capture.frames import Frame, ambient_state
from autolayout.capture.program import info
from autolayout.capture.tracer import Pending, Tracer, is_plain


def call_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a Function. Graphs call this, because a bound ``apply`` has no importable name."""
    return function.apply(*args, **kwargs)


def is_apply(builtin: Any) -> bool:
    """Return whether a compiled function is the ``apply`` of a custom autograd Function."""
    owner = builtin.__self__
    return builtin.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


class FunctionCall:
    """One ``apply`` in progress. It is C code, so its arguments are caught on their way into ``forward``.

    That ``forward`` is traced into a frame of its own. The nodes are dropped, but the frame shows whether the Function
    has effects, and whether its result could be of another kind for another input.
    """

    def __init__(self, tracer: Tracer, function: Any, caller: FrameType) -> None:
        self.tracer, self.function, self.caller = tracer, function, caller
        self.pending: Pending | None = None
        self.result: Any = None
        self.inside: Frame | None = None
        self._thread = threading.get_ident()
        self._own, self._patched = vars(function).get("forward"), True
        forward = function.forward
        function.forward = staticmethod(
            functools.wraps(forward)(lambda *args, **kwargs: self._run(forward, args, kwargs))
        )

    def restore(self) -> None:
        """Give the Function its own ``forward`` back."""
        if self._patched:
            self._patched = False
            delattr(self.function, "forward") if self._own is None else setattr(self.function, "forward", self._own)

    def _run(self, forward: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        self.restore()
        tracer, caller = self.tracer, self.tracer.frame
        given = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
        if any(map(callable, given)):  # such as reentrant checkpointing: the modules inside get graphs of their own
            return forward(*args, **kwargs)
        with tracer.paused():
            pending = self.pending = Pending(tracer, given, kwargs)
            self.inside = tracer.frame = Frame(caller.module, caller.path, caller, ambient_state(tracer.device.type))
        try:
            result = forward(*args, **kwargs)
        finally:
            tracer.frame = caller
        with tracer.paused():
            tracer.rebind(pending)
            # torch would wrap an input that is returned as it came in a view that cannot be seen from here.
            pairs = zip(pending.tensors, pending.versions, strict=True)
            unchanged = {id(tensor) for tensor, version in pairs if private.version(tensor) == version}
            parts = [p.view_as(p) if id(p) in unchanged else p for p in (result if type(result) is tuple else [result])]
            self.result = tuple(parts) if type(result) is tuple else parts[0]
            return self.result

    def finish(self, succeeded: bool) -> None:
        """Add the node for the call, or block the module that made it."""
        self.restore()
        self.tracer.pauses += 1
        try:
            self._record(succeeded)
        finally:
            self.tracer.pauses -= 1

    def _record(self, succeeded: bool) -> None:
        tracer, pending, inside, name = self.tracer, self.pending, self.inside, self.function.__name__
        results = self.result if type(self.result) is tuple else [self.result]
        if not (succeeded and pending and inside and all(map(is_plain, results))):
            tracer.block(f"applies {name}, which takes or returns more than tensors")
            return
        tracer.frame.absorb(inside)
        tracer.frame.rely_on(self.function)
        if inside.graph_break is not None and not inside.graph_break.contained:
            reason = f"applies {name}, which {inside.graph_break.reason}"
            tracer.frame.block(dataclasses.replace(inside.graph_break, reason=reason))
        if inside.interruptions:
            tracer.block(f"applies {name}, which calls a module with a hook, an assert, a log line or a store")
        if inside.leaks(pending.nodes.values()):
            tracer.block(f"applies {name}, which uses a tensor that it was not passed")
        effect = any(info(node).effect for node in inside.nodes) or inside.writes_attributes()
        pending.args = (self.function, *pending.args)
        tracer.finish(pending, "call_function", call_function, self.result, name, True, effect, inside.may_branch())
