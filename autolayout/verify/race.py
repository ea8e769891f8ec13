"""Time whole models in turns: heats rank the plans, and a final sets the best against the original."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from autolayout import devices
from autolayout.core.layout import apply_channels_last
from autolayout.errors import brief, swallowed
from autolayout.profiling import clock
from autolayout.sandbox.process import seed
from autolayout.sandbox.subject import Sample, Workload, drop_weights
from autolayout.verify.one_liner import convert_inputs

logger = logging.getLogger(__name__)
ORIGINAL_MODEL, ONE_LINER, PLAN = "original", "one_liner", "autolayout"
_FEWEST, _USUAL, _MOST = 6, 12, 60  # rounds of the final; six pairs are the fewest that give a 95% interval
_FEWEST_IN_HEAT, _MOST_IN_HEAT = 4, 16
_CALLS_TO_ADAPT = 3  # in inference, some kernels pack their weights for a new size only once it has come back
_PRECISE = 1.06  # the interval's high end over its low end
_MARGIN, _LIKELY = 1.01, 1.02
_CLEARLY_SLOWER, _GUARDS_US = 0.93, 100.0


class Retired(Exception):
    """A plan could not finish its race. The message says why."""


@dataclass(frozen=True)
class Ratio:
    """A speed-up, with its 95% interval."""

    median: float
    low: float
    high: float

    @property
    def wins(self) -> bool:
        """Whether it is a gain by more than the noise."""
        return self.low > 1 and self.median > _MARGIN


def ratio(slower: Sequence[float], faster: Sequence[float]) -> Ratio:
    """Return the median of the paired ratios, with the sign test's interval, which assumes nothing about the noise."""
    ratios = sorted(a / max(b, 1e-3) for a, b in zip(slower, faster, strict=False))
    count, cut, tail = len(ratios), 0, 1
    while (tail := tail + math.comb(count, cut + 1)) / 2**count <= 0.025:
        cut += 1
    return Ratio(statistics.median(ratios), ratios[cut], ratios[-1 - cut])


