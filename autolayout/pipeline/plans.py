"""The plans that compete for one call, and which of them are worth verifying and racing.

Layers timed alone can mislead, above all those that are later joined into one call. So the measured plan has two
rivals: one that converts every convolution, and one that also takes every default implementation.
"""

from __future__ import annotations

from autolayout.pipeline.constraints import narrowed
from autolayout.pipeline.records import Plan, Tunings, changes_of
from autolayout.plan.decide import decide, time_of, with_times

MEASURED, EVERYWHERE, DEFAULTS = "measured", "all-converted", "all-defaults"
DEFAULTS_EDGE = 1.02  # another plan must be this much faster to displace the defaults, which suit every size


def make_plan(name: str, replayed: bool, tunings: Tunings) -> Plan:
    """Return the ``MEASURED``, ``EVERYWHERE`` or ``DEFAULTS`` plan, within the choices that are already made."""
    plan = {}
    for planned, found in tunings.items():
        layers, values = found.options, found.values
        if name == DEFAULTS:
            layers, values = found.untimed_options, found.untimed_values
        fixed = {layer: narrowed(layers[layer], choice, replayed) for layer, choice in planned.wanted.items()}
        plan[planned] = decide({**layers, **fixed}, values, force=name != MEASURED)
        if name == DEFAULTS and found.timed:
            plan[planned] = with_times(plan[planned], found.options)
    return plan


def is_worth_racing(defaults: Plan, other: Plan, tunings: Tunings) -> bool:
    """Return whether another plan is the same as the defaults, or might beat them by ``DEFAULTS_EDGE``.

    It cannot if it has the same layouts, and the layers that it computes differently save too little when timed alone.
    Leaving it out then saves its verification and its heats, which for a large model take many seconds.
    """
    if changes_of(other) == changes_of(defaults):  # it then stands in for them, with reasons that follow from the times
        return True
    total_us = saved_us = 0.0
    for planned, decisions in defaults.items():
        for name, decision in decisions.items():
            layer, choice = tunings[planned].options[name], other[planned][name].choice
            default_us, other_us = time_of(layer, decision.choice), time_of(layer, choice)
            total_us += default_us or 0.0
            if choice == decision.choice:
                continue
            if choice.layout != decision.choice.layout or default_us is None or other_us is None:
                return True
            saved_us += default_us - other_us
    return total_us > DEFAULTS_EDGE * (total_us - saved_us)
