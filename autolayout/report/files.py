"""Read a report's JSON, and write its three files atomically."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from autolayout.errors import InputError
from autolayout.report import schema

# A report of 2,000 layers takes a few MB. Anything far larger is a trace or a checkpoint given by mistake.
MAX_BYTES = 200 * 2**20
# Parsing takes many times a file's size in memory, so a file larger than this must start like a report.
_HEAD_BYTES = 4 * 2**20
_SUFFIXES = (".html", ".json", ".md")
# How each file of a report starts. The JSON's other forms are with its keys sorted.
_STARTS = {
    ".html": re.compile(r"<!doctype html>.{,1000}<title>[^<]*: autolayout report</title>", re.DOTALL | re.IGNORECASE),
    ".md": re.compile(r"## autolayout: (`[^`\n]*`|<code>.*</code>|)(\s+\*\*|\. (Check|Nothing was checked))"),
    ".json": re.compile(
        r'\{\s*("format"\s*:\s*\d+\s*,\s*"kind"\s*:\s*"(optimize|profile|trace|program)"'
        r'|"after"\s*:\s*(null\s*,\s*"before"\s*:\s*)?\{\s*"copies"'
        r'|.{,100000}?"format"\s*:\s*\d+\s*,\s*"kind"\s*:\s*"program")',
        re.DOTALL,
    ),
}


class ReportPaths(NamedTuple):
    """The three files of a report."""

    html: Path
    json: Path
    markdown: Path


def report_paths(path: str | os.PathLike[str]) -> ReportPaths:
    """Return the three files of a report, given one of them or their stem.

    Other dots are part of the name, as in `resnet50.a1_in1k`. Raises InputError if the path has no file name.
    """
    text = os.path.expanduser(path)
    if os.path.basename(text) in ("", ".", ".."):
        example = os.path.join(text, "model.html")
        raise InputError(f"the report path '{text}' has no file name; give one, such as {example}")
    stem, suffix = os.path.splitext(text)
    if suffix.lower() not in _SUFFIXES:
        stem, suffix = text, ""
    return ReportPaths(*(Path(text if suffix.lower() == each else stem + each) for each in _SUFFIXES))


def read_json(path: str | os.PathLike[str]) -> Any:
    """Return the value in a JSON file. Raises InputError if it cannot be read, or is plainly not a report."""
    file = Path(os.path.expanduser(path))
    if file.suffix.lower() in (".html", ".md"):
        raise InputError(f"{path} is a rendering of a report; give the JSON beside it, {file.with_suffix('.json')}")
    try:
        with file.open("rb") as stream:
            raw = stream.read(_HEAD_BYTES)
            if stream.peek(1):
                if not _starts_like_a_report(raw, ".json"):
                    raise InputError(f"{path} is not an autolayout report. {_TRACE_HINT}")
                raw += stream.read(MAX_BYTES)
    except OSError as error:
        raise InputError(f"cannot read the report {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES or raw.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is not an autolayout report. {_TRACE_HINT}")
    if not raw.strip():
        raise InputError(f"{path} is empty; run `autolayout profile` to write the report again")
    try:
        data = json.loads(raw)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a JSON report: it is not UTF-8 or UTF-16 text") from None
    except RecursionError:
        raise InputError(f"{path} is not an autolayout report: it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is truncated or is not JSON: {error}") from None
    if isinstance(data, dict) and "traceEvents" in data:
        raise InputError(f"{path} is not an autolayout report. {_TRACE_HINT}")
    return data


_TRACE_HINT = "To make one from a profiler trace, run `autolayout profile --trace FILE`"


def _starts_like_a_report(head: bytes, suffix: str) -> bool:
    return bool(_STARTS[suffix].match(head.decode(json.detect_encoding(head), "replace").lstrip()))


def _may_replace(target: Path, suffix: str) -> bool:
    """Return whether a file is empty or belongs to a report, which may be damaged or saved again by an editor."""
    with target.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if not head or _starts_like_a_report(head, suffix):
        return True
    try:
        schema.complete(json.loads(head))
    except (ValueError, RecursionError):
        return False
    return suffix == ".json"


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise InputError if `Report.save(path)` could not succeed. Leaves nothing behind."""
    for file in report_paths(path):
        try:
            target = _target(file)
            folder = next(parent for parent in target.parents if parent.exists())
            if not folder.is_dir():
                raise InputError(f"cannot write {file}: {folder} is a file, not a folder")
            # Try it in a scratch folder: permission bits say nothing of read-only mounts or overlong names.
            with tempfile.TemporaryDirectory(dir=folder, prefix=".autolayout-") as scratch:
                probe = scratch / target.relative_to(folder)
                probe.parent.mkdir(parents=True, exist_ok=True)
                probe.touch()
        except OSError as error:
            raise _unwritable(file, error) from None


def write_report(path: str | os.PathLike[str], data: schema.Record, html: str, markdown: str) -> Path:
    """Write a record and its two renderings, and return the HTML's path. Raises InputError."""
    paths = report_paths(path)
    record = json.dumps(_without_nan(data), indent=1, ensure_ascii=False) + "\n"
    _write_together({paths.html: html, paths.markdown: markdown, paths.json: record})
    return paths.html


def _without_nan(value: Any) -> Any:
    """Return a value with null for each NaN and infinity, which JSON does not allow."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_nan(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _write_together(contents: dict[Path, str]) -> None:
    """Write files that belong together.

    Raises:
        InputError: One cannot be written. The previous files are then left as they were.
    """
    with contextlib.ExitStack() as cleanup:
        staged = []
        try:
            for file, text in contents.items():
                target = _target(file)
                target.parent.mkdir(parents=True, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=".autolayout-")
                new = Path(cleanup.enter_context(scratch), "new")
                # A file name that is not valid UTF-8 reaches us as lone surrogates.
                new.write_bytes(text.encode("utf-8", "backslashreplace"))
                if target.exists():
                    shutil.copy2(target, new.with_name("old"))
                    shutil.copymode(target, new)
                staged.append((file, new, target))
            with contextlib.ExitStack() as undo:
                for file, new, target in staged:  # noqa: B007 (`file` names the failure below)
                    os.replace(new, target)
                    undo.callback(_restore, new.with_name("old"), target)
                undo.pop_all()
        except OSError as error:
            raise _unwritable(file, error) from None


def _target(file: Path) -> Path:
    """Return the file that a path's symbolic links lead to. Renaming onto a link would replace the link.

    Raises:
        InputError: Something other than a report is there.
    """
    target = Path(os.path.realpath(file))
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {file}: it exists and is not a file; choose another name")
    if target.exists() and not _may_replace(target, file.suffix.lower()):
        raise InputError(f"cannot write {file}: it exists and is not a report; choose another name, or move that file")
    return target


def _restore(old: Path, target: Path) -> None:
    if old.exists():
        os.replace(old, target)
    else:
        target.unlink()


def _unwritable(file: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {file}: {error.strerror or error}; choose another folder or name")
