"""Run a model once under the tracer, and turn its module calls into Programs."""

from __future__ import annotations

import contextlib
import gc
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from autolayout.capture.calls import CallFollower
from autolayout.capture.extract import NotSelfContained, extract
from autolayout.capture.frames import Frame, GraphBreak, calls_untraced, forget_sources, source_of
from autolayout.capture.interruptions.cutting import Cuts
from autolayout.capture.meta_run import nodes_to_run_on_meta, run_on_meta
from autolayout.capture.operators import CONVOLUTIONS, op_name
from autolayout.capture.program import Conditions, GuardFailed, Program, SourceLine
from autolayout.capture.python.observer import Observer
from autolayout.capture.python.state import Unguardable, assumed_state
from autolayout.capture.tracer import Tracer
from autolayout.copies.isolated import isolated
from autolayout.core.arguments import tensors_in
from autolayout.errors import brief, is_our_bug, swallowed

logger = logging.getLogger(__name__)
_RETRIES = 12

Sample = tuple[tuple, dict[str, Any]]  # positional and keyword arguments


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

    def with_traced(self, traced: Capture) -> Capture:
        """Return what watching a call showed, together with what tracing its repeatable module calls gave."""
        known = {entry.module for entry in self.untraced}
        untraced = self.untraced + [entry for entry in traced.untraced if entry.module not in known]
        convolutions = self.convolutions + traced.convolutions
        failure = self.failure or traced.failure
        return Capture(traced.units, untraced, self.steps, convolutions, traced.convolutions_in_graph, failure)


def _first_line(module: nn.Module, method: str = "forward") -> SourceLine | None:
    function = getattr(type(module), method, None)
    return source_of(getattr(function and inspect.unwrap(function), "__code__", None))


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module of the model, without its arguments.

    Attributes:
        path: The module's path from the model's root.
        grad, autocast: The state that it was made in.
        writes_input: Whether it writes to an argument.
        count: How many calls with such arguments it stands for.
        cuts: The interruptions of the whole watched call, which a copy has to leave out.
    """

    path: str
    method: str
    grad: bool
    autocast: torch.dtype | None
    writes_input: bool = False
    count: int = 1
    cuts: Cuts = field(default_factory=Cuts, compare=False, repr=False)

    @contextlib.contextmanager
    def ambient(self, device: torch.device) -> Iterator[None]:
        """Set the call's grad and autocast state."""
        autocast = torch.autocast(device.type, self.autocast, self.autocast is not None, cache_enabled=False)
        with torch.set_grad_enabled(self.grad), autocast:
            yield

    def passed(self, sample: Sample) -> Sample:
        """Return what to pass for some arguments. Autograd refuses a write to a leaf, so those get a clone."""
        if not (self.grad and self.writes_input):
            return sample
        return isolated(sample, {id(t): t.clone() if t.requires_grad else t for t in tensors_in(sample)})


