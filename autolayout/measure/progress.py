"""A progress bar on a terminal or in a notebook, and silence anywhere else."""

from __future__ import annotations

import sys

from tqdm import tqdm

_STAGE, _COUNTED_STAGE = "autolayout: {desc}", "autolayout: {desc} {bar:24} {n_fmt}/{total_fmt}"


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would leave a thread running


def _is_watched() -> bool:
    """Return whether a person sees standard error as it is written. Jupyter's is no terminal."""
    return getattr(sys.stderr, "isatty", bool)() or type(sys.stderr).__module__.startswith("ipykernel.")


class Progress:
    """Shows which stage ``optimize`` is in."""

    def __init__(self, silent: bool = False) -> None:
        self._silent = silent
        self._bar: tqdm | None = None

    def stage(self, name: str, total: int | None = None) -> None:
        """Start a stage. With a total, a bar counts the calls of ``advance``."""
        self.close()
        if _is_watched() and not self._silent:
            bar_format = _COUNTED_STAGE if total else _STAGE
            self._bar = _Bar(desc=name, total=total, bar_format=bar_format, leave=False, file=sys.stderr)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
