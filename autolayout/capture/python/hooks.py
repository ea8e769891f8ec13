"""Borrow the hooks through which Python reports calls and instructions, for the calling thread."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

TraceFunction = Callable[[FrameType, str, Any], Any]

_monitoring: Any = getattr(sys, "monitoring", None)  # from Python 3.12
_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # those that Python reserves for debuggers and profilers come last


class Hooks:
    """Sends calls to a trace function and a profile function, and instructions to whoever follows their frame.

    From Python 3.12, instructions come from ``sys.monitoring``. The trace function's own ``opcode`` events would not
    do: since 3.13, any frame that does not want them, on any thread, switches them off for its whole code object.
    """

    def __init__(self) -> None:
        self.followers: dict[FrameType, TraceFunction] = {}  # of the frames that are running
        self._monitored: dict[int, CodeType] = {}  # by id, because equal code objects are monitored separately
        self._tool = 0

    def follow(self, frame: FrameType, follower: TraceFunction) -> None:
        """Send the ``opcode``, ``exception`` and ``return`` events of a starting frame to a function."""
        self.followers[frame] = frame.f_trace = follower
        frame.f_trace_lines = False
        if _monitoring is None:
            frame.f_trace_opcodes = True
        elif id(frame.f_code) not in self._monitored:
            self._monitored[id(frame.f_code)] = frame.f_code
            _monitoring.set_local_events(self._tool, frame.f_code, _monitoring.events.INSTRUCTION)

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        frame = sys._getframe(1)
        if (follower := self.followers.get(frame)) is not None:
            follower(frame, "opcode", None)

    @contextlib.contextmanager
    def _monitoring_tool(self) -> Iterator[None]:
        free = [tool for tool in _TOOL_IDS if _monitoring.get_tool(tool) is None]
        if not free:
            raise RuntimeError("other tools hold every slot of sys.monitoring")
        self._tool = free[0]
        _monitoring.use_tool_id(self._tool, "autolayout")
        try:
            _monitoring.register_callback(self._tool, _monitoring.events.INSTRUCTION, self._on_instruction)
            yield
        finally:
            while self._monitored:
                _monitoring.set_local_events(self._tool, self._monitored.popitem()[1], 0)
            _monitoring.register_callback(self._tool, _monitoring.events.INSTRUCTION, None)
            _monitoring.free_tool_id(self._tool)

    @contextlib.contextmanager
    def installed(self, trace: TraceFunction, profile: TraceFunction) -> Iterator[None]:
        """Set both functions, and then give the thread back its debugger, coverage tool or profiler."""
        debugger = sys.gettrace()
        profiler: Any = sys.getprofile()
        with self._monitoring_tool() if _monitoring else contextlib.nullcontext():
            try:
                sys.setprofile(profile)
                sys.settrace(trace)
                yield
            finally:
                sys.settrace(None)
                sys.setprofile(None)
                self.followers.clear()
                sys.settrace(debugger)
                if callable(profiler):
                    sys.setprofile(profiler)
                elif profiler is not None:  # cProfile installs an object that only its own enable() can put back
                    profiler.enable()
