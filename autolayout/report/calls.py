"""Split a plan into its calls, so that the renderings treat the main call and the others alike.

A report keeps the main call's verdict at its top, the first call of each mode in the plan's own lists, and any further
calls in `plan.calls`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from autolayout.report import wording
from autolayout.report.schema import SECTIONS, Record

_NOTHING_MORE: Record = {"second_size": None, "sample_size_only": False, "unchecked": []}


@dataclass(frozen=True)
class PlannedCall:
    """One kind of call that was planned.

    Attributes:
        name: What tells it from the others, to follow the word "in": `"training"`, `"decode(float32[1,4,8,8])"`.
        verdict: Its `applied`, `reason`, `speedup`, `second_size`, `sample_size_only` and `unchecked`.
        sections: Its `layers`, `regions`, `conversions`, `implementations` and `code`.
        structure: Its barriers, conversions and untraced modules, or None if the report does not list them.
        key: Its mode, method, autocast and inputs.
    """

    name: str
    verdict: Record
    sections: dict[str, list[Record]]
    structure: Record | None
    key: tuple[str, ...]


def planned_calls(report: Record) -> list[PlannedCall]:
    """Return the calls of a completed record, the main one first. A report without a plan has none."""
    plan = report["plan"]
    if not plan:
        return []
    main = report["mode"] or "inference"
    top = {"applied": plan["applied"], "reason": plan["reason"], "speedup": report["speedup"]}
    verdicts = {main: {**plan["modes"].get(main, _NOTHING_MORE), **top}}
    verdicts.update({mode: verdict for mode, verdict in plan["modes"].items() if mode != main})
    names = {call["mode"]: signature(call) for call in listed_calls(report) if call["details"] is None}
    leaders = {call["mode"]: call for call in plan["calls"] if call["details"] is None}
    found = []
    for mode, verdict in verdicts.items():
        sections = {part: [entry for entry in plan[part] if entry["mode"] == mode] for part in SECTIONS}
        call = leaders.get(mode) or {**report["model"], "autocast": report["environment"]["autocast"], "mode": mode}
        structure = report["structure"] if mode == main else call.get("structure")
        found.append(PlannedCall(names.get(mode, mode), verdict, sections, structure, _key(call)))
    for call in plan["calls"]:
        if call["details"] is not None:
            found.append(PlannedCall(signature(call), call, call["details"], call["structure"], _key(call)))
    return found


def _key(call: Record) -> tuple[str, ...]:
    return call["mode"], call["method"], call["autocast"], ", ".join(call["inputs"])


def paired(report: Record, baseline: Record) -> list[tuple[PlannedCall | None, PlannedCall]]:
    """Return pairs of the report's nearest call, or None, and each call of the baseline. The main pair is first."""
    new, old = planned_calls(report), planned_calls(baseline)
    if not new or not old:
        return []
    partners = {0: new.pop(0)}
    for length in (4, 3, 2):  # the same inputs and autocast if possible, and at least the same mode and method
        for index, call in enumerate(old):
            alike = [at for at, other in enumerate(new) if other.key[:length] == call.key[:length]]
            if alike and index not in partners:
                partners[index] = new.pop(alike[0])
    return [(partners.get(index), call) for index, call in enumerate(old)]


def implementation_counts(report: Record) -> Counter[str]:
    """Return how many layers each implementation computes, in the plans that are used."""
    counts: Counter[str] = Counter()
    for call in planned_calls(report):
        if call.verdict["applied"]:
            for entry in call.sections["implementations"]:
                counts[entry["name"]] += entry["layers"]
    return counts


def delivered(verdict: Record) -> Record | None:
    """Return the speed-up of the model that the user got, or None without a race. If the plan lost, it is 1."""
    if not verdict["speedup"]:
        return None
    if not verdict["applied"]:
        return {"median": 1.0, "low": 1.0, "high": 1.0}
    return verdict["speedup"]["vs_original"]


def listed_calls(report: Record) -> list[Record]:
    """Return `plan.calls`, or nothing if they are just one call of `forward` for each mode."""
    calls = report["plan"]["calls"] if report["plan"] else []
    if any(call["details"] is not None or call["method"] != "forward" or call["count"] > 1 for call in calls):
        return calls
    return []


def signature(call: Record) -> str:
    """Return an entry of `plan.calls` as text, as in `decode(float32[1,4,8,8]), training`."""
    parts = [f"{call['method']}({wording.shorten(', '.join(call['inputs']), 80)})"]
    if call["mode"] != "inference":
        parts.append(call["mode"])
    if call["autocast"]:
        parts.append(f"autocast {call['autocast']}")
    return ", ".join(parts)
