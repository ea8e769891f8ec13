"""The Markdown rendering, sized for a pull-request comment."""

from __future__ import annotations

import re
from collections.abc import Sequence

from autolayout.report import calls, summary, wording
from autolayout.report.gate_result import Failure, GateResult
from autolayout.report.schema import Record

# GitHub refuses a comment over 65,536 characters, and people stop reading long before.
_ROWS = 8
_FAILURES = 40
_NAME_WIDTH = 90
_PROSE_WIDTH = 600
_VERDICT_WIDTH = 1500
# An underscore inside a word is never emphasis. The last three stop GitHub from making links.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})


def render(report: Record) -> str:
    """Return the Markdown of a completed record."""
    blocks = [
        f"## autolayout: {code(report['model']['name'])}",
        *changes(report),
        bold(summary.verdict(report)),
        " · ".join(map(escape, summary.context(report))),
        figure_table(summary.figures(report)),
    ]
    for index, call in enumerate(calls.planned_calls(report)[:_ROWS]):
        if index:
            blocks.append(bold(summary.call_verdict(call.verdict), f"In {call.name}: "))
            if call.verdict["speedup"]:
                blocks.append(figure_table(summary.speed_figures(call.verdict)))
        if second := summary.second_size(call.verdict):
            blocks.append(bold(second))
    blocks += [f"> {bold(notice)}" for notice in summary.notices(report)[:_ROWS]]
    blocks += _plan(report) if report["plan"] else _profile(report)
    blocks += _leftovers(report)
    if report["command"]:
        blocks.append(f"Made by {code(report['command'], _PROSE_WIDTH)}")
    if advice := summary.next_steps(report):
        blocks += ["### What to do next", "\n".join(f"{n}. {prose(step)}" for n, step in enumerate(advice, 1))]
    return "\n\n".join(blocks) + "\n"


def gate(result: GateResult, name: str, figures: Sequence[Record], report: str) -> str:
    """Return the gate's result and the figures that changed, with the report's Markdown folded beneath them."""
    lines = _failures(result.failures, "**Failed:** ", "the job's log")
    lines += [f"- Passed: {prose(text)}" for text in result.passes]
    lines += [f"- Note: {prose(text)}" for text in result.notes]
    title = f"## autolayout: {code(name)}. {result.headline}"
    return "\n\n".join(filter(None, [title, _changed(figures), "\n".join(lines), folded("Report", report)])) + "\n"


def changes(report: Record) -> list[str]:
    """Return the blocks that say what changed since the baseline, for a record that was compared with one."""
    found = report["changes"]
    if not found:
        return []
    lines = _failures(summary.regressions(report), "", "the HTML report")
    lines += [f"- Note: {prose(text)}" for text in found["notes"][:_FAILURES]]
    return list(
        filter(None, [f"**{escape(found['headline'])}.**", _changed(found["figures"]), "\n".join(lines), "---"])
    )


def _changed(figures: Sequence[Record]) -> str:
    rows = [
        (prose(row["label"]), escape(row["old"]), f"**{escape(row['new'])}**{wording.TRENDS[row['tone']]}")
        for row in sorted(figures, key=lambda row: row["tone"] == "plain")
    ]
    return table(("What changed", "Baseline", "Now"), rows, right=(1, 2)) if rows else ""


def _failures(failures: Sequence[Failure], label: str, rest: str) -> list[str]:
    lines = []
    for failure in failures[:_FAILURES]:
        layer = f"{code(failure.layer)}: " if failure.layer else ""
        parts = [f"- {label}{layer}{prose(failure.message)}", _source(failure.source), prose(failure.suggestion)]
        lines.append("<br>".join(filter(None, parts)))
    if len(failures) > _FAILURES:
        lines.append(f"- and {len(failures) - _FAILURES:,} more in {rest}")
    return lines


