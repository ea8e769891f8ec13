"""The stages that one call goes through: trace, autotune, verify, race and conclude."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import nn

from autolayout import devices
from autolayout.capture.frames import GraphBreak
from autolayout.capture.recording import Unit, record
from autolayout.errors import InputError, brief, swallowed
from autolayout.implementations import registered
from autolayout.layers.candidates import cut
from autolayout.measure import cached_timings
from autolayout.measure.autotune import Job, autotune
from autolayout.measure.conversions import ConversionCosts
from autolayout.measure.observe import observe
from autolayout.measure.progress import Progress
from autolayout.pipeline import variants, verdicts
from autolayout.pipeline.arguments import Settings
from autolayout.pipeline.plans import DEFAULTS, DEFAULTS_EDGE, LAYOUTS_ONLY, is_worth_racing, make_plan, plans_to_race
from autolayout.pipeline.records import (
    CandidatePlan,
    ModeResult,
    PlannedProgram,
    Raced,
    Request,
    Traced,
    Tuned,
    Verified,
    changes_of,
    variants_of,
)
from autolayout.pipeline.repair import Check, Repaired, repaired
from autolayout.profiling.records import Profile
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.generators import own_draws, random_state, seed
from autolayout.sandbox.sizes import second_size
from autolayout.sandbox.subject import Workload, drop_weights, quietly_installed
from autolayout.verify import one_liner
from autolayout.verify.check import Checker
from autolayout.verify.race import Retired, race, rank

logger = logging.getLogger(__name__)
# Of a call's budget. The rest is for the races, whose fewest rounds often run over.
_AUTOTUNE_SHARE, _RANKING_SHARE, _COMPARISON_SHARE, _SECOND_SHARE = 0.4, 0.15, 0.25, 0.1
_CACHES_OVER_WEIGHTS, _SMALL_CACHES = 3, 400 << 20  # how much memory the plans that are ranked together may hold


def _cut(prefix: str, unit: Unit, model: nn.Module, settings: Settings) -> PlannedProgram:
    entries, root = registered(), model.get_submodule(unit.program.module)
    partition = cut(unit.program, entries, root, settings.untouchable, settings.cache_weights)
    names = tuple(entry.name for entry in entries)
    base = Variant(unit.program, {}, names, settings.cache_weights, untouchable=settings.untouchable)
    return PlannedProgram(prefix, partition, unit.parts, base)


def trace(
    request: Request, settings: Settings, progress: Progress, in_python: Mapping[type, GraphBreak] | None = None
) -> Traced:
    """Return a call's graphs, cut into layers. ``in_python`` names classes that are not to be traced."""
    if request.refusal is not None:
        return Traced(request)
    workload, graph_breaks = request.workload, dict(in_python or {})
    progress.stage(f"tracing {workload.mode}")
    seed(workload.device)
    capture = request.watched.capture
    if request.watched.calls:
        draws = functools.partial(random_state, workload.device)
        with own_draws(is_first_run=True):
            traced = record(workload.copy, request.watched.calls, workload.device, graph_breaks, draws)
        capture = capture.with_traced(traced)
    programs = [_cut(f"{workload.mode}.{n}.", unit, workload.model, settings) for n, unit in enumerate(capture.units)]
    if workload.training:
        workload.release()  # the traced run's activations
    return Traced(request, capture, tuple(programs), graph_breaks)


def profile(traced: Traced, installed: Sequence[Variant] | None = None, export: Path | None = None) -> Profile:
    """Return the profile of one step with some variants, by default the graphs as written."""
    if not (traced.request.repeats_whole or traced.request.watched.calls):
        return Profile(verdicts.NOT_REPEATED)
    if installed is None:
        installed = [planned.base for planned in traced.programs]
    prefixes = {planned.program: planned.prefix for planned in traced.programs}
    untraced = [entry.module for entry in traced.capture.untraced]
    try:
        return observe(traced.request.timed, installed, prefixes, untraced, export)
    except InputError:
        raise
    except Exception as error:
        swallowed(logger, error, "profiling the model")
        if devices.is_out_of_memory(error):
            return Profile("it ran out of memory")
        if not installed:
            return Profile(f"it raised {brief(error)}")
    return profile(traced, [], export)  # a graph is wrong, and verification will find which


def _job(planned: PlannedProgram, before: Profile, only_wanted: bool) -> Job:
    labels = {name: planned.prefix + name for name in planned.partition.by_name}
    charges = {name: before.by_label[label] for name, label in labels.items() if label in before.by_label}
    return Job(planned.partition, charges if before.measured else None, planned.wanted, only_wanted)


