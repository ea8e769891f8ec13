"""The commands, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from autolayout import disk_cache
from autolayout.cli import arguments, script
from autolayout.errors import InputError
from autolayout.report import Report, check_writable, comparison, files, gate, markdown, schema, summary, terminal
from autolayout.report.wording import plural, printable, shareable

logger = logging.getLogger(__name__)
FINE, ERROR, GATE_FAILED, INTERRUPTED = 0, 1, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        argv: The arguments, without the program's name. The default is the process's own.

    Returns:
        The exit code. An error in the user's input is printed, not raised.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        args = arguments.parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.command == "run":
        return _run(args)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a legacy code page must not cost the user a report
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain("warning", message)
            if args.command == "show":
                return _show(args)
            if args.command == "check":
                return _check(args)
            if args.command == "cache":
                return _cache(args)
            with _log_shown() if args.verbose else contextlib.nullcontext():
                return _profile(args, argv)
    except (InputError, OSError) as error:
        _complain("error", error)
        return ERROR
    except KeyboardInterrupt:
        _complain("error", "interrupted")
        return INTERRUPTED


def _run(args: argparse.Namespace) -> int:
    """Run a program. Its own errors, exit code and streams are left alone."""
    try:
        start = script.prepare(args)
    except InputError as error:
        _complain("error", error)
        return ERROR
    return start()


class _LogFormatter(logging.Formatter):
    """Spells out the control characters in a log record, which quotes users' names and errors."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


@contextlib.contextmanager
def _log_shown() -> Iterator[None]:
    """Print all of autolayout's log on stderr, and the traceback of an error that ends the block."""
    package, handler = logging.getLogger("autolayout"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S"))
    level, propagate = package.level, package.propagate
    package.addHandler(handler)
    package.setLevel(logging.DEBUG)
    package.propagate = False  # a model's file may configure the root logger, which would print each line again
    try:
        yield
    except (InputError, OSError):
        logger.debug("the command failed", exc_info=True)
        raise
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
        package.propagate = propagate


def _profile(args: argparse.Namespace, argv: list[str]) -> int:
    target = os.path.join(args.out, args.name or _default_name(args))
    paths = files.report_paths(target)
    check_writable(target)
    baseline = Report.load(args.baseline) if args.baseline else None
    if args.trace:
        from autolayout.profiling.traces import trace_report

        report = Report(trace_report(os.path.expanduser(args.trace)))
    else:
        _check_model_files(args)
        from autolayout.cli.profile import optimize

        report = optimize(args)
    report = Report({**report.data, "command": shlex.join(["autolayout", *shareable(argv)])})
    if baseline is not None:
        report = report.compared_with(baseline)
    report.save(target)
    _append_to_step_summary(report.to_markdown())
    render = terminal.details if args.trace else terminal.verdict
    _print(render(schema.complete(report.data)))
    _print(printable(f"Wrote {paths.html}, with {paths.json.name} and {paths.markdown.name} beside it."), gap=True)
    return FINE


def _check_model_files(args: argparse.Namespace) -> None:
    """Raise InputError for the bad files that can be found without waiting for torch to import."""
    if args.weights and not Path(args.weights).expanduser().is_file():
        raise InputError(f"cannot read the weights {args.weights}: there is no such file")
    if args.plan and not Report.load(args.plan).data.get("plan"):
        raise InputError(f"{args.plan} holds no plan; give the report of a model, not of a trace")
    if args.tensorboard:
        try:
            check_writable(os.path.join(args.tensorboard, ".autolayout"))
        except InputError:
            raise InputError(
                f"cannot write traces into {args.tensorboard}; give --tensorboard another folder"
            ) from None


def _show(args: argparse.Namespace) -> int:
    report = Report.load(args.report)
    if args.baseline:
        report = report.compared_with(Report.load(args.baseline))
    if args.format == "text" and report.data.get("kind") == "program":
        if args.steps:
            raise InputError(f"{args.report} is the report of a program, which lists no steps; leave --steps out")
        _print(str(report))
    elif args.format == "text":
        render = terminal.steps if args.steps else terminal.details
        _print(render(schema.complete(report.data)))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # these are bound for a file, and the page declares UTF-8
        text = report.to_html() if args.format == "html" else report.to_markdown()
        _print(text.rstrip("\n"))
    return FINE


def _check(args: argparse.Namespace) -> int:
    report = schema.complete(Report.load(args.report).data)
    baseline = schema.complete(Report.load(args.baseline).data) if args.baseline else None
    result = gate.check(
        report,
        baseline,
        max_transpose_share=args.max_transpose_share,
        min_share=args.min_share,
        min_speedup=args.min_speedup,
        max_slowdown=args.max_slowdown,
        remaining_only=args.remaining_only,
        max_share_drop=args.max_share_drop,
        allow_skipped=args.allow_skipped,
    )
    figures = comparison.changed_figures(report, baseline) if baseline else []
    folded = Report({**report, "changes": None}).to_markdown()
    _append_to_step_summary(markdown.gate(result, summary.name(report), figures, folded))
    _print(terminal.gate(result))
    return GATE_FAILED if result.failures else FINE


def _cache(args: argparse.Namespace) -> int:
    folder, entries = disk_cache.folder(), disk_cache.entries()
    if folder is None:
        _print(f"The cache is off. Set {disk_cache.VARIABLE} to a folder to turn it on.")
        return FINE
    kinds = [entry.kind for entry in entries]
    contents = f"{plural(kinds.count(disk_cache.PLAN), 'plan')} and {plural(kinds.count(disk_cache.LAYER), 'layer')}"
    if args.clear:
        disk_cache.clear()
        _print(printable(f"Removed {contents} from {folder}."))
    else:
        size = f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} of at most {disk_cache.LIMIT_BYTES >> 20} MiB"
        _print(printable(f"{folder} holds {contents}, in {size}."))
    return FINE


def _default_name(args: argparse.Namespace) -> str:
    """Return the report's name, from the trace or from the model, its method and its mode."""
    if args.trace:
        file = os.path.basename(os.path.abspath(args.trace))
        parts = [re.sub(r"(\.(pt|trace|json|gz|csv|tsv))+$", "", file, flags=re.IGNORECASE), "trace"]
    else:
        parts = [re.split(r"[:/\\]", (args.model or "detector").rstrip("/\\"))[-1]]
        if args.method not in (None, "forward"):
            parts.append(args.method)
        if args.train:
            parts.append("train")
    return re.sub(r"[^\w.-]+", "-", "-".join(parts)).strip(".-") or "model"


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
    """Print an error or a warning on one line of stderr."""
    text = " ".join(line.strip() for line in str(message).split("\n") if line.strip())
    print(f"autolayout: {level}: {printable(text)}", file=sys.stderr)
