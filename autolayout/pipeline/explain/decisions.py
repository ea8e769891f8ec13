"""A plan as the report lists it: layers, regions, conversions, implementations and code."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from autolayout.core.modules import base_class
from autolayout.errors import brief, swallowed
from autolayout.implementations import registered
from autolayout.layers.code import compile_graph
from autolayout.layers.implementation import Implementation
from autolayout.layers.partition import Layer
from autolayout.layers.rules import kind
from autolayout.pipeline.constraints import narrowed
from autolayout.pipeline.explain.structure import blame, conversion_json, emitted, shape_of
from autolayout.pipeline.records import ModeResult, PlannedProgram, Traced
from autolayout.plan.decide import connected
from autolayout.plan.records import CHANNELS_LAST, TORCH
from autolayout.profiling.records import Total
from autolayout.rewrite.emit import Conversion

logger = logging.getLogger(__name__)
_SECTIONS = ("layers", "regions", "conversions", "implementations", "code")


def _rounded(time_us: float | None) -> float | None:
    return None if time_us is None else round(time_us, 1)


def _candidates(result: ModeResult, planned: PlannedProgram, layer: Layer) -> list[dict[str, Any]]:
    found = result.tuned.spaces[planned].options[layer.name]
    if layer.name in planned.wanted:
        found = narrowed(found, planned.wanted[layer.name], result.traced.saved is not None)
    return [
        {
            "implementation": candidate.choice.implementation,
            "layout": candidate.choice.layout,
            "time_us": _rounded(candidate.time_us),
            "unavailable": candidate.unavailable,
        }
        for candidate in found.candidates
    ]


def _layer(result: ModeResult, planned: PlannedProgram, layer: Layer, region: int | None) -> dict[str, Any]:
    decision, producers = result.plan[planned][layer.name], planned.partition.producer
    cost = result.tuned.before.by_label.get(planned.prefix + layer.name)
    feeding = [producers[value] for value in layer.inputs if value in producers]
    return {
        "id": planned.prefix + layer.name,
        "mode": result.traced.workload.mode,
        "graph": planned.program.module,
        "module": layer.module,
        "ops": [kind(node) for node in layer.nodes],
        "source": blame(layer)["source"],
        "inputs": [planned.prefix + other.name for other in feeding if not other.shape_only],
        "shape": shape_of(layer.output),
        "layout": decision.choice.layout,
        "region": region,
        "implementation": decision.choice.implementation,
        "tuning": decision.choice.tuning,
        "reconvert": decision.choice.reconvert,
        "time_us": None if cost is None else _rounded(cost.time_us),
        "transposes": None if cost is None else cost.transposes.as_json(),
        "cost_us": {"original": _rounded(decision.original_us), "channels_last": _rounded(decision.channels_last_us)},
        "candidates": _candidates(result, planned, layer),
        "reason": decision.reason,
    }


def _region(result: ModeResult, planned: PlannedProgram, names: list[str], number: int) -> dict[str, Any]:
    before, labels = result.tuned.before, [planned.prefix + name for name in names]
    removed = sum((before.by_label[label].transposes for label in labels if label in before.by_label), Total())
    if not before.measured:
        reason = "Its transposes could not be measured."
    elif removed.count:
        reason = f"Removes the {removed.count} transposes ({removed.time_us:,.0f} µs) that the profile found here."
    else:
        reason = "The profile showed no transposes here."
    original_us = converted_us = 0.0
    for decision in map(result.plan[planned].__getitem__, names):
        if decision.original_us is not None and decision.channels_last_us is not None:
            original_us += decision.original_us
            converted_us += decision.channels_last_us
    if original_us:
        reason += f" Timed alone, they take {converted_us:,.0f} µs against {original_us:,.0f} µs."
    return {
        "id": number,
        "mode": result.traced.workload.mode,
        "layers": labels,
        "transposes_removed": removed.as_json() if before.measured else None,
        "reason": reason,
    }


def _conversion(result: ModeResult, planned: PlannedProgram, conversion: Conversion) -> dict[str, Any]:
    space = result.tuned.spaces[planned]
    producer, consumer = planned.partition.producer.get(conversion.value), conversion.layer
    producer_name, time_us = None if producer is None else producer.name, None
    for value in space.values if space.timed else ():
        if value.producer == producer_name and consumer.name in value.consumers:
            time_us = value.enter_us if conversion.to == CHANNELS_LAST else value.leave_us
    return {
        **conversion_json(planned, space, conversion),
        "mode": result.traced.workload.mode,
        "producer": None if producer is None else planned.prefix + producer.name,
        "consumer": None if consumer.output.op == "output" else planned.prefix + consumer.name,
        "time_us": _rounded(time_us),
    }


def _graph_sections(result: ModeResult, planned: PlannedProgram, first_region: int) -> dict[str, list]:
    decisions, shown = result.plan[planned], planned.partition.shown
    inside = [layer.name for layer in shown if decisions[layer.name].choice.layout == CHANNELS_LAST]
    regions = dict(enumerate(connected(inside, result.tuned.spaces[planned].values), first_region))
    region_of = {name: number for number, names in regions.items() for name in names}
    rewritten = emitted(result.tuned, planned, decisions)
    code = {
        "graph": planned.prefix.rstrip("."),
        "mode": result.traced.workload.mode,
        "module": planned.program.module,
        "code": compile_graph(rewritten.graph)[1].strip() + "\n",
    }
    return {
        "layers": [_layer(result, planned, layer, region_of.get(layer.name)) for layer in shown],
        "regions": [_region(result, planned, names, number) for number, names in regions.items()],
        "conversions": [_conversion(result, planned, conversion) for conversion in rewritten.conversions],
        "code": [code],
    }


def plan_sections(results: Sequence[ModeResult]) -> dict[str, list]:
    """Return the report's layers, regions, conversions, implementations and code, for calls in distinct modes."""
    sections: dict[str, list] = {name: [] for name in _SECTIONS}
    for result in results:
        for planned in result.plan:
            for name, entries in _graph_sections(result, planned, len(sections["regions"]) + 1).items():
                sections[name] += entries
    purposes = {entry.name: entry.purpose for entry in registered()}
    for (mode, name), count in Counter(
        (layer["mode"], layer["implementation"]) for layer in sections["layers"]
    ).items():
        if name != TORCH:
            sections["implementations"].append({"name": name, "mode": mode, "layers": count, "reason": purposes[name]})
    return sections


def _matches(entry: Implementation, traced: Traced) -> bool:
    """Return whether a call has a layer that an implementation is for. Only then may its probe import anything."""
    for planned in traced.programs:
        if planned.partition.misfit(entry) is not None:
            continue
        if any(entry.name in (*layer.matches, *layer.declined) for layer in planned.partition.layers):
            return True
        # A module that its implementation declined may since have become part of another layer.
        root = traced.workload.model.get_submodule(planned.program.module)
        called = {base_class(root.get_submodule(call.module)) for call in planned.program.calls}
        if isinstance(entry.layers, tuple) and called.issuperset(entry.layers):
            return True
    return False


def unavailable(results: Sequence[ModeResult]) -> list[dict[str, str]]:
    """Return the implementations that match a layer but cannot run on this machine, each with what is missing."""
    found = []
    for entry in registered():
        if entry.available is None or not any(_matches(entry, result.traced) for result in results):
            continue
        try:
            reason = entry.available()
        except Exception as error:
            swallowed(logger, error, f"asking whether {entry.name} is available")
            reason = f"its probe raised {brief(error)}"
        if reason:
            found.append({"name": entry.name, "reason": reason})
    return found
