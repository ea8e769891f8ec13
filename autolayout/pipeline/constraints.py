"""The choices that are made before anything is measured: by ``pin=``, or by a saved plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from torch import nn

from autolayout.capture.operators import CONVOLUTIONS
from autolayout.capture.program import info
from autolayout.errors import InputError
from autolayout.layers.candidates import refusal
from autolayout.layers.partition import Layer
from autolayout.layers.rules import kind
from autolayout.pipeline.arguments import Settings
from autolayout.pipeline.records import ModeResult, PlannedProgram, Traced
from autolayout.plan.decide import restricted
from autolayout.plan.records import TORCH, Candidates, Choice, Choices
from autolayout.weights.cache import WeightCache


def _pin_of(layer: Layer, pins: Mapping[str, str]) -> str | None:
    """Return the implementation that is pinned on a layer's convolution, or else on its first operation."""
    modules = [info(node).module for node in layer.nodes if kind(node) in CONVOLUTIONS] + [layer.module]
    return next((pins[module] for module in modules if module in pins), None)


def _pinned(planned: PlannedProgram, pins: Mapping[str, str]) -> Choices:
    choices = {}
    for layer in planned.partition.layers:
        name = _pin_of(layer, pins)
        if name is not None and (name == TORCH or name in layer.matches):
            choices[layer.name] = Choice(implementation=name)
    return choices


def constrained(traced: Traced, settings: Settings) -> Traced:
    """Return a call whose graphs carry the choices that are already made. Raises InputError if a plan does not fit."""
    saved, wanted = None, [_pinned(planned, settings.pins) for planned in traced.programs]
    if settings.saved is not None and traced.request.refusal is None:
        saved, wanted = settings.saved.choices(traced)
    pairs = zip(traced.programs, wanted, strict=True)
    programs = tuple(dataclasses.replace(planned, wanted=choices) for planned, choices in pairs)
    return dataclasses.replace(traced, programs=programs, saved=saved)


def constrain_all(calls: Sequence[Traced], settings: Settings) -> list[Traced]:
    """Return the calls ``constrained``. A saved plan must fit the main one, and need not know the others.

    Raises:
        InputError: The plan does not fit, or no layer accepts a pinned implementation.
    """
    found: list[Traced] = []
    for traced in calls:
        is_main = not found
        if not is_main and settings.saved is not None and not settings.saved.calls_like(traced.workload):
            found.append(Traced(dataclasses.replace(traced.request, refusal="The saved plan does not cover it.")))
            continue
        try:
            found.append(constrained(traced, settings))
        except InputError as error:
            if is_main or traced.request.implied:
                raise
            found.append(Traced(dataclasses.replace(traced.request, refusal=f"Not planned: {error}")))
    _check_pins_match(found, settings.pins)
    return found


def narrowed(candidates: Candidates, wanted: Choice, replayed: bool) -> Candidates:
    """Return a layer's candidates without those that a choice already made excludes."""
    if not replayed:
        return restricted(candidates, wanted.implementation, None, "pin= chose for it")
    reason = "the saved plan chose for it"
    exact = restricted(candidates, wanted.implementation, wanted.layout, reason)
    if exact is not candidates:
        return exact
    return restricted(candidates, None, wanted.layout, reason)  # the layout carries over, with its next default


def _cannot_pin(name: str, reasons: Sequence[str]) -> InputError:
    return InputError(f"{name} cannot be pinned there: {reasons[0] if reasons else 'it matches none of those layers'}")


def _refusals(planned: PlannedProgram, layer: Layer, name: str, model: nn.Module) -> list[str | None]:
    """Return why an implementation declines a layer in each of its layouts, with None where it accepts."""
    if name not in layer.matches:
        return [layer.declined[name]] if name in layer.declined else []
    root = model.get_submodule(planned.program.module)
    cache = WeightCache(root, planned.partition.cache_weights)
    layouts = layer.matches[name][0].layouts
    return [refusal(planned.partition, layer, Choice(layout, name), root, cache) for layout in layouts]


def _check_pins_match(calls: Sequence[Traced], pins: Mapping[str, str]) -> None:
    if any(traced.request.refusal and not traced.request.implied for traced in calls):
        return  # it may be meant for the call that has no graphs
    for name in sorted(set(pins.values()) - {TORCH}):
        reasons = [
            reason
            for traced in calls
            for planned in traced.programs
            for layer in planned.partition.layers
            if _pin_of(layer, pins) == name
            for reason in _refusals(planned, layer, name, traced.workload.model)
        ]
        if None not in reasons:
            raise _cannot_pin(name, [reason for reason in reasons if reason])


def check_pins_held(results: Sequence[ModeResult], pins: Mapping[str, str]) -> None:
    """Raise InputError if a pinned implementation was ruled out on all of its layers, once it had been run."""
    if any(not result.plan and not result.traced.request.implied for result in results):
        return
    for name in sorted(set(pins.values()) - {TORCH}):
        used, reasons = False, []
        for result in results:
            for planned, decisions in result.plan.items():
                for layer in (layer for layer in planned.partition.layers if _pin_of(layer, pins) == name):
                    used = used or decisions[layer.name].choice.implementation == name
                    candidates = result.tuned.spaces[planned].options[layer.name].candidates
                    reasons += [c.unavailable for c in candidates if c.choice.implementation == name and c.unavailable]
        if not used:
            raise _cannot_pin(name, reasons)
