"""What the tracer notes about each module call, and why a call may have to stay in Python."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from autolayout import devices
from autolayout.capture.interruptions.places import Footprint
from autolayout.capture.program import SourceLine, expect, info, tensor_meta
from autolayout.core.modules import is_library
from autolayout.guards.sources import Read


@dataclass(frozen=True)
class GraphBreak:
    """Why a module keeps its Python ``forward``.

    A contained graph break affects only the call's tensors, so the caller's graph can call the module as a whole,
    and check what comes back. Any other keeps every caller in Python too.
    """

    reason: str
    source: SourceLine | None = None
    contained: bool = False
    suggestion: str = ""
    followed: bool = False  # sizes are still traced after it, so the call's branches are all known

    @property
    def mildness(self) -> int:
        """Return a rank that is higher where callers are affected less."""
        return self.contained + self.followed


@dataclass(eq=False)
class Frame:
    """One call of a module, or of the ``forward`` of a custom autograd Function."""

    module: nn.Module
    path: str
    parent: Frame | None
    ambient: tuple  # the grad and autocast state at entry
    method: str = "forward"
    arguments: tuple | None = None  # None where a graph could not take them
    leaves: list[Any] = field(default_factory=list)  # a node, or a plain number, for each leaf of the arguments
    nodes: list[fx.Node] = field(default_factory=list)
    children: list[Frame] = field(default_factory=list)
    output: Any = None
    builders: list[fx.Node] = field(default_factory=list)  # the nodes that rebuild the output's containers
    # What its code loaded, each with the code and line that did so first, and whether that is Python's or torch's.
    reads: dict[Read, tuple[CodeType, int, bool]] = field(default_factory=dict)
    followed: set[str] = field(default_factory=set)  # the digests of the code that ran under observation
    outside: dict[Any, str] = field(default_factory=dict)  # the classes, flags and Queries that it relies on, named
    interruptions: list[Footprint] = field(default_factory=list)  # what each may do, with those of inner calls
    entered: int = 0  # the mutation tracker's times
    left: int = 0
    graph_break: GraphBreak | None = None
    unfit: str | None = None  # why it can be part of its caller's graph but not a graph of its own
    grad_sensitive: bool = False
    inlined: bool = False
    convolutions: int = 0  # those in its own code or in inlined calls
    step: tuple[list[str], list[str]] = ([], [])  # its inputs and outputs, as text

    def absorb(self, inner: Frame) -> None:
        """Take on all that an inner call depends on."""
        self.reads = inner.reads | self.reads
        self.followed |= inner.followed
        self.interruptions += inner.interruptions
        for value in inner.outside:
            # This call has its own way to the classes of the inner one's arguments and results.
            if not isinstance(value, type) or issubclass(value, torch.autograd.Function):
                self.rely_on(value)

    def rely_on(self, value: Any) -> None:
        """Have the snapshot cover a class, a function or a Query, although the module may not lead to it."""
        name = value.__name__
        while value not in self.outside and name in ("self", "Tensor", *self.outside.values()):
            name += "'"
        self.outside.setdefault(value, name)

    def block(self, graph_break: GraphBreak) -> None:
        """Keep the call in Python. The first reason stays, unless a later one concerns the callers more."""
        if self.graph_break is None or self.graph_break.mildness > graph_break.mildness:
            self.graph_break = graph_break

    def block_with_callers(self, graph_break: GraphBreak) -> None:
        """Keep this call and every call around it in Python."""
        self.block(graph_break)
        if self.parent is not None:
            self.parent.block_with_callers(calls_untraced(self))

    @property
    def follows_sizes(self) -> bool:
        """Return whether sizes are traced numbers in this call."""
        return self.graph_break is None or self.graph_break.followed

    def may_branch(self) -> bool:
        """Return whether other sizes or strides could take the call, or one inside it, down another path."""
        inside = self.walk()
        guards = any(node.target is expect for inner in inside for node in inner.nodes)
        return guards or not all(inner.follows_sizes for inner in inside)

    def leaks(self, arguments: Iterable[Any]) -> bool:
        """Return whether the call used a tensor of its caller's graph that was not among these arguments."""
        own = {node for inner in self.walk() for node in inner.nodes}
        allowed = own | {value for value in arguments if isinstance(value, fx.Node)}
        used = [value for node in own for value in node.all_input_nodes if value not in allowed]
        return any(node.op not in ("get_attr", "placeholder") and tensor_meta(node) is not None for node in used)

    def writes_attributes(self) -> bool:
        """Return whether the call wrote to a tensor of the model, or to a view of one."""
        held: set[fx.Node] = set()
        for node in {node: None for inner in self.walk() for node in inner.nodes}:
            inputs = node.all_input_nodes
            shared = {index for index, value in enumerate(inputs) if value.op == "get_attr" or value in held}
            if shared.intersection(info(node).writes):
                return True
            if shared.intersection(info(node).aliases):
                held.add(node)
        return False

    def walk(self) -> list[Frame]:
        """Return this call and all calls inside it, callers first."""
        return [self, *(frame for child in self.children for frame in child.walk())]


def calls_untraced(child: Frame) -> GraphBreak:
    """Return the graph break of a call that stays in Python because one inside it does."""
    source = child.graph_break.source if child.graph_break else None
    return GraphBreak(f"calls {child.path!r}, which stays in Python", source, suggestion=f"See {child.path!r}.")


def ambient_state(device_type: str) -> tuple:
    """Return the grad mode, the autocast dtype and the inference mode."""
    autocast = devices.of(device_type).ambient_autocast()
    return torch.is_grad_enabled(), autocast, torch.is_inference_mode_enabled()


@functools.lru_cache(maxsize=4096)
def _source(filename: str, line: int, cwd: str) -> SourceLine:
    path = Path(filename)
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    elif path.is_absolute():
        path = path.relative_to(cwd) if path.is_relative_to(cwd) else Path(path.name)
    return SourceLine(path.as_posix(), line, linecache.getline(filename, line).strip())


def forget_sources() -> None:
    """Drop the cached source lines. Files may have been edited since the last capture, as in a notebook."""
    _source.cache_clear()
    linecache.checkcache()


def source_of(code: CodeType | None, line: int | None = None) -> SourceLine | None:
    """Return a line of a code object, by default its first."""
    return None if code is None else _source(code.co_filename, line or code.co_firstlineno, os.getcwd())


def current_source() -> SourceLine | None:
    """Return the innermost line of the user's own code that is running inside the traced call."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        home = frame.f_globals.get("__name__")
        if home == "autolayout.capture.recording":
            break
        if not is_library(home):
            return source_of(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None


def summarize(value: Any) -> list[str]:
    """Return values as the report prints them, such as ``float32[2,3,8,8]``."""
    if isinstance(value, torch.Tensor):
        shape = "?" if value.is_nested else ",".join(map(str, value.shape))
        return [f"{str(value.dtype).removeprefix('torch.')}[{shape}]"]
    if isinstance(value, (tuple, list, dict)) and 0 < len(value) <= 16:
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in summarize(item)]
    return [value.__class__.__name__]