def likely_ratio(slower: Sequence[float], faster: Sequence[float]) -> float:
    """Return the best guess at a speed-up, for when the interval is too wide to decide.

    Paired ratios cancel a machine's drift, and the fastest rounds leave out the bursts of other processes, which only
    ever add time. This is the geometric mean of the two estimates.
    """
    quiet = [statistics.fmean(sorted(times)[: len(times) // 3 + 1]) for times in (slower, faster)]
    return math.sqrt(ratio(slower, faster).median * quiet[0] / max(quiet[1], 1e-3))


@dataclass(frozen=True)
class Race:
    """The result of a final.

    Attributes:
        vs_original: The plan's speed-up over the original.
        likely: The best guess at that speed-up; see ``likely_ratio``.
        vs_one_liner: Its speed-up over the one-liner, or None if that did not run.
        one_liner_error: Why it did not.
        rounds: How often the plan was timed.
        times_us: The median time of ``ORIGINAL_MODEL``, ``PLAN`` and ``ONE_LINER``.
    """

    vs_original: Ratio
    likely: float
    vs_one_liner: Ratio | None
    one_liner_error: str | None
    rounds: int
    times_us: dict[str, float]

    @property
    def is_worth_using(self) -> bool:
        """Whether the plan won, or most likely would have on a quieter machine."""
        return self.vs_original.wins or (self.vs_original.high > _MARGIN and self.likely > _LIKELY)

    @property
    def is_clearly_slower(self) -> bool:
        """Whether the plan lost by more than the noise, and by more than falling back to the original would cost."""
        lost_us = self.times_us[PLAN] - self.times_us[ORIGINAL_MODEL]
        return self.vs_original.high < 1 and self.likely < _CLEARLY_SLOWER and lost_us > _GUARDS_US


class _Track:
    """Times some models in turns. One that raises is taken off, with its reason in ``failures``."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._turns = workload, 0
        self.models: dict[str, nn.Module] = {}
        self.times: dict[str, list[float]] = {}
        self.failures: dict[str, str] = {}

    def enter(self, name: str, make: Callable[[], nn.Module], warm_ups: int = 1) -> None:
        """Build a model and run it without timing, which fills its caches."""

        def warm_up() -> None:
            self.models[name], self.times[name] = make(), []
            for _ in range(warm_ups):
                self._task(name)()

        self._attempt(name, warm_up)

    def leave(self, name: str) -> None:
        """Stop timing a model, and free its derived weights."""
        if name in self.models:
            drop_weights(self.models.pop(name))

    def turn(self) -> None:
        """Time each model once. The order varies, because what ran before decides which pages are fresh."""
        names = list(self.models)
        if not names:
            return
        cycle, start = divmod(self._turns, len(names))
        names = names[start:] + names[:start]
        if cycle % 2:
            names.reverse()
        for name in names:
            self._attempt(name, lambda name=name: self._time(name))  # type: ignore[misc]
        self._turns += 1

    def _time(self, name: str) -> None:
        self.times[name].append(clock.time_once(self._task(name), self._workload.device))

    def _task(self, name: str) -> clock.Task:
        workload, model = self._workload, self.models[name]

        def prepare() -> tuple[Sample]:
            seed(workload.device)
            return (workload.sample(),)

        def run(sample: Sample) -> None:
            if name == ONE_LINER:
                convert_inputs(sample)
            workload.step(model, sample)

        return clock.Task(run, prepare)

    def _attempt(self, name: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            swallowed(logger, error, f"racing the {name} model")
            self.failures[name] = "it ran out of memory" if devices.is_out_of_memory(error) else brief(error)
        if name in self.models and self._workload.training:
            for parameter in self.models[name].parameters():
                parameter.grad = None  # or every model on the track would hold a set of gradients
        if name in self.failures:
            self.leave(name)


@dataclass(frozen=True)
class Heats:
    """The speed of each plan that finished, against a common yardstick, and why each other one did not."""

    speeds: dict[str, float]
    failures: dict[str, str]


def _heat(workload: Workload, models: Mapping[str, Callable[[], nn.Module]], seconds: float) -> _Track:
    """Give every model the same number of rounds, however long that takes."""
    track, deadline = _Track(workload), clock.now() + seconds
    for name, make in models.items():
        track.enter(name, make)
    for rounds in range(1, _MOST_IN_HEAT + 1):
        track.turn()
        if rounds >= _FEWEST_IN_HEAT and clock.now() > deadline:
            break
    for name in models:
        track.leave(name)
    return track


def _against_the_first(
    workload: Workload, plans: Mapping[str, Callable[[], nn.Module]], seconds: float, at_once: int
) -> dict[str, float] | None:
    """Return each plan's speed-up over the first, or None if one failed, perhaps only for the others' memory."""
    first, *others = plans
    speeds = {first: 1.0}
    for start in range(0, len(others), at_once - 1):
        group = others[start : start + at_once - 1]
        track = _heat(workload, {name: plans[name] for name in (first, *group)}, seconds * len(group) / len(others))
        if track.failures:
            return None
        speeds.update({name: likely_ratio(track.times[first], track.times[name]) for name in group})
    return speeds


def heats(workload: Workload, plans: Mapping[str, Callable[[], nn.Module]], seconds: float, at_once: int) -> Heats:
    """Return how fast some plans are.

    Args:
        workload: The call to time.
        plans: For each plan, a function that builds an optimized copy of the model.
        seconds: The time to aim for.
        at_once: How many may be in memory together. If not all, each is timed beside the first, or beside the original.
    """
    if at_once >= 2 and (found := _against_the_first(workload, plans, seconds, at_once)) is not None:
        return Heats(found, {})
    speeds, failures = {}, {}
    for name, make in plans.items():
        track = _heat(workload, {ORIGINAL_MODEL: workload.copy, name: make}, seconds / len(plans))
        if track.failures:
            failures[name] = next(iter(track.failures.values()))
        else:
            speeds[name] = likely_ratio(track.times[ORIGINAL_MODEL], track.times[name])
    return Heats(speeds, failures)


def _is_over(track: _Track, elapsed_s: float, seconds: float, patient: bool) -> bool:
    """Return whether a final has run long enough."""
    original, plan = track.times[ORIGINAL_MODEL], track.times[PLAN]
    rounds, found = len(plan), ratio(original, plan)
    if rounds < _FEWEST:
        return False
    if found.wins or found.high < _MARGIN or not patient:
        is_precise = rounds >= _USUAL and found.high < _PRECISE * found.low
        return is_precise or elapsed_s > seconds
    # An undecided race gets half as long again, and enough rounds to outvote a few slow ones.
    is_promising = likely_ratio(original, plan) > 1
    return elapsed_s > 1.5 * seconds and rounds >= (2 * _USUAL if is_promising else _USUAL)


def race(
    workload: Workload, plan: nn.Module, seconds: float, one_liner_error: str | None, second: bool = False
) -> Race:
    """Race an optimized copy of the model against the original and the one-liner.

    Args:
        workload: The call to time.
        plan: The optimized copy.
        seconds: The time to aim for. The race ends earlier once its result is precise.
        one_liner_error: Why the one-liner must not run, or None.
        second: Whether this is another size than the plan's own. That race does not go on past its time.

    Raises:
        Retired: The plan raised, or the original did beside it.
    """
    track, start = _Track(workload), clock.now()
    track.enter(ORIGINAL_MODEL, workload.copy)
    track.enter(PLAN, lambda: plan, _CALLS_TO_ADAPT if second and not workload.training else 1)
    if one_liner_error is None:
        track.enter(ONE_LINER, lambda: apply_channels_last(workload.copy()))
    for rounds in range(1, _MOST + 1):
        track.turn()
        if failure := track.failures.get(PLAN) or track.failures.get(ORIGINAL_MODEL):
            track.leave(PLAN)
            raise Retired(failure)
        elapsed_s = clock.now() - start
        if _is_over(track, elapsed_s, seconds, patient=not second):
            break
        if rounds >= _FEWEST and elapsed_s > seconds:
            track.leave(ONE_LINER)  # the extra time goes to the one question that decides whether the plan is used
    times = {name: found for name, found in track.times.items() if name not in track.failures}
    return Race(
        vs_original=ratio(times[ORIGINAL_MODEL], times[PLAN]),
        likely=likely_ratio(times[ORIGINAL_MODEL], times[PLAN]),
        vs_one_liner=ratio(times[ONE_LINER], times[PLAN]) if ONE_LINER in times else None,
        one_liner_error=one_liner_error or track.failures.get(ONE_LINER),
        rounds=len(times[PLAN]),
        times_us={name: statistics.median(found) for name, found in times.items()},
    )
