"""Run a model once under the tracer, and turn its module calls into Programs."""

from __future__ import annotations

import gc
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autolayout.capture.calls import CallFollower, has_hooks
from autolayout.capture.extract import NotSelfContained, extract
from autolayout.capture.frames import Frame, GraphBreak, calls_untraced, forget_sources, source_of
from autolayout.capture.meta_run import nodes_to_run_on_meta, run_on_meta
from autolayout.capture.operators import CONVOLUTIONS, op_name
from autolayout.capture.program import Conditions, GuardFailed, Program, SourceLine
from autolayout.capture.python.bytecode import why_unsupported
from autolayout.capture.python.observer import Observer
from autolayout.capture.python.state import Unguardable, assumed_state
from autolayout.capture.tracer import Tracer
from autolayout.core.arguments import tensors_in
from autolayout.core.monai import without_metadata
from autolayout.errors import brief, is_our_bug, swallowed

logger = logging.getLogger(__name__)
_RETRIES = 12


@dataclass(frozen=True)
class Unit:
    """A Program that runs whenever its module is called, and the parts of it that can also run alone.

    A part takes over when a guard sends the whole to Python, or when the user calls a submodule directly. Each
    comes with the names that its nodes have in the whole.
    """

    program: Program
    parts: tuple[tuple[Program, dict[str, str]], ...]


@dataclass(frozen=True)
class Untraced:
    """A module that keeps its Python ``forward``, and why."""

    module: str
    type: str
    source: SourceLine | None
    reason: str
    suggestion: str


@dataclass(frozen=True)
class Step:
    """One call of a module that calls no other, with its inputs and outputs as text."""

    module: str
    inputs: list[str]
    outputs: list[str]


@dataclass
class Capture:
    """What one traced run gave."""

    units: list[Unit] = field(default_factory=list)
    untraced: list[Untraced] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    convolutions: int = 0
    convolutions_in_graph: int = 0
    failure: str | None = None  # why the run did not finish, in which case the counts are unknown


def _first_line(module: nn.Module, method: str = "forward") -> SourceLine | None:
    function = getattr(type(module), method, None)
    return source_of(getattr(function and inspect.unwrap(function), "__code__", None))