def autotune_layers(traced: Traced, settings: Settings, progress: Progress, export: Path | None = None) -> Tuned:
    """Profile the graphs as written, then try each layer's candidates and time those that the budget reaches."""
    before = Profile(verdicts.NOT_PROFILED)
    if settings.profiles:
        progress.stage(f"profiling {traced.workload.mode}")
        before = profile(traced, export=export)
    # A report's structure comes from every default candidate, so only a replay without one can skip them.
    only_wanted = not settings.profiles and traced.saved is not None
    jobs = [_job(planned, before, only_wanted) for planned in traced.programs]
    budget_s = None if traced.budget_s is None else traced.budget_s * _AUTOTUNE_SHARE
    cached = None
    if budget_s is not None and cached_timings.is_usable():
        cached = cached_timings.CachedTimings(traced.workload, settings.reads_cache)
    spaces = autotune(traced.workload, jobs, budget_s, progress, cached)
    traced.workload.release()
    return Tuned(traced, before, dict(zip(traced.programs, spaces, strict=True)))


def checker_for(traced: Traced) -> Checker:
    """Return what compares a call's plans with the original, at a second size too if the model accepts one."""
    calls, graphs = traced.request.graph_calls, [planned.base for planned in traced.programs]
    return Checker(calls, second_size(calls, graphs, traced.request.other_sizes) if graphs else None)


def verify(tuned: Tuned, checker: Checker, check: Check, progress: Progress) -> Verified:
    """Make the plans, repair each until it gives the original's results, and return those that do.

    Raises:
        NotReproduced: A graph is wrong even as written.
    """
    traced, spaces = tuned.traced, tuned.spaces
    replayed = traced.saved is not None
    if traced.saved is not None and not traced.saved.applied:
        return Verified(tuned, make_plan(DEFAULTS, replayed, spaces))
    progress.stage(f"verifying {traced.workload.mode}")
    outcomes: dict[str, Repaired] = {}
    for name in (DEFAULTS,) if traced.budget_s is None else plans_to_race(traced.workload.device):
        plan = make_plan(name, replayed, spaces)
        if changes_of(plan) in [changes_of(known.plan) for known in outcomes.values()]:
            continue
        if name in (DEFAULTS, LAYOUTS_ONLY) or is_worth_racing(make_plan(DEFAULTS, replayed, spaces), plan, spaces):
            outcomes[name] = repaired(check, spaces, functools.partial(make_plan, name, replayed))
            spaces = outcomes[name].spaces
    defaults = changes_of(make_plan(DEFAULTS, replayed, spaces))
    plans = [
        CandidatePlan(name, found.plan, found.verdict, changes_of(found.plan) == defaults)
        for name, found in outcomes.items()
        if found.verdict.problem is None and any(changes_of(found.plan))
    ]
    return Verified(
        tuned=dataclasses.replace(tuned, spaces=spaces),
        first_plan=next(iter(outcomes.values())).plan,
        candidate_plans=tuple(plans),
        failures={name: found.verdict.problem for name, found in outcomes.items() if found.verdict.problem},
        second=checker.second if plans else None,
    )


def _stand_in(workload: Workload, candidate: CandidatePlan) -> nn.Module:
    return quietly_installed(workload.copy(), variants_of(candidate.plan))


def _ranking(verified: Verified, seconds: float) -> tuple[list[CandidatePlan], dict[str, str]]:
    """Return the candidate plans that finished the ranking, the fastest first, and why the others did not."""
    plans, workload = verified.candidate_plans, verified.tuned.traced.request.timed
    if len(plans) == 1:
        return list(plans), {}
    weights = sum(weight.numel() * weight.element_size() for weight in workload.model.parameters())
    cache = max(candidate.verdict.cached_bytes for candidate in plans)
    at_once = max(_CACHES_OVER_WEIGHTS * weights, _SMALL_CACHES) // max(cache, 1)
    makers: dict[str, Callable[[], nn.Module]] = {c.name: functools.partial(_stand_in, workload, c) for c in plans}
    found = rank(workload, makers, seconds, at_once)
    logger.info("the plans' relative speeds are %s", found.speeds)

    def score(candidate: CandidatePlan) -> float:
        return found.speeds[candidate.name] * (DEFAULTS_EDGE if candidate.is_default else 1)

    return sorted((c for c in plans if c.name in found.speeds), key=score, reverse=True), found.failures


