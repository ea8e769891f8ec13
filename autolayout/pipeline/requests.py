"""Which calls to plan: from a sample or a recording to a ranked list of calls, each with its share of the budget."""

from __future__ import annotations

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from autolayout import devices
from autolayout.capture.program import Program
from autolayout.core.arguments import tensors_in
from autolayout.core.modules import original_of
from autolayout.errors import InputError
from autolayout.layers.rules import multiplications
from autolayout.pipeline import verdicts
from autolayout.pipeline.arguments import Arguments, Settings
from autolayout.pipeline.records import Request, Traced
from autolayout.plan.records import INFERENCE, TRAINING
from autolayout.sandbox import inputs
from autolayout.sandbox.calls import RecordedCall, Recording
from autolayout.sandbox.subject import Workload

logger = logging.getLogger(__name__)
_BUDGETS_S = {INFERENCE: 10.0, TRAINING: 30.0}
_IMPLIED_SHARE = 0.15  # of the budget, for the inference of a model that is being trained


def requests_for(model: nn.Module, sample: Any, arguments: Arguments) -> list[Request]:
    """Return the calls that a sample or a recording stands for. Nothing is run.

    Raises:
        TypeError, InputError: The model, the method, the sample or the recording cannot be used.
    """
    inputs.check_model(model)
    if arguments.method is not None:
        inputs.check_method(model, arguments.method)
    if isinstance(sample, Recording):
        return _from_recording(model, sample, arguments)
    method = arguments.method or "forward"
    call = inputs.split_sample(model, method, sample, arguments.kwargs)
    device = inputs.device_of(model, call)
    autocast = arguments.autocast or devices.of(device).ambient_autocast()
    inference = Workload(model, call, device, autocast, INFERENCE, method)
    has_one_mode = "eval" in vars(model)  # torch.export's modules refuse eval(), and always say that they train
    if not model.training or (has_one_mode and not torch.is_grad_enabled()):
        return [Request(inference)]
    return [Request(dataclasses.replace(inference, mode=TRAINING), TRAINING), Request(inference, implied=True)]


def _recorded_calls(model: nn.Module, recording: Recording, arguments: Arguments) -> list[RecordedCall]:
    name = type(model).__name__
    if original_of(recording.module) is not model:
        raise InputError(
            f"the recording is of another module, a {type(recording.module).__name__}, not of this {name}; "
            "pass the very module that was given to autolayout.record"
        )
    if arguments.kwargs:
        raise InputError("a recording already holds each call's keywords, so it cannot be combined with kwargs=")
    if not recording.calls:
        raise InputError(
            f"the recording is empty: nothing called the {name} inside the `with autolayout.record(...)` block. "
            "Run the program there, and check that it uses this module and not a copy."
        )
    calls = [call for call in recording.calls if arguments.method in (None, call.method)]
    if not calls:
        methods = " and ".join(dict.fromkeys(call.method for call in recording.calls))
        raise InputError(f"the recording has no call of {arguments.method}, only of {methods}")
    return calls


def _from_recording(model: nn.Module, recording: Recording, arguments: Arguments) -> list[Request]:
    found = []
    for call in _recorded_calls(model, recording, arguments):
        sample = call.args, call.kwargs
        has_gradients = call.grad and any(t.requires_grad for t in (*model.parameters(), *tensors_in(sample)))
        workload = Workload(
            model=model,
            arguments=sample,
            device=inputs.device_of(model, sample),
            autocast=arguments.autocast or call.autocast,
            mode=TRAINING if has_gradients else INFERENCE,
            method=call.method,
            module_training=call.training,
            modes=call.modes,
        )
        found.append(Request(workload, call.kind, call.count))
    return found


def initialize_lazy(requests: Sequence[Request]) -> None:
    """Give the model's lazy modules their shapes. Raises InputError if it rejects a call on the way."""
    for workload in (request.workload for request in requests if not request.implied):
        try:
            inputs.initialize_lazy(workload.model, workload.method, workload.arguments, workload.device)
        except Exception as error:
            raise inputs.rejection(error, workload.device, workload.arguments) from error


