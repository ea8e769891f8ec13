"""Assemble the JSON record of a run."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autolayout.capture.program import info
from autolayout.core.modules import base_class
from autolayout.measure.observe import MODULE
from autolayout.pipeline.explain.decisions import plan_sections, unavailable
from autolayout.pipeline.explain.environment import environment
from autolayout.pipeline.explain.structure import structure
from autolayout.pipeline.records import ModeResult, Raced, Traced
from autolayout.pipeline.replay import architecture_id, describe_call, inputs_of
from autolayout.plan.records import ORIGINAL
from autolayout.profiling import clock
from autolayout.profiling.records import Profile
from autolayout.report.schema import FORMAT, SECTIONS
from autolayout.verify.race import ONE_LINER, ORIGINAL_MODEL, PLAN, TORCH_COMPILE, Race


def _summary(traced: Traced, profile: Profile) -> dict[str, Any]:
    modules = {p.prefix + layer.name: layer.module for p in traced.programs for layer in p.partition.layers}
    return profile.summary(lambda label: modules.get(label, label.removeprefix(MODULE)))


def _steps(result: ModeResult) -> list[dict[str, Any]]:
    """Return one entry for each call of a leaf module. A fused layer's time stands at its first module."""
    traced, costs = result.traced, result.tuned.before.by_label
    times: dict[str, float] = defaultdict(float)
    layouts = {}
    for planned in traced.programs:
        for layer in planned.partition.shown:
            if (cost := costs.get(planned.prefix + layer.name)) is not None:
                times[layer.module] += cost.time_us
            if result.applied:
                layout = result.plan[planned][layer.name].choice.layout
                layouts.update({info(node).module: layout for node in layer.nodes})
    calls, steps = Counter(step.module for step in traced.capture.steps), []
    for step in traced.capture.steps:
        module = traced.workload.model.get_submodule(step.module)
        in_python = costs.get(MODULE + step.module)
        time_us = times.get(step.module) if in_python is None else in_python.time_us
        entry = {
            "name": step.module,
            "type": base_class(module).__name__,
            "inputs": step.inputs,
            "outputs": step.outputs,
            "parameters": sum(parameter.numel() for parameter in module.parameters()),
            "layout": layouts.get(step.module, ORIGINAL),
            "time_us": None if time_us is None else round(time_us / calls[step.module], 1),
        }
        steps.append(entry)
    return steps


def profile_record(result: ModeResult) -> dict[str, Any]:
    """Return the record of a call's own code, without a plan."""
    workload, capture = result.traced.workload, result.traced.capture
    return {
        "format": FORMAT,
        "kind": "profile",
        "command": None,
        "model": {
            "name": base_class(workload.model).__name__,
            "method": workload.method,
            "parameters": sum(parameter.numel() for parameter in workload.model.parameters()),
            "inputs": inputs_of(workload),
            "convolutions": capture.convolutions,
            "convolutions_in_graph": capture.convolutions_in_graph,
        },
        "mode": workload.mode,
        "environment": environment(workload),
        "before": _summary(result.traced, result.tuned.before),
        "after": None,
        "speedup": None,
        "structure": structure(result.tuned),
        "steps": _steps(result),
        "plan": None,
        "trace": None,
    }


def _speedup(race: Race | None) -> dict[str, Any] | None:
    if race is None:
        return None
    return {
        "vs_original": dataclasses.asdict(race.vs_original),
        "vs_one_liner": None if race.vs_one_liner is None else dataclasses.asdict(race.vs_one_liner),
        "one_liner_error": race.one_liner_error,
        "rounds": race.rounds,
        "times_us": {name: race.times_us.get(name) for name in (ORIGINAL_MODEL, ONE_LINER, TORCH_COMPILE, PLAN)},
    }


def _second_size(raced: Raced | None) -> dict[str, Any] | None:
    if raced is None or raced.winner is None or not raced.verified.sought_second:
        return None
    if raced.verified.second is None:
        return {"inputs": [], "reason": "The model accepts none of the other sizes that were tried.", "speedup": None}
    reason = "Verified against the original."
    if fallbacks := raced.winner.verdict.second_fallbacks:
        reason += f" A call ran the model's own code: {fallbacks[0]}."
    return {"inputs": inputs_of(raced.verified.second), "reason": reason, "speedup": _speedup(raced.second_race)}


