"""The report of a whole program, as `autolayout run` writes it: its models, their calls, and what stayed slow."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

from autolayout.report import files, html, markdown, schema, summary, terminal, wording
from autolayout.report.schema import Record
from autolayout.report.summary import Figure, Statement

_HTML_ROWS = 200


@dataclass(frozen=True)
class KindRow:
    """One kind of call of one model, as text, but for `slow_seconds`: about how long it ran the model's own code."""

    model: str
    call: str
    fast: str
    time: str
    speedup: str
    planning: str
    reason: str
    slow_seconds: float


def write_program_report(record: Record, directory: Path, name: str) -> Path:
    """Write NAME.html, NAME.json and NAME.md. Either all three are replaced or none is.

    Args:
        record: The `environment` and the `program`. Absolute paths and passwords are left out of its command.
        directory: The folder, which is created if needed.
        name: The name of the files, without a suffix.

    Returns:
        The path of the HTML file.

    Raises:
        InputError: A file cannot be written, or exists and is not a report.
    """
    data = _with_header(record)
    report = schema.complete(data)
    return files.write_report(Path(directory, name), data, to_html(report), to_markdown(report))


def program_summary(record: Record, html_path: Path | None) -> str:
    """Return the lines that end a run: the share that ran fast, the time saved, and the report's path if it has one."""
    report = schema.complete(_with_header(record))
    found, counts = verdict(report), report["program"]["convolution_calls"]
    headline = f"{found.headline} ({_out_of(counts)})" if counts["total"] else found.headline
    lines = [f"{headline}.", found.detail, html_path and f"Report: {html_path}"]
    return terminal.join(f"autolayout: {line}" for line in lines if line)


def _with_header(record: Record) -> Record:
    program = {**record["program"], "command": wording.shareable(record["program"]["command"])}
    return {"format": schema.FORMAT, "kind": "program", **record, "program": program}


def verdict(report: Record) -> Statement:
    """Return the share of convolution calls that ran fast, and what that saved once planning is paid for."""
    program = report["program"]
    counts, net = program["convolution_calls"], _net_saving(program)
    if not counts["total"]:
        return Statement("No convolution ran inside a module", "There was nothing to speed up.", "plain")
    headline = f"{_share(counts)} of the convolution calls ran fast"
    planning = wording.seconds(program["planning_seconds"])
    if not counts["optimized"]:
        reasons = [row.reason for row in kind_rows(report) if row.reason]
        spent = f"Planning took {planning}." if program["planning_seconds"] else "Nothing was planned."
        return Statement(headline, " ".join([spent, *reasons[:1]]), "warning")
    if net is None:
        return Statement(headline, f"The time saved was not measured; planning took {planning}.", "plain")
    if net > 0:
        return Statement(headline, f"That saved about {wording.seconds(net)}, after {planning} of planning.", "good")
    detail = f"The run still took about {wording.seconds(-net)} longer, with {planning} of planning."
    return Statement(headline, detail, "warning")


def _net_saving(program: Record) -> float | None:
    return None if program["saved_seconds"] is None else program["saved_seconds"] - program["planning_seconds"]


def _share(counts: Record) -> str:
    return wording.fraction(counts["optimized"], counts["total"])


def _out_of(counts: Record) -> str:
    return f"{counts['optimized']:,} of {counts['total']:,}"


def figures(report: Record) -> list[Figure]:
    """Return the four figures that stand under the verdict."""
    program = report["program"]
    counts, net = program["convolution_calls"], _net_saving(program)
    if net is None:
        saving = Figure("Time saved", wording.NOT_MEASURED)
    else:
        label = "Time saved" if net >= 0 else "Time lost"
        saving = Figure(label, wording.seconds(abs(net)), "an estimate, with planning counted")
    return [
        Figure("Ran fast", _share(counts), f"{_out_of(counts)} convolution calls"),
        saving,
        Figure("Planning", wording.seconds(program["planning_seconds"]), "tracing, timing and verifying"),
        Figure("Whole run", wording.seconds(program["seconds"]), "planning included"),
    ]


def notices(report: Record) -> list[Statement]:
    """Return a warning if the program did not end well."""
    code = report["program"]["exit_code"]
    if not code:
        return []
    return [Statement(f"The program ended with exit code {code}", "The figures cover what ran until then.", "warning")]


def kind_rows(report: Record) -> list[KindRow]:
    """Return every kind of call of every model. Those that spent the most time in the model's own code come first."""
    rows = [_kind_row(model["name"], kind) for model in report["program"]["models"] for kind in model["kinds"]]
    return sorted(rows, key=lambda row: -row.slow_seconds)


