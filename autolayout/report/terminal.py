"""Plain-text renderings of a report."""

from __future__ import annotations

import textwrap
from collections.abc import Container, Iterable, Sequence

from autolayout.report import calls, summary, wording
from autolayout.report.gate_result import Failure, GateResult
from autolayout.report.schema import Record

ROWS = 8
_WIDTH = 110
_NAME_WIDTH = 72


def verdict(report: Record) -> str:
    """Return a few lines: the verdict, its figures, and what limited the plan."""
    return join(_verdict(report))


def details(report: Record) -> str:
    """Return the verdict, then where the layout work is, what is left and what to do next."""
    lines = _verdict(report)
    if report["plan"]:
        lines += _calls(report) + _implementations(report)
    else:
        lines += _files(report)
        for breakdown in summary.breakdowns(report["before"]):
            rows = [
                (f"{stat['count']:,}", wording.duration(stat["time_us"]), wording.shorten(name, _NAME_WIDTH))
                for name, stat in breakdown.rows[:ROWS]
            ]
            lines += ["", breakdown.title, *table(rows, right=(0, 1)), *more(breakdown.rows)]
    lines += _leftovers(report)
    if advice := summary.next_steps(report):
        lines += ["", "What to do next"]
        for number, step in enumerate(advice, 1):
            lines += wrap(step, f"  {number}. ")
    return join(lines)


def steps(report: Record) -> str:
    """Return a table of the model, with one line for each call of a leaf module."""
    if not report["steps"]:
        return "This report has no steps: they come from running a model's modules, which a trace does not record."
    rows = [("Name", "Type", "Input", "Output", "Parameters", "Layout", "Time")]
    for step in report["steps"]:
        parameters = "" if step["parameters"] is None else f"{step['parameters']:,}"
        tensors = ", ".join(step["inputs"]), ", ".join(step["outputs"])
        time = wording.duration(step["time_us"])
        rows.append((wording.module(step["name"]), step["type"], *tensors, parameters, step["layout"], time))
    return join(["Steps, with their times in the original's profile", *table(rows, right=(4, 6))])


def gate(result: GateResult) -> str:
    """Return the gate's failures, passes and notes, with its headline last."""
    lines = _failures(result.failures, "FAIL  ")
    lines += [f"ok    {text}" for text in result.passes]
    lines += [f"note  {text}" for text in result.notes]
    return join([*lines, "", result.headline])


def changes(report: Record) -> list[str]:
    """Return the lines that say what changed since the baseline, for a record that was compared with one."""
    found = report["changes"]
    if not found:
        return []
    rows = [(row["label"], row["old"], "→", row["new"] + wording.TRENDS[row["tone"]]) for row in found["figures"]]
    regressions = summary.regressions(report)
    lines = [found["headline"], *table(rows, right=(1,)), *_failures(regressions[:ROWS], "  "), *more(regressions)]
    return [*lines, *(line for note in found["notes"] for line in wrap(note, "  ")), ""]


def _failures(failures: Sequence[Failure], lead: str) -> list[str]:
    lines = []
    for failure in failures:
        layer = f"{failure.layer}: " if failure.layer else ""
        lines.append(f"{lead}{layer}{failure.message}")
        if failure.source:
            lines.append(f"      {wording.location(failure.source)}: {failure.source['code']}")
        lines += wrap(failure.suggestion, "      ")
    return lines


def _verdict(report: Record) -> list[str]:
    found = summary.verdict(report)
    lines = changes(report)
    lines += [f"{report['model']['name']}: {found.headline}", "  " + " | ".join(summary.context(report))]
    lines += [*wrap(found.detail, "  "), ""]
    lines += table((figure.label, figure.value, figure.note) for figure in summary.figures(report))
    for index, call in enumerate(calls.planned_calls(report)):
        if index:
            other = summary.call_verdict(call.verdict)
            headline = f"In {call.name}: {other.headline}"
            if other.tone == "good":
                headline += f" ({wording.interval(call.verdict['speedup']['vs_original'])})"
            lines += ["", f"  {headline}", *wrap(other.detail, "    ")]
        if second := summary.second_size(call.verdict):
            lines += _statement(second, "    ") if index else ["", *_statement(second, "  ")]
    for notice in summary.notices(report):
        lines += ["", *_statement(notice, "  ")]
    return lines


def _statement(statement: summary.Statement, lead: str) -> list[str]:
    return wrap(f"{statement.headline}: {statement.detail}", lead)


def _calls(report: Record) -> list[str]:
    rows = [(row.count, row.in_graph, row.call, row.untraced) for row in summary.call_rows(report)]
    if not rows:
        return []
    header = ("Count", "Convolutions in a graph", "Call", "Untraced")
    return ["", "Calls", *table([header, *rows[:ROWS]], right=(0, 1)), *more(rows)]


def _files(report: Record) -> list[str]:
    files = report["trace"]["files"] if report["trace"] else []
    if len(files) < 2:
        return []
    rows = [("File", "Rank", "Kernels", "Transposes")]
    for file in files[:ROWS]:
        rank = "" if file["rank"] is None else str(file["rank"])
        rows.append((file["name"], rank, wording.stat(file["kernels"]), wording.stat(file["transposes"])))
    return ["", "Files", *table(rows), *more(files)]


def _implementations(report: Record) -> list[str]:
    rows = [
        (call.name, wording.plural(entry["layers"], "layer"), entry["name"])
        for call in calls.planned_calls(report)
        for entry in call.sections["implementations"]
    ]
    return ["", "Implementations", *table(rows, right=(1,))] if rows else []


def _leftovers(report: Record) -> list[str]:
    items = summary.leftovers(report)
    lines = ["", "What is left"] if items else []
    for item in items[:ROWS]:
        lines.append(f"  {item.module} ({item.kind}) {item.what}, {wording.duration(item.time_us)}")
        if item.source:
            lines.append(f"      {wording.location(item.source)}: {item.source['code']}")
        lines += wrap(f"{item.reason} {item.suggestion}".strip(), "      ")
    return lines + more(items)


def more(items: Sequence[object]) -> list[str]:
    """Return a line that counts the items that a table leaves out, if there are any."""
    return [f"  and {len(items) - ROWS:,} more in the HTML report"] if len(items) > ROWS else []


def wrap(text: str, lead: str) -> list[str]:
    """Return a paragraph as lines, the first of which starts with `lead`."""
    wrapper = textwrap.TextWrapper(_WIDTH, lead, " " * len(lead), break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(wording.printable(text))


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Return rows with their columns aligned. Those whose index is in `right` are aligned to the right."""
    cells = [[wording.printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _NAME_WIDTH) for column in zip(*cells, strict=True)]

    def pad(index: int, cell: str) -> str:
        return cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])

    return ["  " + "  ".join(pad(index, cell) for index, cell in enumerate(row)) for row in cells]


def join(lines: Iterable[str]) -> str:
    """Return lines as one text, with invisible characters spelled out."""
    return "\n".join(wording.printable(line).rstrip() for line in lines)
