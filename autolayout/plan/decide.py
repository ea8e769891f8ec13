"""From candidates and their costs to one decision per layer, each with its reason."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from autolayout.plan.records import (
    AS_WRITTEN,
    CHANNELS_LAST,
    LAYOUTS,
    ORIGINAL,
    TORCH,
    Candidate,
    Candidates,
    Choice,
    Choices,
    Decision,
    Decisions,
    Value,
)
from autolayout.plan.solver import Costs, solve

_FORCED_US = 1e9
_TIE = 0.03  # of a layer's time: smaller differences do not repeat


def _is_tie(first: Candidate, second: Candidate) -> bool:
    a, b = first.time_us or 0.0, second.time_us or 0.0
    return abs(a - b) <= max(_TIE * min(a, b), (first.noise_us + second.noise_us) / 2)


def by_preference(candidates: Sequence[Candidate], layout: str) -> list[Candidate]:
    """Return a layout's available candidates as they rank without times: the defaults, then torch, then the rest."""
    usable = [c for c in candidates if c.choice.layout == layout and c.unavailable is None]
    return sorted(usable, key=lambda c: (not c.default, c.choice.implementation != TORCH))


def _best(layer: Candidates, layout: str) -> Candidate | None:
    """Return the fastest available candidate in a layout, or the preferred one where times do not tell them apart."""
    usable = by_preference(layer.candidates, layout)
    if not usable:
        return None
    preferred, timed = usable[0], [c for c in usable if c.time_us is not None]
    if not timed:
        return preferred
    fastest = min(timed, key=lambda c: c.time_us or 0.0)
    if preferred.time_us is not None and _is_tie(preferred, fastest):
        return preferred
    return fastest


def _costs(layer: Candidates, original: Candidate | None, converted: Candidate | None, force: bool) -> Costs:
    """Return what a layer costs in each layout, given its best candidate in each. Only the difference matters."""
    if converted is None:
        return 0.0, None
    if original is None:  # the user's pin; finite, because a neighbour may still forbid it
        return _FORCED_US * 1000, 0.0
    if original.time_us is not None and converted.time_us is not None:
        if force and layer.anchor:
            return _FORCED_US, 0.0
        if _is_tie(original, converted):
            return 0.0, 0.0
        return original.time_us, converted.time_us
    reconvert_us = layer.output_cost_us if converted.choice.reconvert else 0.0
    if force and (layer.anchor or (converted.default and not original.default)):
        return _FORCED_US, reconvert_us
    return layer.expected_gain_us, reconvert_us


def _reason(layer: Candidates, original: Candidate | None, converted: Candidate | None, in_region: bool) -> str:
    """Return the report's sentence on why a layer has its layout."""
    if converted is None:
        refusals = [c.unavailable for c in layer.candidates if c.choice.layout == CHANNELS_LAST and c.unavailable]
        return f"Keeps its layout: {refusals[0] if refusals else layer.note}."
    if original is None:
        return f"Converted: {layer.note}." if in_region else "Keeps its layout: a neighbour needs the original one."
    if original.time_us is None or converted.time_us is None:
        return f"{'Joins the region' if in_region else 'Keeps its layout'}; not timed: {layer.note}."
    times = f"{converted.time_us:,.0f} µs in channels_last against {original.time_us:,.0f} µs"
    if _is_tie(original, converted):
        return f"A tie within noise ({times}), so it follows its neighbours."
    if in_region == (converted.time_us < original.time_us):
        return f"{times}."
    if in_region:
        return f"{times}, but leaving the region would cost more."
    return f"{times}, but the conversions would cost more."


def decide(layers: Mapping[str, Candidates], values: Sequence[Value], force: bool = False) -> Decisions:
    """Return the cheapest plan for one graph.

    Args:
        layers: Each layer's candidates, by its name.
        values: The tensors between them.
        force: Convert every convolution that may be converted, whatever the conversions cost.
    """
    best = {name: (_best(layer, ORIGINAL), _best(layer, CHANNELS_LAST)) for name, layer in layers.items()}
    in_regions = solve({name: _costs(layers[name], *pair, force) for name, pair in best.items()}, values)
    decisions = {}
    for name, (original, converted) in best.items():
        picked = converted if name in in_regions else original
        decisions[name] = Decision(
            picked.choice if picked else AS_WRITTEN,
            original.time_us if original else None,
            converted.time_us if converted else None,
            _reason(layers[name], original, converted, name in in_regions),
        )
    return decisions


