"""Run a plan and the original side by side, and decide whether they differ by more than rounding."""

from __future__ import annotations

import functools
import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from autolayout import devices
from autolayout.core.arguments import tensors_in
from autolayout.errors import brief, swallowed
from autolayout.rewrite.variant import Variant
from autolayout.sandbox.compare import gradient_limit
from autolayout.sandbox.process import release_memory
from autolayout.sandbox.subject import Workload, drop_weights, perturb_weights, plans_of, quietly_installed
from autolayout.verify.observed import GRADIENTS, Errors, Observed, errors_of, noise_like, observe_step

logger = logging.getLogger(__name__)
_MEANINGLESS = 0.3  # a relative error above this is no agreement, even if rounding explains it
_COARSE_UNIT = 1e-4
# Each pair is how many rounding units the weights are moved by, and how many times the resulting change a plan may
# differ by. The larger moves are tried last: they flip any ReLU that a plan's own rounding may have flipped.
_FINE_PROBES = ((4, 8.0), (64, 2.0), (-64, 2.0))
_COARSE_PROBES = ((1, 8.0),)


@dataclass(frozen=True)
class Verdict:
    """What checking a plan found.

    Attributes:
        problem: Why the plan must not be used, or None if it may be.
        blames_a_layer: False if the problem says nothing about the plan's layers, as when memory ran out.
        unchecked: What could not be compared, because rounding alone changes it beyond recognition.
        fallbacks: Why graphs did not run on the sample, if some did not.
        second_fallbacks: The same at the second size.
        cached_bytes: The size of the plan's prepacked weights.
    """

    problem: str | None = None
    blames_a_layer: bool = True
    unchecked: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    second_fallbacks: tuple[str, ...] = ()
    cached_bytes: int = 0


@dataclass(frozen=True, eq=False)
class _Reference:
    """The original's steps with one set of weights, one after the other on the same copy."""

    perturbed: bool  # its zero gains and default statistics were replaced
    workloads: tuple[Workload, ...]
    steps: tuple[Observed, ...]


@dataclass(frozen=True)
class _Attempt:
    """A plan's steps beside those of one reference."""

    reference: _Reference
    errors: list[Errors]  # of each step that finished
    fallbacks: dict[int, tuple[str, ...]]  # by step
    cached_bytes: int
    raised: str | None = None


