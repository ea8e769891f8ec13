"""Tell listeners of every convolution call in the process, without anything that a guard would notice.

A patched function, a module hook or a torch mode would each send optimized models to their own code, and a mode holds
for one thread only. So while someone listens, a kernel is registered for ``aten::_convolution``, through which all of
torch's convolutions pass. A graph's own convolutions may never reach torch, so its dispatcher reports those.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from autolayout import private
from autolayout.core.locks import REBUILDING

T = TypeVar("T")

_KEY = "BackendSelect"  # every call has it, under inference mode too, and it comes after autograd and autocast
_UNTRACED_CALLS = ("_wrapped_call_impl", "__call__", "call_function")

_GRAPH_FILE = "<autolayout graph>"
_KERNELS = ("autolayout.implementations", "autolayout.layers")


class Listener(Protocol):
    """Is called on the thread that ran the convolution, with a frame from which to look for the calling modules."""

    def in_graph(self, frame: FrameType, module: nn.Module, counts: Mapping[str, int]) -> None:
        """Note the convolutions of one call of a module's graph, by the path of their submodule."""

    def outside_graph(self, frame: FrameType, reason: str) -> None:
        """Note one convolution. The reason is empty unless a dispatcher sent the call to the module's own code."""


active: tuple[Listener, ...] = ()  # replaced and never changed, so that readers need no lock
_muted = contextvars.ContextVar("autolayout_muted", default=False)
_libraries: list[torch.library.Library] = []
_kernels: list[object] = []  # kept for good: another thread may be inside one when it is unregistered


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell ``listener`` of the convolutions that any thread runs during the block."""
    global active
    with REBUILDING:
        if not active:
            library = torch.library.Library("aten", "IMPL")
            library.impl(private.CONVOLUTION, _convolution, _KEY, with_keyset=True)
            _libraries.append(library)
            _kernels.append(torch.library.get_kernel(private.CONVOLUTION, _KEY))
        active = (*active, listener)
    try:
        yield
    finally:
        with REBUILDING:
            active = tuple(other for other in active if other is not listener)
            if not active:
                private.destroy_library(_libraries.pop())


def because(reason: str | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function whose convolutions run outside a graph for this reason. With None they are not reported."""
    return function(*args, **kwargs)


def run_outside_graph(reason: str, function: Callable[..., T], args: tuple, kwargs: dict[str, Any]) -> T:
    """Call a module's own code, with the reason on the stack if anyone listens."""
    return because(reason, function, *args, **kwargs) if active else function(*args, **kwargs)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Report none of the convolutions that this thread runs during the block."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def graph_ran(module: nn.Module, counts: Mapping[str, int]) -> None:
    """Report the convolutions of one call of a module's graph."""
    for listener in () if _muted.get() else active:
        listener.in_graph(sys._getframe(1), module, counts)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _convolution(keys: Any, *args: Any) -> torch.Tensor:
    result = private.CONVOLUTION.redispatch(keys & private.KEYS_AFTER_BACKEND_SELECT, *args)
    frame = sys._getframe()
    reason = None if _muted.get() else _reason(frame)
    if reason is not None and not result.is_meta:
        for listener in active:
            listener.outside_graph(frame, reason)
    return result


def _reason(innermost: FrameType) -> str | None:
    """Return why a convolution runs outside a graph, as far as the stack says, or None if it is not to be counted."""
    callee = innermost
    for frame in outwards(innermost.f_back):
        if frame.f_code is because.__code__:
            return frame.f_locals["reason"]
        if frame.f_code.co_filename == _GRAPH_FILE:
            # The graph's own convolutions are already counted, however a kernel computes them.
            is_operator = callee.f_globals.get("__name__") == "torch._ops"
            return "" if callee.f_code.co_name in _UNTRACED_CALLS and not is_operator else None
        if str(frame.f_globals.get("__name__")).startswith(_KERNELS):  # also in backward, or while one is built
            return None
        callee = frame
    return ""
