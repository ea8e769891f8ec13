"""The CI gate: a pure function from reports and limits to a list of failures."""

from __future__ import annotations

from autolayout.errors import InputError
from autolayout.report import baseline as baselines
from autolayout.report import calls, summary, wording
from autolayout.report.calls import PlannedCall
from autolayout.report.gate_result import Failure, GateResult
from autolayout.report.schema import Record

# When a call is planned depends on the clock, so a program's share differs a little from run to run.
SHARE_DROP = 5.0  # percentage points
_NO_RACE = "`--strategy channels_last`, `--plan` and `--trace` run no race; record the report without them."


def check(
    report: Record,
    baseline: Record | None = None,
    *,
    max_transpose_share: float | None = None,
    min_speedup: float | None = None,
    max_slowdown: float | None = None,
    remaining_only: bool = False,
    min_share: float | None = None,
    max_share_drop: float | None = None,
    allow_skipped: bool = False,
) -> GateResult:
    """Apply every gate that was asked for. A gate that cannot be applied fails.

    Args:
        report: A completed record.
        baseline: A completed record that the report may not be worse than.
        max_transpose_share: The largest percentage of kernel time that transposes may take.
        min_speedup: The speed-up that the report's interval must reach.
        max_slowdown: The percentage by which the report may be slower than the baseline, beyond their intervals.
        remaining_only: Compare the optimized models' layout work, instead of the originals'.
        min_share: The least percentage of a program's convolution calls that must run fast.
        max_share_drop: The percentage points by which that share may be below the baseline's.
        allow_skipped: Pass although the baseline was recorded so differently that a comparison cannot be made.

    Returns:
        Every failure, pass and note.

    Raises:
        InputError: The baseline is of another model or kind of run, or a gate is not for this kind of report.
    """
    result = GateResult(allow_skipped=allow_skipped)
    if baseline is not None:
        baselines.require_comparable(report, baseline)
    if report["kind"] == "program":
        if remaining_only or (max_transpose_share, min_speedup, max_slowdown) != (None, None, None):
            raise InputError(
                "the report is of a whole program, which has no transposes and no race to gate; "
                "use --min-share, or --baseline with or without --max-share-drop"
            )
        _check_program(result, report, baseline, min_share, SHARE_DROP if max_share_drop is None else max_share_drop)
        return result
    if (min_share, max_share_drop) != (None, None):
        raise InputError(
            "--min-share and --max-share-drop gate the report of `autolayout run`, "
            f"but this one is of {baselines.run_kind(report)}"
        )
    if remaining_only:
        _require_plans(report, baseline)
    if max_transpose_share is not None:
        _check_transpose_share(result, report, max_transpose_share)
    if min_speedup is not None:
        _check_speedup(result, report, min_speedup)
    if baseline is not None:
        baselines.compare(result, report, baseline, remaining_only)
        if max_slowdown is not None:
            _check_times(result, report, baseline, max_slowdown)
        else:
            _note_slowdowns(result, report, baseline)
    if not result.failures and not result.passes:
        result.notes.append("The report is valid. Give --baseline, --max-transpose-share or --min-speedup to gate it.")
    return result


def _check_program(
    result: GateResult, report: Record, baseline: Record | None, minimum: float | None, drop: float
) -> None:
    if minimum is None and baseline is None:
        result.notes.append("The report is valid. Give --min-share or --baseline to gate it.")
        return
    for name, run in (("program", report), ("baseline's program", baseline)):
        if run is not None and (code := run["program"]["exit_code"]):
            result.judge(False, f"The {name} ended with exit code {code}, so its share is not that of a whole run.")
    share = summary.fast_share(report)
    if share is None:
        result.judge(False, "The share was not measured: no convolution ran inside a module.")
        return
    found = f"{summary.fast_share_text(report)} of the convolution calls ran fast"
    if minimum is not None:
        result.judge(share >= minimum, f"{found}; the minimum is {minimum:g}%.")
    if baseline is None:
        return
    if (old_share := summary.fast_share(baseline)) is None:
        result.judge(False, "The baseline's share was not measured: no convolution ran inside a module.")
    else:
        before = f"against {summary.fast_share_text(baseline)} in the baseline"
        result.judge(share >= old_share - drop, f"{found}, {before}; it may drop by {drop:g} points.")


