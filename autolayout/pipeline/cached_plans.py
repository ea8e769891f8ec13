"""Keep a call's measured plan on disk, so that a later process only has to verify it.

An entry's key has two parts. The first is known before the call is traced, and tells whether planning will be cheap.
The second is a digest of the traced graphs, so an entry is only ever applied to the very graphs that it was made for.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch

from autolayout import disk_cache
from autolayout.capture.program import Program
from autolayout.core.arguments import tensors_in
from autolayout.measure.autotune import SearchSpace
from autolayout.measure.cached_timings import candidate_from_json, candidate_to_json, is_usable, timing_conditions
from autolayout.measure.check_candidates import OUT_OF_MEMORY
from autolayout.pipeline import verdicts
from autolayout.pipeline.arguments import Settings
from autolayout.pipeline.records import CandidatePlan, ModeResult, PlannedProgram, Raced, Traced, Tuned, Verified
from autolayout.pipeline.replay import architecture_id
from autolayout.plan.records import Candidates, Choice, Decision, Decisions, Value
from autolayout.profiling.records import Profile
from autolayout.sandbox.subject import Workload
from autolayout.verify.check import Verdict
from autolayout.verify.race import Race, Ratio

logger = logging.getLogger(__name__)


def _modes(workload: Workload) -> tuple[bool, ...]:
    model, training = workload.model, workload.is_in_train_mode
    return workload.modes or tuple(m.training if model.training == training else training for m in model.modules())


def _describe_tensor(tensor: torch.Tensor) -> tuple:
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.dtype, tensor.layout
    return tensor.dtype, tensor.shape, tensor.stride()


def _call_key(workload: Workload, settings: Settings) -> str:
    model = workload.model
    weights = [(weight.dtype, workload.training and weight.requires_grad) for weight in model.parameters()]
    call = workload.method, _modes(workload), list(map(_describe_tensor, tensors_in(workload.arguments)))
    options = settings.cache_weights, sorted(settings.untouchable), sorted(settings.pins.items())
    return disk_cache.digest((timing_conditions(workload), architecture_id(model), weights, call, options))


def _describe_program(program: Program) -> tuple:
    rows = [(r.name, r.op, r.target, r.args, r.kwargs, {**vars(r.info), "source": None}) for r in program.rows]
    return program.module, program.method, program.conditions.grad, program.conditions.autocast, rows


def _describe_layers(planned: PlannedProgram) -> tuple:
    partition = planned.partition
    entries = {name: entry for layer in partition.layers for name, (entry, _) in layer.matches.items()}
    usable = []
    for name, entry in entries.items():
        try:
            if not partition.misfit(entry) and not (entry.available and entry.available()):
                usable.append(name)
        except Exception as error:  # the stages report it
            logger.debug("the probe of %s raised", name, exc_info=error)
    return [(layer.name, len(layer.nodes), list(layer.matches)) for layer in partition.layers], usable


def _graphs_key(traced: Traced) -> str:
    graphs = [
        (_describe_program(planned.program), _describe_layers(planned), [part.module for part, _ in planned.parts])
        for planned in traced.programs
    ]
    # A race of the graphs alone gives another speed-up than one with the code between them.
    raced_between = traced.request.repeats_whole and any(planned.program.module for planned in traced.programs)
    return disk_cache.digest((graphs, raced_between))


def is_cached(workload: Workload, settings: Settings) -> bool:
    """Return whether the cache most likely has a call's plan. Nothing is traced or run."""
    return settings.reads_cache and is_usable() and disk_cache.has(disk_cache.PLAN, _call_key(workload, settings))


def _options_to_json(options: Mapping[str, Candidates]) -> dict[str, Any]:
    return {
        name: {**vars(layer), "candidates": list(map(candidate_to_json, layer.candidates))}
        for name, layer in options.items()
    }


