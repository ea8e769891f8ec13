"""From a model's calls to a plan and its report: the order of the stages."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from autolayout.capture.frames import GraphBreak
from autolayout.capture.recording import Untraced
from autolayout.copies.copy_on_write import lending
from autolayout.copies.fingerprint import fingerprint
from autolayout.copies.isolated import isolated
from autolayout.core.modules import base_class, original_of
from autolayout.errors import swallowed
from autolayout.measure.progress import Progress
from autolayout.pipeline import cached_plans, constraints, precision, requests, shortcut, stages, variants, verdicts
from autolayout.pipeline.arguments import Arguments, Settings, resolve
from autolayout.pipeline.explain.record import optimize_record, profile_record
from autolayout.pipeline.records import ModeResult, Request, Traced, Tuned
from autolayout.pipeline.repair import NotReproduced
from autolayout.pipeline.replay import load_plan
from autolayout.profiling import clock
from autolayout.profiling.records import Profile
from autolayout.report import Report
from autolayout.rewrite.plan_table import InstalledPlan
from autolayout.sandbox.generators import is_only_thread, own_draws
from autolayout.sandbox.process import is_distributed, sandbox

logger = logging.getLogger(__name__)
_RETRACES = 5


def plan_sample(asked: Sequence[Request], arguments: Arguments) -> InstalledPlan:
    """Plan the calls that a sample or a recording stands for. ``autolayout.optimize`` explains the errors."""
    start, workload = clock.now(), asked[0].workload
    with _session(asked) as progress:
        saved = None if arguments.plan is None else load_plan(arguments.plan, workload)
        settings = resolve(arguments, workload.model, saved)
        calls = [stages.trace(request, settings, progress) for request in requests.accepted(asked, arguments)]
        main, *others = constraints.constrain_all(requests.ranked(calls, settings), settings)
        results = [_plan_call(main, settings, progress, settings.exports.get("before"))]
        results += [_plan_call(other, settings, progress) for other in others]
        constraints.check_pins_held(results, settings.pins)
        return _installed(results, settings, progress, start)


def plan_watched(request: Request, settings: Settings) -> InstalledPlan:
    """Plan a call that the program has just made, in a way that the program cannot notice.

    Raises:
        InputError: The saved plan does not fit it, or its modules communicate with other ranks.
    """
    start, progress = clock.now(), Progress(silent=True)
    with sandbox(request.workload.device), lending():
        if not is_only_thread():  # another may train the model meanwhile
            workload = dataclasses.replace(request.workload, model=isolated(request.workload.model))
            request = dataclasses.replace(request, workload=workload)
        if is_distributed() and request.watched.calls:
            with own_draws(is_first_run=True):
                request.graph_calls.try_once()
        (traced,) = requests.ranked([stages.trace(request, settings, progress)], settings)
        result = _plan_call(constraints.constrained(traced, settings), settings, progress)
        return _installed([result], settings, progress, start)


def _installed(results: Sequence[ModeResult], settings: Settings, progress: Progress, start: float) -> InstalledPlan:
    after = _profile_result(results[0], settings, progress)
    return InstalledPlan(
        variants=tuple(variants.installed(results)),
        methods=frozenset(result.traced.workload.method for result in results),
        untraced=frozenset(entry.module for result in results for entry in result.traced.capture.untraced),
        record=optimize_record(results, after, settings.strategy, start),
        fills_caches=any(result.traced.request.fills_caches for result in results),
    )


def _run_stages(traced: Traced, settings: Settings, progress: Progress, export: Path | None) -> ModeResult:
    """Take one traced call through the remaining stages."""
    if not settings.profiles and (replayed := shortcut.replay(traced, settings, progress)):
        return replayed
    tuned = stages.autotune_layers(traced, settings, progress, export)
    checker = stages.checker_for(traced)
    check = precision.check_for(traced, checker, settings, progress)
    raced = stages.race_plans(stages.verify(tuned, checker, check, progress), check, progress)
    result = stages.conclude(raced, checker, settings)
    cached_plans.write(result, settings)
    return result


def _compiled(result: ModeResult, settings: Settings, progress: Progress) -> ModeResult:
    """Add the last stage, if the user or a saved plan asks for it."""
    saved = result.traced.saved
    if not (settings.compiles if saved is None else saved.compiled):
        return result
    from autolayout.pipeline import compiling  # importing Dynamo takes seconds

    return compiling.compiled(result, progress)


def run_profile(model: nn.Module, sample: Any, arguments: Arguments) -> Report:
    """Return the report of the model's own code, for its costliest call."""
    asked = [request for request in requests.requests_for(original_of(model), sample, arguments) if not request.implied]
    with _session(asked) as progress:
        settings = Settings()
        calls = [stages.trace(request, settings, progress) for request in requests.accepted(asked, arguments)]
        main = requests.ranked(calls, settings)[0]
        if main.request.refusal is None:
            result = ModeResult(stages.autotune_layers(main, settings, progress))
        else:
            result = _unplanned(main, main.request.refusal)
        report = Report(profile_record(result))
    if arguments.report is not None:
        report.save(arguments.report)
    return report


