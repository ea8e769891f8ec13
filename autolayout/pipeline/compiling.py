"""The stage for ``compile=True``: verify a call's plan in its compiled forms, and use one that is clearly faster."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from torch import nn

from autolayout import devices
from autolayout.core.modules import original_of
from autolayout.measure.progress import Progress
from autolayout.pipeline import variants
from autolayout.pipeline.records import CandidatePlan, ModeResult, Raced, variants_of
from autolayout.plan.records import TORCH
from autolayout.rewrite.compiled import executor
from autolayout.rewrite.compiled.executor import AS_WRITTEN, CUDA_GRAPHS, KERNELS, LAYOUTS, Compilation
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.subject import Workload, drop_weights, quietly_installed
from autolayout.verify import one_liner
from autolayout.verify.check import Checker, Verdict
from autolayout.verify.race import TORCH_COMPILE, Retired, race, rank

logger = logging.getLogger(__name__)

_UNCOMPILED = "uncompiled"
_EDGE = 1.02  # a compiled form must be this much faster, since it serves only one size
_SHARE = 0.3  # of a call's budget, for each race
_IN_WORDS = {
    KERNELS: "Inductor around our kernels",
    LAYOUTS: "Inductor over our layouts",
    CUDA_GRAPHS: "Inductor's CUDA graphs over our layouts",
    AS_WRITTEN: "Inductor over the graphs as written",
}


@dataclasses.dataclass(frozen=True)
class _Passed:
    """A compiled form that gave the original's results."""

    variants: list[Variant]
    verdict: Verdict


class _Contest:
    """The compiled forms of one call's plan.

    Attributes:
        passed: Those that were verified, by name.
        failures: Why each other one is out.
    """

    def __init__(self, result: ModeResult, progress: Progress) -> None:
        self._result, self._progress = result, progress
        self._checker = Checker(result.traced.request.graph_calls)
        self.workload = result.traced.request.timed
        self.hazard = one_liner.hazard(result.traced.workload, [planned.partition for planned in result.plan])
        self.passed: dict[str, _Passed] = {}
        self.failures: dict[str, str] = {}

    def _compiled(self, variant: Variant, form: str) -> Variant:
        """Return a variant that is compiled. If its plan lost uncompiled, other sizes still run the model's code."""
        if executor.why_not(form, variant.program) is not None:
            return variant
        plain = variant if variant.enabled else variants.at_sample_size(variant)
        return dataclasses.replace(plain, enabled=True, executor=Compilation(form))

    def add(self, form: str) -> None:
        """Compile one form, and verify it."""
        result = self._result
        whole = [self._compiled(variant, form) for variant in result.variants if not variant.is_part]
        compilations = [variant.executor for variant in whole if isinstance(variant.executor, Compilation)]
        if not compilations:
            self.failures[form] = str(executor.why_not(form, whole[0].program))
            return
        self._progress.stage(f"compiling {self.workload.mode}: {_IN_WORDS[form]}")
        verdict = self._checker.check(whole)
        problem = next((each.failure for each in compilations if each.failure), verdict.problem)
        if problem is None and not any(each.has_run for each in compilations):
            problem = "torch.compile is switched off"
        if problem is None:
            self.passed[form] = _Passed(whole, verdict)
        else:
            self.failures[form] = problem

    def model(self, chosen: Sequence[Variant]) -> nn.Module:
        """Return an optimized copy of the model."""
        return quietly_installed(self.workload.copy(), chosen)

    def speeds(self, peer: nn.Module | None, seconds: float) -> dict[str, float]:
        """Return how fast each form is, and ``TORCH_COMPILE``, beside the uncompiled plan."""
        self._progress.stage("racing the compiled plans")
        makers: dict[str, Callable[[], nn.Module]] = {_UNCOMPILED: functools.partial(self.model, self._result.variants)}
        makers.update({form: functools.partial(self.model, found.variants) for form, found in self.passed.items()})
        if peer is not None:
            makers[TORCH_COMPILE] = lambda: peer
        ranking = rank(self.workload, makers, seconds, at_once=len(makers))
        self.failures.update({form: why for form, why in ranking.failures.items() if form in self.passed})
        base = ranking.speeds.get(_UNCOMPILED)
        return {name: speed / base for name, speed in ranking.speeds.items()} if base else {}


def _torch_compiled(workload: Workload) -> nn.Module:
    """Return a copy of the model under ``torch.compile``, as far as a step calls it."""
    model = workload.copy()
    for path, name in {(call.path, call.method) for call in workload.calls} or {("", workload.method)}:
        module = original_of(model.get_submodule(path))
        vars(module)[name] = executor.compile_anew(_calling(getattr(module, name)), backend=executor.BACKEND)
    return model


