"""Why a call does not run a graph, and the log that counts such calls and warns of the first."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass

from autolayout.core.locks import REBUILDING
from autolayout.errors import FallbackWarning

_MAX_REASONS = 100  # reasons quote values, of which a long-running program may pass any number
_FURTHER_REASONS = "further reasons, which are not told apart"
OPTIMIZE_THIS_CALL = "Optimize with such a call too: autolayout.record(model) notes the calls that a program makes."


@dataclass(frozen=True)
class Refusal:
    """Why no graph runs a call."""

    reason: str  # calls are counted under it
    advice: str = ""  # whole sentences, for the warning
    planned: bool = False  # the module's own code is the right thing to run, so this is no fallback


def count(counts: Counter[str], reason: str) -> None:
    """Count a call under its reason, keeping the number of reasons bounded."""
    counts[reason if reason in counts or len(counts) < _MAX_REASONS else _FURTHER_REASONS] += 1


class FallbackLog:
    """Counts the calls that a guard sent to Python code, by reason. One is shared by a whole model."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.warn = True

    def __reduce__(self) -> tuple:
        return FallbackLog, ()

    def add(self, reason: str, advice: str = "") -> None:
        """Count one call, and warn if it is the model's first."""
        with REBUILDING:
            count(self.counts, reason)
            first, self.warn = self.warn, False
        if first:
            sentences = (
                f"autolayout ran the model's own code: {reason}.",
                advice,
                "autolayout.fallbacks(model) counts such calls.",
            )
            warnings.warn(" ".join(filter(None, sentences)), FallbackWarning, stacklevel=5)