class _Recording:
    def __init__(self, model: nn.Module, device: torch.device, in_python: dict[type, GraphBreak]) -> None:
        self.model, self.device = model, device
        self.tracer = Tracer(model, device)
        self.outermost = self.tracer.frame
        self.follower = CallFollower(self.tracer, model, in_python)
        self.observer = Observer(self.tracer)
        self.aliases: dict[int, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.aliases[id(module)].append(path)
        self.capture = Capture()
        self.seen: set[object] = set()
        self.stored = False
        self.culprits: dict[Frame, object] = {}

    def run(self, method: str, args: tuple, kwargs: dict[str, Any]) -> None:
        collecting = gc.isenabled()
        try:
            gc.disable()  # or the finalizers of unrelated objects would be traced as part of the model
            with self.tracer, self.observer.watching():
                self.follower.call(self.model, method, args, kwargs)
            self.tracer.finished = True
            self.tracer.mutations.check(everything=True)
            self.stored = self._has_survivors(tensors_in((args, kwargs)))
        finally:
            self.tracer.finished = True
            if collecting:
                gc.enable()

    def _has_survivors(self, arguments: list[torch.Tensor]) -> bool:
        """Return whether a tensor that the run made has outlived its output, and so was stored somewhere."""
        if torch.is_grad_enabled():  # a buffer's autograd history keeps tensors alive too
            return False
        given = set(map(id, arguments))

        def survivors() -> bool:
            return any(node.op != "placeholder" and id(t) not in given for t, node in self.tracer.bound.items())

        if survivors():
            gc.collect(0)  # all that the run made is in the youngest generation
        return survivors()

    def conditions(self, frame: Frame) -> Conditions:
        assumptions = assumed_state(frame, self.tracer.mutations)
        grad, autocast, _ = frame.ambient
        return Conditions(frame.arguments or (), grad, frame.grad_sensitive, autocast, self.device.type, assumptions)

    def program(self, frame: Frame) -> tuple[Program, dict[str, str]] | None:
        """Return the call as a graph of its own, or None, with the reason left on the frame."""
        if frame.graph_break or frame.unfit or (conditions := self.check_state(frame)) is None:
            return None
        try:
            program, origins = extract(frame, self.aliases, conditions)
            if nodes := nodes_to_run_on_meta(program):
                values = [row.info.value for row in program.rows if row.op == "placeholder"]
                run_on_meta(nodes, frame.module, values)
        except (NotSelfContained, GuardFailed) as problem:
            frame.unfit = str(problem)
            return None
        return program, origins

    def is_new(self, program: Program) -> bool:
        conditions = program.conditions
        rows = repr([(row.target, row.args, row.kwargs) for row in program.rows])
        key = program.module, program.method, conditions.arguments, conditions.grad, conditions.autocast, rows
        known = key in self.seen
        self.seen.add(key)
        return not known

    def collect(self, frame: Frame) -> None:
        """Find the outermost calls that can be graphs, below one that runs in Python."""
        found = self.program(frame) if frame.nodes else None
        if not frame.nodes and frame.graph_break is None and frame.parent in self.culprits:
            self.check_state(frame)  # it may be why its caller stays in Python
        if found is None:
            position = len(self.capture.untraced)
            for child in frame.children:
                self.collect(child)
            if frame.graph_break or frame.unfit:
                self.note_untraced(frame, position)
            return
        program, origins = found
        self.capture.convolutions_in_graph += sum(op_name(node) in CONVOLUTIONS for node in frame.nodes)
        whole = {origin: name for name, origin in origins.items()}
        if self.is_new(program):
            parts = []
            for inner in _inlined(frame):
                part = self.program(inner) if inner.convolutions >= 2 else None
                if part is not None and self.is_new(part[0]):
                    parts.append((part[0], {name: whole.get(origin, "") for name, origin in part[1].items()}))
            self.capture.units.append(Unit(program, tuple(parts)))
        for inner in (frame, *_inlined(frame)):
            for child in inner.children:
                if not child.inlined:
                    self.collect(child)

    def check_state(self, frame: Frame) -> Conditions | None:
        """Return the call's conditions, or None, with the reason left on the frame."""
        try:
            return self.conditions(frame)
        except Unguardable as problem:
            frame.graph_break, self.culprits[frame] = problem.graph_break, problem.culprit
            return None

    def note_untraced(self, frame: Frame, position: int) -> None:
        graph_break = frame.graph_break or GraphBreak(frame.unfit or "")
        culprit = self.culprits.get(frame)
        for child in frame.children:
            same = culprit is not None and self.culprits.get(child) == culprit
            if same and child.graph_break is not None and not child.graph_break.reason.startswith("reads"):
                graph_break = frame.graph_break = calls_untraced(child)
        source = graph_break.source or _first_line(frame.module, frame.method)
        entry = Untraced(frame.path, type(frame.module).__name__, source, graph_break.reason, graph_break.suggestion)
        logger.info("%r stays in Python: it %s (%s)", frame.path, graph_break.reason, source)
        others = [known for known in self.capture.untraced[position:] if known.module != entry.module]
        if all(known.module != entry.module for known in self.capture.untraced[:position]):
            self.capture.untraced[position:] = [entry, *others]

    def finish(self) -> Capture:
        frames = self.outermost.walk()
        convolutions = sum(frame.convolutions for frame in frames if not frame.inlined)
        steps = [Step(frame.path, *frame.step) for frame in frames[1:] if not frame.children]
        self.capture = Capture(steps=steps, convolutions=convolutions)
        for frame in self.outermost.children:
            self.collect(frame)
        if self.stored and not self.capture.untraced and not has_hooks(self.model):
            # No call is known to have stored that tensor, so any call of the user's code may have.
            self.seen = set()
            for frame in frames[1:]:
                if not all(library for _, _, library in frame.reads.values()):
                    frame.block(GraphBreak("may store a tensor outside the call, by a route that cannot be watched"))
            self.capture = Capture(steps=steps, convolutions=convolutions)
            for frame in self.outermost.children:
                self.collect(frame)
        return self.capture


def _inlined(frame: Frame) -> list[Frame]:
    return [found for child in frame.children if child.inlined for found in (child, *_inlined(child))]


def record(
    make_copy: Callable[[], nn.Module],
    make_sample: Callable[[], tuple[tuple, dict[str, Any]]],
    device: torch.device,
    in_python: dict[type, GraphBreak],
    method: str = "forward",
) -> Capture:
    """Capture a throwaway copy of the model under the caller's grad and autocast state.

    ``in_python`` names classes not to trace, and gains those that raise when given traced numbers. ``method`` is the
    entry point to call. The outermost Program carries its name, and those of submodules stand for ``forward``.
    """
    forget_sources()
    if (unsupported := why_unsupported()) is not None:
        return _failed(make_copy(), method, f"was not traced, because {unsupported}")
    for _ in range(_RETRIES):
        recording = _Recording(make_copy(), device, in_python)
        try:
            recording.run(method, *without_metadata(make_sample()))
            return recording.finish()
        except Exception as error:
            swallowed(logger, error, "tracing the model")
            if is_our_bug(error):
                reason = f"could not be traced, because autolayout's own code raised {brief(error)}"
                break
            reason = f"raises {brief(error)} when traced"
            frame = recording.follower.failed
            while frame is not None and type(frame.module) in in_python:
                frame = frame.parent
            if frame is None or frame.parent is None:
                break
            in_python[type(frame.module)] = GraphBreak(reason)
    return _failed(recording.model, method, reason)


def _failed(model: nn.Module, method: str, reason: str) -> Capture:
    untraced = Untraced("", type(model).__name__, _first_line(model, method), reason, "")
    return Capture(untraced=[untraced], failure=f"the model {reason}")
