"""Read the plan in a saved report, and check that it fits the model. A plan is names only: no code comes from it."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autolayout import devices
from autolayout.capture.frames import summarize
from autolayout.core.modules import base_class
from autolayout.errors import InputError
from autolayout.guards.object_info import class_name
from autolayout.implementations import registered
from autolayout.pipeline.explain.environment import dtype_name, environment
from autolayout.pipeline.matching import Misfit, carry_over, has_the_same_graphs
from autolayout.pipeline.records import SavedCall, SavedLayer, Traced
from autolayout.plan.records import LAYOUTS, TORCH, Choice, Choices
from autolayout.report import Report, schema
from autolayout.sandbox.subject import Workload

Saved = Report | dict[str, Any] | str | os.PathLike[str]
_MUST_AGREE = ("device_name", "torch", "autolayout", "dtype")


def architecture_id(model: nn.Module, name_of: Callable[[type], str] = class_name) -> str:
    """Return a digest of a model's modules and weight shapes, without its values, mode, device or inputs."""
    modules = [(path, name_of(base_class(module))) for path, module in model.named_modules()]
    shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
    return hashlib.sha256(repr((modules, shapes)).encode()).hexdigest()[:16]


def inputs_of(workload: Workload) -> list[str]:
    """Return a call's arguments as a report lists them."""
    args, kwargs = workload.arguments[0][0] if workload.calls else workload.arguments
    return [text for value in (*args, *kwargs.values()) for text in summarize(value)]


def describe_call(workload: Workload) -> dict[str, Any]:
    """Return the fields by which a report tells its calls apart."""
    autocast = dtype_name(workload.autocast)
    return {"method": workload.method, "mode": workload.mode, "inputs": inputs_of(workload), "autocast": autocast}


def _misfit(name: str, why: str) -> InputError:
    return InputError(f"{name} does not fit this model: {why}. Optimize without a plan to make a new one.")


def _describe(method: str, mode: str) -> str:
    return mode if method == "forward" else f"{mode} with {method}"


@dataclass(frozen=True)
class SavedPlan:
    """A plan that was made for this architecture. ``name`` is what errors call it."""

    name: str
    calls: tuple[SavedCall, ...]

    def calls_like(self, workload: Workload) -> list[SavedCall]:
        """Return the saved calls of the same method and mode."""
        return [call for call in self.calls if (call.method, call.mode) == (workload.method, workload.mode)]

    def choices(self, traced: Traced) -> tuple[SavedCall, list[Choices]]:
        """Return the saved call that fits a traced one, and its choices for each of the graphs.

        Raises:
            InputError: No saved call fits.
        """
        workload, problems = traced.workload, []

        def unlikeness(call: SavedCall) -> tuple[bool, ...]:
            other_autocast = call.autocast != dtype_name(workload.autocast)
            return not has_the_same_graphs(call, traced), other_autocast, call.inputs != tuple(inputs_of(workload))

        for call in sorted(self.calls_like(workload), key=unlikeness):
            try:
                return call, carry_over(call, traced)
            except Misfit as problem:
                problems.append(str(problem))
        covered = " and ".join(dict.fromkeys(_describe(call.method, call.mode) for call in self.calls))
        problems.append(f"it was made for {covered or 'no call'}, not for {_describe(workload.method, workload.mode)}")
        raise _misfit(self.name, problems[0])


def _layers(name: str, layers: Sequence[Mapping[str, Any]]) -> tuple[SavedLayer, ...]:
    found = []
    for layer in layers:
        if layer["layout"] not in LAYOUTS:
            raise InputError(f"{name} has the unknown layout {layer['layout']!r}")
        if not layer["ops"]:
            raise InputError(f"{name} has a layer without operations, {layer['id']!r}")
        choice = Choice(layer["layout"], layer["implementation"], layer["tuning"], bool(layer.get("reconvert")))
        found.append(SavedLayer(str(layer.get("graph", "")), layer["module"], tuple(layer["ops"]), choice))
    return tuple(found)


