"""Find the transposes and copies that an optimized model gained since a baseline, apart from those that timing moves.

A measured plan differs from run to run, and what it leaves differs with it. So a module is compared only where the two
plans treat it alike, or where the plan had no say in it.
"""

from __future__ import annotations

from collections import defaultdict

from autolayout.report import changes
from autolayout.report.schema import Record

_CHANNELS_LAST = "channels_last"


def gains(report: Record, baseline: Record, part: str) -> tuple[changes.Gains, changes.Gains]:
    """Return the modules whose count rose in the `after` profile, in two groups.

    Args:
        report, baseline: Completed records of `optimize`, both with a measured `after`.
        part: `"transposes"` or `"copies"`.

    Returns:
        The gains that the model's code causes, and those that a different choice of the plan explains.
    """
    gained = changes.gained_counts(report, baseline, part, "after")
    new, old = _layers_by_module(report), _layers_by_module(baseline)
    former = changes.former_names(report, baseline)
    changed = {name for name in new if _choices(new[name]) != _choices(old.get(former.get(name, name), []))}
    if report["plan"]["applied"] != baseline["plan"]["applied"]:
        changed = set(new)
    explained = {name for name in changed if _had_a_choice(new[name])}
    if part == "copies":
        # A conversion stands between two layers, so a choice for one module moves the copies of its neighbours.
        moved = report["after"]["copies"]["count"] <= baseline["after"]["copies"]["count"]
        timed = "measured" in (report["plan"]["strategy"], baseline["plan"]["strategy"])
        if moved or (explained and timed) or _gained_a_conversion(report, baseline):
            untraced = {entry["module"] for entry in (report["structure"] or {}).get("untraced", [])}
            explained |= new.keys() - untraced
        if not moved:
            # A new copy that the original makes as well is written in the model's code.
            explained -= _new_copies_of_the_original(report, baseline)
    return (
        {name: counts for name, counts in gained.items() if name not in explained},
        {name: counts for name, counts in gained.items() if name in explained},
    )


def _gained_a_conversion(report: Record, baseline: Record) -> bool:
    """Return whether there is a new conversion. It fails at the line that causes it, which is not where it runs."""
    new, old = report["structure"], baseline["structure"]
    return bool(new and old and changes.new_entries(new, old, "conversions", conversions_may_move=True))


def _new_copies_of_the_original(report: Record, baseline: Record) -> set[str]:
    if not (report["before"]["copies"] and baseline["before"]["copies"]):
        return set()
    return set(changes.gained_counts(report, baseline, "copies", "before"))


def _layers_by_module(report: Record) -> dict[str, list[Record]]:
    modules = defaultdict(list)
    for layer in report["plan"]["layers"]:
        if layer["mode"] == report["mode"]:
            modules[layer["module"]].append(layer)
    return dict(modules)


def _choices(layers: list[Record]) -> list[tuple[str, str, str]]:
    return [(layer["layout"], layer["implementation"], layer["tuning"]) for layer in layers]


def _had_a_choice(layers: list[Record]) -> bool:
    """Return whether channels_last was open to each of these layers that transposes in the original."""
    return all(_may_convert(layer) for layer in layers if layer["transposes"] and layer["transposes"]["count"])


def _may_convert(layer: Record) -> bool:
    if layer["layout"] == _CHANNELS_LAST:
        return True
    return any(each["layout"] == _CHANNELS_LAST and not each["unavailable"] for each in layer["candidates"])
