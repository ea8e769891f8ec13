"""Read the kernel summary that `nsys stats --report cuda_gpu_kern_sum --format csv` writes.

The table has one row for each kernel, with its number of runs and their time. It does not say what launched them.
"""

from __future__ import annotations

import csv
import functools
import itertools
import logging
import math
import re
import unicodedata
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
MAX_ROWS = 500_000
SUFFIXES = (".csv", ".tsv")
_HOW_TO_EXPORT = (
    "Write one with `nsys stats --report cuda_gpu_kern_sum --format csv --force-export true --force-overwrite true "
    "--output . REPORT.nsys-rep`."
)
_NOT_TEXT = {
    **dict.fromkeys((".nsys-rep", ".qdrep", ".sqlite"), f"a whole Nsight report, not its summary. {_HOW_TO_EXPORT}"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet. Save it as CSV and pass that."),
}
_DELIMITERS = ",;\t|"
_MAX_HEADER, _MAX_TITLE = 2000, 40  # characters
# Titles are compared in lower case, with only their letters, digits and percent signs. The first is today's.
_NAME, _COUNT = ("name", "kernelname"), ("instances",)
_MICROSECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), 1e-3),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microseconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e3),
    **dict.fromkeys(("s", "sec", "seconds"), 1e6),
}
_TIME_TITLE = re.compile(r"(?:total[\s_-]*)?time(?!s\b)[\s_(\[/-]*(?:in )?(?P<unit>.*?)[\s)\]:.*]*")
_UNIT_ABOVE = re.compile(r"\(((?:micro|milli|)seconds|[um]?s)\)\W*$", re.IGNORECASE | re.MULTILINE)
_PERCENT = ("time%",)
_TITLES = {*_NAME, *_COUNT, *_PERCENT, "count", "numcalls", "operation", "range"}  # of any table of nsys
_ALIGNED = re.compile(r"Total Time[ ()a-z]{0,20}  Instances  ")
_LINE = re.compile(r"^[ \t,;|]*[^\s,;|].*\n?", re.MULTILINE)  # with something in it
# What a spreadsheet leaves under Name in a row that it computes: nothing, a number or a label.
_NO_KERNEL = re.compile(r"[\d\W]*|(sum|average|mean|(.* )?(sub)?totals?|totals? [^<>:]*):?", re.IGNORECASE)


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
    unit: str  # of the times, as a key of _MICROSECONDS, or "" if the title has none


def is_table(path: Path) -> bool:
    """Return whether a file is meant for `read_summary`, by its suffix or by a header near its start."""
    start = _start(path).lstrip()
    if start.startswith("{") or not path.is_file():
        return False
    if path.suffix.lower() in (*SUFFIXES, *_NOT_TEXT):
        return True
    return _ALIGNED.search(start) is not None or _first_table(start) is not None


def read_summary(path: Path) -> list[SummaryRow]:
    """Return the kernels in a summary, as nsys wrote it or as a spreadsheet saved it.

    The text is UTF-8, or UTF-16 with a byte-order mark. Columns may come in any order and letter case. Titles, nsys's
    messages and other tables, and a row of sums are skipped. Percentages that add up to well over 100 are an error.

    Raises:
        NotATrace: The file holds no kernel summary.
        InputError: The summary is damaged or too large, or one of its numbers is ambiguous.
    """
    if what := _NOT_TEXT.get(path.suffix.lower()):
        raise NotATrace(f"{path} is {what}")
    header, lines = _kernel_table(path, _text(path))
    mark = decimal_mark(cell for line in lines for at, cell in enumerate(line.cells) if at != header.name)
    rows = _without_sums(path, {line.number: _row(path, header, line, mark) for line in lines})
    percent = sum(row.percent or 0 for row in rows)
    if percent > 110 + 0.05 * len(rows):  # each is rounded
        raise InputError(
            f"{path}: the percentages add up to {percent:.0f}, so some time is listed twice. "
            "Remove the rows of sums, and keep one summary in each file."
        )
    return rows


