"""The plans that compete for one call, and which of them are worth verifying and racing.

Layers timed alone can mislead, above all those that are later joined into one call. So the measured plan has two
rivals: one that converts every convolution, and one that also takes every default implementation. A fourth keeps
torch's own operators and only changes layouts, as the one-liner does. It is the fallback where the others lose to that.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from autolayout import devices
from autolayout.pipeline.constraints import narrowed
from autolayout.pipeline.records import Plan, SearchSpaces, changes_of
from autolayout.plan.decide import conversion_costs, decide, rule_out, time_of, with_times
from autolayout.plan.records import CHANNELS_LAST, TORCH, Candidates, Decisions, Value

MEASURED, EVERYWHERE, DEFAULTS, LAYOUTS_ONLY = "measured", "all-converted", "all-defaults", "layouts-only"
DEFAULTS_EDGE = 1.02  # another plan must be this much faster to displace the defaults, which suit every size
_TORCHS_OPERATORS = (TORCH, "folded_conv", "relaid_conv")  # the last two give torch's convolution a converted weight


def plans_to_race(device: torch.device) -> tuple[str, ...]:
    """Return the names of the plans that compete from the start, where anything is timed.

    On a GPU that includes ``LAYOUTS_ONLY``. Triton's kernels, above all the norms, take longer to launch than torch's,
    and only the whole model shows whether the GPU waits for that.
    """
    if devices.of(device).launches_kernels:
        return MEASURED, EVERYWHERE, DEFAULTS, LAYOUTS_ONLY
    return MEASURED, EVERYWHERE, DEFAULTS


def _torchs_operators(layer: Candidates) -> Candidates:
    reason = "this plan keeps torch's own operators"
    return rule_out(layer, lambda choice: choice.implementation not in _TORCHS_OPERATORS, reason)


def make_plan(name: str, replayed: bool, spaces: SearchSpaces) -> Plan:
    """Return the plan of this name, within the choices that are already made."""
    plan = {}
    for planned, found in spaces.items():
        layers, values = found.options, found.values
        if name == DEFAULTS:
            layers, values = found.untimed_options, found.untimed_values
        fixed = {layer: narrowed(layers[layer], choice, replayed) for layer, choice in planned.wanted.items()}
        if name == LAYOUTS_ONLY:
            layers = {layer: _torchs_operators(candidates) for layer, candidates in layers.items()}
        plan[planned] = decide({**layers, **fixed}, values, force=name != MEASURED)
        if name == DEFAULTS and found.timed:
            plan[planned] = with_times(plan[planned], found.options)
    return plan


def _conversions_us(decisions: Decisions, values: Sequence[Value]) -> float:
    converted = {name for name, found in decisions.items() if found.choice.layout == CHANNELS_LAST}
    return sum(cost_us or 0.0 for cost_us in conversion_costs(converted, values))


def is_worth_racing(defaults: Plan, other: Plan, spaces: SearchSpaces) -> bool:
    """Return whether another plan is the same as the defaults, or might beat them by ``DEFAULTS_EDGE``.

    It cannot if the layers and conversions in which it differs save too little when timed alone. Leaving it out then
    saves its verification and its ranking, which for a large model take many seconds.
    """
    if changes_of(other) == changes_of(defaults):  # it then stands in for them, with reasons that follow from the times
        return True
    total_us = saved_us = 0.0
    for planned, decisions in defaults.items():
        space = spaces[planned]
        for name, decision in decisions.items():
            layer, choice = space.options[name], other[planned][name].choice
            default_us, other_us = time_of(layer, decision.choice), time_of(layer, choice)
            total_us += default_us or 0.0
            if choice == decision.choice:
                continue
            if default_us is None or other_us is None:
                return True
            saved_us += default_us - other_us
        conversions_us = _conversions_us(decisions, space.values)
        total_us += conversions_us
        saved_us += conversions_us - _conversions_us(other[planned], space.values)
    return total_us > DEFAULTS_EDGE * (total_us - saved_us)
