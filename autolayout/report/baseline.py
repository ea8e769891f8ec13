"""Compare a model's report with a baseline, in all that timing noise cannot change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from autolayout.errors import InputError
from autolayout.report import calls, changes, remaining, summary, wording
from autolayout.report.calls import PlannedCall
from autolayout.report.gate_result import Failure, GateResult
from autolayout.report.schema import Record

_TIMING_CONDITIONS = ("device_name", "torch", "libraries", "threads", "dtype", "autocast", "cudnn")
_NOUNS = {"transposes": "transpose", "copies": "layout copy"}
NOISE = 1.15  # how far a speed-up moves between runs, beyond the interval of either
_Gain = tuple[str, Record]  # what was gained, and the module, source, reason and suggestion


def run_kind(report: Record) -> str:
    """Return what a report is of, as in `training on cpu`."""
    if report["kind"] == "program":
        return "a whole program"
    if report["kind"] == "trace":
        return "a recorded trace"
    kind = f"{report['mode']} on {report['environment']['device'].split(':')[0]}"
    if report["model"]["method"] != "forward":
        kind += f" through {report['model']['method']}"
    return kind


def require_comparable(report: Record, baseline: Record) -> None:
    """Raise InputError if the baseline is of another kind of run, another model or another program."""
    if run_kind(report) != run_kind(baseline):
        raise InputError(
            f"the report is of {run_kind(report)} and the baseline is of {run_kind(baseline)}, so they cannot be "
            "compared; record the baseline with the same command"
        )
    if report["kind"] == "program":
        new, old = ({model["name"] for model in run["program"]["models"]} for run in (report, baseline))
        differs = summary.name(report) != summary.name(baseline) or bool(new and old and new.isdisjoint(old))
    else:
        differs = _is_another_model(report, baseline)
    if differs:
        raise InputError(
            f"the report is of {_described(report)} and the baseline is of {_described(baseline)}, so they cannot be "
            "compared; check the baseline's path, or record it again"
        )


def _is_another_model(report: Record, baseline: Record) -> bool:
    """Return whether two models share next to no layers. A renamed model must share most of them."""
    new, old = ([step for step in run["steps"] if step["parameters"]] for run in (report, baseline))
    if not new or not old:
        return False

    def shared(*keys: str) -> float:
        ours, theirs = (Counter(tuple(step[key] for key in keys) for step in steps) for steps in (new, old))
        return (ours & theirs).total() / max(len(new), len(old))

    if summary.name(report) != summary.name(baseline):
        return shared("type", "parameters") < 0.75
    return not shared("type", "parameters") and not shared("type", "name")


def _described(report: Record) -> str:
    if report["kind"] == "program":
        names = sorted({model["name"] for model in report["program"]["models"]})
        return f"{summary.name(report)} (running {wording.some(names) or 'no model'})"
    if report["model"]["parameters"] is None:
        return summary.name(report)
    return f"{summary.name(report)} ({wording.plural(report['model']['parameters'], 'parameter')})"


def differences(report: Record, baseline: Record) -> str:
    """Return the names of the conditions in which two runs differ, and which can change their times."""
    names = [key for key in _TIMING_CONDITIONS if report["environment"][key] != baseline["environment"][key]]
    if report["kind"] != "program" and report["model"]["inputs"] != baseline["model"]["inputs"]:
        names.append("inputs")
    return ", ".join(names)


def compare(result: GateResult, report: Record, baseline: Record, remaining_only: bool) -> None:
    """Add to `result` all that a model gained or lost since its baseline.

    Args:
        result: Takes the findings.
        report, baseline: Completed records that `require_comparable` accepts.
        remaining_only: Compare the optimized models' layout work, instead of the originals'.
    """
    if conditions := differences(report, baseline):
        result.notes.append(f"The baseline differs in {conditions}, which can change the library's transposes.")
    if report["kind"] != "trace" and _described(report) != _described(baseline):
        result.notes.append(f"The model is {_described(report)} and was {_described(baseline)}.")
    earlier_failures, earlier_skips = len(result.failures), len(result.skipped)
    if report["plan"] and baseline["plan"]:
        _check_implementations(result, report, baseline)
    _check_structures(result, report, baseline, remaining_only)
    if remaining_only:
        _check_remaining(result, report, baseline)
        passed = "No more layout work is left after optimizing than in the baseline"
    else:
        for part in _comparable_parts(result, report, baseline, "before"):
            _check_original(result, report, baseline, part)
        passed = "No layer gained layout work over the baseline"
    if len(result.failures) == earlier_failures:
        result.passes.append(passed + (", in what was compared." if len(result.skipped) > earlier_skips else "."))
    elif any(failure.layer for failure in result.failures):
        result.notes.append("If these changes are meant, record the baseline again.")


def _check_implementations(result: GateResult, report: Record, baseline: Record) -> None:
    """Fail if implementations that the baseline used cannot run here, as in a build without the native kernels."""
    used = calls.implementation_counts(baseline)
    lost: dict[str, list[str]] = {}
    for entry in report["plan"]["unavailable"]:
        if entry["name"] in used:
            lost.setdefault(entry["reason"], []).append(f"`{entry['name']}`")
    for reason, names in lost.items():
        message = f"The baseline used {wording.some(names)}, which cannot run here. {wording.sentence(reason)}"
        result.fail(Failure(message.strip()))
    unused = sorted(used.keys() - calls.implementation_counts(report).keys())
    if unused and not lost and report["plan"]["applied"]:
        result.notes.append(f"No longer used: {wording.some([f'`{name}`' for name in unused])}.")


def _check_structures(result: GateResult, report: Record, baseline: Record, remaining_only: bool) -> None:
    """Compare the barriers, conversions and untraced modules of every call. What several gained is listed once."""
    pairs = [("", report["structure"], baseline["structure"])]
    for new, old in calls.paired(report, baseline)[1:]:
        if new is None:
            result.skip(f"The baseline's call in {old.name} was not compared: the report has no such call.")
        else:
            pairs.append((f" in {new.name}", new.structure, old.structure))
    listed: list[_Gain] = []
    for where, now, before in pairs:
        if bool(now) != bool(before):
            lacking = "baseline" if now else "report"
            result.skip(f"Barriers and untraced modules{where} were not compared: the {lacking} does not list them.")
        elif now:
            gains = [gain for gain in _structure_gains(now, before, remaining_only) if gain not in listed]
            listed += gains
            for what, entry in gains:
                message = f"{what}{where}. {wording.sentence(entry['reason'])}".strip()
                suggestion = wording.sentence(entry["suggestion"])
                result.fail(Failure(message, wording.module(entry["module"]), entry["source"], suggestion))
        elif where:
            result.notes.append(f"Neither report lists the barriers and untraced modules{where}.")


def _structure_gains(new: Record, old: Record, remaining_only: bool) -> Iterator[_Gain]:
    """Yield each newly untraced module, and each line with new barriers or conversions."""

    def blame(entry: Record) -> Record:
        return {key: entry[key] for key in ("module", "source", "reason", "suggestion")}

    # One line that cannot be traced also costs the modules that call it, and conversions around each of their layers.
    untraced = changes.new_entries(new, old, "untraced")
    for entry in untraced:
        if not any(_is_inside(other, entry) and other["source"] == entry["source"] for other in untraced):
            yield f"is not traced ({entry['type']})", blame(entry)
    # A barrier and the conversions that it forces have one cause and one cure.
    sites: dict[tuple[str, str, str], list[tuple[str, Record]]] = {}
    for part, noun in (("barriers", "barrier"), ("conversions", "conversion")):
        for entry in changes.new_entries(new, old, part, conversions_may_move=remaining_only):
            site = entry["module"], entry["op"], wording.location(entry["source"])
            if part == "barriers" or site in sites or not any(_is_inside(entry, other) for other in untraced):
                sites.setdefault(site, []).append((noun, entry))
    for (_, op, _), entries in sites.items():
        counts = Counter(noun for noun, _ in entries)
        what = " and ".join(wording.plural(count, noun) for noun, count in counts.items())
        yield f"gained {what} ({op})", blame(entries[0][1])


def _is_inside(entry: Record, parent: Record) -> bool:
    if not parent["module"]:
        return bool(entry["module"])
    return entry["module"].startswith(parent["module"] + ".")


def _comparable_parts(result: GateResult, report: Record, baseline: Record, side: str) -> list[str]:
    """Return which of transposes and copies can be compared on one side. `result` is told about the others."""
    runs = {"report": report[side], "baseline": baseline[side]}
    unmeasured = [name for name, profile in runs.items() if not profile or not profile["measured"]]
    for name in unmeasured:
        result.judge(False, f"The {name}'s transposes were not measured, so they cannot be compared.")
    if unmeasured:
        return []
    parts = []
    # A trace has little else to compare.
    if report["kind"] != "trace" and report["environment"]["device_name"] != baseline["environment"]["device_name"]:
        result.skip("Transposes were not compared: the library picks other kernels on another processor.")
    else:
        parts.append("transposes")
    if not baseline[side]["copies"] and not report[side]["copies"]:
        result.notes.append("Neither report has a figure for layout copies.")
    elif not baseline[side]["copies"]:
        result.skip("Layout copies were not compared: the baseline has no figure for them.")
    elif not report[side]["copies"]:
        result.judge(False, "The report's layout copies were not measured, so they cannot be compared.")
    else:
        parts.append("copies")
    return parts


def _check_original(result: GateResult, report: Record, baseline: Record, part: str) -> None:
    gains = changes.gained_counts(report, baseline, part, "before")
    result.fail(*_gain_failures(report, gains, part))
    old, new = baseline["before"][part]["count"], report["before"][part]["count"]
    if new > old and not gains:
        result.judge(False, f"The original {_gained(part, old, new)}.")


def _check_remaining(result: GateResult, report: Record, baseline: Record) -> None:
    parts = _comparable_parts(result, report, baseline, "after")
    for index, (new_call, old_call) in enumerate(calls.paired(report, baseline)):
        if new_call is None or new_call.verdict["applied"] or not old_call.verdict["applied"]:
            continue
        where = f" in {new_call.name}" if index else ""
        unused = f"The plan{where} is no longer used, so all of the original's layout work is left."
        message = f"{unused} {wording.sentence(new_call.verdict['reason'])}".strip()
        if _noise_may_explain(new_call, old_call):
            result.notes.append(message)
            continue
        result.fail(Failure(message))
        if not index:
            parts = []  # each layer would fail for this one cause
    for part in parts:
        caused, explained = remaining.gains(report, baseline, part)
        result.fail(*_gain_failures(report, caused, part, " after optimizing"))
        old, new = baseline["after"][part]["count"], report["after"][part]["count"]
        if new > old and explained:
            names = wording.some([wording.module(name) for name in explained])
            result.notes.append(
                f"Not counted: more {part} in {names}, which follow from other layouts or conversions in the plan."
            )
        elif new > old and not caused:
            result.judge(False, f"The optimized model {_gained(part, old, new)}.")


def _noise_may_explain(new: PlannedCall, old: PlannedCall) -> bool:
    """Return whether a plan lost a race that was too noisy to tell it from the original, or from the baseline's."""
    if not new.verdict["speedup"] or not old.verdict["speedup"]:
        return False
    now, before = new.verdict["speedup"]["vs_original"], old.verdict["speedup"]["vs_original"]
    return now["low"] <= 1 <= now["high"] and now["high"] * NOISE >= before["low"]


def _gained(part: str, old: int, new: int, when: str = "") -> str:
    return f"gained {wording.plural(new - old, _NOUNS[part])}{when} ({old} to {new})"


def _gain_failures(report: Record, gains: changes.Gains, part: str, when: str = "") -> Iterator[Failure]:
    # A container's first line is not where its copy is made; only a leaf has one certain line.
    leaves = {step["name"] for step in report["steps"]}
    layers = report["plan"]["layers"] if report["plan"] else []
    sources = {layer["module"]: layer["source"] for layer in reversed(layers) if layer["module"] in leaves}
    for name, (old, new) in gains.items():
        yield Failure(f"{_gained(part, old, new, when)}.", wording.module(name), sources.get(name))