def _comparison(verified: Verified, candidate: CandidatePlan, budget_s: float, progress: Progress) -> Raced:
    """Race one plan at the sample's size, and at the second. Raises Retired if it does not finish the first."""
    traced = verified.tuned.traced
    hazard = one_liner.hazard(traced.workload, [planned.partition for planned in traced.programs])
    fast = _stand_in(traced.request.timed, candidate)
    progress.stage("racing the original and the one-liner")
    is_reported = verified.tuned.before.reason != verdicts.NOT_PROFILED
    first = race(traced.request.timed, fast, budget_s * _COMPARISON_SHARE, hazard, brief_if_slow=not is_reported)
    try:
        if verified.second is None:
            return Raced(verified, candidate, first)
        progress.stage("racing at a second size")
        second = race(
            verified.second, fast, budget_s * _SECOND_SHARE, hazard, second=True, brief_if_slow=not is_reported
        )
        return Raced(verified, candidate, first, second)
    except Retired as failure:
        return Raced(verified, candidate, first, second_failure=str(failure))
    finally:
        drop_weights(fast)


def _or_layouts_only(raced: Raced, check: Check, budget_s: float, progress: Progress) -> Raced:
    """Return the layouts-only plan in place of one that lost to the one-liner, if it is right and faster."""
    verified, spaces = raced.verified, raced.verified.tuned.spaces
    if raced.race is None or not raced.race.loses_to_one_liner or LAYOUTS_ONLY in verified.failures:
        return raced
    make = functools.partial(make_plan, LAYOUTS_ONLY, False)
    if changes_of(make(spaces)) in [changes_of(known.plan) for known in verified.candidate_plans]:
        return raced  # it has been ranked already
    found = repaired(check, spaces, make)
    problem = found.verdict.problem
    if problem is None and any(changes_of(found.plan)):
        verified = dataclasses.replace(verified, tuned=dataclasses.replace(verified.tuned, spaces=found.spaces))
        try:
            other = _comparison(
                verified, CandidatePlan(LAYOUTS_ONLY, found.plan, found.verdict, False), budget_s, progress
            )
            if other.race is not None and other.race.likely > raced.race.likely:
                return other
        except Retired as failure:
            problem = str(failure)
    return dataclasses.replace(raced, failures={LAYOUTS_ONLY: problem} if problem else {})


def race_plans(verified: Verified, check: Check, progress: Progress) -> Raced:
    """Return the fastest plan with its races. Where nothing is timed, return the only plan."""
    traced = verified.tuned.traced
    if traced.budget_s is None or not verified.candidate_plans:
        return Raced(verified, next(iter(verified.candidate_plans), None))
    traced.workload.release()
    with devices.of(traced.workload.device).steady_heap():
        progress.stage("racing the plans")
        ranking, failures = _ranking(verified, traced.budget_s * _RANKING_SHARE)
        for candidate in ranking:
            try:
                raced = _comparison(verified, candidate, traced.budget_s, progress)
            except Retired as failure:
                failures[candidate.name] = str(failure)
            else:
                raced = _or_layouts_only(raced, check, traced.budget_s, progress)
                return dataclasses.replace(raced, failures={**failures, **raced.failures})
            traced.workload.release()
    return Raced(verified, failures=failures)


def is_applied(raced: Raced, settings: Settings) -> bool:
    """Return whether the best plan is used."""
    return raced.winner is not None and (raced.race is None or raced.race.is_worth_using or bool(settings.pins))


def conclude(raced: Raced, checker: Checker | None, settings: Settings) -> ModeResult:
    """Decide whether and where the best plan is used, and verify the submodules' shares of it.

    ``checker`` is None for an earlier plan, whose shares were verified when it was made.
    """
    tuned, winner = raced.verified.tuned, raced.winner
    workload, saved = tuned.traced.workload, tuned.traced.saved
    plan = raced.verified.first_plan if winner is None else winner.plan
    applied = is_applied(raced, settings)
    is_slower = raced.second_race is not None and raced.second_race.is_clearly_slower and not settings.pins
    sample_size_only = applied and (is_slower or (saved is not None and saved.sample_size_only))
    whole = variants_of(plan, applied)
    parts: list[Variant] = []
    problems: list[str] = []
    if sample_size_only:
        whole = [variants.at_sample_size(variant) for variant in whole]
    elif applied:
        parts = variants.part_variants(plan, ConversionCosts(workload.device, workload.training))
        if checker is not None:
            parts, problems = variants.verified_parts(parts, checker)
    reason = verdicts.reason(raced, applied, sample_size_only, problems)
    logger.info("%s of %s: %s", workload.mode, workload.method, reason)
    return ModeResult(tuned, reason, plan, applied, sample_size_only, (*whole, *parts), raced, not problems)
