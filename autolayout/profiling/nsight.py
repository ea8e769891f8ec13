"""Read the kernel summary that `nsys stats --report cuda_gpu_kern_sum --format csv` writes.

The table has one row for each kernel, with its number of runs and their time. It does not say what launched them.
"""

from __future__ import annotations

import csv
import io
import logging
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autolayout.errors import InputError, swallowed
from autolayout.profiling.kernel_names import Kind, classify
from autolayout.profiling.records import LayoutKernel, Profile, Total
from autolayout.profiling.stream import EventStream, NotATrace
from autolayout.profiling.table_numbers import BadNumber, decimal_mark, read_number

logger = logging.getLogger(__name__)
MAX_BYTES = 32 * 2**20
SUFFIXES = (".csv", ".tsv")
_HOW_TO_EXPORT = "Write one with `nsys stats --report cuda_gpu_kern_sum --format csv --output . REPORT.nsys-rep`."
_NOT_TEXT = {
    **dict.fromkeys((".nsys-rep", ".qdrep", ".sqlite"), f"a whole Nsight report, not its summary. {_HOW_TO_EXPORT}"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet. Save it as CSV and pass that."),
}
_DELIMITERS = ",;\t|"
_MAX_HEADER = 2000  # characters
# Titles are compared in lower case, with only their letters, digits and percent signs. The first is today's.
_NAME, _COUNT = ("name", "kernelname"), ("instances",)
_MICROSECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), 1e-3),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microseconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e3),
    **dict.fromkeys(("s", "sec", "seconds"), 1e6),
}
_TIME = {title + unit: scale for title in ("totaltime", "time") for unit, scale in _MICROSECONDS.items()}
_TIME["totaltime"] = _MICROSECONDS["ns"]  # older versions name the unit above the table
_PERCENT = ("time%",)
_TITLES = {*_NAME, *_COUNT, *_TIME, *_PERCENT, "count", "numcalls", "operation", "range"}  # of any table of nsys
_ALIGNED = re.compile(r"Total Time[ ()a-z]{0,20}  Instances  ")
_SUM_ROW = re.compile(r"((grand|sub) ?)?(totals?|sum)?:?", re.IGNORECASE)


class SummaryRow(NamedTuple):
    """One kernel: its full name, its runs, and its share in percent if the table gives that."""

    name: str
    runs: Total
    percent: float | None