def _options_from_json(data: Mapping[str, Any]) -> dict[str, Candidates]:
    return {
        name: Candidates(**{**layer, "candidates": tuple(map(candidate_from_json, layer["candidates"]))})
        for name, layer in data.items()
    }


def _graph_to_json(space: SearchSpace, decisions: Decisions) -> dict[str, Any]:
    return {
        "decisions": {name: {**vars(found), "choice": vars(found.choice)} for name, found in decisions.items()},
        "options": [_options_to_json(options) for options in (space.options, space.untimed_options)],
        "values": [list(map(vars, values)) for values in (space.values, space.untimed_values)],
    }


def _space_from_json(graph: Mapping[str, Any]) -> SearchSpace:
    options, untimed_options = map(_options_from_json, graph["options"])
    values, untimed_values = (
        [Value(**{**value, "consumers": tuple(value["consumers"])}) for value in found] for found in graph["values"]
    )
    return SearchSpace(options, values, untimed_options, untimed_values, timed=True)


def _decisions_from_json(graph: Mapping[str, Any], planned: PlannedProgram) -> Decisions:
    stored = {layer.name: graph["decisions"][layer.name] for layer in planned.partition.layers}
    return {name: Decision(**{**found, "choice": Choice(**found["choice"])}) for name, found in stored.items()}


def _race_from_json(data: Mapping[str, Any] | None) -> Race | None:
    if data is None:
        return None
    ratios = {name: data[name] and Ratio(**data[name]) for name in ("vs_original", "vs_one_liner")}
    return Race(**{**data, **ratios})


def _would_repeat(result: ModeResult, raced: Raced) -> bool:
    """Return whether another run would come to the same result, rather than have more memory or less noise."""
    if raced.failures or raced.second_failure or raced.verified.failures or not result.parts_passed:
        return False
    layers = [layer for space in result.tuned.spaces.values() for layer in space.options.values()]
    if any(candidate.unavailable == OUT_OF_MEMORY for layer in layers for candidate in layer.candidates):
        return False
    return raced.race is not None and (result.applied or raced.race.vs_original.high < 1)


def write(result: ModeResult, settings: Settings) -> None:
    """Store a plan that has just been measured."""
    traced, raced = result.traced, result.raced
    if traced.budget_s is None or raced is None or not is_usable():
        return
    if raced.winner is not None and _would_repeat(result, raced):
        data = {
            "budget_s": traced.budget_s,
            "name": raced.winner.name,
            "graphs": [_graph_to_json(result.tuned.spaces[planned], found) for planned, found in result.plan.items()],
            "races": [race and dataclasses.asdict(race) for race in (raced.race, raced.second_race)],
        }
        disk_cache.write(data, disk_cache.PLAN, _call_key(traced.workload, settings), _graphs_key(traced))
    disk_cache.trim()


def read(traced: Traced, settings: Settings) -> Raced | None:
    """Return a call's plan and its races as they were stored, or None. The plan has not been verified yet.

    A plan that was made with a smaller budget is passed over, except in the midst of a program.
    """
    if traced.budget_s is None or not (traced.programs and settings.reads_cache and is_usable()):
        return None
    data = disk_cache.read(disk_cache.PLAN, _call_key(traced.workload, settings), _graphs_key(traced))
    if data is None:
        return None
    try:
        if data["budget_s"] < traced.budget_s and not settings.on_demand:
            return None
        graphs = dict(zip(traced.programs, data["graphs"], strict=True))
        spaces = {planned: _space_from_json(graph) for planned, graph in graphs.items()}
        plan = {planned: _decisions_from_json(graph, planned) for planned, graph in graphs.items()}
        winner = CandidatePlan(data["name"], plan, Verdict(), is_default=False)
        race, second_race = map(_race_from_json, data["races"])
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        logger.info("a cached plan is ignored: %r", error)
        return None
    verified = Verified(Tuned(traced, Profile(verdicts.NOT_PROFILED), spaces), plan, (winner,), sought_second=False)
    return Raced(verified, winner, race, second_race, from_cache=True)
