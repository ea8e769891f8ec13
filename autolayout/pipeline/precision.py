"""Check a training plan in plain float32 too, where the call itself rounds too coarsely to tell right from wrong.

Under autocast or TF32, rounding alone can change a deep model's gradients completely. With both off, the same choices
on the same model can be held to float32's limits.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence

import torch

from autolayout import devices
from autolayout.copies.isolated import isolated
from autolayout.core.arguments import tensors_in
from autolayout.errors import InputError
from autolayout.measure.progress import Progress
from autolayout.pipeline import stages
from autolayout.pipeline.arguments import Settings
from autolayout.pipeline.records import Traced
from autolayout.pipeline.repair import Check
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.generators import is_only_thread
from autolayout.sandbox.subject import Sample
from autolayout.verify.check import Checker, Verdict

logger = logging.getLogger(__name__)


def _widened(sample: Sample, dtype: torch.dtype | None) -> Sample:
    """Return some arguments with float32 in place of ``dtype``, which autocast gave them."""
    narrow = [tensor for tensor in tensors_in(sample) if tensor.dtype == dtype]
    return isolated(sample, {id(t): t.detach().float().requires_grad_(t.requires_grad) for t in narrow})


def _in_float32(traced: Traced, settings: Settings, progress: Progress) -> Traced | None:
    """Return the call traced without autocast and TF32, or None if it then has other graphs or does not run."""
    watched, autocast = traced.request.watched, traced.workload.autocast
    calls = [(dataclasses.replace(call, autocast=None), _widened(sample, autocast)) for call, sample in watched.calls]
    request = dataclasses.replace(
        traced.request,
        workload=dataclasses.replace(traced.workload, autocast=None),
        watched=dataclasses.replace(watched, calls=calls),
    )
    try:
        request.graph_calls.try_once()
    except InputError as error:
        logger.info("gradients are not checked in float32: %s", error)
        return None
    exact = stages.trace(request, settings, progress, traced.in_python)
    if [planned.program.module for planned in exact.programs] != [p.program.module for p in traced.programs]:
        logger.info("gradients are not checked in float32, because other modules have graphs there")
        return None
    return exact


def check_for(traced: Traced, checker: Checker, settings: Settings, progress: Progress) -> Check:
    """Return the function that verifies a call's plans: the checker's own, followed where needed by one in float32."""
    workload, device = traced.workload, devices.of(traced.workload.device)
    if not (traced.programs and workload.training and (workload.autocast is not None or device.uses_tf32())):
        return checker.check
    if settings.on_demand and device.uses_tf32() and not is_only_thread():
        return checker.check  # the flags are process-wide, and the program's other threads rely on them
    with device.without_tf32():
        exact = _in_float32(traced, settings, progress)
        if exact is None:
            return checker.check
        exact_checker = Checker(exact.request.graph_calls, one_pass=True)
    programs = {old.program: new.program for old, new in zip(traced.programs, exact.programs, strict=True)}

    def check(variants: Sequence[Variant]) -> Verdict:
        verdict = checker.check(variants)
        if verdict.problem is not None:
            return verdict
        moved = [dataclasses.replace(variant, program=programs[variant.program]) for variant in variants]
        with device.without_tf32():
            exact_verdict = exact_checker.check(moved)
        if exact_verdict.problem is not None:
            return dataclasses.replace(exact_verdict, problem=f"in float32, {exact_verdict.problem}")
        unchecked = tuple(what for what in verdict.unchecked if what in exact_verdict.unchecked)
        return dataclasses.replace(verdict, unchecked=unchecked)

    return check
