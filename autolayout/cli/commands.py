"""The three commands, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import argparse
import io
import os
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from autolayout.cli import arguments
from autolayout.errors import InputError
from autolayout.report import Report, check_writable, files, gate, markdown, schema, terminal
from autolayout.report.wording import printable

FINE, ERROR, GATE_FAILED, INTERRUPTED = 0, 1, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    argv = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a legacy code page must not cost the user a report
    try:
        args = arguments.parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain("warning", message)
            if args.command == "profile":
                return _profile(args, argv)
            return _show(args) if args.command == "show" else _check(args)
    except (InputError, OSError) as error:
        _complain("error", error)
        return ERROR
    except KeyboardInterrupt:
        _complain("error", "interrupted")
        return INTERRUPTED


def _profile(args: argparse.Namespace, argv: list[str]) -> int:
    target = os.path.join(args.out, args.name or _default_name(args))
    paths = files.report_paths(target)
    check_writable(target)
    if args.trace:
        from autolayout.profiling.traces import trace_report

        trace = os.path.expanduser(args.trace)
        if os.path.realpath(trace) == os.path.realpath(paths.json):
            raise InputError(f"the report would overwrite the trace {args.trace}; choose another --name or --out")
        report = Report(trace_report(trace))
    else:
        _check_model_files(args)
        from autolayout.cli.run import optimize

        report = optimize(args)
    report = Report({**report.data, "command": shlex.join(["autolayout", *map(_portable, argv)])})
    report.save(target)
    _append_to_step_summary(report.to_markdown())
    _print(terminal.details(schema.complete(report.data)) if args.trace else str(report))
    _print(printable(f"Wrote {paths.html}, with {paths.json.name} and {paths.markdown.name} beside it."), gap=True)
    return FINE


def _check_model_files(args: argparse.Namespace) -> None:
    """What can be refused without waiting for torch to import."""
    if args.weights and not Path(args.weights).expanduser().is_file():
        raise InputError(f"cannot read the weights {args.weights}: there is no such file")
    if args.plan and not Report.load(args.plan).data.get("plan"):
        raise InputError(f"{args.plan} holds no plan; give the report of a model, not of a trace")
    if args.tensorboard:
        try:
            check_writable(os.path.join(args.tensorboard, "trace"))
        except InputError:
            raise InputError(
                f"cannot write traces into {args.tensorboard}; give --tensorboard another folder"
            ) from None


def _show(args: argparse.Namespace) -> int:
    report = Report.load(args.report)
    if args.format == "text":
        _print((terminal.steps if args.steps else terminal.details)(schema.complete(report.data)))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # these are bound for a file, and the page declares UTF-8
        _print((report.to_html() if args.format == "html" else report.to_markdown()).rstrip("\n"))
    return FINE


def _check(args: argparse.Namespace) -> int:
    report = schema.complete(Report.load(args.report).data)
    outcome = gate.check(
        report,
        schema.complete(Report.load(args.baseline).data) if args.baseline else None,
        max_transpose_share=args.max_transpose_share,
        min_speedup=args.min_speedup,
        max_slowdown=args.max_slowdown,
    )
    _append_to_step_summary(markdown.gate(outcome, report))
    _print(terminal.gate(outcome))
    return GATE_FAILED if outcome.failures else FINE


def _default_name(args: argparse.Namespace) -> str:
    if args.trace:
        stem = re.sub(
            r"(\.(pt|trace|json|gz))+$", "", os.path.basename(os.path.abspath(args.trace)), flags=re.IGNORECASE
        )
        name = f"{stem}-trace"
    else:
        name = re.split(r"[:/\\]", (args.model or "detector").rstrip("/\\"))[-1] + "-train" * args.train
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"


def _portable(argument: str) -> str:
    """An argument with no absolute path in it: reports are committed and shared."""
    prefix = re.match(r"--[\w-]+=|hf:|", argument)
    assert prefix  # the last alternative matches anything
    path = Path(argument[prefix.end() :])
    if not path.is_absolute():
        return argument
    return prefix.group() + (path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name)


def _append_to_step_summary(text: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(f"\n{text}")
        except OSError as error:
            _complain("warning", f"cannot append to GITHUB_STEP_SUMMARY ({path}): {error.strerror}")


def _print(text: str, gap: bool = False) -> None:
    try:
        print("\n" * gap + text, flush=True)
    except BrokenPipeError:
        # `| head` has seen enough. Keep the exit code, and stop Python from failing again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _complain(level: str, message: object) -> None:
    text = " ".join(line.strip() for line in str(message).split("\n") if line.strip())
    print(f"autolayout: {level}: {printable(text)}", file=sys.stderr)
