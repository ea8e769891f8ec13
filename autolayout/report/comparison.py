"""What changed since a baseline, as the `changes` of a record. The renderings lead with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from autolayout.errors import InputError
from autolayout.report import baseline as baselines
from autolayout.report import calls, gate, summary, wording
from autolayout.report.schema import Record

_COUNTED = {"barriers": "Barriers", "conversions": "Conversions", "untraced": "Untraced modules"}


def changes_since(report: Record, baseline: Record) -> Record:
    """Return the `changes` of one completed record since another.

    Its regressions are the failures of `check --baseline`, with `--remaining-only` where both records have a plan.
    """
    optimized = bool(report.get("plan") and baseline.get("plan"))
    try:
        result = gate.check(report, baseline, remaining_only=optimized, allow_skipped=True)
    except InputError as error:
        return {
            "headline": "Not compared with the baseline",
            "tone": "warning",
            "notes": [wording.sentence(str(error))],
        }
    figures = changed_figures(report, baseline)
    worse = [figure["label"] for figure in figures if figure["tone"] == "warning"]
    if result.failures:
        headline, tone = f"{wording.plural(len(result.failures), 'regression')} since the baseline", "warning"
    elif worse:
        headline, tone = f"Worse than the baseline: {wording.some(worse, 3).lower()}", "warning"
    elif result.skipped:
        headline, tone = "No regression in what could be compared with the baseline", "plain"
    else:
        headline, tone = "No regression since the baseline", "good"
    regressions = [dataclasses.asdict(failure) for failure in result.failures]
    return {"headline": headline, "tone": tone, "figures": figures, "regressions": regressions, "notes": result.notes}


def changed_figures(report: Record, baseline: Record) -> list[Record]:
    """Return the main figures that differ between two comparable records, as `{label, old, new, tone}`."""
    if report["kind"] == "program":
        rows = list(_program_rows(report, baseline))
    else:
        rows = [*_speed_rows(report, baseline), *_layout_rows(report, baseline)]
    return [row for row in rows if row["old"] != row["new"]]


def _row(label: str, old: str, new: str, better: bool = False, worse: bool = False) -> Record:
    tone = "good" if better else "plain"
    return {"label": label, "old": old, "new": new, "tone": "warning" if worse else tone}


def _count_row(label: str, old: int, new: int, judged: bool = True) -> Record:
    return _row(label, f"{old:,}", f"{new:,}", better=judged and new < old, worse=judged and new > old)


def _program_rows(report: Record, baseline: Record) -> Iterator[Record]:
    rise = (summary.fast_share(report) or 0) - (summary.fast_share(baseline) or 0)
    shares = summary.fast_share_text(baseline), summary.fast_share_text(report)
    yield _row("Ran fast", *shares, better=rise > gate.SHARE_DROP, worse=rise < -gate.SHARE_DROP)
    for label, key in (("Whole run", "seconds"), ("Planning", "planning_seconds")):
        yield _row(label, wording.seconds(baseline["program"][key]), wording.seconds(report["program"][key]))


def _speed_rows(report: Record, baseline: Record) -> Iterator[Record]:
    """Yield each call's speed-up and time. Only a change beyond the noise is better or worse."""
    same_conditions = not baselines.differences(report, baseline)
    for index, (new_call, old_call) in enumerate(calls.paired(report, baseline)):
        if new_call is None:
            continue
        new, old = calls.delivered(new_call.verdict), calls.delivered(old_call.verdict)
        if not new or not old:
            continue
        where = f" in {new_call.name}" if index else ""
        better, worse = new["low"] > old["high"] * baselines.NOISE, new["high"] * baselines.NOISE < old["low"]
        yield _row(f"Speed-up{where}", f"{old['median']:.2f}x", f"{new['median']:.2f}x", better, worse)
        new_us, old_us = (call.verdict["speedup"]["times_us"]["original"] for call in (new_call, old_call))
        if same_conditions and new_us and old_us and new["median"] and old["median"]:
            new_us, old_us = new_us / new["median"], old_us / old["median"]
            # Times drift between runs far more than ratios do.
            times = wording.duration(old_us), wording.duration(new_us)
            yield _row(f"Time of a step{where}", *times, better=1.5 * new_us < old_us, worse=new_us > 1.5 * old_us)


def _layout_rows(report: Record, baseline: Record) -> Iterator[Record]:
    if report["structure"] and baseline["structure"]:
        for part, label in _COUNTED.items():
            yield _count_row(label, len(baseline["structure"][part]), len(report["structure"][part]))
    optimized = bool(report["plan"] and baseline["plan"])
    for side, when in (("after", " left"), ("before", " in the original" if optimized else "")):
        for part, label in (("transposes", "Transposes"), ("copies", "Layout copies")):
            old, new = ((run[side] or {}).get(part) for run in (baseline, report))
            if old and new:
                # What a measured plan leaves moves with its timings. The regressions say which of it counts.
                yield _count_row(label + when, old["count"], new["count"], judged=not optimized)
    if optimized:
        old, new = calls.implementation_counts(baseline), calls.implementation_counts(report)
        for name in sorted(old | new):
            yield _count_row(f"Layers on `{name}`", old[name], new[name], judged=False)
