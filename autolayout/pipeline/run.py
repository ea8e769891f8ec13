"""From a model and a sample to the optimized model and its report: the order of the stages."""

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
from autolayout.core.modules import base_class
from autolayout.errors import swallowed
from autolayout.measure.progress import Progress
from autolayout.pipeline import constraints, precision, requests, shortcut, stages, variants, verdicts
from autolayout.pipeline.arguments import Arguments, Settings, resolve
from autolayout.pipeline.explain.record import optimize_record, profile_record
from autolayout.pipeline.records import ModeResult, Request, Traced, Tuned
from autolayout.pipeline.repair import NotReproduced
from autolayout.profiling import clock
from autolayout.profiling.records import Profile
from autolayout.report import Report
from autolayout.rewrite.module import attachment_of, install, transplant
from autolayout.sandbox.process import sandbox
from autolayout.sandbox.sizes import second_size
from autolayout.verify.check import Checker

logger = logging.getLogger(__name__)
_RETRACES = 5


def run(model: nn.Module, sample: Any, arguments: Arguments) -> Any:
    """Return the optimized model. ``autolayout.optimize`` explains the arguments and the errors."""
    start = clock.now()
    asked = requests.requests_for(model, sample, arguments)
    with _session(asked) as progress:
        settings = resolve(arguments, asked[0].workload)
        calls = [stages.trace(request, settings, progress) for request in requests.accepted(asked)]
        main, *others = constraints.constrain_all(requests.ranked(calls, settings), settings)
        results = [_plan_call(main, settings, progress, settings.exports.get("before"))]
        results += [_plan_call(other, settings, progress) for other in others]
        constraints.check_pins_held(results, settings.pins)
        after = _profile_result(results[0], settings, progress)
        record = optimize_record(results, after, settings.strategy, start)
    return _deliver(model, results, Report(record), arguments)


def _run_stages(traced: Traced, settings: Settings, progress: Progress, export: Path | None) -> ModeResult:
    """Take one traced call through the remaining stages."""
    if not settings.profiles and (replayed := shortcut.replay_quickly(traced, progress)):
        return replayed
    tuned = stages.autotune_layers(traced, settings, progress, export)
    checker = _checker(traced)
    check = precision.check_for(traced, checker, settings, progress)
    raced = stages.race_plans(stages.verify(tuned, checker, check, progress), check, progress)
    return stages.conclude(raced, checker, settings)


def run_profile(model: nn.Module, sample: Any, arguments: Arguments) -> Report:
    """Return the report of the model's own code, for its costliest call."""
    asked = [request for request in requests.requests_for(model, sample, arguments) if not request.implied]
    with _session(asked) as progress:
        settings = Settings()
        calls = [stages.trace(request, settings, progress) for request in requests.accepted(asked)]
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


def _checker(traced: Traced) -> Checker:
    modules = [planned.program.module for planned in traced.programs]
    second = second_size(traced.workload, traced.request.other_sizes) if modules else None
    return Checker(traced.workload, second, modules)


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
            return _run_stages(traced, settings, progress, export)
        except NotReproduced as failure:
            path, reason = failure.module, f"does something that its graph does not: {failure}"
        except Exception as error:
            if (graph_break := verdicts.our_graph_break(error)) is None:
                raise
            swallowed(logger, error, f"planning {traced.workload.mode}")
            return _unplanned(traced, graph_break)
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


def _deliver(model: nn.Module, results: Sequence[ModeResult], report: Report, arguments: Arguments) -> Any:
    """Install the graphs and save the report. The model itself is changed last, once nothing else can fail."""
    methods = {result.traced.workload.method for result in results}
    fast = install(model, variants.installed(results), methods)
    attachment = attachment_of(fast)
    assert attachment is not None
    attachment.report = report
    if arguments.report is not None:
        report.save(arguments.report)
    if not arguments.inplace:
        return fast
    transplant(fast, model)
    return model