def _verdict(result: ModeResult) -> dict[str, Any]:
    winner = result.raced and result.raced.winner
    return {
        "applied": result.applied,
        "reason": result.reason,
        "speedup": None if result.raced is None else _speedup(result.raced.race),
        "second_size": _second_size(result.raced),
        "unchecked": list(winner.verdict.unchecked) if winner else [],
        "sample_size_only": result.sample_size_only,
        "compiled": result.compiled,
        "from_cache": result.raced is not None and result.raced.from_cache,
    }


def _call(result: ModeResult, is_main: bool, leads_its_mode: bool) -> dict[str, Any]:
    """Return an entry of ``plan.calls``. The details of the first call in each mode are the plan's own lists."""
    workload, capture = result.traced.workload, result.traced.capture
    return {
        **describe_call(workload),
        "count": result.traced.request.count,
        "convolutions": capture.convolutions,
        "convolutions_in_graph": capture.convolutions_in_graph,
        "untraced": [entry.module for entry in capture.untraced],
        "structure": None if is_main else structure(result.tuned),
        "submodules_verified": result.parts_passed,
        **_verdict(result),
        "details": None if leads_its_mode else plan_sections([result]),
    }


def _cached_bytes(result: ModeResult) -> int:
    winner = result.raced and result.raced.winner
    return winner.verdict.cached_bytes if winner and result.applied else 0


def optimize_record(results: Sequence[ModeResult], after: Profile, strategy: str, start: float) -> dict[str, Any]:
    """Return the record of a whole run.

    Args:
        results: What became of each call. The first is the main one.
        after: The profile of the main call with its plan.
        strategy: How the plans were chosen.
        start: When the run began, by ``clock.now``.
    """
    main = results[0]
    leaders: dict[str, ModeResult] = {}
    for result in results:
        leaders.setdefault(result.traced.workload.mode, result)
    record = {**profile_record(main), "kind": "optimize", "after": _summary(main.traced, after)}
    plan = {
        "strategy": strategy,
        "fingerprint": architecture_id(main.traced.workload.model),
        "applied": main.applied,
        "reason": main.reason,
        "cached_weight_bytes": sum(map(_cached_bytes, results)),
        "modes": {mode: _verdict(result) for mode, result in leaders.items()},
        "calls": [_call(result, result is main, result in leaders.values()) for result in results],
        "unavailable": unavailable(results),
        **plan_sections(list(leaders.values())),
        "seconds": round(clock.now() - start, 2),
    }
    return {**record, "speedup": _verdict(main)["speedup"], "plan": plan}


def unplanned_record(model: nn.Module) -> dict[str, Any]:
    """Return the record of a model that has no plan yet."""
    reason = "No call has been planned yet, so the model runs its own code."
    parameters = sum(weight.numel() for weight in model.parameters() if not nn.parameter.is_lazy(weight))
    return {
        **dict.fromkeys(("command", "mode", "after", "speedup", "structure", "trace")),
        "format": FORMAT,
        "kind": "optimize",
        "model": {"name": base_class(model).__name__, "parameters": parameters},
        "environment": {},
        "before": {"measured": False, "reason": "no call has been planned yet"},
        "steps": [],
        "plan": {"applied": False, "reason": reason, "modes": {}, "calls": [], **{name: [] for name in SECTIONS}},
    }


def calls_in(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the calls that a record's plan covers. One without a list of them has ``forward`` in each of its modes."""
    plan = record["plan"]
    by_mode = [{"mode": mode, **outcome} for mode, outcome in plan.get("modes", {}).items()]
    return [{"method": "forward", "convolutions": None, **call} for call in plan.get("calls") or by_mode]


def merged_record(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the first of some records of one model, with the calls of the others added to its own."""
    main, *others = records
    if not others:
        return main
    calls, modes = calls_in(main), dict(main["plan"]["modes"])
    sections = {name: list(main["plan"].get(name, ())) for name in SECTIONS}
    for record in others:
        plan = record["plan"]
        for call in calls_in(record):
            own = {name: [item for item in plan.get(name, ()) if item["mode"] == call["mode"]] for name in SECTIONS}
            details = call.get("details") or own
            call = {**call, "structure": call.get("structure") or record["structure"], "details": details}
            if call["mode"] not in modes:  # the details of the first call in each mode are the plan's own lists
                modes[call["mode"]], call["details"] = plan["modes"][call["mode"]], None
                sections = {name: items + details[name] for name, items in sections.items()}
            calls.append(call)
    return {**main, "plan": {**main["plan"], **sections, "modes": modes, "calls": calls}}
