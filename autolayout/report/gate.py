"""The CI gate: a pure function from reports and limits to a list of failures."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from autolayout.errors import InputError
from autolayout.report import changes, remaining, summary, wording
from autolayout.report.schema import Record

_TIMING_CONDITIONS = ("device_name", "torch", "libraries", "threads", "dtype", "autocast", "cudnn")
_NOUNS = {"transposes": "transpose", "copies": "layout copy"}


@dataclass(frozen=True)
class Failure:
    """One reason why the check failed, with the layer and the source line where they are known."""

    message: str
    layer: str = ""
    source: Record | None = None
    suggestion: str = ""


@dataclass(frozen=True)
class GateResult:
    """What the gates found: failures, a sentence for each gate that passed, and notes that decide nothing."""

    failures: list[Failure] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        """The result in a few words."""
        if self.failures:
            return f"Check failed: {wording.plural(len(self.failures), 'failure')}"
        if self.passes:
            return "Check passed"
        return "Nothing was checked"

    def judge(self, passed: bool, message: str) -> None:
        """Add a sentence to the passes or to the failures."""
        if passed:
            self.passes.append(message)
        else:
            self.failures.append(Failure(message))


def check(
    report: Record,
    baseline: Record | None = None,
    *,
    max_transpose_share: float | None = None,
    min_share: float | None = None,
    min_speedup: float | None = None,
    max_slowdown: float | None = None,
    remaining_only: bool = False,
) -> GateResult:
    """Apply every gate that was asked for. A figure that was not measured fails its gate.

    Args:
        report: A completed record.
        baseline: A completed record that the report may not have more layout work than.
        max_transpose_share: The largest percentage of kernel time that transposes may take.
        min_share: The least percentage of a program's convolution calls that must run fast.
        min_speedup: The speed-up that the report's interval must reach.
        max_slowdown: The percentage by which the report may be slower than the baseline, beyond their intervals.
        remaining_only: Compare the optimized models' layout work, instead of the originals'.

    Returns:
        Every failure, pass and note.

    Raises:
        InputError: The baseline is of another kind of run, or `remaining_only` is set and a record has no plan.
    """
    result = GateResult()
    if baseline is not None and _run_kind(report) != _run_kind(baseline):
        raise InputError(
            f"the report is of {_run_kind(report)} and the baseline is of {_run_kind(baseline)}, so they cannot be "
            "compared; record the baseline with the same command"
        )
    if report["kind"] == "program":
        if remaining_only or (max_transpose_share, min_speedup, max_slowdown) != (None, None, None):
            raise InputError("the report is of a whole program, which only --min-share and --baseline can gate")
        _check_program(result, report, baseline, min_share)
        return result
    if min_share is not None:
        raise InputError(f"--min-share gates the report of `autolayout run`, but this one is of {_run_kind(report)}")
    if remaining_only:
        _require_plans(report, baseline)
    if max_transpose_share is not None:
        _check_share(result, report, max_transpose_share)
    if min_speedup is not None:
        _check_speedup(result, report, min_speedup)
    if baseline is not None:
        _check_baseline(result, report, baseline, remaining_only)
        if max_slowdown is not None:
            _check_times(result, report, baseline, max_slowdown)
    if not result.failures and not result.passes:
        result.notes.append("The report is valid. Give --baseline, --max-transpose-share or --min-speedup to gate it.")
    return result


def _check_program(result: GateResult, report: Record, baseline: Record | None, minimum: float | None) -> None:
    fast, total = (report["program"]["convolution_calls"][key] for key in ("optimized", "total"))
    found = f"{wording.fraction(fast, total)} of the convolution calls ran fast"
    if minimum is not None:
        result.judge(total > 0 and 100 * fast >= minimum * total, f"{found}; the minimum is {minimum:g}%.")
    if baseline is not None:
        old_fast, old_total = (baseline["program"]["convolution_calls"][key] for key in ("optimized", "total"))
        passed = total > 0 and old_total > 0 and fast / total >= old_fast / old_total - 0.05
        result.judge(passed, f"{found}, against {wording.fraction(old_fast, old_total)} in the baseline.")


def _check_share(result: GateResult, report: Record, limit: float) -> None:
    profile = report["after"] if report["kind"] == "optimize" else report["before"]
    share = summary.share(profile)
    if share is None:
        reason = wording.sentence(profile["reason"]) if profile else ""
        result.judge(False, f"The transpose share was not measured. {reason}".strip())
    else:
        result.judge(share <= limit, f"Transposes take {share:.3g}% of kernel time; the limit is {limit:g}%.")


def _delivered(report: Record) -> Record | None:
    """Return the speed-up of the model that the user got. If the plan lost its race, that is 1."""
    if not report["speedup"]:
        return None
    if report["plan"] and not report["plan"]["applied"]:
        return {"median": 1.0, "low": 1.0, "high": 1.0}
    return report["speedup"]["vs_original"]


def _ratio(ratio: Record) -> str:
    return f"{ratio['median']:.2f}x ({wording.interval(ratio)})"


def _check_speedup(result: GateResult, report: Record, minimum: float) -> None:
    ratio = _delivered(report)
    if ratio is None:
        result.judge(False, "The speed-up was not measured: no race was run for this report.")
    else:
        # Only an interval that lies wholly below the minimum fails; the median alone would flake.
        result.judge(ratio["high"] >= minimum, f"The speed-up is {_ratio(ratio)}; the minimum is {minimum:g}x.")


def _run_kind(report: Record) -> str:
    if report["kind"] == "program":
        return "a whole program"
    if report["kind"] == "trace":
        return "a recorded trace"
    kind = f"{report['mode']} on {report['environment']['device'].split(':')[0]}"
    if report["model"]["method"] != "forward":
        kind += f" through {report['model']['method']}"
    return kind


def _differences(report: Record, baseline: Record) -> str:
    """Return the names of the conditions in which two runs differ, and which can change their times."""
    names = [key for key in _TIMING_CONDITIONS if report["environment"][key] != baseline["environment"][key]]
    if report["model"]["inputs"] != baseline["model"]["inputs"]:
        names.append("inputs")
    return ", ".join(names)


def _require_plans(report: Record, baseline: Record | None) -> None:
    for name, record in (("report", report), ("baseline", baseline)):
        if record is not None and not record["plan"]:
            raise InputError(
                f"--remaining-only gates what is left after optimizing, but the {name} has no optimized model; "
                "make it with `autolayout profile MODEL`, or leave the flag out"
            )


def _check_baseline(result: GateResult, report: Record, baseline: Record, remaining_only: bool) -> None:
    if differences := _differences(report, baseline):
        result.notes.append(f"The baseline differs in {differences}, which can change the library's transposes.")
    earlier_failures = len(result.failures)
    result.failures.extend(_structure_failures(report, baseline, remaining_only))
    if remaining_only:
        _check_remaining(result, report, baseline)
        passed = "No more layout work is left after optimizing than in the baseline."
    else:
        for part in _comparable_parts(result, report, baseline, "before"):
            _check_original(result, report, baseline, part)
        passed = "No layer gained layout work over the baseline."
    if len(result.failures) == earlier_failures:
        result.passes.append(passed)


def _structure_failures(report: Record, baseline: Record, remaining_only: bool) -> Iterator[Failure]:
    """Yield a failure for each new barrier, untraced module and conversion."""
    if not baseline["structure"]:
        return
    if not report["structure"]:
        yield Failure("The report has no barriers, conversions or untraced modules to compare: they were not measured.")
        return
    for part, describe in (
        ("barriers", lambda entry: f"gained a barrier ({entry['op']})"),
        ("untraced", lambda entry: f"is not traced ({entry['type']})"),
        ("conversions", lambda entry: f"gained a conversion ({summary.describe_conversion(entry)})"),
    ):
        for entry in changes.new_entries(report, baseline, part, conversions_may_move=remaining_only):
            message = f"{describe(entry)}. {wording.sentence(entry['reason'])}".strip()
            suggestion = wording.sentence(entry["suggestion"])
            yield Failure(message, wording.module(entry["module"]), entry["source"], suggestion)


def _comparable_parts(result: GateResult, report: Record, baseline: Record, side: str) -> list[str]:
    """Return which of transposes and copies can be compared on one side. `result` is told about the others."""
    runs = {"report": report[side], "baseline": baseline[side]}
    unmeasured = [name for name, profile in runs.items() if not profile or not profile["measured"]]
    for name in unmeasured:
        result.judge(False, f"The {name}'s transposes were not measured, so they cannot be compared.")
    if unmeasured:
        return []
    parts = []
    # Hosted runners change processor from job to job. A trace has little else to compare.
    if report["kind"] != "trace" and report["environment"]["device_name"] != baseline["environment"]["device_name"]:
        result.notes.append("Transposes were not compared: the library picks other kernels on another processor.")
    else:
        parts.append("transposes")
    if not baseline[side]["copies"]:
        result.notes.append("Layout copies were not compared: the baseline has no figure for them.")
    elif not report[side]["copies"]:
        result.judge(False, "The report's layout copies were not measured, so they cannot be compared.")
    else:
        parts.append("copies")
    return parts


def _check_original(result: GateResult, report: Record, baseline: Record, part: str) -> None:
    gains = changes.gained_counts(report, baseline, part, "before")
    result.failures.extend(_gain_failures(report, gains, part))
    old, new = baseline["before"][part]["count"], report["before"][part]["count"]
    if new > old and not gains:
        result.judge(False, f"The original {_gained(part, old, new)}.")


def _check_remaining(result: GateResult, report: Record, baseline: Record) -> None:
    parts = _comparable_parts(result, report, baseline, "after")
    if baseline["plan"]["applied"] and not report["plan"]["applied"]:
        unused = "The plan is no longer used, so all of the original's layout work is left."
        message = f"{unused} {wording.sentence(report['plan']['reason'])}"
        if not _race_was_undecided(report):
            result.judge(False, message)
            return
        result.notes.append(message)
    for part in parts:
        caused, explained = remaining.gains(report, baseline, part)
        result.failures.extend(_gain_failures(report, caused, part, " after optimizing"))
        old, new = baseline["after"][part]["count"], report["after"][part]["count"]
        if new > old and explained:
            names = wording.some([wording.module(name) for name in explained])
            result.notes.append(f"Not counted: more {part} in {names}, where the two plans choose differently.")
        elif new > old and not caused:
            result.judge(False, f"The optimized model {_gained(part, old, new)}.")


def _race_was_undecided(report: Record) -> bool:
    """Return whether noise alone may have kept a plan from winning its race."""
    if not report["speedup"]:
        return False
    ratio = report["speedup"]["vs_original"]
    return ratio["low"] <= 1 <= ratio["high"]


def _gained(part: str, old: int, new: int, when: str = "") -> str:
    return f"gained {wording.plural(new - old, _NOUNS[part])}{when} ({old} to {new})"


def _gain_failures(report: Record, gains: changes.Gains, part: str, when: str = "") -> Iterator[Failure]:
    # A container's first line is not where its copy is made; only a leaf has one certain line.
    leaves = {step["name"] for step in report["steps"]}
    layers = report["plan"]["layers"] if report["plan"] else []
    sources = {layer["module"]: layer["source"] for layer in reversed(layers) if layer["module"] in leaves}
    for name, (old, new) in gains.items():
        yield Failure(f"{_gained(part, old, new, when)}.", wording.module(name), sources.get(name))


def _check_times(result: GateResult, report: Record, baseline: Record, percent: float) -> None:
    new, old = _delivered(report), _delivered(baseline)
    if new is None or old is None:
        lacking = "report" if new is None else "baseline"
        result.judge(False, f"The {lacking}'s speed was not measured: no race was run.")
        return
    if differences := _differences(report, baseline):
        result.notes.append(f"Times were not compared: the baseline differs in {differences}.")
        return
    slack, allowed = 1 + percent / 100, f"{percent:g}% is allowed beyond the intervals"
    result.judge(new["high"] * slack >= old["low"], f"The speed-up is {_ratio(new)} and was {_ratio(old)}; {allowed}.")
    new_us, old_us = (run["speedup"]["times_us"]["original"] for run in (report, baseline))
    if not (new_us and old_us and new["median"] and old["median"]):
        result.judge(False, "The time of a step was not measured.")
        return
    # A step's interval is the original's time over the speed-up's: new_us / high against old_us / low.
    times = wording.duration(new_us / new["median"]), wording.duration(old_us / old["median"])
    result.judge(
        new_us * old["low"] <= old_us * new["high"] * slack, f"A step takes {times[0]} and took {times[1]}; {allowed}."
    )
