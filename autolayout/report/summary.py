"""What a report says, worked out once for all renderings: the verdict, the figures and what is left."""

from __future__ import annotations

from dataclasses import dataclass

from autolayout.report import wording
from autolayout.report.schema import Record


@dataclass(frozen=True)
class Verdict:
    headline: str
    detail: str
    tone: str  # "good", "plain" or "warning"


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Leftover:
    kind: str
    module: str
    what: str
    time_us: float | None
    source: Record | None
    reason: str
    suggestion: str


@dataclass(frozen=True)
class Breakdown:
    title: str
    time_us: float
    rows: list[tuple[str, Record]]  # costliest first


def share(profile: Record | None, part: str = "transposes") -> float | None:
    """Percent of kernel time, or None where it was not measured."""
    if not profile or not profile[part] or not profile["kernels"]["time_us"]:
        return None
    return 100 * profile[part]["time_us"] / profile["kernels"]["time_us"]


def verdict(report: Record) -> Verdict:
    plan, before = report["plan"], report["before"]
    if plan:
        return mode_verdict(plan["applied"], plan["reason"], report["speedup"])
    if not before["measured"]:
        return Verdict("Transposes were not measured", wording.sentence(before["reason"]), "warning")
    kernels = wording.plural(before["kernels"]["count"], "kernel")
    if not before["transposes"]["count"]:
        return Verdict("No layout transposes", f"None among {kernels}.", "good")
    detail = (
        f"{wording.plural(before['transposes']['count'], 'transpose')} among {kernels}: "
        f"{wording.duration(before['transposes']['time_us'])} of {wording.duration(before['kernels']['time_us'])}."
    )
    return Verdict(f"Transposes take {wording.percent(share(before))} of kernel time", detail, "warning")


def mode_verdict(applied: bool, reason: str, speedup: Record | None) -> Verdict:
    detail = wording.sentence(reason)
    if not applied:
        return Verdict("No gain: the model runs its own code", detail, "plain")
    if not speedup:
        return Verdict("Plan applied, speed not measured", detail, "plain")
    ratio = speedup["vs_original"]
    if ratio["low"] > 1:
        return Verdict(f"{ratio['median']:.2f}x faster than the original", detail, "good")
    return Verdict(f"Plan applied, at {ratio['median']:.2f}x the original's speed", detail, "plain")


def modes(report: Record) -> dict[str, Record]:
    """The outcome of each planned mode, the main one first."""
    plan = report["plan"]
    if not plan:
        return {}
    main = report["mode"] or "inference"
    outcome = {"applied": plan["applied"], "reason": plan["reason"], "speedup": report["speedup"]}
    return {main: outcome, **{mode: other for mode, other in plan["modes"].items() if mode != main}}


def context(report: Record) -> list[str]:
    """What was run, and where."""
    environment = report["environment"]
    on_cpu = environment["device"] == "cpu" and environment["threads"]
    facts = [
        "recorded trace" if report["kind"] == "trace" else report["mode"],
        wording.shorten(", ".join(report["model"]["inputs"]), 120),
        environment["autocast"] and f"autocast {environment['autocast']}",
        environment["device_name"] or environment["device"],
        on_cpu and wording.plural(environment["threads"], "thread"),
    ]
    return [fact for fact in facts if fact]


def figures(report: Record) -> list[Figure]:
    return _plan_figures(report) if report["plan"] else _profile_figures(report["before"])


def speed_figures(outcome: Record) -> list[Figure]:
    """A plan that lost its race was still timed; say that its ratios are not the returned model's."""
    speedup = outcome["speedup"]
    subject = "Against" if outcome["applied"] or not speedup else "Unused plan against"
    found = []
    for rival, key in (("the original", "vs_original"), ("the one-liner", "vs_one_liner")):
        label = f"{subject} {rival}"
        if not speedup:
            found.append(Figure(label, wording.NOT_MEASURED, "no race was run"))
        elif speedup[key]:
            found.append(Figure(label, f"{speedup[key]['median']:.2f}x", wording.interval(speedup[key])))
        elif speedup["one_liner_error"]:
            found.append(Figure(label, "it fails", wording.shorten(speedup["one_liner_error"], 140)))
        else:
            found.append(Figure(label, wording.NOT_MEASURED))
    return found


