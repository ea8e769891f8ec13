"""Find the models of a running program, have their calls planned on demand, and keep the figures for its report."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import statistics
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from autolayout import devices
from autolayout.capture.frames import summarize
from autolayout.capture.program import values_in
from autolayout.core.locks import REBUILDING
from autolayout.core.modules import original_of
from autolayout.pipeline.arguments import AUTO, MEASURED, Arguments
from autolayout.pipeline.call_kinds import CallOutline
from autolayout.pipeline.explain.environment import dtype_name, machine
from autolayout.pipeline.on_demand import OnDemandPlanner
from autolayout.rewrite import listeners
from autolayout.rewrite.methods import MethodStandIn, current_call, install_stand_in
from autolayout.rewrite.plan_table import NO_PLAN, PlanTable, table_of
from autolayout.sandbox.inputs import wrapper_of

logger = logging.getLogger(__name__)

_MOST_MODELS, _MOST_KINDS = 100, 32  # that the report lists
_TIMES_KEPT = 32
_TOO_FEW = "The program made too few such calls for planning to pay."


@dataclass
class _Counts:
    """Convolution calls, and why the latest that ran outside a graph did."""

    optimized: int = 0
    total: int = 0
    reason: str = ""

    def add(self, other: _Counts) -> None:
        self.optimized, self.total = self.optimized + other.optimized, self.total + other.total

    def as_json(self) -> dict[str, int]:
        return {"optimized": self.optimized, "total": self.total}


@dataclass
class _KindFigures:
    """The calls of one model that have one outline. Times are for each element of the inputs, since sizes vary."""

    description: str
    calls: int = 0
    seconds: float = 0.0
    planning_seconds: float = 0.0
    optimized_calls: int = 0
    optimized_seconds: float = 0.0
    optimized_elements: int = 0
    optimized_times: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMES_KEPT))
    own_code_times: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMES_KEPT))
    reason: str | None = None

    def own_code_seconds(self) -> float | None:
        """Return about how long the optimized calls would have taken in the model's own code."""
        if not (self.own_code_times and self.optimized_calls):
            return None
        return statistics.median_low(self.own_code_times) * self.optimized_elements

    def speedup(self) -> float | None:
        """Return the ratio of typical calls. The first optimized one is not typical: it packs the weights."""
        if not self.own_code_times or self.optimized_calls < 2:
            return None
        return statistics.median_low(self.own_code_times) / statistics.median_low(self.optimized_times)

    def as_json(self) -> dict[str, Any]:
        names = ("description", "calls", "optimized_calls", "seconds", "planning_seconds", "reason")
        return {**{name: getattr(self, name) for name in names}, "speedup": self.speedup()}


@dataclass
class _ModelFigures:
    """What the report says of one model. It does not keep the model alive."""

    name: str
    planner: OnDemandPlanner
    counts: _Counts = field(default_factory=_Counts)
    kinds: dict[CallOutline, _KindFigures] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        structures = [record["structure"] or {} for record in self.planner.records]
        entries = {entry["module"]: entry for structure in structures for entry in structure.get("untraced", ())}
        untraced = [
            {**entry, "source": entry["source"] and f"{entry['source']['file']}:{entry['source']['line']}"}
            for entry in entries.values()
        ]
        kinds = [kind.as_json() for kind in self.kinds.values()]
        return {"name": self.name, "convolution_calls": self.counts.as_json(), "kinds": kinds, "untraced": untraced}


_this_call: contextvars.ContextVar[_Counts | None] = contextvars.ContextVar("autolayout_counts", default=None)


class _TimedTable(PlanTable):
    """A model's plans, with the time and the convolutions of each of its calls."""

    def __init__(self, model: nn.Module, figures: _ModelFigures, is_timed: bool) -> None:
        super().__init__(model, figures.planner)
        self.figures, self.is_timed = figures, is_timed
        self.log.warn = False  # the report says what stayed slow

    def call_model(self, method: MethodStandIn, args: tuple, kwargs: dict[str, Any]) -> Any:
        counts, planner = _Counts(), self.figures.planner
        outline = CallOutline.of(method.name, self.model.training, args, kwargs)
        planned_s, start, token = planner.planning_seconds, time.perf_counter(), _this_call.set(counts)
        try:
            return super().call_model(method, args, kwargs)
        finally:
            seconds = time.perf_counter() - start
            _this_call.reset(token)
            planning_s = planner.planning_seconds - planned_s if planner.planned_by == threading.get_ident() else 0.0
            with REBUILDING:
                self._note(outline, [*args, *kwargs.values()], counts, seconds - planning_s, planning_s)

    def _note(self, outline: CallOutline, inputs: list, counts: _Counts, seconds: float, planning_s: float) -> None:
        kinds = self.figures.kinds
        self.figures.counts.add(counts)
        if not counts.total or (outline not in kinds and len(kinds) == _MOST_KINDS):
            return
        kind = kinds.get(outline) or kinds.setdefault(outline, _KindFigures(_describe(outline, inputs)))
        elements = sum(value.numel() for value in values_in(inputs) if isinstance(value, torch.Tensor)) or 1
        kind.calls, kind.seconds = kind.calls + 1, kind.seconds + seconds
        kind.planning_seconds += planning_s
        kind.reason = None if counts.optimized == counts.total else self._why_slow(counts, bool(kind.planning_seconds))
        if counts.optimized:
            kind.optimized_calls += 1
            kind.optimized_seconds += seconds
            kind.optimized_elements += elements
            kind.optimized_times.append(seconds / elements)
        elif self.is_timed and not planning_s:
            kind.own_code_times.append(seconds / elements)

    def _why_slow(self, counts: _Counts, was_planned: bool) -> str:
        planner = self.figures.planner
        if planner.failure is not None:
            return f"Planning failed: {planner.failure}"
        if not was_planned and counts.reason in ("", NO_PLAN.reason):
            return _TOO_FEW
        if not was_planned:
            return f"{_TOO_FEW} The model's other plans do not apply: {counts.reason}."
        if counts.optimized or not planner.records:
            return f"Some convolutions ran outside a graph: {counts.reason or 'their modules stay in Python'}."
        plan = planner.records[-1]["plan"]
        if counts.reason in ("", NO_PLAN.reason):
            return "The program made no further such call after it was planned."
        return f"Its plan did not apply: {counts.reason}." if plan["applied"] else plan["reason"]


