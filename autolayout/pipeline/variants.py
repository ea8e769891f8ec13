"""From a verified plan to the variants that are installed: whole graphs, and their submodules' shares of them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from autolayout.capture.program import Program, TensorMeta
from autolayout.core.layout import channels_last
from autolayout.measure.conversions import ConversionCosts
from autolayout.pipeline.records import ModeResult, Plan, choices_of
from autolayout.pipeline.requests import signature
from autolayout.plan.records import AS_WRITTEN, Decision
from autolayout.rewrite.variant import Variant
from autolayout.verify.check import Checker


def _input_metas(program: Program) -> list[TensorMeta]:
    return [
        row.info.value for row in program.rows if row.op == "placeholder" and isinstance(row.info.value, TensorMeta)
    ]


def at_sample_size(variant: Variant) -> Variant:
    """Return a variant that runs only on inputs of the shapes that it was traced with."""
    return dataclasses.replace(variant, shapes=tuple(meta.shape for meta in _input_metas(variant.program)))


def _pays(program: Program, decisions: Sequence[Decision], costs: ConversionCosts) -> bool:
    """Return whether a part gains more than converting at its own borders costs. True if any layer was not timed."""
    gain_us = 0.0
    for decision in decisions:
        if decision.original_us is None or decision.channels_last_us is None:
            return True
        gain_us += decision.original_us - decision.channels_last_us
    borders = [meta for meta in (*_input_metas(program), program.rows[-2].info.value) if isinstance(meta, TensorMeta)]
    return gain_us > 2 * sum(costs(meta, channels_last(len(meta.shape))) for meta in borders)


def part_variants(plan: Plan, costs: ConversionCosts) -> list[Variant]:
    """Return the plan's share of each submodule.

    These run when the user calls a submodule directly, and when a guard sends the whole graph's module to Python.
    """
    variants = []
    for planned, decisions in plan.items():
        for program, names in planned.parts:
            own = {name: decisions[whole] for name, whole in names.items() if whole in decisions}
            changed = [decision for decision in own.values() if decision.choice != AS_WRITTEN]
            if changed and _pays(program, changed, costs):
                part = dataclasses.replace(planned.base, program=program, choices=choices_of(own), is_part=True)
                variants.append(part)
    return variants


def verified_parts(parts: Sequence[Variant], checker: Checker) -> tuple[list[Variant], list[str]]:
    """Return the parts that give the original's results without the whole graphs, and the problems of the others.

    A part keeps those inside it from running, so each depth of nesting is checked by itself.
    """
    paths = {part.program.module for part in parts}
    by_depth = defaultdict(list)
    for part in parts:
        by_depth[sum(part.program.module.startswith(f"{path}.") for path in paths)].append(part)
    passed, problems = [], []
    for level in by_depth.values():
        problem = checker.check(level, thorough=False).problem
        if problem is None:
            passed += level
        else:
            problems.append(problem)
    return passed, problems


def installed(results: Sequence[ModeResult]) -> list[Variant]:
    """Return every call's variants, in the order in which a module is to try them.

    Where two calls share a graph, the costlier call's plan stands. A disabled variant comes after the enabled ones,
    because it would take the calls that were meant for another branch of the same module.
    """
    untraced = {entry.module for result in results for entry in result.traced.capture.untraced}
    variants = sorted((variant for result in results for variant in result.variants), key=lambda v: v.is_part)
    modes = {
        v: (result.traced.workload.module_training, result.traced.workload.modes)
        for result in results
        for v in result.variants
    }
    distinct: dict[object, Variant] = {}
    for variant in variants:
        alone = variant.program.module in untraced
        key = signature(variant.program), variant.shapes, modes[variant]
        distinct.setdefault(key, dataclasses.replace(variant, alone=alone))
    return sorted(distinct.values(), key=lambda variant: (not variant.enabled, variant.is_part))
