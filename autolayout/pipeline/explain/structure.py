"""What stands in a layout's way: barriers, conversions and untraced modules, each with its line and a suggestion."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx

from autolayout.capture.interruptions.nodes import Interruption
from autolayout.capture.program import info, tensor_meta
from autolayout.layers.partition import Layer, Partition
from autolayout.layers.rules import kind
from autolayout.measure.autotune import SearchSpace
from autolayout.measure.observe import MODULE
from autolayout.pipeline.records import PlannedProgram, Tuned, choices_of
from autolayout.plan.decide import decide
from autolayout.plan.records import CHANNELS_LAST, Decisions
from autolayout.rewrite.emit import Conversion, Emitted, emit


def blame(layer: Layer) -> dict[str, Any]:
    """Return where a layer is: its module, its first operation and its source line."""
    source = info(layer.nodes[0]).source
    return {
        "module": layer.module,
        "op": kind(layer.nodes[0]),
        "source": None if source is None else dataclasses.asdict(source),
    }


def shape_of(node: fx.Node) -> list[int] | None:
    """Return the shape that a node's tensor had in the sample's run, or None if it is not one tensor."""
    meta = tensor_meta(node)
    return None if meta is None else list(meta.shape)


def emitted(tuned: Tuned, planned: PlannedProgram, decisions: Decisions) -> Emitted:
    """Return the graph that a plan becomes. Building it neither runs nor marks anything."""
    root = tuned.traced.workload.model.get_submodule(planned.program.module)
    return emit(planned.partition, choices_of(decisions), root, planned.base.cache_weights)


def _had_a_choice(space: SearchSpace, layer: Layer) -> bool:
    """Return whether an implementation could have taken a barrier over. No timing counts, so the answer repeats."""
    candidates = space.untimed_options[layer.name].candidates
    return any(c.default and c.choice.layout == CHANNELS_LAST and not c.unavailable for c in candidates)


def _how_to_keep_it(node: fx.Node) -> str:
    if kind(node) in ("reshape", "reshape_as", "view", "view_as", "unflatten"):
        return "Only code that leaves the tensor's axes as they are avoids this conversion."
    if kind(node) == "contiguous":
        return "Remove the call if nothing after it needs those strides."
    return "Register an implementation for its module that does."


def _why_an_input_is_converted(planned: PlannedProgram, value: fx.Node) -> tuple[str, str]:
    """Return the reason and the suggestion. The caller chooses the layout of the model's own inputs only."""
    if value.op != "placeholder":
        return "the model stores this tensor in another layout", ""
    if planned.program.module:
        return "the untraced module that calls this one passes another layout", ""
    return "the input arrives in another layout", "Optimize with, and pass, a channels_last input."


def conversion_json(planned: PlannedProgram, space: SearchSpace, conversion: Conversion) -> dict[str, Any]:
    """Return a conversion as a report lists it, named after the layer that forces it: the one outside the region."""
    layer, producer = conversion.layer, planned.partition.producer.get(conversion.value)
    cause = producer if conversion.to == CHANNELS_LAST and producer is not None else layer
    if producer is layer:
        reason, suggestion = f"{kind(layer.output)} does not keep the layout", _how_to_keep_it(layer.output)
    elif conversion.to == CHANNELS_LAST and producer is None:
        reason, suggestion = _why_an_input_is_converted(planned, conversion.value)
    elif cause.barrier is not None and not _had_a_choice(space, cause):
        reason, suggestion = cause.barrier.reason, cause.barrier.suggestion
    else:
        reason, suggestion = f"with its neighbours, the {kind(cause.nodes[0])} is cheaper as it was", ""
    shape = shape_of(conversion.value)
    return {**blame(cause), "to": conversion.to, "shape": shape, "reason": reason, "suggestion": suggestion}


def _barriers(partition: Partition, decisions: Decisions) -> list[dict[str, Any]]:
    """Return the barriers that touch a region, and every interruption."""
    found = []
    inside = {name for name, decision in decisions.items() if decision.choice.layout == CHANNELS_LAST}
    shown = set(partition.shown)
    for layer in partition.layers:
        before = [partition.producer[value] for value in layer.inputs if value in partition.producer]
        borders = any(other.name in inside for other in (*before, *partition.consumers.get(layer.output, ())))
        images = any(value in partition.analysis.images for value in (*layer.inputs, layer.output))
        barrier = layer.barrier if layer in shown and layer.name not in inside and borders and images else None
        if isinstance(layer.output.target, Interruption):
            barrier = partition.analysis.barriers[layer.output]
        if barrier is not None:
            found.append({**blame(layer), "reason": barrier.reason, "suggestion": barrier.suggestion})
    return found


def structure(tuned: Tuned) -> dict[str, Any]:
    """Return the part of a report that no timing can change. It describes the plan that takes every default."""
    barriers, untraced, conversions = [], [], []
    for entry in tuned.traced.capture.untraced:
        cost = tuned.before.by_label.get(MODULE + entry.module)
        untraced.append({**dataclasses.asdict(entry), "time_us": None if cost is None else cost.time_us})
    for planned, space in tuned.spaces.items():
        decisions = decide(space.untimed_options, space.untimed_values, force=True)
        barriers += _barriers(planned.partition, decisions)
        for conversion in emitted(tuned, planned, decisions).conversions:
            conversions.append(conversion_json(planned, space, conversion))
    return {"barriers": barriers, "untraced": untraced, "conversions": conversions}