def _plan(report: Record) -> list[str]:
    before, after = report["before"], report["after"] or {}
    parts = {"Kernels": "kernels", "Transposes": "transposes", "Layout copies": "copies"}
    rows = [(label, wording.stat(before[key]), wording.stat(after.get(key))) for label, key in parts.items()]
    blocks = [table(("", "Before", "After"), rows, right=(1, 2))]
    if caption := summary.profile_caption(report):
        blocks.append(prose(caption))
    if listed := summary.call_rows(report):
        cells = [(code(row.call), row.count, row.in_graph, escape(row.verdict.headline)) for row in listed]
        blocks += ["### Calls", table(("Call", "Count", "Convolutions in a graph", "Result"), cells, right=(1, 2))]
    used = [
        (code(entry["name"]), escape(call.name), f"{entry['layers']:,}")
        for call in calls.planned_calls(report)
        for entry in call.sections["implementations"]
    ]
    if used:
        blocks.append(folded("Implementations", table(("Implementation", "In", "Layers"), used, right=(2,))))
    return blocks


def _profile(report: Record) -> list[str]:
    blocks = []
    if report["trace"] and len(report["trace"]["files"]) > 1:
        files = [
            (code(file["name"]), wording.stat(file["kernels"]), wording.stat(file["transposes"]))
            for file in report["trace"]["files"]
        ]
        blocks.append(folded("Files", table(("File", "Kernels", "Transposes"), files, right=(1, 2))))
    for breakdown in summary.breakdowns(report["before"]):
        rows = [(code(name), f"{stat['count']:,}", wording.duration(stat["time_us"])) for name, stat in breakdown.rows]
        blocks.append(folded(breakdown.title, table(("Name", "Count", "Time"), rows, right=(1, 2))))
    return blocks


def _leftovers(report: Record) -> list[str]:
    rows = [
        (
            wording.duration(item.time_us),
            f"{item.kind}<br>{escape(wording.shorten(item.what, _NAME_WIDTH))}",
            "<br>".join(filter(None, (code(item.module), _source(item.source)))),
            prose(f"{item.reason} {item.suggestion}".strip()),
        )
        for item in summary.leftovers(report)
    ]
    if not rows:
        return []
    return ["### What is left", table(("Cost", "What", "Where", "Why, and what to try"), rows, right=(0,))]


def bold(statement: summary.Statement, prefix: str = "") -> str:
    """Return a statement as a paragraph that starts in bold."""
    return f"**{escape(prefix + statement.headline)}.** {prose(statement.detail, _VERDICT_WIDTH)}".strip()


def figure_table(figures: list[summary.Figure]) -> str:
    """Return figures side by side."""
    cells = [f"**{escape(figure.value)}**<br>{prose(figure.note)}".removesuffix("<br>") for figure in figures]
    return table([figure.label for figure in figures], [cells])


def _source(source: Record | None) -> str:
    return f"{code(wording.location(source))} {code(source['code'])}".strip() if source else ""


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Return a table of the first rows, whose cells are Markdown already."""
    rule = ["---:" if index in right else "---" for index in range(len(header))]
    text = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows[:_ROWS]))
    if len(rows) > _ROWS:
        text += f"\n\nand {len(rows) - _ROWS:,} more in the HTML report"
    return text


def folded(title: str, body: str) -> str:
    """Return a section that opens on a click."""
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def escape(text: str) -> str:
    """Return text so that none of it is read as markup."""
    return _MARKUP.sub(r"\\\g<0>", wording.printable(text)).translate(_ENTITIES)


def code(text: str, width: int = _NAME_WIDTH) -> str:
    """Return a name or a command as a code span."""
    text = wording.shorten(wording.printable(text), width)
    if not text.strip():
        return ""
    # Renderers disagree about these inside a code span, above all in a table.
    if re.search(r"[`|<>\[\\]", text):
        return f"<code>{escape(text)}</code>"
    return f"`{text}`"


def prose(text: str, width: int = _PROSE_WIDTH) -> str:
    """Escape a sentence, keeping its `quoted code` as code."""
    parts = re.split(r"`([^`]+)`(?!`)", wording.shorten(text, width))
    return "".join(code(part, _PROSE_WIDTH) if index % 2 else escape(part) for index, part in enumerate(parts))