def time_of(layer: Candidates, choice: Choice) -> float | None:
    """Return the measured time of one of a layer's choices, or None if it was not timed."""
    return next((candidate.time_us for candidate in layer.candidates if candidate.choice == choice), None)


def with_times(decisions: Decisions, layers: Mapping[str, Candidates]) -> Decisions:
    """Add the measured times, and reasons that quote them, to a plan that was made without looking at them."""
    explained = {}
    for name, decision in decisions.items():
        layer, in_region = layers[name], decision.choice.layout == CHANNELS_LAST
        best = {layout: _best(layer, layout) for layout in LAYOUTS}
        best[decision.choice.layout] = Candidate(decision.choice, time_of(layer, decision.choice))
        original, converted = best[ORIGINAL], best[CHANNELS_LAST]
        original_us, converted_us = (found.time_us if found else None for found in (original, converted))
        if original_us is not None and converted_us is not None:
            times = f"{converted_us:,.0f} µs in channels_last against {original_us:,.0f} µs"
            reason = f"{times} when timed alone. No plan was clearly faster than every layer's default."
        else:
            reason = _reason(layer, original, converted, in_region)
        explained[name] = Decision(decision.choice, original_us, converted_us, reason)
    return explained


def conversion_costs(converted: Collection[str], values: Sequence[Value]) -> list[float | None]:
    """Return the cost of each conversion that these layers need to run in channels_last. None forbids it."""
    costs = []
    for value in values:
        is_converted = value.producer in converted
        if any((name in converted) != is_converted for name in value.consumers):
            costs.append(value.leave_us if is_converted else value.enter_us)
    return costs


def legalize(wanted: Choices, values: Sequence[Value]) -> Choices:
    """Return as much of a plan as the graph allows: a layer is dropped where it needs a forbidden conversion."""
    costs = {name: (_FORCED_US, 0.0) for name, choice in wanted.items() if choice.layout == CHANNELS_LAST}
    chosen = solve(costs, values) if None in conversion_costs(costs, values) else costs
    return {name: choice for name, choice in wanted.items() if choice.layout == ORIGINAL or name in chosen}


def connected(members: Sequence[str], values: Sequence[Value]) -> list[list[str]]:
    """Return the members grouped by the values that join them, in their own order."""
    import networkx as nx  # which is slow, and a program that is never planned does not need

    sets, inside = nx.utils.UnionFind(members), set(members)
    for value in values:
        sets.union(*[name for name in (value.producer, *value.consumers) if name in inside])
    groups: dict[str, list[str]] = {}
    for name in members:
        groups.setdefault(sets[name], []).append(name)
    return list(groups.values())


def restricted(layer: Candidates, implementation: str | None, layout: str | None, reason: str) -> Candidates:
    """Rule out all but one implementation and one layout, where None allows any.

    If that would leave no available candidate, ``layer`` itself is returned.
    """

    def fits(choice: Choice) -> bool:
        return implementation in (None, choice.implementation) and layout in (None, choice.layout)

    if not any(c.unavailable is None and fits(c.choice) for c in layer.candidates):
        return layer
    return dataclasses.replace(rule_out(layer, lambda choice: not fits(choice), reason), note=reason)


def rule_out(layer: Candidates, which: Callable[[Choice], bool], reason: str) -> Candidates:
    """Return a layer's candidates, with those that ``which`` picks made unavailable.

    One that is already unavailable keeps its first reason.
    """
    found = []
    for candidate in layer.candidates:
        if candidate.unavailable is None and which(candidate.choice):
            candidate = dataclasses.replace(candidate, unavailable=reason)
        found.append(candidate)
    return dataclasses.replace(layer, candidates=tuple(found))
