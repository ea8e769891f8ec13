"""The sentences in which a report says why a plan is used or not."""

from __future__ import annotations

from collections.abc import Sequence

from autolayout import devices
from autolayout.core.objects import CannotCopy
from autolayout.pipeline.records import Raced
from autolayout.verify.race import Race

NOT_REPRODUCED = "The graphs do not reproduce the model, so it runs its own code."
NOT_PROFILED = "no report was asked for; pass a sample and report= to profile"
NOT_REPEATED = "its code has effects that must not be repeated, and none of its modules could be traced"
LEFT_FOR_LATER = "Not planned until it is called, because the model's code may have effects that must not be repeated."


def why_unplanned(error: BaseException | None) -> str | None:
    """Return why a call stays unplanned if an exception is no fault of the model or the sample, and otherwise None."""
    if error is not None and devices.is_out_of_memory(error):
        return "Not planned: a copy of the model ran out of memory, so the model runs its own code."
    if isinstance(error, CannotCopy):
        return f"Not planned, so the model runs its own code: {error}"
    return None


def _speed(race: Race) -> str:
    found = race.vs_original
    return f"{found.median:.2f}x ({found.low:.2f} to {found.high:.2f}) of the original's speed"


def _without_a_plan(raced: Raced) -> str:
    traced, failures = raced.verified.tuned.traced, raced.verified.failures
    if traced.saved is not None and not traced.saved.applied:
        return "The saved plan was not applied when it was made."
    if raced.failures:
        return f"No plan finished the race: {next(iter(raced.failures.values()))}."
    if failures:
        return f"No plan passed verification: {next(iter(failures.values()))}."
    if traced.capture.failure is not None:
        return f"It runs its own code, because {traced.capture.failure}."
    if not traced.capture.convolutions:
        if any(".quantized." in type(module).__module__ for module in traced.workload.model.modules()):
            return "The model is quantized, and only floating-point convolutions are planned, so it runs its own code."
        return "Nothing to gain: the model runs no convolution, so it runs its own code."
    if not traced.capture.convolutions_in_graph:
        return "No convolution could be traced into a graph, so the model runs its own code."
    return "Nothing to gain: no layer saves more than its conversions would cost, so the model runs its own code."


def _outcome(raced: Raced, applied: bool) -> str:
    race = raced.race
    if race is None:
        how = "chosen" if raced.verified.tuned.traced.saved is None else "replayed"
        return f"Verified against the original; {how} without timing."
    if race.vs_original.wins:
        return "Verified against the original, and faster than it by more than the noise."
    if race.is_worth_using:
        return f"Verified against the original, and most likely faster, though the timings were noisy: {_speed(race)}."
    if applied:
        return "Verified, and applied because of pin=, although it did not beat the original."
    return (
        f"The best plan ran at {_speed(race)}, which is not a win by more than the noise, "
        "so the model runs its own code."
    )


def reason(raced: Raced, applied: bool, sample_size_only: bool, part_problems: Sequence[str]) -> str:
    """Return the verdict on one call, followed by whatever else happened that the user should know."""
    if raced.winner is None:
        return _without_a_plan(raced)
    sentences, verdict = [_outcome(raced, applied)], raced.winner.verdict
    if raced.from_cache:
        sentences.append("The plan and its timings come from the cache: an earlier run measured them.")
    if raced.race is not None and raced.race.loses_to_one_liner:
        sentences.append("The one-liner was faster than any plan, but its results are not verified.")
    traced = raced.verified.tuned.traced
    if raced.race is not None and not traced.request.repeats_whole and any(p.program.module for p in traced.programs):
        sentences.append("The times are those of its graphs alone: the code between them runs only in your own calls.")
    if traced.saved is not None and traced.saved.missing:
        names = " and ".join(traced.saved.missing)
        sentences.append(f"The layers that were saved with {names}, which is not registered, were planned anew.")
    if verdict.unchecked:
        what = " and ".join(verdict.unchecked)
        sentences.append(
            f"Some of the whole model's {what} could not be checked: they overflow, or rounding alone changes them "
            "by more than 30%."
        )
    if verdict.fallbacks:
        sentences.append(f"On the sample itself, a call ran the model's own code: {verdict.fallbacks[0]}.")
    if sample_size_only:
        why = "When it was made, it was slower at a second size"
        if raced.second_race is not None:
            why = f"At a second size it ran at {_speed(raced.second_race)}"
        sentences.append(f"{why}, so it is used at the sample's size only.")
    if raced.second_failure:
        sentences.append(f"It could not be raced at a second size: {raced.second_failure}.")
    for name, problem in {**raced.verified.failures, **raced.failures}.items():
        sentences.append(f"The {name} plan was ruled out: {problem}.")
    if part_problems:
        sentences.append(f"Some submodules got no graph of their own, because with those {part_problems[0]}.")
    return " ".join(sentences)