def autocast_state(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Return the context for a snapshot after a call under autocast, since the model may have asked about that."""
    return torch.autocast(device.type, dtype, dtype is not None)


class ObservedRun:
    """Runs a model's code under a tracer and the observer, and judges the module calls that it made."""

    may_be_first = False  # whether the model's code may not have run before in this process

    def __init__(self, model: nn.Module, tracer: Tracer, follower: CallFollower) -> None:
        self.model, self.tracer, self.follower = model, tracer, follower
        self.device, self.outermost = tracer.device, tracer.frame
        self.observer = Observer(tracer)
        self.capture = Capture()
        self.culprits: dict[Frame, object] = {}

    @contextlib.contextmanager
    def instrumented(self) -> Iterator[None]:
        """Follow the model's module calls during the block, in which ``observe`` may be used."""
        collecting = gc.isenabled()
        try:
            gc.disable()  # or the finalizers of unrelated objects would be traced as part of the model
            with self.follower.installed():
                yield
        finally:
            self.tracer.finished = True
            if collecting:
                gc.enable()

    def observe(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function under the tracer and the observer."""
        self.tracer.pauses += 1
        try:
            with self.tracer, self.observer.watching():
                try:
                    self.tracer.pauses -= 1
                    return function(*args)
                finally:
                    self.tracer.pauses += 1
        finally:
            self.tracer.pauses -= 1

    def conditions(self, frame: Frame) -> Conditions:
        assumptions = assumed_state(frame, self.tracer.mutations, self.may_be_first)
        grad, autocast, _ = frame.ambient
        arguments, training = frame.arguments or (), frame.module.training
        return Conditions(arguments, grad, frame.grad_sensitive, autocast, self.device.type, assumptions, training)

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


class _Recording(ObservedRun):
    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        in_python: dict[type, GraphBreak],
        draws: Callable[[], object],
        cuts: Cuts,
    ) -> None:
        tracer = Tracer(model, device, draws)
        super().__init__(model, tracer, CallFollower(tracer, model, in_python, cuts))
        self.aliases: dict[int, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.aliases[id(module)].append(path)
        self.seen: set[object] = set()
        self.stored = False
        self.counts: list[int] = []  # how many calls each outermost frame stands for

    def run(self, calls: Sequence[tuple[ModuleCall, Sample]]) -> None:
        with self.instrumented():
            for call, sample in calls:
                module, (args, kwargs) = self.model.get_submodule(call.path), call.passed(isolated(sample))
                function = getattr(module, call.method)
                self.counts.append(call.count)
                with call.ambient(self.device):
                    self.observe(self.follower.call_method, module, call.method, function, args, kwargs)
                # A buffer's autograd history keeps tensors alive too.
                if len(calls) == 1 and not call.grad:
                    self.stored = self._has_survivors(tensors_in((args, kwargs)))
        if self.observer.error is not None:
            raise self.observer.error
        self.tracer.mutations.check(everything=True)

    def _has_survivors(self, arguments: list[torch.Tensor]) -> bool:
        """Return whether a tensor that the run made has outlived its output, and so was stored somewhere."""
        given = set(map(id, arguments))

        def survivors() -> bool:
            return any(node.op != "placeholder" and id(t) not in given for t, node in self.tracer.bound.items())

        if survivors():
            gc.collect(0)  # all that the run made is in the youngest generation
        return survivors()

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

    def _collect_all(self) -> Capture:
        capture = self.capture = Capture()
        self.seen = set()
        for frame, count in zip(self.outermost.children, self.counts, strict=True):
            before = capture.convolutions_in_graph
            self.collect(frame)
            capture.convolutions_in_graph += (capture.convolutions_in_graph - before) * (count - 1)
            capture.convolutions += count * sum(f.convolutions for f in frame.walk() if f is frame or not f.inlined)
        return capture

    def finish(self) -> Capture:
        capture = self._collect_all()
        if not self.stored or capture.untraced:
            return capture
        # No call is known to have stored that tensor, so any call of the user's code may have.
        for frame in self.outermost.walk()[1:]:
            if not all(library for _, _, library in frame.reads.values()):
                frame.block(GraphBreak("may store a tensor outside the call, by a route that cannot be watched"))
        return self._collect_all()


def _inlined(frame: Frame) -> list[Frame]:
    return [found for child in frame.children if child.inlined for found in (child, *_inlined(child))]


def failed(model: nn.Module, method: str, reason: str) -> Capture:
    """Return the Capture of a model that could not be traced at all."""
    untraced = Untraced("", type(model).__name__, _first_line(model, method), reason, "")
    return Capture(untraced=[untraced], failure=f"the model {reason}")


def record(
    make_copy: Callable[[], nn.Module],
    calls: Sequence[tuple[ModuleCall, Sample]],
    device: torch.device,
    in_python: dict[type, GraphBreak],
    draws: Callable[[], object],
) -> Capture:
    """Trace some calls of the modules of a throwaway copy of the model.

    Args:
        make_copy: Returns a new copy.
        calls: Calls that have no effect outside their tensors, each with its arguments, which are left unchanged.
        device: Where the model is.
        in_python: The classes not to trace. It gains those that raise when given traced numbers.
        draws: Returns a value that changes whenever a torch function draws a random number.
    """
    forget_sources()
    dtypes = [call.autocast for call, _ in calls]
    for _ in range(_RETRIES):
        recording = _Recording(make_copy(), device, in_python, draws, calls[0][0].cuts)
        try:
            with autocast_state(device, dtypes[0] if len(set(dtypes)) == 1 else None):
                recording.run(calls)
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
    return failed(recording.model, "forward" if calls[0][0].path else calls[0][0].method, reason)
