"""Replay a plan quickly, where it was made on this kind of machine for exactly these layers.

Its candidates, a second size and its submodules' graphs were all tried when it was made. So one comparison of the whole
model is enough. On any doubt, the call goes through the ordinary stages instead.
"""

from __future__ import annotations

import logging

from autolayout.layers.candidates import refusal
from autolayout.layers.rules import kind
from autolayout.measure.autotune import SearchSpace
from autolayout.measure.conversions import ConversionCosts
from autolayout.measure.progress import Progress
from autolayout.pipeline import plans, variants, verdicts
from autolayout.pipeline.records import (
    CandidatePlan,
    ModeResult,
    PlannedProgram,
    Raced,
    Traced,
    Tuned,
    Verified,
    changes_of,
    variants_of,
)
from autolayout.pipeline.replay import describe_call
from autolayout.plan.records import AS_WRITTEN, Candidate, Candidates
from autolayout.profiling.records import Profile
from autolayout.verify.check import Checker
from autolayout.weights.cache import WeightCache

logger = logging.getLogger(__name__)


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
    for planned, layer in layers:
        root = traced.workload.model.get_submodule(planned.program.module)
        cache = WeightCache(root, planned.partition.cache_weights)
        choice = planned.wanted.get(layer.name)
        if choice is None or refusal(planned.partition, layer, choice, root, cache) is not None:
            return False
    return True


def _untried_space(planned: PlannedProgram) -> SearchSpace:
    """Return a search space in which each layer has its saved choice, and can otherwise only stay as written."""
    layers = {}
    for layer in planned.partition.layers:
        choices = dict.fromkeys([AS_WRITTEN, planned.wanted.get(layer.name, AS_WRITTEN)])
        candidates = tuple(Candidate(choice, default=choice != AS_WRITTEN) for choice in choices)
        layers[layer.name] = Candidates(candidates, layer.is_convolution, note="the saved plan chose for it")
    values = planned.partition.values()
    return SearchSpace(layers, values, layers, values, timed=False)


def replay_quickly(traced: Traced, progress: Progress) -> ModeResult | None:
    """Return the result of replaying a call's saved plan as it is, or None if that needs the ordinary stages."""
    if traced.saved is None or not _is_as_saved(traced):
        return None
    workload, sample_size_only = traced.workload, traced.saved.sample_size_only
    spaces = {planned: _untried_space(planned) for planned in traced.programs}
    plan = plans.make_plan(plans.DEFAULTS, True, spaces)
    if not any(changes_of(plan)):
        return None
    progress.stage(f"verifying {workload.mode}")
    checker = Checker(traced.request.graph_calls, one_pass=True)
    verdict = checker.check(variants_of(plan))
    if verdict.problem is not None or verdict.unchecked:
        logger.info("the saved plan is tried layer by layer: %s", verdict.problem or "one comparison was not enough")
        return None
    if sample_size_only:
        installed = [variants.at_sample_size(variant) for variant in variants_of(plan)]
    else:
        costs = ConversionCosts(workload.device, workload.training)
        installed = variants_of(plan) + variants.part_variants(plan, costs)
    tuned = Tuned(traced, Profile(verdicts.NOT_PROFILED), spaces)
    winner = CandidatePlan(plans.DEFAULTS, plan, verdict, is_default=True)
    raced = Raced(Verified(tuned, plan, (winner,), sought_second=False), winner)
    reason = verdicts.reason(raced, True, sample_size_only, ())
    return ModeResult(tuned, reason, plan, True, sample_size_only, tuple(installed), raced, parts_passed=True)