class Checker:
    """Compares plans with the original, whose results it computes once.

    It compares with the model's own weights, and again with its zero gains and default statistics replaced.

    Args:
        workload: The module calls that have graphs. The code between them is never run.
        second: The same call at another size, or None.
        one_pass: Whether to use only the more telling of the two sets of weights.
    """

    def __init__(
        self,
        workload: Workload,
        second: Workload | None = None,
        one_pass: bool = False,
    ) -> None:
        self._one_pass = one_pass
        self.workload, self._second = workload, second
        tensors = [*workload.model.parameters(), *tensors_in(workload.arguments)]
        dtypes = {tensor.dtype for tensor in tensors} | {workload.autocast or torch.float64}
        device = devices.of(workload.device)
        self._tolerance, self._unit = device.tolerance(dtypes), device.rounding_unit(dtypes)
        self._sensitivities: dict[tuple[_Reference, int], list[Errors]] = {}

    @property
    def second(self) -> Workload | None:
        """The second size that plans are compared at, if there is one."""
        workloads = self._references[-1].workloads
        return workloads[1] if len(workloads) > 1 else None

    def check(self, variants: Sequence[Variant], thorough: bool = True) -> Verdict:
        """Return whether the variants give the original's results.

        If memory runs out, garbage is collected and they are tried once more.

        Args:
            variants: What to install on a copy of the model.
            thorough: If False, only the more telling of the two sets of weights is used.
        """
        for _ in range(2):
            try:
                return self._check(variants, thorough)
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                swallowed(logger, error, "verifying a plan")
            release_memory(thoroughly=True)
        return Verdict("it ran out of memory", blames_a_layer=False)

    def _check(self, variants: Sequence[Variant], thorough: bool) -> Verdict:
        references = self._references if thorough else self._references[-1:]
        attempts = []
        for reference in references:
            attempts.append(self._attempt(variants, reference))
            if (problem := self.problem(attempts[-1])) is not None:
                return Verdict(problem)
        return Verdict(
            unchecked=_unchecked(attempts),
            fallbacks=attempts[0].fallbacks.get(0, ()),
            second_fallbacks=attempts[-1].fallbacks.get(1, ()),
            cached_bytes=attempts[-1].cached_bytes,
        )

    def _copy(self, perturbed: bool) -> nn.Module:
        model = self.workload.copy()
        if perturbed:
            perturb_weights(model)
        return model

    def _reference(self, perturbed: bool, workloads: tuple[Workload, ...]) -> _Reference:
        model = self._copy(perturbed)
        steps = tuple(observe_step(workload, model) for workload in workloads)
        return _Reference(perturbed, workloads, steps)

    @functools.cached_property
    def _references(self) -> list[_Reference]:
        """The original's results. The last entry has the most telling weights, and the second size if there is one."""
        sizes = (self.workload,) if self._second is None else (self.workload, self._second)
        if self._one_pass:
            try:
                return [self._reference(True, sizes)]
            except Exception as error:
                swallowed(logger, error, "running the original with other weights")
        own = self._reference(False, sizes[:1])
        wishes = [(True, sizes), (False, sizes), (True, sizes[:1])]
        if not perturb_weights(self.workload.copy()):
            wishes = [(False, sizes)]
        for perturbed, workloads in dict.fromkeys(wishes):
            if (perturbed, workloads) == (False, own.workloads):
                continue
            try:
                other = self._reference(perturbed, workloads)
            except Exception as error:  # the model insists on its own weights, or on the size of its first call
                swallowed(logger, error, "running the original with other weights or at a second size")
            else:
                return [own, other] if perturbed else [other]
        return [own]

    def _attempt(self, variants: Sequence[Variant], reference: _Reference) -> _Attempt:
        fast = quietly_installed(self._copy(reference.perturbed), variants)
        counts = plans_of(fast).log.counts
        errors, fallbacks, sizes = [], {}, []
        try:
            for step, (workload, want) in enumerate(zip(reference.workloads, reference.steps, strict=True)):
                counts.clear()
                errors.append(errors_of(observe_step(workload, fast), want, self._tolerance))
                fallbacks[step] = tuple(counts)
                sizes.append(sum(runner.nbytes() for runner in plans_of(fast).runners()))
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            swallowed(logger, error, "verifying a plan")
            return _Attempt(reference, errors, fallbacks, 0, brief(error))
        finally:
            drop_weights(fast)
        return _Attempt(reference, errors, fallbacks, sizes[0])

    def problem(self, attempt: _Attempt) -> str | None:
        """Return the first difference from the original that rounding does not explain, or None."""
        places = ("", "at a second size, ")
        for step, errors in enumerate(attempt.errors):
            for what, found in errors.items():
                if unexplained := self._unexplained(found, attempt.reference, step, what):
                    return f"{places[step]}its {what} differ from the original's (relative error {unexplained:.2g})"
        if attempt.raised:
            return f"{places[len(attempt.errors)]}it raised {attempt.raised}"
        return None

    def _unexplained(self, errors: list[float], reference: _Reference, step: int, what: str) -> float:
        """Return the largest error that is above both the tolerance and the original's own sensitivity, or 0."""
        limit = gradient_limit(self._tolerance) if what == GRADIENTS else self._tolerance
        left = {index: error for index, error in enumerate(errors) if not error <= limit}
        for units, factor in _COARSE_PROBES if self._unit > _COARSE_UNIT else _FINE_PROBES:
            if not left:
                break
            try:
                changes = self._sensitivity(reference, units)[step][what]
            except Exception as error:  # the model insists on its own weights, so nothing is excused
                if devices.is_out_of_memory(error):
                    raise
                swallowed(logger, error, "running the original with its weights moved")
                break
            if len(changes) != len(errors):
                continue
            usual = min(factor * statistics.median(changes), _MEANINGLESS)
            left = {index: error for index, error in left.items() if not error <= max(factor * changes[index], usual)}
        return max((math.inf if math.isnan(error) else error for error in left.values()), default=0.0)

    def _sensitivity(self, reference: _Reference, units: int) -> list[Errors]:
        """Return how far the original moves from itself when each weight is off by about so many rounding units."""
        if (reference, units) not in self._sensitivities:
            model = self._copy(reference.perturbed)
            with torch.no_grad():
                for number, parameter in enumerate(model.parameters()):
                    if parameter.is_floating_point() and parameter.layout == torch.strided:
                        parameter.mul_(noise_like(parameter, number) * (units * self._unit) + 1)
            self._sensitivities[reference, units] = [
                errors_of(observe_step(workload, model), want, self._tolerance)
                for workload, want in zip(reference.workloads, reference.steps, strict=True)
            ]
        return self._sensitivities[reference, units]


def _unchecked(attempts: Sequence[_Attempt]) -> tuple[str, ...]:
    """Return what passed at the sample's size without agreeing, or without a finite value to agree with."""
    found = []
    for attempt in attempts:
        for step in attempt.errors[:1]:
            found += [what for what, errors in step.items() if max(errors, default=0.0) > _MEANINGLESS]
        gradients = [gradient for gradient in attempt.reference.steps[0].gradients if gradient is not None]
        if not all(gradient.layout != torch.strided or gradient.isfinite().all() for gradient in gradients):
            found.append(GRADIENTS)
    return tuple(dict.fromkeys(found))
