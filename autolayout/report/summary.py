"""What a report says, worked out once for all renderings: the verdict, the figures and what is left."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from autolayout.report import calls, wording
from autolayout.report.gate_result import Failure
from autolayout.report.schema import Record


@dataclass(frozen=True)
class Statement:
    """A statement in a few words, with the sentences that explain it."""

    headline: str
    detail: str
    tone: str  # "good", "plain" or "warning"


@dataclass(frozen=True)
class Figure:
    """A headline number as text, with its label and a note."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class CallRow:
    """One row of the table of calls, as text."""

    call: str
    count: str
    in_graph: str
    untraced: str
    verdict: Statement


@dataclass(frozen=True)
class Leftover:
    """A conversion, barrier or untraced module that is still there after optimizing."""

    kind: str
    module: str
    what: str
    time_us: float | None
    source: Record | None
    reason: str
    suggestion: str


@dataclass(frozen=True)
class Breakdown:
    """A table of layout work by kernel, operator, phase, shape or module."""

    title: str
    time_us: float
    rows: list[tuple[str, Record]]  # costliest first


def name(report: Record) -> str:
    """Return the name of a report's model, trace or program."""
    if report["kind"] != "program":
        return report["model"]["name"]
    return next((word for word in report["program"]["command"] if word != "-m"), "program")


def share(profile: Record | None, part: str = "transposes") -> float | None:
    """Return the percentage of kernel time that one part of a profile takes, or None where it was not measured."""
    if not profile or not profile[part] or not profile["kernels"]["time_us"]:
        return None
    return 100 * profile[part]["time_us"] / profile["kernels"]["time_us"]


def fast_share(report: Record) -> float | None:
    """Return the percentage of a program's convolution calls that ran fast, or None if there were none."""
    counts = report["program"]["convolution_calls"]
    return 100 * counts["optimized"] / counts["total"] if counts["total"] else None


def fast_share_text(report: Record) -> str:
    """Return `fast_share` as the renderings spell it."""
    counts = report["program"]["convolution_calls"]
    return wording.fraction(counts["optimized"], counts["total"])


def verdict(report: Record) -> Statement:
    """Return the verdict on the main call's plan or, for a report without a plan, on its transposes."""
    plan, before = report["plan"], report["before"]
    if plan:
        return call_verdict({**plan, "speedup": report["speedup"]})
    if not before["measured"]:
        return Statement("Transposes were not measured", wording.sentence(before["reason"]), "warning")
    kernels = wording.plural(before["kernels"]["count"], "kernel")
    if not before["transposes"]["count"]:
        other = (share(before, "copies") or 0) + (share(before, "other_layout") or 0)
        if other >= 1:
            detail = (
                f"None among {kernels}, but copies and other layout work take {wording.percent(other)} of the time."
            )
            return Statement("No layout transposes", detail, "plain")
        return Statement("No layout transposes", f"None among {kernels}.", "good")
    detail = (
        f"{wording.plural(before['transposes']['count'], 'transpose')} among {kernels}: "
        f"{wording.duration(before['transposes']['time_us'])} of {wording.duration(before['kernels']['time_us'])}."
    )
    return Statement(f"Transposes take {wording.percent(share(before))} of kernel time", detail, "warning")


def call_verdict(call: Record) -> Statement:
    """Return the verdict on one call, from its `applied`, `reason` and `speedup`."""
    detail = wording.sentence(call["reason"])
    if not call["applied"]:
        return Statement("No gain: the model runs its own code", detail, "plain")
    if not call["speedup"]:
        return Statement("Plan applied, speed not measured", detail, "plain")
    ratio = call["speedup"]["vs_original"]
    if ratio["low"] > 1:
        return Statement(f"{ratio['median']:.2f}x faster than the original", detail, "good")
    return Statement(f"Plan applied, at {ratio['median']:.2f}x the original's speed", detail, "plain")


def second_size(call: Record) -> Statement | None:
    """Return how a call's plan did at a second size, or None if that was not tried."""
    second = call["second_size"]
    if not second:
        return None
    reason = wording.sentence(second["reason"])
    if not second["inputs"]:
        return Statement("No second size", reason, "plain")
    headline = f"At a second size, {wording.shorten(', '.join(second['inputs']), 120)}"
    sentences = []
    if speedup := second["speedup"]:
        original, one_liner = speedup["vs_original"], speedup["vs_one_liner"]
        speed = f"{original['median']:.2f}x the original's speed ({wording.interval(original)})"
        if one_liner:
            speed += f" and {one_liner['median']:.2f}x the one-liner's ({wording.interval(one_liner)})"
        sentences.append(f"{speed}.")
    sentences.append(reason)
    tone = "plain"
    if call["sample_size_only"]:
        sentences.append("The plan is used at the sample's size only.")
        tone = "warning"
    return Statement(headline, " ".join(filter(None, sentences)), tone)


