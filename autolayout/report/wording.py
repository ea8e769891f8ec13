"""How figures and names are spelled, the same in every rendering."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from autolayout.report.schema import Record

NOT_MEASURED = "not measured"
TRENDS = {"good": " (better)", "plain": "", "warning": " (worse)"}  # after a figure that changed, by its tone
# Controls move a terminal's cursor, format characters reorder text, and separators end a Markdown table's row.
_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_SECRET_FLAG = re.compile(r"(.*[-_.+])?(token|password|passwd|secret|(api|access|secret)[-_]?key)", re.IGNORECASE)


def printable(text: str) -> str:
    """Return the text on one line, with invisible characters spelled out."""
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _INVISIBLE else char for char in text)


def shorten(text: str, width: int) -> str:
    """Cut the middle out of a long text. Module paths and kernel names differ at both ends."""
    if len(text) <= width:
        return text
    head = (width - 1) // 2
    return f"{text[:head]}…{text[head + 1 - width :]}"


def duration(time_us: float | None) -> str:
    """Return a time with three digits and a fitting unit."""
    if time_us is None:
        return NOT_MEASURED
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if time_us >= 0.9995 * scale:
            return f"{_three_digits(time_us / scale)} {unit}"
    return f"{_three_digits(time_us)} µs"


def size(count: int | None) -> str:
    """Return a number of bytes with three digits and a fitting unit."""
    if count is None:
        return NOT_MEASURED
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count} B" if count else "none"


def _three_digits(value: float) -> str:
    if value >= 99.95 or value == 0:
        return f"{value:,.0f}"
    if value >= 9.995:
        return f"{value:.1f}"
    return f"{value:.2f}"


def percent(value: float | None) -> str:
    """Return a percentage that never rounds a positive value to zero."""
    if value is None:
        return NOT_MEASURED
    return "<0.1%" if 0 < value < 0.05 else f"{value:.1f}%"


def fraction(part: int, whole: int) -> str:
    """Return one count as a percentage of another. Only all of it reads 100%."""
    if not whole:
        return NOT_MEASURED
    if part in (0, whole):
        return f"{100 * part // whole}%"
    return percent(min(100 * part / whole, 99.9))


def seconds(value: float | None) -> str:
    """Return a time in seconds with three digits and a fitting unit."""
    return "0 s" if value == 0 else duration(None if value is None else value * 1e6)


def interval(ratio: Record) -> str:
    """Return a ratio's confidence interval in words."""
    return f"95% interval {ratio['low']:.2f} to {ratio['high']:.2f}"


def stat(value: Record | None) -> str:
    """Return a count with its time, as in `65 (3.80 ms)`."""
    if value is None:
        return NOT_MEASURED
    return f"{value['count']:,} ({duration(value['time_us'])})" if value["count"] else "0"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 layer` and `2 layout copies`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun[:-1]}ies" if noun.endswith("py") else f"{count:,} {noun}s"


def some(names: Sequence[str], most: int = 5) -> str:
    """Return the first few names, and how many more there are."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def sentence(text: str) -> str:
    """Return the text as a sentence. Its first word gets a capital only where it cannot be a name."""
    if not text:
        return ""
    first = text.split(" ", 1)[0].rstrip(":,")
    if first.isalpha() and first.islower() and first not in ("autolayout", "torch"):
        text = text[0].upper() + text[1:]
    return text if text[-1] in ".!?" else text + "."


def module(path: str) -> str:
    """Return a module's path, or a name for the root, whose path is empty."""
    return path or "(root)"


def shape(dimensions: list[int] | None) -> str:
    """Return a shape as in `4x3x224x224`."""
    if dimensions is None:
        return ""
    return "x".join(map(str, dimensions)) or "scalar"


def location(source: Record | None) -> str:
    """Return a source's file and line."""
    if not source:
        return ""
    return source["file"] if source["line"] is None else f"{source['file']}:{source['line']}"


def shareable(command: Sequence[str]) -> list[str]:
    """Return a command's arguments without absolute paths and passwords, because reports are committed and shared."""
    arguments = []
    for previous, argument in zip(["", *command], command, strict=False):
        name, equals, _ = argument.partition("=")
        if previous.startswith("-") and _SECRET_FLAG.fullmatch(previous) and not argument.startswith("--"):
            arguments.append("***")
        elif equals and _SECRET_FLAG.fullmatch(name):
            arguments.append(f"{name}=***")
        else:
            arguments.append(_relative(argument))
    return arguments


def _relative(argument: str) -> str:
    prefix = re.match(r"[\w.+-]+=|hf:|", argument)
    assert prefix  # the last alternative matches anything
    path = Path(argument[prefix.end() :])
    if not path.is_absolute():
        return argument
    if path.is_relative_to(Path.cwd()):
        return prefix.group() + path.relative_to(Path.cwd()).as_posix()
    return prefix.group() + path.name
