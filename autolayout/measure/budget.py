"""Share out the seconds for timing layers, and keep the time for compiling apart from them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autolayout.measure import priorities
from autolayout.profiling import clock

logger = logging.getLogger(__name__)
COMPILE_S = 90.0  # for each call; compiling beyond that is paid from the seconds for timing
_USUAL_FIRST_RUN_S, _USUAL_SLOWDOWN = 0.05, 3  # a first run may take this long, plus so many times the original's
_ROUNDS = 6  # about how often a timed candidate runs
_OVERHEAD_US = 2_000.0  # of building and checking one
_COSTLY = 0.01  # of a step
_PRIOR_S = 0.5  # the estimates count as much as this much experience


@dataclass(frozen=True)
class Kind:
    """Layers that differ only in the values of their weights, and so are timed once.

    Attributes:
        time_us: What the profile shows for one of them.
        total_us: The same for all of them.
        runs: The number of its candidates, with more for those that are tuned.
    """

    time_us: float
    total_us: float
    runs: int

    @property
    def effort_us(self) -> float:
        """An estimate of what timing it takes."""
        return self.runs * (_ROUNDS * self.time_us + _OVERHEAD_US)


class Budget:
    """Decides which kinds of layer are timed. It decides anew at each one, from what timing has really cost so far.

    Args:
        seconds: The time for timing, from now on.
        kinds: Those that are worth timing, by their signatures.
    """

    def __init__(self, seconds: float, kinds: Mapping[str, Kind]) -> None:
        self._end = clock.now() + seconds
        self._kinds, self._waiting = kinds, dict(kinds)
        self._costly_us = _COSTLY * sum(kind.total_us for kind in kinds.values())
        self._rounds: dict[str, int] = {}
        self._estimated_s = self._taken_s = _PRIOR_S
        self.compiled_s = 0.0

    def now(self) -> float:
        """Return the time on a clock that stands still during compiling."""
        return clock.now() - self.compiled_s

    def left_s(self) -> float:
        return self._end - self.now()

    @contextlib.contextmanager
    def compiling(self, usual_s: float) -> Iterator[None]:
        """Count whatever a candidate's first run takes beyond the usual as compiling, or as cuDNN's search.

        Args:
            usual_s: What the same work took in the original.
        """
        start = clock.now()
        try:
            yield
        finally:
            excess_s = clock.now() - start - _USUAL_FIRST_RUN_S - _USUAL_SLOWDOWN * usual_s
            self.compiled_s = min(self.compiled_s + max(excess_s, 0.0), COMPILE_S)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Count the block's time as the real cost of what ``rounds`` has granted."""
        start = self.now()
        try:
            yield
        finally:
            self._taken_s += self.now() - start

    def rounds(self, key: str) -> int:
        """Return the fewest rounds for which to time a kind of layer, or 0 if the costlier ones need the time."""
        if self.left_s() <= 0:
            return 0
        if key in self._waiting:
            self._rounds[key] = self._decide(key)
            kind = self._waiting.pop(key)
            if self._rounds[key]:
                self._estimated_s += kind.effort_us / 1e6
            logger.debug("%d rounds for %s, with %.1f s left", self._rounds[key], kind, self.left_s())
        return self._rounds.get(key, 0)

    def skip(self, key: str) -> None:
        """Keep no time for a kind of layer, because its times are known."""
        self._waiting.pop(key, None)
        self._rounds.setdefault(key, clock.FEWEST_ROUNDS)

    def reconsider(self) -> bool:
        """Let the kinds that got no rounds ask again. Return whether there are any, and time for them."""
        self._waiting = {key: kind for key, kind in self._kinds.items() if not self._rounds.get(key)}
        return bool(self._waiting) and self.left_s() > 0

    def _decide(self, key: str) -> int:
        scale = self._taken_s / self._estimated_s
        totals = {other: kind.total_us for other, kind in self._waiting.items()}
        efforts = {other: scale * kind.effort_us for other, kind in self._waiting.items()}
        chosen = priorities.affordable(totals, efforts, self.left_s())
        if key not in chosen:
            return 0
        # What is left buys further rounds for the layers where a wrong choice would cost most.
        spare_s = self.left_s() - sum(efforts[other] for other in chosen) / 1e6
        costly = {other: totals[other] for other in chosen if totals[other] > self._costly_us}
        if key in priorities.affordable(costly, efforts, spare_s):
            self._estimated_s += efforts[key] / scale / 1e6
            return clock.FEWEST_ROUNDS + _ROUNDS
        return clock.FEWEST_ROUNDS