@contextlib.contextmanager
def _session(asked: Sequence[Request]) -> Iterator[Progress]:
    """Set the process up for running copies of the model, and afterwards prove that the model itself is unchanged."""
    workload = asked[0].workload
    with sandbox(workload.device), contextlib.closing(Progress()) as progress:
        requests.initialize_lazy(asked)
        before = fingerprint(workload.model)
        with lending():
            yield progress
        if (change := before.difference(fingerprint(workload.model))) is not None:
            raise RuntimeError(
                f"the model changed while autolayout ran copies of it: {change}. Either another thread is using it, or "
                "its code reaches the original through a global. Restore its state before you go on."
            )


def _unplanned(traced: Traced, reason: str) -> ModeResult:
    """Return the result for a call that keeps the model's own code, without any graph."""
    capture = dataclasses.replace(traced.capture, convolutions_in_graph=0)
    return ModeResult(Tuned(dataclasses.replace(traced, capture=capture, programs=()), Profile(reason)), reason)


def _plan_call(traced: Traced, settings: Settings, progress: Progress, export: Path | None = None) -> ModeResult:
    """Plan one call. A module that its graph does not reproduce is left in Python, and the call is traced again."""
    if traced.request.refusal is not None:
        return _unplanned(traced, traced.request.refusal)
    for retraces in range(_RETRACES + 1):
        try:
            return _compiled(_run_stages(traced, settings, progress, export), settings, progress)
        except NotReproduced as failure:
            path, reason = failure.module, f"does something that its graph does not: {failure}"
        except Exception as error:
            if (cause := verdicts.why_unplanned(error)) is None:
                raise
            swallowed(logger, error, f"planning {traced.workload.mode}")
            return _unplanned(traced, cause)
        logger.info("%s %s", path or "the root module", reason)
        kind = base_class(traced.workload.model.get_submodule(path))
        if kind in traced.in_python or retraces == _RETRACES:
            break
        again = stages.trace(traced.request, settings, progress, {**traced.in_python, kind: GraphBreak(reason)})
        traced = constraints.constrained(dataclasses.replace(again, budget_s=traced.budget_s), settings)
    untraced = [*traced.capture.untraced, Untraced(path, kind.__name__, None, reason, "")]
    traced = dataclasses.replace(traced, capture=dataclasses.replace(traced.capture, untraced=untraced))
    result = _unplanned(traced, verdicts.NOT_REPRODUCED)
    if not settings.profiles:
        return result
    return dataclasses.replace(result, tuned=Tuned(result.traced, stages.profile(result.traced, export=export)))


def _profile_result(main: ModeResult, settings: Settings, progress: Progress) -> Profile:
    if not settings.profiles or main.traced.request.refusal is not None:
        return main.tuned.before
    progress.stage("profiling the result")
    whole = [variant for variant in main.variants if not variant.is_part]
    return stages.profile(main.traced, whole if main.applied else None, settings.exports.get("after"))
