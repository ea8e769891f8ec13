"""Time functions in turns. Times are microseconds."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from autolayout import devices
from autolayout.profiling import live, session

Key = TypeVar("Key", bound=Hashable)
FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_ENOUGH_US = 12_000.0  # for each close task; short ones get more rounds
_MOST_CLOSE = 3  # further close tasks buy no further rounds
_HOPELESS = 1.6  # times the best: not worth another round


def now() -> float:
    """Return a time in seconds, for deadlines."""
    return time.perf_counter()


@dataclass(frozen=True)
class Task:
    """A function to time.

    Attributes:
        run: The function.
        prepare: Makes its arguments, off the clock.
        overhead: Does what ``run`` does only because it runs alone, such as starting a backward pass. On a GPU the
            host's time for that is not charged, or it would hide the kernels of a small layer.
    """

    run: Callable[..., object]
    prepare: Callable[[], Sequence[Any]] = tuple
    overhead: Callable[[], object] | None = None

    def prepared(self) -> Callable[[], object]:
        return functools.partial(self.run, *self.prepare())

    def __call__(self) -> object:
        return self.prepared()()


@dataclass(frozen=True)
class Timing:
    time_us: float
    noise_us: float = 0.0


@dataclass(frozen=True)
class Comparison:
    """Tasks that have each run once, and the fewest rounds that the close ones are to get."""

    tasks: Sequence[Task]
    rounds: int = FEWEST_ROUNDS


def time_once(task: Task, device: torch.device) -> float:
    """Run a task once, and return its time until the device has finished."""
    return devices.of(device).time_us(task.prepared())


class Turns(Generic[Key]):
    """Times tasks in turns, for as many rounds as the caller asks.

    Attributes:
        running: The tasks that the next round will time. Add and remove them at will.
        times: Each task's time in each of its rounds.
    """

    def __init__(self, device: torch.device, tasks: Mapping[Key, Task]) -> None:
        self.running = dict(tasks)
        self.times: dict[Key, list[float]] = {}
        self._device, self._rounds = device, 0

    def run_round(self) -> None:
        """Time each running task once. The order varies, because what ran before decides which pages are fresh."""
        keys = list(self.running)
        cycle, start = divmod(self._rounds, max(len(keys), 1))
        keys = keys[start:] + keys[:start]
        for key in reversed(keys) if cycle % 2 else keys:
            self._time(key)
        self._rounds += 1

    def _time(self, key: Key) -> None:
        time_us = time_once(self.running[key], self._device)
        self.times.setdefault(key, []).append(time_us)


def paired_ratios(times: Sequence[float], others: Sequence[float]) -> list[float]:
    """Return the sorted ratios of two tasks' times in the same rounds. Pairing cancels a machine's drift."""
    return sorted(a / max(b, 1e-3) for a, b in zip(times, others, strict=False))


def batch_cost_s(device: torch.device) -> float:
    """Return what one call of ``compare_all`` costs beyond its tasks, as far as that has been measured."""
    if devices.of(device).launches_kernels:
        return session.primer.session_s or 0.0
    return 0.0


def compare(tasks: Sequence[Task], device: torch.device, rounds: int = FEWEST_ROUNDS) -> list[Timing]:
    """Return the cost of each of some tasks that have already run once. Close ones get at least ``rounds`` rounds."""
    return compare_all([Comparison(tasks, rounds)], device)[0]


def compare_all(comparisons: Sequence[Comparison], device: torch.device) -> list[list[Timing]]:
    """Return the timings of several comparisons. On a GPU they share one profiler session, which is slow to start.

    There a task costs its kernels' own time, or the host's time to queue them if that is longer: in a model the two
    overlap. Events would add them up, so they are used only where the profiler sees no kernels.
    """
    tasks = [task for comparison in comparisons for task in list(comparison.tasks) * comparison.rounds]
    costs = live.kernel_costs([task.prepared for task in tasks], device) if tasks else None
    if costs is None:
        return [_in_turns(comparison, device) for comparison in comparisons]
    times = [max(kernels_us, _host_us(task, device)) for task, (kernels_us, _) in zip(tasks, costs, strict=True)]
    results, start = [], 0
    for comparison in comparisons:
        count = len(comparison.tasks)
        end = start + count * comparison.rounds
        results.append([_summary(times[start + index : end : count]) for index in range(count)])
        start = end
    return results


def _host_us(task: Task, device: torch.device) -> float:
    """Return the host's time for a task. It gets a run of its own, because the profiler slows the host."""
    host_time_us = devices.of(device).host_time_us
    return host_time_us(task.prepared()) - (host_time_us(task.overhead) if task.overhead else 0.0)


def _in_turns(comparison: Comparison, device: torch.device) -> list[Timing]:
    """Time the tasks until the close ones have had enough rounds, dropping those that are far behind."""
    turns = Turns(device, dict(enumerate(comparison.tasks)))
    times = turns.times
    for rounds in range(1, max(_MOST_ROUNDS, comparison.rounds) + 1):
        turns.run_round()
        best = min(min(times[index]) for index in turns.running)
        if rounds > 1:
            turns.running = {i: task for i, task in turns.running.items() if min(times[i]) <= _HOPELESS * best}
        close = len(turns.running)
        decided = close < 2 and rounds >= FEWEST_ROUNDS
        long_enough = rounds >= comparison.rounds and best * (rounds - 1) > _ENOUGH_US * min(close, _MOST_CLOSE)
        if decided or long_enough:
            break
    leader = min((times[index] for index in turns.running), key=statistics.median)
    return [_paired(times[index], leader) for index in range(len(comparison.tasks))]


def _summary(samples: Sequence[float]) -> Timing:
    # Other processes only ever add time, so the faster half is the more repeatable.
    best = sorted(samples)[: len(samples) // 2 + 1]
    return Timing(statistics.fmean(best), (best[-1] - best[0]) / 2)


def _paired(samples: Sequence[float], best: Sequence[float]) -> Timing:
    """Return a time from its ratios to the best task's in the same rounds."""
    ratios = paired_ratios(samples, best)
    scale, quarter = _summary(best).time_us, (len(ratios) + 1) // 4
    spread = ratios[-1 - quarter] - ratios[quarter]
    return Timing(scale * statistics.median(ratios), scale * spread / len(ratios) ** 0.5)