def _calls(name: str, record: Mapping[str, Any], made_here: bool) -> list[SavedCall]:
    """Return a report's calls. One without a list of them has a call of ``forward`` in each of its modes."""
    plan, calls, known = record["plan"], [], {TORCH, *(entry.name for entry in registered())}
    untraced = [entry["module"] for entry in (record["structure"] or {}).get("untraced", ())]
    by_mode = [{"mode": mode, "untraced": untraced, **outcome} for mode, outcome in plan["modes"].items()]
    for call in plan.get("calls") or by_mode:
        layers = [layer for layer in plan["layers"] if layer["mode"] == call["mode"]]
        if call.get("details"):
            layers = call["details"]["layers"]
        saved = SavedCall(
            method=call.get("method") or "forward",
            mode=call["mode"],
            inputs=tuple(call.get("inputs") or ()),
            applied=bool(call["applied"]),
            sample_size_only=bool(call.get("sample_size_only")),
            layers=_layers(name, layers),
            untraced=frozenset(call.get("untraced") or ()),
            autocast=call.get("autocast") or None,
            proven_here=made_here and call.get("submodules_verified") is True,
            compiled=call.get("compiled") or None,
            missing=tuple(sorted({layer["implementation"] for layer in layers} - known)),
        )
        calls.append(saved)
    return calls


def _warn_if_foreign(name: str, then: Mapping[str, Any], device: torch.device) -> None:
    here, device_type = devices.of(device), then["device"].partition(":")[0]
    other_hardware = not here.is_host and then["device_name"] != here.name()
    if (device_type, then["torch"]) != (here.type, torch.__version__) or other_hardware:
        made = f"{then['device_name'] or device_type} ({device_type}) with torch {then['torch']}"
        message = f"{name} was made on {made}, and this is {device} with torch {torch.__version__}"
        warnings.warn(f"{message}. It is verified, but may be slower than a new one.", stacklevel=6)


def read_plan(saved: Saved) -> tuple[str, dict[str, Any]]:
    """Return what errors call a saved plan, and its report.

    Raises:
        TypeError: ``saved`` is neither a report nor a path.
        InputError: There is no plan, or it is damaged.
    """
    if isinstance(saved, (str, os.PathLike)):
        name, data = f"the plan in {os.fspath(saved)}", Report.load(saved).data
    elif isinstance(saved, (Report, dict)):
        name, data = "the plan", saved.data if isinstance(saved, Report) else saved
    else:
        raise TypeError(f"plan= takes a Report or the path of a JSON report, not a {type(saved).__name__}")
    if schema.complete(data).get("plan") is None:
        raise InputError(f"{name} is missing: the report comes from a trace or a profile, not from optimize")
    return name, data


def check_architecture(name: str, data: Mapping[str, Any], model: nn.Module) -> None:
    """Raise InputError unless the plan in a report was made for a model with these modules and weight shapes."""
    # Plans of 0.1.0 know a GraphModule by a name that it loses when it is pickled.
    if data["plan"].get("fingerprint") not in (architecture_id(model), architecture_id(model, lambda k: k.__name__)):
        made_for = schema.complete(data)["model"]["name"]
        raise _misfit(name, f"it was made for another {made_for}, with other modules or weight shapes")


def load_plan(saved: Saved, workload: Workload, warn: bool = True) -> SavedPlan:
    """Return the plan in a report, or in the file at a path. Warn if it was made on other hardware or another torch.

    Raises:
        TypeError, InputError: As ``read_plan`` and ``check_architecture`` do.
    """
    name, data = read_plan(saved)
    check_architecture(name, data, workload.model)
    record, here = schema.complete(data), environment(workload)
    made_here = all((record["environment"].get(key) or None) == here[key] for key in _MUST_AGREE)
    calls = _calls(name, record, made_here)
    if warn:
        _warn_if_foreign(name, record["environment"], workload.device)
    return SavedPlan(name, tuple(calls))