def _plan_figures(report: Record) -> list[Figure]:
    before, after = report["before"], report["after"]
    old, new = before["transposes"], after and after["transposes"]
    if old and new:
        change = old["count"] - new["count"]
        moved = f"{change:,} removed" if change >= 0 else f"{-change:,} more"
        shares = f"{wording.percent(share(before))} to {wording.percent(share(after))} of kernel time"
        transposes = Figure("Transposes", f"{old['count']:,} → {new['count']:,}", f"{moved}; {shares}")
    else:
        unmeasured = after if old else before
        value = f"{old['count']:,} → {wording.NOT_MEASURED}" if old else wording.NOT_MEASURED
        transposes = Figure("Transposes", value, unmeasured["reason"] if unmeasured else "")
    memory = Figure("Extra memory", wording.size(report["plan"]["cached_weight_bytes"]), "for cached weights")
    return [*speed_figures(next(iter(modes(report).values()))), transposes, memory]


def _profile_figures(profile: Record) -> list[Figure]:
    def work(label: str, part: str) -> Figure:
        if not profile[part]:
            no_strides = profile["measured"] and part == "copies"
            return Figure(label, wording.NOT_MEASURED, "the trace has no strides" if no_strides else "")
        cost = f"{wording.duration(profile[part]['time_us'])}, {wording.percent(share(profile, part))} of kernel time"
        return Figure(label, f"{profile[part]['count']:,}", cost if profile[part]["count"] else "")

    percent = share(profile)
    if percent is None or percent >= 100:
        gain = Figure("Without the transposes", wording.NOT_MEASURED)
    else:
        gain = Figure(
            "Without the transposes", f"{100 / (100 - percent):.2f}x", "on kernel time, by removing them alone"
        )
    copies, other = work("Layout copies", "copies"), work("Other layout work", "other_layout")
    return [work("Transposes", "transposes"), gain, copies, other]


_BREAKDOWNS = [
    ("Transposes by kernel", "transposes", "by_kernel"),
    ("Transposes by operator", "transposes", "by_op"),
    ("Transposes by phase", "transposes", "by_phase"),
    ("Transposes by input shape", "transposes", "by_shape"),
    ("Transposes by module", "transposes", "by_module"),
    ("Layout copies by module", "copies", "by_module"),
    ("Other layout work by kernel", "other_layout", "by_kernel"),
]


def breakdowns(profile: Record | None) -> list[Breakdown]:
    """The tables of a profile that have something in them."""
    found = []
    for title, part, key in _BREAKDOWNS:
        if profile and profile[part] and set(profile[part][key]) - {"unknown"}:
            rows = [(wording.module(name), stat) for name, stat in profile[part][key].items() if stat["count"]]
            if rows:
                rows.sort(key=lambda row: -row[1]["time_us"])
                found.append(Breakdown(title, profile[part]["time_us"], rows))
    return found


def leftovers(report: Record, mode: str | None = None) -> list[Leftover]:
    """Conversions that run, barriers and untraced modules, costliest first. `mode` defaults to the main one."""
    outcomes = modes(report)
    main = next(iter(outcomes), None)
    mode = mode or main
    structure = (report["structure"] if mode == main else None) or {"barriers": [], "untraced": []}
    running = report["plan"]["conversions"] if mode and outcomes[mode]["applied"] else []
    conversions = [conversion for conversion in running if conversion["mode"] == mode]

    def site(entry: Record) -> tuple[str, str, str]:
        return entry["module"], entry["op"], wording.location(entry["source"])

    def leftover(kind: str, entry: Record, what: str) -> Leftover:
        reason, suggestion = wording.sentence(entry["reason"]), wording.sentence(entry["suggestion"])
        name = wording.module(entry["module"])
        return Leftover(kind, name, what, entry.get("time_us"), entry["source"], reason, suggestion)

    # A barrier's cost is the conversions that it forces, so the two share a row.
    barriers = {site(barrier) for barrier in structure["barriers"]}
    converted = {site(conversion) for conversion in conversions}
    found = [
        leftover("barrier, conversion" if site(entry) in barriers else "conversion", entry, describe_conversion(entry))
        for entry in conversions
    ]
    found += [
        leftover("barrier", entry, entry["op"]) for entry in structure["barriers"] if site(entry) not in converted
    ]
    found += [leftover("untraced", entry, entry["type"]) for entry in structure["untraced"]]
    return sorted(found, key=lambda item: (item.time_us is None, -(item.time_us or 0)))


def describe_conversion(conversion: Record) -> str:
    change = f"{wording.shape(conversion['shape'])} to {conversion['to']}".strip()
    return f"{conversion['op']}: {change}" if conversion["op"] else change


def next_steps(report: Record) -> list[str]:
    """What to do after a report that changed nothing."""
    if report["trace"]:
        return report["trace"]["advice"]
    if report["kind"] == "profile":
        return [
            "Run `autolayout.optimize(model, sample_input)` to measure each layer in both layouts and keep the faster."
        ]
    return []
