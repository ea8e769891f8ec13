"""Time whole models in turns: rank the candidate plans, and compare the best with the original and the one-liner."""

from __future__ import annotations

import functools
import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from autolayout import devices
from autolayout.core.layout import convert_weights
from autolayout.errors import brief, swallowed
from autolayout.profiling import clock
from autolayout.sandbox.generators import seed
from autolayout.sandbox.subject import Sample, Workload, drop_weights
from autolayout.verify.one_liner import convert_inputs

logger = logging.getLogger(__name__)
ORIGINAL_MODEL, ONE_LINER, PLAN = "original", "one_liner", "autolayout"
TORCH_COMPILE = "torch_compile"
_FEWEST, _USUAL, _MOST = 6, 12, 60  # rounds of a comparison; the sign test needs six pairs for a 95% interval
_FEWEST_IF_DECIDED = 3  # for the one-liner, at the second size, and where nobody has asked for the figure
_SLOW_S = 0.5  # for those rounds
_FEWEST_IN_RANKING, _MOST_IN_RANKING = 4, 16
_STUDENT_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}  # for a 95% interval, by the number of pairs
_DECIDED = 1.25  # once a whole interval is beyond this ratio, more rounds would only refine the figure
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

    @property
    def is_decided(self) -> bool:
        """Whether it is so far above or below 1 that more rounds would change no decision."""
        return self.low > _DECIDED or self.high < 1 / _DECIDED


def ratio(slower: Sequence[float], faster: Sequence[float]) -> Ratio:
    """Return the median of the paired ratios, with the sign test's interval, which assumes nothing about the noise.

    Where there are too few pairs for that, the interval is Student's, over the logarithms.
    """
    ratios = clock.paired_ratios(slower, faster)
    median, count, cut, tail = statistics.median(ratios), len(ratios), 0, 1
    if count in _STUDENT_T:
        logs = [math.log(max(value, 1e-9)) for value in ratios]
        middle, half = statistics.fmean(logs), _STUDENT_T[count] * statistics.stdev(logs) / math.sqrt(count)
        return Ratio(median, min(math.exp(middle - half), median), max(math.exp(middle + half), median))
    while (tail := tail + math.comb(count, cut + 1)) / 2**count <= 0.025:
        cut += 1
    return Ratio(median, ratios[cut], ratios[-1 - cut])


