"""Try and time one layer's candidates, with few of them in memory at once."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autolayout import devices
from autolayout.errors import swallowed
from autolayout.measure.check_candidates import OUT_OF_MEMORY, BuiltCandidate, CandidateCheck, Rejected, rejection
from autolayout.plan.records import CHANNELS_LAST, LAYOUTS, Candidate
from autolayout.profiling import clock

logger = logging.getLogger(__name__)
_HELD_WEIGHT_BYTES = 32 << 20  # with more prepacked weights than this in memory, the losers so far are dropped
_LEAST_SHARE = 0.1  # of a measured time, however negative an implementation's unseen_us is


class LayerBenchmark:
    """One layer's candidates, which gain their times and their reasons for being unavailable as it goes on.

    Args:
        checker: Checks the candidates.
        offered: The candidates, with the layer as written first.

    Attributes:
        candidates: The candidates, as far as they are known.
        converted: The layer's value as a channels_last candidate returns it; None if none has passed.
    """

    def __init__(self, checker: CandidateCheck, offered: Sequence[Candidate]) -> None:
        self.candidates = list(offered)
        self.converted: Any = None
        self._checker: CandidateCheck = checker
        self._rounds = 0
        self._held: dict[int, BuiltCandidate] = {}  # by their places among the candidates
        self._timings: dict[int, clock.Timing] = {}

    def try_in_order(self, preferences: Sequence[Sequence[int]]) -> None:
        """For each list of places, try the candidates only until one passes. The layer as written needs no check."""
        passed = {0}
        for places in preferences:
            for place in places:
                if place in passed or self._try(place):
                    passed.add(place)
                    break
            self._drop(self._held.keys() - {0})
        self.finish()

    def try_all(self, rounds: int, outrun: Mapping[int, int]) -> None:
        """Try every available candidate that could win, and hold them for ``time_together``.

        ``outrun`` gives, by their places, the candidates that are tried only if another one fails.
        """
        self._rounds = rounds
        for place in sorted(range(1, len(self.candidates)), key=outrun.__contains__):
            if place in outrun and not self.candidates[outrun[place]].unavailable:
                continue
            if sum(built.cache.nbytes() for built in self._held.values()) > _HELD_WEIGHT_BYTES:
                self._keep_fastest()
            self._try(place)

    def ran_out_of_memory(self) -> bool:
        return any(candidate.unavailable == OUT_OF_MEMORY for candidate in self.candidates)

    def held_bytes(self) -> int:
        return self._checker.operands.nbytes() + sum(built.cache.nbytes() for built in self._held.values())

    def _try(self, place: int) -> bool:
        if self.candidates[place].unavailable:
            return False
        try:
            if not self._held:
                self._held[0] = self._checker.original()
        except Rejected as reason:
            for other in range(1, len(self.candidates)):
                self._rule_out(other, reason)
            return False
        try:
            built = self._held[place] = self._checker.check(self.candidates[place].choice, self._rounds)
        except Rejected as reason:
            self._rule_out(place, reason)
            return False
        self.candidates[place] = dataclasses.replace(self.candidates[place], choice=built.choice)
        if self.converted is None and built.choice.layout == CHANNELS_LAST:
            self.converted = built.value
        return True

    def _rule_out(self, place: int, reason: Rejected) -> None:
        candidate = self.candidates[place]
        if candidate.unavailable is None:
            logger.debug("%s is ruled out for %s: %s", candidate.choice, self._checker.layer.name, reason)
            self.candidates[place] = dataclasses.replace(candidate, unavailable=str(reason))

    def _drop(self, places: set[int]) -> None:
        for place in places:
            self._held.pop(place).cache.clear()  # a cache is in a reference cycle with its kernel

    def comparison(self) -> clock.Comparison:
        """Return the tasks of the held candidates, in the order in which ``note`` takes their timings."""
        return clock.Comparison([built.task for built in self._held.values()], self._rounds)

    def needs_timing(self) -> bool:
        return bool(self._held.keys() - self._timings.keys() - {0})

    def _keep_fastest(self) -> None:
        """Time the candidates that are held, and keep only the fastest in each layout."""
        self.time_alone()
        keep = {0}
        for layout in LAYOUTS:
            timed = [p for p, held in self._held.items() if held.choice.layout == layout and p in self._timings]
            keep.update(sorted(timed, key=lambda place: self._timings[place].time_us)[:1])
        self._drop(self._held.keys() & self._timings.keys() - keep)

    def time_alone(self) -> None:
        """Time the held candidates. If that raises, rule out those that raise by themselves, and try once more."""
        for _ in range(2):
            if not self.needs_timing():
                return
            try:
                return self.note(clock.compare_all([self.comparison()], self._checker.workload.device)[0])
            except Exception as error:
                swallowed(logger, error, f"timing {self._checker.layer.name}")
            for place in self._held.keys() - {0}:
                try:
                    self._held[place].task()
                except Exception as error:
                    self._rule_out(place, rejection(error, f"running {self.candidates[place].choice} again"))
                    self._drop({place})

    def note(self, timings: Sequence[clock.Timing]) -> None:
        """Take new timings. Earlier ones are rescaled by the fastest candidate in both, as the machine drifts."""
        new = dict(zip(self._held, timings, strict=True))
        if both := new.keys() & self._timings.keys():
            link = min(both, key=lambda place: new[place].time_us)
            scale = new[link].time_us / max(self._timings[link].time_us, 1e-3)
            self._timings = {p: clock.Timing(t.time_us * scale, t.noise_us * scale) for p, t in self._timings.items()}
        self._timings.update(new)

    def finish(self) -> None:
        """Give the candidates their times, and free all that was held."""
        for place, timing in self._timings.items():
            candidate = self.candidates[place]
            entry = self._checker.entry(candidate.choice)
            time_us = max(timing.time_us + (entry.unseen_us if entry else 0.0), _LEAST_SHARE * timing.time_us)
            self.candidates[place] = dataclasses.replace(candidate, time_us=time_us, noise_us=timing.noise_us)
        self._drop(set(self._held))
        del self._checker


def time_together(benchmarks: Sequence[LayerBenchmark], device: torch.device) -> None:
    """Time and finish some benchmarks after their ``try_all``. On a GPU they share one profiler session."""
    open_benchmarks = [benchmark for benchmark in benchmarks if benchmark.needs_timing()]
    if devices.of(device).launches_kernels and len(open_benchmarks) > 1:
        try:
            timings = clock.compare_all([benchmark.comparison() for benchmark in open_benchmarks], device)
        except Exception as error:
            swallowed(logger, error, f"timing {len(open_benchmarks)} layers together")
        else:
            for benchmark, found in zip(open_benchmarks, timings, strict=True):
                benchmark.note(found)
    for benchmark in benchmarks:
        benchmark.time_alone()
        benchmark.finish()
