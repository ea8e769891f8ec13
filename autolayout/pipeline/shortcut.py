"""Use a plan that was made earlier, on this kind of machine and for exactly these layers: a saved or a cached one.

Its candidates, a second size and its submodules' graphs were all tried when it was made. So one comparison of the whole
model is enough. On any doubt, the call gets the ordinary checks instead.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping

from autolayout.implementations import BUILT_IN, registered
from autolayout.layers.candidates import refusal
from autolayout.layers.rules import kind
from autolayout.measure.autotune import Job, SearchSpace, autotune
from autolayout.measure.progress import Progress
from autolayout.pipeline import cached_plans, plans, precision, stages, verdicts
from autolayout.pipeline.arguments import Settings
from autolayout.pipeline.records import (
    CandidatePlan,
    ModeResult,
    Plan,
    PlannedProgram,
    Raced,
    Traced,
    Tuned,
    Verified,
    changes_of,
    choices_of,
    variants_of,
)
from autolayout.pipeline.replay import describe_call
from autolayout.plan.records import AS_WRITTEN, Candidate, Candidates, Choices
from autolayout.profiling.records import Profile
from autolayout.verify.check import Checker, Verdict
from autolayout.weights.cache import WeightCache

logger = logging.getLogger(__name__)


def replay(traced: Traced, settings: Settings, progress: Progress) -> ModeResult | None:
    """Return the result of using a call's saved or cached plan as it is, or None if it needs the ordinary stages."""
    if traced.saved is not None:
        return _replay_saved(traced, settings, progress)
    raced = cached_plans.read(traced, settings)
    return None if raced is None else _replay_cached(raced, settings, progress)


def _is_accepted(traced: Traced, choices: Mapping[PlannedProgram, Choices]) -> bool:
    """Return whether each layer accepts its choice."""
    for planned, own in choices.items():
        partition, root = planned.partition, traced.workload.model.get_submodule(planned.program.module)
        cache = WeightCache(root, partition.cache_weights)
        if any(refusal(partition, partition.by_name[name], choice, root, cache) for name, choice in own.items()):
            return False
    return True


def _compare_once(traced: Traced, plan: Plan, progress: Progress) -> Verdict:
    progress.stage(f"verifying {traced.workload.mode}")
    verdict = Checker(traced.request.graph_calls, one_pass=True).check(variants_of(plan))
    if verdict.problem is not None or verdict.unchecked:
        logger.info("an earlier plan is not used as it is: %s", verdict.problem or "one comparison was not enough")
    return verdict


def _is_as_saved(traced: Traced) -> bool:
    """Return whether a call has the very layers that its saved plan was tried on, and each accepts its choice."""
    saved = traced.saved
    if saved is None or not (saved.applied and saved.proven_here):
        return False
    if saved.autocast != describe_call(traced.workload)["autocast"]:
        return False
    layers = [(planned, layer) for planned in traced.programs for layer in planned.partition.shown]
    now = [(layer.module, tuple(map(kind, layer.nodes))) for _, layer in layers]
    if now != [(layer.module, layer.ops) for layer in saved.layers]:
        return False
    if any(layer.name not in planned.wanted for planned, layer in layers):
        return False
    return _is_accepted(traced, {planned: dict(planned.wanted) for planned in traced.programs})


def _untried_space(planned: PlannedProgram) -> SearchSpace:
    """Return a search space in which each layer has its saved choice, and can otherwise only stay as written."""
    layers = {}
    for layer in planned.partition.layers:
        choices = dict.fromkeys([AS_WRITTEN, planned.wanted.get(layer.name, AS_WRITTEN)])
        candidates = tuple(Candidate(choice, default=choice != AS_WRITTEN) for choice in choices)
        layers[layer.name] = Candidates(candidates, layer.is_convolution, note="the saved plan chose for it")
    values = planned.partition.values()
    return SearchSpace(layers, values, layers, values, timed=False)


def _replay_saved(traced: Traced, settings: Settings, progress: Progress) -> ModeResult | None:
    if not _is_as_saved(traced):
        return None
    spaces = {planned: _untried_space(planned) for planned in traced.programs}
    plan = plans.make_plan(plans.DEFAULTS, True, spaces)
    if not any(changes_of(plan)):
        return None
    verdict = _compare_once(traced, plan, progress)
    if verdict.problem is not None or verdict.unchecked:
        return None
    winner = CandidatePlan(plans.DEFAULTS, plan, verdict, is_default=True)
    verified = Verified(Tuned(traced, Profile(verdicts.NOT_PROFILED), spaces), plan, (winner,), sought_second=False)
    return stages.conclude(Raced(verified, winner), None, settings)


def _replay_cached(raced: Raced, settings: Settings, progress: Progress) -> ModeResult | None:
    """Verify a cached plan, and conclude from its stored races. Return None if it does not pass."""
    traced, winner = raced.verified.tuned.traced, raced.winner
    assert winner is not None
    if not stages.is_applied(raced, settings):
        return stages.conclude(raced, None, settings)
    choices = {planned: choices_of(decisions) for planned, decisions in winner.plan.items()}
    if not _is_accepted(traced, choices):
        return None
    # The key covers all of our own code. A user's implementation may have changed in ways that it cannot show.
    foreign = {entry.name for entry in registered() if entry not in BUILT_IN}
    verdict, checker = None, None
    if not any(choice.implementation in foreign for own in choices.values() for choice in own.values()):
        verdict = _compare_once(traced, winner.plan, progress)
    elif not _layers_pass(traced, choices, progress):
        return None
    if verdict is None or verdict.unchecked:
        checker = stages.checker_for(traced)
        verdict = precision.check_for(traced, checker, settings, progress)(variants_of(winner.plan))
    if verdict.problem is not None:
        return None
    raced = dataclasses.replace(raced, winner=dataclasses.replace(winner, verdict=verdict))
    return stages.conclude(raced, checker, settings)


def _layers_pass(traced: Traced, choices: Mapping[PlannedProgram, Choices], progress: Progress) -> bool:
    """Return whether each choice gives its layer's results on made-up inputs."""
    jobs = [Job(planned.partition, None, own, only_wanted=True) for planned, own in choices.items()]
    for job, space in zip(jobs, autotune(traced.workload, jobs, None, progress), strict=True):
        for name, choice in job.wanted.items():
            if not any(c.choice == choice and not c.unavailable for c in space.options[name].candidates):
                return False
    return True