def _calling(method: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: method(*args, **kwargs)


def _forms(result: ModeResult) -> list[str]:
    """Return the forms that are worth compiling for a plan."""
    whole = variants_of(result.plan)
    has_kernels = any(choice.implementation != TORCH for variant in whole for choice in variant.choices.values())
    forms = [KERNELS, LAYOUTS] if has_kernels else [LAYOUTS]
    workload = result.traced.workload
    return [*forms, CUDA_GRAPHS] if devices.of(workload.device).launches_kernels and not workload.training else forms


def _fastest(
    contest: _Contest, result: ModeResult, seconds: float
) -> tuple[str | None, dict[str, float], nn.Module | None]:
    """Return the form that clearly beats the uncompiled plan if one does, every speed, and the compiled original."""
    for form in _forms(result):
        contest.add(form)
    if not contest.passed:
        return None, {}, None
    # Inductor puts every convolution in channels_last, as the one-liner does.
    peer = _torch_compiled(contest.workload) if contest.hazard is None else None
    speeds = contest.speeds(peer, seconds)
    if speeds.get(TORCH_COMPILE, 0) > _EDGE * max(
        (v for name, v in speeds.items() if name != TORCH_COMPILE), default=0
    ):
        contest.add(AS_WRITTEN)
        if AS_WRITTEN in contest.passed:
            speeds = contest.speeds(peer, seconds)
    best = max((form for form in contest.passed if form in speeds), key=speeds.__getitem__, default=None)
    return best if best and speeds[best] > _EDGE else None, speeds, peer if TORCH_COMPILE in speeds else None


def _sentences(contest: _Contest, chosen: str | None, speeds: dict[str, float]) -> str:
    outcome = "The uncompiled plan is used" if chosen is None else f"Calls of the sample's size run {_IN_WORDS[chosen]}"
    sentences = [f"With compile=True: {outcome[0].lower()}{outcome[1:]}."]
    names = {**_IN_WORDS, TORCH_COMPILE: "torch.compile(model)"}
    if timed := [f"{names[name]} ran at {speed:.2f}x" for name, speed in speeds.items() if name in names]:
        sentences.append(f"Beside the uncompiled plan, {', '.join(timed)}.")
    sentences += [f"{_IN_WORDS[form]} was ruled out: {why}." for form, why in contest.failures.items()]
    return " ".join(sentences)


def _raced_again(
    contest: _Contest, raced: Raced, chosen: Sequence[Variant], peer: nn.Module | None, seconds: float
) -> Raced:
    """Return the races with that of the final result, in which ``torch.compile`` takes part."""
    fast = contest.model(chosen)
    try:
        return dataclasses.replace(raced, race=race(contest.workload, fast, seconds, contest.hazard, peer=peer))
    except Retired as failure:
        logger.info("the compiled plan did not finish its race: %s", failure)
        return raced
    finally:
        drop_weights(fast)


def compiled(result: ModeResult, progress: Progress) -> ModeResult:
    """Return a call's result with the compiled form that a saved plan names, or that wins, or else as it was."""
    traced, raced = result.traced, result.raced
    if raced is None or not result.plan:
        return result
    contest, seconds = _Contest(result, progress), (traced.budget_s or 0) * _SHARE
    speeds: dict[str, float] = {}
    if traced.budget_s is None:
        form = traced.saved.compiled if traced.saved is not None else _forms(result)[0]
        if form not in executor.FORMS or (form == AS_WRITTEN and contest.hazard is not None):
            return result
        contest.add(form)
        chosen, peer = form if form in contest.passed else None, None
    else:
        chosen, speeds, peer = _fastest(contest, result, seconds)
    final, reason = result.variants, f"{result.reason} {_sentences(contest, chosen, speeds)}"
    if chosen is not None:
        passed = contest.passed[chosen]
        final = (*passed.variants, *[variant for variant in result.variants if variant.is_part])
        winner = raced.winner or CandidatePlan(chosen, result.plan, passed.verdict, is_default=False)
        raced = dataclasses.replace(raced, winner=winner)
        if not result.applied:
            reason = f"Verified against the original. {_sentences(contest, chosen, speeds)}"
    if speeds and (chosen is not None or result.applied):
        progress.stage("racing the original and torch.compile")
        raced = _raced_again(contest, raced, final, peer, seconds)
    return dataclasses.replace(
        result,
        reason=reason,
        applied=result.applied or chosen is not None,
        sample_size_only=result.sample_size_only or (chosen is not None and not result.applied),
        variants=final,
        raced=raced,
        compiled=chosen,
    )
