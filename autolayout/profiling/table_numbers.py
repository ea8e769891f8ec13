"""Read the numbers in a table that a spreadsheet may have saved with its locale's separators.

The decimal mark is a point or a comma. Thousands may be separated by commas, points, spaces or apostrophes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

_MARKS = {".": "point", ",": "comma"}
_LARGEST = 1e20  # past this a value is no time or count, and a sum of such values could overflow


def _pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    # Groups of two digits before the last three are the Indian style.
    separator = f"[{thousands_mark}'\N{RIGHT SINGLE QUOTATION MARK}\\s]"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}}"
    return re.compile(rf"\+?({whole})(?:[{decimal_mark}]([0-9]+))?([eE][-+]?[0-9]{{1,2}})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class BadNumber(ValueError):
    """A cell holds no number, or could be read as two. The message continues a sentence about the cell."""


def _readings(text: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark with which it is a number."""
    found = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text):
            whole, fraction, exponent = match.groups("")
            found[mark] = float(f"{re.sub('[^0-9]', '', whole)}.{fraction}{exponent}")
    return found


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that some cells show, as `12,5` and `1.234.567` do. None if they show neither or both."""
    marks: set[str] = set()
    for cell in cells:
        readings = _readings(cell.removesuffix("%").strip())
        if len(readings) == 1:
            marks.update(readings)
    return marks.pop() if len(marks) == 1 else None


def read_number(text: str, mark: str | None, whole: bool) -> float:
    """Return the value of a cell.

    Args:
        text: The cell.
        mark: The table's decimal mark, if it is known. It decides whether `1,234` is about one or about a thousand.
        whole: Whether the column holds whole numbers, so that such a cell is suspect if it reads as a fraction.

    Raises:
        BadNumber: The cell is not a number from 0, or is ambiguous.
    """
    readings = _readings(text)
    if not readings or max(readings.values()) >= _LARGEST:
        raise BadNumber("is not a number from 0. Export the table again")
    small, large = min(readings.values()), max(readings.values())
    if small == large:
        return small
    if mark is None or (whole and readings[mark] == small):
        separator = _MARKS["," if "," in text else "."]
        raise BadNumber(
            f"is ambiguous: its {separator} could mark decimals or thousands. "
            "Save the table without thousands separators, or pass the file as nsys wrote it"
        )
    return readings[mark]