def _without_sums(path: Path, rows: dict[int, SummaryRow]) -> list[SummaryRow]:
    """Return the kernels among some rows, which are given by their line numbers."""
    kernels = {number: row for number, row in rows.items() if not _NO_KERNEL.fullmatch(row.name)}
    # A label can be in any language, so the costliest row is also judged by its figures.
    if len(kernels) > 1:
        number = max(reversed(kernels), key=lambda number: kernels[number].runs.time_us)
        if _is_their_sum(path, number, kernels):
            del kernels[number]
    whole, above = math.fsum(row.runs.time_us for row in kernels.values()), 0.0
    for number, row in rows.items():
        if number in kernels:
            above += row.runs.time_us
        elif not any(math.isclose(row.runs.time_us, time_us, rel_tol=1e-3) for time_us in (whole, above)):
            raise InputError(f"{path}, line {number}: the row names no kernel, and is not the sum of the others.")
    return list(kernels.values())


def _is_their_sum(path: Path, number: int, rows: dict[int, SummaryRow]) -> bool:
    """Return whether one row is the sum of the others, and not a kernel that takes half of the time."""
    row, others = rows[number], [other for at, other in rows.items() if at != number]
    rest = sum((other.runs for other in others), Total())
    if not rest.time_us or not math.isclose(row.runs.time_us, rest.time_us, rel_tol=1e-3):
        return False
    if row.percent is not None:
        return math.isclose(row.percent, 100, abs_tol=2) or math.isclose(row.percent, 1, abs_tol=0.02)
    if len(others) > 1 and row.runs.count == rest.count:
        return True
    if len(others) > 1 and number == max(rows):  # nsys lists the costliest kernel first
        raise InputError(
            f"{path}, line {number}: '{row.name:.40}' takes as long as all rows above it, so it may be their sum. "
            "Remove it if it is, and otherwise move it to the top."
        )
    return False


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
            return _decoded(next(EventStream(path).text()))
    except (OSError, EOFError, zlib.error) as error:
        swallowed(logger, error, f"looking at the start of {path}")
    return ""


def _text(path: Path) -> str:
    data = bytearray()
    try:
        for piece in EventStream(path).text():
            data += piece
            if len(data) > MAX_BYTES:
                limit = f"{MAX_BYTES // 2**20} MiB"
                raise NotATrace(f"{path} is larger than {limit}, so it is no kernel summary. {_HOW_TO_EXPORT}")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return _decoded(data)


def _decoded(data: bytes | bytearray) -> str:
    text = data.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@functools.lru_cache(256)
def _key(title: str) -> str:
    return re.sub(r"[^\w%]|_", "", _folded(title))


def _folded(title: str) -> str:
    return unicodedata.normalize("NFKC", title).casefold()


def _time_unit(title: str) -> str | None:
    """Return the unit in the title of a column of times, as it is spelled. None for any other title."""
    match = _TIME_TITLE.fullmatch(_folded(title)) if len(title) <= _MAX_TITLE else None
    if not match or "%" in match["unit"] or (not match["unit"] and _key(title) == "time"):
        return None
    return match["unit"]


def _is_header(cells: Sequence[str]) -> bool:
    titles = {"time" if _time_unit(cell) is not None else _key(cell) for cell in cells if len(cell) <= _MAX_TITLE}
    return len(titles & {*_TITLES, "time"}) >= 2


def _first_table(text: str) -> tuple[int, str] | None:
    """Return where the first header with a column of instances starts, and its delimiter."""
    for match in itertools.islice(re.finditer(r"(?i)instances.*", text), 1000):
        start = text.rfind("\n", 0, match.start()) + 1
        line = text[start : match.end()]
        if len(line) > _MAX_HEADER or line.lstrip().startswith(("{", "[")):
            continue
        for delimiter in _DELIMITERS:
            if _is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return start, delimiter
    return None


def _split(path: Path, text: str, start: int, delimiter: str) -> Iterator[_Line]:
    """Yield the rows from `start` on, without their blank cells at the end. Empty rows and notes are left out."""
    read: list[tuple[int, str]] = []  # the numbered lines of the current row

    def lines() -> Iterator[str]:
        number, counted = 1, 0
        for match in _LINE.finditer(text, start):
            number, counted = number + text.count("\n", counted, match.start()), match.start()
            read.append((number, match[0]))
            yield match[0]

    try:
        for row in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            first = read[0][0]
            if sum(line.count('"') for _, line in read) % 2:
                raise InputError(f"{path}, line {first} ends inside quotes, so it is cut short. Export it again.")
            read.clear()
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) >= 3 or any(cell[:1].isdigit() for cell in cells):
                yield _Line(first, cells)
    except csv.Error as error:
        raise InputError(f"{path}, line {read[0][0]} cannot be read as CSV: {error}.") from None