def _watched(request: Request) -> Request:
    """Return a call with what watching it shows. If it only fills caches of its own, the call after it is planned."""
    watched, used = request.workload.watch()
    if watched.changing and not (watched.has_effects or request.workload.training):
        workload = dataclasses.replace(request.workload, model=used)
        if not (again := workload.watch()[0]).changing:
            return dataclasses.replace(request, workload=workload, watched=again, fills_caches=True)
    return dataclasses.replace(request, watched=watched)


def accepted(requests: Sequence[Request], arguments: Arguments) -> list[Request]:
    """Watch each call once on a copy, and return them with a ``refusal`` on those that failed.

    Raises:
        InputError: The model rejects every call that the user asked for.
    """
    found: list[Request] = []
    rejections = []
    asked = sum(not request.implied for request in requests)
    for request in requests:
        if request.implied and found[0].watched.has_effects and arguments.plans_later:
            found.append(dataclasses.replace(request, refusal=verdicts.LEFT_FOR_LATER))
            continue
        try:
            request = _watched(request)
            repeats_whole = arguments.repeats_effects or not request.watched.has_effects
            request = dataclasses.replace(request, repeats_whole=repeats_whole)
        except InputError as error:
            logger.info("a call of %s cannot be planned: %s", request.workload.method, error)
            cause = verdicts.why_unplanned(error.__cause__)
            if cause is None and not request.implied:
                rejections.append(error)
            if len(rejections) == asked:
                raise rejections[0] from rejections[0].__cause__
            where = "in eval mode, " if request.implied else ""
            request = dataclasses.replace(request, refusal=cause or f"Not planned: {where}{error}")
        found.append(request)
    return found


def signature(program: Program) -> Hashable:
    """Return a value that is equal for graphs that do the same, at whichever size they were traced."""
    conditions = program.conditions
    code = repr([(row.target, row.args, row.kwargs) for row in program.rows])
    return program.module, program.method, conditions.arguments, conditions.grad, conditions.autocast, code


def _cost(traced: Traced) -> float:
    """Return the multiplications in a call's graphs, times its count. Unlike a timing, this repeats exactly."""
    total = sum(multiplications(node) for planned in traced.programs for node in planned.program.graph.nodes)
    passes = 3 if traced.workload.training else 1
    return total * passes * traced.request.count


def _merged(alike: Sequence[Traced]) -> Traced:
    """Return the costliest of some calls that have the same graphs, standing for all of them."""
    main, *others = sorted(alike, key=_cost, reverse=True)
    request = dataclasses.replace(
        main.request,
        count=sum(traced.request.count for traced in alike),
        other_sizes=tuple(traced.request.graph_calls for traced in others),
    )
    return dataclasses.replace(main, request=request)


def ranked(calls: Sequence[Traced], settings: Settings) -> list[Traced]:
    """Return one call for each kind and set of graphs, the costliest first, each with its share of the budget."""
    groups: dict[Hashable, list[Traced]] = defaultdict(list)
    for traced in calls:
        graphs = frozenset(signature(planned.program) for planned in traced.programs)
        groups[traced.request.kind, traced.request.refusal, graphs].append(traced)
    costs = {_merged(alike): sum(map(_cost, alike)) for alike in groups.values()}
    order = sorted(costs, key=lambda t: (t.request.implied, t.request.refusal is not None, -costs[t]))
    if not settings.timed:
        return order
    budget_s = max(_BUDGETS_S[t.workload.mode] for t in order) if settings.budget_s is None else settings.budget_s
    asked = [traced for traced in order if not traced.request.implied]
    asked_s = budget_s if asked == order else budget_s * (1 - _IMPLIED_SHARE)
    # Half is shared out by cost and half equally, so that a cheap call still gets its layers timed.
    total = sum(costs[traced] + 1 for traced in asked)
    seconds = {traced: asked_s * ((costs[traced] + 1) / total + 1 / len(asked)) / 2 for traced in asked}
    return [dataclasses.replace(traced, budget_s=seconds.get(traced, budget_s - asked_s)) for traced in order]