class _Line(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class _Header:
    """The titles of the kernel table, and the positions of the columns that are read."""

    titles: list[str]
    name: int
    count: int
    time: int
    percent: int | None


def is_table(path: Path) -> bool:
    """Return whether a file is meant for `read_summary`, by its suffix or by a header near its start."""
    start = _start(path).lstrip()
    if start.startswith("{") or not path.is_file():
        return False
    if path.suffix.lower() in (*SUFFIXES, *_NOT_TEXT):
        return True
    return _ALIGNED.search(start) is not None or _first_table(start.splitlines()) is not None


def read_summary(path: Path) -> list[SummaryRow]:
    """Return the kernels in a summary, as nsys wrote it or as a spreadsheet saved it.

    Raises:
        NotATrace: The file holds no kernel summary.
        InputError: The summary is damaged or too large, or one of its numbers is ambiguous.
    """
    if what := _NOT_TEXT.get(path.suffix.lower()):
        raise NotATrace(f"{path} is {what}")
    header, lines = _kernel_table(path, _lines(path))
    mark = decimal_mark(cell for line in lines for at, cell in enumerate(line.cells) if at != header.name)
    rows: list[SummaryRow] = []
    for line in lines:
        row = _row(path, header, line, mark)
        if not _SUM_ROW.fullmatch(row.name):
            rows.append(row)
        elif not math.isclose(row.runs.time_us, math.fsum(other.runs.time_us for other in rows), rel_tol=1e-3):
            raise InputError(f"{path}, line {line.number}: the row names no kernel, and is not the sum of those above.")
    return rows


def summary_profile(rows: Sequence[SummaryRow]) -> Profile:
    """Return the profile of a summary. It has no operators, owners or copies."""
    kernels = sum((row.runs for row in rows), Total())
    if not kernels.count:
        return Profile("the summary lists no GPU kernels")
    layout: dict[Kind, list[LayoutKernel]] = {"transpose": [], "other_layout": []}
    for row in rows:
        if found := classify(row.name):
            kind, name = found
            layout[kind].append(LayoutKernel(name, row.runs.time_us, count=row.runs.count))
    return Profile(kernels=kernels, transposes=tuple(layout["transpose"]), other_layout=tuple(layout["other_layout"]))


def listed_percent(rows: Sequence[SummaryRow]) -> float | None:
    """Return the rows' share of all kernel time if the percentages show that rows are missing, and otherwise None."""
    shares = [row.percent for row in rows if row.percent is not None]
    # nsys rounds each share to a tenth, and a spreadsheet may store them as fractions of 1.
    if not rows or len(shares) < len(rows) or math.isclose(sum(shares), 1, abs_tol=0.02):
        return None
    return sum(shares) if sum(shares) < 99 - 0.1 * len(rows) else None


def _start(path: Path) -> str:
    """Return the first piece of a file's text, or nothing if it cannot be read. The readers then say why."""
    try:
        if path.is_file():
            return next(EventStream(path).text()).decode(errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        swallowed(logger, error, f"looking at the start of {path}")
    return ""


def _lines(path: Path) -> list[str]:
    data = bytearray()
    try:
        for piece in EventStream(path).text():
            data += piece
            if len(data) > MAX_BYTES:
                limit = f"{MAX_BYTES // 2**20} MiB"
                raise NotATrace(f"{path} is larger than {limit}, so it is no kernel summary. {_HOW_TO_EXPORT}")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return list(io.StringIO(data.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}"), newline=None))


def _key(title: str) -> str:
    return re.sub(r"[^\w%]|_", "", title.casefold())


def _is_header(cells: Sequence[str]) -> bool:
    return len(_TITLES.intersection(map(_key, cells))) >= 2


def _first_table(lines: Sequence[str]) -> tuple[int, str] | None:
    """Return the index and the delimiter of the first line that is the header of one of nsys's tables."""
    for index, line in enumerate(lines):
        if len(line) > _MAX_HEADER or line.lstrip().startswith(("{", "[")) or "\0" in line:
            continue
        if re.search("time|instances", line, re.IGNORECASE):
            for delimiter in _DELIMITERS:
                if _is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                    return index, delimiter
    return None


def _split(path: Path, lines: Sequence[str], start: int, delimiter: str) -> Iterator[_Line]:
    """Yield the rows from `start` on, without their blank cells at the end. Empty rows and notes are left out."""
    reader, end = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), start
    try:
        for row in reader:
            first, end = end, start + reader.line_num
            if "".join(lines[first:end]).count('"') % 2:
                raise InputError(f"{path}, line {first + 1} ends inside quotes, so it is cut short. Export it again.")
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) >= 3 or any(cell[:1].isdigit() for cell in cells):
                yield _Line(first + 1, cells)
    except csv.Error as error:
        raise InputError(f"{path}, line {end + 1} cannot be read as CSV: {error}.") from None


def _header(path: Path, line: _Line) -> _Header | None:
    """Return where the columns are, or None if this is the header of another table."""
    keys = [_key(title) for title in line.cells]
    name, count, time, percent = (
        [at for at, key in enumerate(keys) if key in known] for known in (_NAME, _COUNT, _TIME, _PERCENT)
    )
    if not (name and count and time):
        return None
    for positions in (name, count, time):
        if len(positions) > 1:
            titles = " and ".join(f"'{line.cells[at]}'" for at in positions)
            raise InputError(f"{path}, line {line.number}: the columns {titles} are ambiguous. Keep one of them.")
    return _Header(line.cells, name[0], count[0], time[0], next(iter(percent), None))


def _kernel_table(path: Path, lines: Sequence[str]) -> tuple[_Header, list[_Line]]:
    """Return the header and the rows of the kernel table. nsys may have printed other tables before and after it."""
    first = _first_table(lines)
    if first is None:
        raise _not_a_summary(path, lines, next((line for line in lines if line.strip()), ""))
    found, current = None, None
    rows: list[_Line] = []
    earlier: set[str] = set()  # the kernels above the last header
    for line in _split(path, lines, *first):
        if _is_header(line.cells):
            current = _header(path, line)
            found = found or current
            if found is not None:
                earlier = {name for row in rows for name in row.cells[found.name : found.name + 1]}
        elif current is not None:
            if current != found or earlier.intersection(line.cells):
                raise InputError(f"{path}, line {line.number} is in a second kernel summary. Keep one in each file.")
            rows.append(line)
    if found is None:
        raise _not_a_summary(path, lines, lines[first[0]])
    return found, rows


def _not_a_summary(path: Path, lines: Sequence[str], header: str) -> NotATrace:
    if not header:
        cause = "it is empty"
    elif any("does not contain CUDA kernel data" in line for line in lines):
        cause = "nsys found no CUDA kernels in its report"
    elif any(map(_ALIGNED.search, lines)):
        cause = "its columns are aligned with spaces, as nsys prints them without `--format csv`"
    else:
        cause = f"it needs the columns Total Time (ns), Instances and Name, and its header is '{header.strip():.160}'"
    return NotATrace(f"{path} is not an Nsight kernel summary in CSV: {cause}. {_HOW_TO_EXPORT}")


def _row(path: Path, header: _Header, line: _Line, mark: str | None) -> SummaryRow:
    where, width = f"{path}, line {line.number}", len(header.titles)
    if len(line.cells) > width:
        raise InputError(
            f"{where} has {len(line.cells)} cells under {width} columns. "
            "Put quotes around each name or number that holds the delimiter."
        )
    cells = line.cells + [""] * (width - len(line.cells))
    name = cells[header.name]

    def number(position: int, whole: bool) -> float:
        try:
            return read_number(cells[position], mark, whole)
        except BadNumber as error:
            raise InputError(f"{where}: '{cells[position]:.40}' under {header.titles[position]} {error}.") from None

    scale = _TIME[_key(header.titles[header.time])]
    time_us = number(header.time, whole=scale == _MICROSECONDS["ns"]) * scale
    if _SUM_ROW.fullmatch(name):
        return SummaryRow(name, Total(0, time_us), None)
    count = number(header.count, whole=True)
    if not count.is_integer():
        raise InputError(f"{where}: '{cells[header.count]}' under {header.titles[header.count]} is no whole number.")
    percent = None
    if header.percent is not None and re.fullmatch(r"[0-9]+([.,][0-9]+)? ?%?", cells[header.percent]):
        percent = float(cells[header.percent].rstrip(" %").replace(",", "."))
    return SummaryRow(name, Total(int(count), time_us), percent)
