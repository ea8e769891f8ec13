"""The Report class: a JSON record that can be loaded, saved and printed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from autolayout.errors import InputError
from autolayout.report import comparison, files, html, markdown, program, schema, terminal


class Report:
    """What autolayout found and did. Printing it gives the verdict.

    Args:
        data: The JSON record. Its top-level keys can also be read as attributes.

    Example:
        >>> report = autolayout.report_of(fast)
        >>> report.speedup["vs_original"]["median"]
        >>> report.save("reports/net.html")
    """

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a saved report.

        Args:
            path: Its JSON file.

        Raises:
            InputError: The file is missing, damaged, not a report, or of a newer format.
        """
        data = files.read_json(path)
        try:
            schema.complete(data)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return cls(data)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write NAME.html, NAME.json and NAME.md. Either all three are replaced or none is.

        Args:
            path: Any of the three, or NAME. Missing folders are created.

        Returns:
            The path of the HTML file.

        Raises:
            InputError: A file cannot be written, or exists and is not a report.
        """
        return files.write_report(path, self.data, self.to_html(), self.to_markdown())

    def compared_with(self, baseline: Report) -> Report:
        """Return this report with what changed since an earlier one. Its renderings lead with that."""
        changes = comparison.changes_since(schema.complete(self.data), schema.complete(baseline.data))
        return Report({**self.data, "changes": changes})

    def to_html(self) -> str:
        """Return the whole report as one offline page."""
        report = schema.complete(self.data)
        return program.to_html(report) if report["kind"] == "program" else html.render(report)

    def to_markdown(self) -> str:
        """Return a summary that fits a pull-request comment."""
        report = schema.complete(self.data)
        return program.to_markdown(report) if report["kind"] == "program" else markdown.render(report)

    def __str__(self) -> str:
        report = schema.complete(self.data)
        return program.to_text(report) if report["kind"] == "program" else terminal.verdict(report)

    __repr__ = __str__

    def __getattr__(self, name: str) -> Any:
        # pickle and copy look up their hooks before `data` exists.
        data = vars(self).get("data", {})
        if name not in data:
            raise AttributeError(f"the report has no {name!r}")
        return data[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.data]
