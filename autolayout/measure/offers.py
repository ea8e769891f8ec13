"""List a layer's candidates, and say which of them have to be tried where none is timed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from autolayout.layers import candidates
from autolayout.layers.partition import Layer, Partition
from autolayout.plan.decide import by_preference, rule_out
from autolayout.plan.records import CHANNELS_LAST, LAYOUTS, TORCH, Candidate, Candidates, Choice
from autolayout.profiling.records import LabelCost
from autolayout.weights.cache import WeightCache

# Where the first accepts a layer, the others lose to it in channels_last, so timing them would only slow the start.
# That does not hold under autocast, where the others may have instructions for the narrower type.
_OUTRUNS = {
    "native_conv": (TORCH, "packed_conv", "matmul_conv", "widened_conv", "winograd_conv"),
    "native_train_conv": (TORCH, "relaid_conv", "split_conv", "linear_conv"),
    "native_train_depthwise": (TORCH, "relaid_conv", "split_conv"),
}


@dataclass(frozen=True)
class Job:
    """One graph to autotune.

    Attributes:
        partition: Its layers.
        charges: What the profile shows for each layer; None where the profiler saw nothing.
        wanted: The choices of pinned or replayed layers. They are tried even where nothing is timed.
        only_wanted: Whether a layer with a wanted choice is offered nothing in the other layout.
    """

    partition: Partition
    charges: Mapping[str, LabelCost] | None
    wanted: Mapping[str, Choice]
    only_wanted: bool = False


def offers(job: Job, layer: Layer, root: nn.Module) -> list[Candidate]:
    """Return a layer's candidates, the layer as written first, with the refusals that are known without a run."""
    cache, wanted = WeightCache(root, job.partition.cache_weights), job.wanted.get(layer.name)
    found = []
    for choice in candidates.choices_for(layer):
        if wanted is not None and _is_same(choice, wanted):
            choice = dataclasses.replace(choice, tuning=wanted.tuning)
        default = choice.implementation in layer.matches and layer.matches[choice.implementation][0].default
        reason = candidates.refusal(job.partition, layer, choice, root, cache)
        found.append(Candidate(choice, unavailable=reason, default=default))
    return found


def _is_same(choice: Choice, wanted: Choice) -> bool:
    return (choice.implementation, choice.layout) == (wanted.implementation, wanted.layout)


def outrun(job: Job, layer: Layer, offered: Sequence[Candidate]) -> dict[int, int]:
    """Return the places of the candidates that cannot win, each with the place of the one that beats it."""
    if layer.name in job.wanted or job.partition.program.conditions.autocast is not None:
        return {}
    places = {
        candidate.choice.implementation: place
        for place, candidate in enumerate(offered)
        if candidate.choice.layout == CHANNELS_LAST and not candidate.unavailable
    }
    pairs = [(loser, winner) for winner, losers in _OUTRUNS.items() for loser in losers]
    return {places[loser]: places[winner] for loser, winner in pairs if loser in places and winner in places}


def without_timing(offered: Sequence[Candidate], wanted: Choice | None, only_wanted: bool) -> list[Candidate]:
    """Return the candidates of a layer that is not timed, which leaves torch, the defaults and the wanted one."""
    allowed = {TORCH} if wanted is None else {TORCH, wanted.implementation}
    untimed = {c.choice for c in offered if not (c.default or c.choice.implementation in allowed)}
    layer = rule_out(Candidates(tuple(offered)), untimed.__contains__, "it is used only where it is timed faster")
    if only_wanted and wanted is not None:
        other_layout = {c.choice for c in offered[1:] if c.choice.layout != wanted.layout}
        layer = rule_out(layer, other_layout.__contains__, "the saved plan chose another")
    return list(layer.candidates)


def preferences(offered: Sequence[Candidate], wanted: Choice | None) -> list[list[int]]:
    """Return the places of each layout's candidates, in the order in which the planner would take them."""
    lists = []
    for layout in LAYOUTS:
        ranked = by_preference(offered, layout)
        if wanted is not None:
            ranked.sort(key=lambda candidate: candidate.choice.implementation != wanted.implementation)
        lists.append([offered.index(candidate) for candidate in ranked])
    return lists


def fastest_first(timed: Sequence[Candidate]) -> list[list[int]]:
    """Return the places of each layout's available candidates, in the order of their times. The untimed come last."""
    return [sorted(places, key=lambda place: timed[place].time_us or math.inf) for places in preferences(timed, None)]
