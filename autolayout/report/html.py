"""The HTML rendering: one offline page that reads the same without scripts."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup, escape

from autolayout.report import calls, picture, summary, wording
from autolayout.report.schema import Record

MAX_BYTES = 1_950_000
# (rows a table, layers whose candidates are listed). The first that fits is used, and the page says what it left out.
_DETAIL = [(10**9, 10**9), (10**9, 200), (1000, 100), (400, 100), (100, 50)]
_Row = tuple[str, str, list[tuple[str, float]]]  # label, text, [(CSS class, microseconds)]


@dataclass(frozen=True)
class Bar:
    """One bar of a chart."""

    label: str
    text: str
    parts: list[tuple[str, float]]  # (CSS class, percent of the chart's width)


def render(report: Record) -> str:
    """Return the page of a completed record, with as much detail as fits into MAX_BYTES."""
    template = templates().get_template("report.html.j2")
    for max_rows, max_candidates in _DETAIL:
        page = template.render(
            report=report,
            name=report["model"]["name"],
            command=report["command"],
            max_rows=max_rows,
            charts=_charts(report),
            environment=_facts(report),
            calls=[_call(report, call, max_rows, max_candidates) for call in calls.planned_calls(report)],
        )
        if len(page.encode()) <= MAX_BYTES:
            break
    return page


def _call(report: Record, call: calls.PlannedCall, max_rows: int, max_candidates: int) -> Record:
    """Return what the templates need to show one call."""
    layers = call.sections["layers"]
    costliest = sorted(layers, key=lambda layer: -(layer["cost_us"]["original"] or layer["time_us"] or 0))
    ranked = [layer["id"] for layer in costliest]
    return {
        **call.sections,
        "name": call.name,
        "outcome": call.verdict,
        "verdict": summary.call_verdict(call.verdict),
        "picture": picture.draw(layers, call.sections["conversions"]),
        "leftovers": summary.leftovers(report, call),
        "listed": set(ranked[:max_rows]),
        "detailed": set(ranked[:max_candidates]),
        "modules": {layer["id"]: wording.module(layer["module"]) for layer in layers},
    }


def _charts(report: Record) -> dict[str, tuple[list[Bar], str]]:
    """Return each chart's bars and caption, by its title."""
    charts = {}
    if report["speedup"] and report["speedup"]["times_us"]["original"]:
        applied = not report["plan"] or report["plan"]["applied"]
        charts["Time of one step"] = _bars(_step_times(report["speedup"], applied)), summary.step_caption(report)
    sides = {"Kernels": report["before"]}
    if report["plan"]:
        sides = {"Before": report["before"], "After": report["after"]}
    if any(profile and profile["measured"] for profile in sides.values()):
        bars = _bars([_kernel_time(label, profile) for label, profile in sides.items()])
        charts["Kernel time"] = bars, summary.profile_caption(report)
    return charts


def _step_times(speedup: Record, applied: bool) -> list[_Row]:
    ours = ("autolayout", "ours") if applied else ("Unused plan", "work")
    runners = {"original": ("Original", "work"), "one_liner": ("One-liner", "work")}
    if speedup["times_us"].get("torch_compile"):
        runners["torch_compile"] = "torch.compile", "work"
    runners["autolayout"] = ours
    rows = []
    for key, (label, kind) in runners.items():
        time = speedup["times_us"][key]
        text = "fails" if key == "one_liner" and speedup["one_liner_error"] else wording.duration(time)
        rows.append((label, text, [(kind, time)] if time else []))
    return rows


def _kernel_time(label: str, profile: Record | None) -> _Row:
    if not profile or not profile["measured"]:
        return label, wording.NOT_MEASURED, []
    total = profile["kernels"]["time_us"]
    layout = [(part, profile[part]["time_us"]) for part in ("transposes", "copies", "other_layout") if profile[part]]
    return label, wording.duration(total), [("work", max(0, total - sum(time for _, time in layout))), *layout]


def _bars(rows: list[_Row]) -> list[Bar]:
    """Return rows as bars, scaled so that the longest fills the chart."""
    longest = max(sum(value for _, value in parts) for _, _, parts in rows)
    return [
        Bar(label, text, [(kind, round(100 * value / longest, 2)) for kind, value in parts if value])
        for label, text, parts in rows
    ]


def environment_facts(report: Record) -> dict[str, str]:
    """Return the names and values of a record's `environment`, as one flat table."""
    facts: Record = {}
    for key, value in report["environment"].items():
        if key == "libraries":
            facts.update(value)
        elif isinstance(value, dict):
            facts.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            facts[key.replace("_", " ")] = value
    return _as_text(facts)


def _as_text(facts: Record) -> dict[str, str]:
    return {name: str(value) for name, value in facts.items() if value is not None and value != ""}


def _facts(report: Record) -> dict[str, str]:
    """Return the names and values that the page lists under Environment."""
    model, plan = report["model"], report["plan"]
    facts: Record = environment_facts(report)
    if model["parameters"] is not None:
        facts["parameters"] = f"{model['parameters']:,}"
    if model["convolutions"] and model["convolutions_in_graph"] is not None:
        facts["convolutions in a graph"] = f"{model['convolutions_in_graph']} of {model['convolutions']}"
    if plan:
        facts["strategy"] = plan["strategy"]
        facts["time to optimize"] = plan["seconds"] and wording.duration(plan["seconds"] * 1e6)
    if report["speedup"]:
        facts["race rounds"] = report["speedup"]["rounds"]
    return _as_text(facts)


def _prose(text: str) -> Markup:
    """Escape a sentence, keeping its `quoted code` as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(wording.printable(text)))))


def _listing(code: str, max_lines: int) -> Markup:
    """Return generated code, escaped and cut to a number of lines."""
    lines = code.strip("\n").split("\n")
    if len(lines) > max_lines:
        lines[max_lines:] = [f"# and {len(lines) - max_lines:,} more lines in the JSON report"]
    return escape("\n".join(map(wording.printable, lines)))


def _finalize(value: Any) -> Any:
    """Spell out the invisible characters of every text that a template prints."""
    return wording.printable(value) if type(value) is str else value


@functools.cache
def templates() -> jinja2.Environment:
    """Return the templates of the pages. They escape all that they print."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autolayout.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(summary=summary, wording=wording, colour=picture.colour)
    environment.filters.update(prose=_prose, listing=_listing, duration=wording.duration, thousands="{:,}".format)
    return environment
