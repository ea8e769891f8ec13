"""Plan a model's calls as they come.

A call that no graph takes runs the model's own code, and its time is added to its kind. Once a kind has cost enough,
its next call is watched while it runs, and is planned before it returns. Planning runs only copies of the modules that
were seen to have no effects, so the program cannot tell. Other threads run the model's own code meanwhile.

What plans a call is imported only once it is needed, so that a short program does not wait for it.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import logging
import os
import threading
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from autolayout import devices, private
from autolayout.core.arguments import tensors_in
from autolayout.core.locks import REBUILDING
from autolayout.errors import STRICT, InputError, brief, is_our_bug
from autolayout.pipeline.arguments import Arguments, resolve
from autolayout.pipeline.call_kinds import MOST_PLANS, CallKind, CallOutline, KindHistory, is_worth_planning
from autolayout.plan.records import INFERENCE, TRAINING
from autolayout.report import Report
from autolayout.rewrite.fallbacks import Refusal
from autolayout.rewrite.methods import MethodStandIn, ModelCall, current_call, own_code_only
from autolayout.rewrite.plan_table import NO_PLAN, InstalledPlan, PlanTable
from autolayout.sandbox import inputs

if TYPE_CHECKING:
    from autolayout.capture.watch import Watched
    from autolayout.pipeline.records import Request
    from autolayout.pipeline.replay import SavedPlan
    from autolayout.sandbox.subject import Sample, Workload

logger = logging.getLogger(__name__)

PICKLE_FORMAT = 3
_STORED_OPTIONS = ("strategy", "budget", "cache_weights", "only", "exclude", "pin", "inplace", "plan_after", "compile")
_MOST_KINDS = 64  # that are counted at once
_LEAST_BUDGET_S = 1.0
_LONGEST_WAIT_S = 20.0  # the planning thread may itself be waiting for this one
_DRIFTS = "That changes from call to call, so no plan would be used twice. Keep the value in a tensor."
_SavedCall = tuple[str, str, dict[str, Any] | None]  # the method, the mode and the report
_planning = threading.Lock()  # one plan at a time in the whole process, so that timings mean something


def _after_fork() -> None:
    global _planning
    _planning = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class OnDemandPlanner:
    """Counts the calls of one model that run its own code, and plans those that are worth it.

    Attributes:
        arguments: What ``optimize`` was given.
        records: The report of each plan, the main one first.
        methods: The methods that have been planned.
        planning_seconds: The time that it has spent on planning.
        planned_by: The thread that did so last.
        calls_missed: Calls that were made before it existed. They count for the first kind that it sees.
        failure: The latest error that kept a call from being planned.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = dataclasses.replace(arguments, kwargs=None, plan=None, report=None, profiles=False)
        self.records: list[dict[str, Any]] = []
        self.methods: set[str] = set()
        self.planning_seconds, self.planned_by = 0.0, 0
        self.failure: str | None = None
        self.calls_missed = 0
        self._report_path = arguments.report and os.path.abspath(arguments.report)
        self._report: Report | None = None
        self._saved: list[_SavedCall] = []  # those that have yet to be replayed
        self._kinds: dict[CallKind, KindHistory] = {}
        self._due: dict[tuple[CallOutline, Refusal], CallKind] = {}
        self._in_python: dict[tuple[CallOutline, Refusal], InstalledPlan] = {}  # planned without a graph of the root
        # Planned from a first call, which may have filled a cache that later ones only read. Each is watched once more.
        self._first_calls: dict[CallOutline, InstalledPlan] = {}
        self._watched_twice: set[CallOutline] = set()  # their saved plan may need the caches of a first call
        self._is_busy = False
        self._plans_made = self._kinds_dropped = self._modules = 0

    @property
    def is_planning(self) -> bool:
        """Whether any further plan may be made."""
        return self.arguments.plans_later or bool(self._saved)

    def add_sample(self, plan: InstalledPlan, asked: Sequence[Request]) -> None:
        """Take note of the plan for a sample or a recording."""
        from autolayout.pipeline.explain.record import calls_in

        self._add_record(plan)
        planned = {(call["method"], call["mode"]) for call in calls_in(plan.record or {}) if call["convolutions"]}
        for request in asked:
            workload = request.workload
            if not request.implied or (workload.method, workload.mode) in planned:
                with workload.ambient():
                    outline = CallOutline.of(workload.method, workload.is_in_train_mode, *workload.arguments)
                self._in_python[outline, NO_PLAN] = plan
                if _changing(plan):
                    self._first_calls[outline] = plan

    def add_saved(self, record: dict[str, Any]) -> None:
        """Have each call in a report replayed when the program first makes such a call."""
        from autolayout.pipeline.explain.record import calls_in

        self.records.append(record)
        self._saved += [(call["method"], call["mode"], record) for call in calls_in(record)]
        self.methods.update(method for method, _, _ in self._saved)

    def add_method(self, method: str) -> None:
        """Have a method that was planned once, but whose plan is lost, take the defaults on its first call."""
        if method not in self.methods:
            self.methods.add(method)
            self._saved += [(method, mode, None) for mode in (INFERENCE, TRAINING)]

    def take_over(self, earlier: PlanTable, replaced: Collection[str]) -> list[InstalledPlan]:
        """Keep what an already optimized model has for methods other than the ``replaced``, and return those plans."""
        assert isinstance(earlier.planner, OnDemandPlanner)
        plans = [plan for plan in earlier.plans if not plan.methods <= set(replaced)]
        for plan in plans:
            self._add_record(plan)
        for method, mode, record in earlier.planner._saved:
            if method not in replaced:
                self._saved.append((method, mode, record))
                self._add_record(InstalledPlan((), frozenset({method}), record=record))
        return plans

    def _add_record(self, plan: InstalledPlan) -> None:
        self.methods |= plan.methods
        if plan.record is not None and not any(plan.record is record for record in self.records):
            self.records, self._report = [*self.records, plan.record], None

    def copy(self) -> OnDemandPlanner:
        """Return the planner for a copy of the model, which has the same plans."""
        twin = OnDemandPlanner(self.arguments)
        twin.records, twin.methods, twin._saved = list(self.records), set(self.methods), list(self._saved)
        twin._in_python, twin._first_calls = dict(self._in_python), dict(self._first_calls)
        return twin

    def stored(self, table: PlanTable) -> dict[str, Any]:
        """Return what a pickle keeps besides the model: the options, and the plans as JSON reports."""
        return {
            "format": PICKLE_FORMAT,
            "options": {name: getattr(self.arguments, name) for name in _STORED_OPTIONS},
            "methods": sorted(self.methods),
            "reports": [json.dumps(record) for record in self.records],
        }

    def report(self, model: nn.Module) -> Report:
        """Return one report of all plans so far."""
        from autolayout.pipeline.explain.record import merged_record, unplanned_record

        if not self.records:
            return Report(unplanned_record(model))
        if self._report is None:
            self._report = Report(merged_record(self.records))
        return self._report

    def wait_if_asked(self) -> None:
        """With ``plan_after=0``, wait for a plan that another thread is making, since no more calls are to be slow."""
        if self._is_busy and self.arguments.plan_after == 0 and (lock := _planning).acquire(timeout=_LONGEST_WAIT_S):
            lock.release()

    def run(self, table: PlanTable, method: MethodStandIn, refusal: Refusal, args: tuple, kwargs: dict) -> Any:
        """Run the model's own code for a call that no graph took, and return its result."""
        call = current_call.get()
        assert call is not None
        if private.in_backward() or private.interception() is not None or devices.is_any_capturing():
            if refusal is not NO_PLAN:
                table.log.add(refusal, warn=False)
            return table.run_own_code(method, refusal, args, kwargs)
        outline = CallOutline.of(method.name, table.model.training, args, kwargs)
        lock = _planning
        if self._is_due(table.model, outline, refusal, (args, kwargs)) and lock.acquire(blocking=False):
            try:
                if self._is_due(table.model, outline, refusal, (args, kwargs)):
                    self._is_busy = True
                    return self._watch_and_plan(table, method, outline, refusal, args, kwargs)
            finally:
                self._is_busy = False
                lock.release()
        start = time.perf_counter()
        result = table.run_own_code(method, refusal, args, kwargs)
        seconds = time.perf_counter() - start
        self._count(table, CallKind(outline, refusal, frozenset(call.misses)), call, seconds)
        return result

    def _saved_for(self, outline: CallOutline) -> list[_SavedCall]:
        return [entry for entry in self._saved if entry[:2] == (outline.method, outline.mode)]

    def _is_due(self, model: nn.Module, outline: CallOutline, refusal: Refusal, sample: Sample) -> bool:
        if (kind := self._due.get((outline, refusal))) is not None:
            history = self._kinds.get(kind)
            if history is None or history.calls_when_planned is not None or not history.is_state_unchanged():
                return False
            return history.may_measure or self._is_cached(model, outline, history, sample)
        return bool(self._saved_for(outline)) and (outline, refusal) not in self._in_python

    def _count(self, table: PlanTable, kind: CallKind, call: ModelCall, seconds: float) -> None:
        """Add a call that ran the model's own code to its kind, unless that code is all that it was meant to run."""
        outline, refusal, misses = kind
        is_meant = (outline, refusal) in self._in_python
        if refusal is NO_PLAN:
            is_meant = is_meant or call.ran_a_graph or outline.method != "forward"
        is_fine = is_meant and not misses
        if is_fine and outline not in self._first_calls:
            return
        cause = next(iter(call.misses), refusal) if is_meant else refusal
        if not is_meant or NO_PLAN in misses:
            table.log.add(cause, warn=False)
        with REBUILDING:
            history = self._kinds[kind] = self._kinds.pop(kind, KindHistory(self.calls_missed, is_fine=is_fine))
            self.calls_missed = 0
            history.calls, history.seconds = history.calls + 1, history.seconds + seconds
            if len(self._kinds) > _MOST_KINDS:
                self._kinds_dropped += self._kinds.pop(next(iter(self._kinds))).calls == 1
                self._due = {key: due for key, due in self._due.items() if due in self._kinds}
        if history.calls_when_planned is not None or not self.arguments.plans_later:
            if not is_fine and history.calls > (history.calls_when_planned or 0):
                table.log.warn_once(cause)
        elif self._kinds_dropped and history.calls == 1:
            table.log.warn_once(dataclasses.replace(cause, advice=_DRIFTS))
        else:
            self._modules = self._modules or sum(1 for _ in table.model.modules())
            known = history, outline.grad, self.arguments.plan_after, self._modules, self._plans_made
            if is_worth_planning(*known, is_cached=True):
                history.may_measure = is_worth_planning(*known, is_cached=False)
                history.states = {found: tuple(found.state_changes()) for found in call.misses.values() if found}
                self._due[outline, refusal] = kind

    def _is_cached(self, model: nn.Module, outline: CallOutline, history: KindHistory, sample: Sample) -> bool:
        """Return whether the cache on disk has a plan for this very call. Sizes may vary, and only one was planned."""
        shapes = tuple(None if tensor.is_nested else tensor.shape for tensor in tensors_in(sample))
        if shapes not in history.cached:
            try:
                from autolayout.pipeline import cached_plans

                workload = _workload(model, outline.method, *sample)
                history.cached[shapes] = cached_plans.is_cached(workload, resolve(self.arguments, model))
            except Exception as error:  # planning will meet it too, and say so
                logger.debug("the cache was not asked", exc_info=error)
                history.cached[shapes] = False
        return history.cached[shapes]

    def _watch_and_plan(
        self, table: PlanTable, method: MethodStandIn, outline: CallOutline, refusal: Refusal, args: tuple, kwargs: dict
    ) -> Any:
        """Make a real call while watching it, and then plan it. Only what the model's own code raises gets out."""
        start, kind = time.perf_counter(), self._due.get((outline, refusal))
        history = None if kind is None else self._kinds.get(kind)
        if history is not None and not history.is_fine:
            table.log.add(refusal, warn=False)
        try:
            importlib.import_module("autolayout.pipeline.run")  # before the watch, which notes what is imported
            from autolayout.capture.watch import Watch

            inputs.check_model(table.model)
            workload = _workload(table.model, method.name, args, kwargs)
            watch = Watch(table.model, workload.device)
        except Exception as error:
            self._saved = [entry for entry in self._saved if entry not in self._saved_for(outline)]
            self._note_failure(error)
            result = table.run_own_code(method, refusal, args, kwargs)
        else:
            with own_code_only():
                result = watch.call(method.name, method.__wrapped__, args, kwargs)
            try:
                if (plan := self._plan(workload, watch.result(method.name), outline, history)) is not None:
                    self._install(table, plan, outline, refusal, history)
            except Exception as error:
                self._note_failure(error)
        if history is not None:
            history.calls_when_planned = history.calls + threading.active_count() - 1
        self._due.pop((outline, refusal), None)
        self.planned_by = threading.get_ident()
        self.planning_seconds += time.perf_counter() - start
        return result

    def _note_failure(self, error: Exception) -> None:
        if os.environ.get(STRICT) == "1" and is_our_bug(error):
            raise error
        self.failure = brief(error)
        logger.info("a kind of call is not planned: %s", self.failure, exc_info=error)

    def _plan(
        self, workload: Workload, watched: Watched, outline: CallOutline, history: KindHistory | None
    ) -> InstalledPlan | None:
        """Replay a saved plan that fits a call, or else make a new one if the call has earned it."""
        from autolayout.pipeline.records import Request
        from autolayout.pipeline.replay import load_plan

        first, untraced = self._first_calls.pop(outline, None), {entry.module for entry in watched.capture.untraced}
        if history is not None and history.is_fine and (first is None or untraced >= _changing(first)):
            return None
        request = Request(workload, count=history.calls + 1 if history else 1, watched=watched)
        for entry in self._saved_for(outline):
            if entry[2] and watched.changing - _changing_in(entry[2]) and outline not in self._watched_twice:
                self._watched_twice.add(outline)
                return None
            self._saved.remove(entry)
            if entry[2] is None:
                return self._make(request, dataclasses.replace(self.arguments, strategy="channels_last"), None)
            try:
                plan = self._make(request, self.arguments, load_plan(entry[2], workload, warn=False))
            except InputError as error:
                logger.info("a saved plan is not replayed: %s", error)
            else:
                return dataclasses.replace(plan, record=entry[2])
        if history is None:
            return None
        arguments = self.arguments
        if torch.are_deterministic_algorithms_enabled():
            arguments = dataclasses.replace(arguments, strategy="channels_last")
        elif arguments.budget is None:
            arguments = dataclasses.replace(arguments, budget=min(max(history.seconds, _LEAST_BUDGET_S), 10.0))
        self._plans_made += 1
        return self._make(request, arguments, None)

    def _make(self, request: Request, arguments: Arguments, saved: SavedPlan | None) -> InstalledPlan:
        from autolayout.pipeline.run import plan_watched

        settings = resolve(arguments, request.workload.model, saved)
        return plan_watched(request, dataclasses.replace(settings, profiles=False, on_demand=True))

    def _install(
        self, table: PlanTable, plan: InstalledPlan, outline: CallOutline, refusal: Refusal, history: KindHistory | None
    ) -> None:
        """Add a plan to the table. If that is full, the plan that has gone unused for the longest makes way."""
        kept = list(table.plans)
        if len(kept) >= MOST_PLANS:
            used = {runner.variant: runner.last_used for runner in table.runners()}
            unused = min(kept, key=lambda other: max((used.get(variant, 0) for variant in other.variants), default=0))
            kept.remove(unused)
            self._forget(unused)
        table.set_plans([plan, *kept])
        self._modules = 0
        if history is not None:
            history.plan = plan
        elif _changing(plan):
            self._first_calls[outline] = plan
        if not any(variant.program.module == "" for variant in plan.variants):
            self._in_python[outline, refusal] = plan
        self._add_record(plan)
        logger.info("planned a call of %s.%s: %s", type(table.model).__name__, outline.method, _verdict(plan))
        if self._report_path:
            self.report(table.model).save(self._report_path)

    def _forget(self, plan: InstalledPlan) -> None:
        """Let the calls that a plan served be counted, and planned, anew."""
        with REBUILDING:
            self._kinds = {kind: history for kind, history in self._kinds.items() if history.plan is not plan}
        self._in_python = {key: other for key, other in self._in_python.items() if other is not plan}
        self.records, self._report = [record for record in self.records if record is not plan.record], None


def _workload(model: nn.Module, method: str, args: tuple, kwargs: dict[str, Any]) -> Workload:
    """Return the description of a call that is being made now. Its arguments are the program's own, and never run."""
    from autolayout.sandbox.subject import Workload

    sample = args, kwargs
    device = inputs.device_of(model, sample)
    may_learn = any(tensor.requires_grad for tensor in (*model.parameters(), *tensors_in(sample)))
    mode = TRAINING if torch.is_grad_enabled() and may_learn else INFERENCE
    return Workload(model, sample, device, devices.of(device).ambient_autocast(), mode, method, model.training)


def _changing(plan: InstalledPlan) -> set[str]:
    return _changing_in(plan.record or {})


def _changing_in(record: dict[str, Any]) -> set[str]:
    """Return the modules that stay in Python because they changed some state, or gave a warning."""
    entries = (record.get("structure") or {}).get("untraced", ())
    return {entry["module"] for entry in entries if entry["reason"].startswith(("changes ", "logs ", "issues "))}


def _verdict(plan: InstalledPlan) -> str:
    return (plan.record or {})["plan"]["reason"]