def _check_transpose_share(result: GateResult, report: Record, limit: float) -> None:
    profile = report["after"] if report["kind"] == "optimize" else report["before"]
    share = summary.share(profile)
    if share is None:
        reason = wording.sentence(profile["reason"]) if profile else ""
        result.judge(False, f"The transpose share was not measured. {reason}".strip())
    else:
        result.judge(share <= limit, f"Transposes take {share:.3g}% of kernel time; the limit is {limit:g}%.")


def _require_plans(report: Record, baseline: Record | None) -> None:
    for name, record in (("report", report), ("baseline", baseline)):
        if record is not None and not record["plan"]:
            raise InputError(
                f"--remaining-only gates what is left after optimizing, but the {name} has no optimized model; "
                "make it with `autolayout profile MODEL`, or leave the flag out"
            )


def _ratio(ratio: Record) -> str:
    return f"{ratio['median']:.2f}x ({wording.interval(ratio)})"


def _check_speedup(result: GateResult, report: Record, minimum: float) -> None:
    ratio = calls.delivered(calls.planned_calls(report)[0].verdict) if report["plan"] else None
    if ratio is None:
        result.fail(Failure("The speed-up was not measured.", suggestion=_NO_RACE))
    else:
        # Only an interval that lies wholly below the minimum fails; the median alone would flake.
        result.judge(ratio["high"] >= minimum, f"The speed-up is {_ratio(ratio)}; the minimum is {minimum:g}x.")


def _note_slowdowns(result: GateResult, report: Record, baseline: Record) -> None:
    """Point out a speed-up that fell by more than noise, which no gate that was asked for looks at."""
    for new_call, old_call in calls.paired(report, baseline):
        if new_call is None:
            continue
        new, old = calls.delivered(new_call.verdict), calls.delivered(old_call.verdict)
        if new and old and new["high"] * baselines.NOISE < old["low"]:
            fall = f"fell from {old['median']:.2f}x to {new['median']:.2f}x"
            result.notes.append(f"The speed-up in {new_call.name} {fall}. `--max-slowdown` gates that.")


def _check_times(result: GateResult, report: Record, baseline: Record, percent: float) -> None:
    for name, run in (("report", report), ("baseline", baseline)):
        if not run["plan"] or not run["speedup"]:
            result.fail(Failure(f"The {name}'s speed was not measured.", suggestion=_NO_RACE))
            return
    if conditions := baselines.differences(report, baseline):
        result.skip(f"Times were not compared: the baseline differs in {conditions}.")
        return
    for index, (new, old) in enumerate(calls.paired(report, baseline)):
        if new is None or not old.verdict["speedup"]:
            continue  # a missing call has been reported already
        where = f" in {new.name}" if index else ""
        if new.key != old.key:
            result.skip(f"Times{where} were not compared: the baseline's call has other inputs or another autocast.")
        else:
            _check_call_times(result, new, old, percent, where)


def _check_call_times(
    result: GateResult, new_call: PlannedCall, old_call: PlannedCall, percent: float, where: str
) -> None:
    new, old = calls.delivered(new_call.verdict), calls.delivered(old_call.verdict)
    if new is None or old is None:
        result.judge(False, f"The speed{where} was not measured. {wording.sentence(new_call.verdict['reason'])}")
        return
    slack, allowed = 1 + percent / 100, f"{percent:g}% is allowed beyond the intervals"
    speedups = f"The speed-up{where} is {_ratio(new)} and was {_ratio(old)}"
    result.judge(new["high"] * slack >= old["low"], f"{speedups}; {allowed}.")
    new_us, old_us = (call.verdict["speedup"]["times_us"]["original"] for call in (new_call, old_call))
    if not (new_us and old_us and new["median"] and old["median"]):
        result.judge(False, f"The time of a step{where} was not measured.")
        return
    # A step's interval is the original's time over the speed-up's: new_us / high against old_us / low.
    times = f"takes {wording.duration(new_us / new['median'])} and took {wording.duration(old_us / old['median'])}"
    result.judge(new_us * old["low"] <= old_us * new["high"] * slack, f"A step{where} {times}; {allowed}.")