def likely_ratio(slower: Sequence[float], faster: Sequence[float]) -> float:
    """Return the best guess at a speed-up, for when the interval is too wide to decide.

    Paired ratios cancel a machine's drift, and the fastest rounds leave out the bursts of other processes, which only
    ever add time. This is the geometric mean of the two estimates.
    """
    quiet = [statistics.fmean(sorted(times)[: len(times) // 3 + 1]) for times in (slower, faster)]
    return math.sqrt(ratio(slower, faster).median * quiet[0] / max(quiet[1], 1e-3))


@dataclass(frozen=True)
class Race:
    """The result of comparing a plan with the original and the one-liner.

    Attributes:
        vs_original: The plan's speed-up over the original.
        likely: The best guess at that speed-up; see ``likely_ratio``.
        vs_one_liner: Its speed-up over the one-liner, or None if that did not run.
        one_liner_error: Why it did not.
        rounds: How often the plan was timed.
        times_us: The median time of ``ORIGINAL_MODEL``, ``PLAN``, ``ONE_LINER`` and ``TORCH_COMPILE``.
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

    @property
    def loses_to_one_liner(self) -> bool:
        """Whether the one-liner beat the original, and beat the plan by more than the noise and the guards."""
        if self.vs_one_liner is None or self.vs_one_liner.high >= 1 or self.vs_one_liner.median * _LIKELY >= 1:
            return False
        return self.times_us[ONE_LINER] < min(self.times_us[ORIGINAL_MODEL], self.times_us[PLAN] - _GUARDS_US)


class _Models(clock.Turns[str]):
    """Times models in turns. One that raises is taken out, with its reason in ``failures``."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload.device, {})
        self._workload = workload
        self._models: dict[str, nn.Module] = {}
        self.failures: dict[str, str] = {}

    def add(self, name: str, make: Callable[[], nn.Module], warm_ups: int = 1) -> None:
        """Build a model and run it without timing, which fills its caches."""

        def warm_up() -> None:
            self._models[name] = make()
            self.running[name] = self._task(name)
            for _ in range(warm_ups):
                self.running[name]()

        self._attempt(name, warm_up)

    def remove(self, name: str) -> None:
        """Stop timing a model, and free its cached weights."""
        self.running.pop(name, None)
        if name in self._models:
            drop_weights(self._models.pop(name))

    def _time(self, key: str) -> None:
        self._attempt(key, functools.partial(super()._time, key))

    def _task(self, name: str) -> clock.Task:
        workload, model = self._workload, self._models[name]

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
        if name in self._models and self._workload.training:
            for parameter in self._models[name].parameters():
                parameter.grad = None  # or every model would hold a set of gradients
        if name in self.failures:
            self.remove(name)


@dataclass(frozen=True)
class Ranking:
    """The speed of each plan that finished, against a common yardstick, and why each other one did not."""

    speeds: dict[str, float]
    failures: dict[str, str]


def _has_clear_leader(models: _Models) -> bool:
    leader, *others = sorted(models.times.values(), key=statistics.median)
    return all(ratio(times, leader).low > _PRECISE for times in others)


def _timed_equally(
    workload: Workload, makers: Mapping[str, Callable[[], nn.Module]], seconds: float, only_leader: bool = False
) -> _Models:
    """Give every model the same number of rounds. With ``only_leader``, stop once it is clear which is the fastest."""
    models, deadline = _Models(workload), clock.now() + seconds
    for name, make in makers.items():
        models.add(name, make)
    for rounds in range(1, _MOST_IN_RANKING + 1):
        models.run_round()
        if models.failures:
            break
        if rounds >= _FEWEST_IN_RANKING and (clock.now() > deadline or (only_leader and _has_clear_leader(models))):
            break
    for name in makers:
        models.remove(name)
    return models


def _against_the_first(
    workload: Workload, plans: Mapping[str, Callable[[], nn.Module]], seconds: float, at_once: int
) -> dict[str, float] | None:
    """Return each plan's speed-up over the first, or None if one failed, perhaps only for the others' memory."""
    first, *others = plans
    speeds = {first: 1.0}
    for start in range(0, len(others), at_once - 1):
        group = others[start : start + at_once - 1]
        makers = {name: plans[name] for name in (first, *group)}
        models = _timed_equally(workload, makers, seconds * len(group) / len(others), only_leader=group == others)
        if models.failures:
            return None
        speeds.update({name: likely_ratio(models.times[first], models.times[name]) for name in group})
    return speeds


def rank(workload: Workload, plans: Mapping[str, Callable[[], nn.Module]], seconds: float, at_once: int) -> Ranking:
    """Return how fast some plans are.

    Args:
        workload: The call to time.
        plans: For each plan, a function that builds an optimized copy of the model.
        seconds: The time to aim for.
        at_once: How many may be in memory together. If not all, each is timed beside the first, or beside the original.
    """
    if at_once >= 2 and (found := _against_the_first(workload, plans, seconds, at_once)) is not None:
        return Ranking(found, {})
    speeds, failures = {}, {}
    for name, make in plans.items():
        models = _timed_equally(workload, {ORIGINAL_MODEL: workload.copy, name: make}, seconds / len(plans))
        if models.failures:
            failures[name] = next(iter(models.failures.values()))
        else:
            speeds[name] = likely_ratio(models.times[ORIGINAL_MODEL], models.times[name])
    return Ranking(speeds, failures)


def _is_over(models: _Models, elapsed_s: float, seconds: float, second: bool, is_brief: bool) -> bool:
    """Return whether a comparison has run long enough."""
    original, plan = models.times[ORIGINAL_MODEL], models.times[PLAN]
    rounds, found = len(plan), ratio(original, plan)
    if is_brief and rounds >= _FEWEST_IF_DECIDED and found.low > (1 if second else _PRECISE):
        return True
    if found.is_decided:
        return rounds >= (_FEWEST_IF_DECIDED if second or is_brief else _FEWEST)
    if rounds < _FEWEST:
        return False
    if found.wins or found.high < _MARGIN or second:
        is_precise = rounds >= _USUAL and found.high < _PRECISE * found.low
        return is_precise or elapsed_s > seconds
    # An undecided race gets half as long again, and enough rounds to outvote a few slow ones.
    is_promising = likely_ratio(original, plan) > 1
    return elapsed_s > 1.5 * seconds and rounds >= (2 * _USUAL if is_promising else _USUAL)


def race(
    workload: Workload,
    plan: nn.Module,
    seconds: float,
    one_liner_error: str | None,
    second: bool = False,
    brief_if_slow: bool = False,
    peer: nn.Module | None = None,
) -> Race:
    """Race an optimized copy of the model against the original and the one-liner.

    Args:
        workload: The call to time.
        plan: The optimized copy.
        seconds: The time to aim for. The race ends earlier once its result is decided or precise.
        one_liner_error: Why the one-liner must not run, or None.
        second: Whether this is another size than the plan's own. That race does not go on past its time.
        brief_if_slow: Whether a won race of slow steps does without the rounds that only refine its figure.
        peer: A copy under ``torch.compile``, which is timed too.

    Raises:
        Retired: The plan raised, or the original did beside it.
    """
    models, start = _Models(workload), clock.now()
    models.add(ORIGINAL_MODEL, workload.copy)
    models.add(PLAN, lambda: plan, _CALLS_TO_ADAPT if second and not workload.training else 1)
    if one_liner_error is None and not (second and brief_if_slow):  # no decision depends on it at the second size
        models.add(ONE_LINER, lambda: convert_weights(workload.copy()))
    if peer is not None:
        models.add(TORCH_COMPILE, lambda: peer)
    for rounds in range(1, _MOST + 1):
        models.run_round()
        if failure := models.failures.get(PLAN) or models.failures.get(ORIGINAL_MODEL):
            models.remove(PLAN)
            raise Retired(failure)
        elapsed_s = clock.now() - start
        is_brief = brief_if_slow and elapsed_s > _SLOW_S
        if _is_over(models, elapsed_s, seconds, second, is_brief):
            break
        if ONE_LINER in models.running and rounds >= _FEWEST_IF_DECIDED:
            found = ratio(models.times[ONE_LINER], models.times[PLAN])
            if found.is_decided or (is_brief and found.wins) or (rounds >= _FEWEST and elapsed_s > seconds):
                models.remove(ONE_LINER)  # the rest of the time goes to whether the plan beats the original
    times = {name: found for name, found in models.times.items() if name not in models.failures}
    return Race(
        vs_original=ratio(times[ORIGINAL_MODEL], times[PLAN]),
        likely=likely_ratio(times[ORIGINAL_MODEL], times[PLAN]),
        vs_one_liner=ratio(times[ONE_LINER], times[PLAN]) if ONE_LINER in times else None,
        one_liner_error=one_liner_error or models.failures.get(ONE_LINER),
        rounds=len(times[PLAN]),
        times_us={name: statistics.median(found) for name, found in times.items()},
    )