def notices(report: Record) -> list[Statement]:
    """Return what limited the plan or its verification: unchecked results, missing kernels and a lack of memory."""
    if not report["plan"]:
        return []
    found, planned = [], calls.planned_calls(report)
    for call in planned:
        if call.verdict["applied"] and call.verdict["unchecked"]:
            where = f" in {call.name}" if len(planned) > 1 else ""
            what = " and ".join(call.verdict["unchecked"])
            detail = f"Some of the whole model's {what}{where} could not be compared with the original's."
            found.append(Statement("Not fully checked", detail, "warning"))
    missing = defaultdict(list)
    for entry in report["plan"]["unavailable"]:
        missing[entry["reason"]].append(f"`{entry['name']}`")
    for reason, names in missing.items():
        found.append(Statement("Not available here", f"{wording.some(names)}. {wording.sentence(reason)}", "warning"))
    too_large = [
        f"`{candidate['implementation']}` on `{wording.module(layer['module'])}`"
        for call in planned
        for layer in call.sections["layers"]
        for candidate in layer["candidates"]
        if "out of memory" in candidate["unavailable"]
    ]
    if too_large:
        detail = f"{wording.plural(len(too_large), 'candidate')} ran out of memory: {wording.some(too_large)}."
        found.append(Statement("Ruled out for memory", detail, "warning"))
    return found


def call_rows(report: Record) -> list[CallRow]:
    """Return the table of calls. It is empty where it would only repeat the modes."""
    rows = []
    for call in calls.listed_calls(report):
        in_graph = wording.NOT_MEASURED
        if call["convolutions"] is not None and call["convolutions_in_graph"] is not None:
            in_graph = f"{call['convolutions_in_graph']:,} of {call['convolutions']:,}"
        untraced = wording.some([wording.module(name) for name in call["untraced"]])
        rows.append(CallRow(calls.signature(call), f"{call['count']:,}", in_graph, untraced, call_verdict(call)))
    return rows


def context(report: Record) -> list[str]:
    """Return a few short facts about what was run, and where."""
    environment, model = report["environment"], report["model"]
    facts = ["recorded trace" if report["kind"] == "trace" else report["mode"]]
    if model["method"] != "forward":
        facts.append(f"method {model['method']}")
    facts.append(wording.shorten(", ".join(model["inputs"]), 120))
    if environment["autocast"]:
        facts.append(f"autocast {environment['autocast']}")
    return [fact for fact in facts if fact] + machine(report)


def machine(report: Record) -> list[str]:
    """Return the device's name and, on the CPU, the number of threads."""
    environment = report["environment"]
    facts = [environment["device_name"] or environment["device"]]
    if environment["device"] == "cpu" and environment["threads"]:
        facts.append(wording.plural(environment["threads"], "thread"))
    return [fact for fact in facts if fact]


def figures(report: Record) -> list[Figure]:
    """Return the four figures that stand under the verdict."""
    if report["plan"]:
        return _plan_figures(report)
    return _profile_figures(report["before"])


def speed_figures(call: Record) -> list[Figure]:
    """Return a call's speed-ups over the original and the one-liner.

    A plan that lost its race was still timed. Its labels say that the ratios are not the returned model's.
    """
    speedup = call["speedup"]
    subject = "Against" if call["applied"] or not speedup else "Unused plan against"
    found = []
    for rival, key in (("the original", "vs_original"), ("the one-liner", "vs_one_liner")):
        label = f"{subject} {rival}"
        if not speedup:
            found.append(Figure(label, wording.NOT_MEASURED, "no race was run"))
        elif speedup[key]:
            note = wording.interval(speedup[key])
            if speedup[key]["high"] < 1:
                note += f"; {rival} is faster"
            found.append(Figure(label, f"{speedup[key]['median']:.2f}x", note))
        elif speedup["one_liner_error"]:
            found.append(Figure(label, "it fails", wording.shorten(speedup["one_liner_error"], 140)))
        else:
            found.append(Figure(label, wording.NOT_MEASURED))
    return found


def profile_caption(report: Record) -> str:
    """Return how to read the kernel times before and after, above all where they point against the verdict."""
    before, after = report["before"], report["after"]
    if not report["plan"] or not before["measured"] or not after or not after["measured"]:
        return ""
    if not report["plan"]["applied"]:
        return "The plan is not used, so both profiles are of the model's own code, and differ only by noise."
    method = "one step, run layer by layer under the profiler, which slows it"
    if after["kernels"]["time_us"] <= before["kernels"]["time_us"]:
        return f"Kernel times are from {method}. They show where the time goes, not the speed-up."
    if not report["speedup"]:
        return f'Kernel time rose, but it is from {method}. Only a race, as `strategy="measured"` runs, can tell.'
    return f"Kernel time rose, but it is from {method}. The speed-up is from many whole steps without the profiler."


def step_caption(report: Record) -> str:
    """Return a word on the step times if their ratio is not the speed-up."""
    times, median = report["speedup"]["times_us"], report["speedup"]["vs_original"]["median"]
    if (
        times["original"]
        and times["autolayout"]
        and abs(times["original"] / times["autolayout"] - median) > median / 10
    ):
        return "The machine's speed varied. The speed-up compares the steps of each round, so that cancels out."
    return ""