def _header(path: Path, line: _Line) -> _Header | None:
    """Return where the columns are, or None if this is the header of another table."""
    keys = [_key(title) for title in line.cells]
    name, count, percent = ([at for at, key in enumerate(keys) if key in known] for known in (_NAME, _COUNT, _PERCENT))
    units = {at: unit for at, title in enumerate(line.cells) if (unit := _time_unit(title)) is not None}
    if not (name and count and units):
        return None
    time = [at for at, unit in units.items() if not unit or unit in _MICROSECONDS]
    if not time:
        raise InputError(
            f"{path}, line {line.number}: the unit in '{line.cells[min(units)]}' is not known. "
            "Write it as ns, us, ms or s, or pass the file as nsys wrote it."
        )
    for positions in (name, count, time):
        if len(positions) > 1:
            titles = " and ".join(f"'{line.cells[at]}'" for at in positions)
            raise InputError(f"{path}, line {line.number}: the columns {titles} are ambiguous. Keep one of them.")
    return _Header(line.cells, name[0], count[0], time[0], next(iter(percent), None), units[time[0]])


def _kernel_table(path: Path, text: str) -> tuple[_Header, list[_Line]]:
    """Return the header and the rows of the kernel table. nsys may have printed other tables before and after it."""
    first = _first_table(text)
    if first is None:
        raise _not_a_summary(path, text)
    found, current = None, None
    rows: list[_Line] = []
    tables: dict[str, int] = {}  # the line of the header that each kernel stands under
    for line in _split(path, text, *first):
        if found is not None and line.cells == found.titles:
            current, table = found, line.number
        elif _is_header(line.cells):
            current = _header(path, line)
            found, table = found or current, line.number
        elif current is not None:
            name = "".join(line.cells[current.name : current.name + 1])
            if current != found or tables.setdefault(name, table) != table:
                raise InputError(f"{path}, line {line.number} is in a second kernel summary. Keep one in each file.")
            rows.append(line)
            if len(rows) > MAX_ROWS:
                raise NotATrace(f"{path} has over {MAX_ROWS:,} rows, so it is no kernel summary. {_HOW_TO_EXPORT}")
    if found is None:
        raise _not_a_summary(path, text)
    # Older versions give no unit in the title. They count nanoseconds, and may say so above the table.
    if not found.unit and (above := _UNIT_ABOVE.search(text[max(0, first[0] - _MAX_HEADER) : first[0]])):
        raise InputError(f"{path} mentions '{above[1]}' above its table. Put the unit into the title of the times.")
    return found, rows


def _not_a_summary(path: Path, text: str) -> NotATrace:
    lines = [match[0] for match in itertools.islice(_LINE.finditer(text), 100)]
    if not lines:
        cause = "it is empty"
    elif "does not contain CUDA kernel data" in text:
        cause = "nsys found no CUDA kernels in its report"
    elif _ALIGNED.search(text):
        cause = "its columns are aligned with spaces, as nsys prints them without `--format csv`"
    else:
        header = next((line for line in lines if "total time" in line.lower()), lines[0])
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

    scale = _MICROSECONDS[header.unit or "ns"]
    time = number(header.time, whole=scale == _MICROSECONDS["ns"])
    if not header.unit and not time.is_integer():
        raise InputError(
            f"{where}: '{cells[header.time]}' cannot be nanoseconds. Put its unit into the column's title."
        )
    time_us = time * scale
    if _NO_KERNEL.fullmatch(name):
        return SummaryRow(name, Total(0, time_us), None)
    count = number(header.count, whole=True)
    if not count.is_integer():
        raise InputError(f"{where}: '{cells[header.count]}' under {header.titles[header.count]} is no whole number.")
    percent = None
    if header.percent is not None and re.fullmatch(r"[0-9]+([.,][0-9]+)? ?%?", cells[header.percent]):
        percent = float(cells[header.percent].rstrip(" %").replace(",", "."))
    return SummaryRow(name, Total(int(count), time_us), percent)
