"""Why a call does not run a graph, and the log that counts such calls and warns of the first."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field

from autolayout.core.locks import REBUILDING
from autolayout.core.modules import is_library
from autolayout.errors import FallbackWarning, InputError
from autolayout.rewrite import listeners

_MAX_REASONS = 100  # reasons quote values, of which a long-running program may pass any number
_FURTHER_REASONS = "further reasons, which are not told apart"
OPTIMIZE_THIS_CALL = "Optimize with such a call too: autolayout.record(model) notes the calls that a program makes."


@dataclass(frozen=True)
class Refusal:
    """Why no graph runs a call."""

    reason: str  # calls are counted under it
    advice: str = field(default="", compare=False)  # whole sentences, for the warning
    planned: bool = False  # the module's own code is the right thing to run, so this is no fallback
    plannable: bool = True  # False where no plan could take the call


def count(counts: Counter[str], reason: str) -> None:
    """Count a call under its reason, keeping the number of reasons bounded."""
    counts[reason if reason in counts or len(counts) < _MAX_REASONS else _FURTHER_REASONS] += 1


class FallbackLog:
    """Counts the calls that a guard sent to Python code, by reason. One is shared by a whole model."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.warn = True
        self.raises = False  # for a throwaway copy whose own code must not run

    def add(self, refusal: Refusal, warn: bool = True) -> None:
        """Count one call. ``warn`` is False for one that may still get a plan."""
        if self.raises:
            raise InputError(refusal.reason)
        with REBUILDING:
            count(self.counts, refusal.reason)
        if warn:
            self.warn_once(refusal)

    def warn_once(self, refusal: Refusal) -> None:
        """Warn of a call that will stay slow, if it is the model's first."""
        with REBUILDING:
            first, self.warn = self.warn, False
        if first:
            sentences = (
                f"autolayout ran the model's own code: {refusal.reason}.",
                refusal.advice,
                "autolayout.fallbacks(model) counts such calls.",
            )
            warnings.warn(" ".join(filter(None, sentences)), FallbackWarning, stacklevel=_users_level())


def _users_level() -> int:
    """Return the ``stacklevel`` that skips autolayout's and torch's own frames."""
    frames = enumerate(listeners.outwards(sys._getframe(1)), 1)
    return next((level for level, frame in frames if not is_library(frame.f_globals.get("__name__"))), 1)