def _kind_row(model: str, kind: Record) -> KindRow:
    slow = max(0, kind["calls"] - kind["optimized_calls"])
    weight = slow * (kind["speedup"] or 1)  # a slow call takes as long as `speedup` fast ones
    return KindRow(
        model=model,
        call=f"{kind['method']}({wording.shorten(kind['description'], 300)})",
        fast=f"{kind['optimized_calls']:,} of {kind['calls']:,}",
        time=wording.seconds(kind["seconds"]),
        speedup="" if kind["speedup"] is None else f"{kind['speedup']:.2f}x",
        planning=wording.seconds(kind["planning_seconds"]) if kind["planning_seconds"] else "",
        reason=wording.sentence(kind["reason"]),
        slow_seconds=(kind["seconds"] or 0) * weight / ((weight + kind["optimized_calls"]) or 1),
    )


def _untraced(report: Record) -> list[Record]:
    """Return the modules of all models that keep their Python code, each under its model's name."""
    return [
        {
            "module": ".".join(filter(None, (model["name"], entry["module"]))),
            "source": entry["source"],
            "reason": wording.sentence(entry["reason"]),
        }
        for model in report["program"]["models"]
        for entry in model["untraced"]
    ]


def _models(report: Record) -> list[tuple[str, str, str]]:
    """Return each model's name, share and counts, for a program with several. The busiest comes first."""
    models = sorted(report["program"]["models"], key=lambda model: -model["convolution_calls"]["total"])
    rows = [(each["name"], _share(each["convolution_calls"]), _out_of(each["convolution_calls"])) for each in models]
    return rows if len(rows) > 1 else []


def _command(report: Record) -> str:
    return shlex.join(["autolayout", "run", *report["program"]["command"]])


def to_html(report: Record) -> str:
    """Return the page of a completed record."""
    template = html.templates().get_template("program.html.j2")
    return template.render(
        name=summary.name(report),
        command=_command(report),
        environment=html.environment_facts(report),
        context=summary.machine(report),
        changes=report["changes"],
        verdict=verdict(report),
        figures=figures(report),
        notices=notices(report),
        models=_models(report),
        kinds=kind_rows(report),
        untraced=_untraced(report),
        max_rows=_HTML_ROWS,
    )


def to_markdown(report: Record) -> str:
    """Return the Markdown of a completed record."""
    code, prose = markdown.code, markdown.prose
    blocks = [
        f"## autolayout: {code(summary.name(report))}",
        *markdown.changes(report),
        markdown.bold(verdict(report)),
        " · ".join(map(markdown.escape, summary.machine(report))),
        markdown.figure_table(figures(report)),
        *(f"> {markdown.bold(notice)}" for notice in notices(report)),
    ]
    if models := [(code(name), markdown.escape(share), counts) for name, share, counts in _models(report)]:
        blocks += ["### Models", markdown.table(("Model", "Ran fast", "Convolution calls"), models, right=(1, 2))]
    kinds = [
        (f"{code(row.model)}<br>{code(row.call)}", row.fast, row.time, row.speedup, prose(row.reason))
        for row in kind_rows(report)
    ]
    if kinds:
        header = ("Call", "Ran fast", "Time", "Speed-up", "Why it stayed slow")
        blocks += ["### Kinds of call", markdown.table(header, kinds, right=(1, 2, 3))]
    if untraced := [(code(each["module"]), code(each["source"]), prose(each["reason"])) for each in _untraced(report)]:
        blocks += ["### Modules that keep their Python code", markdown.table(("Module", "Where", "Why"), untraced)]
    blocks.append(f"Made by {code(_command(report), 600)}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_text(report: Record) -> str:
    """Return a completed record for a terminal."""
    found = verdict(report)
    lines = terminal.changes(report)
    lines += [f"{summary.name(report)}: {found.headline}", *terminal.wrap(found.detail, "  "), ""]
    lines += terminal.table((figure.label, figure.value, figure.note) for figure in figures(report))
    lines += [f"  {notice.headline}. {notice.detail}" for notice in notices(report)]
    if models := _models(report):
        lines += ["", "Models", *terminal.table(models[: terminal.ROWS], right=(1,)), *terminal.more(models)]
    if kinds := kind_rows(report):
        lines += ["", "Kinds of call"]
    for row in kinds[: terminal.ROWS]:
        speedup = f", at {row.speedup}" if row.speedup else ""
        lines += [f"  {row.model}.{row.call}", f"      {row.fast} calls ran fast{speedup}; all took {row.time}"]
        lines += terminal.wrap(row.reason, "      ")
    lines += terminal.more(kinds)
    if untraced := _untraced(report):
        lines += ["", "Modules that keep their Python code"]
    for entry in untraced[: terminal.ROWS]:
        lines += [f"  {entry['module']}  {entry['source']}", *terminal.wrap(entry["reason"], "      ")]
    return terminal.join(lines + terminal.more(untraced))