def _describe(outline: CallOutline, inputs: list) -> str:
    autocast = [f"autocast to {dtype_name(dtype)}" for dtype in outline.autocast if dtype is not None]
    state = ["train mode" if outline.training else "eval mode", "gradients" if outline.grad else "no gradients"]
    tensors = [value for value in values_in(inputs) if isinstance(value, torch.Tensor)]
    return ", ".join([*[text for tensor in tensors[:4] for text in summarize(tensor)], *state, *autocast])


def _outermost_model(frame: FrameType) -> nn.Module | None:
    """Return the outermost module whose ``forward`` is running, among those that contain the innermost."""
    owners = [outer.f_locals.get("self") for outer in listeners.outwards(frame) if outer.f_code.co_name == "forward"]
    stack = [owner for owner in owners if isinstance(owner, nn.Module) and "_modules" in vars(owner)]
    usable = [module for module in reversed(stack) if wrapper_of(module) is None and "_is_replica" not in vars(module)]
    return next((module for module in usable if any(inner is stack[0] for inner in module.modules())), None)


class ProgramModels:
    """Listens to the process's convolutions from now on. One that no optimized model made leads to a new model.

    A model keeps its class, and what is put into it leaves no trace in a copy or a pickle.
    """

    def __init__(self, strategy: str | None, plan_after: float | None) -> None:
        self._arguments = Arguments(
            strategy=strategy or MEASURED, plan_after=AUTO if plan_after is None else plan_after
        )
        self._counts, self._device = _Counts(), devices.HOST.device
        self._models: list[_ModelFigures] = []
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(listeners.listening(self))

    def in_graph(self, frame: FrameType, module: nn.Module, counts: Mapping[str, int]) -> None:
        calls = sum(counts.values())
        self._count(_Counts(calls, calls))

    def outside_graph(self, frame: FrameType, reason: str) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        self._count(_Counts(0, 1, reason))
        if current_call.get() is None:
            try:
                self._adopt(frame)
            except Exception:
                logger.info("a model cannot be optimized", exc_info=True)

    def _count(self, counts: _Counts) -> None:
        with REBUILDING:
            self._counts.add(counts)
        if (call := _this_call.get()) is not None:
            call.add(counts)
            call.reason = counts.reason or call.reason

    def _adopt(self, frame: FrameType) -> None:
        """Optimize the model that is running a convolution, from its next call on."""
        model = _outermost_model(frame)
        if model is None or table_of(model) is not None:
            return
        with REBUILDING:
            table = getattr(vars(model).get("forward"), "plans", None)
            if not (isinstance(table, _TimedTable) and table.model is original_of(model)):
                device = next((weight.device for weight in model.parameters()), devices.HOST.device)
                figures = _ModelFigures(self._name_for(model), OnDemandPlanner(self._arguments))
                figures.planner.calls_missed = 1
                # The host's clock does not show how long a GPU works.
                table = _TimedTable(model, figures, is_timed=devices.of(device).is_host)
                if not install_stand_in(model, "forward", table):
                    return
                if len(self._models) < _MOST_MODELS:
                    self._models.append(figures)
                if not table.is_timed:
                    self._device = device
            table.figures.counts.total += 1

    def _name_for(self, model: nn.Module) -> str:
        """Return the name of a model's class, with a number from the second such model on."""
        name = type(model).__name__
        earlier = sum(other.name.partition(" ")[0] == name for other in self._models)
        return f"{name} {earlier + 1}" if earlier else name

    def finish(self) -> dict[str, Any]:
        """Stop listening, and return the report's ``environment`` and ``program``."""
        self._stack.close()
        kinds = [kind for model in self._models for kind in model.kinds.values()]
        saved = [own_s - kind.optimized_seconds for kind in kinds if (own_s := kind.own_code_seconds()) is not None]
        program = {
            "planning_seconds": sum(model.planner.planning_seconds for model in self._models),
            "saved_seconds": sum(saved) if saved else None,
            "convolution_calls": self._counts.as_json(),
            "models": [model.as_json() for model in self._models],
        }
        return {"environment": machine(self._device), "program": program}