def _plan_figures(report: Record) -> list[Figure]:
    speed = speed_figures({**report["plan"], "speedup": report["speedup"]})
    memory = Figure("Extra memory", wording.size(report["plan"]["cached_weight_bytes"]), "for cached weights")
    return [*speed, _transposes_figure(report["before"], report["after"]), memory]


def _transposes_figure(before: Record, after: Record | None) -> Figure:
    if not before["transposes"]:
        return Figure("Transposes", wording.NOT_MEASURED, before["reason"])
    old = before["transposes"]["count"]
    if not after or not after["transposes"]:
        return Figure("Transposes", f"{old:,} → {wording.NOT_MEASURED}", after["reason"] if after else "")
    new = after["transposes"]["count"]
    change = f"{old - new:,} removed" if new <= old else f"{new - old:,} more, as a plan is chosen for its time"
    shares = f"{wording.percent(share(before))} to {wording.percent(share(after))} of kernel time"
    return Figure("Transposes", f"{old:,} → {new:,}", f"{change}; {shares}")


def _profile_figures(profile: Record) -> list[Figure]:
    def work(label: str, part: str) -> Figure:
        if not profile[part] and profile["measured"] and part == "copies":
            return Figure(label, wording.NOT_MEASURED, "the trace has no strides")
        if not profile[part]:
            return Figure(label, wording.NOT_MEASURED)
        if not profile[part]["count"]:
            return Figure(label, "0")
        cost = f"{wording.duration(profile[part]['time_us'])}, {wording.percent(share(profile, part))} of kernel time"
        return Figure(label, f"{profile[part]['count']:,}", cost)

    label, percent = "Without the transposes", share(profile)
    if percent is None or percent >= 100:
        gain = Figure(label, wording.NOT_MEASURED)
    else:
        gain = Figure(label, f"{100 / (100 - percent):.2f}x", "on kernel time, by removing them alone")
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
    """Return the tables of a profile that have something in them."""
    found = []
    for title, part, key in _BREAKDOWNS:
        if profile and profile[part] and set(profile[part][key]) - {"unknown"}:
            rows = [(wording.module(name), stat) for name, stat in profile[part][key].items() if stat["count"]]
            if rows:
                rows.sort(key=lambda row: -row[1]["time_us"])
                found.append(Breakdown(title, profile[part]["time_us"], rows))
    return found


def leftovers(report: Record, call: calls.PlannedCall | None = None) -> list[Leftover]:
    """Return a call's conversions that run, its barriers and its untraced modules, the costliest first.

    `call` defaults to the main one.
    """
    structure, conversions = report["structure"], []
    if report["plan"]:
        call = call or calls.planned_calls(report)[0]
        structure = call.structure
        if call.verdict["applied"]:
            conversions = call.sections["conversions"]
    structure = structure or {"barriers": [], "untraced": []}

    def site(entry: Record) -> tuple[str, str, str]:
        return entry["module"], entry["op"], wording.location(entry["source"])

    def leftover(kind: str, entry: Record, what: str) -> Leftover:
        reason, suggestion = wording.sentence(entry["reason"]), wording.sentence(entry["suggestion"])
        module = wording.module(entry["module"])
        return Leftover(kind, module, what, entry.get("time_us"), entry["source"], reason, suggestion)

    # A barrier's cost is the conversions that it forces, so the two share a row.
    barriers = {site(barrier) for barrier in structure["barriers"]}
    converted = {site(conversion) for conversion in conversions}
    found = []
    for entry in conversions:
        kind = "barrier, conversion" if site(entry) in barriers else "conversion"
        found.append(leftover(kind, entry, describe_conversion(entry)))
    for entry in structure["barriers"]:
        if site(entry) not in converted:
            found.append(leftover("barrier", entry, entry["op"]))
    found += [leftover("untraced", entry, entry["type"]) for entry in structure["untraced"]]
    return sorted(found, key=lambda item: (item.time_us is None, -(item.time_us or 0)))


def describe_conversion(conversion: Record) -> str:
    """Return a conversion in a few words, as in `conv2d: 4x3x128x128 to channels_last`."""
    change = f"{wording.shape(conversion['shape'])} to {conversion['to']}".strip()
    return f"{conversion['op']}: {change}" if conversion["op"] else change


def regressions(report: Record) -> list[Failure]:
    """Return the regressions in a record's `changes`."""
    entries = report["changes"]["regressions"]
    return [Failure(each["message"], each["layer"], each["source"], each["suggestion"]) for each in entries]


def next_steps(report: Record) -> list[str]:
    """Return what to do next, for a report that optimized nothing."""
    if report["trace"]:
        return report["trace"]["advice"]
    if report["kind"] == "profile":
        return [
            "Run `autolayout.optimize(model, sample_input)` to measure each layer in both layouts and keep the faster."
        ]
    return []
