"""The Report class: a JSON record that can be loaded, saved and printed."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from autolayout.errors import InputError
from autolayout.report import files, html, markdown, schema, terminal


class Report:
    """What autolayout found and did. The top-level keys of `data` can be read as attributes."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a saved JSON report. Raises InputError for anything that is not one."""
        data = files.read_json(path)
        try:
            schema.complete(data)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return cls(data)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write NAME.html, NAME.json and NAME.md, given any of them or NAME. Returns the HTML's path.

        Either all three are replaced or none is.
        """
        paths = files.report_paths(path)
        record = json.dumps(_without_nan(self.data), indent=1, ensure_ascii=False) + "\n"
        files.write_together({paths.html: self.to_html(), paths.markdown: self.to_markdown(), paths.json: record})
        return paths.html

    def to_html(self) -> str:
        """The whole report as one offline page."""
        return html.render(schema.complete(self.data))

    def to_markdown(self) -> str:
        """A summary that fits a pull-request comment."""
        return markdown.render(schema.complete(self.data))

    def __str__(self) -> str:
        return terminal.verdict(schema.complete(self.data))

    __repr__ = __str__

    def __getattr__(self, name: str) -> Any:
        # pickle and copy look up their hooks before `data` exists.
        data = vars(self).get("data", {})
        if name not in data:
            raise AttributeError(f"the report has no {name!r}")
        return data[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.data]


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, and other readers reject Python's spelling of them."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
